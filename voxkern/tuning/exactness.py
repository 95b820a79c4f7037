"""Checks a result at full size, where the float64 reference would be too slow.

Sums of products of -1, 0 and 1 are exact in float32 and in TF32, in any order. On such operands torch
in float32 gives the exact answer, once the noise of its FFT and Winograd algorithms is rounded away.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from voxkern.portable.formats import accumulator_dtype

Widen: TypeAlias = Callable[[Sequence[Any]], list[Any]]

_SLAB_ELEMENTS = 2**23
_MAX_DISPUTED_SHARE = 1e-4  # of labels, which may differ where two scores tie up to float32's rounding


def distinct(operand: Tensor) -> Tensor:
    """Return a view without an expanded tensor's repeated elements, so that it can be filled."""
    return operand[tuple(slice(None if step else 1) for step in operand.stride())]


def fill_exact(operands: Sequence[Tensor | None], generator: torch.Generator) -> None:
    for operand in operands:
        if operand is not None:
            distinct(operand).random_(-1, 2, generator=generator)
            operand[(slice(1),) * operand.dim()] = 1  # An expanded gradient's only element must not be 0.


def widened(operands: Sequence[Tensor | None]) -> list[Any]:
    return [None if x is None else x.to(accumulator_dtype(x.dtype)) for x in operands]


def poison(result: Tensor) -> None:
    """Fill a result, so that an element which no kernel writes is wrong."""
    result.fill_(math.nan if result.is_floating_point() else -1)


def largest_error(result: Tensor, expected: Tensor) -> float:
    """Return the largest absolute error. An expected NaN, infinity or overflow counts as no error.

    Labels have no distance, so their error is the share of them that differ.
    """
    if not result.is_floating_point():
        return int((result != expected).count_nonzero()) / result.numel()

    def largest(result: Tensor, expected: Tensor) -> Tensor:
        agrees = (expected == result) | (expected.isnan() & result.isnan())
        agrees |= result.isinf() & (expected.to(result.dtype) == result)
        return (expected - result).abs_().masked_fill_(agrees, 0).max()

    pairs = zip(*map(_slabs, torch.broadcast_tensors(result, expected)), strict=True)
    return float(torch.stack([largest(*pair) for pair in pairs]).max())


def largest_finite(values: Tensor) -> float:
    return float(torch.stack([slab.abs().nan_to_num_(0, 0).max() for slab in _slabs(values)]).max())


def _slabs(tensor: Tensor) -> Sequence[Tensor]:
    """Split into views along the longest axis, so that a comparison's temporaries take little memory."""
    if tensor.numel() <= _SLAB_ELEMENTS:
        return [tensor]
    return tensor.chunk(tensor.numel() // _SLAB_ELEMENTS + 1, tensor.shape.index(max(tensor.shape)))


def rounding_allowance(expected: Tensor, dtype: torch.dtype) -> float:
    """Return two roundings' error, since elements on a padded border are rounded more than once."""
    return 2 * torch.finfo(dtype).eps * largest_finite(expected)


def inexact_allowance(expected: Tensor, dtype: torch.dtype, tf32: bool) -> float:
    """Return the tolerance of a pass that no operands make exact. Real faults are far larger."""
    if not expected.is_floating_point():
        return _MAX_DISPUTED_SHARE
    return (5e-3 if tf32 else 1e-4) * largest_finite(expected) + rounding_allowance(expected, dtype)
