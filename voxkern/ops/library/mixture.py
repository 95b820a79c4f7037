"""A similarity and a MEX over all of its templates, as one op that saves only its operands."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.geometry.simnets import PatchGeometry
from voxkern.ops import derived
from voxkern.ops.batching import Mapped
from voxkern.ops.define import Gradients, Saved, define
from voxkern.ops.library.simnets import PatchSettings, build_with_vjp
from voxkern.passes.call import Call
from voxkern.passes.mixture import MixturePass
from voxkern.portable.formats import accumulator_dtype, new_like
from voxkern.portable.simnets.mixture import Pieces, fits_one_piece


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
    """The backward op. It recomputes the similarity map, in pieces if that is large."""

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
        if fits_one_piece(self._geometry(), call.device):
            return self._build_whole(call)
        results = tuple(map(call.plan.empty_like, self.fake()))
        call.plan.call(_Backward._in_pieces, self, returns=results)
        return results

    def _geometry(self) -> PatchGeometry:
        return _pass_of(self.operands, self.mixing, self.settings, None).geometry

    def _build_whole(self, call: Call) -> tuple[Tensor, ...]:
        """Plan both layers' forward and backward passes, in the accumulator dtype."""
        grad_output, operands, wanted, mixing, settings = self

        def cast(tensor: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
            return tensor if tensor.dtype == dtype else call.plan.copy(tensor, dtype, channels_last)

        dtype = accumulator_dtype(operands.input.dtype)
        formats = settings.channels_last, False, False, False, False
        wide = list(map(cast, operands, [dtype] * len(operands), formats))
        similarities, similarity_vjp = build_with_vjp(call, wide[:3], wanted[:3], settings)
        mex_wanted = [any(wanted[:3]), *wanted[3:]]
        _, mex_vjp = build_with_vjp(call, [similarities, *wide[3:]], mex_wanted, mixing.settings(settings))
        d_similarities, *mex_gradients = mex_vjp(cast(grad_output, dtype, settings.channels_last))
        gradients = *similarity_vjp(d_similarities), *mex_gradients
        return tuple(
            cast(gradients[i], operand.dtype, formats[i]) if wanted[i] else call.absent(operand.dtype)
            for i, operand in enumerate(operands)
        )

    def _in_pieces(self) -> list[Tensor]:
        """Call this op on each piece, and add up the gradients. Pieces of one size share a plan."""
        grad_output, operands, wanted, mixing, settings = self
        grad_output, input, templates, weights, offsets, epsilon = map(
            Tensor.detach, (grad_output, *operands)
        )
        pieces = Pieces(input, offsets, self._geometry(), settings.outside)
        templates, weights = templates.to(pieces.dtype), weights.to(pieces.dtype)
        unpadded = settings._replace(padding=[0] * len(settings.padding))
        sums = list(map(torch.zeros_like, (pieces.padded, templates, weights, pieces.offsets, epsilon)))
        for piece, x, its_offsets in pieces:
            its_operands = MixtureOperands(x, templates, weights, its_offsets, epsilon)
            dy = grad_output[piece.outputs]
            gradients = similarity_mex_backward(dy, its_operands, wanted, mixing, unpadded)
            indices: Any = piece.inputs, ..., ..., piece.groups, ...
            for total, index, gradient, is_wanted in zip(sums, indices, gradients, wanted, strict=True):
                if is_wanted:
                    part = total[index]
                    part.add_(gradient.view(part.shape))
        sums[0], sums[3] = pieces.unpadded(sums[0]), sums[3].reshape(offsets.shape)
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


similarity_mex = define("similarity_mex", _Forward, float64_kernels=True)
similarity_mex_backward = define(
    "similarity_mex_backward", _Backward, results=len(_NAMES), float64_kernels=True
)
