"""Theano's convolutions, so that its models and their weights run unchanged.

A border mode is "valid", "full", "half", "same", an int or a (before, after) pair: one for every axis, or a
sequence with one for each.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor

from voxkern._errors import ArgumentError
from voxkern.compat._diagonal import diagonal_subtensor, inc_diagonal_subtensor
from voxkern.geometry import arguments
from voxkern.geometry.shapes import Sizes, conv_output_shape, known_axes
from voxkern.ops import tensors
from voxkern.ops.conv import conv

__all__ = ["conv2d", "conv3d", "diagonal_subtensor", "get_conv_output_shape", "inc_diagonal_subtensor"]

_BorderMode: TypeAlias = str | int | Sequence[str | int | Sequence[int]]
_BORDER_MODES = ("half", *arguments.PADDING_NAMES)
_LETTERS: dict[str | int, str] = {"b": "N", "c": "C", 0: "H", 1: "W"}


def conv3d(
    signals: Tensor,
    filters: Tensor,
    signals_shape: Sizes | None = None,
    filters_shape: Sizes | None = None,
    border_mode: _BorderMode = "valid",
) -> Tensor:
    """`theano.tensor.nnet.conv3d2d.conv3d`: a true convolution, with the filters flipped on all three axes.

    `signals` is (N, T, C, H, W), `filters` is (F, kT, C, kH, kW), and the result is (N, T', F, H', W').
    The shapes, where None stands for any size, are only checked.
    """
    _check_shape("signals", signals, signals_shape, "N, T, C, H, W")
    _check_shape("filters", filters, filters_shape, "F, kT, C, kH, kW")
    if filters.shape[2] != signals.shape[2]:
        raise ArgumentError(
            f"signals and filters must have the same channels, on axis 2, but their shapes are "
            f"{tuple(signals.shape)} and {tuple(filters.shape)}"
        )
    weight = filters.transpose(1, 2).flip(2, 3, 4)
    padding = _padding(border_mode, signals.transpose(1, 2).shape, weight.shape, 1, 1)
    return conv(3, signals, weight, None, 1, padding, 1, 1, "zeros", "NTCHW", "THW")


def conv2d(
    input: Tensor,
    filters: Tensor,
    *,
    border_mode: _BorderMode = "valid",
    subsample: Sequence[int] = (1, 1),
    filter_flip: bool = True,
    filter_dilation: Sequence[int] = (1, 1),
    input_axes: Sequence[str | int] = ("b", "c", 0, 1),
    output_axes: Sequence[str | int] = ("b", "c", 0, 1),
) -> Tensor:
    """`theano.tensor.nnet.conv2d`. `filters` is (F, C, kH, kW), whatever the axes.

    The axes are "b" for the batch, "c" for the channels, 0 for the rows and 1 for the columns.
    """
    layout, result = _layout("input_axes", input_axes), _layout("output_axes", output_axes)
    _check_shape("input", input, None, ", ".join(layout))
    _check_shape("filters", filters, None, "F, C, kH, kW")
    stride = arguments.per_axis("subsample", subsample, 2)
    dilation = arguments.per_axis("filter_dilation", filter_dilation, 2)
    shape = [input.shape[layout.index(letter)] for letter in "NCHW"]
    padding = _padding(border_mode, shape, filters.shape, stride, dilation)
    weight = filters.flip(2, 3) if filter_flip else filters
    output = conv(2, input, weight, None, stride, padding, dilation, 1, "zeros", layout, "HW")
    return output.permute([layout.index(letter) for letter in result])


def get_conv_output_shape(
    image_shape: Sizes,
    kernel_shape: Sizes,
    border_mode: _BorderMode,
    subsample: Sizes,
    filter_dilation: Sizes | None = None,
) -> tuple[int | None, ...]:
    """(N, F, *size), from shapes of (N, C, *size) and (F, C, *kernel). None stands for an unknown size."""
    dilation = 1 if filter_dilation is None else filter_dilation
    padding = _padding(border_mode, image_shape, kernel_shape, subsample, dilation)
    return conv_output_shape(image_shape, kernel_shape, subsample, padding, dilation)


def _padding(
    border_mode: _BorderMode, input_shape: Sizes, weight_shape: Sizes, stride: Any, dilation: Any
) -> list[tuple[int, int]]:
    axes = known_axes(input_shape, weight_shape, stride, dilation)
    pairs = []
    for mode, axis in zip(arguments.entries("border_mode", border_mode, len(axes)), axes, strict=True):
        if not isinstance(mode, str):
            sides = arguments.per_axis("border_mode", mode, 2, minimum=0)
            pairs.append((sides[0], sides[1]))
        elif mode not in _BORDER_MODES:
            raise ArgumentError(f"border_mode must be numbers or one of {_BORDER_MODES}, but got {mode!r}")
        elif axis is None:
            pairs.append((0, 0))
        else:
            pairs.append((axis.span // 2,) * 2 if mode == "half" else arguments.named_padding(mode, axis))
    return pairs


def _layout(name: str, axes: Sequence[str | int]) -> str:
    letters = [_LETTERS.get(axis, "?") for axis in axes]
    if sorted(letters) != sorted("NCHW"):
        raise ArgumentError(f"{name} must be 'b', 'c', 0 and 1, in any order, but got {axes!r}")
    return "".join(letters)


def _check_shape(name: str, tensor: Tensor, declared: Sizes | None, axes: str) -> None:
    tensors.check_is_dense(name, tensor)
    if tensor.dim() != axes.count(",") + 1:
        raise ArgumentError(f"{name} must be ({axes}), but has shape {tuple(tensor.shape)}")
    if declared is not None and (
        len(declared) != tensor.dim()
        or any(size is not None and size != real for size, real in zip(declared, tensor.shape, strict=True))
    ):
        raise ArgumentError(f"{name}_shape is {tuple(declared)}, but {name} has shape {tuple(tensor.shape)}")
