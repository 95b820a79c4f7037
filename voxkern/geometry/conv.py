"""Convolution geometry, and validation of a convolution's arguments."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from voxkern._errors import ArgumentError
from voxkern.geometry import arguments
from voxkern.geometry.arguments import Padding, PaddingMode, ParsedPadding, PerAxis
from voxkern.geometry.axes import STANDARD_AXES, NamedAxes
from voxkern.geometry.window import UNIT_AXIS, Axis, gradient_phases

TIME_PADDING_MODES = ("zeros", "replicate")
MAX_PARTS = 8  # the most input tensors that are read without concatenating; each adds a main loop


class ConvGeometry(NamedTuple):
    """The sizes, window and padding of a convolution. Channel counts are per group.

    A transposed convolution stores the channels and axes of the convolution that it transposes.
    """

    batch: int
    groups: int
    in_channels: int
    out_channels: int
    axes: tuple[Axis, ...]
    padding_mode: str  # the last axis's mode, and the default for the others
    time_padding_mode: str | None = None  # the first axis's mode, if it differs
    transposed: bool = False
    upsample: tuple[int, ...] | None = None  # nearest-neighbour factors; `axes` hold the upsampled sizes
    height_padding_mode: str | None = None  # the mode of a volume's middle axis, if it differs

    @property
    def padding_modes(self) -> tuple[str, ...]:
        leading = (self.time_padding_mode, self.height_padding_mode)[: len(self.axes) - 1]
        return tuple(mode or self.padding_mode for mode in (*leading, None))

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self._y_shape() if self.transposed else self._x_shape()

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.groups * self.out_channels, self.in_channels, *[axis.taps for axis in self.axes])

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self._x_shape() if self.transposed else self._y_shape()

    def _x_shape(self) -> tuple[int, ...]:
        sizes = [axis.size for axis in self.axes]
        if self.upsample:
            sizes = [size // self.upsample[at] for at, size in enumerate(sizes)]
        return (self.batch, self.groups * self.in_channels, *sizes)

    def _y_shape(self) -> tuple[int, ...]:
        return (self.batch, self.groups * self.out_channels, *[axis.output_size for axis in self.axes])

    @property
    def filters(self) -> int:
        """The number of output channels, over all groups."""
        return self.groups * (self.in_channels if self.transposed else self.out_channels)

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    def with_axes(self, axes: Sequence[Axis], modes: Sequence[str]) -> "ConvGeometry":
        time, height, *_ = *[None if mode == modes[-1] else mode for mode in modes], None
        return ConvGeometry(*self[:4], tuple(axes), modes[-1], time, self.transposed, self.upsample, height)

    def with_time(self, time: Axis, mode: str) -> "ConvGeometry":
        return self.with_axes([time, *self.axes[1:]], [mode, *self.padding_modes[1:]])

    def as_volume(self, unit_axes: Sequence[int] | None = None) -> "ConvGeometry":
        """Return the 3D geometry, with unit axes inserted at `unit_axes` (by default, in front)."""
        axes, modes, factors = list(self.axes), list(self.padding_modes), list(self.upsample or ())
        for place in range(3 - len(axes)) if unit_axes is None else unit_axes:
            axes.insert(place, UNIT_AXIS)
            modes.insert(place, self.padding_mode)
            factors.insert(place, 1)
        volume = self.with_axes(axes, modes)
        return ConvGeometry(*volume[:8], tuple(factors) if self.upsample else None, *volume[9:])

    def largest_gradient_phase(self) -> "ConvGeometry":
        """Return the dgrad stride phase with the most taps, as a convolution of the output gradient."""
        axes = tuple(next((phase.axis for phase in gradient_phases(axis)), axis) for axis in self.axes)
        return ConvGeometry(self.batch, self.groups, self.out_channels, self.in_channels, axes, "zeros")


def conv_geometry(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    padding_mode: PaddingMode,
    names: NamedAxes = STANDARD_AXES,
    upsample: PerAxis | None = None,
) -> ConvGeometry:
    """Validate a user's arguments against the shapes of a batched input and a weight of the same rank."""
    bare, pairs, groups = _parse(input_shape, weight_shape, stride, padding, dilation, groups, names)
    modes = arguments.padding_modes(names.in_order("padding_mode", padding_mode), len(bare))
    _check_channels(input_shape[1], weight_shape, groups)
    factors = parse_upsample(upsample, len(bare), names)
    if factors is not None:
        bare = [Axis(axis.size * factors[at], *axis[1:]) for at, axis in enumerate(bare)]
        arguments.check_growth("upsample", bare, input_shape[2:])
    axes = tuple(arguments.padded(axis, pairs, index) for index, axis in enumerate(bare))
    for index, axis in enumerate(axes):
        check_axis(axis, names.label(index), modes[index])
    arguments.check_growth("padding", axes, input_shape[2:])
    channels = weight_shape[1], weight_shape[0] // groups
    geometry = ConvGeometry(input_shape[0], groups, *channels, (), "zeros", upsample=factors)
    return geometry.with_axes(axes, modes)


def parse_upsample(upsample: PerAxis | None, rank: int, names: NamedAxes) -> tuple[int, ...] | None:
    """Return the upsampling factor of each axis, or None if they are all 1."""
    if upsample is None:
        return None
    factors = arguments.per_axis("upsample", names.in_order("upsample", upsample), rank)
    return factors if any(factor > 1 for factor in factors) else None


def transposed_geometry(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: PerAxis,
    padding: Padding,
    output_padding: PerAxis,
    dilation: PerAxis,
    groups: int,
    names: NamedAxes = STANDARD_AXES,
) -> ConvGeometry:
    bare, pairs, groups = _parse(input_shape, weight_shape, stride, padding, dilation, groups, names)
    output_padding = names.in_order("output_padding", output_padding)
    extras = arguments.per_axis("output_padding", output_padding, len(bare), 0)
    if input_shape[1] != weight_shape[0] or weight_shape[0] % groups != 0:
        raise ArgumentError(
            f"input must have {weight_shape[0]} channels for a weight of shape {tuple(weight_shape)}, and "
            f"groups={groups} must divide them, but it has {input_shape[1]}"
        )
    axes = []
    for index, (axis, extra) in enumerate(zip(bare, extras, strict=True)):
        label = names.label(index)
        _check_not_empty(axis, label)
        if extra >= max(axis.stride, axis.dilation):
            raise ArgumentError(
                f"output_padding must be smaller than either stride or dilation, but on {label} "
                f"it is {extra}, and they are {axis.stride} and {axis.dilation}"
            )
        if arguments.padding_of(pairs, index) == "same":
            before = max(axis.span - axis.stride, 0) // 2
            after = axis.span - axis.stride - before
        else:
            before, after = arguments.padded(axis, pairs, index)[4:]
        axes.append(axis.with_padding(before, after - extra).with_outputs(axis.size))
        if axes[index].size < 1:
            raise ArgumentError(
                f"padding must leave some output, but on {label} it cuts {(before, after)} from "
                f"{axes[index].size + before + after}"
            )
    arguments.check_growth("stride and dilation", axes, input_shape[2:])
    channels = weight_shape[1], weight_shape[0] // groups
    return ConvGeometry(input_shape[0], groups, *channels, tuple(axes), "zeros", None, True)


def causal_geometry(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    padding_mode: PaddingMode,
    time_padding_mode: str,
    names: NamedAxes = STANDARD_AXES,
    upsample: PerAxis | None = None,
) -> ConvGeometry:
    """Return the geometry of one unpadded window in time. `padding` and `padding_mode` apply to H and W."""
    arguments.check_choice("time_padding_mode", time_padding_mode, TIME_PADDING_MODES)
    pairs = parse_plane_padding(padding, names)
    dilation = arguments.per_axis("dilation", names.in_order("dilation", dilation), 3)
    span = max(weight_shape[2] - 1, 0) * dilation[0] + 1
    shape = (*input_shape[:2], span, *input_shape[3:])
    whole = (0, arguments.padding_of(pairs, 0), arguments.padding_of(pairs, 1))
    modes = time_padding_mode, *arguments.padding_modes(names.in_order("padding_mode", padding_mode, 1), 2)
    geometry = conv_geometry(shape, weight_shape, stride, whole, dilation, groups, modes, names, upsample)
    arguments.check_growth("dilation and padding", geometry.axes, input_shape[2:])
    return geometry


def parse_plane_padding(padding: Padding, names: NamedAxes) -> ParsedPadding:
    if isinstance(padding, (tuple, list)) and len(padding) == 3:
        raise ArgumentError(
            f"padding must be that of H and W alone, since time is causal, but got {padding!r}"
        )
    return arguments.parse_padding(names.in_order("padding", padding, first=1), 2)


def _parse(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    names: NamedAxes,
) -> tuple[list[Axis], ParsedPadding, int]:
    """Return the unpadded axes, the parsed padding and the group count."""
    rank = len(weight_shape) - 2
    strides = arguments.per_axis("stride", names.in_order("stride", stride), rank)
    dilations = arguments.per_axis("dilation", names.in_order("dilation", dilation), rank)
    pairs = arguments.parse_padding(names.in_order("padding", padding), rank)
    if any(size == 0 for size in weight_shape):
        raise ArgumentError(f"weight must not be empty, but has shape {tuple(weight_shape)}")
    axes = [
        Axis(input_shape[2 + at], weight_shape[2 + at], strides[at], dilations[at], 0, 0)
        for at in range(rank)
    ]
    return axes, pairs, arguments.positive_integer("groups", groups)


def _check_channels(channels: int, weight_shape: Sequence[int], groups: int) -> None:
    if weight_shape[0] % groups != 0:
        raise ArgumentError(
            f"groups={groups} must divide the output channels, but weight has shape {tuple(weight_shape)}"
        )
    if channels != weight_shape[1] * groups:
        raise ArgumentError(
            f"input must have {weight_shape[1] * groups} channels for a weight of shape "
            f"{tuple(weight_shape)} and groups={groups}, but has {channels}"
        )


def _check_not_empty(axis: Axis, label: str) -> None:
    if axis.size == 0:
        raise ArgumentError(f"input may be empty only in its batch, but {label} has size 0")


def check_axis(axis: Axis, label: str, padding_mode: str) -> None:
    _check_not_empty(axis, label)
    if axis.span > axis.padded_size:
        raise ArgumentError(
            f"the kernel must fit in the padded input, but on {label} it spans {axis.span} "
            f"(size {axis.taps}, dilation {axis.dilation}) and input has {axis.size}, "
            f"with padding {(axis.before, axis.after)}"
        )
    if padding_mode in ("reflect", "circular"):
        limit = axis.size - 1 if padding_mode == "reflect" else axis.size
        if axis.before > limit or axis.after > limit:
            raise ArgumentError(
                f"padding must be at most {limit} with padding_mode={padding_mode!r} on {label}, "
                f"of size {axis.size}, but got {(axis.before, axis.after)}"
            )
