"""The convolution workload, with its voxkern, torch and reference implementations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from voxkern.geometry.arguments import Pairs
from voxkern.geometry.conv import ConvGeometry, conv_geometry
from voxkern.ops.conv import conv
from voxkern.passes.conv import ConvOperands
from voxkern.portable.formats import accumulator_dtype, new_tensor
from voxkern.reference.conv import conv as reference_conv
from voxkern.workloads.layer import BaseLayer

LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last_3d}


@dataclass(frozen=True)
class ConvLayer(BaseLayer):
    input: tuple[int, ...]
    filters: int
    kernel: tuple[int, ...] = (3, 3, 3)
    stride: tuple[int, ...] = (1, 1, 1)
    padding: Pairs = ((1, 1),) * 3
    dilation: tuple[int, ...] = (1, 1, 1)
    groups: int = 1
    padding_mode: str | tuple[str, ...] = "zeros"

    is_exact_on_integers = True

    @property
    def weight(self) -> tuple[int, ...]:
        return (self.filters, self.input[1] // self.groups, *self.kernel)

    @property
    def window(self) -> tuple[tuple[int, ...], Pairs, tuple[int, ...], int]:
        return self.stride, self.padding, self.dilation, self.groups

    @property
    def geometry(self) -> ConvGeometry:
        return conv_geometry(self.input, self.weight, *self.window, self.padding_mode)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes of the input, the weight, the bias and the output gradient."""
        return self.input, self.weight, (self.filters,), self.geometry.output_shape

    @property
    def products(self) -> tuple[int, ...]:
        """The most products that tensor cores accumulate per element of the output and of each gradient."""
        geometry = self.geometry
        channels = (geometry.in_channels, geometry.out_channels)[:: -1 if geometry.transposed else 1]
        windows = geometry.batch * math.prod(axis.output_size for axis in geometry.axes)
        return channels[0] * geometry.taps, channels[1] * geometry.taps, windows, 0

    def with_output(self, batch: int, size: tuple[int, ...]) -> Self:
        """Return this layer with just enough input for an output of about `size`."""
        needed = (
            max((n - 1) * axis.stride + axis.span - axis.before - axis.after, axis.before + 1, axis.after + 1)
            for n, axis in zip(size, self.geometry.axes, strict=True)
        )
        shape = min(batch, self.input[0]), self.input[1], *map(min, needed, self.input[2:])
        return replace(self, input=shape)

    def new_operands(
        self, dtype: torch.dtype, memory_format: torch.memory_format, device: torch.device | str
    ) -> list[Tensor]:
        """Return an uninitialised tensor for each of `shapes`."""
        channels_last = memory_format != torch.contiguous_format
        return [new_tensor(shape, dtype, device, channels_last) for shape in self.shapes]

    def forward_operands(self, input: Tensor, weight: Tensor, bias: Tensor) -> ConvOperands:
        return ConvOperands([input], weight, bias)

    def in_voxkern(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return conv(len(self.kernel), input, weight, bias, *self.window, self.padding_mode)

    def in_reference(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return reference_conv(input, weight, bias, *self.window, self.padding_mode)

    def in_magnitudes(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Given the operands' absolute values, sum the magnitudes of each result's terms."""
        return self.in_reference(input, weight, bias)

    def in_peer(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Compute the result from which the bound takes torch's own error.

        torch's half-precision CPU convolution can be far off, or hang, so that step alone is upcast.
        """
        dtype = accumulator_dtype(input.dtype) if input.is_cpu else input.dtype
        bias = None if bias is None else bias.to(dtype)
        return self.in_torch(input, weight.to(dtype), bias).to(input.dtype)

    def in_torch(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Convolve as a torch user would, with a padded copy only where torch needs one."""
        padding = [before for before, _ in self.padding]
        if self.padding_mode != "zeros" or any(before != after for before, after in self.padding):
            input, padding = padded(input, self.padding, self.geometry.padding_modes), [0] * len(padding)
        function: Callable[..., Tensor] = getattr(torch.nn.functional, f"conv{len(padding)}d")
        return function(
            input.to(weight.dtype), weight, bias, self.stride, padding, self.dilation, self.groups
        )


def padded(input: Tensor, pairs: Sequence[tuple[int, int]], modes: Sequence[str]) -> Tensor:
    """Pad each axis in its own mode, with one copy per distinct mode."""
    for mode in dict.fromkeys(modes):
        selected = [
            pair if axis_mode == mode else (0, 0) for pair, axis_mode in zip(pairs, modes, strict=True)
        ]
        if any(sides := [side for pair in reversed(selected) for side in pair]):
            input = torch.nn.functional.pad(input, sides, mode.replace("zeros", "constant"))
    return input


def all_passes(op: Callable[..., Tensor], operands: list[Tensor]) -> list[Tensor]:
    """Return the output of `op` and every gradient. The last operand is the output gradient."""
    leaves = [leaf.detach().requires_grad_() for leaf in operands[:-1]]
    output = op(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, operands[-1])]
