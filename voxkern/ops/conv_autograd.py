"""Derivatives of the convolution ops. They are bilinear, so each derivative is made of the same two ops.

Plain calls use the formulas through the op's autograd kernel. That serves neither forward-mode AD nor
`torch.func`, so those calls take the slower route of `transformable`.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from voxkern.ops.conv_library import Settings, backward_op, forward_op, library
from voxkern.ops.transforms import (
    below_autograd,
    is_eager_inference,
    is_transformed,
    keep,
    register_derivative,
)


def convolve(input: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings) -> Tensor:
    op: Any = forward_op
    if is_transformed():
        from voxkern.ops.transformable import conv as op
    elif is_eager_inference(input, weight, bias):
        op = functools.partial(below_autograd, forward_op)
    output: Tensor = op(input, weight, bias, *settings)
    return output


def gradients(
    grad_output: Tensor, input: Tensor, weight: Tensor, wanted: list[bool], settings: Settings
) -> tuple[Tensor, ...]:
    op: Any = backward_op
    if is_transformed():
        from voxkern.ops.transformable import conv_backward as op
    return tuple(op(grad_output, input, weight, wanted, *settings))


def _total(*terms: Tensor | None) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


def output_change(
    input: Tensor, weight: Tensor, changes: tuple[Tensor | None, ...], settings: Settings
) -> Tensor | None:
    """How the output moves with the input, the weight and the bias."""
    d_input, d_weight, d_bias = changes
    if d_input is None and d_weight is None:
        return (
            None
            if d_bias is None
            else convolve(torch.zeros_like(input), torch.zeros_like(weight), d_bias, settings)
        )
    return _total(
        None if d_input is None else convolve(d_input, weight, d_bias, settings),
        None
        if d_weight is None
        else convolve(input, d_weight, d_bias if d_input is None else None, settings),
    )


def _cross_terms(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    d_input: Tensor | None,
    d_weight: Tensor | None,
    settings: Settings,
) -> tuple[Tensor | None, Tensor | None]:
    """How the input gradient moves with the weight, and the weight gradient with the input."""
    if d_input is None and d_weight is None:
        return None, None
    wanted = [d_weight is not None, d_input is not None, False]
    input, weight = input if d_input is None else d_input, weight if d_weight is None else d_weight
    for_input, for_weight, _ = only_wanted(gradients(grad_output, input, weight, wanted, settings), wanted)
    return for_input, for_weight


def only_wanted(found: tuple[Tensor | None, ...], wanted: list[bool]) -> tuple[Tensor | None, ...]:
    return tuple(gradient if is_wanted else None for gradient, is_wanted in zip(found, wanted, strict=True))


def save_conv(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, weight, _bias, *settings = inputs
    keep(ctx, input, weight)
    ctx.settings = Settings(*settings)


def conv_vjp(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    input, weight = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[:3])
    return only_wanted(gradients(grad_output, input, weight, wanted, ctx.settings), wanted)


def conv_jvp(ctx: Any, *tangents: Tensor | None) -> Tensor | None:
    input, weight = ctx.saved_tensors
    return output_change(input, weight, tangents, ctx.settings)


def save_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    grad_output, input, weight, wanted, *settings = inputs
    keep(ctx, grad_output, input, weight)
    ctx.set_materialize_grads(False)
    ctx.settings, ctx.wanted = Settings(*settings), wanted


def backward_vjp(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
    grad_output, input, weight = ctx.saved_tensors
    needs_grad_output, needs_input, needs_weight = ctx.needs_input_grad[:3]
    changes = only_wanted(cotangents, ctx.wanted)
    d_input, d_weight = changes[0] if needs_weight else None, changes[1] if needs_input else None
    return (
        output_change(input, weight, changes, ctx.settings) if needs_grad_output else None,
        *_cross_terms(grad_output, input, weight, d_input, d_weight, ctx.settings),
    )


def backward_jvp(ctx: Any, d_grad_output: Tensor, d_input: Tensor, d_weight: Tensor) -> tuple[Tensor, ...]:
    grad_output, input, weight = ctx.saved_tensors
    direct = gradients(d_grad_output, input, weight, ctx.wanted, ctx.settings)
    crossed = gradients(grad_output, d_input, d_weight, [*ctx.wanted[:2], False], ctx.settings)
    return direct[0] + crossed[0], direct[1] + crossed[1], direct[2]


register_derivative(library, forward_op, save_conv, conv_vjp)
register_derivative(library, backward_op, save_backward, backward_vjp)
