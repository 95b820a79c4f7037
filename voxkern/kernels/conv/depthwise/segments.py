"""What the depthwise kernels load. A row of their tiles is a run: neighbouring outputs along w.

A run's windows overlap, so each entry under them is loaded and widened once, and then meets several taps:

    entries   0 1 2 3 4 5
    output 0  a b c
    output 1    a b c          a run of 4 outputs, under the taps a, b and c
    output 2      a b c
    output 3        a b c

A column is a group, so a warp's loads are neighbours in memory. The taps that share entries are a piece: a
whole line of the window, or a part of one.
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
    length: int  # in outputs
    taps: int  # of a piece
    pieces_a_line: int
    pieces: int  # that feed one accumulator
    entries: int  # under a piece
    places: tuple[int, ...]  # of those, along w from the first
    under: tuple[int, ...]  # at `output * taps + tap`, the entry that they multiply


def segment_of(window: Window, length: int, most_taps: int) -> Segment:
    line = window.w
    pieces = ceil_div(line.taps, most_taps)
    taps = ceil_div(line.taps, pieces)
    read = [output * line.stride + tap * line.dilation for output in range(length) for tap in range(taps)]
    places = tuple(sorted(set(read)))
    under = tuple(map(places.index, read))
    return Segment(length, taps, pieces, window.taps // line.taps * pieces, len(places), places, under)


def counts_of(x: Packed, axes: Sequence[Axis]) -> list[int]:
    """For `index_dtype`. The axes count a history's frames, and a run may start in the padding."""
    positions = len(x.data) * math.prod(axis.size for axis in axes) + axes[2].padded_size
    return [positions * x.pitch, *(axis.padded_size for axis in axes)]


@triton.jit
def columns_of(groups: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """As [1, N]. The end of a ragged tile wraps around, so its loads need no mask and stay vectors."""
    if WINDOW.channels % groups.numel.value != 0:
        groups %= WINDOW.channels
    return groups[None, :]


@triton.jit
def first_taps(piece: tl.tensor, WINDOW: tl.constexpr, SEGMENT: tl.constexpr) -> Spatial:
    line = piece // SEGMENT.pieces_a_line
    if WINDOW.accumulators == WINDOW.t.taps:
        t_tap, h_tap = 0, line
    else:
        t_tap, h_tap = line // WINDOW.h.taps, line % WINDOW.h.taps
    return Spatial(t_tap, h_tap, piece % SEGMENT.pieces_a_line * SEGMENT.taps)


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
    """The entries [M, N] under the piece that starts at `taps`, of the runs whose first `windows` are given.

    Those start at frame `t`. `channel` is within a group.
    """
    ENTRIES: tl.constexpr = SEGMENT.entries
    sample, _t, h, w, size = windows
    frame = source_index(t + taps.t * WINDOW.t.dilation, size.t, WINDOW.t)
    h = source_index(h + taps.h * WINDOW.h.dilation, size.h, WINDOW.h)
    w += taps.w * WINDOW.w.dilation
    if WINDOW.t.padding_mode == "zeros" and (WINDOW.accumulators == 1 or WINDOW.t.stride > 1):
        # A diagonal walk with no stride skips such frames.
        is_row &= in_range(frame, size.t)
    if WINDOW.h.padding_mode == "zeros":
        is_row &= in_range(h, size.h)
    # A line of zero padding has no width, which leaves each entry one comparison for its mask.
    width = tl.where(is_row, size.w, 0)
    masks: tl.tuple = []
    for at in tl.static_range(ENTRIES):
        masks += [in_range(source_index(w + SEGMENT.places[at], size.w, WINDOW.w), width)]

    frame_step = frame_step_of(size, WINDOW)
    line = stored(h, WINDOW.h) * (stored(size.w, WINDOW.w) * WINDOW.pitch) + (
        channel * WINDOW.channels + column
    )
    if x.history is None:
        line += (sample * stored(size.t, WINDOW.t) + stored(frame, WINDOW.t)) * frame_step
        entries = _load_line(x.data, line, w, size.w, masks, WINDOW, SEGMENT)
    else:
        (earlier,) = decode(x.history_frames, size.t.dtype)
        if frame < earlier:
            line += (sample * earlier + frame) * frame_step
            entries = _load_line(x.history, line, w, size.w, masks, WINDOW, SEGMENT)
        else:
            line += (sample * (size.t - earlier) + frame - earlier) * frame_step
            entries = _load_line(x.data, line, w, size.w, masks, WINDOW, SEGMENT)

    if x.prologue.function is not None:
        channel += tl.minimum(column, WINDOW.unpadded - 1) * WINDOW.groups
        fused: tl.tuple = []
        for at in tl.static_range(ENTRIES):
            entry = x.prologue.function(widened(entries[at]), sample, channel, *x.prologue.arguments)
            fused += [tl.where(masks[at], entry, 0.0).to(entries[at].dtype)]
        entries = fused
    return [widened(entry) for entry in entries]


@triton.jit
def _load_line(
    data: tl.tensor,
    line: tl.tensor,
    w: tl.tensor,
    width: tl.tensor,
    masks: tl.tuple,
    WINDOW: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> tl.tuple:
    ENTRIES: tl.constexpr = SEGMENT.entries
    first = data + (line + w * WINDOW.pitch)
    entries: tl.tuple = []
    for at in tl.static_range(ENTRIES):
        if WINDOW.w.copies or WINDOW.w.repeats > 1:
            index = stored(source_index(w + SEGMENT.places[at], width, WINDOW.w), WINDOW.w)
            entry = data + (line + index * WINDOW.pitch)
        else:
            entry = advanced(first, SEGMENT.places[at] * WINDOW.pitch)
        entries += [tl.load(entry, masks[at], 0.0)]
    return entries


@triton.jit
def advanced(pointer: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """The distance becomes part of a load's instruction, so a whole run needs only one address."""
    return pointer + tl.full((), DISTANCE, tl.int64)


@triton.jit
def widened(tile: tl.tensor) -> tl.tensor:
    return tile.to(tl.float64 if tile.dtype == tl.float64 else tl.float32)


@triton.jit
def interleave(tiles: tl.tuple) -> tl.tensor:
    """Row i of tile j becomes row `i * len(tiles) + j`."""
    if len(tiles) == 1:
        tile = tiles[0]
    else:
        even = interleave([tiles[2 * i] for i in tl.tuple(range(len(tiles) // 2))])
        odd = interleave([tiles[2 * i + 1] for i in tl.tuple(range(len(tiles) // 2))])
        tile = tl.join(even, odd).permute(0, 2, 1).reshape(2 * even.shape[0], even.shape[1])
    return tile
