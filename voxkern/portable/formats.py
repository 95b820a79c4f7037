"""New results. Real and fake ones both come from here, so their strides agree."""

from collections.abc import Sequence

import torch
from torch import Tensor


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def last_offset(tensor: Tensor) -> int:
    """How far its last element lies from its first."""
    return sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def format_of(dims: int, channels_last: bool) -> torch.memory_format:
    """Only images and volumes have a channels-last format."""
    if not channels_last or dims not in (4, 5):
        return torch.contiguous_format
    return torch.channels_last if dims == 4 else torch.channels_last_3d


def new_tensor(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | str, channels_last: bool
) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device, memory_format=format_of(len(shape), channels_last))


def new_like(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    return new_tensor(shape, like.dtype, like.device, channels_last)
