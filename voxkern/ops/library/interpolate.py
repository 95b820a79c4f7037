"""The interpolation ops.

The forward and the backward op are linear and each other's transpose, which gives derivatives of every order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]

from voxkern.geometry.interpolate import InterpolationGeometry
from voxkern.ops import tracing
from voxkern.ops.batching import Mapped
from voxkern.ops.define import Gradients, Saved, define
from voxkern.ops.tensors import is_channels_last, shape_of
from voxkern.passes.call import Call
from voxkern.passes.interpolate import ArgmaxPass, InterpolationPass
from voxkern.portable.formats import new_like


class InterpolationSettings(NamedTuple):
    """The trailing arguments of these ops."""

    size: list[int]  # the output's size
    factors: list[float]  # Empty if the size was given.
    linear: bool
    align_corners: bool
    channels_last: bool  # the memory format of every result
    backend: str

    def new_result(self, source: Tensor, size: Sequence[int]) -> Tensor:
        return new_like(source, (*source.shape[:2], *size), self.channels_last)

    def geometry(self, input_shape: Sequence[int]) -> InterpolationGeometry:
        sizes = tuple(input_shape), tuple(self.size), tuple(self.factors)
        return InterpolationGeometry(*sizes, self.linear, self.align_corners)

    def build(self, call: Call, name: str, source: Tensor, input_size: Sequence[int]) -> Tensor:
        geometry = self.geometry((*source.shape[:2], *input_size))
        return call.add([InterpolationPass(name, geometry, source.dtype, self.channels_last)], [source])[0][0]


class _Forward(NamedTuple):
    input: Tensor
    settings: InterpolationSettings

    def fake(self) -> Tensor:
        return self.settings.new_result(self.input, self.settings.size)

    def build(self, call: Call) -> Tensor:
        return self.settings.build(call, "forward", self.input, self.input.shape[2:])

    def composed(self) -> Tensor:
        size, factors, linear, align_corners, *_ = self.settings
        mode = ("trilinear", align_corners) if linear else ("nearest", None)
        factors = [self._factor_for_torch(axis, factor) for axis, factor in enumerate(factors)]
        output: Tensor = F.interpolate(self.input, None if factors else size, factors or None, *mode)
        return output

    def _factor_for_torch(self, axis: int, factor: float) -> float:
        """Drop a fraction that keeps a length, or that nearest doubles. The op ignores it; torch may not."""
        whole = int(factor)
        if factor != whole and whole in ((1,) if self.settings.linear else (1, 2)):
            # The fraction adds an output from this length on. Export can compare it with a size's range.
            min_length = int(1 / (factor - whole))
            min_length += int(min_length * factor) == min_length * whole
            if is_tracing():
                tracing.pin("a fractional scale", [self.input.shape[2 + axis] < min_length])
            if shape_of(self.input)[2 + axis] < min_length:
                return float(whole)
        return factor

    def save(self, output: Tensor) -> Saved:
        return {"input_size": list(self.input.shape[2:]), "settings": self.settings}

    @staticmethod
    def vjp(saved: Any, needs: set[str], grad_output: Tensor) -> Gradients:
        return {"input": interpolate_backward(grad_output, saved.input_size, saved.settings)}

    @staticmethod
    def jvp(saved: Any, tangents: Any) -> Tensor:
        return interpolate(tangents.input, saved.settings)

    def vmap(self, mapped: Mapped) -> Any:
        return mapped.by_sample(self, "input")


class _Backward(NamedTuple):
    grad_output: Tensor
    input_size: list[int]
    settings: InterpolationSettings

    def fake(self) -> Tensor:
        return self.settings.new_result(self.grad_output, self.input_size)

    def build(self, call: Call) -> Tensor:
        return self.settings.build(call, "input_gradient", self.grad_output, self.input_size)

    def save(self, output: Tensor) -> Saved:
        return self._asdict() | {"grad_output": None}

    @staticmethod
    def vjp(saved: Any, needs: set[str], cotangent: Tensor) -> Gradients:
        return {"grad_output": interpolate(cotangent, saved.settings)}

    @staticmethod
    def jvp(saved: Any, tangents: Any) -> Tensor:
        return interpolate_backward(tangents.grad_output, saved.input_size, saved.settings)

    def vmap(self, mapped: Mapped) -> Any:
        return mapped.by_sample(self, "grad_output")


class _Argmax(NamedTuple):
    """Its labels are contiguous, and keep a channel axis of length 1."""

    input: Tensor
    dtype: torch.dtype
    settings: InterpolationSettings

    def fake(self) -> Tensor:
        return self.input.new_empty((self.input.shape[0], 1, *self.settings.size), dtype=self.dtype)

    def build(self, call: Call) -> Tensor:
        geometry, channels_last = self.settings.geometry(self.input.shape), is_channels_last(self.input)
        pass_ = ArgmaxPass("argmax", geometry, self.input.dtype, channels_last, self.dtype)
        return call.add([pass_], [self.input])[0][0]

    def composed(self) -> Tensor:
        return _Forward(self.input, self.settings).composed().argmax(1, keepdim=True).to(self.dtype)

    def vmap(self, mapped: Mapped) -> Any:
        return mapped.by_sample(self, "input")


# torch's gradient is not deterministic, so float64 runs the kernels too.
interpolate = define("interpolate", _Forward, float64_kernels=True)
interpolate_backward = define("interpolate_backward", _Backward, float64_kernels=True)
interpolate_argmax = define("interpolate_argmax", _Argmax, float64_kernels=True)
