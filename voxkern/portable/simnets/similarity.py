"""Similarity on one chunk, with operands shaped as in `mex`. The tables are the templates and the weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from voxkern.geometry.formula import MAX_CANCELLATION, Formula
from voxkern.portable.simnets.chunks import batches_of


def log_terms(weights: Tensor, fudge: float) -> Tensor:
    """Return twice the logarithm of each tap's Gaussian normaliser."""
    return (weights + fudge).log_().sub_(math.log(2 * math.pi))


@dataclass(frozen=True)
class Similarity:
    formula: Formula

    def exact(self, x: Tensor, tables: Sequence[Tensor]) -> list[Tensor]:
        templates, weights = tables
        differences = x - templates
        terms = (differences.abs_() if self.formula.name == "L1" else differences.square_()).mul_(weights)
        if self.formula.normalised:
            terms -= log_terms(weights, self.formula.fudge)
        output = self._present(terms, x).sum(-2).mul_(-self._factor)
        return [output, torch.full_like(output, -1)]

    def factorised(self, x: Tensor, tables: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        templates, weights = tables
        centres = templates.mean(1, keepdim=True)
        centred, templates = self._present(x - centres.mT, x), templates - centres
        present = self._presence(x)
        # A negative weight would hide cancellation from the guard.
        weighted = weights.masked_fill(weights < 0, math.nan) * templates
        squares = torch.baddbmm(_sum_present(weighted * templates, present), weights, centred.square())
        distances = torch.baddbmm(squares, weighted, centred, alpha=-2)
        untrusted = ~(squares.sub_(distances, alpha=MAX_CANCELLATION) <= 0)
        if self.formula.normalised:
            distances -= _sum_present(log_terms(weights, self.formula.fudge), present)
        untrusted |= ~(distances.abs() < math.inf)
        return [distances.mul_(-self._factor), distances.new_ones(()).expand_as(distances).clone()], untrusted

    def exact_gradients(
        self, x: Tensor, tables: Sequence[Tensor], dy: Tensor, statistics: Sequence[Tensor]
    ) -> list[Tensor]:
        templates, weights = tables
        differences, dy = x - templates, dy * self._factor
        if self.formula.name == "L1":
            pulls, d_weights = differences.sign().mul_(weights), differences.abs_().neg_()
        else:
            pulls, d_weights = differences * (2 * weights), differences.square_().neg_()
        if self.formula.normalised:
            d_weights += 1 / (weights + self.formula.fudge)
        d_templates = self._present(pulls.mul_(dy), x)
        return [-d_templates, d_templates, self._present(d_weights.mul_(dy), x)]

    def factorised_gradients(
        self, x: Tensor, tables: Sequence[Tensor], weighted_dy: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        templates, weights = tables
        centres = templates.mean(1, keepdim=True)
        centred, templates = _finite(x - centres.mT), _finite(templates - centres)
        dy = weighted_dy * self._factor if self.formula.normalised else weighted_dy
        gradients: list[Tensor | None] = [None] * 3
        if wanted[0]:
            doubled = _finite(2 * weights)
            pulls = ((doubled * templates).mT @ dy).addcmul_(doubled.mT @ dy, centred, value=-1)
            gradients[0] = self._present(pulls, x)
        if wanted[1] or wanted[2]:
            squares, present = _finite(centred.square()), self._presence(x)
            count, differences, distances, _ = _sums_over_rows(dy, centred, squares, present, templates)
            gradients[1] = 2 * weights * differences
            if wanted[2]:
                # The forward guard tests a whole patch, so a single tap may still suffer cancellation.
                _, _, sizes, expanded = _sums_over_rows(dy.abs(), centred, squares, present, templates)
                for region, instance, tap in batches_of(expanded > MAX_CANCELLATION * sizes, x.shape[2]):
                    terms = _finite((x[region, tap] - tables[0][region, instance, tap, None]).square_())
                    distances[region, instance, tap] = (dy[region, instance] * terms).sum(1)
                logs = count * _finite(1 / (weights + self.formula.fudge)) if self.formula.normalised else 0
                gradients[2] = logs - distances
        return gradients

    @property
    def _factor(self) -> float:
        return 0.5 if self.formula.normalised else 1.0

    def _presence(self, x: Tensor) -> Tensor | None:
        return (x == x).to(x.dtype) if self.formula.skips_nan else None

    def _present(self, values: Tensor, x: Tensor) -> Tensor:
        return values.masked_fill_(x.isnan(), 0) if self.formula.skips_nan else values


def _sums_over_rows(
    dy: Tensor, centred: Tensor, squares: Tensor, present: Tensor | None, templates: Tensor
) -> tuple[Tensor, ...]:
    """Return the sums of dy times each of 1, x - t, (x - t)^2 and x^2 + t^2."""
    count = dy.sum(2, keepdim=True) if present is None else dy @ present.mT
    first, expanded = dy @ centred.mT, (dy @ squares.mT).addcmul_(templates.square(), count)
    return count, first - templates * count, expanded - 2 * templates * first, expanded


def _sum_present(table: Tensor, present: Tensor | None) -> Tensor:
    return table.sum(2, keepdim=True) if present is None else table @ present


def _finite(values: Tensor) -> Tensor:
    """Zero non-finite values. They belong to fallback outputs, whose weight of 0 would turn them into NaN."""
    return values.nan_to_num_(0, 0, 0)
