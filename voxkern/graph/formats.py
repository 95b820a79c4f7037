"""Copies between memory formats, whose gradients go back the other way. Inductor fuses most of them."""

from typing import Any

import torch
from torch import Tensor

from voxkern.ops.tensors import is_channels_last

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def format_of(tensor: Tensor) -> torch.memory_format:
    is_last = tensor.dim() in _CHANNELS_LAST and is_channels_last(tensor)
    return _CHANNELS_LAST[tensor.dim()] if is_last else torch.contiguous_format


def channels_last(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    wanted, dtype = _CHANNELS_LAST.get(tensor.dim()), dtype or tensor.dtype
    if wanted is None or tensor.is_contiguous(memory_format=wanted):
        return tensor.to(dtype)
    return copied(tensor, wanted, dtype)


def copied(tensor: Tensor, memory_format: torch.memory_format, dtype: torch.dtype | None = None) -> Tensor:
    found: Tensor = _Copy.apply(tensor, memory_format, dtype or tensor.dtype)
    return found


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, memory_format: torch.memory_format, dtype: torch.dtype) -> Tensor:
        ctx.like = {"dtype": tensor.dtype, "memory_format": format_of(tensor)}
        return tensor.to(dtype, memory_format=memory_format, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        is_laid_out = gradient.is_contiguous(memory_format=ctx.like["memory_format"])
        return gradient.to(**ctx.like, copy=not is_laid_out), None, None
