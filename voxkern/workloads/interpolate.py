"""The interpolation workloads, with their voxkern, torch and reference implementations."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor
from torch.nn import functional

from voxkern.geometry.interpolate import InterpolationGeometry, interpolation_geometry
from voxkern.geometry.window import ceil_div
from voxkern.ops.interpolate import interpolate, interpolate_argmax
from voxkern.portable.formats import accumulator_dtype
from voxkern.reference import interpolate as reference
from voxkern.runtime.dispatch import backend
from voxkern.workloads.layer import BaseLayer

_WIDEST_VECTOR = 8


@dataclass(frozen=True)
class InterpolationLayer(BaseLayer):
    input: tuple[int, ...]
    size: tuple[int, ...] | None = None
    scale_factor: float | tuple[float, ...] | None = None
    mode: str = "nearest"
    align_corners: bool | None = None

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.size, self.scale_factor, self.mode, self.align_corners

    @property
    def geometry(self) -> InterpolationGeometry:
        return interpolation_geometry(self.input, *self.arguments)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes of the input and the output gradient."""
        return self.input, self.geometry.output_shape

    def reduced(self) -> Self:
        """Return a small layer with the same ratios and row alignment, and so with the same algorithm."""
        _, channels, *outer, width = self.input
        width = min(width, 2 * _WIDEST_VECTOR + width % _WIDEST_VECTOR)
        return self.resized((1, channels, *(min(length, 3) for length in outer), width))

    def resized(self, input: tuple[int, ...]) -> Self:
        ratios = zip(input[2:], self.geometry.size, self.input[2:], strict=True)
        size = tuple(ceil_div(length * new, old) for length, new, old in ratios)
        return replace(self, input=input, size=size, scale_factor=None)

    def in_voxkern(self, input: Tensor) -> Tensor:
        return interpolate(input, *self.arguments)

    def in_reference(self, input: Tensor) -> Tensor:
        return reference.interpolate(input, self.geometry)

    in_magnitudes = in_reference  # No weight is negative.

    def in_peer(self, input: Tensor) -> Tensor:
        """Compute torch's result in float32 and round it once. The bound takes torch's error from this."""
        return self.in_torch(input.to(accumulator_dtype(input.dtype))).to(input.dtype)

    def in_torch(self, input: Tensor) -> Tensor:
        output: Tensor = functional.interpolate(input, *self.arguments)
        return output


@dataclass(frozen=True)
class ArgmaxLayer(InterpolationLayer):
    """`interpolate_argmax`. Its reference gives the scores, since rounding decides between close ones."""

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes of the input and the labels."""
        return self.input, (self.input[0], 1, *self.geometry.size)

    def in_voxkern(self, input: Tensor) -> Tensor:
        return interpolate_argmax(input, *self.arguments)

    def in_peer(self, input: Tensor) -> Tensor:
        """Use the torch fallback, since the pair's float32 scores may not fit in memory."""
        with backend("torch"):
            return self.in_voxkern(input)

    def in_torch(self, input: Tensor) -> Tensor:
        return super().in_torch(input).argmax(1)
