"""The forward and backward ops that MEX and similarity share. Higher derivatives use torch's ops."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern import _torch
from voxkern.geometry.formula import Formula
from voxkern.geometry.simnets import PatchGeometry, Regions
from voxkern.geometry.window import Axis
from voxkern.ops import composed, derived
from voxkern.ops.batching import Mapped
from voxkern.ops.define import Gradients, Saved, define
from voxkern.ops.tensors import is_channels_last
from voxkern.passes.call import Call
from voxkern.passes.simnets import PatchPass, precision_for
from voxkern.portable.formats import new_like
from voxkern.portable.simnets.statistics import Statistics, kept_planes, new_statistics
from voxkern.runtime import dispatch

_OPERANDS = ("input", "anchors", "gains")


class PatchSettings(NamedTuple):
    """The trailing arguments of both ops."""

    stride: list[int]
    padding: list[int]  # before and after, for each axis in turn
    region: list[int]
    periodic: list[bool]
    name: str  # This and the next four are the formula.
    normalised: bool
    outside: float
    skips_nan: bool
    fudge: float
    planes: int  # how many per-output statistics the forward op keeps
    channels_last: bool
    backend: str
    # Whether the statistics' shapes show which back end ordered them. Older stored graphs assert flat shapes.
    shows_order: bool = False

    @property
    def formula(self) -> Formula:
        return Formula(self.name, self.normalised, self.outside, self.skips_nan, self.fudge)

    def geometry(self, input: Tensor, anchors: Tensor) -> PatchGeometry:
        sizes, taps, padding = input.shape[1:], anchors.shape[2:], self.padding
        axes = map(Axis, sizes, taps, self.stride, [1] * len(sizes), padding[::2], padding[1::2])
        regions = map(Regions, self.region, self.periodic)
        return PatchGeometry(input.shape[0], anchors.shape[1], tuple(axes), tuple(regions))

    def composed(self, input: Tensor, anchors: Tensor, gains: Tensor) -> Tensor:
        with _torch.as_numbers():
            geometry = self.geometry(input, anchors)
        return composed.simnet(input, anchors, gains, geometry, self.formula)

    def as_columns(self, device: torch.device) -> bool:
        return self.shows_order and dispatch.is_surely_torch(self.backend, device)

    def build(self, call: Call, names: list[str], *operands: Tensor) -> list[list[Tensor]]:
        return call.add([self.pass_of(name, operands[0], operands[1], call) for name in names], operands)

    def pass_of(self, name: str, input: Tensor, anchors: Tensor, call: Call | None) -> PatchPass:
        layer, precision = (self.geometry(input, anchors), self.formula, input.dtype), None
        if call and call.target:
            precision = precision_for(*layer, call.target.gpu, call.settings.matmul_precision == "tf32")
        formats = (
            is_channels_last(input),
            self.channels_last,
            self.planes,
            self.as_columns(call.device if call else input.device),
        )
        return PatchPass(name, layer[0], self.formula, input.dtype, precision, *formats)


class _Forward(NamedTuple):
    """The forward op. It returns the output, then the statistics."""

    input: Tensor
    anchors: Tensor
    gains: Tensor
    settings: PatchSettings

    def fake(self) -> tuple[Tensor, ...]:
        input, anchors, _, settings = self
        geometry = settings.geometry(input, anchors)
        output = new_like(input, geometry.output_shape, settings.channels_last)
        as_columns = settings.as_columns(input.device)
        return output, *new_statistics(output, geometry, settings.formula, settings.planes, as_columns)

    def build(self, call: Call) -> tuple[Tensor, ...]:
        return tuple(self.settings.build(call, ["forward"], self.input, self.anchors, self.gains)[0])

    def composed(self) -> tuple[Tensor]:
        return (self.settings.composed(self.input, self.anchors, self.gains),)

    def save(self, results: tuple[Tensor, ...]) -> Saved:
        return self._asdict() | Statistics(*results[1:])._asdict()

    @staticmethod
    def vjp(saved: Any, needs: set[str], grad_output: Tensor) -> Gradients:
        statistics = Statistics(*(getattr(saved, name) for name in Statistics._fields))
        wanted = [name in needs for name in _OPERANDS]
        gradients = simnet_backward(
            grad_output, saved.input, saved.anchors, saved.gains, statistics, wanted, saved.settings
        )
        return dict(zip(_OPERANDS, gradients, strict=True))

    @staticmethod
    def jvp(saved: Any, tangents: Any) -> Any:
        return derived.tangent(saved.settings.composed, _OPERANDS, saved, tangents)

    def vmap(self, mapped: Mapped) -> Any:
        """Batch the input. Kept statistics rule that out, since they need not be ordered by sample."""
        if mapped.has("anchors", "gains") or self.settings.planes:
            return None
        return mapped.by_sample(self, "input")


class _Backward(NamedTuple):
    grad_output: Tensor
    input: Tensor
    anchors: Tensor
    gains: Tensor
    statistics: Statistics
    wanted: list[bool]  # a gradient that is not wanted has no elements
    settings: PatchSettings

    def fake(self) -> tuple[Tensor, ...]:
        operands, formats = (
            (self.input, self.anchors, self.gains),
            (self.settings.channels_last, False, False),
        )
        return tuple(
            new_like(operand, operand.shape if wanted else (0,), channels_last)
            for operand, wanted, channels_last in zip(operands, self.wanted, formats, strict=True)
        )

    def build(self, call: Call) -> tuple[Tensor, ...]:
        grad_output, input, anchors, gains, statistics, wanted, settings = self
        planes = kept_planes(settings.geometry(input, anchors), settings.formula, wanted)
        # vmap and export can hide from the forward pass that a backward follows. And checkpointing, with its
        # own check off, can pass statistics that it recomputed on the other back end.
        as_columns = settings.as_columns(call.device)
        is_reordered = settings.planes > 0 and (statistics.scale.dim() == 2) != as_columns
        if planes > settings.planes or is_reordered:
            settings = settings._replace(planes=max(planes, settings.planes))
            statistics = Statistics(*_Forward(input, anchors, gains, settings).build(call)[1:])
        is_mex = settings.formula.is_mex
        gains_pass = "epsilon_gradient" if is_mex else "parameter_gradient"
        sources = "input_gradient", "parameter_gradient", gains_pass
        names = list(dict.fromkeys(itertools.compress(sources, wanted)))
        operands = input, anchors, gains, grad_output, *statistics
        results = settings.build(call, names, *operands)
        by_name = {name: gradient for name, (gradient,) in zip(names, results, strict=True)}
        gradients = [by_name.get(name) for name in sources]
        if not is_mex and (both := gradients[1]) is not None:
            gradients[1:] = map(call.plan.copy, both.split(1))  # An op's results must not share memory.
        return tuple(
            gradient if is_wanted and gradient is not None else call.absent(operand.dtype)
            for operand, gradient, is_wanted in zip(operands, gradients, wanted, strict=False)
        )

    def save(self, results: Any) -> Saved:
        return self._asdict() | {"statistics": None}

    @staticmethod
    def vjp(saved: Any, needs: set[str], *gradients: Tensor | None) -> Gradients:
        return derived.second_gradients(saved.settings.composed, _OPERANDS, saved, needs, gradients)

    @staticmethod
    def jvp(saved: Any, tangents: Any) -> Any:
        return derived.gradient_tangents(saved.settings.composed, _OPERANDS, saved, tangents)


def build_with_vjp(
    call: Call, operands: Sequence[Tensor], wanted: list[bool], settings: PatchSettings
) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, ...]]]:
    """Add a layer to another op's plan. Return its output, and a function that adds its backward pass."""
    input, anchors, gains = operands
    planes = kept_planes(settings.geometry(input, anchors), settings.formula, wanted)
    settings = settings._replace(planes=planes)
    output, *kept = _Forward(input, anchors, gains, settings).build(call)
    statistics = Statistics(*kept)
    return output, lambda dy: _Backward(dy, input, anchors, gains, statistics, wanted, settings).build(call)


# The torch fallback would synchronise, so float64 runs the kernels too.
simnet = define("simnet", _Forward, extras=len(Statistics._fields), float64_kernels=True)
simnet_backward = define("simnet_backward", _Backward, results=3, float64_kernels=True)
