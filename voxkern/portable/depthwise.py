"""Depthwise convolution as a sum over taps, for one filter per channel and no stride or dilation."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from voxkern.geometry.conv import ConvGeometry


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: ConvGeometry) -> Tensor:
    """Compute the convolution. The padding mode must be zeros."""
    output = input.new_zeros(geometry.output_shape)
    for view, tap in _by_tap(_padded(input, geometry), weight, geometry):
        output.addcmul_(view, tap)
    return output if bias is None else output.add_(bias.view(-1, *[1] * len(geometry.axes)))


def backward(
    grad_output: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, wanted: list[bool]
) -> tuple[Any, Any, Any]:
    grad_output, dims = grad_output.contiguous(), [0, *range(2, grad_output.dim())]
    d_input = d_weight = None
    if wanted[0]:
        padded = input.new_zeros(*input.shape[:2], *(axis.padded_size for axis in geometry.axes))
        for view, tap in _by_tap(padded, weight, geometry):
            view.addcmul_(grad_output, tap)
        d_input = padded[:, :, *(slice(axis.before, axis.before + axis.size) for axis in geometry.axes)]
    if wanted[1]:
        products, taps = torch.empty_like(grad_output), _by_tap(_padded(input, geometry), weight, geometry)
        sums = [torch.mul(view, grad_output, out=products).sum(dims) for view, _ in taps]
        d_weight = torch.stack(sums, -1).view(weight.shape)
    return d_input, d_weight, grad_output.sum(dims) if wanted[2] else None


def _padded(input: Tensor, geometry: ConvGeometry) -> Tensor:
    sides = [side for axis in reversed(geometry.axes) for side in (axis.before, axis.after)]
    return torch.nn.functional.pad(input, sides).contiguous()


def _by_tap(padded: Tensor, weight: Tensor, geometry: ConvGeometry) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield, for each tap, a view of the elements that it reads and its weights, shaped to broadcast."""
    slices = ([slice(tap, tap + axis.output_size) for tap in range(axis.taps)] for axis in geometry.axes)
    weights = weight.reshape(-1, *[1] * len(geometry.axes), geometry.taps).unbind(-1)
    return zip((padded[:, :, *view] for view in itertools.product(*slices)), weights, strict=True)
