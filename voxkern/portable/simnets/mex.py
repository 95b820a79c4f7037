"""MEX on one chunk. Operands are premultiplied by epsilon's sign, so only its magnitude, `rate`, is left.

The exact methods take operands that broadcast, with the taps on the second-to-last axis. The factorised
(matmul) methods take patches as (region, tap, row) and tables as (region, instance, tap).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from voxkern.geometry.formula import MIN_TRUSTED_DIVERGENCE, MIN_TRUSTED_SUM, Formula

# Smaller exponentials are flushed to 0, since denormals are slow on CPUs.
_MIN_EXPONENT = -87.0
_MIN_FACTOR = -70.0  # the limit for a matmul's operands, which is far below any trusted sum
_SERIES_BELOW = 0.5
_SERIES_TERMS = 16


@dataclass(frozen=True)
class Mex:
    formula: Formula
    rate: float
    planes: int

    def exact(self, x: Tensor, tables: Sequence[Tensor]) -> list[Tensor]:
        """Compute the output term by term, followed by the statistics."""
        terms = x + tables[0]
        taps = terms.shape[-2]
        if self.formula.name == "mean":
            return [terms.mean(-2)]
        peak = terms.amax(-2, keepdim=True)
        if self.formula.name == "max":
            peak, ties = peak.squeeze(-2), terms.eq_(peak).sum(-2) if self.planes else None
            return [peak] if ties is None else [peak, -1 / ties, peak]
        gaps = _gaps(terms, peak)
        exponents = gaps * self.rate
        powers, peak = _exp(exponents), peak.squeeze(-2)
        total = powers.sum(-2)
        if self.formula.normalised:
            log = torch.where(total > taps / 2, exponents.expm1().mean(-2).log1p(), (total / taps).log())
        else:
            log = total.log()
        results = [peak + log / self.rate, -1 / total, peak]
        if self.planes == 3:
            if self.formula.normalised:
                slope = self._divergences(gaps - log.unsqueeze(-2) / self.rate).mean(-2)
            else:
                moment = (powers * exponents.clamp(min=_MIN_EXPONENT)).sum(-2) / total
                beside_peak = powers.masked_fill_(exponents == 0, 0).sum(-2)
                slope = (moment - torch.where(total < 2, beside_peak.log1p(), log)) / self.rate / self.rate
            results.append(slope.masked_fill_(peak.isinf(), 0))
        return results

    def factorised(self, x: Tensor, tables: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        """Compute the results of `exact` by matmuls, and a mask of the outputs that need the fallback."""
        taps = x.shape[1]
        x_exponents, patch_peaks = self._exponents(x, 1)
        o_exponents, anchor_peaks = self._exponents(tables[0], 2)
        x_powers, o_powers = _exp(x_exponents, _MIN_FACTOR), _exp(o_exponents, _MIN_FACTOR)
        total = o_powers @ x_powers
        untrusted = total < MIN_TRUSTED_SUM
        log = (total / taps if self.formula.normalised else total).log()
        if self.formula.normalised and total.amax() > taps / 2:
            # 1 - ab = (1 - a) b + (1 - b), whose terms have one sign, so nothing cancels.
            excess = torch.baddbmm(o_exponents.expm1().sum(2, keepdim=True), o_powers, x_exponents.expm1())
            log = torch.where(total > taps / 2, (excess / taps).log1p_(), log)
        results = [(patch_peaks + anchor_peaks).add_(log, alpha=1 / self.rate)]
        if self.planes:
            results += [total.reciprocal(), torch.zeros_like(total)]
        if self.planes == 3:
            moment = (o_powers @ (x_powers * x_exponents) + (o_powers * o_exponents) @ x_powers) / total
            results.append((moment - log) / self.rate / self.rate)
            if self.formula.normalised:
                untrusted |= moment - log < MIN_TRUSTED_DIVERGENCE * (1 - moment)
        return results, untrusted

    def exact_gradients(
        self, x: Tensor, tables: Sequence[Tensor], dy: Tensor, statistics: Sequence[Tensor]
    ) -> list[Tensor]:
        """Return each term's gradient for the patch, then for each table."""
        terms = x + tables[0]
        if self.formula.name == "mean":
            return [(dy / terms.shape[-2]).expand_as(terms)] * 2
        scale, peak = statistics[:2]
        shares = terms.eq_(peak) if self.formula.name == "max" else _exp(_gaps(terms, peak).mul_(self.rate))
        return [shares.mul_(-scale * dy)] * 2

    def factorised_gradients(
        self, x: Tensor, tables: Sequence[Tensor], weighted_dy: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        x_powers = _exp(self._exponents(x, 1)[0], _MIN_FACTOR)
        o_powers = _exp(self._exponents(tables[0], 2)[0], _MIN_FACTOR)
        return [
            (o_powers.mT @ weighted_dy).mul_(x_powers) if wanted[0] else None,
            (weighted_dy @ x_powers.mT).mul_(o_powers) if wanted[1] else None,
        ]

    def _exponents(self, values: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """Return exponents and peaks. A non-finite peak makes its powers 0, so its outputs fall back."""
        peaks = values.amax(dim, keepdim=True)
        exponents = (values - peaks).mul_(self.rate)
        return exponents.nan_to_num_(nan=_MIN_EXPONENT, neginf=_MIN_EXPONENT), peaks

    def _divergences(self, distances: Tensor) -> Tensor:
        """Compute (v e^v - e^v + 1) / rate^2 at v = rate * distance. Its mean over the taps is the slope."""
        v = (distances * self.rate).clamp_(min=_MIN_EXPONENT)
        series = torch.zeros_like(v)
        for order in range(_SERIES_TERMS, 1, -1):
            series.mul_(v).add_((order - 1) / math.factorial(order))
        closed = ((v - 1) * v.exp() + 1) / self.rate / self.rate
        return torch.where(v.abs() < _SERIES_BELOW, series * distances.square(), closed)


def _gaps(terms: Tensor, peak: Tensor) -> Tensor:
    """Return `terms - peak`, with 0 for a term that equals an infinite peak. It may overwrite `terms`."""
    if not peak.isinf().any():
        return terms.sub_(peak)
    return torch.where(terms == peak, 0, terms - peak)


def _exp(exponents: Tensor, floor: float = _MIN_EXPONENT) -> Tensor:
    return torch.threshold_(exponents.clamp(min=floor).exp_(), 2 * math.exp(floor), 0)
