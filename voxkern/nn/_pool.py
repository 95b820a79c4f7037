"""Pooling modules."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from voxkern.geometry.arguments import Padding, PerAxis
from voxkern.ops.pool import avg_pool, max_pool


class _Pool(torch.nn.Module):
    """It comes before torch's class in each module's bases, and runs on the attributes that that one sets."""

    _rank: ClassVar[int]

    def __init__(
        self, kernel_size: PerAxis, stride: PerAxis | None, padding: Padding, **options: Any
    ) -> None:
        # AvgPool1d would split a padding's name into letters.
        super().__init__(kernel_size, stride, 0 if isinstance(padding, str) else padding, **options)
        if isinstance(padding, str):
            self.padding: Any = padding


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(
            kernel_size,
            stride,
            padding,
            dilation=dilation,
            return_indices=return_indices,
            ceil_mode=ceil_mode,
        )

    def forward(self: Any, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding
        return max_pool(self._rank, input, *window, self.dilation, self.ceil_mode, self.return_indices)


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(
            kernel_size, stride, padding, ceil_mode=ceil_mode, count_include_pad=count_include_pad
        )
        self.divisor_override = divisor_override  # torch's AvgPool1d does not take it

    def forward(self: Any, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        divisor = getattr(self, "divisor_override", None)
        return avg_pool(self._rank, input, *window, self.ceil_mode, self.count_include_pad, divisor)


class MaxPool1d(_MaxPool, torch.nn.MaxPool1d):
    """`torch.nn.MaxPool1d` on `voxkern.max_pool1d`, with its forms of padding."""

    __module__ = "voxkern.nn"
    _rank = 1


class MaxPool2d(_MaxPool, torch.nn.MaxPool2d):
    """`torch.nn.MaxPool2d` on `voxkern.max_pool2d`, with its forms of padding."""

    __module__ = "voxkern.nn"
    _rank = 2


class MaxPool3d(_MaxPool, torch.nn.MaxPool3d):
    """`torch.nn.MaxPool3d` on `voxkern.max_pool3d`, with its forms of padding."""

    __module__ = "voxkern.nn"
    _rank = 3


class AvgPool1d(_AvgPool, torch.nn.AvgPool1d):
    """`torch.nn.AvgPool1d` on `voxkern.avg_pool1d`, with its forms of padding."""

    __module__ = "voxkern.nn"
    _rank = 1


class AvgPool2d(_AvgPool, torch.nn.AvgPool2d):
    """`torch.nn.AvgPool2d` on `voxkern.avg_pool2d`, with its forms of padding."""

    __module__ = "voxkern.nn"
    _rank = 2


class AvgPool3d(_AvgPool, torch.nn.AvgPool3d):
    """`torch.nn.AvgPool3d` on `voxkern.avg_pool3d`, with its forms of padding."""

    __module__ = "voxkern.nn"
    _rank = 3
