"""How the pooling and interpolation kernels locate, load and store their work items.

A coordinate has the shape [items, 1]. An element is [items, vector_channels], and a row is a tuple of
elements along W.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from voxkern.kernels.indexing import Rows, Spatial, decode, in_range, split_rows
from voxkern.kernels.strided import Strided, aligned, rows_of
from voxkern.kernels.tiling import program_number


class Items(NamedTuple):
    """A program's work items. Each has a vector of channels, and a position in the (t, h, w) item grid."""

    exists: tl.tensor
    sample: tl.tensor
    channel: tl.tensor  # [items, vector_channels]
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
    # Number the items so that adjacent threads access adjacent memory.
    if ACCESS.channels_inner:
        group = item % POOL.groups
        sample, t, h, w = split_rows(item // POOL.groups, frames, height, width)
    else:
        volume, t, h, w = split_rows(item, frames, height, width)
        sample, group = volume // POOL.groups, volume % POOL.groups
    return Items(
        item < items,
        sample,
        group * POOL.vector_channels + tl.arange(0, POOL.vector_channels)[None, :],
        t,
        h,
        w,
    )


@triton.jit
def _piece_pointers(
    tensor: Strided, items: Items, at: Spatial, START: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Return pointers to WIDTH elements along W, starting at `at.w + START`."""
    ACCESS: tl.constexpr = tensor.access
    steps = [aligned(step, ACCESS) for step in decode(tensor.strides, items.sample.dtype)]
    sample_step, channel_step, t_step, h_step, w_step = steps
    channel = items.channel if ACCESS.channels_inner and ACCESS.vector > 1 else items.channel * channel_step
    if ACCESS.channels_inner or ACCESS.vector == 1:
        along = (at.w + START) * w_step
    else:
        along = at.w + START + tl.arange(0, WIDTH)[None, :]
    return tensor.data + (items.sample * sample_step + channel + at.t * t_step + at.h * h_step + along)


@triton.jit
def _split_columns(piece: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Split a piece into its WIDTH columns. A thread holds its whole vector, so this moves no data."""
    parts = [piece]
    for level in tl.static_range(1, 4):
        if WIDTH >> level > 0:
            pairs = [tl.split(tl.reshape(part, (piece.shape[0], WIDTH >> level, 2))) for part in parts]
            parts = [pair[0] for pair in pairs] + [pair[1] for pair in pairs]
    return parts


@triton.jit
def _join_columns(parts: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    """Join WIDTH columns into one piece, which undoes `_split_columns`."""
    for level in tl.static_range(1, 4):
        if WIDTH >> level > 0:
            pairs = [tl.join(parts[i], parts[i + (WIDTH >> level)]) for i in tl.tuple(range(WIDTH >> level))]
            parts = [tl.reshape(pair, (pair.shape[0], 1 << level)) for pair in pairs]
    return parts[0]


@triton.jit
def load_row(
    tensor: Strided, items: Items, at: Spatial, mask: tl.tensor, OTHER: tl.constexpr, ROW: tl.constexpr
) -> tl.tuple:
    """Load the elements at `at.w + ROW.offsets`. A piece is wholly inside the row or wholly outside it."""
    PIECES: tl.constexpr = len(ROW.starts)
    width = rows_of(tensor, items.w.dtype).w
    row: tl.tuple = []
    for i in tl.static_range(PIECES):
        pointers = _piece_pointers(tensor, items, at, ROW.starts[i], ROW.widths[i])
        piece = tl.load(pointers, mask & in_range(at.w + ROW.starts[i], width), OTHER)
        row += _split_columns(piece, ROW.widths[i])
    return row


@triton.jit
def store_row(tensor: Strided, items: Items, at: Spatial, mask: tl.tensor, row: tl.tuple) -> None:
    WIDTH: tl.constexpr = 1 if tensor.access.channels_inner else tensor.access.vector
    width = rows_of(tensor, items.w.dtype).w
    for first in tl.static_range(0, len(row), WIDTH):
        piece = _join_columns(row[first : first + WIDTH], WIDTH).to(tensor.data.dtype.element_ty)
        tl.store(_piece_pointers(tensor, items, at, first, WIDTH), piece, mask & (at.w + first < width))


@triton.jit
def counted_taps(output: tl.tensor, size: tl.tensor, AXIS: tl.constexpr, POOL: tl.constexpr) -> tl.tensor:
    """Return one axis's factor of an average's divisor, or 1 for a window that does not exist."""
    start = output * AXIS.stride - AXIS.before
    if POOL.count_include_pad:
        count = tl.minimum(size + AXIS.after - start, AXIS.taps)
    else:
        count = tl.minimum(start + AXIS.taps, size) - tl.maximum(start, 0)
    return tl.maximum(count, 1)


@triton.jit
def argmax_code(at: Spatial, tap: Spatial, size: Rows, POOL: tl.constexpr) -> tl.tensor:
    """Return what the argmax stores if the maximum is at input position `at`, under `tap`."""
    if POOL.indices:
        code = (at.t * size.h + at.h) * size.w + at.w
    else:
        code = (tap.t * POOL.h.taps + tap.h) * POOL.w.taps + tap.w
    return code
