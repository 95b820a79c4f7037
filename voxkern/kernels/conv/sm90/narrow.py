"""fprop and stride-1 dgrad with three time taps, for filters that fit in shared memory: the diagonal sum.

    y[n, t, h, w, f] = epilogues(sum over kt, kh, kw and c of x[n, t + kt, h + kh, w + kw, c] * w[f, c, k])

    n  sample             f  filter              t, h, w     output position; x is indexed with its padding
    c  input channel      k  tap (kt, kh, kw)

    M = (h, w) of a tile      N = (kt, f)      K = (kh, kw, c)

A warp group runs a depth loop along time through its tile (see `tile`). Each input frame is copied once, and
one wgmma multiplies it by the filters of all three time taps:

    accumulator's columns      [ tap 2      | tap 1      | tap 0      ]
    input frame p adds to      [ y[p - 2]   | y[p - 1]   | y[p]       ]
                                 stored      <- the others move left, and zeros come in

The two warp groups share the filters, and after that never wait for each other. So one's stores and
epilogues hide behind the other's products.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from voxkern.geometry.window import ceil_div
from voxkern.kernels.conv.fusion import Chain
from voxkern.kernels.conv.sm90 import ptx
from voxkern.kernels.conv.sm90.filters import load_filters
from voxkern.kernels.conv.sm90.halo import copy_halo, plan_fetch
from voxkern.kernels.conv.sm90.main_loop import step
from voxkern.kernels.conv.sm90.output import Output, new_welford, store_moments, store_tiles
from voxkern.kernels.conv.sm90.tile import Work, locate_item
from voxkern.kernels.indexing import Position, decode
from voxkern.kernels.tiling import program_number

# The second warp group starts about half a step late, so that the two do not store at the same time.
_STAGGER_NANOSECONDS = tl.constexpr(700)


@gluon.jit
def narrow_kernel(
    x: tl.tuple,
    filters: tl.tensor,
    y: Output,
    epilogues: Chain,
    work: Work,
    VOLUME: tl.constexpr,
    TILE: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Compute an equal share of consecutive work items, as one depth loop for each tile that it touches."""
    HALO: tl.constexpr = TILE.halo
    BLOCKS: tl.constexpr = y.layout.filters // TILE.filters
    FILTER_BYTES: tl.constexpr = TILE.steps * TILE.filter_bytes
    FRAME: tl.constexpr = TILE.filters // 2  # An accumulator's registers for one output frame.
    buffer, shared = ptx.allocate_shared(FILTER_BYTES + 4 * HALO.bytes)
    program, work = program_number(first_program, gl.int32), Work(*decode(work, gl.int32))
    worker, block = program // BLOCKS, program % BLOCKS
    first_filter = block * TILE.filters

    load_filters(shared, filters + block * (FILTER_BYTES // 2), FILTER_BYTES)
    warp_group = ptx.warp_group()
    ptx.sleep(warp_group * _STAGGER_NANOSECONDS)
    halos, stage = shared + FILTER_BYTES + warp_group * (2 * HALO.bytes), 0

    # Moving accumulators by plain assignment makes ptxas serialise the wgmma instructions (C7514).
    one = gl.cast(work.frames > 0, gl.float32)
    # The loop skips leading frames of zeros, as long as they finish no output.
    zero_frames = gl.minimum(decode(x[0].before, gl.int32)[0], 2) if VOLUME.t.padding_mode == "zeros" else 0
    welford = new_welford(TILE)
    share, sample_items = gl.cdiv(work.items, work.workers), work.pairs * work.frames
    item = worker * share
    end = item + gl.minimum(share, work.items - item)
    while item < end:
        sample, first_frame, h, w = locate_item(item, work, TILE)
        frames = gl.minimum(work.frames - first_frame, end - item)
        start, stop = gl.maximum(first_frame, zero_frames), first_frame + frames + 2
        first_fetch = plan_fetch(halos + stage, x, Position(sample, start, h, w), 0, True, VOLUME, HALO)
        copy_halo(first_fetch, VOLUME, HALO)
        accs = ptx.new_accumulators(TILE.rows, TILE.n)
        gl.assume(start < stop)  # A path around the loop makes ptxas serialise the wgmma too (C7515).
        for t in range(start, stop):
            accs = ptx.pin(accs)
            for chunk in gl.static_range(gl.constexpr(TILE.chunks)):
                ptx.wait_for_copies()
                ptx.warp_group_barrier()  # This halo tile has landed, and no warp still reads the other.
                halo, stage = halos + stage, HALO.bytes - stage
                ahead = Position(sample, t + (chunk + 1) // TILE.chunks, h, w)
                channel = (chunk + 1) % TILE.chunks * TILE.chunk
                fetch = plan_fetch(halos + stage, x, ahead, channel, ahead.t < stop, VOLUME, HALO)
                accs = step(accs, halo, shared + chunk * TILE.filter_bytes, fetch, None, VOLUME, TILE)
            accs = ptx.drain(accs)
            done = Position(sample, t - 2, h, w)
            is_own = done.t >= first_frame
            welford = store_tiles(accs, welford, y, epilogues, done, first_filter, is_own, TILE)
            accs = [[value * one for value in acc[FRAME:]] + ptx.zeros(FRAME) for acc in accs]
        item += frames
        if y.partials is not None:  # noqa: SIM102
            if (item == end) | (item % sample_items == 0):
                slot = worker - sample * sample_items // share
                store_moments(welford, y, sample, slot, first_filter, TILE)
                welford = new_welford(TILE)
    ptx.keep_alive(buffer)


def workers_per_sample(work: Work) -> int:
    """Return the most shares that can overlap one sample's items."""
    return ceil_div(work.pairs * work.frames - 1, ceil_div(work.items, work.workers)) + 1
