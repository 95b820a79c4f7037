"""The passes of an interpolation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from voxkern.geometry.interpolate import InterpolationGeometry
from voxkern.geometry.window import ceil_div
from voxkern.kernels.interpolate.config import REVISION, InterpolationConfig, candidates
from voxkern.portable import interpolate as fallback
from voxkern.portable import interpolate_argmax as argmax_fallback
from voxkern.portable.formats import new_tensor
from voxkern.runtime.device import Gpu
from voxkern.runtime.plan import Operands, Plan
from voxkern.tuning.exactness import Widen, fill_exact, inexact_allowance, widened
from voxkern.tuning.fields import DTYPES, FLAG, SIZES
from voxkern.tuning.interface import Pass
from voxkern.tuning.records import Key, KeyShape, dtype_name, layout_name, register

_KEYS = KeyShape(
    {
        "channels": int,
        "mode": ("nearest", "linear", "aligned"),
        "growth": SIZES,
        "whole_factor": FLAG,
        "dtype": DTYPES,
        "layout": ("contiguous", "channels_last"),
    }
)

register(
    "interpolate",
    REVISION,
    _KEYS,
    forward=InterpolationConfig,
    input_gradient=InterpolationConfig,
    argmax=InterpolationConfig,
)


@dataclass(frozen=True)
class InterpolationPass(Pass):
    """A pass of an interpolation. The forward takes (input,), and the input gradient (output gradient,)."""

    name: str  # "forward", "input_gradient", or the subclass's "argmax"
    geometry: InterpolationGeometry
    dtype: torch.dtype
    channels_last: bool

    @property
    def key(self) -> Key:
        geometry = self.geometry
        batch, channels, *size = geometry.input_shape
        layer = {
            "channels": channels,
            "mode": "aligned" if geometry.align_corners else "linear" if geometry.linear else "nearest",
            "growth": tuple(map(ceil_div, geometry.size, size)),
            "whole_factor": geometry.whole_factor(2) is not None,
            "dtype": dtype_name(self.dtype),
            "layout": layout_name(self.channels_last, self.channels_last),
        }
        return Key.of(f"interpolate.{self.name}", layer, batch, size)

    @property
    def torch_may_win(self) -> bool:
        """False for a linear mode's gradient, since torch computes that with atomics."""
        return self.name == "forward" or not self.geometry.linear

    def candidates(self, gpu: Gpu) -> list[InterpolationConfig]:
        geometry = self.geometry
        return candidates(gpu, geometry.linear and not self.channels_last and bool(geometry.whole_factor(2)))

    def new_results(self, device: torch.device | str) -> list[Tensor]:
        return self._new(device, is_output=self.name == "forward")

    def build(self, plan: Plan, config: Any, operands: Operands, results: list[Tensor]) -> None:
        from voxkern.kernels.interpolate import launcher

        launcher.build(plan, operands[0], results[0], self.geometry, self.name, config)

    @classmethod
    def in_torch(cls, passes: Sequence[Self], operands: Operands) -> list[list[Tensor]]:
        (pass_,) = passes
        run = fallback.forward if pass_.name == "forward" else fallback.backward
        return [[run(operands[0], pass_.geometry, pass_.channels_last)]]

    def new_operands(self, device: torch.device | str) -> list[Any]:
        return self._new(device, is_output=self.name != "forward")

    def prepare_check(
        self, operands: list[Any], gpu: Gpu, generator: torch.Generator, widen: Widen = widened
    ) -> tuple[Tensor, float]:
        fill_exact(operands, generator)
        expected = self.in_torch([self], widen(operands))[0][0]
        return expected, inexact_allowance(expected, self.dtype, tf32=False)

    def _new(self, device: torch.device | str, is_output: bool) -> list[Tensor]:
        shape = self.geometry.output_shape if is_output else self.geometry.input_shape
        return [new_tensor(shape, self.dtype, device, self.channels_last)]


@dataclass(frozen=True)
class ArgmaxPass(InterpolationPass):
    """Takes (input,), and gives contiguous labels with one channel. `channels_last` is the input's format."""

    label_dtype: torch.dtype

    @property
    def torch_may_win(self) -> bool:
        return False

    def candidates(self, gpu: Gpu) -> list[InterpolationConfig]:
        return candidates(gpu, may_shuffle=False)

    def new_results(self, device: torch.device | str) -> list[Tensor]:
        shape = self.geometry.input_shape[0], 1, *self.geometry.size
        return [torch.empty(shape, dtype=self.label_dtype, device=device)]

    @classmethod
    def in_torch(cls, passes: Sequence[Self], operands: Operands) -> list[list[Tensor]]:
        (pass_,) = passes
        return [[argmax_fallback.forward(operands[0], pass_.geometry, pass_.label_dtype)]]

    def new_operands(self, device: torch.device | str) -> list[Any]:
        return self._new(device, is_output=False)

    def prepare_check(
        self, operands: list[Any], gpu: Gpu, generator: torch.Generator, widen: Widen = widened
    ) -> tuple[Tensor, float]:
        """Draw Gaussian scores, which seldom tie. Keep their dtype, so that both sides round alike."""
        self.prepare_timing(operands, generator)
        expected = self.in_torch([self], operands)[0][0]
        return expected, inexact_allowance(expected, self.dtype, tf32=False)
