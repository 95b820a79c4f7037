"""The transposed convolution workload, with its voxkern, torch and reference implementations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from voxkern.geometry.conv import ConvGeometry, transposed_geometry
from voxkern.geometry.window import ceil_div
from voxkern.ops.conv import conv_transpose
from voxkern.reference.conv import conv_transpose as reference_transpose
from voxkern.workloads.conv import ConvLayer


@dataclass(frozen=True)
class TransposedLayer(ConvLayer):
    output_padding: int | tuple[int, ...] = 0

    @property
    def weight(self) -> tuple[int, ...]:
        return (self.input[1], self.filters // self.groups, *self.kernel)

    @property
    def geometry(self) -> ConvGeometry:
        window = self.stride, self.padding, self.output_padding, self.dilation, self.groups
        return transposed_geometry(self.input, self.weight, *window)

    def with_output(self, batch: int, size: tuple[int, ...]) -> Self:
        needed = (
            1 + ceil_div(max(count + axis.before + axis.after - axis.span, 0), axis.stride)
            for count, axis in zip(size, self.geometry.axes, strict=True)
        )
        shape = min(batch, self.input[0]), self.input[1], *map(min, needed, self.input[2:])
        return replace(self, input=shape)

    def in_voxkern(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        window = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return conv_transpose(len(self.kernel), input, weight, bias, *window)

    def in_reference(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return reference_transpose(input, weight, bias, self.stride, self._cuts(), self.dilation, self.groups)

    def in_torch(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Convolve as a torch user would, with a cropped copy only where torch needs one."""
        conv: Callable[..., Tensor] = getattr(torch.nn.functional, f"conv_transpose{len(self.kernel)}d")
        input = input.to(weight.dtype)
        if all(before == after for before, after in self.padding):
            padding = [before for before, _ in self.padding]
            return conv(
                input, weight, bias, self.stride, padding, self.output_padding, self.groups, self.dilation
            )
        whole = conv(input, weight, None, self.stride, 0, 0, self.groups, self.dilation)
        output = torch.nn.functional.pad(whole, [-side for pair in reversed(self._cuts()) for side in pair])
        return output if bias is None else output + bias.view(-1, *[1] * len(self.kernel))

    def _cuts(self) -> list[tuple[int, int]]:
        extras = self.output_padding
        extras = (extras,) * len(self.kernel) if isinstance(extras, int) else extras
        return [(before, after - extra) for (before, after), extra in zip(self.padding, extras, strict=True)]
