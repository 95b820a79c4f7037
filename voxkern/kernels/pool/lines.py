"""How the pooling kernels find, load and store their items.

A coordinate is [items, 1]. An entry is [items, lanes], and a line is a tuple of entries.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from voxkern.kernels.indexing import Rows, Spatial, decode, in_range, split_rows
from voxkern.kernels.strided import Strided, aligned, rows_of
from voxkern.kernels.tiling import program_number


class Items(NamedTuple):
    """A program's items. Each has a block of channels, and a cell of the grid of items along (t, h, w)."""

    exists: tl.tensor
    sample: tl.tensor
    channel: tl.tensor  # [items, lanes]
    t: tl.tensor
    h: tl.tensor
    w: tl.tensor


@triton.jit
def locate_items(
    first_program: tl.tensor | None, grid: tl.tuple, POOL: tl.constexpr, ACCESS: tl.constexpr
) -> Items:
    item = program_number(first_program, POOL.index) * POOL.items + tl.arange(0, POOL.items)[:, None]
    items: Items = numbered_items(item, grid, POOL, ACCESS)
    return items


@triton.jit
def numbered_items(item: tl.tensor, grid: tl.tuple, POOL: tl.constexpr, ACCESS: tl.constexpr) -> Items:
    items, frames, height, width = decode(grid, POOL.index)
    # Neighbouring threads are neighbours in memory.
    if ACCESS.channels_inner:
        group = item % POOL.groups
        sample, t, h, w = split_rows(item // POOL.groups, frames, height, width)
    else:
        volume, t, h, w = split_rows(item, frames, height, width)
        sample, group = volume // POOL.groups, volume % POOL.groups
    return Items(item < items, sample, group * POOL.lanes + tl.arange(0, POOL.lanes)[None, :], t, h, w)


@triton.jit
def _piece(tensor: Strided, items: Items, at: Spatial, START: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Pointers to WIDTH entries along w, from START past `at`."""
    ACCESS: tl.constexpr = tensor.access
    steps = [aligned(step, ACCESS) for step in decode(tensor.strides, items.sample.dtype)]
    sample_step, channel_step, t_step, h_step, w_step = steps
    channel = items.channel if ACCESS.channels_inner and ACCESS.run > 1 else items.channel * channel_step
    if ACCESS.channels_inner or ACCESS.run == 1:
        along = (at.w + START) * w_step
    else:
        along = at.w + START + tl.arange(0, WIDTH)[None, :]
    return tensor.data + (items.sample * sample_step + channel + at.t * t_step + at.h * h_step + along)


@triton.jit
def _columns(piece: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """The WIDTH columns of a piece. A thread holds its whole vector, so this moves no data."""
    parts = [piece]
    for level in tl.static_range(1, 4):
        if WIDTH >> level > 0:
            pairs = [tl.split(tl.reshape(part, (piece.shape[0], WIDTH >> level, 2))) for part in parts]
            parts = [pair[0] for pair in pairs] + [pair[1] for pair in pairs]
    return parts


@triton.jit
def _vector(parts: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    """The inverse of `_columns`."""
    for level in tl.static_range(1, 4):
        if WIDTH >> level > 0:
            pairs = [tl.join(parts[i], parts[i + (WIDTH >> level)]) for i in tl.tuple(range(WIDTH >> level))]
            parts = [tl.reshape(pair, (pair.shape[0], 1 << level)) for pair in pairs]
    return parts[0]


@triton.jit
def load_line(
    tensor: Strided, items: Items, at: Spatial, mask: tl.tensor, OTHER: tl.constexpr, LINE: tl.constexpr
) -> tl.tuple:
    """The entries at `at.w + LINE.places`. A piece lies wholly inside the line or wholly outside it."""
    PIECES: tl.constexpr = len(LINE.starts)
    width = rows_of(tensor, items.w.dtype).w
    line: tl.tuple = []
    for i in tl.static_range(PIECES):
        pointers = _piece(tensor, items, at, LINE.starts[i], LINE.widths[i])
        piece = tl.load(pointers, mask & in_range(at.w + LINE.starts[i], width), OTHER)
        line += _columns(piece, LINE.widths[i])
    return line


@triton.jit
def store_line(tensor: Strided, items: Items, at: Spatial, mask: tl.tensor, line: tl.tuple) -> None:
    WIDTH: tl.constexpr = 1 if tensor.access.channels_inner else tensor.access.run
    width = rows_of(tensor, items.w.dtype).w
    for first in tl.static_range(0, len(line), WIDTH):
        piece = _vector(line[first : first + WIDTH], WIDTH).to(tensor.data.dtype.element_ty)
        tl.store(_piece(tensor, items, at, first, WIDTH), piece, mask & (at.w + first < width))


@triton.jit
def counted_taps(output: tl.tensor, size: tl.tensor, AXIS: tl.constexpr, POOL: tl.constexpr) -> tl.tensor:
    """One axis's factor of an average's divisor. It is 1 for windows that do not exist."""
    start = output * AXIS.stride - AXIS.before
    if POOL.count_include_pad:
        count = tl.minimum(size + AXIS.after - start, AXIS.taps)
    else:
        count = tl.minimum(start + AXIS.taps, size) - tl.maximum(start, 0)
    return tl.maximum(count, 1)


@triton.jit
def label(at: Spatial, tap: Spatial, size: Rows, POOL: tl.constexpr) -> tl.tensor:
    """What the winners hold if the input `at` wins, through `tap`."""
    if POOL.indices:
        number = (at.t * size.h + at.h) * size.w + at.w
    else:
        number = (tap.t * POOL.h.taps + tap.h) * POOL.w.taps + tap.w
    return number
