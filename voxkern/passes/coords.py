"""The passes that coordinates add. The other gradients of a coordinate convolution are a plain one's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.coords import Coords
from voxkern.kernels.conv.cell_configs import with_long_epilogue
from voxkern.kernels.conv.config import BiasGradientConfig, ConvConfig
from voxkern.kernels.coords.config import REVISION
from voxkern.passes.conv import PLAIN_KEYS, ConvPass
from voxkern.portable import coords as torch_path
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
    """It takes (input, extent), and has nothing to tune."""

    shape: tuple[int, ...]  # of the output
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
        (one,), (input, extent) = passes, operands
        (output,) = one.new_results(input.device)
        torch_path.add_coords(input, extent, output, one.coords)
        return [[output]]


@dataclass(frozen=True)
class _CoordPass(Pass):
    plain: ConvPass  # the pass without coordinates, whose configs these take
    coords: Coords

    @property
    def key(self) -> Key:
        key = self.plain.key
        layer = {**dict(key.layer), "rank": self.coords.rank, "radius": self.coords.radius}
        layer.pop("bias", None)  # it joins the coordinates' share, at no cost
        return Key.of(f"coord_conv.{self.name}", layer, key.size[0], key.size[1:])

    def candidates(self, gpu: Gpu) -> Sequence[Config]:
        return self.plain.candidates(gpu)

    def fitted_to_size(self, config: Any, gpu: Gpu) -> Any:
        return self.plain.fitted_to_size(config, gpu)

    def prepare_check(
        self, operands: list[Any], gpu: Gpu, generator: torch.Generator, widen: Widen = widened
    ) -> tuple[Tensor, float]:
        fill_exact(operands, generator)
        with tf32_allowed(conv=False, matmul=False):
            ((expected,),) = self.in_torch([self], widen(operands))
        return expected, inexact_allowance(expected, self.plain.dtype, tf32=False)

    def useful_work(self) -> Work:
        return self.plain.useful_work()


class CoordForward(_CoordPass):
    """It takes (input, whole weight, bias, extent)."""

    name = "forward"

    @property
    def torch_may_win(self) -> bool:
        """The torch path would widen half-precision tensors, and let TF32 round the radius."""
        return self.plain.dtype.itemsize >= 4 and not self.coords.radius

    def candidates(self, gpu: Gpu) -> Sequence[Config]:
        default, *others = self.plain.candidates(gpu)
        assert isinstance(default, ConvConfig)
        return list(dict.fromkeys([with_long_epilogue(default, self.plain.plain_config(gpu)), *others]))

    def new_results(self, device: torch.device | str) -> list[Tensor]:
        return self.plain.new_results(device)

    def build(self, plan: Plan, config: Any, operands: Operands, results: list[Tensor]) -> None:
        from voxkern.kernels.coords.forward import forward

        input, weight, bias, extent = operands
        forward(
            plan,
            input,
            weight,
            bias,
            extent,
            results[0],
            self.plain.geometry,
            self.coords,
            config,
            self.plain.tf32,
        )

    @classmethod
    def in_torch(cls, passes: Sequence[Self], operands: Operands) -> list[list[Tensor]]:
        (one,), (input, weight, bias, extent) = passes, operands
        return [[torch_path.forward(input, weight, bias, extent, one.plain.geometry, one.coords)]]

    def new_operands(self, device: torch.device | str) -> list[Any]:
        input, own, *_ = self.plain.new_operands(device)
        filters, channels, *kernel = own.shape
        shape = (filters, channels + self.coords.channels, *kernel)
        return [
            input,
            new_tensor(shape, own.dtype, device, self.plain.channels_last),
            own.new_empty(filters),
            None,
        ]


class CoordGradient(_CoordPass):
    """It takes (output gradient, extent), and gives each filter's coordinate taps and then its bias."""

    name = "coordinate_gradient"
    torch_may_win = False

    @classmethod
    def of(cls, geometry: ConvGeometry, dtype: torch.dtype, channels_last: bool, coords: Coords) -> Self:
        """The input's channels and the precision play no part."""
        geometry = geometry._replace(in_channels=1)
        return cls(ConvPass("bias_gradient", geometry, dtype, False, channels_last, channels_last), coords)

    def new_results(self, device: torch.device | str) -> list[Tensor]:
        geometry = self.plain.geometry
        shape = (geometry.out_channels, self.coords.channels * geometry.taps + 1)
        return [new_tensor(shape, self.plain.dtype, device, False)]

    def build(self, plan: Plan, config: Any, operands: Operands, results: list[Tensor]) -> None:
        from voxkern.kernels.coords.gradient import coordinate_gradient

        coordinate_gradient(
            plan, operands[0], operands[1], results[0], self.plain.geometry, self.coords, config
        )

    @classmethod
    def in_torch(cls, passes: Sequence[Self], operands: Operands) -> list[list[Tensor]]:
        (one,), (grad_output, extent) = passes, operands
        return [[torch_path.coordinate_gradient(grad_output, extent, one.plain.geometry, one.coords)]]

    def new_operands(self, device: torch.device | str) -> list[Any]:
        return [self.plain.new_operands(device)[2], None]
