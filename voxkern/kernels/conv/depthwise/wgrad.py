"""wgrad of a depthwise layer.

    dw[g, f, c, k] = sum over n and o of dy[n, g, f, o] * x[n, g, c, o * stride + k * dilation - before]

    n  sample      f  filter, within its group           o  output position (t, h, w)
    g  group       c  input channel, within its group    k  tap (t, h, w)

The result is tiny and the sum is huge, so it is split among programs, and `split_sum` adds them up. Each
program runs several depth loops. A depth loop takes a tile of segments, and steps along time.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import ceil_div
from voxkern.kernels.constant import Constant
from voxkern.kernels.conv.depthwise.config import DepthwiseGradientConfig
from voxkern.kernels.conv.depthwise.segments import (
    advanced,
    columns_of,
    counts_of,
    first_taps,
    interleave,
    load_inputs,
    segment_of,
    widened,
)
from voxkern.kernels.conv.interface import ConvTensors
from voxkern.kernels.conv.window import Source, locate_windows, source_of, window_over
from voxkern.kernels.indexing import Position, Spatial, decode, encode, in_range, index_dtype, split_rows
from voxkern.kernels.split_sum import new_partials, sum_partials
from voxkern.kernels.strided import significant_strides
from voxkern.kernels.tiling import Blocks, new_accumulator, program_number, take_block
from voxkern.runtime.plan import Plan


class _Layout(Constant):
    """The strides of the packed dy, and of the [split, filter, tap, channel] result."""

    dy_pitch: int
    filters: int  # per group
    split_step: int
    filter_step: int
    tap_step: int
    channel_step: int


class _Loops(NamedTuple):
    """The depth loops. Each tile of segments covers the frames `first` to `end`, `chunk_frames` to a loop."""

    rows: tl.tensor  # The segments in one frame of the batch.
    frames: tl.tensor  # dy's, as are the height and the width.
    height: tl.tensor
    width: tl.tensor
    first: tl.tensor
    end: tl.tensor
    chunk_frames: tl.tensor
    splits: tl.tensor  # The split-K count.


@triton.jit
def depthwise_gradient_kernel(
    x: Source,
    dy: tl.tensor,
    result: tl.tensor,
    work: tl.tuple,
    WINDOW: tl.constexpr,
    SEGMENT: tl.constexpr,
    PIECES: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Sum PIECES pieces of the window, for one (f, c) pair of each group.

        M = (n, h, segment along w)      N = g      accs = (piece, time tap, tap along w)

    With the diagonal sum it keeps a segment of dy for each time tap, the newest first, so that each input
    meets every frame that it fed. The sums stay spread over the tile's rows until the end.
    """
    TAPS: tl.constexpr = SEGMENT.taps
    IN_FLIGHT: tl.constexpr = WINDOW.accumulators
    OVERHANGS: tl.constexpr = IN_FLIGHT * WINDOW.phases > WINDOW.t.taps  # The oldest sums lack a time tap.
    KEPT: tl.constexpr = (IN_FLIGHT - 1) * SEGMENT.length
    PADDED: tl.constexpr = triton.next_power_of_2(TAPS)
    TAP_TILES: tl.constexpr = (SEGMENT.pieces + PIECES - 1) // PIECES
    loops, before = _Loops(*decode(work, BLOCK.index)), Spatial(*decode(x.before, BLOCK.index))
    # Programs that read the same positions are neighbours, so that those are still in L2.
    program = program_number(first_program, BLOCK.index)
    first_piece = program % TAP_TILES * PIECES
    groups, rest = take_block(program // TAP_TILES, WINDOW.unpadded, BLOCK.n)
    channel, f = rest % WINDOW.groups, rest // WINDOW.groups % LAYOUT.filters
    column, split = columns_of(groups, WINDOW), rest // (WINDOW.groups * LAYOUT.filters)

    row_tiles = tl.cdiv(loops.rows, BLOCK.m)
    zeros = new_accumulator(dy, BLOCK.m, BLOCK.n)
    accs = [zeros] * (PIECES * IN_FLIGHT * TAPS)
    for loop in range(split, row_tiles * tl.cdiv(loops.end - loops.first, loops.chunk_frames), loops.splits):
        row = (loop % row_tiles * BLOCK.m + tl.arange(0, BLOCK.m))[:, None]
        segment = split_rows(row, 1, loops.height, tl.cdiv(loops.width, SEGMENT.length))
        is_row = row < loops.rows
        # A ragged segment moves back, and skips the outputs of its neighbour. Windows past the end of the row
        # would carry a NaN to taps that never meet it.
        w = tl.minimum(segment.w * SEGMENT.length, loops.width - SEGMENT.length)
        skipped = tl.where(is_row, segment.w * SEGMENT.length - w, SEGMENT.length)
        windows = locate_windows(x, Position(segment.sample, segment.t, segment.h, w), WINDOW)
        position = (segment.sample * loops.frames * loops.height + segment.h) * loops.width + w
        offset = position * LAYOUT.dy_pitch + (f * WINDOW.channels + column)

        start = loops.first + loop // row_tiles * loops.chunk_frames
        older = [zeros] * KEPT
        for slot in range(IN_FLIGHT - 1, 0, -1):
            older = (_load_dy(dy, offset, skipped, start - slot, loops, SEGMENT, LAYOUT) + older)[:KEPT]
        for step in range(tl.minimum(loops.chunk_frames, loops.end - start)):
            dys = _load_dy(dy, offset, skipped, start + step, loops, SEGMENT, LAYOUT) + older
            t = (start + step) * WINDOW.t.stride - before.t
            updated: tl.tuple = []
            for piece in tl.static_range(PIECES):
                # A piece past the last repeats it, and is not stored.
                taps = first_taps(tl.minimum(first_piece + piece, SEGMENT.pieces - 1), WINDOW, SEGMENT)
                is_read = is_row
                if OVERHANGS:
                    is_read &= (start + step - loops.frames + 1) * WINDOW.t.stride + taps.t < WINDOW.t.taps
                inputs = load_inputs(x, windows, t, taps, channel, column, is_read, WINDOW, SEGMENT)
                updated += _add_piece(accs[piece * IN_FLIGHT * TAPS :], inputs, dys, IN_FLIGHT, SEGMENT)
            accs, older = updated, dys[:KEPT]

    result += split * LAYOUT.split_step + channel * LAYOUT.channel_step
    result += (groups[None, :] * LAYOUT.filters + f) * LAYOUT.filter_step
    tap = tl.arange(0, PADDED)[:, None]
    for piece in tl.static_range(PIECES):
        taps = first_taps(first_piece + piece, WINDOW, SEGMENT)
        first_tap = (taps.t * WINDOW.h.taps + taps.h) * WINDOW.w.taps + taps.w
        is_tap = (tap < TAPS) & (taps.w + tap < WINDOW.w.taps) & (first_piece + piece < SEGMENT.pieces)
        exists = is_tap & (groups < WINDOW.unpadded)[None, :]
        for slot in tl.static_range(IN_FLIGHT):
            row_accs = accs[(piece * IN_FLIGHT + slot) * TAPS : (piece * IN_FLIGHT + slot + 1) * TAPS]
            joined = interleave(row_accs + [zeros] * (PADDED - TAPS))
            acc = tl.sum(joined.reshape(BLOCK.m, PADDED, BLOCK.n), 0)
            place = (slot * WINDOW.taps + first_tap + tap) * LAYOUT.tap_step
            if OVERHANGS and slot == IN_FLIGHT - 1:
                exists &= slot * WINDOW.phases + taps.t < WINDOW.t.taps
            tl.store(result + place, acc.to(result.dtype.element_ty), exists)


@triton.jit
def _load_dy(
    dy: tl.tensor,
    offset: tl.tensor,
    skipped: tl.tensor,
    frame: tl.tensor,
    loops: _Loops,
    SEGMENT: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """Load the segments at `offset` within a frame, with zeros for the outputs that they skip."""
    LENGTH: tl.constexpr = SEGMENT.length
    first = dy + (offset + frame * (loops.height * loops.width * LAYOUT.dy_pitch))
    skipped = tl.where(in_range(frame, loops.frames), skipped, LENGTH)
    dys: tl.tuple = []
    for output in tl.static_range(LENGTH):
        dys += [widened(tl.load(advanced(first, output * LAYOUT.dy_pitch), skipped <= output, 0.0))]
    return dys


@triton.jit
def _add_piece(
    accs: tl.tuple, inputs: tl.tuple, dys: tl.tuple, IN_FLIGHT: tl.constexpr, SEGMENT: tl.constexpr
) -> tl.tuple:
    """Return the piece's updated accumulators, which are the first of `accs`."""
    LENGTH: tl.constexpr = SEGMENT.length
    TAPS: tl.constexpr = SEGMENT.taps
    updated: tl.tuple = []
    for slot in tl.static_range(IN_FLIGHT):
        for tap in tl.static_range(TAPS):
            acc = accs[slot * TAPS + tap]
            for output in tl.static_range(LENGTH):
                acc = tl.fma(inputs[SEGMENT.under[output * TAPS + tap]], dys[slot * LENGTH + output], acc)
            updated += [acc]
    return updated


def wgrad(plan: Plan, tensors: ConvTensors, geometry: ConvGeometry, config: DepthwiseGradientConfig) -> None:
    gradient = tensors.dy.packed(plan, geometry.groups, across_groups=True)
    input = tensors.x[0].packed(plan, geometry.groups, across_groups=True)
    result = tensors.result.view(*tensors.result.shape[:2], -1).mT  # [filter, tap, channel]
    axes, (batch, frames, height, width) = geometry.axes, gradient.data.shape[:4]
    window = window_over(input, axes, geometry.padding_modes, config.diagonal)
    segment = segment_of(window, min(config.block_w, width), config.taps)
    pieces = min(config.taps // segment.taps, segment.pieces)
    pairs = geometry.in_channels * geometry.out_channels
    tiles = ceil_div(segment.pieces, pieces) * ceil_div(geometry.groups, config.block_n) * pairs

    # The diagonal sum steps through the padded input a stride at a time, less the frames that are zeros.
    time, first, end = axes[0], 0, frames + window.accumulators - 1
    if window.accumulators > 1 and window.t.padding_mode == "zeros":
        first, end = time.before // time.stride, min(ceil_div(time.before + time.size, time.stride), end)
    rows, chunks = batch * height * ceil_div(width, segment.length), ceil_div(end - first, config.frames)
    partials = new_partials(plan, result, min(config.splits, chunks * ceil_div(rows, config.block_m)))
    index = index_dtype(gradient.data, partials, counts=counts_of(input, axes))
    plan.launch(
        depthwise_gradient_kernel,
        tiles * len(partials),
        source_of(input, axes),
        gradient.data,
        partials,
        encode(_Loops(rows, frames, height, width, first, end, ceil_div(end - first, chunks), len(partials))),
        WINDOW=window,
        SEGMENT=segment,
        PIECES=pieces,
        LAYOUT=_Layout(gradient.pitch, geometry.out_channels, *significant_strides(partials)),
        BLOCK=Blocks(index, config.block_m, config.block_n),
        num_warps=config.num_warps,
        num_stages=1,
    )
    sum_partials(plan, partials, result)
