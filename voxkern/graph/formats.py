"""Copies between memory formats, whose gradients go back the other way. Inductor fuses most of them."""

from typing import Any

import torch
from torch import Tensor

from voxkern.ops.tensors import is_channels_last

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def format_of(tensor: Tensor) -> torch.memory_format:
    is_last = tensor.dim() in _CHANNELS_LAST and is_channels_last(tensor)
    return _CHANNELS_LAST[tensor.dim()] if is_last else torch.contiguous_format


def channels_last(tensor: Tensor) -> Tensor:
    wanted = _CHANNELS_LAST.get(tensor.dim())
    return tensor if wanted is None or tensor.is_contiguous(memory_format=wanted) else copied(tensor, wanted)


def copied(tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
    found: Tensor = _Copy.apply(tensor, memory_format)
    return found


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
        ctx.memory_format = format_of(tensor)
        return tensor.clone(memory_format=memory_format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.contiguous(memory_format=ctx.memory_format), None
