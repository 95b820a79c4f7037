"""fprop of a depthwise layer. The same kernel computes dgrad.

    y[n, g, f, o] = sum over c and k of x[n, g, c, o * stride + k * dilation - before] * w[g, f, c, k]

    n  sample      f  filter, within its group           o  output position (t, h, w)
    g  group       c  input channel, within its group    k  tap (t, h, w)

There is no GEMM, so the aim is that nearly every instruction is a multiply-add.
"""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import Axis, ceil_div
from voxkern.kernels.constant import Constant
from voxkern.kernels.conv.depthwise.config import DepthwiseConfig
from voxkern.kernels.conv.depthwise.segments import (
    advanced,
    columns_of,
    counts_of,
    first_taps,
    interleave,
    load_inputs,
    segment_of,
)
from voxkern.kernels.conv.dgrad import add_borders, write_phases
from voxkern.kernels.conv.fusion import Chain, Epilogue, apply_epilogues, chain_of
from voxkern.kernels.conv.interface import ConvTensors
from voxkern.kernels.conv.statistics import fill_moments
from voxkern.kernels.conv.window import (
    Source,
    filter_steps,
    locate_frame,
    locate_windows,
    source_of,
    window_over,
)
from voxkern.kernels.indexing import (
    Position,
    Rows,
    Spatial,
    clamped,
    decode,
    encode,
    index_dtype,
    position_of,
)
from voxkern.kernels.pack import Packed, pack
from voxkern.kernels.strided import Access, Strided, access_of, aligned, locate_tile, store_tile, strided
from voxkern.kernels.tiling import Blocks, count_tiles, new_accumulator, program_number, take_block
from voxkern.portable.formats import accumulator_dtype
from voxkern.runtime.plan import Plan, tensors_in


class _Layout(Constant):
    """The packed filters' strides. The tap steps are negative where the filters are applied in reverse."""

    filters: int  # per group
    first: int  # The offset of the first tap.
    filter_step: int
    channel_step: int
    t_step: int
    h_step: int
    w_step: int


@triton.jit
def depthwise_kernel(
    x: Source,
    filters: tl.tensor,
    y: Strided,
    epilogues: Chain,
    work: tl.tuple,
    WINDOW: tl.constexpr,
    SEGMENT: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Run a depth loop over `chunk_frames` output frames, for one filter of each group.

        M = (n, h, segment along w)      N = g      steps = (c, piece)

    A step loads each weight once for a whole segment. With the diagonal sum it also loads each input once
    for all the time taps, and `accs` holds a segment of accumulators for each:

        accs[:LENGTH]      output frame `frame - LAG`, which this input frame finishes
        accs[-LENGTH:]     output frame `frame`, which it starts

    With a stride along time, each iteration takes that many input frames, which are its phases.
    """
    LAG: tl.constexpr = WINDOW.accumulators - 1
    LENGTH: tl.constexpr = SEGMENT.length
    PHASES: tl.constexpr = WINDOW.phases
    PIECES: tl.constexpr = SEGMENT.pieces // PHASES
    batch, frames, height, width = decode(y.size, BLOCK.index)
    steps, chunk_frames = decode(work, BLOCK.index)
    segments = tl.cdiv(width, LENGTH)
    rows = Rows(batch * height * segments, 1, height, segments)
    # Programs that read the same input are neighbours, so that it is still in L2.
    groups, rest = take_block(program_number(first_program, BLOCK.index), WINDOW.unpadded, BLOCK.n)
    f, rest, row_tiles = rest % LAYOUT.filters, rest // LAYOUT.filters, tl.cdiv(rows.total, BLOCK.m)
    first_row, first_frame = rest % row_tiles * BLOCK.m, rest // row_tiles * chunk_frames

    segment = position_of(first_row + tl.arange(0, BLOCK.m), rows)
    windows = locate_windows(x, Position(segment.sample, segment.t, segment.h, segment.w * LENGTH), WINDOW)
    column, is_row = columns_of(groups, WINDOW), tl.full((1, 1), True, tl.int1)
    own_filters = filters + (LAYOUT.first + f * LAYOUT.filter_step + column)
    before = Spatial(*decode(x.before, BLOCK.index))

    row = first_row * LENGTH + tl.arange(0, BLOCK.m * LENGTH)
    positions = Rows(rows.total * LENGTH, 1, height, segments * LENGTH)
    at, offset, exists = _locate_outputs(y, row, groups * LAYOUT.filters + f, positions)
    exists &= (groups < WINDOW.unpadded)[None, :]
    out_channel = clamped(groups, WINDOW.unpadded)[None, :] * LAYOUT.filters + f
    frame_step = aligned(decode(y.strides, BLOCK.index)[2], y.access)

    fresh = [new_accumulator(x.data, BLOCK.m, BLOCK.n)] * LENGTH
    accs = fresh * (LAG + 1)
    last = tl.minimum(chunk_frames, frames - first_frame) + LAG - 1
    for depth in range(last + 1):
        frame = first_frame + depth
        t = frame * WINDOW.t.stride - before.t
        for phase in tl.static_range(PHASES):
            end = steps
            if LAG > 0:  # Zero padding adds nothing.
                end = tl.where(locate_frame(t, phase, windows.size, WINDOW)[1], end, 0)
            if LAG * PHASES + phase >= WINDOW.t.taps:  # Nor does a frame past the last window.
                end = tl.where(depth < last, end, 0)
            for step in range(end):
                piece, channel = tl.cast(step, BLOCK.index), 0
                if WINDOW.groups > 1:
                    piece, channel = piece % PIECES, piece // PIECES
                taps = first_taps(phase * PIECES + piece, WINDOW, SEGMENT)
                inputs = load_inputs(x, windows, t, taps, channel, column, is_row, WINDOW, SEGMENT)
                first = taps.t * LAYOUT.t_step + taps.h * LAYOUT.h_step + taps.w * LAYOUT.w_step
                weights = own_filters + (first + channel * LAYOUT.channel_step)
                accs = _add_piece(accs, inputs, weights, phase, WINDOW, SEGMENT, LAYOUT)

        # As one tile of positions, the segments can be stored in vectors in any layout.
        done, is_due = Position(at.sample, tl.maximum(frame - LAG, 0), at.h, at.w), exists & (depth >= LAG)
        place = offset + done.t * frame_step
        oldest = apply_epilogues(
            epilogues, interleave(accs[:LENGTH]), done, out_channel, is_due, place, y.access
        )
        store_tile(y.data, place, oldest, is_due, y.access)
        accs = accs[LENGTH:] + fresh


@triton.jit
def _add_piece(
    accs: tl.tuple,
    inputs: tl.tuple,
    filters: tl.tensor,
    PHASE: tl.constexpr,
    WINDOW: tl.constexpr,
    SEGMENT: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """Add one piece's products. `filters` points at its first weight; the oldest sums take the last tap."""
    LENGTH: tl.constexpr = SEGMENT.length
    TAPS: tl.constexpr = SEGMENT.taps
    LAG: tl.constexpr = WINDOW.accumulators - 1
    SLOT_STEP: tl.constexpr = WINDOW.phases * LAYOUT.t_step
    # The accumulators before FIRST are past their last time tap.
    FIRST: tl.constexpr = 1 if LAG * WINDOW.phases + PHASE >= WINDOW.t.taps else 0
    updated = accs[: FIRST * LENGTH]
    for slot in tl.static_range(FIRST, LAG + 1):
        weights: tl.tuple = []
        for tap in tl.static_range(TAPS):
            weights += [tl.load(advanced(filters, (LAG - slot) * SLOT_STEP + tap * LAYOUT.w_step))]
        for output in tl.static_range(LENGTH):
            acc = accs[slot * LENGTH + output]
            for tap in tl.static_range(TAPS):
                acc = tl.fma(inputs[SEGMENT.under[output * TAPS + tap]], weights[tap], acc)
            updated += [acc]
    return updated


@triton.jit
def _locate_outputs(y: Strided, row: tl.tensor, channel: tl.tensor, rows: Rows) -> tl.tuple:
    """Return the positions, their offsets in frame 0, and their mask. `rows` pads w to whole segments."""
    _batch, _frames, _height, width = decode(y.size, row.dtype)
    if y.access.by_row:
        width = aligned(width, y.access)
    offset, is_row = locate_tile(y, row, channel, rows)
    at = position_of(row, rows)
    at = Position(at.sample, at.t, at.h, tl.minimum(at.w, width - 1))
    return at, offset, is_row & (row % rows.w < width)[:, None]


def fprop(plan: Plan, tensors: ConvTensors, geometry: ConvGeometry, config: DepthwiseConfig) -> None:
    filters = _pack_filters(plan, tensors.weight, geometry.groups)
    x = tensors.x[0].packed(plan, geometry.groups, across_groups=True)
    axes, modes = geometry.axes, geometry.padding_modes
    _convolve(plan, x, config, filters, tensors.result, axes, modes, tensors.epilogues)
    fill_moments(plan, tensors)


def dgrad(plan: Plan, tensors: ConvTensors, geometry: ConvGeometry, config: DepthwiseConfig) -> None:
    filters = _pack_filters(plan, tensors.weight, geometry.groups).transpose(0, 1)
    dy = tensors.dy.packed(plan, geometry.groups, across_groups=True)
    convolve = functools.partial(_convolve, plan, dy, config)
    write_phases(plan, convolve, filters, tensors.result, geometry.axes, tensors.epilogues)
    add_borders(plan, convolve, filters, tensors.result, geometry)


def _pack_filters(plan: Plan, weight: torch.Tensor, groups: int) -> torch.Tensor:
    """Return [filter, channel, t, h, w, group], widened here so that the main loop need not do it."""
    by_channel, dtype = weight.transpose(0, 1), accumulator_dtype(weight.dtype)
    return pack(plan, by_channel, groups, False, across_groups=True, dtype=dtype).data.movedim(4, 0)


def _convolve(
    plan: Plan,
    x: Packed,
    config: DepthwiseConfig,
    filters: torch.Tensor,
    y: torch.Tensor,
    axes: Sequence[Axis],
    padding_modes: Sequence[str],
    epilogues: Sequence[Epilogue],
    phase: Sequence[slice] = (),
) -> None:
    """Launch the kernel. For dgrad it applies the filters in reverse, and fills the slices `phase` of `y`."""
    y = y[:, :, *phase]
    window = window_over(x, axes, padding_modes, config.diagonal)
    segment = segment_of(window, config.block_w, window.w.taps if config.unroll else 1)
    batch, _, frames, height, width = y.shape
    rows, chunks = batch * height * ceil_div(width, segment.length), ceil_div(frames, config.frames)
    counts = [rows * segment.length, *counts_of(x, axes)]
    index = index_dtype(filters, y, *tensors_in((x.prologue, epilogues)), counts=counts)
    block = Blocks(index, config.block_m, config.block_n)
    plan.launch(
        depthwise_kernel,
        chunks * len(filters) * count_tiles(rows, x.unpadded, block),
        source_of(x, axes),
        filters,
        strided(y, _access_of(y, len(filters), segment.length)),
        chain_of(epilogues, phase),
        # Were the steps a constant, LLVM would unroll the main loop and hoist its addresses until they spill.
        encode((window.groups * segment.pieces // window.phases, ceil_div(frames, chunks))),
        WINDOW=window,
        SEGMENT=segment,
        LAYOUT=_Layout(len(filters), *filter_steps(filters, reverse=bool(phase))),
        BLOCK=block,
        num_warps=config.num_warps,
        num_stages=1,
    )


def _access_of(y: torch.Tensor, filters: int, length: int) -> Access:
    """Return how to store `y`. A vector of positions must lie within one segment and one output row."""
    access = access_of(y, filters, interleaved=filters > 1)
    if access.channels_inner:
        return access
    vector = min(access.vector, length)
    is_vector = vector > 1 and y.shape[4] % vector == 0
    return Access(False, vector, by_row=True) if is_vector else Access(False, 1)
