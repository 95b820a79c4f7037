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
    templates: Tensor  # this and the weights have a unit axis in front
    weights: Tensor
    offsets: Tensor
    epsilon: Tensor


class Mixing(NamedTuple):
    """What is the MEX's own among its `PatchSettings`."""

    mex_region: list[int]
    mex_periodic: list[bool]
    mex_name: str
    mex_normalised: bool

    def settings(self, similarity: PatchSettings) -> PatchSettings:
        axes = len(self.mex_region)
        own = self.mex_region, self.mex_periodic, self.mex_name, self.mex_normalised
        return PatchSettings([1] * axes, [0, 0] * axes, *own, 0.0, False, 0.0, 0, *similarity[10:])


_NAMES = MixtureOperands._fields


def _composition(mixing: Mixing, settings: PatchSettings) -> Any:
    def run(input: Tensor, templates: Tensor, weights: Tensor, offsets: Tensor, epsilon: Tensor) -> Tensor:
        found = settings.composed(input.to(epsilon.dtype), templates, weights)
        return mixing.settings(settings).composed(found, offsets, epsilon).to(input.dtype)

    return run


def _pass_of(
    operands: MixtureOperands, mixing: Mixing, settings: PatchSettings, call: Call | None
) -> MixturePass:
    similarity = settings.pass_of("forward", operands.input, operands.templates, call)
    stand_in = torch.empty((), dtype=operands.input.dtype, device="meta").expand(
        similarity.geometry.output_shape
    )
    return MixturePass(
        similarity, mixing.settings(settings).pass_of("forward", stand_in, operands.offsets, call)
    )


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
        found = similarity_mex_backward(grad_output, operands, wanted, saved.mixing, saved.settings)
        return dict(zip(_NAMES, found, strict=True))

    @staticmethod
    def jvp(saved: Any, tangents: Any) -> Any:
        return derived.tangent(_composition(saved.mixing, saved.settings), _NAMES, saved, tangents)

    def vmap(self, mapped: Mapped) -> Any:
        if mapped.has(*_NAMES[1:]):
            return None
        joined = self.operands._replace(**mapped.joined(0, "input"))
        return mapped.parted(mapped.call(self._replace(operands=joined)), 0, mapped.batch("input"))


class _Backward(NamedTuple):
    """It makes the similarity map again, a bounded piece at a time, and runs both layers' own gradients."""

    grad_output: Tensor
    operands: MixtureOperands
    wanted: list[bool]  # a gradient that is not wanted has no elements
    mixing: Mixing
    settings: PatchSettings

    def fake(self) -> tuple[Tensor, ...]:
        return tuple(
            new_like(one, one.shape if wanted else (0,), at == 0 and self.settings.channels_last)
            for at, (one, wanted) in enumerate(zip(self.operands, self.wanted, strict=True))
        )

    def build(self, call: Call) -> tuple[Tensor, ...]:
        results = tuple(map(call.plan.empty_like, self.fake()))
        call.plan.call(_Backward._in_pieces, self, returns=results)
        return results

    def _in_pieces(self) -> list[Tensor]:
        grad_output, operands, wanted, mixing, settings = self
        geometry = _pass_of(operands, mixing, settings, None).geometry
        pieces = Pieces(operands.input, operands.offsets, geometry, settings.outside)
        tables = [one.to(pieces.dtype) for one in operands[1:3]]
        unpadded = settings._replace(padding=[0] * len(settings.padding))
        totals = [torch.zeros_like(one) for one in (pieces.padded, *tables, pieces.offsets, operands.epsilon)]
        for piece, x, offsets in pieces:
            found, of_similarity = _with_backward([x, *tables], wanted[:3], unpadded)
            mex = (
                [found, offsets, operands.epsilon],
                [any(wanted[:3]), *wanted[3:]],
                mixing.settings(settings),
            )
            pull, *of_mex = _with_backward(*mex)[1](grad_output[piece.outputs].to(pieces.dtype))
            gradients = [*(of_similarity(pull) if any(wanted[:3]) else [pull] * 3), *of_mex]
            places: Any = piece.inputs, ..., ..., piece.groups, ...
            for total, place, gradient, is_wanted in zip(totals, places, gradients, wanted, strict=True):
                if is_wanted:
                    total[place].add_(gradient.view(total[place].shape))
        totals[0], totals[3] = pieces.unpadded(totals[0]), totals[3].reshape(operands.offsets.shape)
        return [
            total if is_wanted else total.new_empty(0)
            for total, is_wanted in zip(totals, wanted, strict=True)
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
    """One layer's output, and the function from its gradient to the operands'."""
    input, anchors, gains = (one.detach() for one in operands)
    settings = settings._replace(
        planes=kept_planes(settings.geometry(input, anchors), settings.formula, wanted)
    )
    output, *kept = simnet(input, anchors, gains, settings)
    return output, lambda dy: simnet_backward(
        dy.detach(), input, anchors, gains, Statistics(*kept), wanted, settings
    )


similarity_mex = define("similarity_mex", _Forward, float64_kernels=True)
similarity_mex_backward = define(
    "similarity_mex_backward", _Backward, results=len(_NAMES), float64_kernels=True
)
