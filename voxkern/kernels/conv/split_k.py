"""The split-K reduction, which runs the epilogues. It also fills the outputs that no tap reaches.

y[n, f, o] = epilogues(sum over s of partials[s, n, f, o])
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from voxkern.kernels.constant import Constant
from voxkern.kernels.conv.fusion import Chain, Epilogue, apply_epilogues, chain_of
from voxkern.kernels.indexing import Position, decode, encode, index_dtype, position_of
from voxkern.kernels.strided import (
    Strided,
    access_of,
    locate_tile,
    rows_of,
    small_access_of,
    store_tile,
    strided,
)
from voxkern.kernels.tiling import blocks_for, count_tiles, new_accumulator, program_tile
from voxkern.portable.formats import accumulator_dtype
from voxkern.runtime.plan import Plan, tensors_in

_TILE_ELEMENTS = 1024
_MAX_TILE_CHANNELS = 32
_SMALL_OUTPUT = 2**21  # In elements.


class ReachedPhases(Constant):
    """Another launch writes element i of an axis if i % stride is one of that axis's phases."""

    stride: tuple[int, ...]
    phases: tuple[tuple[int, ...], ...]


@triton.jit
def finish_kernel(
    partials: tl.tensor | None,
    y: Strided,
    epilogues: Chain,
    work: tl.tuple,
    VECTOR: tl.constexpr,
    REACH: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Sum a tile's partials, run the epilogues and store it. Without partials, fill only the gaps."""
    volume = rows_of(y, BLOCK.index)
    channels, splits, end_t, end_h, end_w = decode(work, BLOCK.index)
    channels = channels // VECTOR * VECTOR
    row, channel = program_tile(first_program, channels, BLOCK)
    at = position_of(row, volume)
    offset, is_row = locate_tile(y, row, channel, volume)
    is_channel = (channel < channels)[None, :]
    acc = new_accumulator(y.data, BLOCK.m, BLOCK.n)
    if partials is None:
        is_row &= ~_is_reached(at, (end_t, end_h, end_w), REACH)
    else:
        for split in range(splits):
            place = (split * volume.total + row)[:, None] * channels + channel[None, :]
            acc += tl.load(partials + place, (row < volume.total)[:, None] & is_channel, 0.0)
    acc = apply_epilogues(
        epilogues, acc, at, tl.minimum(channel, channels - 1)[None, :], is_row & is_channel, offset, y.access
    )
    store_tile(y.data, offset, acc, is_row & is_channel, y.access)


@triton.jit
def _is_reached(at: Position, end: tl.tuple, REACH: tl.constexpr) -> tl.tensor:
    index, is_reached = (at.t, at.h, at.w), True
    for axis in tl.static_range(3):
        is_phase = False
        for i in tl.static_range(len(REACH.phases[axis])):
            is_phase |= index[axis] % REACH.stride[axis] == REACH.phases[axis][i]
        is_reached &= is_phase & (index[axis] < end[axis])
    return is_reached


def new_partial_outputs(plan: Plan, y: torch.Tensor, splits: int) -> torch.Tensor:
    """Return a channels-last buffer for that many partial sums of `y`."""
    batch, channels, *size = y.shape
    return plan.empty(splits, batch, *size, channels, dtype=accumulator_dtype(y.dtype)).movedim(5, 2)


def sum_outputs(plan: Plan, partials: torch.Tensor, y: torch.Tensor, epilogues: Chain) -> None:
    _finish(plan, partials, y, epilogues, (0, 0, 0), None)


def fill_unreached(
    plan: Plan, y: torch.Tensor, epilogues: Sequence[Epilogue], reach: ReachedPhases, end: Sequence[int]
) -> None:
    """Fill what no tap reaches. Call this before the launches that write the rest, which stop at `end`."""
    if epilogues:
        _finish(plan, None, y, chain_of(epilogues), end, reach)
    else:
        plan.call(torch.Tensor.zero_, y)


def _finish(
    plan: Plan,
    partials: torch.Tensor | None,
    y: torch.Tensor,
    epilogues: Chain,
    end: Sequence[int],
    reach: ReachedPhases | None,
) -> None:
    channels, index = y.shape[1], index_dtype(y, *tensors_in((partials, epilogues)))
    block = blocks_for(index, _TILE_ELEMENTS, channels, _MAX_TILE_CHANNELS)
    programs = count_tiles(y.numel() // channels, channels, block)
    access = small_access_of(y) if y.numel() <= _SMALL_OUTPUT else access_of(y)
    work, vector = encode([channels, 0 if partials is None else len(partials), *end]), math.gcd(channels, 8)
    plan.launch(finish_kernel, programs, partials, strided(y, access), epilogues, work, vector, reach, block)
