"""Derivatives of the coordinate ops. They are made of these ops and the convolution's, to any order."""

from typing import Any

import torch
from torch import Tensor

from voxkern._errors import ArgumentError
from voxkern.geometry.coords import Coords
from voxkern.ops import conv_autograd
from voxkern.ops.conv_library import Settings
from voxkern.ops.coords_library import add_op, conv_op, gradient_op, library
from voxkern.ops.transforms import has_tangent, is_transformed, keep, register_derivative


def add(input: Tensor, extent: Tensor | None, coords: Coords, channels_last: bool, backend: str) -> Tensor:
    op: Any = add_op
    if is_transformed():
        from voxkern.ops.transformable import add_coords as op

        _refuse_tangent(extent)
    output: Tensor = op(input, extent, *coords, channels_last, backend)
    return output


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    extent: Tensor | None,
    coords: Coords,
    settings: Settings,
) -> Tensor:
    op: Any = conv_op
    if is_transformed():
        from voxkern.ops.transformable import coord_conv as op

        _refuse_tangent(extent)
    output: Tensor = op(input, weight, bias, extent, *coords, *settings)
    return output


def _gradient(ctx: Any, grad_output: Tensor, extent: Tensor | None) -> Tensor:
    op: Any = gradient_op
    if is_transformed():
        from voxkern.ops.transformable import coordinate_gradient as op
    gradient: Tensor = op(grad_output, extent, *ctx.coords, ctx.size, ctx.kernel, *ctx.settings)
    return gradient


def refuse_gradient(extent_requires_one: bool) -> None:
    """The backward passes ask again, since vmap hides this from the forward ones."""
    if extent_requires_one:
        raise ArgumentError("extent has no gradient, but requires one: pass extent.detach()")


def _refuse_tangent(extent: Tensor | None) -> None:
    if has_tangent(extent):
        raise NotImplementedError("extent has no derivative, but carries a tangent: pass extent.detach()")


def save_add(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.added = Coords(*inputs[2:5]).channels


def add_vjp(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    refuse_gradient(any(ctx.needs_input_grad[1:2]))
    return grad_output[:, : -ctx.added], None


def add_jvp(ctx: Any, d_input: Tensor, d_extent: Tensor | None) -> Tensor:
    return torch.nn.functional.pad(d_input, (0, 0) * 3 + (0, ctx.added))


def save_conv(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, weight, _bias, extent, *rest = inputs
    keep(ctx, input, weight, extent)
    ctx.coords, ctx.settings = Coords(*rest[:3]), Settings(*rest[3:])
    ctx.size, ctx.kernel = list(input.shape[2:]), list(weight.shape[2:])


def conv_vjp(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    input, weight, extent = ctx.saved_tensors
    refuse_gradient(any(ctx.needs_input_grad[3:4]))
    needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
    own, wanted = weight[:, : input.shape[1]], [needs_input, needs_weight, needs_bias and not needs_weight]
    d_input, d_weight, d_bias = conv_autograd.gradients(grad_output, input, own, wanted, ctx.settings)
    if needs_weight:
        found = _gradient(ctx, grad_output, extent)
        d_weight, d_bias = (
            torch.cat([d_weight, found[:, :-1].unflatten(1, (-1, *ctx.kernel))], 1),
            found[:, -1],
        )
    return (
        d_input if needs_input else None,
        d_weight if needs_weight else None,
        d_bias if needs_bias else None,
        None,
    )


def conv_jvp(
    ctx: Any, d_input: Tensor, d_weight: Tensor, d_bias: Tensor | None, d_extent: Tensor | None
) -> Tensor:
    input, weight, extent = ctx.saved_tensors
    from_input = conv_autograd.convolve(d_input, weight[:, : input.shape[1]], None, ctx.settings)
    return from_input + convolve(input, d_weight, d_bias, extent, ctx.coords, ctx.settings)


def save_gradient(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    grad_output, extent, *rest = inputs
    keep(ctx, extent)
    ctx.coords, ctx.size, ctx.kernel, ctx.settings = Coords(*rest[:3]), rest[3], rest[4], Settings(*rest[5:])
    ctx.batch = grad_output.shape[0]


def gradient_vjp(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
    """The coordinates' share of a convolution, which is all of it for an input of zeros."""
    linear = cotangent[:, :-1].unflatten(1, (-1, *ctx.kernel))
    weight = torch.nn.functional.pad(linear, (0, 0) * 3 + (1, 0))
    zeros = torch.zeros(ctx.batch, 1, *ctx.size, dtype=cotangent.dtype, device=cotangent.device)
    return convolve(zeros, weight, cotangent[:, -1], ctx.saved_tensors[0], ctx.coords, ctx.settings), None


def gradient_jvp(ctx: Any, d_grad_output: Tensor, d_extent: Tensor | None) -> Tensor:
    return _gradient(ctx, d_grad_output, ctx.saved_tensors[0])


register_derivative(library, add_op, save_add, add_vjp)
register_derivative(library, conv_op, save_conv, conv_vjp)
register_derivative(library, gradient_op, save_gradient, gradient_vjp)
