"""Differentiable layout conversions, which convert the gradient back. Inductor fuses most of the copies.

An `order` lists a tensor's axes from the outermost in memory to the innermost, like `Tensor.dim_order`.
"""

from typing import Any

import torch
from torch import Tensor


def order_of(tensor: Tensor) -> tuple[int, ...]:
    order: tuple[int, ...] = tensor.dim_order()
    return order


def is_dense(tensor: Tensor) -> bool:
    return _has_order(tensor, order_of(tensor))


def _has_order(tensor: Tensor, order: tuple[int, ...]) -> bool:
    return tensor.permute(order).is_contiguous()


def channels_last(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if tensor.dim() not in (4, 5):
        return tensor.to(dtype or tensor.dtype)
    return laid_out(tensor, (0, *range(2, tensor.dim()), 1), dtype)


def contiguous(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return laid_out(tensor, tuple(range(tensor.dim())), dtype)


def laid_out(tensor: Tensor, order: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    return tensor.to(dtype or tensor.dtype) if _has_order(tensor, order) else copied(tensor, order, dtype)


def copied(tensor: Tensor, order: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    copy: Tensor = _Copy.apply(tensor.permute(order), dtype or tensor.dtype)
    return copy.permute(_inverse(order))


def _inverse(order: tuple[int, ...]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.order, ctx.dtype = order_of(tensor), tensor.dtype
        return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return laid_out(gradient, ctx.order, ctx.dtype), None
