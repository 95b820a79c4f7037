"""Allocation of results. Real and fake tensors both come from here, so their strides agree."""

from collections.abc import Sequence

import torch
from torch import Tensor

from voxkern import _torch


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def last_offset(tensor: Tensor) -> int:
    """Return the distance in memory from the first element to the last, in elements."""
    return sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def format_of(dims: int, channels_last: bool) -> torch.memory_format:
    """Return the memory format. Only 4D and 5D tensors have a channels-last one."""
    if not channels_last or dims not in (4, 5):
        return torch.contiguous_format
    return torch.channels_last if dims == 4 else torch.channels_last_3d


def new_tensor(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | str, channels_last: bool
) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device, memory_format=format_of(len(shape), channels_last))


def new_like(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    return new_tensor(shape, like.dtype, like.device, channels_last)


def in_format(tensor: Tensor, channels_last: bool) -> Tensor:
    """Convert to a memory format, including the strides of unit axes, which torch also inspects."""
    usual = new_tensor(tensor.shape, tensor.dtype, "meta", channels_last).stride()
    dense = tensor.contiguous(memory_format=format_of(tensor.dim(), channels_last))
    return dense.as_strided(tensor.shape, usual)


def conform(result: Tensor, like: Tensor) -> Tensor:
    """Give a fresh result exactly the dtype and the strides of `like`, which a fake op promised."""
    sizes, strides = like.shape, like.stride()
    if result.dtype == like.dtype and not _torch.is_view(result) and result.storage_offset() == 0:
        if result.stride() == strides:
            return result
        if all(size == 1 or a == b for size, a, b in zip(sizes, result.stride(), strides, strict=True)):
            return result.as_strided_(sizes, strides)
    return torch.empty_strided(sizes, strides, dtype=like.dtype, device=result.device).copy_(result)
