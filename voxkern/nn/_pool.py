"""Pooling modules."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from voxkern.geometry import arguments
from voxkern.geometry.arguments import Padding, PerAxis
from voxkern.geometry.axes import NamedAxes, Names, named_axes
from voxkern.geometry.pool import parse_options, parse_window
from voxkern.nn._axes import WithNamedAxes
from voxkern.ops.pool import avg_pool, max_pool


class _Pool(WithNamedAxes):
    """A mixin that precedes torch's class in the bases, and runs on the attributes that torch's sets."""

    _rank: ClassVar[int]

    def __init__(self, layout: Names | None, spatial: Names | None, **settings: Any) -> None:
        axes = named_axes(layout, spatial, self._rank)
        for name, value in settings.items():
            settings[name] = (
                arguments.listed(value) if isinstance(value, Iterator) else axes.in_order(name, value)
            )
        padding = settings["padding"]
        # The window is only validated here: the attributes keep the forms that torch's modules store.
        window = settings["kernel_size"], settings["stride"], padding, settings.get("dilation", 1)
        parse_window(self._rank, *window, axes)
        # AvgPool1d would split a padding's name into letters.
        super().__init__(**settings | ({"padding": 0} if isinstance(padding, str) else {}))
        if isinstance(padding, str):
            self.padding: Any = padding
        self._name_axes(axes)

    def extra_repr(self) -> str:
        return self._with_names(super().extra_repr())


def run_max_pool(layer: Any, input: Tensor, rank: int, axes: NamedAxes) -> Any:
    """Run the forward pass of a max pooling module, either torch's or ours."""
    window = layer.kernel_size, layer.stride, layer.padding, layer.dilation
    return max_pool(rank, input, *window, layer.ceil_mode, bool(layer.return_indices), axes)


def run_avg_pool(layer: Any, input: Tensor, rank: int, axes: NamedAxes) -> Tensor:
    window = layer.kernel_size, layer.stride, layer.padding
    divisor = getattr(layer, "divisor_override", None)
    return avg_pool(rank, input, *window, layer.ceil_mode, layer.count_include_pad, divisor, axes)


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        layout: Names | None = None,
        spatial: Names | None = None,
    ) -> None:
        super().__init__(
            layout,
            spatial,
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            return_indices=arguments.flag("return_indices", return_indices, False),
            ceil_mode=arguments.flag("ceil_mode", ceil_mode),
        )

    def forward(self, input: Tensor) -> Any:
        return run_max_pool(self, input, self._rank, NamedAxes(self.layout, self.spatial))


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        layout: Names | None = None,
        spatial: Names | None = None,
    ) -> None:
        ceil_mode, count_include_pad, divisor_override = parse_options(
            ceil_mode, count_include_pad, divisor_override
        )
        super().__init__(
            layout,
            spatial,
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
        )
        self.divisor_override = divisor_override  # torch's AvgPool1d does not take it.

    def forward(self, input: Tensor) -> Tensor:
        return run_avg_pool(self, input, self._rank, NamedAxes(self.layout, self.spatial))


class MaxPool1d(_MaxPool, torch.nn.MaxPool1d):
    """`torch.nn.MaxPool1d` on `voxkern.max_pool1d`, with more `padding` forms and named axes."""

    __module__ = "voxkern.nn"
    _rank = 1


class MaxPool2d(_MaxPool, torch.nn.MaxPool2d):
    """`torch.nn.MaxPool2d` on `voxkern.max_pool2d`, with more `padding` forms and named axes."""

    __module__ = "voxkern.nn"
    _rank = 2


class MaxPool3d(_MaxPool, torch.nn.MaxPool3d):
    """`torch.nn.MaxPool3d` on `voxkern.max_pool3d`, with more `padding` forms and named axes."""

    __module__ = "voxkern.nn"
    _rank = 3


class AvgPool1d(_AvgPool, torch.nn.AvgPool1d):
    """`torch.nn.AvgPool1d` on `voxkern.avg_pool1d`, with more `padding` forms and named axes."""

    __module__ = "voxkern.nn"
    _rank = 1


class AvgPool2d(_AvgPool, torch.nn.AvgPool2d):
    """`torch.nn.AvgPool2d` on `voxkern.avg_pool2d`, with more `padding` forms and named axes."""

    __module__ = "voxkern.nn"
    _rank = 2


class AvgPool3d(_AvgPool, torch.nn.AvgPool3d):
    """`torch.nn.AvgPool3d` on `voxkern.avg_pool3d`, with more `padding` forms and named axes."""

    __module__ = "voxkern.nn"
    _rank = 3
