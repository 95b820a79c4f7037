"""Repacking: any strided volume becomes channels-last, with each group's channels padded to whole vectors.

    packed[n, t, h, w, g, c] = source[n, g * C + c, t, h, w] if c < C else 0

GEMM main loops need this layout for 16-byte asynchronous loads. Depthwise kernels load vectors across the
groups instead, so for them g and c swap places, and the number of groups is padded to be even.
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
    flat_access_of,
    load_tile,
    locate_tile,
    rows_of,
    significant_strides,
    strided,
)
from voxkern.kernels.tiling import blocks_for, count_tiles, program_tile
from voxkern.kernels.vectors import VECTOR_BYTES, padded_channels
from voxkern.runtime.plan import Plan

_TILE_ELEMENTS = 4096
_MAX_TILE_CHANNELS = 64


class Packed(NamedTuple):
    """An operand in the layout that a main loop reads."""

    data: torch.Tensor  # (sample, frame, h, w, group, channel)
    pitch: int  # elements from one position to the next; positions are evenly spaced
    precision: str  # the `input_precision` of its dots
    unpadded: int  # the number of real channels in `data`; the rest are zeros
    across_groups: bool = False  # The last two axes of `data` are (channel, group).
    cache: torch.Tensor | None = None  # the causal cache: the frames before the first, with the same pitch
    repeats: tuple[int, ...] = (1, 1, 1)  # upsampling factors along (t, h, w); a cache is not repeated in t
    prologue: Any = None

    @property
    def channels(self) -> int:
        return self.data.shape[5]


@triton.jit
def round_finite_to_tf32(tile: tl.tensor) -> tl.tensor:
    # Round to nearest. Tensor cores truncate the low 13 bits, which would bias every product towards zero.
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
    """Copy a [positions, packed channels] tile, padding each group's channels to a multiple of VECTOR."""
    channels, padded = decode(counts, BLOCK.index)
    if source.access.channels_inner:
        channels = aligned(channels, source.access)
    padded = padded // VECTOR * VECTOR
    pitch = GROUPS * padded
    rows = rows_of(source, BLOCK.index)
    row, column = program_tile(first_program, pitch, BLOCK)
    channel, is_channel = column, column < channels
    if GROUPS > 1:
        group, in_group = column // padded, column % padded
        channel = in_group * GROUPS + group if INTERLEAVED else group * channels + in_group
        is_channel = (column < pitch) & (in_group < channels)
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
    access = flat_access_of(source, groups, interleaved)
    # Use smaller tiles for sources such as filters, which are small and need one load per element.
    shrink = 2 if access.vector == 1 and not access.channels_inner else 1
    block = blocks_for(
        index_dtype(source, packed), _TILE_ELEMENTS // shrink, pitch, _MAX_TILE_CHANNELS // shrink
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
    """Return the view's pitch if it needs no repacking, as in a channel slice of a channels-last tensor."""
    *positions, groups, channels = view.shape
    *position_steps, group_step, channel_step = significant_strides(view)
    if (channels > 1 and channel_step != 1) or (groups > 1 and group_step != channels):
        return None
    axes = [(size, step) for size, step in zip(positions, position_steps, strict=True) if size > 1]
    pitch = expected = axes[-1][1] if axes else groups * channels
    for size, step in reversed(axes):
        if step != expected:
            return None
        expected *= size
    vector = math.gcd(VECTOR_BYTES // view.element_size(), channels)
    aligned = pitch % vector == 0 and view.data_ptr() % VECTOR_BYTES == 0
    return pitch if aligned and pitch >= groups * channels else None
