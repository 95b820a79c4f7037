"""Derivatives of the pooling ops, to any order.

An average and its backward op are each other's transposes. Once its winners are known a maximum is linear
too: it selects them, and its backward op is the transpose of that.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern.ops.pool_library import Settings, avg_backward_op, avg_op, library, max_backward_op, max_op
from voxkern.ops.transforms import is_transformed, keep, register_derivative
from voxkern.portable.winners import select, tap_dtype


def maximum(input: Tensor, winners_dtype: torch.dtype | None, settings: Settings) -> tuple[Tensor, Tensor]:
    op: Any = max_op
    if is_transformed():
        from voxkern.ops.transformable import max_pool as op
    output, winners = op(input, winners_dtype, *settings)
    return output, winners


def average(input: Tensor, settings: Settings) -> Tensor:
    op: Any = avg_op
    if is_transformed():
        from voxkern.ops.transformable import avg_pool as op
    output: Tensor = op(input, *settings)
    return output


def _max_gradient(ctx: Any, grad_output: Tensor, winners: Tensor) -> Tensor:
    op: Any = max_backward_op
    if is_transformed():
        from voxkern.ops.transformable import max_pool_backward as op
    gradient: Tensor = op(grad_output, winners, ctx.input_shape, *ctx.settings)
    return gradient


def _avg_gradient(ctx: Any, grad_output: Tensor) -> Tensor:
    op: Any = avg_backward_op
    if is_transformed():
        from voxkern.ops.transformable import avg_pool_backward as op
    gradient: Tensor = op(grad_output, ctx.input_shape, *ctx.settings)
    return gradient


def _remember(ctx: Any, input_shape: Sequence[int], settings: Sequence[Any]) -> None:
    ctx.input_shape, ctx.settings = list(input_shape), Settings(*settings)


def save_max(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    input, winners_dtype, *settings = inputs
    _remember(ctx, input.shape, settings)
    # A program that was exported for inference asks for no winners, and may be trained all the same.
    ctx.has_winners = winners_dtype is not None
    keep(ctx, output[1] if ctx.has_winners else input)
    ctx.set_materialize_grads(False)  # or the winners would get a gradient of zeros


def _winners(ctx: Any) -> Tensor:
    saved: Tensor = ctx.saved_tensors[0]
    if ctx.has_winners:
        return saved
    return maximum(saved.detach(), tap_dtype(ctx.settings.geometry(ctx.input_shape).taps), ctx.settings)[1]


def max_vjp(ctx: Any, grad_output: Tensor | None, grad_winners: Tensor | None) -> tuple[Tensor | None, ...]:
    return (None if grad_output is None else _max_gradient(ctx, grad_output, _winners(ctx)),)


def max_jvp(ctx: Any, d_input: Tensor) -> tuple[Tensor, None]:
    return select(d_input, _winners(ctx), ctx.settings.geometry(ctx.input_shape)), None


def save_max_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _remember(ctx, inputs[2], inputs[3:])
    keep(ctx, inputs[1])


def max_backward_vjp(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
    return select(cotangent, ctx.saved_tensors[0], ctx.settings.geometry(ctx.input_shape)), None


def max_backward_jvp(ctx: Any, d_grad_output: Tensor, d_winners: Tensor | None) -> Tensor:
    return _max_gradient(ctx, d_grad_output, ctx.saved_tensors[0])


def save_avg(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _remember(ctx, inputs[0].shape, inputs[1:])


def avg_vjp(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    return (_avg_gradient(ctx, grad_output),)


def avg_jvp(ctx: Any, d_input: Tensor) -> Tensor:
    return average(d_input, ctx.settings)


def save_avg_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _remember(ctx, inputs[1], inputs[2:])


def avg_backward_vjp(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
    return (average(cotangent, ctx.settings),)


def avg_backward_jvp(ctx: Any, d_grad_output: Tensor) -> Tensor:
    return _avg_gradient(ctx, d_grad_output)


register_derivative(library, max_op, save_max, max_vjp)
register_derivative(library, max_backward_op, save_max_backward, max_backward_vjp)
register_derivative(library, avg_op, save_avg, avg_vjp)
register_derivative(library, avg_backward_op, save_avg_backward, avg_backward_vjp)
