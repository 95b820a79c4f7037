"""The pooling ops. `winners`, the second result of `max_pool`, is the argmax: see `portable/argmax.py`.

Average pooling and its backward op are each other's transposes. Given the argmax, max pooling is linear too:
it selects those elements, and its backward op is the transpose. This gives derivatives of every order.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.geometry.pool import PoolGeometry
from voxkern.geometry.window import Axis
from voxkern.ops import composed
from voxkern.ops.batching import Mapped
from voxkern.ops.define import Gradients, Saved, define
from voxkern.ops.op import Size
from voxkern.ops.tensors import shape_of
from voxkern.passes.call import Call
from voxkern.passes.pool import PoolPass
from voxkern.portable.argmax import select, tap_dtype
from voxkern.portable.formats import new_like


class PoolSettings(NamedTuple):
    """The trailing arguments of every op."""

    kernel: list[int]
    stride: list[int]
    padding: list[int]  # before and after, for each axis in turn
    dilation: list[int]
    ceil_mode: bool
    count_include_pad: bool
    divisor_override: Size | None
    channels_last: bool  # the memory format of every result
    backend: str

    def geometry(self, input_shape: Sequence[int]) -> PoolGeometry:
        batch, channels, *size = input_shape
        axes = map(Axis, size, self.kernel, self.stride, self.dilation, self.padding[::2], self.padding[1::2])
        return PoolGeometry(
            batch, channels, tuple(axes), self.ceil_mode, self.count_include_pad, self.divisor_override
        )

    def new_output(self, input: Tensor) -> Tensor:
        return new_like(input, self.geometry(input.shape).output_shape, self.channels_last)

    def build(
        self,
        call: Call,
        name: str,
        is_max: bool,
        shape: Sequence[int],
        argmax: torch.dtype | None,
        *operands: Any,
    ) -> list[Tensor]:
        pass_ = PoolPass(name, is_max, self.geometry(shape), operands[0].dtype, argmax, self.channels_last)
        return call.add([pass_], operands)[0]


def _vmap_backward(call: "_MaxBackward | _AvgBackward", mapped: Mapped) -> Any:
    shape = [mapped.size * mapped.batch("grad_output"), *call.input_shape[1:]]
    return mapped.by_sample(call._replace(input_shape=shape), *mapped.operands)


class _Max(NamedTuple):
    input: Tensor
    winners_dtype: torch.dtype | None  # With None, the argmax is empty.
    settings: PoolSettings

    def fake(self) -> tuple[Tensor, Tensor]:
        output = self.settings.new_output(self.input)
        if self.winners_dtype is None:
            return output, output.new_empty(0, dtype=torch.uint8)
        return output, output.new_empty_strided(output.shape, output.stride(), dtype=self.winners_dtype)

    def build(self, call: Call) -> tuple[Tensor, Tensor]:
        input, dtype, settings = self
        output, *argmax = settings.build(call, "forward", True, input.shape, dtype, input)
        return output, argmax[0] if argmax else call.absent(torch.uint8)

    def composed(self) -> tuple[Tensor, Tensor | None]:
        geometry = self.settings.geometry(shape_of(self.input))
        return composed.max_pool(self.input, geometry, self.winners_dtype == torch.int64)

    def save(self, results: tuple[Tensor, Tensor]) -> Saved:
        # A program exported for inference keeps no argmax, but may still be trained.
        source = {"winners": results[1]} if self.winners_dtype else {"winners": None, "input": self.input}
        return {"input_shape": list(self.input.shape), "settings": self.settings, **source}

    @staticmethod
    def vjp(saved: Any, needs: set[str], grad_output: Tensor) -> Gradients:
        return {"input": max_pool_backward(grad_output, _argmax(saved), saved.input_shape, saved.settings)}

    @staticmethod
    def jvp(saved: Any, tangents: Any) -> Tensor:
        return select(tangents.input, _argmax(saved), saved.settings.geometry(saved.input_shape))

    def vmap(self, mapped: Mapped) -> Any:
        return mapped.by_sample(self, "input")


def _argmax(saved: Any) -> Any:
    if saved.winners is not None:
        return saved.winners
    return max_pool(saved.input.detach(), tap_dtype(math.prod(saved.settings.kernel)), saved.settings)[1]


class _MaxBackward(NamedTuple):
    grad_output: Tensor
    winners: Tensor
    input_shape: list[int]
    settings: PoolSettings

    def fake(self) -> Tensor:
        return new_like(self.grad_output, self.input_shape, self.settings.channels_last)

    def build(self, call: Call) -> Tensor:
        dy, argmax, input_shape, settings = self
        return settings.build(call, "input_gradient", True, input_shape, argmax.dtype, dy, argmax)[0]

    def save(self, output: Tensor) -> Saved:
        return self._asdict() | {"grad_output": None}

    @staticmethod
    def vjp(saved: Any, needs: set[str], cotangent: Tensor) -> Gradients:
        return {"grad_output": select(cotangent, saved.winners, saved.settings.geometry(saved.input_shape))}

    @staticmethod
    def jvp(saved: Any, tangents: Any) -> Tensor:
        return max_pool_backward(tangents.grad_output, saved.winners, saved.input_shape, saved.settings)

    def vmap(self, mapped: Mapped) -> Any:
        return _vmap_backward(self, mapped)


class _Avg(NamedTuple):
    input: Tensor
    settings: PoolSettings

    def fake(self) -> Tensor:
        return self.settings.new_output(self.input)

    def build(self, call: Call) -> Tensor:
        return self.settings.build(call, "forward", False, self.input.shape, None, self.input)[0]

    def composed(self) -> Tensor:
        return composed.avg_pool(self.input, self.settings.geometry(shape_of(self.input)))

    def save(self, output: Tensor) -> Saved:
        return {"input_shape": list(self.input.shape), "settings": self.settings}

    @staticmethod
    def vjp(saved: Any, needs: set[str], grad_output: Tensor) -> Gradients:
        return {"input": avg_pool_backward(grad_output, saved.input_shape, saved.settings)}

    @staticmethod
    def jvp(saved: Any, tangents: Any) -> Tensor:
        return avg_pool(tangents.input, saved.settings)

    def vmap(self, mapped: Mapped) -> Any:
        return mapped.by_sample(self, "input")


class _AvgBackward(NamedTuple):
    grad_output: Tensor
    input_shape: list[int]
    settings: PoolSettings

    def fake(self) -> Tensor:
        return new_like(self.grad_output, self.input_shape, self.settings.channels_last)

    def build(self, call: Call) -> Tensor:
        dy, input_shape, settings = self
        return settings.build(call, "input_gradient", False, input_shape, None, dy, None)[0]

    def save(self, output: Tensor) -> Saved:
        return self._asdict() | {"grad_output": None}

    @staticmethod
    def vjp(saved: Any, needs: set[str], cotangent: Tensor) -> Gradients:
        return {"grad_output": avg_pool(cotangent, saved.settings)}

    @staticmethod
    def jvp(saved: Any, tangents: Any) -> Tensor:
        return avg_pool_backward(tangents.grad_output, saved.input_shape, saved.settings)

    def vmap(self, mapped: Mapped) -> Any:
        return _vmap_backward(self, mapped)


max_pool = define("max_pool", _Max, extras=1)
max_pool_backward = define("max_pool_backward", _MaxBackward)
avg_pool = define("avg_pool", _Avg)
avg_pool_backward = define("avg_pool_backward", _AvgBackward)
