"""Interpolation on torch's own kernels, using the lowest rank that fits."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxkern import _torch
from voxkern.geometry.interpolate import LINEAR_MODES, InterpolationGeometry, ScaledAxis
from voxkern.portable.formats import accumulator_dtype, new_like

_MIN_ROW_LENGTH = 16


def forward(input: Tensor, geometry: InterpolationGeometry, channels_last: bool) -> Tensor:
    rounds_weights = geometry.linear and input.is_cpu and not (channels_last and input.shape[1] > 3)
    source = input.to(accumulator_dtype(input.dtype)) if rounds_weights else input
    if _takes_two_steps(source, geometry, channels_last):
        along, across = _two_steps(geometry)
        rows = forward(source.reshape(along.input_shape), along, False).view(*source.shape[:4], -1)
        return _as_rows(forward(_as_channels(rows), across, True), geometry.output_shape)
    name, units, options = _kernel(source, geometry, channels_last)
    output = getattr(torch.ops.aten, name).default(_squeezed(units, source), geometry.size[units:], *options)
    return _viewed(output, geometry.output_shape)


def backward(grad_output: Tensor, geometry: InterpolationGeometry, channels_last: bool) -> Tensor:
    takes_two_steps = _takes_two_steps(grad_output, geometry, channels_last)
    adds_with_atomics = geometry.linear and not grad_output.is_cpu
    if adds_with_atomics and torch.are_deterministic_algorithms_enabled():
        return _deterministic_backward(grad_output, geometry)
    # Atomics round every partial sum, so in half precision a long sum would stop growing.
    rounds_sums = takes_two_steps or adds_with_atomics
    source = grad_output.to(accumulator_dtype(grad_output.dtype)) if rounds_sums else grad_output
    if takes_two_steps:
        along, across = _two_steps(geometry)
        rows = backward(_as_channels(source), across, True)
        return _viewed(backward(_as_rows(rows, along.output_shape), along, False), geometry.input_shape)
    name, units, options = _kernel(source, geometry, channels_last)
    sizes = geometry.size[units:], (*geometry.input_shape[:2], *geometry.input_shape[2 + units :])
    op, arguments = getattr(torch.ops.aten, f"{name}_backward"), (_squeezed(units, source), *sizes, *options)
    if source.is_cpu:  # Given no output, torch's 3D nearest kernel copies a channels-last result twice.
        gradient = op.grad_input(*arguments, grad_input=new_like(source, sizes[1], channels_last))
    else:  # on a GPU that kernel would fill a channels-last result in contiguous order
        gradient = op.default(*arguments)
    return _viewed(gradient, geometry.input_shape)


def source_positions(geometry: InterpolationGeometry, axis: ScaledAxis, outputs: Tensor) -> Tensor:
    """Return where these outputs lie along an input's axis. The last ones may lie beyond its last element."""
    half = 0.5 * geometry.is_centred
    return ((outputs + half) * axis.scale - half).clamp_(min=0)


def _deterministic_backward(grad_output: Tensor, geometry: InterpolationGeometry) -> Tensor:
    """Compute a linear mode's gradient with `index_add_`, since torch's raises in deterministic mode."""
    gradient, dtype = grad_output, accumulator_dtype(grad_output.dtype)
    for dim, axis in enumerate(geometry.axes, start=2):
        if axis.is_copied:
            continue
        outputs = torch.arange(axis.output_size, dtype=dtype, device=gradient.device)
        position = source_positions(geometry, axis, outputs).clamp_(max=axis.size - 1)
        upper_weight = position.frac().view(-1, *[1] * (4 - dim))
        sums = gradient.new_zeros(*gradient.shape[:dim], axis.size, *gradient.shape[dim + 1 :], dtype=dtype)
        sums.index_add_(dim, position.long(), gradient * (1 - upper_weight))
        gradient = sums.index_add_(dim, position.ceil().long(), gradient * upper_weight)
    return gradient.clone() if gradient is grad_output else gradient


def _takes_two_steps(source: Tensor, geometry: InterpolationGeometry, channels_last: bool) -> bool:
    """Whether to treat rows as channels, since only torch's channels-last CPU kernels are vectorised."""
    grows = geometry.linear and math.prod(geometry.size[:2]) >= 2 * math.prod(geometry.input_shape[2:4])
    return source.is_cpu and not channels_last and grows and geometry.size[2] >= _MIN_ROW_LENGTH


def _two_steps(geometry: InterpolationGeometry) -> tuple[InterpolationGeometry, InterpolationGeometry]:
    """Split the interpolation into a step along W and a step along T and H."""
    batch, channels, *plane, length = geometry.input_shape
    factors, width = geometry.factors, geometry.size[2]
    return (
        geometry._replace(
            input_shape=(batch * channels, math.prod(plane), 1, 1, length),
            size=(1, 1, width),
            factors=factors and (1.0, 1.0, factors[2]),
        ),
        geometry._replace(
            input_shape=(batch * channels, width, 1, *plane),
            size=(1, *geometry.size[:2]),
            factors=factors and (1.0, *factors[:2]),
        ),
    )


def _as_channels(volume: Tensor) -> Tensor:
    return volume.flatten(0, 1).unsqueeze(1).movedim(-1, 1)


def _as_rows(rows: Tensor, shape: tuple[int, ...]) -> Tensor:
    return _viewed(rows.movedim(1, -1).contiguous(), shape)


def _viewed(fresh: Tensor, shape: tuple[int, ...]) -> Tensor:
    view: Tensor = _torch.untracked_view(fresh, shape)
    return view


def _squeezed(units: int, volume: Tensor) -> Tensor:
    return volume.squeeze(tuple(range(2, 2 + units))) if units else volume


def _kernel(
    source: Tensor, geometry: InterpolationGeometry, channels_last: bool
) -> tuple[str, int, list[Any]]:
    """Return the ATen op's name, the number of leading unit axes to squeeze, and its trailing arguments."""
    axes, factors, units = geometry.axes, geometry.used_factors, 0
    while units < 2 - channels_last and axes[units].size == axes[units].output_size == 1:
        units += 1
    if geometry.linear:
        name = f"upsample_{LINEAR_MODES[2 - units]}{3 - units}d"
        return name, units, [geometry.align_corners, *factors[units:]]
    # Some CPU kernels would round a float64 scale differently from their backward kernels.
    if source.is_cpu and source.dtype == torch.float64:
        factors = [1 / float(np.float32(axis.scale)) for axis in axes]
    return f"upsample_nearest{3 - units}d", units, factors[units:]
