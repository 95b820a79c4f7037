"""The passes of a pooling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from voxkern.geometry.pool import PoolGeometry
from voxkern.kernels.pool.config import REVISION, PoolConfig, candidates
from voxkern.portable import pool as fallback
from voxkern.portable.argmax import from_indices
from voxkern.portable.formats import new_tensor
from voxkern.runtime.device import Gpu
from voxkern.runtime.plan import Operands, Plan
from voxkern.tuning.exactness import Widen, distinct, fill_exact, inexact_allowance, widened
from voxkern.tuning.fields import DTYPES, FLAG, SIZES
from voxkern.tuning.interface import Pass
from voxkern.tuning.records import Key, KeyShape, dtype_name, layout_name, register

_KEYS = KeyShape(
    {
        "channels": int,
        "kernel": SIZES,
        "stride": SIZES,
        "dtype": DTYPES,
        "layout": ("contiguous", "channels_last"),
        "even_padding": FLAG,
    }
)
_MAX_KEYS = _KEYS.with_fields(dilation=SIZES, winners=("none", "uint8", "int16", "int32", "int64"))

register("max_pool", REVISION, _MAX_KEYS, forward=PoolConfig, input_gradient=PoolConfig)
register("avg_pool", REVISION, _KEYS, forward=PoolConfig, input_gradient=PoolConfig)


@dataclass(frozen=True)
class PoolPass(Pass):
    """A pass of a pooling. The forward pass maps (input,) to the output and, if it is kept, the argmax.

    The input gradient takes (output gradient, argmax).
    """

    name: str  # "forward" or "input_gradient"
    is_max: bool
    geometry: PoolGeometry
    dtype: torch.dtype
    argmax_dtype: torch.dtype | None
    channels_last: bool

    @property
    def key(self) -> Key:
        geometry = self.geometry
        size, kernel, stride, dilation, _, _ = zip(*geometry.axes, strict=True)
        layer = {
            "channels": geometry.channels,
            "kernel": kernel,
            "stride": stride,
            "dtype": dtype_name(self.dtype),
            "layout": layout_name(self.channels_last, self.channels_last),
            # With uneven padding, torch's time includes a padded copy.
            "even_padding": all(axis.before == axis.after for axis in geometry.axes),
        }
        if self.is_max:
            layer |= {"dilation": dilation, "winners": dtype_name(self.argmax_dtype)}
        return Key.of(f"{'max' if self.is_max else 'avg'}_pool.{self.name}", layer, geometry.batch, size)

    def candidates(self, gpu: Gpu) -> list[PoolConfig]:
        return candidates(gpu)

    def new_results(self, device: torch.device | str) -> list[Tensor]:
        return self._new_outputs(device) if self.name == "forward" else [self._new_input(device)]

    def build(self, plan: Plan, config: Any, operands: Operands, results: list[Tensor]) -> None:
        from voxkern.kernels.pool.forward import forward
        from voxkern.kernels.pool.input_gradient import input_gradient

        if self.name == "forward":
            argmax = results[1] if self.argmax_dtype else None
            forward(plan, operands[0], results[0], argmax, self.geometry, self.is_max, config)
        else:
            input_gradient(plan, operands[0], operands[1], results[0], self.geometry, config)

    @classmethod
    def in_torch(cls, passes: Sequence[Self], operands: Operands) -> list[list[Tensor]]:
        (pass_,), source, geometry = passes, operands[0], passes[0].geometry
        if pass_.name != "forward" and pass_.is_max:
            return [[fallback.max_backward(source, operands[1], geometry, pass_.channels_last)]]
        if pass_.name != "forward":
            return [[fallback.avg_backward(source, geometry, pass_.channels_last)]]
        if not pass_.is_max:
            return [[fallback.avg_forward(source, geometry)]]
        output, indices = fallback.max_forward(source, geometry, pass_.argmax_dtype is not None)
        if indices is None or pass_.argmax_dtype is None:
            return [[output]]
        return [[output, from_indices(indices, geometry, pass_.argmax_dtype)]]

    def new_operands(self, device: torch.device | str) -> list[Any]:
        return [self._new_input(device)] if self.name == "forward" else [*self._new_outputs(device), None][:2]

    def prepare_check(
        self, operands: list[Any], gpu: Gpu, generator: torch.Generator, widen: Widen = widened
    ) -> tuple[Tensor, float]:
        source, *argmax = operands
        if self.name == "forward":
            distinct(source).normal_(
                generator=generator
            )  # With few distinct values, all maxima would be equal.
        else:
            fill_exact([source], generator)
            if self.argmax_dtype:
                input = self._new_input(source.device).normal_(generator=generator)
                expected_argmax = self.in_torch([replace(self, name="forward")], [input])[0][1]
                buffer = distinct(argmax[0])
                buffer.copy_(expected_argmax[tuple(map(slice, buffer.shape))])
        expected = self.in_torch([self], [*widen([source]), *argmax])[0][0]
        is_exact = self.is_max and self.name == "forward"
        return expected, 0.0 if is_exact else inexact_allowance(expected, self.dtype, tf32=False)

    def _new_input(self, device: torch.device | str) -> Tensor:
        return new_tensor(self.geometry.input_shape, self.dtype, device, self.channels_last)

    def _new_outputs(self, device: torch.device | str) -> list[Tensor]:
        """Allocate the output or its gradient, followed by the argmax if it is kept."""
        dtypes = filter(None, (self.dtype, self.argmax_dtype))
        return [new_tensor(self.geometry.output_shape, dtype, device, self.channels_last) for dtype in dtypes]
