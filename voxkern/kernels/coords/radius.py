"""The radius is not affine, so its channel is written out and convolved apart, in the accumulator's dtype."""

import functools

import torch
from torch import Tensor

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.coords import Coords
from voxkern.kernels.conv import algorithms
from voxkern.kernels.conv.config import ConvConfig, WeightGradientConfig
from voxkern.kernels.conv.interface import ConvTensors
from voxkern.kernels.conv.operand import Operand
from voxkern.kernels.conv.problem import ConvProblem
from voxkern.kernels.coords.add import add_coords
from voxkern.portable.formats import accumulator_dtype
from voxkern.runtime.plan import Plan

# One channel without tensor cores leaves little to choose.
_FPROP = ConvConfig(64, 32, 16, 4, 2, diagonal=False, frames=1)
_WGRAD = WeightGradientConfig(32, 32, 16, 4, 2, diagonal=False, frames=8, splits=512)


def _channel(
    plan: Plan, like: Tensor, extent: Tensor | None, geometry: ConvGeometry, coords: Coords
) -> tuple[Tensor, ConvGeometry]:
    geometry = geometry._replace(batch=1 if extent is None else len(extent), in_channels=1)
    radius = plan.empty(*geometry.input_shape, dtype=accumulator_dtype(like.dtype))
    add_coords(plan, None, extent, radius, coords)
    return radius, geometry


def radius_term(
    plan: Plan, weight: Tensor, extent: Tensor | None, geometry: ConvGeometry, coords: Coords
) -> Tensor:
    """Return the radius channel's term of the output: channels-last, and one sample unless extents differ."""
    radius, geometry = _channel(plan, weight, extent, geometry, coords)
    term = plan.empty(*geometry.output_shape, dtype=radius.dtype, channels_last=True)
    tensors = ConvTensors([Operand(radius, False)], plan.copy(weight[:, -1:], radius.dtype), None, term)
    problem = ConvProblem("forward", geometry, radius.dtype, False, False, True)
    algorithms.build(plan, problem, _FPROP, tensors)
    return term


def radius_gradient(
    plan: Plan, dy: Tensor, extent: Tensor | None, geometry: ConvGeometry, coords: Coords
) -> Tensor:
    """Return the gradient of the radius channel's weights, as [filter, tap]."""
    radius, geometry = _channel(plan, dy, extent, geometry, coords)
    if len(radius) < len(dy):
        summed = plan.empty(1, *dy.shape[1:], dtype=radius.dtype, channels_last=True)
        plan.call(functools.partial(torch.sum, keepdim=True, dtype=radius.dtype), dy, 0, returns=summed)
        dy = summed
    elif dy.dtype != radius.dtype or not dy.is_contiguous(memory_format=torch.channels_last_3d):
        dy = plan.copy(dy, radius.dtype, channels_last=True)
    dw = plan.empty(*geometry.weight_shape, dtype=radius.dtype)
    problem = ConvProblem("weight_gradient", geometry, radius.dtype, False, False, False)
    algorithms.build(plan, problem, _WGRAD, ConvTensors([Operand(radius, False)], dw, Operand(dy, False), dw))
    return dw.flatten(1)
