"""Loads and stores of tiles of a (sample, channel, t, h, w) tensor that has any strides.

A tile's rows are positions, counted through (sample, t, h, w), and its columns are channels.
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
    """How a tile of a (sample, channel, frame, h, w) tensor lies in memory."""

    channels_inner: bool  # neighbours in memory are channels, not positions
    run: int  # that many neighbours always form one aligned vector
    by_line: bool = False  # a run of positions lies within a line, and the lines need not be adjacent
    is_even: bool = False  # each position is one stride of w from the next, which saves the divisions


class Strided(NamedTuple):
    """A tensor of any strides, as a kernel takes it."""

    data: tl.tensor
    size: tl.tuple  # (batch, t, h, w); encoded, as are the strides
    strides: tl.tuple
    access: tl.constexpr


def strided(tensor: torch.Tensor, access: Access | None = None) -> Strided:
    access, strides = access or access_of(tensor), significant_strides(tensor)
    if access.is_even:  # w may be a unit axis
        strides[4] = next((strides[axis] for axis in (4, 3, 2, 0) if strides[axis]), 0)
    return Strided(tensor, encode((len(tensor), *tensor.shape[2:])), encode(strides), tl.constexpr(access))


@triton.jit
def rows_of(tensor: Strided, INDEX: tl.constexpr) -> Rows:
    batch, t, h, w = decode(tensor.size, INDEX)
    return Rows(batch * t * h * w, t, h, w)


def significant_strides(tensor: torch.Tensor) -> list[int]:
    """The strides, with 0 for the arbitrary ones of unit axes."""
    return [step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)]


def access_of(tensor: torch.Tensor, groups: int = 1, interleaved: bool = False) -> Access:
    """For tiles within one group, or for `interleaved` ones, whose channels are not neighbours."""
    channels, _, height, width = tensor.shape[1:]
    sample_step, channel_step, frame_step, h_step, w_step = significant_strides(tensor)
    channels_inner = channel_step > 0 and all(channel_step < s for s in (frame_step, h_step, w_step) if s)
    if channels_inner:
        adjacent = channel_step == 1 and not interleaved
        multiples = [channels // groups, sample_step, frame_step, h_step, w_step]
    else:
        adjacent = (width == 1 or w_step == 1) and (height == 1 or h_step == width)
        multiples = [height * width, sample_step, frame_step, channel_step]
    run = VECTOR_BYTES // tensor.element_size()
    common = math.gcd(run, *multiples) if adjacent and tensor.data_ptr() % VECTOR_BYTES == 0 else 1
    # Shorter runs of positions would compile a kernel for each class of volume size.
    return Access(channels_inner, common if channels_inner or common == run else 1)


def whole_access_of(tensor: torch.Tensor, groups: int = 1, interleaved: bool = False) -> Access:
    """For tiles whose rows count through all of its positions."""
    access = access_of(tensor, groups, interleaved)
    is_even = access.channels_inner and tensor.is_contiguous(memory_format=torch.channels_last_3d)
    return Access(True, access.run, is_even=True) if is_even else access


def small_access_of(tensor: torch.Tensor) -> Access:
    """No vectors of positions, which only some sizes allow: a small tensor is not worth a second kernel."""
    access = access_of(tensor)
    return access if access.channels_inner else Access(False, 1)


@triton.jit
def aligned(value: tl.tensor, ACCESS: tl.constexpr) -> tl.tensor:
    # Proves the alignment to the compiler. Unlike a false tl.multiple_of, a mistake shows in the interpreter.
    return value // ACCESS.run * ACCESS.run


@triton.jit
def locate_tile(tensor: Strided, row: tl.tensor, channel: tl.tensor, rows: Rows) -> tl.tuple:
    """Offsets [rows, channels], and a mask [rows, 1] of the rows that exist."""
    ACCESS: tl.constexpr = tensor.access
    total, frames, height, width = rows
    sample_step, channel_step, frame_step, h_step, w_step = decode(tensor.strides, row.dtype)
    if ACCESS.is_even:
        sample, frame, in_plane = 0, 0, row * aligned(w_step, ACCESS)
        channel_offset, exists = channel, row < total
    elif ACCESS.by_line:
        sample, frame, h, w = split_rows(row, frames, height, aligned(width, ACCESS))
        in_plane = h * aligned(h_step, ACCESS) + w
        channel_offset = channel * aligned(channel_step, ACCESS)
        exists = row < aligned(total, ACCESS)
    elif ACCESS.run > 1 and not ACCESS.channels_inner:
        area = aligned(height * width, ACCESS)
        plane = row // area
        sample, frame, in_plane = plane // frames, plane % frames, row % area
        channel_offset = channel * aligned(channel_step, ACCESS)
        exists = row < aligned(total, ACCESS)
    else:
        sample, frame, h, w = split_rows(row, frames, height, width)
        in_plane = h * aligned(h_step, ACCESS) + w * aligned(w_step, ACCESS)
        channel_offset = channel if ACCESS.run > 1 else channel * channel_step
        exists = row < total
    row_offset = sample * aligned(sample_step, ACCESS) + frame * aligned(frame_step, ACCESS) + in_plane
    return row_offset[:, None] + channel_offset[None, :], exists[:, None]


@triton.jit
def _in_memory_order(tile: tl.tensor, ACCESS: tl.constexpr) -> tl.tensor:
    # Where it can prove no contiguity, Triton spreads a warp along an arbitrary axis (the first in 3.6,
    # the last since). A flat tile leaves it no choice, so unaligned accesses still coalesce.
    if ACCESS.run == 1:
        tile = tl.ravel(tile if ACCESS.channels_inner else tl.trans(tile))
    return tile


@triton.jit
def load_tile(base: tl.tensor, offset: tl.tensor, mask: tl.tensor, ACCESS: tl.constexpr) -> tl.tensor:
    tile = tl.load(base + _in_memory_order(offset, ACCESS), _in_memory_order(mask, ACCESS), 0.0)
    if ACCESS.run == 1:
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
    """[rows, channels], with 0 for those that do not exist."""
    offset, is_row = locate_tile(tensor, row, channel, rows_of(tensor, row.dtype))
    return load_tile(tensor.data, offset, is_row & is_channel[None, :], tensor.access)
