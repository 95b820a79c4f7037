"""The passes that only coordinates have. A CoordConv's other passes are each a `ConvPass`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.coords import Coords
from voxkern.kernels.conv.bias import ColumnSum
from voxkern.kernels.conv.config import BiasGradientConfig, ConvConfig
from voxkern.kernels.conv.problem import Fusion
from voxkern.kernels.coords.config import REVISION
from voxkern.passes.conv import PLAIN_KEYS, ConvPass
from voxkern.portable import coords as fallback
from voxkern.portable.formats import new_tensor
from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu
from voxkern.runtime.plan import Operands, Plan
from voxkern.runtime.settings import tf32_allowed
from voxkern.tuning.exactness import Widen, fill_exact, inexact_allowance, widened
from voxkern.tuning.fields import FLAG
from voxkern.tuning.interface import Pass, Work
from voxkern.tuning.records import Key, dtype_name, register

_KEYS = PLAIN_KEYS.with_fields(groups=(1,), rank=(1, 2, 3), radius=FLAG)
_GRADIENT_KEYS = _KEYS.with_fields(
    in_channels=(1,), layout=("contiguous", "channels_last"), precision=("ieee",)
)

register("coord_conv", REVISION, _KEYS, forward=ConvConfig)
register("coord_conv", REVISION, _GRADIENT_KEYS, coordinate_gradient=BiasGradientConfig)


@dataclass(frozen=True)
class AddCoords(Pass):
    """The input with its coordinate channels appended. It takes (input, extent)."""

    shape: tuple[int, ...]  # The output's.
    coords: Coords
    dtype: torch.dtype
    channels_last: bool

    name = "forward"
    is_tunable = False

    @property
    def key(self) -> Key:
        return Key.of("add_coords.forward", {"dtype": dtype_name(self.dtype)}, self.shape[0], self.shape[2:])

    def candidates(self, gpu: Gpu) -> Sequence[Config]:
        return [Config()]

    def new_results(self, device: torch.device | str) -> list[Tensor]:
        return [new_tensor(self.shape, self.dtype, device, self.channels_last)]

    def build(self, plan: Plan, config: Any, operands: Operands, results: list[Tensor]) -> None:
        from voxkern.kernels.coords.add import add_coords

        if results[0].numel():
            add_coords(plan, operands[0], operands[1], results[0], self.coords)

    @classmethod
    def in_torch(cls, passes: Sequence[Self], operands: Operands) -> list[list[Tensor]]:
        (pass_,), (input, extent) = passes, operands
        (output,) = pass_.new_results(input.device)
        fallback.add_coords(input, extent, output, pass_.coords)
        return [[output]]


@dataclass(frozen=True)
class CoordGradient(Pass):
    """The gradients of each filter's coordinate taps and then of its bias. It takes (grad_output, extent)."""

    geometry: ConvGeometry  # It has one input channel, since the input plays no part.
    dtype: torch.dtype
    channels_last: bool
    coords: Coords

    name = "coordinate_gradient"
    torch_may_win = False

    @property
    def _bias_gradient(self) -> ConvPass:
        """A sum over the same tensor, which lends this pass its key and its configs."""
        formats = self.dtype, False, self.channels_last, self.channels_last
        return ConvPass("bias_gradient", self.geometry, *formats, Fusion(coords=self.coords))

    @property
    def key(self) -> Key:
        return replace(self._bias_gradient.key, pass_name=f"coord_conv.{self.name}")

    def candidates(self, gpu: Gpu) -> Sequence[Config]:
        return ColumnSum().candidates(self._bias_gradient, gpu)

    def new_results(self, device: torch.device | str) -> list[Tensor]:
        shape = (self.geometry.out_channels, self.coords.channels * self.geometry.taps + 1)
        return [new_tensor(shape, self.dtype, device, False)]

    def build(self, plan: Plan, config: Any, operands: Operands, results: list[Tensor]) -> None:
        from voxkern.kernels.coords.gradient import coordinate_gradient

        coordinate_gradient(plan, operands[0], operands[1], results[0], self.geometry, self.coords, config)

    @classmethod
    def in_torch(cls, passes: Sequence[Self], operands: Operands) -> list[list[Tensor]]:
        (pass_,), (grad_output, extent) = passes, operands
        return [[fallback.coordinate_gradient(grad_output, extent, pass_.geometry, pass_.coords)]]

    def new_operands(self, device: torch.device | str) -> list[Any]:
        return [new_tensor(self.geometry.output_shape, self.dtype, device, self.channels_last), None]

    def prepare_check(
        self, operands: list[Any], gpu: Gpu, generator: torch.Generator, widen: Widen = widened
    ) -> tuple[Tensor, float]:
        fill_exact(operands, generator)
        with tf32_allowed(conv=False, matmul=False):
            ((expected,),) = self.in_torch([self], widen(operands))
        return expected, inexact_allowance(expected, self.dtype, tf32=False)

    def useful_work(self) -> Work:
        return self._bias_gradient.useful_work()
