"""Pooling geometry, and validation of a pooling's arguments."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from voxkern._errors import ArgumentError
from voxkern.geometry import arguments
from voxkern.geometry.arguments import Padding, ParsedPadding, PerAxis
from voxkern.geometry.axes import STANDARD_AXES, NamedAxes
from voxkern.geometry.window import UNIT_AXIS, Axis


class PoolGeometry(NamedTuple):
    """The sizes, window and padding of a pooling. The last two fields apply only to average pooling."""

    batch: int
    channels: int
    axes: tuple[Axis, ...]
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    @property
    def covered_axes(self) -> tuple[Axis, ...]:
        """The axes with the extra padding that `ceil_mode` implies. No window starts past the input."""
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
        """The divisor of every window's sum, or None if border windows can have another at some size."""
        if self.divisor_override is not None:
            return self.divisor_override
        for axis, covered in zip(self.axes, self.covered_axes, strict=True):
            if covered.after > axis.after or (not self.count_include_pad and axis.before + axis.after > 0):
                return None
        return self.taps

    def as_volume(self) -> "PoolGeometry":
        """Return the 3D geometry, with leading unit axes."""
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
    """Validate a user's arguments against the shape of a batched input."""
    rank = len(input_shape) - 2
    kernel, strides, pairs, dilations = parse_window(rank, kernel_size, stride, padding, dilation, names)
    ceil_mode, count_include_pad, divisor = parse_options(ceil_mode, count_include_pad, divisor_override)
    if any(size == 0 for size in input_shape[1:]):
        raise ArgumentError(f"input may be empty only in its batch, but has shape {tuple(input_shape)}")

    axes = []
    for index in range(rank):
        bare = Axis(input_shape[2 + index], kernel[index], strides[index], dilations[index], 0, 0)
        entry = arguments.padding_of(pairs, index)
        if not isinstance(entry, str):
            _check_padding(*entry, bare, names.label(index))
        axes.append(arguments.padded(bare, pairs, index))
    # ceil_mode adds no window under "same" padding, and dropping it can make the average's divisor constant.
    rounds_up = ceil_mode and pairs != "same"
    batch, channels = input_shape[:2]
    geometry = PoolGeometry(batch, channels, tuple(axes), rounds_up, count_include_pad, divisor)
    for index, covered in enumerate(geometry.covered_axes):
        _check_windows(axes[index], covered, names.label(index))
    arguments.check_growth("kernel_size, dilation and padding", geometry.covered_axes, input_shape[2:])
    return geometry


def parse_window(
    rank: int,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: Padding,
    dilation: PerAxis,
    names: NamedAxes,
) -> tuple[tuple[int, ...], tuple[int, ...], ParsedPadding, tuple[int, ...]]:
    kernel = arguments.per_axis("kernel_size", names.in_order("kernel_size", kernel_size), rank)
    if stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0):  # torch takes both.
        stride = kernel
    return (
        kernel,
        arguments.per_axis("stride", names.in_order("stride", stride), rank),
        arguments.parse_padding(names.in_order("padding", padding), rank),
        arguments.per_axis("dilation", names.in_order("dilation", dilation), rank),
    )


def parse_options(
    ceil_mode: bool, count_include_pad: bool, divisor: int | None
) -> tuple[bool, bool, int | None]:
    if arguments.is_sequence(divisor):
        raise TypeError(f"divisor_override must be an int or None, but got {divisor!r}")
    divisor = None if divisor is None else arguments.integer("divisor_override", divisor)
    if divisor is not None and divisor == 0:
        raise ArgumentError("divisor_override must not be 0")
    ceil_mode = arguments.flag("ceil_mode", ceil_mode)
    return ceil_mode, arguments.flag("count_include_pad", count_include_pad), divisor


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
            f"(kernel_size {axis.taps}, dilation {axis.dilation}) and input has {axis.size}, "
            f"with padding {(axis.before, axis.after)}"
        )
    if axis.size < axis.dilation and _empty_windows(covered) > 0:
        raise ArgumentError(
            f"every window must hold an entry of the input, but on {label} a dilation of "
            f"{axis.dilation} steps over all {axis.size} of them"
        )


def _empty_windows(axis: Axis) -> int:
    """Count the windows with `start % dilation >= size`: adding `dilation - size` raises their quotient."""
    size, _, stride, dilation, before, _ = [operator.index(field) for field in axis]
    starts = operator.index(axis.output_size), stride, dilation
    return _floor_sum(*starts, dilation - size - before) - _floor_sum(*starts, -before)


def _floor_sum(count: int, step: int, divisor: int, first: int) -> int:
    """Sum `(first + i * step) // divisor` for i below `count`, in logarithmic time by Euclid's algorithm."""
    total = 0
    while count > 0:
        total += step // divisor * count * (count - 1) // 2 + first // divisor * count
        count, first = divmod(step % divisor * count + first % divisor, divisor)
        step, divisor = divisor, step % divisor
    return total
