"""The split-K reduction. It adds the partial sums in a fixed order, which float atomics would not.

result[f, tap, c] = sum over s of partials[s, f, tap, c]
"""

import torch
import triton
import triton.language as tl

from voxkern.geometry.window import ceil_div
from voxkern.kernels.indexing import decode, encode, index_dtype
from voxkern.kernels.tiling import Blocks, new_accumulator, program_number
from voxkern.portable.formats import accumulator_dtype
from voxkern.runtime.plan import Plan

MAX_PARTIAL_BYTES = 64 * 2**20
_BLOCK_SPLITS = 16
_BLOCK_ELEMENTS = 128


@triton.jit
def split_sum_kernel(
    partials: tl.tensor,
    result: tl.tensor,
    counts: tl.tuple,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Sum the partials of BLOCK.n result elements, BLOCK.m splits at a time."""
    splits, elements, taps, channels, filter_step, tap_step, channel_step = decode(counts, BLOCK.index)
    elements = elements // VECTOR * VECTOR  # proves that each partial is aligned to a vector
    element = program_number(first_program, BLOCK.index) * BLOCK.n + tl.arange(0, BLOCK.n)
    exists = element < elements
    acc = new_accumulator(partials, BLOCK.m, BLOCK.n)
    for first in range(0, splits, BLOCK.m):
        split = (first + tl.arange(0, BLOCK.m))[:, None]
        mask = (split < splits) & exists[None, :]
        acc += tl.load(partials + (split * elements + element[None, :]), mask, 0.0)
    row = element // channels
    offset = row // taps * filter_step + row % taps * tap_step + element % channels * channel_step
    tl.store(result + offset, tl.sum(acc, 0).to(result.dtype.element_ty), exists)


def capped_splits(result: torch.Tensor, splits: int) -> int:
    """Limit `splits` so that the partial results fit in MAX_PARTIAL_BYTES."""
    split_bytes = result.numel() * accumulator_dtype(result.dtype).itemsize
    return max(min(splits, MAX_PARTIAL_BYTES // split_bytes), 1)


def new_partials(plan: Plan, result: torch.Tensor, splits: int) -> torch.Tensor:
    """Allocate up to `splits` partial results. With one split, return a view of `result` itself."""
    splits, dtype = capped_splits(result, splits), accumulator_dtype(result.dtype)
    return plan.empty(splits, *result.shape, dtype=dtype) if splits > 1 else result[None]


def sum_partials(plan: Plan, partials: torch.Tensor, result: torch.Tensor) -> None:
    """Reduce the partials into the 3D `result`, unless they are a view of it."""
    if plan.slot_of(partials) != plan.slot_of(result):
        block = Blocks(index_dtype(partials, result), _BLOCK_SPLITS, _BLOCK_ELEMENTS)
        # The shape is a run-time value, or each of a network's layers would compile its own.
        counts = encode([len(partials), result.numel(), *result.shape[1:], *result.stride()])
        arguments = partials, result, counts, 4 if result.numel() % 4 == 0 else 1, block
        plan.launch(split_sum_kernel, ceil_div(result.numel(), block.n), *arguments)
