"""The passes of a norm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from voxkern.geometry import activation
from voxkern.geometry.norm import KINDS, NormGeometry
from voxkern.kernels.norm.config import REVISION, NormConfig, candidates
from voxkern.portable.formats import accumulator_dtype, new_tensor
from voxkern.portable.norm import passes as fallback
from voxkern.portable.norm.formulas import NormOperands
from voxkern.portable.norm.moments import for_channels
from voxkern.runtime.device import Gpu
from voxkern.runtime.plan import Operands, Plan
from voxkern.tuning.exactness import Widen, distinct, fill_exact, inexact_allowance, widened
from voxkern.tuning.fields import DTYPES, FLAG
from voxkern.tuning.interface import Pass, Work
from voxkern.tuning.records import Key, KeyShape, dtype_name, layout_name, register

_KEYS = KeyShape(
    {
        "kind": KINDS,
        "channels": int,
        "groups": int,
        "activation": activation.NAMES,
        "residual": FLAG,
        "dtype": DTYPES,
        "layout": ("contiguous", "channels_last"),
    },
    rank=1,
)
register("norm", REVISION, _KEYS, forward=NormConfig, backward=NormConfig)


@dataclass(frozen=True)
class NormPass(Pass):
    """A norm's forward or backward pass. The forward maps `NormOperands` to the output and pooled moments.

    The backward takes the output gradient after the same operands, and returns the `wanted` gradients.
    """

    name: str  # "forward" or "backward"
    geometry: NormGeometry
    dtype: torch.dtype
    channels_last: bool
    parameters: tuple[tuple[int, torch.dtype] | None, ...]  # size and dtype of the weight, bias and slopes
    has_residual: bool
    wanted: tuple[bool, ...] = ()  # gradients of (input, weight, bias, slopes, residual)

    @property
    def key(self) -> Key:
        geometry = self.geometry
        layer = {
            "kind": geometry.kind,
            "channels": geometry.channels,
            "groups": geometry.groups,
            "activation": geometry.activation.name,
            "residual": self.has_residual,
            "dtype": dtype_name(self.dtype),
            "layout": layout_name(self.channels_last, self.channels_last),
        }
        return Key.of(f"norm.{self.name}", layer, geometry.shape[0], [geometry.positions])

    @property
    def is_tunable(self) -> bool:
        return self.name == "forward" or self.wanted[0]  # the tuner's check compares the first result

    def is_empty(self, operands: Operands) -> bool:
        return 0 in self.geometry.shape

    def candidates(self, gpu: Gpu) -> list[NormConfig]:
        return candidates(gpu)

    def new_results(self, device: torch.device | str) -> list[Tensor]:
        if self.name == "forward":
            return [self._new_volume(device), self._new_moments(device)]
        return [
            self._new_volume(device) if like is None else torch.empty(like[0], dtype=like[1], device=device)
            for like, is_wanted in zip((None, *self.parameters, None), self.wanted, strict=True)
            if is_wanted
        ]

    def build(self, plan: Plan, config: Any, operands: Operands, results: list[Tensor]) -> None:
        from voxkern.kernels.norm.backward import backward
        from voxkern.kernels.norm.forward import forward

        inputs, buffers = NormOperands(*operands[:6]), iter(results)
        if self.name == "forward":
            forward(plan, inputs, results[0], results[1], self.geometry, config)
        else:
            gradients = [next(buffers) if wanted else None for wanted in self.wanted]
            backward(plan, operands[6], inputs, gradients, self.geometry, config)

    @classmethod
    def in_torch(cls, passes: Sequence[Self], operands: Operands) -> list[list[Tensor]]:
        (pass_,), inputs = passes, NormOperands(*operands[:6])
        if pass_.name == "forward":
            return [list(fallback.forward(inputs, pass_.geometry, pass_.channels_last))]
        gradients: list[Any] = fallback.backward(
            operands[6], inputs, pass_.geometry, pass_.channels_last, pass_.wanted
        )
        return [[gradient for gradient, is_wanted in zip(gradients, pass_.wanted, strict=True) if is_wanted]]

    def new_operands(self, device: torch.device | str) -> list[Any]:
        kind, is_backward = self.geometry.kind, self.name == "backward"
        return [
            self._new_volume(device),
            self._new_moments(device) if kind == "fixed" or is_backward else None,
            *(like and torch.empty(like[0], dtype=like[1], device=device) for like in self.parameters),
            self._new_volume(device) if self.has_residual else None,
            *[self._new_volume(device) for _ in range(is_backward)],
        ]

    def prepare_check(
        self, operands: list[Any], gpu: Gpu, generator: torch.Generator, widen: Widen = widened
    ) -> tuple[Tensor, float]:
        input, moments, *parameters, residual = operands[:6]
        # With few distinct values, none is so near a ReLU's kink that rounding decides its side.
        fill_exact([input, residual, *operands[6:]], generator)
        for vector in moments, *parameters:
            if vector is not None:
                distinct(vector).uniform_(0.5, 1.5, generator=generator)
        wide = widen(operands)
        if moments is not None and self.geometry.kind in ("group", "batch"):
            _, pooled = fallback.forward(
                NormOperands(wide[0], *[None] * 5), self.geometry, self.channels_last
            )
            moments.copy_(pooled if moments.shape == pooled.shape else for_channels(pooled, self.geometry))
        expected = self.in_torch([self], wide)[0][0]
        # The true input gradient can be all zeros, so also allow for the rounding of terms of order 1.
        return expected, inexact_allowance(expected, self.dtype, tf32=False) + 4 * torch.finfo(self.dtype).eps

    def useful_work(self) -> Work:
        """Count the input and the output gradient twice, since the sums must finish before any result."""
        volume = math.prod(self.geometry.shape) * self.dtype.itemsize
        rereads = 0 if self.geometry.kind in ("fixed", "rms") else 1 if self.name == "forward" else 2
        return Work(super().useful_work().bytes + rereads * volume)

    def _new_volume(self, device: torch.device | str) -> Tensor:
        return new_tensor(self.geometry.shape, self.dtype, device, self.channels_last)

    def _new_moments(self, device: torch.device | str) -> Tensor:
        return torch.empty(self.geometry.moments_shape, dtype=accumulator_dtype(self.dtype), device=device)
