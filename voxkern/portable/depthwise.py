"""A depthwise convolution as a sum over its taps. A group has one input channel.

`entries` are the input of the plain convolution and `windows` its output. A transposed one exchanges them.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern.geometry.conv import ConvGeometry


def _under_taps(padded: Tensor, geometry: ConvGeometry) -> Iterator[Tensor]:
    """Views of (N, group, 1, *windows), in the order of the weight's taps."""
    slices = [
        [
            slice(
                tap * axis.dilation,
                tap * axis.dilation + (axis.output_size - 1) * axis.stride + 1,
                axis.stride,
            )
            for tap in range(axis.taps)
        ]
        for axis in geometry.axes
    ]
    return (padded[:, :, None, *under] for under in itertools.product(*slices))


def _by_tap(weight: Tensor, geometry: ConvGeometry) -> Sequence[Tensor]:
    return weight.reshape(geometry.groups, -1, *[1] * len(geometry.axes), geometry.taps).unbind(-1)


def _sides(geometry: ConvGeometry) -> list[int]:
    return [side for axis in reversed(geometry.axes) for side in (axis.before, axis.after)]


def _gather(entries: Tensor, weight: Tensor, geometry: ConvGeometry) -> Tensor:
    padded = torch.nn.functional.pad(entries, _sides(geometry))
    size = [axis.output_size for axis in geometry.axes]
    windows = entries.new_zeros(len(entries), len(weight), *size)
    grouped = windows.unflatten(1, (geometry.groups, -1))
    for under, taps in zip(
        _under_taps(padded.contiguous(), geometry), _by_tap(weight, geometry), strict=True
    ):
        grouped.addcmul_(under, taps)
    return windows


def _scatter(windows: Tensor, weight: Tensor, geometry: ConvGeometry) -> Tensor:
    padded = windows.new_zeros(len(windows), geometry.groups, *(axis.padded_size for axis in geometry.axes))
    filters = windows.contiguous().unflatten(1, (geometry.groups, -1)).split(1, 2)
    for under, taps in zip(_under_taps(padded, geometry), _by_tap(weight, geometry), strict=True):
        for one, tap in zip(filters, taps.split(1, 1), strict=True):
            under.addcmul_(one, tap)
    return torch.nn.functional.pad(padded, [-side for side in _sides(geometry)])


def _correlate(entries: Tensor, windows: Tensor, geometry: ConvGeometry) -> Tensor:
    padded = torch.nn.functional.pad(entries, _sides(geometry)).contiguous()
    grouped = windows.contiguous().unflatten(1, (geometry.groups, -1))
    products, dims = torch.empty_like(grouped), [0, *range(3, grouped.dim())]
    sums = [torch.mul(under, grouped, out=products).sum(dims) for under in _under_taps(padded, geometry)]
    return torch.stack(sums, -1).view(geometry.weight_shape)


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: ConvGeometry) -> Tensor:
    """The padding must be zeros."""
    output = (_scatter if geometry.transposed else _gather)(input, weight, geometry)
    return output if bias is None else output.add_(bias.view(-1, *[1] * len(geometry.axes)))


def backward(
    grad_output: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, wanted: list[bool]
) -> tuple[Any, Any, Any]:
    pair = (grad_output, input) if geometry.transposed else (input, grad_output)
    return (
        (_gather if geometry.transposed else _scatter)(grad_output, weight, geometry) if wanted[0] else None,
        _correlate(*pair, geometry) if wanted[1] else None,
        grad_output.sum([0, *range(2, grad_output.dim())]) if wanted[2] else None,
    )
