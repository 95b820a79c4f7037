"""Halo tiles: a box of one input frame, which is copied to shared memory once and read under every tap.

    row 0   [ atom 0: position 0, 1, ... width - 1 ][ atom 1: position 0, 1, ... ] ...
    row 1   ...

An atom is 32 channels, or 16, of each position in a row. A position's 16-byte vectors are permuted within
it, so that any 8 neighbouring positions meet all the banks. That is wgmma's swizzle of 64 or 32 bytes.

Padding, upsampling, concatenated parts and the causal cache only change the addresses of these copies.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from voxkern.geometry.window import Axis, ceil_div, next_power_of_two
from voxkern.kernels.constant import Constant
from voxkern.kernels.conv.operand import Operand
from voxkern.kernels.conv.sm90 import ptx
from voxkern.kernels.conv.sm90.layer import Layer
from voxkern.kernels.conv.window import Sliding, Source, sliding_of, source_index, source_of, stored
from voxkern.kernels.indexing import Position, decode, in_range
from voxkern.runtime.plan import Plan


class Halo(Constant):
    rows: int
    width: int
    channels: int
    threads: int  # Those that share its copies: a warp group, or the program.

    @property
    def atom_vectors(self) -> int:
        return math.gcd(self.channels, 32) // 8

    @property
    def row_bytes(self) -> int:
        return self.width * self.channels * 2

    @property
    def bytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def row_threads(self) -> int:
        """The threads that copy a row, of which the last may idle."""
        return next_power_of_two(self.row_bytes // 16)

    @property
    def rows_per_copy(self) -> int:
        return self.threads // self.row_threads

    @property
    def copies(self) -> int:
        """The cp.async instructions of each thread."""
        return ceil_div(self.rows, self.rows_per_copy)


class Volume(Constant):
    """What a kernel knows about an input, which may be several parts, when it is compiled."""

    t: Sliding
    h: Sliding
    w: Sliding
    starts: tuple[int, ...]  # Each part's first channel.
    pitches: tuple[int, ...]  # Each part's elements from one position to the next.


class Fetch(NamedTuple):
    """A thread's share of the copies of one halo tile: the same vector of every row that it takes."""

    target: tl.tensor  # Its first row's vector, in shared memory.
    data: tl.tensor  # The vector at position 0 of the tensor.
    pitch: tl.tensor
    position: tl.tensor  # The position of its column, in row 0 of the frame.
    row_step: tl.tensor
    h: tl.tensor  # Its first row. Padding may make that negative.
    height: tl.tensor
    end: tl.tensor  # Its rows are zeros from this one on: the height, or 0 if the column is padding.
    mask: tl.tensor


def sources_of(
    plan: Plan, operands: Sequence[Operand], layer: Layer, axes: Sequence[Axis], modes: Sequence[str]
) -> tuple[tuple[Source, ...], Volume]:
    """Repack the parts that are not channels-last, and return them as a kernel takes them."""
    parts = [operand.packed(plan, 1) for operand in operands]
    repeats = [parts[0].repeats[i] for i in ((1, 0, 2) if layer.is_2d else (0, 1, 2))]
    t, h, w = map(sliding_of, axes, modes, [False] * 3, repeats)
    starts = tuple(itertools.accumulate((part.channels for part in parts[:-1]), initial=0))
    volume = Volume(t, h, w, starts, tuple(part.pitch for part in parts))
    return tuple(source_of(part, axes) for part in parts), volume


@gluon.jit
def offset_in_row(w: tl.tensor, vector: tl.tensor, HALO: tl.constexpr) -> tl.tensor:
    """Return where in a row the position `w` has that vector of its channels, in bytes."""
    ATOM: tl.constexpr = HALO.atom_vectors
    swizzled = vector % ATOM ^ w // (8 // ATOM) % ATOM
    return ((vector // ATOM * HALO.width + w) * ATOM + swizzled) * 16


@gluon.jit
def plan_fetch(
    target: tl.tensor,
    x: tl.tuple,
    corner: Position,
    channel: tl.tensor,
    mask: tl.tensor,
    VOLUME: tl.constexpr,
    HALO: tl.constexpr,
) -> Fetch:
    """Locate the halo tile whose first position is `corner` of the padded input, from `channel` on."""
    VECTORS: tl.constexpr = HALO.channels // 8
    thread = ptx.thread_index() % HALO.threads
    row, in_row = thread // HALO.row_threads, thread % HALO.row_threads
    column, vector = in_row // VECTORS, in_row % VECTORS
    frames, height, width = decode(x[0].size, gl.int32)
    t_before, h_before, w_before = decode(x[0].before, gl.int32)
    t = source_index(corner.t - t_before, frames, VOLUME.t)
    w = source_index(corner.w - w_before + column, width, VOLUME.w)
    end = gl.where(in_range(t, frames) & in_range(w, width), height, 0)

    t, frames, is_cached = stored(t, VOLUME.t), stored(frames, VOLUME.t), False
    if x[0].cache is not None:
        (cached,) = decode(x[0].cache_frames, gl.int32)
        is_cached = t < cached
        t, frames = gl.where(is_cached, t, t - cached), gl.where(is_cached, cached, frames - cached)
    data, pitch = _select_part(x, channel, is_cached, VOLUME)
    row_step = stored(width, VOLUME.w)
    position = (corner.sample * frames + t) * stored(height, VOLUME.h) * row_step + stored(w, VOLUME.w)
    target += row * HALO.row_bytes + offset_in_row(column, vector, HALO)
    h, mask = corner.h - h_before + row, mask & (column < HALO.width)
    return Fetch(target, data + vector * 8, pitch, position, row_step, h, height, end, mask)


@gluon.jit
def _select_part(x: tl.tuple, channel: tl.tensor, is_cached: tl.tensor, VOLUME: tl.constexpr) -> tl.tuple:
    """Return a pointer to `channel`, in the part or the cache that has it, and that tensor's pitch."""
    data, pitch = x[0].data, gl.cast(0, gl.int64)
    for i in gl.static_range(len(VOLUME.starts)):
        part = x[i].data if x[i].cache is None else gl.where(is_cached, x[i].cache, x[i].data)
        is_reached = True if i == 0 else channel >= VOLUME.starts[i]
        data = gl.where(is_reached, part + (channel - VOLUME.starts[i]), data)
        pitch = gl.where(is_reached, gl.cast(VOLUME.pitches[i], gl.int64), pitch)
    return data, pitch


@gluon.jit
def copy_halo(
    fetch: Fetch, VOLUME: tl.constexpr, HALO: tl.constexpr, PIECE: tl.constexpr = 0, PIECES: tl.constexpr = 1
) -> None:
    """Start one of several equal pieces of the copies, so that a main loop can put wgmma between them."""
    first_row = ptx.opaque(fetch.h)
    for i in gl.static_range(PIECE * HALO.copies // PIECES, (PIECE + 1) * HALO.copies // PIECES):
        h, mask = source_index(first_row + i * HALO.rows_per_copy, fetch.height, VOLUME.h), fetch.mask
        if (i + 1) * HALO.rows_per_copy > HALO.rows:
            mask &= ptx.thread_index() % HALO.threads < HALO.rows % HALO.rows_per_copy * HALO.row_threads
        position = fetch.position + stored(h, VOLUME.h) * fetch.row_step
        source = fetch.data + position.to(gl.int64) * fetch.pitch
        ptx.async_copy(
            fetch.target, i * HALO.rows_per_copy * HALO.row_bytes, source, in_range(h, fetch.end), mask
        )
