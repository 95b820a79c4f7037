"""fprop and dgrad for any number of filters, with one to three time taps, and dgrad of stride 2.

    y[n, t, h, w, f] = epilogues(sum over kt, kh, kw and c of x[n, t + kt, h + kh, w + kw, c] * w[f, c, k])

    n  sample             f  filter              t, h, w     output position; x is indexed with its padding
    c  input channel      k  tap (kt, kh, kw)

    M = (h, w) of a tile      N = f      K = (kt, c, kh, kw)

N is wide enough without the diagonal sum. A step takes one chunk of channels under one time tap (see `tile`).
The two warp groups share its filters, so they move in step, through two stages of shared memory:

    [ filters 0 | filters 1 ][ halo 0 | halo 1 ][ halo 0 | halo 1 ]      or, if they fit, all the filters
                               warp group 0       warp group 1

A program is persistent, so a tile's first copies land during the last step and the stores of the one before.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from voxkern.kernels.conv.fusion import Chain
from voxkern.kernels.conv.sm90 import ptx
from voxkern.kernels.conv.sm90.filters import copy_filters, load_filters
from voxkern.kernels.conv.sm90.halo import copy_halo, plan_fetch
from voxkern.kernels.conv.sm90.main_loop import step
from voxkern.kernels.conv.sm90.output import Output, new_welford, store_moments, store_tiles
from voxkern.kernels.conv.sm90.tile import Work, locate_item
from voxkern.kernels.indexing import Position, decode
from voxkern.kernels.tiling import program_number


@gluon.jit
def wide_kernel(
    x: tl.tuple,
    filters: tl.tensor,
    y: Output,
    epilogues: Chain,
    work: Work,
    VOLUME: tl.constexpr,
    TILE: tl.constexpr,
    RESIDENT: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Compute every `workers`-th work item. Neighbouring programs then share their input frames in L2."""
    HALO: tl.constexpr = TILE.halo
    BLOCKS: tl.constexpr = y.layout.filters // TILE.filters
    STEP_FILTERS: tl.constexpr = TILE.filter_bytes // 2
    FILTER_BYTES: tl.constexpr = (TILE.steps if RESIDENT else 2) * TILE.filter_bytes
    buffer, shared = ptx.allocate_shared(FILTER_BYTES + 4 * HALO.bytes)
    program, work = program_number(first_program, gl.int32), Work(*decode(work, gl.int32))
    worker, block = program // BLOCKS, program % BLOCKS
    first_filter = block * TILE.filters
    filters += block.to(gl.int64) * (TILE.steps * STEP_FILTERS)
    halos, stage = shared + FILTER_BYTES + ptx.warp_group() * (2 * HALO.bytes), 0

    corner = locate_item(worker, work, TILE)
    source, channel, filter_step = _locate_step(corner, 0, VOLUME, TILE)
    copy_halo(plan_fetch(halos, x, source, channel, True, VOLUME, HALO), VOLUME, HALO)
    if RESIDENT:
        load_filters(shared, filters, FILTER_BYTES)
    else:
        copy_filters(shared, filters + filter_step * STEP_FILTERS, True, TILE.filter_bytes)

    welford = new_welford(TILE)
    for item in range(worker, work.items, work.workers):
        following = locate_item(item + work.workers, work, TILE)
        steps = gl.cdiv(TILE.t.taps - _first_tap(corner.t, TILE), TILE.t.count) * TILE.chunks
        accs = ptx.new_accumulators(TILE.accumulators, TILE.n)
        gl.assume(steps > 0)  # A path around the loop makes ptxas serialise the wgmma (C7515).
        for i in range(steps):
            ptx.wait_for_copies()
            if not RESIDENT:
                ptx.fence_async_proxy()
            ptx.wgmma_wait(0)
            ptx.barrier()  # This stage has landed, and no warp still reads the other.
            halo = halos + stage * HALO.bytes
            own_filters = shared + (filter_step if RESIDENT else stage) * TILE.filter_bytes
            stage = 1 - stage

            is_last = i + 1 == steps
            ahead = _select(is_last, following, corner)
            source, channel, filter_step = _locate_step(ahead, gl.where(is_last, 0, i + 1), VOLUME, TILE)
            has_next = ~is_last | (item + work.workers < work.items)
            next_halo = plan_fetch(halos + stage * HALO.bytes, x, source, channel, has_next, VOLUME, HALO)
            next_filters = shared + stage * TILE.filter_bytes, filters + filter_step * STEP_FILTERS, has_next
            accs = step(accs, halo, own_filters, next_halo, None if RESIDENT else next_filters, VOLUME, TILE)
        welford = store_tiles(ptx.drain(accs), welford, y, epilogues, corner, first_filter, True, TILE)
        if y.partials is not None:  # noqa: SIM102
            if following.sample != corner.sample:
                slot = item % (work.pairs * work.frames) % work.workers
                store_moments(welford, y, corner.sample, slot, first_filter, TILE)
                welford = new_welford(TILE)
        corner = following
    ptx.keep_alive(buffer)


@gluon.jit
def _first_tap(t: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Return the first time tap of output frame `t` that meets no inserted zeros."""
    return (t + TILE.t.skew) % TILE.t.count


@gluon.jit
def _locate_step(corner: Position, i: tl.tensor, VOLUME: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """Return where a tile's step `i` reads the padded input, its first channel, and its filters' index."""
    tap, chunk = _first_tap(corner.t, TILE) + i // TILE.chunks * TILE.t.count, i % TILE.chunks
    t = (corner.t * VOLUME.t.stride + tap - TILE.t.skew) // TILE.t.count
    return Position(corner.sample, t, corner.h, corner.w), chunk * TILE.chunk, tap * TILE.chunks + chunk


@gluon.jit
def _select(condition: tl.tensor, a: Position, b: Position) -> Position:
    return Position(*[gl.where(condition, a[i], b[i]) for i in (0, 1, 2, 3)])


def workers_per_sample(work: Work) -> int:
    return min(work.workers, work.pairs * work.frames)
