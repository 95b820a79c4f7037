"""Sizes and indices: how they are passed to a kernel, and how a flat row index maps to a position."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.portable.formats import last_offset

# The masked rows of a partial tile have indices past the last row, and those must not overflow.
_INT32_LIMIT = 2**31 - 2**20


class Spatial(NamedTuple):
    """A value for each axis of a volume."""

    t: tl.tensor
    h: tl.tensor
    w: tl.tensor


class Position(NamedTuple):
    sample: tl.tensor
    t: tl.tensor
    h: tl.tensor
    w: tl.tensor


class Rows(NamedTuple):
    """The number of (sample, t, h, w) positions in a batch, and the size of one volume."""

    total: tl.tensor
    t: tl.tensor
    h: tl.tensor
    w: tl.tensor


def index_dtype(*tensors: torch.Tensor, counts: Iterable[int] = ()) -> tl.dtype:
    """Return int32 if it holds every offset into `tensors`, their element counts and `counts`, else int64."""
    largest = max([*counts, *map(last_offset, tensors), *map(torch.numel, tensors)], default=0)
    return tl.int32 if largest < _INT32_LIMIT else tl.int64


def encode(values: Iterable[int]) -> Any:
    """Hide sizes from Triton's specialisation, so that a new volume size does not compile a new kernel.

    Triton recompiles for a tuple member that is 1 or a multiple of 16, even under
    `do_not_specialize`. 4n + 2 is never either.
    """
    # A named tuple keeps its type, which puts the order of its fields in the key of Triton's cache.
    return getattr(values, "_make", tuple)(4 * value + 2 for value in values)


@triton.jit
def decode(encoded: tl.tuple, INDEX: tl.constexpr) -> tl.tuple:
    return [(value >> 2).to(INDEX) for value in encoded]


@triton.jit
def clamped(index: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Clamp a block of indices to COUNT - 1, so that a load needs no mask."""
    # Skip the clamp when all blocks are full, since it hides their contiguity from the compiler.
    if COUNT % index.numel.value != 0:
        index = tl.minimum(index, COUNT - 1)
    return index


@triton.jit
def in_range(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    # One comparison serves for both ends, since a negative index is huge when unsigned.
    UNSIGNED: tl.constexpr = tl.uint64 if size.dtype == tl.int64 else tl.uint32
    return index.to(UNSIGNED) < size.to(UNSIGNED)


@triton.jit
def split_rows(row: tl.tensor, frames: tl.tensor, height: tl.tensor, width: tl.tensor) -> Position:
    flat_h = row // width
    flat_t = flat_h // height
    return Position(flat_t // frames, flat_t % frames, flat_h % height, row % width)


@triton.jit
def position_of(row: tl.tensor, rows: Rows) -> Position:
    """Return each row's position, as [rows, 1]. Rows past the end repeat the last, so loads need no mask."""
    return Position(*split_rows(tl.minimum(row, rows.total - 1)[:, None], rows.t, rows.h, rows.w))
