"""The shape of a pooling."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from voxkern._errors import ArgumentError
from voxkern.geometry import arguments
from voxkern.geometry.arguments import Padding, PerAxis
from voxkern.geometry.axes import STANDARD_AXES, NamedAxes
from voxkern.geometry.window import UNIT_AXIS, Axis


class PoolGeometry(NamedTuple):
    """Everything about a pooling but its data. The last two fields concern averages alone."""

    batch: int
    channels: int
    axes: tuple[Axis, ...]
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    @property
    def covered_axes(self) -> tuple[Axis, ...]:
        """With the padding that `ceil_mode` implies. No window starts past the input."""
        if not self.ceil_mode:
            return self.axes
        return tuple(Axis(*axis[:5], min(axis.after + axis.stride - 1, axis.span - 1)) for axis in self.axes)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.batch, self.channels, *[axis.size for axis in self.axes])

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.batch, self.channels, *[axis.output_size for axis in self.covered_axes])

    @property
    def taps(self) -> int:
        return math.prod([axis.taps for axis in self.axes])

    @property
    def common_divisor(self) -> int | None:
        """What every window's sum is divided by, or None if at some size the borders differ."""
        if self.divisor_override is not None:
            return self.divisor_override
        for axis, covered in zip(self.axes, self.covered_axes, strict=True):
            if covered.after > axis.after or (not self.count_include_pad and axis.before + axis.after > 0):
                return None
        return self.taps

    def as_volume(self) -> "PoolGeometry":
        """With unit axes in front, up to three."""
        axes = (UNIT_AXIS,) * (3 - len(self.axes)) + self.axes
        return PoolGeometry(self.batch, self.channels, axes, *self[3:])


def pool_geometry(
    input_shape: Sequence[int],
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: Padding,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    names: NamedAxes = STANDARD_AXES,
) -> PoolGeometry:
    """Check a user's arguments against the shape of a batched input."""
    rank = len(input_shape) - 2
    kernel = arguments.per_axis("kernel_size", names.in_order("kernel_size", kernel_size), rank)
    if stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0):  # torch takes both
        stride = kernel
    strides = arguments.per_axis("stride", names.in_order("stride", stride), rank)
    dilations = arguments.per_axis("dilation", names.in_order("dilation", dilation), rank)
    pairs = arguments.parse_padding(names.in_order("padding", padding), rank)
    _check_flag("ceil_mode", ceil_mode)
    _check_flag("count_include_pad", count_include_pad)
    if any(size == 0 for size in input_shape[1:]):
        raise ArgumentError(f"input may be empty only in its batch, but has shape {tuple(input_shape)}")

    axes = []
    for index in range(rank):
        bare = Axis(input_shape[2 + index], kernel[index], strides[index], dilations[index], 0, 0)
        if not isinstance(pairs, str):
            _check_padding(*pairs[index], bare, names.label(index))
        axes.append(arguments.padded(bare, pairs, index))
    # "same" fixes the size of the output.
    rounds_up = ceil_mode and pairs != "same"
    geometry = PoolGeometry(
        input_shape[0], input_shape[1], tuple(axes), rounds_up, count_include_pad, _divisor(divisor_override)
    )
    for index, covered in enumerate(geometry.covered_axes):
        _check_windows(axes[index], covered, names.label(index))
    return geometry


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be a bool, but got {value!r}")


def _divisor(value: int | None) -> int | None:
    if value is None:
        return None
    if arguments.is_sequence(value):
        raise TypeError(f"divisor_override must be an int or None, but got {value!r}")
    (divisor,) = arguments.integers("divisor_override", value)
    if divisor == 0:
        raise ArgumentError("divisor_override must not be 0")
    return divisor


def _check_padding(before: int, after: int, axis: Axis, label: str) -> None:
    # For equal sides this is torch's rule: at most half of the window.
    if before + after > axis.span or before >= axis.span or after >= axis.span:
        raise ArgumentError(
            f"padding must be less than the window on each side, and no more than it on both together, but "
            f"on {label} it is {(before, after)} and the window spans {axis.span}"
        )


def _check_windows(axis: Axis, covered: Axis, label: str) -> None:
    if covered.span > covered.padded_size:
        raise ArgumentError(
            f"the window must fit in the padded input, but on {label} it spans {axis.span} "
            f"(size {axis.taps}, dilation {axis.dilation}) and input has {axis.size}, "
            f"with padding {(axis.before, axis.after)}"
        )
    if axis.size < axis.dilation:
        starts = [output * axis.stride - axis.before for output in range(covered.output_size)]
        if any(start % axis.dilation >= axis.size for start in starts):
            raise ArgumentError(
                f"every window must hold an entry of the input, but on {label} a dilation of "
                f"{axis.dilation} steps over all {axis.size} of them"
            )
