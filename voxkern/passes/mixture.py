"""The forward pass of a similarity and a MEX over all of its templates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from voxkern.geometry.simnets import PatchGeometry
from voxkern.kernels.simnets import heuristic
from voxkern.kernels.simnets.config import REVISION, MixtureConfig
from voxkern.passes.simnets import FORMULAS, SUFFIXES, PatchPass, key_shape
from voxkern.portable.simnets.mixture import Pieces
from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu
from voxkern.runtime.plan import Operands, Plan
from voxkern.runtime.settings import tf32_allowed
from voxkern.tuning.exactness import Widen, distinct, inexact_allowance, widened
from voxkern.tuning.fields import FLAG
from voxkern.tuning.interface import Pass, Work
from voxkern.tuning.records import Key, register

for _rank, _suffix in SUFFIXES.items():
    _keys = key_shape(_rank).with_fields(
        formula=FORMULAS["similarity"], outputs=int, mex_formula=FORMULAS["mex"], mex_normalised=FLAG
    )
    register(f"similarity_mex{_suffix}", REVISION, _keys, forward=MixtureConfig)


@dataclass(frozen=True)
class MixturePass(Pass):
    """The fused pass, on (input, templates, weights, offsets, epsilon). Neither layer keeps statistics."""

    similarity: PatchPass
    mex: PatchPass

    name = "forward"
    torch_may_win = False  # The torch fallback synchronises with the host.

    @property
    def geometry(self) -> PatchGeometry:
        return self.similarity.geometry._replace(regions=self.mex.geometry.regions)

    @property
    def key(self) -> Key:
        key, formula = replace(self.similarity, geometry=self.geometry).key, self.mex.formula
        extra = {"outputs": self.mex.geometry.instances, "mex_formula": formula.name}
        layer = {**dict(key.layer), **extra, "mex_normalised": formula.normalised}
        name = key.pass_name.replace("similarity", "similarity_mex")
        return Key.of(name, layer, key.size[0], key.size[1:])

    def candidates(self, gpu: Gpu) -> Sequence[Config]:
        return heuristic.mixture_candidates(self.mex.dtype)

    def new_results(self, device: torch.device | str) -> list[Tensor]:
        return self.mex.new_results(device)[:1]

    def build(self, plan: Plan, config: Any, operands: Operands, results: list[Tensor]) -> None:
        from voxkern.kernels.simnets.mixture import mixture

        similarity = replace(self.similarity, geometry=self.geometry).layer(plan, operands[:3])
        mixture(similarity, self.mex.layer(plan, [operands[0], *operands[3:]]), results[0], config)

    @classmethod
    def in_torch(cls, passes: Sequence[Self], operands: Operands) -> list[list[Tensor]]:
        (pass_,), (input, templates, weights, offsets, epsilon) = passes, operands
        (output,) = replace(pass_, mex=replace(pass_.mex, dtype=input.dtype)).new_results(input.device)
        for piece, x, table in Pieces(input, offsets, pass_.geometry, pass_.similarity.formula.outside):
            similarities = _unpadded(pass_.similarity, x, templates, weights)
            output[piece.outputs] = _unpadded(pass_.mex, similarities, table, epsilon)
        return [[output]]

    def new_operands(self, device: torch.device | str) -> list[Any]:
        return self.similarity.new_operands(device) + self.mex.new_operands(device)[1:]

    def prepare_check(
        self, operands: list[Any], gpu: Gpu, generator: torch.Generator, widen: Widen = widened
    ) -> tuple[Tensor, float]:
        for operand in operands[:2] + operands[3:4]:
            distinct(operand).normal_(generator=generator)
        distinct(operands[2]).uniform_(0.5, 2, generator=generator)
        operands[4].fill_(1)
        with tf32_allowed(matmul=False):
            ((expected,),) = self.in_torch([self], widen(operands))
        return expected, inexact_allowance(expected, self.mex.dtype, self.mex.precision == "tf32")

    def prepare_timing(self, operands: Operands, generator: torch.Generator) -> None:
        """Keep the check's operands, which are already realistic."""

    def useful_work(self) -> Work:
        first, second = self.similarity.useful_work(), self.mex.useful_work()
        return Work(super().useful_work().bytes, first.flops + second.flops, first.unit)


def _unpadded(pass_: PatchPass, input: Tensor, *tables: Tensor) -> Tensor:
    """Run a layer on one piece of its already padded input, through the torch fallback."""
    axes = zip(pass_.geometry.axes, input.shape[1:], strict=True)
    resized = tuple(axis._replace(size=size, before=0, after=0) for axis, size in axes)
    geometry = pass_.geometry._replace(batch=len(input), axes=resized)
    piece = replace(pass_, geometry=geometry, channels_last=False)
    return piece.in_torch([piece], [input, *tables])[0][0]
