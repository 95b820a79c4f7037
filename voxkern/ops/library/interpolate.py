"""The interpolation ops. Each is linear and the other's transpose, which gives derivatives of every order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from voxkern.geometry.interpolate import InterpolationGeometry
from voxkern.ops.batching import Mapped
from voxkern.ops.define import Gradients, Saved, define
from voxkern.passes.call import Call
from voxkern.passes.interpolate import InterpolationPass
from voxkern.portable.formats import new_like


class InterpolationSettings(NamedTuple):
    """The last arguments of both ops."""

    size: list[int]  # of the output
    factors: list[float]  # empty if the size was given
    linear: bool
    align_corners: bool
    channels_last: bool  # of every result
    backend: str

    def new_result(self, source: Tensor, size: Sequence[int]) -> Tensor:
        return new_like(source, (*source.shape[:2], *size), self.channels_last)

    def run(self, name: str, source: Tensor, input_size: Sequence[int]) -> Tensor:
        title = "interpolate" if name == "forward" else "interpolate backward"
        # torch's gradient is not deterministic, so float64 runs the kernel too.
        call = Call(title, [source], self.backend, [*input_size], *self, float64_kernels=True)
        if found := call.replay():
            return found[0][0]
        sizes = (*source.shape[:2], *input_size), tuple(self.size), tuple(self.factors)
        geometry = InterpolationGeometry(*sizes, self.linear, self.align_corners)
        return call.run([InterpolationPass(name, geometry, source.dtype, self.channels_last)])[0][0]


class _Forward(NamedTuple):
    input: Tensor
    settings: InterpolationSettings

    def fake(self) -> Tensor:
        return self.settings.new_result(self.input, self.settings.size)

    def run(self) -> Tensor:
        return self.settings.run("forward", self.input, self.input.shape[2:])

    def composed(self) -> Tensor:
        size, factors, linear, align_corners, *_ = self.settings
        mode = ("trilinear", align_corners) if linear else ("nearest", None)
        output: Tensor = F.interpolate(self.input, None if factors else size, factors or None, *mode)
        return output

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

    def run(self) -> Tensor:
        return self.settings.run("input_gradient", self.grad_output, self.input_size)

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


interpolate = define("interpolate", _Forward)
interpolate_backward = define("interpolate_backward", _Backward)
