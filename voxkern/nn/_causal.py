"""The causal convolution module."""

from typing import Any

import torch
from torch import Tensor

from voxkern._errors import ArgumentError
from voxkern.geometry import arguments
from voxkern.geometry.arguments import Padding, PaddingMode, PerAxis
from voxkern.geometry.axes import Names, named_axes
from voxkern.geometry.conv import TIME_PADDING_MODES, parse_plane_padding
from voxkern.nn._axes import WithNamedAxes
from voxkern.nn._conv import compact, per_axis
from voxkern.nn._parameters import filter_bank, ordered_modes, placement
from voxkern.ops.causal import Cache, causal_conv3d


class CausalConv3d(WithNamedAxes, torch.nn.Conv3d):
    """`voxkern.causal_conv3d` with `torch.nn.Conv3d`'s parameters. `padding` applies to H and W.

    It holds no cache itself, so one module can serve several streams.
    """

    __module__ = "voxkern.nn"  # Pickled models record this name, so it is the public one.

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
        time_padding_mode: str = "zeros",
        layout: Names | None = None,
        spatial: Names | None = None,
    ) -> None:
        axes = named_axes(layout, spatial, 3)
        arguments.check_choice("time_padding_mode", time_padding_mode, TIME_PADDING_MODES)
        parsed, modes = compact(parse_plane_padding(padding, axes)), ordered_modes(padding_mode, axes, 3, 1)
        kernel = arguments.per_axis("kernel_size", axes.in_order("kernel_size", kernel_size), 3)
        super().__init__(
            **filter_bank(in_channels, out_channels, kernel, groups, bias),
            **placement(device, dtype),
            **per_axis(axes, 3, stride=stride, dilation=dilation),
        )
        self._name_axes(axes)
        self.padding, self.padding_mode, self.time_padding_mode = parsed, modes, time_padding_mode

    def forward(self, input: Tensor, cache: Cache = None, return_cache: bool = False) -> Any:
        return causal_conv3d(
            input,
            self.weight,
            self.bias,
            self.stride,
            self.padding,
            self.dilation,
            self.groups,
            cache=cache,
            return_cache=return_cache,
            time_padding_mode=self.time_padding_mode,
            padding_mode=self.padding_mode,
            layout=self.layout,
            spatial=self.spatial,
        )

    def extra_repr(self) -> str:
        return self._with_names(f"{super().extra_repr()}, time_padding_mode={self.time_padding_mode}")

    def _reorder(self, state_dict: dict[str, Any], prefix: str, stored: Names) -> None:
        if self.spatial and stored[0] != self.spatial[0]:
            raise ArgumentError(
                f"{prefix}spatial is {stored!r} in the checkpoint and {self.spatial!r} here, so another axis "
                f"would be causal: build the module with {stored[0]!r} first in spatial"
            )
        super()._reorder(state_dict, prefix, stored)
