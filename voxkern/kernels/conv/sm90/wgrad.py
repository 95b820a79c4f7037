"""wgrad on halo tiles, with the diagonal sum along h.

    dw[f, c, kt, kh, kw] = sum over n, t, h and w of dy[n, t, h, w, f] * x[n, t + kt, h + kh, w + kw, c]

    n  sample             f  filter              t, h, w     output position; x is indexed with its padding
    c  input channel      k  tap (kt, kh, kw)

    M = (kw, c)      N = (kh, f)      K = positions, one row of 16 for each wgmma

A row of x meets three neighbouring rows of dy, which follow each other in shared memory. So they are one B,
and the taps along h share a wgmma. Each warp loads its own 16 rows of M, a slice: one kw and 16 channels.

A wide program has one time tap and up to 64 channels, which are 12 slices. Its 8 warps take the first 8. Each
warp group takes all of the other 4, for every second row, and the two add their sums at the end:

    accumulator     slices       x         dy        time tap
    own             0 to 7       t + kt    t         kt
    joint           8 to 11      t + kt    t         kt

A narrow program has up to 32 channels and all three time taps. Its 12 slices are 6 of each of two frames,
and a third accumulator reuses the first one's fragments. A tenth of its products are wasted:

    own             0 to 5, 6 to 7      t + 1, t + 2      t         1, 2
    joint           8 to 11             t + 2             t         2
    early           0 to 5              t + 1             t + 1     0
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from voxkern.geometry.window import Axis, ceil_div
from voxkern.kernels.constant import Constant
from voxkern.kernels.conv.interface import ConvTensors
from voxkern.kernels.conv.problem import ConvProblem
from voxkern.kernels.conv.sm90 import ptx
from voxkern.kernels.conv.sm90.config import WgradConfig
from voxkern.kernels.conv.sm90.halo import Halo, copy_halo, offset_in_row, plan_fetch, sources_of
from voxkern.kernels.conv.sm90.layer import Layer, layer_of
from voxkern.kernels.conv.window import data_range
from voxkern.kernels.indexing import Position, decode, encode
from voxkern.kernels.split_sum import capped_splits, sum_partials
from voxkern.kernels.tiling import program_number
from voxkern.runtime.plan import Plan

_OVERHEAD_STEPS = 4  # The assumed cost of a program's start and its stores.


class WgradTile(Constant):
    x: Halo
    dy: Halo
    frames: int  # Those that one step reads: 2 in a narrow program, or else 1.
    channels: int  # This and the rest are the layer's.
    filters: int
    time_taps: int

    @property
    def frame_slices(self) -> int:
        return 3 * self.x.channels // 16

    @property
    def slices(self) -> int:
        return self.frames * self.frame_slices

    @property
    def stage_bytes(self) -> int:
        return ceil_div(self.dy.bytes + self.x.bytes, 1024) * 1024

    @property
    def blocks(self) -> tuple[int, int, int]:
        """The programs that share the weight along channels, filters and time taps."""
        time_blocks = self.time_taps if self.frames == 1 else 1
        return self.channels // self.x.channels, self.filters // self.dy.channels, time_blocks


class Steps(NamedTuple):
    """The steps along K, which count frames first, and then tiles along w, tiles along h and samples."""

    total: int
    per_split: int
    first_frame: int
    frames: int
    across: int
    first_row: int
    down: int


@gluon.jit
def halo_wgrad_kernel(
    x: tl.tuple,
    dy: tl.tuple,
    partials: tl.tensor,
    steps: Steps,
    X: tl.constexpr,
    DY: tl.constexpr,
    TILE: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Sum one split of K for one block of the weight, through a ring of stages that are [dy | x] each."""
    STAGES: tl.constexpr = TILE.frames + 1
    PIECES: tl.constexpr = (TILE.x.rows + 3) // 4  # The copies follow the early rows, to land in time.
    buffer, shared = ptx.allocate_shared(STAGES * TILE.stage_bytes)
    program, steps = program_number(first_program, gl.int32), Steps(*decode(steps, gl.int32))
    channel, program = program % TILE.blocks[0] * TILE.x.channels, program // TILE.blocks[0]
    first_filter, program = program % TILE.blocks[1] * TILE.dy.channels, program // TILE.blocks[1]
    time_tap, split = program % TILE.blocks[2], program // TILE.blocks[2]
    block = channel, first_filter, time_tap

    count = gl.minimum(steps.per_split, steps.total - split * steps.per_split)
    ahead = _locate_step(split * steps.per_split, steps)
    for stage in gl.static_range(gl.constexpr(TILE.frames)):
        target = shared + stage * TILE.stage_bytes
        fetches = _plan_fetches(target, x, dy, ahead, block, True, steps, X, DY, TILE)
        copy_halo(fetches[0], X, TILE.x)
        copy_halo(fetches[1], DY, TILE.dy)
        ahead = _advance(ahead, steps)

    accs = ptx.new_accumulators(3, 3 * TILE.dy.channels)
    # Warp group 0 adds the even rows to its joint accumulator, and warp group 1 the odd rows.
    joint_row = ptx.warp_group()
    now, later, spare = shared, shared + TILE.stage_bytes, shared + TILE.frames * TILE.stage_bytes
    gl.assume(count > 0)  # A path around the loop makes ptxas serialise the wgmma (C7515).
    for i in range(count):
        ptx.wait_for_copies()
        ptx.fence_async_proxy()
        ptx.wgmma_wait(0)
        ptx.barrier()  # The newest stage has landed, and no warp still reads the spare one.
        fetches = _plan_fetches(spare, x, dy, ahead, block, i + 1 < count, steps, X, DY, TILE)
        for pair in gl.static_range(gl.constexpr(TILE.x.rows // 2)):
            accs = _start_two_rows(accs, now, later, joint_row, 2 * pair, x[0].data.dtype.element_ty, TILE)
            if pair < PIECES:
                copy_halo(fetches[0], X, TILE.x, pair, PIECES)
                copy_halo(fetches[1], DY, TILE.dy, pair, PIECES)
            ptx.wgmma_wait(1)
        now, later, spare = later, spare if TILE.frames == 2 else now, now
        ahead = _advance(ahead, steps)

    partials += split.to(gl.int64) * (TILE.filters * TILE.time_taps * 9 * TILE.channels)
    _store_partials(ptx.drain(accs), partials, block, TILE)
    ptx.keep_alive(buffer)


@gluon.jit
def _locate_step(step: tl.tensor, steps: Steps) -> Position:
    """Return the step's sample, and its place among the frames and the tiles."""
    tile, row = step // steps.frames, step // steps.frames // steps.across
    return Position(row // steps.down, step % steps.frames, row % steps.down, tile % steps.across)


@gluon.jit
def _advance(at: Position, steps: Steps) -> Position:
    """Return the next step's place. Divisions would keep the tensor cores waiting after each barrier."""
    t, carry = _increment(at.t, True, steps.frames)
    w, carry = _increment(at.w, carry, steps.across)
    h, carry = _increment(at.h, carry, steps.down)
    return Position(at.sample + carry.to(gl.int32), t, h, w)


@gluon.jit
def _increment(digit: tl.tensor, carry: tl.tensor, base: tl.tensor) -> tl.tuple:
    digit = gl.where(carry, digit + 1, digit)
    return gl.where(digit == base, 0, digit), digit == base


@gluon.jit
def _plan_fetches(
    stage: tl.tensor,
    x: tl.tuple,
    dy: tl.tuple,
    at: Position,
    block: tl.tuple,
    mask: tl.tensor,
    steps: Steps,
    X: tl.constexpr,
    DY: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    channel, first_filter, time_tap = block
    t, h, w = steps.first_frame + at.t, steps.first_row + at.h * TILE.x.rows, at.w * 16
    in_x = Position(at.sample, t * X.t.stride + time_tap, h, w)
    return (
        plan_fetch(stage + TILE.dy.bytes, x, in_x, channel, mask, X, TILE.x),
        plan_fetch(stage, dy, Position(at.sample, t, h, w), first_filter, mask, DY, TILE.dy),
    )


@gluon.jit
def _split_slice(index: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Return a slice's frame, tap along w and first channel. A warp with none repeats another's."""
    K_STEPS: tl.constexpr = TILE.x.channels // 16
    return index // TILE.frame_slices % TILE.frames, index // K_STEPS % 3, index % K_STEPS * 16


@gluon.jit
def _fragment_address(index: tl.tensor, now: tl.tensor, later: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    frame, w_tap, channel = _split_slice(index, TILE)
    lane = ptx.thread_index() % 32
    in_row = offset_in_row(lane % 8 + lane // 16 * 8 + w_tap, channel // 8 + lane // 8 % 2, TILE.x)
    return gl.where(frame == 0, now, later) + TILE.dy.bytes + in_row


@gluon.jit
def _start_two_rows(
    accs: tl.tuple,
    now: tl.tensor,
    later: tl.tensor,
    joint_row: tl.tensor,
    ROW: tl.constexpr,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    X_ROW: tl.constexpr = TILE.x.row_bytes
    DY_ROW: tl.constexpr = TILE.dy.row_bytes
    SWIZZLE: tl.constexpr = 16 * TILE.dy.atom_vectors
    # Two batches hold their fragments at once, and six of them spill beside the accumulators of 64 filters.
    # So there the joint product gets a batch of its own, and only three fragments are live.
    JOINT_APART: tl.constexpr = TILE.dy.channels == 64
    own, joint, early = accs
    warp = ptx.thread_index() // 32
    address = _fragment_address(warp, now, later, TILE)
    fragments = ptx.ldmatrix(address, ROW * X_ROW, True), ptx.ldmatrix(address, (ROW + 1) * X_ROW, True)
    joint_address = _fragment_address(8 + warp % 4, now, later, TILE) + joint_row * X_ROW
    if TILE.slices > 8 and not JOINT_APART:
        joint_fragment = ptx.ldmatrix(joint_address, ROW * X_ROW, True)
    ptx.wgmma_fence()
    for i in gl.static_range(2):
        own = ptx.wgmma(own, fragments[i], ptx.descriptor(now, SWIZZLE), (ROW + i) * DY_ROW, DTYPE, True)
        if TILE.frames == 2:
            early = ptx.wgmma(
                early, fragments[i], ptx.descriptor(later, SWIZZLE), (ROW + i) * DY_ROW, DTYPE, True
            )
    if TILE.slices > 8:
        if JOINT_APART:
            ptx.wgmma_commit()
            ptx.wgmma_wait(1)
            joint_fragment = ptx.ldmatrix(joint_address, ROW * X_ROW, True)
            ptx.wgmma_fence()
        dy = ptx.descriptor(now + joint_row * DY_ROW, SWIZZLE)
        joint = ptx.wgmma(joint, joint_fragment, dy, ROW * DY_ROW, DTYPE, True)
    ptx.wgmma_commit()
    return own, joint, early


@gluon.jit
def _store_partials(accs: tl.tuple, partials: tl.tensor, block: tl.tuple, TILE: tl.constexpr) -> None:
    channel, first_filter, time_tap = block
    own, joint, early = accs
    warp = ptx.thread_index() // 32
    partials += first_filter.to(gl.int64) * (TILE.time_taps * 9 * TILE.channels) + channel
    if TILE.frames == 2:
        _store_slice(early, partials, warp, 0, warp < TILE.frame_slices, False, TILE)
        time_tap = 1
    _store_slice(own, partials, warp, time_tap, warp < TILE.slices, False, TILE)
    if TILE.slices > 8:
        index = 8 + warp % 4
        _store_slice(joint, partials, index, time_tap, (index < TILE.slices) & (warp < 4), False, TILE)
        ptx.barrier()  # It orders the program's accesses to global memory too.
        _store_slice(joint, partials, index, time_tap, (index < TILE.slices) & (warp >= 4), True, TILE)


@gluon.jit
def _store_slice(
    acc: tl.tuple,
    partials: tl.tensor,
    index: tl.tensor,
    time_tap: tl.tensor,
    mask: tl.tensor,
    ADDS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Store a warp's accumulator in the [filter, tap, channel] partials, or add it to what they hold."""
    FILTER_STEP: tl.constexpr = TILE.time_taps * 9 * TILE.channels
    frame, w_tap, channel = _split_slice(index, TILE)
    lane = ptx.thread_index() % 32
    partials += (
        lane % 4 * 2 * FILTER_STEP + ((time_tap + frame) * 9 + w_tap) * TILE.channels + channel + lane // 4
    )
    sums: tl.tuple = ()
    for i in gl.static_range(len(acc)):  # The loads come first, since none may pass a store.
        sums += (acc[i] + gl.load(partials + _offset_of(i, TILE), mask) if ADDS else acc[i],)
    for i in gl.static_range(len(acc)):
        gl.store(partials + _offset_of(i, TILE), sums[i], mask)


@gluon.constexpr_function
def _offset_of(register: int, tile: WgradTile) -> int:
    """Return how far in the partials a register lies from its lane's first filter and channel, at kh = 0."""
    dy_row, f = divmod(register // 4 * 8 + register % 2, tile.dy.channels)
    return (f * tile.time_taps * 9 + (2 - dy_row) * 3) * tile.channels + register // 2 % 2 * 8


def wgrad_tile_of(layer: Layer, config: WgradConfig) -> WgradTile:
    x, dy = Halo(config.rows, 18, config.channels, 256), Halo(config.rows + 2, 16, config.filters, 256)
    return WgradTile(x, dy, 1 + config.diagonal, layer.channels, layer.filters, layer.time.taps)


def steps_of(layer: Layer, tile: WgradTile, programs: int) -> Steps:
    """Count the steps, and split them so that the last of the programs ends soonest."""
    frames, _, width = layer.output_size
    first_frame, rows = 0, data_range(layer.axes[1], layer.padding_modes[1])
    if tile.frames == 2:
        # The steps run straight on from one tile's last frame into the next one's first. dy is zeros in both,
        # so nothing is added there. If x is too, one such frame serves for both.
        first_frame = int(layer.padding_modes[0] == "zeros" and min(layer.time.before, layer.time.after) > 0)
        frames += 2 - first_frame
    across, down = ceil_div(width, 16), ceil_div(len(rows), tile.x.rows)
    count = layer.batch * down * across * frames - (tile.frames - 1)
    blocks = math.prod(tile.blocks)
    weight = torch.empty(layer.filters * layer.time.taps * 9 * layer.channels, device="meta")
    allowed = range(1, capped_splits(weight, min(count, programs)) + 1)
    splits = min(allowed, key=lambda n: ceil_div(blocks * n, programs) * (count / n + _OVERHEAD_STEPS))
    return Steps(count, ceil_div(count, splits), first_frame, frames, across, rows.start, down)


def build(plan: Plan, problem: ConvProblem, config: WgradConfig, tensors: ConvTensors) -> None:
    layer, dw = layer_of(problem), tensors.result
    tile = wgrad_tile_of(layer, config)
    steps = steps_of(layer, tile, config.programs)
    x, x_volume = sources_of(plan, tensors.x, layer, layer.axes, layer.padding_modes)
    # dy is indexed as the padded x is, so it starts two rows late, and a narrow program's one frame late.
    late = zip(layer.output_size, (tile.frames - 1, 2, 0), strict=True)
    dy_axes = [Axis(size, 1, 1, 1, before, 0) for size, before in late]
    dy, dy_volume = sources_of(plan, [tensors.dy], layer, dy_axes, ["zeros"] * 3)
    result = dw.view(*dw.shape[:2], -1).mT  # [filter, tap, channel]
    partials = plan.empty(ceil_div(steps.total, steps.per_split), *result.shape, dtype=torch.float32)
    arguments = x, dy, partials, encode(steps), x_volume, dy_volume, tile
    plan.launch(halo_wgrad_kernel, len(partials) * math.prod(tile.blocks), *arguments, num_warps=8)
    sum_partials(plan, partials, result)
