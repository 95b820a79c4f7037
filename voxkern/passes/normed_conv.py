"""The passes of a convolution that normalises and activates its input as it reads it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from voxkern.geometry.activation import NO_ACTIVATION, Activation
from voxkern.geometry.window import ceil_div
from voxkern.passes.conv import ConvPass
from voxkern.portable.activation import activate
from voxkern.portable.formats import accumulator_dtype
from voxkern.portable.norm.batch_norm_kernels import BatchNormKernels, are_preferred
from voxkern.portable.norm.moments import channel_moments, new_channel_moments
from voxkern.runtime.device import Gpu
from voxkern.runtime.plan import Operands, Plan
from voxkern.tuning.exactness import Widen, fill_exact, inexact_allowance, widened

_MOST_CHANNELS = 32


@dataclass(frozen=True)
class NormedPass(ConvPass):
    """The forward pass or the weight gradient.

    After a plain pass's operands come the norm's coefficients [3, N, C]: its means, scales and shifts.
    """

    activation: Activation = NO_ACTIVATION  # of the normalised input
    gives_moments: bool = False  # those of the output, [N, C, 2], are a second result

    @classmethod
    def of(cls, plain: ConvPass, *fields: Any) -> Self:
        return cls(*vars(plain).values(), *fields)

    def wins(self, gpu: Gpu) -> bool:
        """Whether this forward pass should replace the norm's last pass and a plain one.

        The prologue runs on each load of an entry, so it must be cheap, and the layer bound by memory. This
        rule has not been timed.
        """
        geometry, config = self.geometry, self.default_config(gpu)
        is_narrow = max(geometry.in_channels, geometry.out_channels) <= _MOST_CHANNELS
        if self._is_depthwise or not (is_narrow and config.diagonal and config.lines > 2):
            return False
        _, height, width = (axis.output_size for axis in geometry.axes)
        rows = ceil_div(height, config.lines) * width
        shares_coefficients = geometry.batch == 1 or rows % config.block_m == height * width % 32 == 0
        return shares_coefficients and self.activation.name in ("none", "relu", "leaky_relu")

    def _rare_fields(self) -> dict[str, Any]:
        return super()._rare_fields() | {"normed": self.activation.name, "gives_moments": self.gives_moments}

    def new_results(self, device: torch.device | str) -> list[Tensor]:
        (result,) = super().new_results(device)
        return [result, new_channel_moments(result)] if self.gives_moments else [result]

    def build(self, plan: Plan, config: Any, operands: Operands, results: list[Tensor]) -> None:
        from voxkern.kernels.conv.forward import forward
        from voxkern.kernels.conv.fusion import add_bias, normalised
        from voxkern.kernels.conv.operand import Operand
        from voxkern.kernels.conv.weight_gradient import weight_gradient

        input, weight, third, *_, coefficients = operands
        x = Operand(input, self.tf32, prologue=normalised(coefficients, self.activation, self.dtype))
        if self.name == "forward":
            moments = results[1] if self.gives_moments else None
            forward(
                plan,
                x,
                weight,
                results[0],
                self.geometry,
                config,
                epilogues=add_bias(plan.contiguous(third)),
                moments=moments,
            )
        else:
            weight_gradient(plan, Operand(third, self.tf32), x, results[0], self.geometry, config)

    @classmethod
    def in_torch(cls, passes: Sequence[Self], operands: Operands) -> list[list[Tensor]]:
        (one,), (input, *rest, coefficients) = passes, operands
        if are_preferred(input):
            kernels = BatchNormKernels(input, per_sample=True, channels_last=one.channels_last)
            normed = kernels.affine(kernels.dense(input), *coefficients)
        else:
            mean, scale, shift = coefficients[..., None, None, None]
            normed = torch.addcmul(shift, input - mean, scale)
        normed = activate(normed, one.activation, inplace=True)
        ((result,),) = super().in_torch(passes, [normed.to(input.dtype), *rest])
        return [[result, channel_moments(result)] if one.gives_moments else [result]]

    def new_operands(self, device: torch.device | str) -> list[Any]:
        shape, dtype = (3, *self.geometry.input_shape[:2]), accumulator_dtype(self.dtype)
        return [*super().new_operands(device), torch.empty(shape, dtype=dtype, device=device)]

    def prepare_check(
        self, operands: list[Any], gpu: Gpu, generator: torch.Generator, widen: Widen = widened
    ) -> tuple[Tensor, float]:
        fill_exact(operands, generator)
        ((expected,),) = self.in_torch([replace(self, gives_moments=False)], widen(operands))
        return expected, inexact_allowance(expected, self.dtype, self.tf32)
