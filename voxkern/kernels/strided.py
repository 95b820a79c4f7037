"""Tile loads and stores for a (sample, channel, t, h, w) tensor with arbitrary strides.

A tile's rows are positions, flattened over (sample, t, h, w), and its columns are channels.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.kernels.constant import Constant
from voxkern.kernels.indexing import Rows, decode, encode, split_rows
from voxkern.kernels.vectors import VECTOR_BYTES


class Access(Constant):
    """The memory access pattern for tiles of a (sample, channel, t, h, w) tensor."""

    channels_inner: bool  # Channels are innermost in memory, rather than positions.
    vector: int  # This many adjacent elements always form one aligned vector
    by_row: bool = False  # A vector of positions stays within one row, so rows need not be adjacent.
    evenly_spaced: bool = False  # Positions are evenly spaced by w's stride, which saves the divisions.


class Strided(NamedTuple):
    """A tensor with arbitrary strides, as a kernel argument."""

    data: tl.tensor
    size: tl.tuple  # (batch, t, h, w); encoded, as are the strides
    strides: tl.tuple
    access: tl.constexpr


def strided(tensor: torch.Tensor, access: Access | None = None) -> Strided:
    access, strides = access or access_of(tensor), significant_strides(tensor)
    if access.evenly_spaced:  # The w axis may have length 1, so take the innermost stride that is not 0.
        strides[4] = next((strides[axis] for axis in (4, 3, 2, 0) if strides[axis]), 0)
    return Strided(tensor, encode((len(tensor), *tensor.shape[2:])), encode(strides), tl.constexpr(access))


@triton.jit
def rows_of(tensor: Strided, INDEX: tl.constexpr) -> Rows:
    batch, t, h, w = decode(tensor.size, INDEX)
    return Rows(batch * t * h * w, t, h, w)


def significant_strides(tensor: torch.Tensor) -> list[int]:
    """Return the strides, with 0 for axes of length 1, whose strides are arbitrary."""
    return [step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)]


def access_of(tensor: torch.Tensor, groups: int = 1, interleaved: bool = False) -> Access:
    """Return the access for tiles within one group, or for `interleaved` tiles of non-adjacent channels."""
    channels, _, height, width = tensor.shape[1:]
    sample_step, channel_step, frame_step, h_step, w_step = significant_strides(tensor)
    channels_inner = channel_step > 0 and all(channel_step < s for s in (frame_step, h_step, w_step) if s)
    if channels_inner:
        adjacent = channel_step == 1 and not interleaved
        multiples = [channels // groups, sample_step, frame_step, h_step, w_step]
    else:
        adjacent = (width == 1 or w_step == 1) and (height == 1 or h_step == width)
        multiples = [height * width, sample_step, frame_step, channel_step]
    max_vector = VECTOR_BYTES // tensor.element_size()
    vector = math.gcd(max_vector, *multiples) if adjacent and tensor.data_ptr() % VECTOR_BYTES == 0 else 1
    # Positions get a full vector or none. Shorter vectors would compile a kernel per class of volume size.
    return Access(channels_inner, vector if channels_inner or vector == max_vector else 1)


def flat_access_of(tensor: torch.Tensor, groups: int = 1, interleaved: bool = False) -> Access:
    """Return the access for tiles whose rows run over all of the tensor's positions, in order."""
    access = access_of(tensor, groups, interleaved)
    evenly_spaced = access.channels_inner and tensor.is_contiguous(memory_format=torch.channels_last_3d)
    return Access(True, access.vector, evenly_spaced=True) if evenly_spaced else access


def small_access_of(tensor: torch.Tensor) -> Access:
    """Return an access with no vectors of positions, so that a small tensor's size never recompiles."""
    access = access_of(tensor)
    return access if access.channels_inner else Access(False, 1)


@triton.jit
def aligned(value: tl.tensor, ACCESS: tl.constexpr) -> tl.tensor:
    # Prove the alignment to the compiler. Unlike a wrong tl.multiple_of, a mistake fails in the interpreter.
    return value // ACCESS.vector * ACCESS.vector


@triton.jit
def locate_tile(tensor: Strided, row: tl.tensor, channel: tl.tensor, rows: Rows) -> tl.tuple:
    """Return the offsets [rows, channels], and a mask [rows, 1] of the rows that exist."""
    ACCESS: tl.constexpr = tensor.access
    total, frames, height, width = rows
    sample_step, channel_step, frame_step, h_step, w_step = decode(tensor.strides, row.dtype)
    if ACCESS.evenly_spaced:
        sample, frame, in_plane = 0, 0, row * aligned(w_step, ACCESS)
        channel_offset, exists = channel, row < total
    elif ACCESS.by_row:
        sample, frame, h, w = split_rows(row, frames, height, aligned(width, ACCESS))
        in_plane = h * aligned(h_step, ACCESS) + w
        channel_offset = channel * aligned(channel_step, ACCESS)
        exists = row < aligned(total, ACCESS)
    elif ACCESS.vector > 1 and not ACCESS.channels_inner:
        area = aligned(height * width, ACCESS)
        plane = row // area
        sample, frame, in_plane = plane // frames, plane % frames, row % area
        channel_offset = channel * aligned(channel_step, ACCESS)
        exists = row < aligned(total, ACCESS)
    else:
        sample, frame, h, w = split_rows(row, frames, height, width)
        in_plane = h * aligned(h_step, ACCESS) + w * aligned(w_step, ACCESS)
        channel_offset = channel if ACCESS.vector > 1 else channel * channel_step
        exists = row < total
    row_offset = sample * aligned(sample_step, ACCESS) + frame * aligned(frame_step, ACCESS) + in_plane
    return row_offset[:, None] + channel_offset[None, :], exists[:, None]


@triton.jit
def _in_memory_order(tile: tl.tensor, ACCESS: tl.constexpr) -> tl.tensor:
    # Where it can prove no contiguity, Triton spreads a warp along an arbitrary axis (the first in 3.6,
    # the last since). A flat tile leaves it no choice, so unaligned accesses still coalesce.
    if ACCESS.vector == 1:
        tile = tl.ravel(tile if ACCESS.channels_inner else tl.trans(tile))
    return tile


@triton.jit
def load_tile(base: tl.tensor, offset: tl.tensor, mask: tl.tensor, ACCESS: tl.constexpr) -> tl.tensor:
    tile = tl.load(base + _in_memory_order(offset, ACCESS), _in_memory_order(mask, ACCESS), 0.0)
    if ACCESS.vector == 1:
        if ACCESS.channels_inner:
            tile = tl.reshape(tile, offset.shape)
        else:
            tile = tl.trans(tl.reshape(tile, (offset.shape[1], offset.shape[0])))
    return tile


@triton.jit
def store_tile(
    base: tl.tensor, offset: tl.tensor, tile: tl.tensor, mask: tl.tensor, ACCESS: tl.constexpr
) -> None:
    tile = _in_memory_order(tile.to(base.dtype.element_ty), ACCESS)
    tl.store(base + _in_memory_order(offset, ACCESS), tile, _in_memory_order(mask, ACCESS))


@triton.jit
def load_rows(tensor: Strided, row: tl.tensor, channel: tl.tensor, is_channel: tl.tensor) -> tl.tensor:
    """Load a [rows, channels] tile, with 0 for elements out of bounds."""
    offset, is_row = locate_tile(tensor, row, channel, rows_of(tensor, row.dtype))
    return load_tile(tensor.data, offset, is_row & is_channel[None, :], tensor.access)
