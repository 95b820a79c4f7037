"""Output shapes from sizes that may be unknown."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from voxkern._errors import ArgumentError
from voxkern.geometry import arguments
from voxkern.geometry.arguments import Padding
from voxkern.geometry.axes import STANDARD_AXES
from voxkern.geometry.conv import check_axis
from voxkern.geometry.window import Axis

Sizes: TypeAlias = Sequence[int | None]


def conv_output_shape(
    input_shape: Sizes,
    weight_shape: Sizes,
    stride: int | Sizes | None = 1,
    padding: Padding = 0,
    dilation: int | Sizes | None = 1,
) -> tuple[int | None, ...]:
    """Return the output shape of `conv1d`, `conv2d` or `conv3d`. A size that depends on a None is None.

    The input channel counts are not read, so the result holds for any `groups`.
    """
    input_shape = parse_shape("input_shape", input_shape)
    weight_shape = parse_shape("weight_shape", weight_shape)
    axes = known_axes(input_shape, weight_shape, stride, dilation)
    pairs = arguments.parse_padding(padding, len(axes))
    sizes: list[int | None] = []
    for index, bare in enumerate(axes):
        axis = bare and arguments.padded(bare, pairs, index)
        if axis is not None:
            check_axis(axis, STANDARD_AXES.label(index), "zeros")
        sizes.append(axis and axis.output_size)
    return *input_shape[: -len(axes) - 1], weight_shape[0], *sizes


def parse_shape(name: str, shape: Any) -> tuple[int | None, ...]:
    """Return `shape` as a tuple. Its items are not checked, since any placeholder may stand for the batch."""
    if not arguments.is_sequence(shape):
        raise TypeError(f"{name} must be a sequence of sizes, each an int or None, but got {shape!r}")
    return arguments.listed(shape)


def known_axes(input_shape: Sizes, weight_shape: Sizes, stride: Any, dilation: Any) -> list[Axis | None]:
    """Return the unpadded axes, with None for any whose size, kernel size, stride or dilation is None."""
    rank = len(weight_shape) - 2
    if not 1 <= rank <= 3 or len(input_shape) not in (rank + 1, rank + 2):
        raise ArgumentError(
            "weight_shape must be (F, C / groups, *kernel) with 1 to 3 sizes, and input_shape "
            f"(N, C, *size) or (C, *size) with as many, but got {weight_shape} and {input_shape}"
        )
    windows = zip(
        _sizes("input_shape", input_shape[-rank:]),
        _sizes("weight_shape", weight_shape[2:]),
        parse_steps("stride", stride, rank),
        parse_steps("dilation", dilation, rank),
        strict=True,
    )
    return [None if any(entry is None for entry in window) else Axis(*window, 0, 0) for window in windows]


def parse_steps(name: str, value: Any, rank: int) -> list[Any]:
    return [
        None if entry is None else arguments.integer(name, entry, 1, arguments.WINDOW_BITS)
        for entry in arguments.entries(name, value, rank)
    ]


def _sizes(name: str, sizes: Sizes) -> list[Any]:
    return [None if size is None else arguments.positive_integer(name, size) for size in sizes]
