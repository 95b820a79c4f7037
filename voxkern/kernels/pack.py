"""Repacking: any strided volume becomes channels-last, with each group's channels padded to whole vectors.

    packed[n, t, h, w, g, c] = source[n, g * C + c, t, h, w] if c < C else 0

Matrix loops need this to load 16 bytes at a time, asynchronously. Depthwise loops take their vectors
across the groups instead, so there g and c change places, and the groups are padded, to pairs.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.kernels.indexing import decode, encode, index_dtype
from voxkern.kernels.strided import (
    Strided,
    aligned,
    load_tile,
    locate_tile,
    rows_of,
    significant_strides,
    strided,
    whole_access_of,
)
from voxkern.kernels.tiling import blocks_for, count_tiles, program_tile
from voxkern.kernels.vectors import VECTOR_BYTES, padded_channels
from voxkern.runtime.plan import Plan

_TILE_ELEMENTS = 4096
_MOST_TILE_CHANNELS = 64


class Packed(NamedTuple):
    """An operand that a main loop can read."""

    data: torch.Tensor  # (sample, frame, h, w, group, channel)
    pitch: int  # elements from one position to the next; positions are evenly spaced
    precision: str  # the `input_precision` of its dots
    unpadded: int  # of the channels of `data`; the rest are zeros
    across_groups: bool = False  # the last two axes of `data` are (channel, group)
    history: torch.Tensor | None = None  # the frames before the first, with the same pitch
    repeats: tuple[int, ...] = (
        1,
        1,
        1,
    )  # how often each entry is read along (t, h, w); never a history's along t
    prologue: Any = None

    @property
    def channels(self) -> int:
        return self.data.shape[5]


@triton.jit
def round_finite_to_tf32(tile: tl.tensor) -> tl.tensor:
    # Tensor cores drop the low 13 bits, which would shrink every product a little.
    return ((tile.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def round_to_tf32(tile: tl.tensor) -> tl.tensor:
    return tl.where(tile == tile, round_finite_to_tf32(tile), float("nan"))


@triton.jit
def pack_kernel(
    source: Strided,
    packed: tl.tensor,
    counts: tl.tuple,
    GROUPS: tl.constexpr,
    VECTOR: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Copies a tile of positions by packed channels. Each group's channels are padded to whole VECTORs."""
    channels, padded = decode(counts, BLOCK.index)
    if source.access.channels_inner:
        channels = aligned(channels, source.access)
    padded = padded // VECTOR * VECTOR
    pitch = GROUPS * padded
    rows = rows_of(source, BLOCK.index)
    row, column = program_tile(first_program, pitch, BLOCK)
    channel, is_channel = column, column < channels
    if GROUPS > 1:
        group, member = column // padded, column % padded
        channel = member * GROUPS + group if INTERLEAVED else group * channels + member
        is_channel = (column < pitch) & (member < channels)
    offset, is_row = locate_tile(source, row, channel, rows)
    tile = load_tile(source.data, offset, is_row & is_channel[None, :], source.access)
    if TF32:
        tile = round_to_tf32(tile)
    tl.store(packed + (row[:, None] * pitch + column[None, :]), tile, is_row & (column < pitch)[None, :])


def pack(
    plan: Plan,
    source: torch.Tensor,
    groups: int,
    tf32: bool,
    *,
    across_groups: bool = False,
    dtype: torch.dtype | None = None,
) -> Packed:
    """Repack a (sample, channel, frame, h, w) tensor, or view it if it is already laid out that way."""
    batch, _, *size = source.shape
    channels = source.shape[1] // groups
    if across_groups:
        groups, channels = channels, groups
    interleaved = across_groups and groups > 1
    padded = channels + channels % 2 if across_groups else padded_channels(channels, source.dtype)
    if padded == channels and not (tf32 or interleaved) and dtype in (None, source.dtype):
        view = source.permute(0, 2, 3, 4, 1).unflatten(4, (groups, channels))
        if pitch := _pitch_in_place(view):
            return Packed(view, pitch, "ieee", channels, across_groups)

    packed = plan.empty(batch, *size, groups, padded, dtype=dtype or source.dtype)
    pitch = groups * padded
    access = whole_access_of(source, groups, interleaved)
    # Such as filters, which are few tiles, and take a load for each entry.
    share = 2 if access.run == 1 and not access.channels_inner else 1
    block = blocks_for(
        index_dtype(source, packed), _TILE_ELEMENTS // share, pitch, _MOST_TILE_CHANNELS // share
    )
    plan.launch(
        pack_kernel,
        count_tiles(packed.numel() // pitch, pitch, block),
        strided(source, access),
        packed,
        encode((channels, padded)),
        GROUPS=groups,
        VECTOR=math.gcd(padded, VECTOR_BYTES // min(source.itemsize, packed.itemsize)),
        INTERLEAVED=interleaved,
        TF32=tf32,
        BLOCK=block,
    )
    return Packed(packed, pitch, "tf32" if tf32 else "ieee", channels, across_groups)


def _pitch_in_place(view: torch.Tensor) -> int | None:
    """The pitch of a view that needs no repacking, such as some of the channels of a channels-last tensor."""
    *positions, groups, channels = view.shape
    *position_steps, group_step, channel_step = significant_strides(view)
    if (channels > 1 and channel_step != 1) or (groups > 1 and group_step != channels):
        return None
    moving = [(size, step) for size, step in zip(positions, position_steps, strict=True) if size > 1]
    pitch = expected = moving[-1][1] if moving else groups * channels
    for size, step in reversed(moving):
        if step != expected:
            return None
        expected *= size
    vector = math.gcd(VECTOR_BYTES // view.element_size(), channels)
    aligned = pitch % vector == 0 and view.data_ptr() % VECTOR_BYTES == 0
    return pitch if aligned and pitch >= groups * channels else None
