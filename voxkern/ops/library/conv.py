"""The convolution ops. They are bilinear, so their derivatives of every order are made of the same ops."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import Axis, ceil_div
from voxkern.kernels.conv.problem import Fusion, is_depthwise
from voxkern.ops import composed
from voxkern.ops.batching import Mapped
from voxkern.ops.define import Gradients, Saved, define
from voxkern.ops.op import Size
from voxkern.ops.tensors import is_channels_last, shape_of
from voxkern.passes.call import Call
from voxkern.passes.conv import GRADIENTS, ConvOperands, ConvPass
from voxkern.portable.formats import new_like
from voxkern.runtime import dispatch

_OPERANDS = ("input", "weight", "bias")


class ConvSettings(NamedTuple):
    """The last arguments of every convolution op."""

    stride: list[int]
    padding: list[int]  # Before and after, for each axis in turn.
    dilation: list[int]
    groups: Size
    padding_mode: str
    channels_last: bool  # The results' layout is an argument, since a compiler may change ambiguous strides.
    backend: str
    time_padding_mode: str | None = None  # It is None unless it differs from `padding_mode`.
    transposed: bool = False  # If set, the other settings describe the convolution that this one transposes.
    upsample: list[int] | None = None  # A layer with a cache never upsamples time.
    height_padding_mode: str | None = None  # It is None unless it differs from `padding_mode`.

    def geometry(
        self, input_shape: Sequence[int], weight_shape: Sequence[int], history: int = 0
    ) -> ConvGeometry:
        batch, _, frames, *plane = input_shape
        window = weight_shape[2:], self.stride, self.dilation, self.padding[::2], self.padding[1::2]
        sizes, upsample = (history + frames, *plane), None if self.upsample is None else tuple(self.upsample)
        axes = tuple(map(Axis, map(operator.mul, sizes, upsample) if upsample else sizes, *window))
        if self.transposed:
            axes = tuple(axis.with_outputs(axis.size) for axis in axes)
        channels = weight_shape[1], weight_shape[0] // self.groups
        modes, rest = (self.padding_mode, self.time_padding_mode), (upsample, self.height_padding_mode)
        return ConvGeometry(batch, self.groups, *channels, axes, *modes, self.transposed, *rest)

    def new_output(self, input: Tensor, weight: Tensor, cache: Tensor | None = None) -> Tensor:
        geometry = self.geometry(input.shape, weight.shape, 0 if cache is None else cache.shape[2])
        return new_like(input, geometry.output_shape, self.channels_last)

    def add_passes(
        self, call: Call, names: Iterable[str], operands: ConvOperands, **options: Any
    ) -> list[list[Tensor]]:
        """Plan these passes. `options` are the fields of their `Fusion` that the operands do not show."""
        (input, *_), (filters, channels, *kernel) = operands.inputs, operands.weight.shape
        options |= {name: getattr(operands, name) is not None for name in ("bias", "affine", "residual")}
        fusion = Fusion(cache=0 if operands.cache is None else operands.cache.shape[2], **options)
        channels -= fusion.coords.channels if fusion.coords else 0
        geometry = self.geometry(input.shape, (filters, channels, *kernel), fusion.cache)
        tf32 = call.target is not None and call.settings.conv_uses_tf32(input.dtype, call.target.gpu)
        formats = input.dtype, tf32 and not is_depthwise(geometry), is_channels_last(input)
        passes = [ConvPass(name, geometry, *formats, self.channels_last, fusion) for name in names]
        return call.add(passes, operands.flatten())

    def add_forward(self, call: Call, operands: ConvOperands, **options: Any) -> list[Tensor]:
        return self.add_passes(call, ["forward"], operands, **options)[0]

    def flops(self, input: Tensor, weight: Tensor, output: Tensor) -> int:
        return 2 * (input if self.transposed else output).numel() * math.prod(weight.shape[1:])

    def with_time_padding(self, before: int, after: int) -> Self:
        return self._replace(padding=[before, after, *self.padding[2:]])

    def with_group_each(self, mapped: Mapped) -> Self:
        if mapped.size == 0:
            raise NotImplementedError("vmap over convolutions' weights or their gradients must not be empty")
        return self._replace(groups=self.groups * mapped.size)


def _vmap_forward(call: "_Conv | _Cached", mapped: Mapped, *data: str) -> Any:
    """Map over inputs by joining them to the batch. Map over weights by making each a group."""
    if not mapped.has("weight", "bias"):
        return mapped.by_sample(call, *data)
    joined = mapped.joined(1, *data) | mapped.joined(0, "weight", "bias")
    grouped = call._replace(**joined, settings=call.settings.with_group_each(mapped))
    return mapped.parted(mapped.call(grouped), 1)


def gradients(
    needs: set[str], grad_output: Tensor, input: Tensor, weight: Tensor, settings: ConvSettings
) -> dict[str, Any]:
    """Return the gradients of "input", "weight" and "bias", as far as they are among `needs`."""
    found = conv3d_backward(grad_output, input, weight, [name in needs for name in _OPERANDS], settings)
    return {name: gradient for name, gradient in zip(_OPERANDS, found, strict=True) if name in needs}


def cached_gradients(
    needs: set[str],
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    history: Tensor,
    settings: ConvSettings,
) -> dict[str, Any]:
    """Return `gradients`, and that of "history". The op is the sum of two plain ones, on their own frames."""
    if dispatch.is_surely_torch(settings.backend, weight.device):
        # The torch fallback would pad each of the two with a copy.
        whole, needs = torch.cat([history, input], 2), needs | {"input"} if "history" in needs else needs
        found = gradients(needs, grad_output, whole, weight, settings)
        if "input" in found:
            found["history"], found["input"] = found["input"].split([history.shape[2], input.shape[2]], 2)
        return found
    time = settings.geometry(history.shape, weight.shape).axes[0]
    start = time.before + time.size  # The input's first frame.
    found = gradients(needs, grad_output, input, weight, settings.with_time_padding(start, 0))
    if early_needs := needs & {"weight"} | ({"input"} if "history" in needs else set()):
        frames = torch.sym_min(ceil_div(start, time.stride), grad_output.shape[2])  # These read the cache.
        padded = settings.with_time_padding(time.before, (frames - 1) * time.stride + time.span - start)
        early = gradients(early_needs, grad_output.narrow(2, 0, frames), history, weight, padded)
        found["history"] = early.get("input")
        if "weight" in needs:
            found["weight"] = found["weight"] + early["weight"]
    return found


class _Conv(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    settings: ConvSettings

    def fake(self) -> Tensor:
        return self.settings.new_output(self.input, self.weight)

    def build(self, call: Call) -> Tensor:
        return self.settings.add_forward(call, ConvOperands([self.input], self.weight, self.bias))[0]

    def composed(self) -> Tensor:
        geometry = self.settings.geometry(shape_of(self.input), shape_of(self.weight))
        return composed.conv(self.input, self.weight, self.bias, geometry)

    def save(self, output: Tensor) -> Saved:
        return {"input": self.input, "weight": self.weight, "settings": self.settings}

    @staticmethod
    def vjp(saved: Any, needs: set[str], grad_output: Tensor) -> Gradients:
        return gradients(needs, grad_output, saved.input, saved.weight, saved.settings)

    @staticmethod
    def jvp(saved: Any, tangents: Any) -> Tensor:
        from_input = conv3d(tangents.input, saved.weight, tangents.bias, saved.settings)
        return from_input + conv3d(saved.input, tangents.weight, None, saved.settings)

    def vmap(self, mapped: Mapped) -> Any:
        return _vmap_forward(self, mapped, "input")

    def flops(self, output: Tensor) -> int:
        return self.settings.flops(self.input, self.weight, output)


class _Backward(NamedTuple):
    """The three gradients are one op, so that they share one repacked output gradient."""

    grad_output: Tensor
    input: Tensor
    weight: Tensor
    wanted: list[bool]  # A gradient that is not wanted has no elements.
    settings: ConvSettings

    def fake(self) -> tuple[Tensor, ...]:
        shapes = self.input.shape, self.weight.shape, self.grad_output.shape[1:2]
        kept = [shape if wanted else (0,) for shape, wanted in zip(shapes, self.wanted, strict=True)]
        return tuple(new_like(self.input, shape, self.settings.channels_last) for shape in kept)

    def build(self, call: Call) -> tuple[Tensor, ...]:
        grad_output, input, weight, wanted, settings = self
        operands = ConvOperands([input], weight, grad_output=grad_output)
        found = settings.add_passes(call, itertools.compress(GRADIENTS, wanted), operands)
        return call.with_absent((gradient for (gradient,) in found), wanted)

    def save(self, results: Any) -> Saved:
        return self._asdict()

    @staticmethod
    def vjp(saved: Any, needs: set[str], *cotangents: Tensor | None) -> Gradients:
        input, weight, settings = saved.input, saved.weight, saved.settings
        d_input, d_weight, d_bias = (cotangents[at] if saved.wanted[at] else None for at in range(3))
        terms, found = [], {}
        if d_input is not None and "grad_output" in needs:
            terms.append(conv3d(d_input, weight, None, settings))
        if d_weight is not None and "grad_output" in needs:
            terms.append(conv3d(input, d_weight, None, settings))
        if d_bias is not None:
            terms.append(d_bias.view(-1, 1, 1, 1).expand_as(saved.grad_output))
        # The input gradient depends on the weight, and the weight gradient on the input.
        partners = {"input": d_weight, "weight": d_input}
        if crossed := {name for name in needs if partners.get(name) is not None}:
            operands = input if d_input is None else d_input, weight if d_weight is None else d_weight
            found = gradients(crossed, saved.grad_output, *operands, settings)
        return found | {"grad_output": sum(terms[1:], terms[0]) if terms else None}

    @staticmethod
    def jvp(saved: Any, tangents: Any) -> tuple[Tensor, ...]:
        wanted, settings = saved.wanted, saved.settings
        direct = conv3d_backward(tangents.grad_output, saved.input, saved.weight, wanted, settings)
        crossed = conv3d_backward(
            saved.grad_output, tangents.input, tangents.weight, [*wanted[:2], False], settings
        )
        return direct[0] + crossed[0], direct[1] + crossed[1], direct[2]

    def vmap(self, mapped: Mapped) -> Any:
        if not (mapped.has("weight") or any(self.wanted[1:])):
            return mapped.by_sample(self, "input", "grad_output")
        joined = mapped.joined(1, "input", "grad_output") | mapped.joined(0, "weight")
        found = mapped.call(self._replace(**joined, settings=self.settings.with_group_each(mapped)))
        return tuple(zip(*map(mapped.parted, found, (1, 0, 0)), strict=True))

    def flops(self, results: Any) -> int:
        return self.settings.flops(self.input, self.weight, self.grad_output) * sum(self.wanted[:2])


class _Cached(NamedTuple):
    """The convolution of the cache, `history`, followed by `input`. Any padding of time is leading zeros."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    history: Tensor
    settings: ConvSettings

    def fake(self) -> Tensor:
        return self.settings.new_output(self.input, self.weight, self.history)

    def build(self, call: Call) -> Tensor:
        return self.settings.add_forward(call, ConvOperands([self.input], *self[1:4]))[0]

    def composed(self) -> Tensor:
        whole = torch.cat([self.history, self.input], 2)
        return _Conv(whole, self.weight, self.bias, self.settings).composed()

    def save(self, output: Tensor) -> Saved:
        return self._asdict() | {"bias": None}

    @staticmethod
    def vjp(saved: Any, needs: set[str], grad_output: Tensor) -> Gradients:
        return cached_gradients(needs, grad_output, saved.input, saved.weight, saved.history, saved.settings)

    @staticmethod
    def jvp(saved: Any, tangents: Any) -> Tensor:
        from_data = continued_conv3d(tangents.input, saved.weight, None, tangents.history, saved.settings)
        return from_data + continued_conv3d(
            saved.input, tangents.weight, tangents.bias, saved.history, saved.settings
        )

    def vmap(self, mapped: Mapped) -> Any:
        return _vmap_forward(self, mapped, "input", "history")

    def flops(self, output: Tensor) -> int:
        return self.settings.flops(self.input, self.weight, output)


conv3d = define("conv3d", _Conv)
conv3d_backward = define("conv3d_backward", _Backward, results=3)
continued_conv3d = define("continued_conv3d", _Cached)
