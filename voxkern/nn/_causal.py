"""The causal convolution module."""

from typing import Any

import torch
from torch import Tensor

from voxkern.geometry import arguments
from voxkern.geometry.arguments import Padding, PerAxis
from voxkern.geometry.conv import check_time_padding_mode, parse_plane_padding
from voxkern.nn._conv import compact
from voxkern.ops.causal import Cache, causal_conv3d


class CausalConv3d(torch.nn.Conv3d):
    """`voxkern.causal_conv3d`, with `torch.nn.Conv3d`'s parameters. `padding` is that of H and W.

    It holds no cache itself, so one module can serve several streams.
    """

    __module__ = "voxkern.nn"  # pickled models record this name, so it is the public one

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
        padding_mode: str = "zeros",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        time_padding_mode: str = "zeros",
    ) -> None:
        check_time_padding_mode(time_padding_mode)
        parsed = compact(parse_plane_padding(padding))
        named = ("kernel_size", kernel_size), ("stride", stride), ("dilation", dilation)
        window: dict[str, Any] = {name: arguments.per_axis(name, value, 3) for name, value in named}
        window["padding_mode"] = padding_mode
        super().__init__(
            in_channels, out_channels, groups=groups, bias=bias, device=device, dtype=dtype, **window
        )
        self.padding, self.time_padding_mode = parsed, time_padding_mode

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
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, time_padding_mode={self.time_padding_mode}"
