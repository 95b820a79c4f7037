"""Coordinate modules."""

import math
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from voxkern._errors import ArgumentError
from voxkern.geometry import arguments
from voxkern.geometry.arguments import Padding, PaddingMode, PerAxis
from voxkern.geometry.axes import NamedAxes, Names, named_axes
from voxkern.nn._crop import WithExtent
from voxkern.nn._parameters import filter_bank, ordered_modes, placement
from voxkern.nn._plain_conv import plain_settings
from voxkern.ops.coords import Extent, add_coords, checked_coords, coord_conv

_PORTS_RADIUS_CENTER = 0.5


class AddCoords(WithExtent):
    """`voxkern.add_coords` as a module. It takes its rank from each input."""

    __module__ = "voxkern.nn"  # Pickled models record this name, so it is the public one.

    def __init__(
        self,
        *,
        radius: bool = False,
        radius_center: float = 0.0,
        layout: Names | None = None,
        spatial: Names | None = None,
    ) -> None:
        super().__init__()
        self._name_axes(named_axes(layout, spatial, None))
        _, self.radius, self.radius_center = checked_coords(0, radius, radius_center)

    def forward(self, input: Tensor, extent: Extent | None = None) -> Tensor:
        return add_coords(
            input,
            radius=self.radius,
            radius_center=self.radius_center,
            extent=self._extent(extent),
            layout=self.layout,
            spatial=self.spatial,
        )

    def extra_repr(self) -> str:
        return self._with_names(f"radius=True, radius_center={self.radius_center}" if self.radius else "")

    def _reorder(self, state_dict: dict[str, Any], prefix: str, stored: Names) -> None:
        raise ArgumentError(
            f"{prefix}spatial is {stored!r} in the checkpoint and {self.spatial!r} here, so the next layer "
            f"would get its coordinates in another order: build this AddCoords with spatial={stored!r}"
        )


class _CoordConv(WithExtent):
    """Not a subclass of torch's convolutions, since tools would take it for a plain one of `in_channels`."""

    _rank: ClassVar[int]
    bias: Tensor | None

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
        radius: bool = False,
        radius_center: float = 0.0,
        layout: Names | None = None,
        spatial: Names | None = None,
    ) -> None:
        super().__init__()
        axes = named_axes(layout, spatial, self._rank)
        self._name_axes(axes)
        if arguments.integer("groups", groups) != 1:
            raise ArgumentError(
                f"groups must be 1, since every filter sees the coordinates, but got {groups!r}"
            )
        coords = checked_coords(self._rank, radius, radius_center)
        self.in_channels = arguments.positive_integer("in_channels", in_channels)
        self.out_channels = arguments.positive_integer("out_channels", out_channels)
        kernel_size = axes.in_order("kernel_size", kernel_size)
        self.kernel_size = arguments.per_axis("kernel_size", kernel_size, self._rank)
        self.stride = arguments.per_axis("stride", axes.in_order("stride", stride), self._rank)
        self.padding = arguments.parse_padding(axes.in_order("padding", padding), self._rank)
        self.dilation = arguments.per_axis("dilation", axes.in_order("dilation", dilation), self._rank)
        self.padding_mode = ordered_modes(padding_mode, axes, self._rank)
        self.radius, self.radius_center = coords.radius, coords.radius_center

        place = placement(device, dtype)
        shape = (self.out_channels, self.in_channels + coords.channels, *self.kernel_size)
        bias = filter_bank(shape[1], shape[0], self.kernel_size, 1, bias)["bias"]
        self.weight = torch.nn.Parameter(torch.empty(shape, **place))
        self.register_parameter("bias", torch.nn.Parameter(torch.empty(shape[0], **place)) if bias else None)
        self.reset_parameters()

    @classmethod
    def from_conv(cls, conv: torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d) -> Self:
        """Return a layer with `conv`'s outputs: a copy of its parameters, and zero coordinate weights."""
        layer = cls(**plain_settings(conv, cls._rank), device="meta")  # "meta" draws no random numbers
        widened = torch.nn.functional.pad(conv.weight.detach(), [0, 0] * cls._rank + [0, cls._rank])
        layer.weight = torch.nn.Parameter(widened, conv.weight.requires_grad)
        if conv.bias is not None:
            layer.bias = torch.nn.Parameter(conv.bias.detach().clone(), conv.bias.requires_grad)
        return layer.train(conv.training)

    def reset_parameters(self) -> None:
        """Initialise the parameters as torch does for a convolution with this weight shape."""
        torch.nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
            torch.nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, input: Tensor, extent: Extent | None = None) -> Tensor:
        coords = checked_coords(self._rank, self.radius, self.radius_center)
        window = self.stride, self.padding, self.dilation
        extent, axes = self._extent(extent), NamedAxes(self.layout, self.spatial)
        return coord_conv(input, self.weight, self.bias, *window, self.padding_mode, coords, extent, axes)

    def extra_repr(self) -> str:
        shown = ["kernel_size", "stride", "padding", "dilation", "padding_mode"]
        shown += ["radius", "radius_center"] if self.radius else []
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
        return self._with_names(
            f"{self.in_channels}, {self.out_channels}, {settings}, bias={self.bias is not None}"
        )

    def _reordered_weight(self, weight: Tensor, order: list[int]) -> Tensor:
        """Permute the coordinate channels along with the axes."""
        channels, first = list(range(weight.shape[1])), self.in_channels
        if len(channels) >= first + self._rank:  # Otherwise torch reports the shape mismatch.
            channels[first : first + self._rank] = [first + axis for axis in order]
        return super()._reordered_weight(weight[:, channels], order)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **named: Any
    ) -> None:
        if f"{prefix}conv.weight" in state_dict:
            self._adopt_port_keys(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)

    def _adopt_port_keys(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Rename third-party ports' `conv.*` keys. One port also saves an unused `weight` and `bias`."""
        if self._rank == 3:
            raise ArgumentError(
                f"{prefix}conv.weight is from a 3D CoordConv port, whose channels are sums of raw indices "
                "and not coordinates, so it would give other outputs here"
            )
        if self.radius and self.radius_center != _PORTS_RADIUS_CENTER:
            raise ArgumentError(
                f"{prefix}conv.weight is from a CoordConv port, which needs radius_center="
                f"{_PORTS_RADIUS_CENTER}, but this module has {self.radius_center}"
            )
        for name in "weight", "bias":
            if f"{prefix}conv.{name}" in state_dict:
                state_dict[prefix + name] = state_dict.pop(f"{prefix}conv.{name}")


class CoordConv1d(_CoordConv):
    """`voxkern.coord_conv1d` with `torch.nn.Conv1d`'s arguments. `in_channels` excludes the coordinates."""

    __module__ = "voxkern.nn"
    _rank = 1


class CoordConv2d(_CoordConv):
    """`voxkern.coord_conv2d` with `torch.nn.Conv2d`'s arguments. `in_channels` excludes the coordinates."""

    __module__ = "voxkern.nn"
    _rank = 2


class CoordConv3d(_CoordConv):
    """`voxkern.coord_conv3d` with `torch.nn.Conv3d`'s arguments. `in_channels` excludes the coordinates."""

    __module__ = "voxkern.nn"
    _rank = 3
