"""Convolution and its gradients through torch's own kernels. Callers fix the dtype and the strides."""

import torch
from torch import Tensor

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import UNIT_AXIS, Axis
from voxkern.portable.padding import fold_padding


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: ConvGeometry) -> Tensor:
    dims, geometry = _without_unit_axes(geometry)
    input, weight = (_widen(operand).squeeze(dims) for operand in (input, weight))
    bias = None if bias is None else _widen(bias).contiguous()
    if not geometry.transposed:
        output = torch.convolution(_pad(input, geometry), weight, bias, *_window_arguments(geometry))
    elif _is_padded(geometry):
        output = _pad(torch.convolution(input, weight, None, *_window_arguments(geometry)), geometry, sign=-1)
        output = output if bias is None else output + bias.view(-1, *[1] * len(geometry.axes))
    else:
        output = torch.convolution(input, weight, bias, *_window_arguments(geometry))
    return _with_unit_axes(output, dims)


def backward(
    grad_output: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, wanted: list[bool]
) -> tuple[Tensor | None, ...]:
    """The gradients of the input, the weight and the bias, each if it is wanted."""
    dims, geometry = _without_unit_axes(geometry)
    grad_output, input, weight = (_widen(operand).squeeze(dims) for operand in (grad_output, input, weight))
    is_cut = geometry.transposed and _is_padded(geometry)
    grad_input, grad_weight, grad_bias = torch.ops.aten.convolution_backward(
        _pad(grad_output, geometry) if is_cut else grad_output,
        input if geometry.transposed else _pad(input, geometry),
        weight,
        [geometry.filters],
        *_window_arguments(geometry),
        wanted,
    )
    if wanted[2] and is_cut:
        grad_bias = grad_output.sum([0, *range(2, grad_output.dim())])
    if wanted[0] and not geometry.transposed:
        for dim, (axis, mode) in enumerate(
            zip(_explicit_padding(geometry), geometry.padding_modes, strict=True), 2
        ):
            if axis.before or axis.after:
                grad_input = fold_padding(grad_input, dim, axis, mode)
    # Some of torch's back ends return gradients that were not asked for.
    return (
        _with_unit_axes(grad_input, dims) if wanted[0] else None,
        _with_unit_axes(grad_weight, dims) if wanted[1] else None,
        grad_bias if wanted[2] else None,
    )


def _widen(tensor: Tensor) -> Tensor:
    # Some of torch's CPU kernels keep half-precision partial sums.
    return tensor.float() if tensor.is_cpu and tensor.element_size() < 4 else tensor


def _without_unit_axes(geometry: ConvGeometry) -> tuple[tuple[int, ...], ConvGeometry]:
    """torch has faster kernels at ranks 1 and 2. Returns the dims to squeeze."""
    dims = tuple(dim for dim, axis in enumerate(geometry.axes[:-1], start=2) if axis == UNIT_AXIS)
    axes = [axis for dim, axis in enumerate(geometry.axes, start=2) if dim not in dims]
    return dims, geometry.with_axes(axes, None if 2 in dims else geometry.time_padding_mode)


def _with_unit_axes(result: Tensor, dims: tuple[int, ...]) -> Tensor:
    for dim in dims:
        result.unsqueeze_(dim)  # in place, since a view would be copied
    return result


def _implicit_padding(geometry: ConvGeometry) -> list[tuple[int, int]]:
    """What torch's convolution does without a copy: equal zeros on both sides, less an output padding."""
    if geometry.transposed:
        return [
            (axis.before, axis.after)
            if 0 <= axis.before - axis.after < max(axis.stride, axis.dilation)
            else (0, 0)
            for axis in geometry.axes
        ]
    return [
        (min(axis.before, axis.after),) * 2 if mode == "zeros" else (0, 0)
        for axis, mode in zip(geometry.axes, geometry.padding_modes, strict=True)
    ]


def _explicit_padding(geometry: ConvGeometry) -> list[Axis]:
    return [
        axis.with_padding(axis.before - before, axis.after - after)
        for axis, (before, after) in zip(geometry.axes, _implicit_padding(geometry), strict=True)
    ]


def _is_padded(geometry: ConvGeometry) -> bool:
    return any(axis.before or axis.after for axis in _explicit_padding(geometry))


def _pad(tensor: Tensor, geometry: ConvGeometry, sign: int = 1) -> Tensor:
    axes = list(zip(_explicit_padding(geometry), geometry.padding_modes, strict=True))
    for mode in dict.fromkeys(geometry.padding_modes):
        sides = [
            sign * side * (own == mode) for axis, own in reversed(axes) for side in (axis.before, axis.after)
        ]
        if any(sides):
            tensor = torch.nn.functional.pad(tensor, sides, "constant" if mode == "zeros" else mode)
    return tensor


def _window_arguments(geometry: ConvGeometry) -> tuple[list[int], list[int], list[int], bool, list[int], int]:
    """stride, padding, dilation, transposed, output_padding and groups, as torch's convolution takes them."""
    implicit = _implicit_padding(geometry)
    return (
        [axis.stride for axis in geometry.axes],
        [before for before, _ in implicit],
        [axis.dilation for axis in geometry.axes],
        geometry.transposed,
        [before - after for before, after in implicit],
        geometry.groups,
    )
