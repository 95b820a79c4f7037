"""The forward pass of a convolution with several inputs, a residual or an activation.

Its gradients are a plain convolution's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from voxkern.geometry.activation import NO_ACTIVATION, Activation
from voxkern.kernels.conv import division
from voxkern.passes.conv import ConvPass
from voxkern.portable import conv as torch_path
from voxkern.portable.activation import activate
from voxkern.portable.formats import accumulator_dtype, new_tensor
from voxkern.portable.norm.moments import channel_moments, new_channel_moments
from voxkern.runtime.device import Gpu
from voxkern.runtime.plan import ALIGNMENT, Operands, Plan
from voxkern.tuning.exactness import Widen, fill_exact, inexact_allowance, widened
from voxkern.tuning.interface import Work


@dataclass(frozen=True)
class FusedPass(ConvPass):
    """It takes (*parts, weight, bias, history, residual), and then `affine` if it has one.

    The history has the channels of all the parts.
    """

    parts: tuple[int, ...] = ()  # the channels of each
    residual: bool = False
    activation: Activation = NO_ACTIVATION
    keeps_sums: bool = False  # what the activation was given is the next result
    gives_moments: bool = False  # those of the output, [N, C, 2], are the last
    # Scales and offsets, [2, C], follow the bias. They leave the main loop alone, so the key omits them.
    affine: bool = False

    @classmethod
    def of(cls, plain: ConvPass, *fields: Any) -> Self:
        return cls(*vars(plain).values(), *fields)

    def _rare_fields(self) -> dict[str, Any]:
        return super()._rare_fields() | {
            "parts": len(self.parts) > 1 and len(self.parts),
            "residual": self.residual,
            "activation": self.activation != NO_ACTIVATION and self.activation.name,
            "keeps_sums": self.keeps_sums,
            "gives_moments": self.gives_moments,
        }

    def default_config(self, gpu: Gpu) -> Any:
        return self._with_room(super().default_config(gpu), gpu)

    def fitted_to_fusion(self, config: Any, gpu: Gpu) -> Any:
        return self._with_room(super().fitted_to_fusion(config, gpu), gpu)

    def _with_room(self, config: Any, gpu: Gpu) -> Any:
        if self._is_depthwise or config.lines == 1:
            return config
        if any(count % config.block_k for count in self.parts):  # a cell's step must be under one tap
            return self.plain_config(gpu)
        # A walk of 3 output rows has no registers for a second input's addresses, or for Welford state.
        if config.diagonal and config.lines > 2 and (len(self.parts) > 1 or self.gives_moments):
            return division.divided(replace(config, lines=2), self._product(), self.dtype, gpu)
        return config

    def new_results(self, device: torch.device | str) -> list[Tensor]:
        volumes = [ConvPass.new_results(self, device)[0] for _ in range(1 + self.keeps_sums)]
        return [*volumes, new_channel_moments(volumes[0])] if self.gives_moments else volumes

    def _with_affine_slot(self, operands: Operands) -> Sequence[Any]:
        return operands if self.affine else (*operands, None)

    def build(self, plan: Plan, config: Any, operands: Operands, results: list[Tensor]) -> None:
        from voxkern.kernels.conv import fusion
        from voxkern.kernels.conv.forward import forward
        from voxkern.kernels.conv.operand import Operand

        (*inputs, weight, bias, history, residual, affine), output = (
            self._with_affine_slot(operands),
            results[0],
        )
        histories = [None] * len(inputs) if history is None else history.split(self.parts, 1)
        parts = [
            Operand(part, self.tf32, frames, self.geometry.upsample)
            for part, frames in zip(inputs, histories, strict=True)
        ]
        epilogues = [
            *fusion.add_bias(plan.contiguous(bias)),
            *fusion.scale_and_offset(plan.contiguous(affine)),
            *fusion.add_residual(None if residual is None else _laid_out_like(plan, output, residual)),
            *fusion.keep(results[1] if self.keeps_sums else None),
            *fusion.activated(self.activation),
        ]
        moments = results[-1] if self.gives_moments else None
        forward(plan, parts, weight, output, self.geometry, config, epilogues=epilogues, moments=moments)

    @classmethod
    def in_torch(cls, passes: Sequence[Self], operands: Operands) -> list[list[Tensor]]:
        (one,) = passes
        *inputs, weight, bias, history, residual, affine = one._with_affine_slot(operands)
        whole = inputs[0] if len(inputs) == 1 else torch.cat(inputs, 1)
        whole = whole if history is None else torch.cat([history, whole], 2)
        sums = torch_path.forward(whole, weight, bias, one.geometry)
        if affine is not None:
            scale, offset = affine[:, :, None, None, None]
            torch.addcmul(offset, sums, scale, out=sums)
        if residual is not None:
            sums += residual
        output = activate(sums, one.activation, inplace=not one.keeps_sums)
        volumes = [output, sums][: 1 + one.keeps_sums]
        return [[*volumes, channel_moments(output)] if one.gives_moments else volumes]

    def new_operands(self, device: torch.device | str) -> list[Any]:
        whole, *rest = super().new_operands("meta")
        parts = [
            new_tensor(part.shape, self.dtype, "meta", self.input_channels_last)
            for part in whole.split(self.parts, 1)
        ]
        residual = self.new_results("meta")[0] if self.residual else None
        affine = torch.empty(2, self.geometry.filters, dtype=accumulator_dtype(self.dtype), device="meta")
        operands = *parts, *rest, residual, *[affine] * self.affine
        return [None if one is None else torch.empty_like(one, device=device) for one in operands]

    def prepare_check(
        self, operands: list[Any], gpu: Gpu, generator: torch.Generator, widen: Widen = widened
    ) -> tuple[Tensor, float]:
        fill_exact(operands, generator)
        ((sums,),) = self.in_torch(
            [replace(self, activation=NO_ACTIVATION, keeps_sums=False, gives_moments=False)],
            widen(operands),
        )
        expected = activate(sums.round_(), self.activation)
        return expected, inexact_allowance(expected, self.dtype, tf32=False)

    def useful_work(self) -> Work:
        work, volume = super().useful_work(), math.prod(self.geometry.output_shape) * self.dtype.itemsize
        return work._replace(bytes=work.bytes + volume * (self.residual + self.keeps_sums))


def _laid_out_like(plan: Plan, output: Tensor, residual: Tensor) -> Tensor:
    steps = zip(output.shape, output.stride(), residual.stride(), strict=True)
    if residual.data_ptr() % ALIGNMENT == 0 and all(size == 1 or own == other for size, own, other in steps):
        return residual
    copy = plan.empty_like(output)
    plan.call(Tensor.copy_, copy, residual)
    return copy
