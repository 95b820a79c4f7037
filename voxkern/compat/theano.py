"""Theano's convolutions, so that its models and their weights run unchanged.

A border mode is "valid", "full", "half", "same", an int or a (before, after) pair. Pass one for all axes, or
a sequence with one per axis.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

from torch import Tensor

from voxkern._errors import ArgumentError
from voxkern.compat._diagonal import diagonal_subtensor, inc_diagonal_subtensor
from voxkern.geometry import arguments
from voxkern.geometry.shapes import Sizes, conv_output_shape, known_axes, parse_shape, parse_steps
from voxkern.ops import tensors
from voxkern.ops.checked import checked_once
from voxkern.ops.conv import conv

__all__ = ["conv2d", "conv3d", "diagonal_subtensor", "get_conv_output_shape", "inc_diagonal_subtensor"]

_BorderMode: TypeAlias = str | int | Sequence[str | int | Sequence[int]]
_BORDER_MODES = ("half", *arguments.PADDING_NAMES)
_LETTERS: dict[object, str] = {"b": "N", "c": "C", 0: "H", 1: "W"}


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
    _check_shape("signals", signals, "N, T, C, H, W", signals_shape=signals_shape)
    _check_shape("filters", filters, "F, kT, C, kH, kW", filters_shape=filters_shape)
    if filters.shape[2] != signals.shape[2]:
        raise ArgumentError(
            f"signals and filters must have the same channels, on axis 2, but their shapes are "
            f"{tuple(signals.shape)} and {tuple(filters.shape)}"
        )
    weight = filters.transpose(1, 2).flip(2, 3, 4)
    shapes = tuple(signals.transpose(1, 2).shape), tuple(weight.shape)
    padding = checked_once(_padding, (), (border_mode, *shapes, 1, 1))
    return conv(3, signals, weight, None, 1, padding, 1, 1, "zeros", "NTCHW", "THW")


def conv2d(
    input: Tensor,
    filters: Tensor,
    input_shape: Sizes | None = None,
    filter_shape: Sizes | None = None,
    border_mode: _BorderMode = "valid",
    subsample: Sequence[int] = (1, 1),
    filter_flip: bool = True,
    image_shape: Sizes | None = None,
    filter_dilation: Sequence[int] = (1, 1),
    num_groups: int = 1,
    unshared: bool = False,
    *,
    input_axes: Sequence[str | int] = ("b", "c", 0, 1),
    output_axes: Sequence[str | int] = ("b", "c", 0, 1),
) -> Tensor:
    """`theano.tensor.nnet.conv2d`. `filters` is (F, C / num_groups, kH, kW), whatever the axes.

    The shapes, where None stands for any size, are only checked. `image_shape` is `input_shape`'s old name.
    The axes are "b" for the batch, "c" for the channels, 0 for the rows and 1 for the columns.
    """
    layout, result = _layout("input_axes", input_axes), _layout("output_axes", output_axes)
    if arguments.flag("unshared", unshared, False):
        raise ArgumentError("unshared=True, a filter for each output position, is not supported")
    _check_shape("input", input, ", ".join(layout), input_shape=input_shape, image_shape=image_shape)
    _check_shape("filters", filters, "F, C, kH, kW", filter_shape=filter_shape)
    groups = arguments.positive_integer("num_groups", num_groups)
    stride = arguments.per_axis("subsample", subsample, 2)
    dilation = arguments.per_axis("filter_dilation", filter_dilation, 2)
    shape = [input.shape[layout.index(letter)] for letter in "NCHW"]
    if filters.shape[0] % groups != 0 or shape[1] != filters.shape[1] * groups:
        raise ArgumentError(
            f"filters must be (F, C / num_groups, kH, kW), with num_groups={groups} dividing F and the "
            f"input's {shape[1]} channels, but has shape {tuple(filters.shape)}"
        )
    padding = checked_once(_padding, (), (border_mode, shape, tuple(filters.shape), stride, dilation))
    weight = filters.flip(2, 3) if arguments.flag("filter_flip", filter_flip, False) else filters
    output = conv(2, input, weight, None, stride, padding, dilation, groups, "zeros", layout, "HW")
    return output.permute([layout.index(letter) for letter in result])


def get_conv_output_shape(
    image_shape: Sizes,
    kernel_shape: Sizes,
    border_mode: _BorderMode,
    subsample: Sizes,
    filter_dilation: Sizes | None = None,
) -> tuple[int | None, ...]:
    """Return (N, F, *size), given (N, C, *size) and (F, C, *kernel). None stands for an unknown size."""
    shapes = parse_shape("image_shape", image_shape), parse_shape("kernel_shape", kernel_shape)
    rank = len(shapes[1]) - 2
    if not 1 <= rank <= 3 or len(shapes[0]) not in (rank + 1, rank + 2):
        raise ArgumentError(
            "kernel_shape must be (F, C, *kernel) with 1 to 3 sizes, and image_shape (N, C, *size) with as "
            f"many, but got {kernel_shape} and {image_shape}"
        )
    stride = parse_steps("subsample", subsample, rank)
    dilation = parse_steps("filter_dilation", 1 if filter_dilation is None else filter_dilation, rank)
    return conv_output_shape(*shapes, stride, _padding(border_mode, *shapes, stride, dilation), dilation)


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
    padded = [axis.with_padding(*pair) for axis, pair in zip(axes, pairs, strict=True) if axis is not None]
    arguments.check_growth("border_mode", padded, [axis.size for axis in padded])
    return pairs


def _layout(name: str, axes: Sequence[str | int]) -> str:
    letters = [
        _LETTERS.get(axis, "?") if isinstance(axis, (str, int, Integral)) else "?"
        for axis in arguments.listed(axes)
    ]
    if sorted(letters) != sorted("NCHW"):
        raise ArgumentError(f"{name} must be 'b', 'c', 0 and 1, in any order, but got {axes!r}")
    return "".join(letters)


def _check_shape(name: str, tensor: Tensor, axes: str, **hints: Sizes | None) -> None:
    tensors.check_is_dense(name, tensor)
    if tensor.dim() != axes.count(",") + 1:
        raise ArgumentError(f"{name} must be ({axes}), but has shape {tuple(tensor.shape)}")
    for hint, declared in hints.items():
        if declared is None:
            continue
        sizes = parse_shape(hint, declared)
        if len(sizes) != tensor.dim() or any(
            size is not None and size != real for size, real in zip(sizes, tensor.shape, strict=True)
        ):
            raise ArgumentError(f"{hint} is {sizes}, but {name} has shape {tuple(tensor.shape)}")
