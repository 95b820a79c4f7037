"""The reverse of `unfold`, for a result of very few channels: it adds up the taps along w.

    y[n, c, t, h, o * stride + k - before] += lines[n, k * C + c, t, h, o]

One or three channels would leave most of a matrix tile's columns empty, and a line of taps fills them.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from voxkern.kernels.conv.fusion import Chain, Epilogue, apply_epilogues, chain_of
from voxkern.kernels.indexing import clamped, decode, encode, in_range, index_dtype, position_of
from voxkern.kernels.strided import (
    Access,
    Strided,
    load_tile,
    locate_tile,
    rows_of,
    store_tile,
    strided,
    whole_access_of,
)
from voxkern.kernels.tiling import blocks_for, count_tiles, new_accumulator, program_tile
from voxkern.portable.formats import accumulator_dtype
from voxkern.runtime.plan import Plan, tensors_in

_TILE_ELEMENTS = 1024


@triton.jit
def fold_kernel(
    lines: tl.tensor,
    y: Strided,
    epilogues: Chain,
    sizes: tl.tuple,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    PLANAR: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Gathers a tile of positions by channels, from the windows that cover each position."""
    windows, before = decode(sizes, BLOCK.index)
    volume = rows_of(y, BLOCK.index)
    row, channel = program_tile(first_program, CHANNELS, BLOCK)
    offset, is_row = locate_tile(y, row, channel, volume)
    exists = is_row & (channel < CHANNELS)[None, :]
    at, channel = position_of(row, volume), clamped(channel, CHANNELS)[None, :]
    channel_step = volume.t * volume.h * windows
    line = (at.sample * (TAPS * CHANNELS) + channel) * channel_step + (at.t * volume.h + at.h) * windows
    total = new_accumulator(lines, BLOCK.m, BLOCK.n)
    last, first_tap = (at.w + before) // STRIDE, (at.w + before) % STRIDE
    line += first_tap * CHANNELS * channel_step + last
    for i in tl.static_range((TAPS + STRIDE - 1) // STRIDE):
        is_reached = exists & (first_tap + i * STRIDE < TAPS) & in_range(last - i, windows)
        total += load_tile(lines, line + i * (STRIDE * CHANNELS * channel_step - 1), is_reached, PLANAR)
    total = apply_epilogues(epilogues, total, at, channel, exists, offset, y.access)
    store_tile(y.data, offset, total, exists, y.access)


def new_lines(plan: Plan, y: torch.Tensor, taps: int, windows: int) -> torch.Tensor:
    batch, channels, frames, height, _ = y.shape
    return plan.empty(batch, taps * channels, frames, height, windows, dtype=accumulator_dtype(y.dtype))


def fold(
    plan: Plan, lines: torch.Tensor, y: torch.Tensor, stride: int, before: int, epilogues: Sequence[Epilogue]
) -> None:
    channels = y.shape[1]
    index = index_dtype(lines, y, *tensors_in(epilogues), counts=[y.shape[4] + before])
    block = blocks_for(index, _TILE_ELEMENTS, channels, _TILE_ELEMENTS)
    plan.launch(
        fold_kernel,
        count_tiles(y.numel() // channels, channels, block),
        lines,
        strided(y, whole_access_of(y)),
        chain_of(epilogues),
        encode((lines.shape[4], before)),
        TAPS=lines.shape[1] // channels,
        STRIDE=stride,
        CHANNELS=channels,
        PLANAR=Access(False, 1),
        BLOCK=block,
    )
