"""Convolution modules: subclasses of torch's, with the same parameters, initialisation and state dict."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]

from voxkern import _torch
from voxkern._errors import ArgumentError
from voxkern.geometry import arguments
from voxkern.geometry.arguments import Padding, PaddingMode, ParsedPadding, PerAxis
from voxkern.geometry.axes import NamedAxes, Names, named_axes
from voxkern.geometry.conv import transposed_geometry
from voxkern.nn._axes import WithNamedAxes
from voxkern.nn._parameters import filter_bank, ordered_modes, placement
from voxkern.ops import tracing, views
from voxkern.ops.checked import checked_once
from voxkern.ops.conv import conv, conv_transpose


def compact(padding: ParsedPadding) -> Any:
    """Convert parsed padding to the form that torch stores, where torch has one."""
    if isinstance(padding, str):
        return padding
    return tuple(
        entry[0] if not isinstance(entry, str) and entry[0] == entry[1] else entry for entry in padding
    )


def per_axis(axes: NamedAxes, rank: int, **values: PerAxis) -> dict[str, Any]:
    return {
        name: arguments.per_axis(name, axes.in_order(name, value), rank) for name, value in values.items()
    }


class _Windowed(WithNamedAxes, _torch.ConvModule):
    _rank: ClassVar[int]

    def _build(self, axes: NamedAxes, padding: Padding, padding_mode: PaddingMode, **settings: Any) -> None:
        modes = ordered_modes(padding_mode, axes, self._rank)
        parsed = compact(arguments.parse_padding(axes.in_order("padding", padding), self._rank))
        # torch's constructor rejects our extra padding forms, so it gets only those that it knows.
        known = all(isinstance(entry, int) for entry in parsed)
        if "output_padding" not in settings:
            known = known or parsed == "valid" or (parsed == "same" and max(settings["stride"]) == 1)
        settings["padding"] = parsed if known else 0
        super().__init__(**settings)
        self.padding, self.padding_mode = parsed, modes
        self._name_axes(axes)

    def extra_repr(self) -> str:
        return self._with_names(super().extra_repr())


class _Conv(_Windowed):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: PaddingMode = "zeros",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        layout: Names | None = None,
        spatial: Names | None = None,
    ) -> None:
        axes = named_axes(layout, spatial, self._rank)
        kernel = arguments.per_axis("kernel_size", axes.in_order("kernel_size", kernel_size), self._rank)
        self._build(
            axes,
            padding,
            padding_mode,
            **filter_bank(in_channels, out_channels, kernel, groups, bias),
            **placement(device, dtype, takes_complex=True),
            **per_axis(axes, self._rank, stride=stride, dilation=dilation),
        )

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        window = self.stride, self.padding, self.dilation, self.groups, self.padding_mode
        return conv(self._rank, input, weight, bias, *window, self.layout, self.spatial)


class _ConvTranspose(_Windowed):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        padding_mode: PaddingMode = "zeros",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        layout: Names | None = None,
        spatial: Names | None = None,
    ) -> None:
        axes = named_axes(layout, spatial, self._rank)
        extra = axes.in_order("output_padding", output_padding)
        kernel = arguments.per_axis("kernel_size", axes.in_order("kernel_size", kernel_size), self._rank)
        arguments.check_choice("padding_mode", padding_mode, ("zeros",))
        self._build(
            axes,
            padding,
            padding_mode,
            output_padding=arguments.per_axis("output_padding", extra, self._rank, 0),
            **filter_bank(in_channels, out_channels, kernel, groups, bias),
            **placement(device, dtype, takes_complex=True),
            **per_axis(axes, self._rank, stride=stride, dilation=dilation),
        )

    def forward(self, input: Tensor, output_size: Sequence[int] | Mapping[str, int] | None = None) -> Tensor:
        """`output_size` is the spatial sizes or the whole shape. It overrides `output_padding`."""
        return run_transposed(self, input, output_size, NamedAxes(self.layout, self.spatial))


def run_transposed(
    layer: Any, input: Tensor, output_size: Sequence[int] | Mapping[str, int] | None, axes: NamedAxes
) -> Tensor:
    """Run the forward pass of a transposed convolution module, either torch's or ours."""
    if layer.padding_mode != "zeros":
        raise ArgumentError(f"padding_mode must be 'zeros' when transposed, but is {layer.padding_mode!r}")
    weight, rank, extra = layer.weight, len(layer.kernel_size), layer.output_padding
    if output_size is not None:
        wanted: Any = axes.in_order("output_size", output_size)
        sizes = arguments.integers("output_size", wanted)
        shape = (1, *views.standardised(input, rank, axes).shape[-rank - 1 :])
        if len(sizes) == input.dim() and axes.layout is not None:
            order = axes.to_standard(input.shape)
            sizes, wanted = tuple(sizes[dim] for dim in order), [wanted[dim] for dim in order]
        if len(sizes) not in (rank, input.dim()):
            raise ArgumentError(
                f"output_size must have {rank} or {input.dim()} entries, but got {output_size}"
            )
        # The smallest output may be empty, so the valid range is computed from the largest.
        slack = [stride - 1 for stride in arguments.per_axis("stride", layer.stride, rank)]
        layer_sizes = shape, tuple(weight.shape), layer.stride, layer.padding, slack, layer.dilation
        largest = checked_once(_output_size, (), (*axes, *layer_sizes, layer.groups))
        smallest = [size - more for size, more in zip(largest, slack, strict=True)]
        extra = [size - low for size, low in zip(sizes[-rank:], smallest, strict=True)]
        if any(not 0 <= more <= limit for more, limit in zip(extra, slack, strict=True)):
            named = "" if axes.spatial is None else f", in the order {axes.spatial!r}"
            raise ArgumentError(
                f"output_size must be from {smallest} to {list(largest)} here{named}, but got {output_size}"
            )
        if is_tracing():
            strided = [size * (more + 1) for size, more in zip(shape[2:], slack, strict=True)]
            tracing.pin("the output padding", map(operator.sub, list(wanted)[-rank:], strided))
    window = layer.stride, layer.padding, extra, layer.groups, layer.dilation
    return conv_transpose(rank, input, weight, layer.bias, *window, *axes)


def _output_size(layout: Names | None, spatial: Names | None, *layer: Any) -> tuple[int, ...]:
    return transposed_geometry(*layer, names=NamedAxes(layout, spatial)).output_shape[2:]  # type: ignore[misc]


class Conv1d(_Conv, torch.nn.Conv1d):
    """`torch.nn.Conv1d` on `voxkern.conv1d`, with more `padding` forms and named axes."""

    __module__ = "voxkern.nn"  # Pickled models record this name, so it is the public one.
    _rank = 1


class Conv2d(_Conv, torch.nn.Conv2d):
    """`torch.nn.Conv2d` on `voxkern.conv2d`, with more `padding` forms and named axes."""

    __module__ = "voxkern.nn"
    _rank = 2


class Conv3d(_Conv, torch.nn.Conv3d):
    """`torch.nn.Conv3d` on `voxkern.conv3d`, with more `padding` forms and named axes."""

    __module__ = "voxkern.nn"
    _rank = 3


class ConvTranspose1d(_ConvTranspose, torch.nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d` on `voxkern.conv_transpose1d`, with more `padding` forms and named axes."""

    __module__ = "voxkern.nn"
    _rank = 1


class ConvTranspose2d(_ConvTranspose, torch.nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` on `voxkern.conv_transpose2d`, with more `padding` forms and named axes."""

    __module__ = "voxkern.nn"
    _rank = 2


class ConvTranspose3d(_ConvTranspose, torch.nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d` on `voxkern.conv_transpose3d`, with more `padding` forms and named axes."""

    __module__ = "voxkern.nn"
    _rank = 3
