"""The coordinate ops. The gradients of the input and of its own weights are a plain convolution's."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern._errors import ArgumentError
from voxkern.geometry.coords import Coords
from voxkern.ops import composed
from voxkern.ops.batching import Mapped
from voxkern.ops.define import Gradients, Saved, define
from voxkern.ops.library.conv import ConvSettings, conv3d, gradients
from voxkern.ops.tensors import is_channels_last, shape_of
from voxkern.passes.call import Call
from voxkern.passes.conv import ConvOperands
from voxkern.passes.coords import AddCoords, CoordGradient
from voxkern.portable.formats import new_like


def refuse_gradient(extent_requires_one: bool) -> None:
    """Raise if the extent needs a gradient. Backward passes call this too, since vmap hides it earlier."""
    if extent_requires_one:
        raise ArgumentError("extent has no gradient, but requires one: pass extent.detach()")


def _by_sample(call: "_Add | _Conv", mapped: Mapped) -> Any:
    """Join the mapped dim to the batch. An extent that the samples do not share is expanded to match."""
    if call.extent is not None and (mapped.has("extent") or call.extent.shape[0] != 1):
        extent = mapped.leading("extent").expand(-1, mapped.batch("input"), -1, -1)
        call = call._replace(extent=extent.flatten(0, 1))
    return mapped.by_sample(call, "input")


class _Add(NamedTuple):
    input: Tensor
    extent: Tensor | None
    coords: Coords
    channels_last: bool
    backend: str

    @property
    def shape(self) -> tuple[int, ...]:
        batch, channels, *size = self.input.shape
        return batch, channels + self.coords.channels, *size

    def fake(self) -> Tensor:
        return new_like(self.input, self.shape, self.channels_last)

    def build(self, call: Call) -> Tensor:
        pass_ = AddCoords(self.shape, self.coords, self.input.dtype, self.channels_last)
        return call.add([pass_], (self.input, call.plan.contiguous(self.extent)))[0][0]

    def composed(self) -> Tensor:
        return composed.add_coords(self.input, self.extent, self.coords)

    def save(self, output: Tensor) -> Saved:
        return {"added": self.coords.channels}

    @staticmethod
    def vjp(saved: Any, needs: set[str], grad_output: Tensor) -> Gradients:
        refuse_gradient("extent" in needs)
        return {"input": grad_output[:, : -saved.added]}

    @staticmethod
    def jvp(saved: Any, tangents: Any) -> Tensor:
        return torch.nn.functional.pad(tangents.input, (0, 0) * 3 + (0, saved.added))

    def vmap(self, mapped: Mapped) -> Any:
        return _by_sample(self, mapped)


class _Conv(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    extent: Tensor | None
    coords: Coords
    settings: ConvSettings

    def fake(self) -> Tensor:
        return self.settings.new_output(self.input, self.weight)

    def build(self, call: Call) -> Tensor:
        extent = call.plan.contiguous(self.extent)
        operands = ConvOperands([self.input], self.weight, self.bias, extent=extent)
        return self.settings.add_forward(call, operands, coords=self.coords)[0]

    def composed(self) -> Tensor:
        input = composed.add_coords(self.input, self.extent, self.coords)
        geometry = self.settings.geometry(shape_of(input), shape_of(self.weight))
        return composed.conv(input, self.weight, self.bias, geometry)

    def save(self, output: Tensor) -> Saved:
        return self._asdict() | {"bias": None}

    @staticmethod
    def vjp(saved: Any, needs: set[str], grad_output: Tensor) -> Gradients:
        refuse_gradient("extent" in needs)
        (_, channels, *size), kernel = saved.input.shape, list(saved.weight.shape[2:])
        # The bias gradient comes with that of the coordinates' weights, at no cost.
        plain_needs = needs - {"bias"} if "weight" in needs else needs
        found = gradients(plain_needs, grad_output, saved.input, saved.weight[:, :channels], saved.settings)
        if "weight" in needs:
            added = coordinate_gradient(grad_output, saved.extent, saved.coords, size, kernel, saved.settings)
            taps = added[:, :-1].reshape(added.shape[0], -1, *kernel)
            found["weight"] = torch.cat([found["weight"], taps], 1)
            found["bias"] = added[:, -1]
        return found

    @staticmethod
    def jvp(saved: Any, tangents: Any) -> Tensor:
        from_input = conv3d(tangents.input, saved.weight[:, : saved.input.shape[1]], None, saved.settings)
        return from_input + coord_conv(
            saved.input, tangents.weight, tangents.bias, saved.extent, saved.coords, saved.settings
        )

    def vmap(self, mapped: Mapped) -> Any:
        return None if mapped.has("weight", "bias") else _by_sample(self, mapped)

    def flops(self, output: Tensor) -> int:
        """Count the input's own channels, since the coordinates take no products."""
        return 2 * output.numel() * self.input.shape[1] * math.prod(self.weight.shape[2:])


class _Gradient(NamedTuple):
    """The op returns, for each filter, the gradients of its coordinate taps and then of its bias."""

    grad_output: Tensor
    extent: Tensor | None
    coords: Coords
    size: list[int]  # The input's.
    kernel: list[int]
    settings: ConvSettings

    def fake(self) -> Tensor:
        columns = self.coords.channels * math.prod(self.kernel) + 1
        return self.grad_output.new_empty(self.grad_output.shape[1], columns)

    def build(self, call: Call) -> Tensor:
        grad_output, extent, coords, size, kernel, settings = self
        batch, filters = grad_output.shape[:2]
        geometry = settings.geometry((batch, 1, *size), (filters, 1, *kernel))
        pass_ = CoordGradient(geometry, grad_output.dtype, is_channels_last(grad_output), coords)
        return call.add([pass_], (grad_output, call.plan.contiguous(extent)))[0][0]

    def save(self, output: Tensor) -> Saved:
        return self._asdict() | {"grad_output": None, "batch": self.grad_output.shape[0]}

    @staticmethod
    def vjp(saved: Any, needs: set[str], cotangent: Tensor) -> Gradients:
        """Compute the coordinates' term of a convolution, which is all of it for an input of zeros."""
        taps, bias = cotangent[:, :-1].unflatten(1, (-1, *saved.kernel)), cotangent[:, -1]
        weight = torch.nn.functional.pad(taps, (0, 0) * 3 + (1, 0))
        zeros = torch.zeros(saved.batch, 1, *saved.size, dtype=cotangent.dtype, device=cotangent.device)
        return {"grad_output": coord_conv(zeros, weight, bias, saved.extent, saved.coords, saved.settings)}

    @staticmethod
    def jvp(saved: Any, tangents: Any) -> Tensor:
        return coordinate_gradient(
            tangents.grad_output, saved.extent, saved.coords, saved.size, saved.kernel, saved.settings
        )

    def vmap(self, mapped: Mapped) -> Any:
        """Join the mapped dim to the filters, whose gradients are independent."""
        if mapped.has("extent") or mapped.size == 0:
            return None
        return mapped.parted(mapped.call(self._replace(**mapped.joined(1, "grad_output"))), 0)


add_coords = define("add_coords", _Add)
coord_conv = define("coord_conv", _Conv)
coordinate_gradient = define("coordinate_gradient", _Gradient)
