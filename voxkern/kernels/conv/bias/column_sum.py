"""The bias gradient: a split-K sum that reads the output gradient through its own strides.

    db[f] = sum over n and o of dy[n, f, o]

It does not use the packed copy of dy, which may have been rounded to TF32.
"""

import torch
import triton
import triton.language as tl

from voxkern.geometry.window import ceil_div
from voxkern.kernels.conv.config import BiasGradientConfig
from voxkern.kernels.indexing import decode, encode, index_dtype
from voxkern.kernels.split_sum import new_partials, sum_partials
from voxkern.kernels.strided import Strided, access_of, aligned, load_rows, rows_of, small_access_of, strided
from voxkern.kernels.tiling import blocks_for, new_accumulator, program_number, take_block
from voxkern.runtime.plan import Plan

_TILE_ELEMENTS = 4096
_MAX_TILE_CHANNELS = 32


@triton.jit
def bias_gradient_kernel(
    dy: Strided,
    partials: tl.tensor,
    work: tl.tuple,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Sum a block of channels over every `splits`-th tile of positions."""
    channels, splits = decode(work, BLOCK.index)
    if dy.access.channels_inner:
        channels = aligned(channels, dy.access)
    channel, split = take_block(program_number(first_program, BLOCK.index), channels, BLOCK.n)
    acc = new_accumulator(dy.data, BLOCK.m, BLOCK.n)
    for tile in range(split, tl.cdiv(rows_of(dy, BLOCK.index).total, BLOCK.m), splits):
        row = tl.cast(tile, BLOCK.index) * BLOCK.m + tl.arange(0, BLOCK.m)
        acc += load_rows(dy, row, channel, channel < channels).to(acc.dtype)
    column_sums = tl.sum(acc, 0).to(partials.dtype.element_ty)
    tl.store(partials + (split * channels + channel), column_sums, channel < channels)


def bias_gradient(plan: Plan, dy: torch.Tensor, db: torch.Tensor, config: BiasGradientConfig) -> None:
    """Fill the contiguous `db`."""
    channels, rows, result = len(db), dy.numel() // len(db), db.view(-1, 1, 1)
    # Whole tiles would be too few to fill the GPU, or would spill with an address for each element.
    is_small = dy.numel() < _TILE_ELEMENTS * config.programs // 2 or access_of(dy).vector == 1
    access = small_access_of(dy) if is_small else access_of(dy)
    elements = _TILE_ELEMENTS // (4 if is_small else 1)
    # The partials are capped at a size that 32-bit offsets reach.
    block = blocks_for(index_dtype(dy), elements, channels, _MAX_TILE_CHANNELS)
    tiles = ceil_div(channels, block.n)
    partials = new_partials(plan, result, min(ceil_div(config.programs, tiles), ceil_div(rows, block.m)))
    work = encode([channels, len(partials)])
    plan.launch(bias_gradient_kernel, tiles * len(partials), strided(dy, access), partials, work, block)
    sum_partials(plan, partials, result)
