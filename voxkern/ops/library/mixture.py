"""A similarity and a MEX over all of its templates, as one op that saves only its operands."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.ops import derived
from voxkern.ops.batching import Mapped
from voxkern.ops.define import Gradients, Saved, define
from voxkern.ops.library.simnets import PatchSettings, simnet, simnet_backward
from voxkern.passes.call import Call
from voxkern.passes.mixture import MixturePass
from voxkern.portable.formats import new_like
from voxkern.portable.simnets.mixture import Pieces
from voxkern.portable.simnets.statistics import Statistics, kept_planes


class MixtureOperands(NamedTuple):
    input: Tensor
    templates: Tensor  # This and the weights have a unit axis in front.
    weights: Tensor
    offsets: Tensor
    epsilon: Tensor


class Mixing(NamedTuple):
    """The fields of the MEX's `PatchSettings` that differ from the similarity's."""

    mex_region: list[int]
    mex_periodic: list[bool]
    mex_name: str
    mex_normalised: bool

    def settings(self, similarity: PatchSettings) -> PatchSettings:
        axes = len(self.mex_region)
        fields = self.mex_region, self.mex_periodic, self.mex_name, self.mex_normalised
        return PatchSettings([1] * axes, [0, 0] * axes, *fields, 0.0, False, 0.0, 0, *similarity[10:])


_NAMES = MixtureOperands._fields


def _composition(mixing: Mixing, settings: PatchSettings) -> Any:
    def run(input: Tensor, templates: Tensor, weights: Tensor, offsets: Tensor, epsilon: Tensor) -> Tensor:
        similarities = settings.composed(input.to(epsilon.dtype), templates, weights)
        return mixing.settings(settings).composed(similarities, offsets, epsilon).to(input.dtype)

    return run


def _pass_of(
    operands: MixtureOperands, mixing: Mixing, settings: PatchSettings, call: Call | None
) -> MixturePass:
    similarity = settings.pass_of("forward", operands.input, operands.templates, call)
    shape = similarity.geometry.output_shape
    stand_in = torch.empty((), dtype=operands.input.dtype, device="meta").expand(shape)
    mex = mixing.settings(settings).pass_of("forward", stand_in, operands.offsets, call)
    return MixturePass(similarity, mex)


class _Forward(NamedTuple):
    operands: MixtureOperands
    mixing: Mixing
    settings: PatchSettings

    def fake(self) -> Tensor:
        (input, templates, _, offsets, _), _, settings = self
        batch, _, *spatial = settings.geometry(input, templates).output_shape
        return new_like(input, (batch, offsets.shape[1], *spatial), settings.channels_last)

    def build(self, call: Call) -> Tensor:
        return call.add([_pass_of(*self, call)], self.operands)[0][0]

    def composed(self) -> Any:
        return _composition(self.mixing, self.settings)(*self.operands)

    def save(self, output: Tensor) -> Saved:
        return self.operands._asdict() | {"mixing": self.mixing, "settings": self.settings}

    @staticmethod
    def vjp(saved: Any, needs: set[str], grad_output: Tensor) -> Gradients:
        operands = MixtureOperands(*(getattr(saved, name) for name in _NAMES))
        wanted = [name in needs for name in _NAMES]
        gradients = similarity_mex_backward(grad_output, operands, wanted, saved.mixing, saved.settings)
        return dict(zip(_NAMES, gradients, strict=True))

    @staticmethod
    def jvp(saved: Any, tangents: Any) -> Any:
        return derived.tangent(_composition(saved.mixing, saved.settings), _NAMES, saved, tangents)

    def vmap(self, mapped: Mapped) -> Any:
        if mapped.has(*_NAMES[1:]):
            return None
        joined = self.operands._replace(**mapped.joined(0, "input"))
        return mapped.parted(mapped.call(self._replace(operands=joined)), 0, mapped.batch("input"))


class _Backward(NamedTuple):
    """The backward op. It recomputes the similarity map in pieces, and runs each layer's backward."""

    grad_output: Tensor
    operands: MixtureOperands
    wanted: list[bool]  # a gradient that is not wanted has no elements
    mixing: Mixing
    settings: PatchSettings

    def fake(self) -> tuple[Tensor, ...]:
        return tuple(
            new_like(tensor, tensor.shape if wanted else (0,), i == 0 and self.settings.channels_last)
            for i, (tensor, wanted) in enumerate(zip(self.operands, self.wanted, strict=True))
        )

    def build(self, call: Call) -> tuple[Tensor, ...]:
        results = tuple(map(call.plan.empty_like, self.fake()))
        call.plan.call(_Backward._in_pieces, self, returns=results)
        return results

    def _in_pieces(self) -> list[Tensor]:
        grad_output, operands, wanted, mixing, settings = self
        geometry = _pass_of(operands, mixing, settings, None).geometry
        pieces = Pieces(operands.input, operands.offsets, geometry, settings.outside)
        tables = [tensor.to(pieces.dtype) for tensor in operands[1:3]]
        unpadded = settings._replace(padding=[0] * len(settings.padding))
        sums = list(map(torch.zeros_like, (pieces.padded, *tables, pieces.offsets, operands.epsilon)))
        mex_wanted, mex_settings = [any(wanted[:3]), *wanted[3:]], mixing.settings(settings)
        for piece, x, offsets in pieces:
            similarities, similarity_vjp = _with_backward([x, *tables], wanted[:3], unpadded)
            _, mex_vjp = _with_backward([similarities, offsets, operands.epsilon], mex_wanted, mex_settings)
            d_map, *mex_gradients = mex_vjp(grad_output[piece.outputs].to(pieces.dtype))
            gradients = [*(similarity_vjp(d_map) if any(wanted[:3]) else [d_map] * 3), *mex_gradients]
            indices: Any = piece.inputs, ..., ..., piece.groups, ...
            for total, index, gradient, is_wanted in zip(sums, indices, gradients, wanted, strict=True):
                if is_wanted:
                    total[index].add_(gradient.view(total[index].shape))
        sums[0], sums[3] = pieces.unpadded(sums[0]), sums[3].reshape(operands.offsets.shape)
        return [
            total if is_wanted else total.new_empty(0) for total, is_wanted in zip(sums, wanted, strict=True)
        ]

    def save(self, results: Any) -> Saved:
        return self._asdict() | self.operands._asdict() | {"operands": None}

    @staticmethod
    def vjp(saved: Any, needs: set[str], *gradients: Tensor | None) -> Gradients:
        function = _composition(saved.mixing, saved.settings)
        return derived.second_gradients(function, _NAMES, saved, needs, gradients)

    @staticmethod
    def jvp(saved: Any, tangents: Any) -> Any:
        return derived.gradient_tangents(_composition(saved.mixing, saved.settings), _NAMES, saved, tangents)


def _with_backward(operands: Sequence[Tensor], wanted: list[bool], settings: PatchSettings) -> Any:
    """Return one layer's output, and a function that maps its gradient to the operands' gradients."""
    input, anchors, gains = (tensor.detach() for tensor in operands)
    planes = kept_planes(settings.geometry(input, anchors), settings.formula, wanted)
    settings = settings._replace(planes=planes)
    output, *kept = simnet(input, anchors, gains, settings)
    return output, lambda dy: simnet_backward(
        dy.detach(), input, anchors, gains, Statistics(*kept), wanted, settings
    )


similarity_mex = define("similarity_mex", _Forward, float64_kernels=True)
similarity_mex_backward = define(
    "similarity_mex_backward", _Backward, results=len(_NAMES), float64_kernels=True
)
