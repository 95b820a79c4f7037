"""Interpolation in torch's own kernels, of the lowest rank that serves."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxkern.geometry.interpolate import LINEAR_MODES, InterpolationGeometry
from voxkern.portable.formats import accumulator_dtype


def forward(input: Tensor, geometry: InterpolationGeometry, channels_last: bool) -> Tensor:
    name, units, options = _kernel(input, geometry, channels_last)
    source = input.to(accumulator_dtype(input.dtype)) if geometry.linear and input.is_cpu else input
    output: Tensor = getattr(torch.ops.aten, name).default(
        _without(units, source), geometry.size[units:], *options
    )
    return torch.ops.aten._unsafe_view(output, geometry.output_shape)


def backward(grad_output: Tensor, geometry: InterpolationGeometry, channels_last: bool) -> Tensor:
    name, units, options = _kernel(grad_output, geometry, channels_last)
    source = _without(units, grad_output.to(accumulator_dtype(grad_output.dtype)))
    shape = (*geometry.input_shape[:2], *geometry.input_shape[2 + units :])
    gradient: Tensor = getattr(torch.ops.aten, f"{name}_backward").default(
        source, geometry.size[units:], shape, *options
    )
    return torch.ops.aten._unsafe_view(gradient, geometry.input_shape)


def _without(units: int, volume: Tensor) -> Tensor:
    return volume.squeeze(tuple(range(2, 2 + units))) if units else volume


def _kernel(
    source: Tensor, geometry: InterpolationGeometry, channels_last: bool
) -> tuple[str, int, list[Any]]:
    """Its name, how many leading axes it goes without, and its last arguments."""
    axes, factors, units = geometry.axes, geometry.used_factors, 0
    while units < 2 - channels_last and axes[units].size == axes[units].output_size == 1:
        units += 1
    if geometry.linear:
        return (
            f"upsample_{LINEAR_MODES[2 - units]}{3 - units}d",
            units,
            [geometry.align_corners, *factors[units:]],
        )
    if (
        source.is_cpu and source.dtype == torch.float64
    ):  # some kernels would round otherwise than their gradients
        factors = [1 / float(np.float32(axis.scale)) for axis in axes]
    return f"upsample_nearest{3 - units}d", units, factors[units:]
