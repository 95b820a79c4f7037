"""The pooling workload, with its voxkern, torch and reference implementations."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from voxkern.geometry.arguments import Pairs
from voxkern.geometry.pool import PoolGeometry
from voxkern.geometry.window import Axis
from voxkern.ops.pool import avg_pool3d, max_pool3d
from voxkern.portable.formats import accumulator_dtype
from voxkern.reference import pool as reference
from voxkern.workloads.layer import BaseLayer

_WIDEST_VECTOR = 8


@dataclass(frozen=True)
class PoolLayer(BaseLayer):
    is_max: bool
    input: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Pairs = ((0, 0),) * 3
    dilation: tuple[int, ...] = (1, 1, 1)
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    @property
    def window(self) -> tuple[tuple[int, ...], tuple[int, ...], Pairs, tuple[int, ...], bool]:
        return self.kernel, self.stride, self.padding, self.dilation, self.ceil_mode

    @property
    def geometry(self) -> PoolGeometry:
        sides = zip(*self.padding, strict=True)
        axes = tuple(map(Axis, self.input[2:], self.kernel, self.stride, self.dilation, *sides))
        return PoolGeometry(self.input[0], self.input[1], axes, self.ceil_mode, *self._divisor)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes of the input and the output gradient."""
        return self.input, self.geometry.output_shape

    @property
    def _divisor(self) -> tuple[bool, int | None]:
        return self.count_include_pad, self.divisor_override

    def reduced(self) -> Self:
        """Return a layer of a few windows with the same row alignment, and so the same algorithm."""
        *outer, last = self.geometry.axes
        period = _WIDEST_VECTOR * last.stride
        width = min(last.size, last.span + (last.size - last.span) % period)
        size = [min(axis.size, axis.span + axis.stride) for axis in outer]
        return replace(self, input=(1, self.input[1], *size, width))

    def resized(self, input: tuple[int, ...]) -> Self:
        return replace(self, input=input)

    def in_voxkern(self, input: Tensor) -> Any:
        if self.is_max:
            return max_pool3d(input, *self.window)
        return avg_pool3d(input, self.kernel, self.stride, self.padding, self.ceil_mode, *self._divisor)

    def in_reference(self, input: Tensor) -> Tensor:
        if self.is_max:
            return reference.max_pool(input, *self.window)[0]
        return reference.avg_pool(input, *self.window, *self._divisor)

    def in_magnitudes(self, input: Tensor) -> Tensor:
        """Given the input's absolute values, sum the magnitudes of the terms that each result can have."""
        divisor = 1 if self.is_max else self.divisor_override and abs(self.divisor_override)
        return reference.avg_pool(input, *self.window, self.count_include_pad, divisor)

    def in_peer(self, input: Tensor) -> Tensor:
        """Compute torch's result in float32 and round it once. The bound takes torch's error from this."""
        return self.in_torch(input.to(accumulator_dtype(input.dtype))).to(input.dtype)

    def in_torch(self, input: Tensor) -> Tensor:
        """Pool as a torch user would, with a padded copy only where torch needs one."""
        functional, geometry = torch.nn.functional, self.geometry
        padding, ceil_mode = [before for before, _ in self.padding], self.ceil_mode
        sides = [side for axis in reversed(geometry.covered_axes) for side in (axis.before, axis.after)]
        torch_pads = all(axis.before == axis.after <= axis.taps // 2 for axis in geometry.axes)
        if self.is_max:
            if not torch_pads:
                input, padding, ceil_mode = functional.pad(input, sides, value=-math.inf), [0] * 3, False
            output: Tensor = functional.max_pool3d(
                input, self.kernel, self.stride, padding, self.dilation, ceil_mode
            )
            return output
        if torch_pads and all(axis.size >= axis.taps for axis in geometry.axes):
            return functional.avg_pool3d(input, self.kernel, self.stride, padding, ceil_mode, *self._divisor)
        mean = functools.partial(functional.avg_pool3d, kernel_size=self.kernel, stride=self.stride)
        if geometry.common_divisor is not None:
            return mean(functional.pad(input, sides), divisor_override=geometry.common_divisor)
        pads = [side for pair in reversed(self.padding) for side in pair]
        counted = functional.pad(torch.ones_like(input[:1, :1]), pads, value=float(self.count_include_pad))
        counted = functional.pad(counted, [whole - side for whole, side in zip(sides, pads, strict=True)])
        return mean(functional.pad(input, sides)) / mean(counted)
