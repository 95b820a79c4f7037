"""Derivatives of the continued convolution.

It is the sum of two plain ones, of the history and of the input, each with zeros where the other lies.
"""

from typing import Any

import torch
from torch import Tensor

from voxkern.geometry.window import ceil_div
from voxkern.ops import conv_autograd
from voxkern.ops.conv_library import Settings, continued_op, library
from voxkern.ops.transforms import is_transformed, keep, register_derivative


def convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor, settings: Settings
) -> Tensor:
    """Any padding of time must be zeros, in front."""
    op: Any = continued_op
    if is_transformed():
        from voxkern.ops.transformable import continued_conv as op
    output: Tensor = op(input, weight, bias, history, *settings)
    return output


def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, weight, _bias, history, *settings = inputs
    keep(ctx, input, weight, history)
    ctx.settings = Settings(*settings)


def _with_time_padding(settings: Settings, before: int, after: int) -> Settings:
    return settings._replace(padding=[before, after, *settings.padding[2:]])


def vjp(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    input, weight, history = ctx.saved_tensors
    needs_input, needs_weight, needs_bias, needs_history = ctx.needs_input_grad[:4]
    settings = ctx.settings
    time = settings.geometry(history.shape, weight.shape).axes[0]
    start = time.before + time.size  # of the input

    wanted = [needs_input, needs_weight, needs_bias]
    found = conv_autograd.gradients(
        grad_output, input, weight, wanted, _with_time_padding(settings, start, 0)
    )
    d_input, d_weight, d_bias = conv_autograd.only_wanted(found, wanted)
    d_history = None
    if needs_history or needs_weight:
        frames = torch.sym_min(ceil_div(start, time.stride), grad_output.shape[2])  # that see the history
        early = _with_time_padding(settings, time.before, (frames - 1) * time.stride + time.span - start)
        wanted = [needs_history, needs_weight, False]
        found = conv_autograd.gradients(grad_output.narrow(2, 0, frames), history, weight, wanted, early)
        d_history = found[0] if needs_history else None
        d_weight = None if d_weight is None else d_weight + found[1]
    return d_input, d_weight, d_bias, d_history


def jvp(ctx: Any, d_input: Tensor, d_weight: Tensor, d_bias: Tensor | None, d_history: Tensor) -> Tensor:
    input, weight, history = ctx.saved_tensors
    from_data = convolve(d_input, weight, None, d_history, ctx.settings)
    return from_data + convolve(input, d_weight, d_bias, history, ctx.settings)


register_derivative(library, continued_op, save, vjp)
