"""The depthwise kernels' loads. A row of their tiles is a segment: neighbouring outputs along w.

A segment's windows overlap, so each input under them is loaded and widened once, and then meets several taps:

    inputs    0 1 2 3 4 5
    output 0  a b c
    output 1    a b c          a segment of 4 outputs, under the taps a, b and c
    output 2      a b c
    output 3        a b c

A column is a group, so a warp's loads are neighbours in memory. The taps that share inputs are a piece: a
whole row of the window, or a part of one.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl

from voxkern.geometry.window import Axis, ceil_div
from voxkern.kernels.constant import Constant
from voxkern.kernels.conv.window import Source, Window, Windows, frame_step_of, source_index, stored
from voxkern.kernels.indexing import Spatial, decode, in_range
from voxkern.kernels.pack import Packed


class Segment(Constant):
    length: int  # The number of outputs.
    taps: int  # The taps in a piece.
    row_pieces: int
    pieces: int  # The pieces that feed one accumulator.
    inputs: int  # The number of inputs under a piece.
    places: tuple[int, ...]  # Each input's distance along w from the first.
    under: tuple[int, ...]  # At `output * taps + tap`, the input that those two multiply.


def segment_of(window: Window, length: int, max_taps: int) -> Segment:
    row = window.w
    pieces = ceil_div(row.taps, max_taps)
    taps = ceil_div(row.taps, pieces)
    read = [output * row.stride + tap * row.dilation for output in range(length) for tap in range(taps)]
    places = tuple(sorted(set(read)))
    under = tuple(map(places.index, read))
    return Segment(length, taps, pieces, window.taps // row.taps * pieces, len(places), places, under)


def counts_of(x: Packed, axes: Sequence[Axis]) -> list[int]:
    """Return the counts for `index_dtype`. They include cached frames, and a start in the padding."""
    positions = len(x.data) * math.prod(axis.size for axis in axes) + axes[2].padded_size
    return [positions * x.pitch, *(axis.padded_size for axis in axes)]


@triton.jit
def columns_of(groups: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """Return the [1, N] columns. A ragged tile wraps around, so its loads need no mask and stay vectors."""
    if WINDOW.channels % groups.numel.value != 0:
        groups %= WINDOW.channels
    return groups[None, :]


@triton.jit
def first_taps(piece: tl.tensor, WINDOW: tl.constexpr, SEGMENT: tl.constexpr) -> Spatial:
    row = piece // SEGMENT.row_pieces
    if WINDOW.accumulators == WINDOW.t.taps:
        t_tap, h_tap = 0, row
    else:
        t_tap, h_tap = row // WINDOW.h.taps, row % WINDOW.h.taps
    return Spatial(t_tap, h_tap, piece % SEGMENT.row_pieces * SEGMENT.taps)


@triton.jit
def load_inputs(
    x: Source,
    windows: Windows,
    t: tl.tensor,
    taps: Spatial,
    channel: tl.tensor,
    column: tl.tensor,
    is_row: tl.tensor,
    WINDOW: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> tl.tuple:
    """Load the [M, N] inputs under the piece that starts at `taps`.

    `windows` are the first of each segment, and start at frame `t`. `channel` is within a group.
    """
    INPUTS: tl.constexpr = SEGMENT.inputs
    sample, _t, h, w, size = windows
    frame = source_index(t + taps.t * WINDOW.t.dilation, size.t, WINDOW.t)
    h = source_index(h + taps.h * WINDOW.h.dilation, size.h, WINDOW.h)
    w += taps.w * WINDOW.w.dilation
    if WINDOW.t.padding_mode == "zeros" and (WINDOW.accumulators == 1 or WINDOW.t.stride > 1):
        # A depth loop with no stride skips such frames.
        is_row &= in_range(frame, size.t)
    if WINDOW.h.padding_mode == "zeros":
        is_row &= in_range(h, size.h)
    # A row of zero padding has no width, which leaves each input one comparison for its mask.
    width = tl.where(is_row, size.w, 0)
    masks: tl.tuple = []
    for at in tl.static_range(INPUTS):
        masks += [in_range(source_index(w + SEGMENT.places[at], size.w, WINDOW.w), width)]

    frame_step = frame_step_of(size, WINDOW)
    row = stored(h, WINDOW.h) * (stored(size.w, WINDOW.w) * WINDOW.pitch)
    row += channel * WINDOW.channels + column
    if x.cache is None:
        row += (sample * stored(size.t, WINDOW.t) + stored(frame, WINDOW.t)) * frame_step
        inputs = _load_row(x.data, row, w, size.w, masks, WINDOW, SEGMENT)
    else:
        (cached,) = decode(x.cache_frames, size.t.dtype)
        if frame < cached:
            row += (sample * cached + frame) * frame_step
            inputs = _load_row(x.cache, row, w, size.w, masks, WINDOW, SEGMENT)
        else:
            row += (sample * (size.t - cached) + frame - cached) * frame_step
            inputs = _load_row(x.data, row, w, size.w, masks, WINDOW, SEGMENT)

    if x.prologue.function is not None:
        channel += tl.minimum(column, WINDOW.unpadded - 1) * WINDOW.groups
        fused: tl.tuple = []
        for at in tl.static_range(INPUTS):
            input = x.prologue.function(widened(inputs[at]), sample, channel, *x.prologue.arguments)
            fused += [tl.where(masks[at], input, 0.0).to(inputs[at].dtype)]
        inputs = fused
    return [widened(input) for input in inputs]


@triton.jit
def _load_row(
    data: tl.tensor,
    row: tl.tensor,
    w: tl.tensor,
    width: tl.tensor,
    masks: tl.tuple,
    WINDOW: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> tl.tuple:
    INPUTS: tl.constexpr = SEGMENT.inputs
    first = data + (row + w * WINDOW.pitch)
    inputs: tl.tuple = []
    for at in tl.static_range(INPUTS):
        if WINDOW.w.copies or WINDOW.w.repeats > 1:
            index = stored(source_index(w + SEGMENT.places[at], width, WINDOW.w), WINDOW.w)
            input = data + (row + index * WINDOW.pitch)
        else:
            input = advanced(first, SEGMENT.places[at] * WINDOW.pitch)
        inputs += [tl.load(input, masks[at], 0.0)]
    return inputs


@triton.jit
def advanced(pointer: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Add a distance that becomes a load's immediate offset, so that a segment needs only one address."""
    return pointer + tl.full((), DISTANCE, tl.int64)


@triton.jit
def widened(tile: tl.tensor) -> tl.tensor:
    return tile.to(tl.float64 if tile.dtype == tl.float64 else tl.float32)


@triton.jit
def interleave(tiles: tl.tuple) -> tl.tensor:
    """Join the tiles, so that row i of tile j becomes row `i * len(tiles) + j`."""
    if len(tiles) == 1:
        tile = tiles[0]
    else:
        even = interleave([tiles[2 * i] for i in tl.tuple(range(len(tiles) // 2))])
        odd = interleave([tiles[2 * i + 1] for i in tl.tuple(range(len(tiles) // 2))])
        tile = tl.join(even, odd).permute(0, 2, 1).reshape(2 * even.shape[0], even.shape[1])
    return tile
