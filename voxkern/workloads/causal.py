"""The causal convolution workload, with its voxkern, torch and reference implementations."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from voxkern.geometry.conv import ConvGeometry, causal_geometry
from voxkern.ops.causal import causal_conv3d
from voxkern.passes.conv import ConvOperands
from voxkern.reference.conv import causal_conv as reference_causal
from voxkern.reference.conv import conv as reference_conv
from voxkern.workloads.conv import ConvLayer, padded


@dataclass(frozen=True)
class CausalLayer(ConvLayer):
    """A causal layer. `padding` covers H and W. With `cache`, the input's first frames are the cache."""

    time_padding_mode: str = "zeros"
    cache: bool = False

    @property
    def reach(self) -> int:
        return (self.kernel[0] - 1) * self.dilation[0]

    @property
    def geometry(self) -> ConvGeometry:
        modes = self.padding_mode, self.time_padding_mode
        base = causal_geometry(self.input, self.weight, *self.window, *modes)
        time = base.axes[0]._replace(size=self.input[2], before=0 if self.cache else self.reach)
        return base.with_time(time, "zeros" if self.cache else self.time_padding_mode)

    def with_output(self, batch: int, size: tuple[int, ...]) -> Self:
        small = super().with_output(batch, size)
        frames = min(size[0] * self.stride[0] + self.reach * self.cache, self.input[2])
        return replace(small, input=(*small.input[:2], frames, *small.input[3:]))

    def forward_operands(self, input: Tensor, weight: Tensor, bias: Tensor) -> ConvOperands:
        cache, chunk = self._split(input)
        return ConvOperands([chunk], weight, bias, cache)

    def in_voxkern(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        cache, chunk = self._split(input)
        modes: dict[str, Any] = {
            "time_padding_mode": self.time_padding_mode,
            "padding_mode": self.padding_mode,
        }
        output: Tensor = causal_conv3d(
            chunk, weight, bias, self.stride, self.padding, self.dilation, self.groups, cache=cache, **modes
        )
        return output

    def in_reference(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self.cache:
            return reference_causal(
                input, weight, bias, *self.window, self.padding_mode, self.time_padding_mode
            )
        window = self.stride, [(0, 0), *self.padding], self.dilation, self.groups
        return reference_conv(input, weight, bias, *window, self.geometry.padding_modes)

    def in_torch(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Concatenate, pad and convolve, as video autoencoders do."""
        cache, chunk = self._split(input)
        input = chunk if cache is None else torch.cat([cache, chunk], 2)
        pairs = [(0 if self.cache else self.reach, 0), *self.padding]
        input = padded(input, pairs, self.geometry.padding_modes).to(weight.dtype)
        return torch.nn.functional.conv3d(input, weight, bias, self.stride, 0, self.dilation, self.groups)

    def _split(self, input: Tensor) -> tuple[Tensor | None, Tensor]:
        if not (self.cache and self.reach):
            return None, input
        return input[:, :, : self.reach], input[:, :, self.reach :]
