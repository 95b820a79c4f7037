"""Workloads for a convolution with several inputs, upsampling, a residual or an activation."""

import functools
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from voxkern.geometry.conv import ConvGeometry, conv_geometry
from voxkern.geometry.window import ceil_div
from voxkern.ops.activation import ActivationLike, checked_activation
from voxkern.ops.conv import conv, settings_of
from voxkern.ops.fused import finished
from voxkern.ops.library.fused_conv import affine_conv3d
from voxkern.passes.conv import ConvOperands
from voxkern.portable.formats import accumulator_dtype, new_tensor
from voxkern.runtime import dispatch
from voxkern.workloads.conv import ConvLayer


@dataclass(frozen=True)
class FusedLayer(ConvLayer):
    """A fused layer. Its parts are channel slices of `input`, and its residual is a fixed pattern."""

    parts: tuple[int, ...] = ()  # The channel count of each part, if there are several.
    upsample: tuple[int, ...] | None = None
    residual: bool = False
    activation: ActivationLike = None

    is_exact_on_integers = False

    @property
    def geometry(self) -> ConvGeometry:
        return conv_geometry(self.input, self.weight, *self.window, self.padding_mode, upsample=self.upsample)

    def with_output(self, batch: int, size: tuple[int, ...]) -> Self:
        small = self._upsampled().with_output(batch, size).input
        return replace(self, input=(*small[:2], *map(ceil_div, small[2:], self._factors)))

    def forward_operands(self, input: Tensor, weight: Tensor, bias: Tensor) -> ConvOperands:
        return ConvOperands(input.split(self._counts, 1), weight, bias, residual=self._residual(input))

    def in_voxkern(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        parts = input.split(self.parts, 1) if self.parts else input
        window, fusions = (*self.window, self.padding_mode), (self._residual(input), self.upsample)
        return conv(len(self.kernel), parts, weight, bias, *window, None, None, self.activation, *fusions)

    def in_reference(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._finished(self._sums(input, weight, bias), input)

    def in_magnitudes(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Sum the magnitudes before the activation, since no activation's slope is much above 1."""
        residual = self._residual(input)
        return self._sums(input, weight, bias) + (0 if residual is None else residual.abs())

    def in_peer(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._finished(self._upsampled().in_peer(self._repeated(input), weight, bias), input)

    def in_torch(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        whole = torch.cat(input.split(self.parts, 1), 1) if self.parts else input
        if self.upsample:
            whole = torch.nn.functional.interpolate(whole, self._upsampled().input[2:])
        return self._finished(super().in_torch(whole, weight, bias), input)

    @property
    def _counts(self) -> tuple[int, ...]:
        return self.parts or (self.input[1],)

    @property
    def _factors(self) -> tuple[int, ...]:
        return self.upsample or (1,) * len(self.kernel)

    def _upsampled(self) -> ConvLayer:
        shape = (*self.input[:2], *(axis.size for axis in self.geometry.axes))
        return ConvLayer(shape, self.filters, self.kernel, *self.window, self.padding_mode)

    def _repeated(self, input: Tensor) -> Tensor:
        for dim, factor in enumerate(self._factors, start=2):
            input = input.repeat_interleave(factor, dim)
        return input

    def _sums(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return super().in_reference(self._repeated(input), weight, bias)

    def _finished(self, sums: Tensor, input: Tensor) -> Tensor:
        return finished(sums, self._residual(input), checked_activation(self.activation))

    def _residual(self, input: Tensor) -> Tensor | None:
        like = input.dtype, input.device, input.stride(1) == 1
        return _pattern(self.geometry.output_shape, *like) if self.residual else None


@dataclass(frozen=True)
class AffineLayer(FusedLayer):
    """The forward pass with a batch norm's scales and offsets, which only the compile back end runs."""

    def forward_operands(self, input: Tensor, weight: Tensor, bias: Tensor) -> ConvOperands:
        return super().forward_operands(input, weight, bias)._replace(affine=self._affine(input))

    def in_voxkern(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        parts, activation = list(input.split(self._counts, 1)), checked_activation(self.activation)
        settings = settings_of(self.geometry, input.stride(1) == 1, dispatch.current_choice())
        operands = weight, bias, None, self._residual(input), self._affine(input)
        return affine_conv3d(parts, *operands, activation, settings)

    def _affine(self, input: Tensor) -> Tensor:
        """Return scales and offsets of at most 1, so that the plain layer's magnitudes remain a bound."""
        values = torch.linspace(1, -0.25, 2 * self.filters, device=input.device)
        return values.view(2, -1).to(accumulator_dtype(input.dtype))

    def _finished(self, sums: Tensor, input: Tensor) -> Tensor:
        scale, offset = self._affine(input)[:, :, None, None, None]
        return super()._finished(sums * scale + offset, input).to(sums.dtype)


@functools.lru_cache(maxsize=1)
def _pattern(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, channels_last: bool) -> Tensor:
    """Return small values n + 0.5, which every dtype holds, and which keep sums off an activation's kink."""
    pattern = new_tensor(shape, dtype, device, channels_last)
    if pattern.is_meta:
        return pattern
    values = torch.empty(shape, dtype=torch.int8).random_(-4, 4, generator=torch.Generator().manual_seed(0))
    return pattern.copy_(values).add_(0.5)
