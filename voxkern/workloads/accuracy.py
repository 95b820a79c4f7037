"""Accuracy bounds, measured against the float64 reference."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from voxkern.portable.formats import accumulator_dtype
from voxkern.workloads.conv import ConvLayer, all_passes
from voxkern.workloads.interpolate import ArgmaxLayer, InterpolationLayer
from voxkern.workloads.norm import NormLayer
from voxkern.workloads.pool import PoolLayer
from voxkern.workloads.simnets import PatchLayer

RESULTS = ("output", "input gradient", "weight gradient", "bias gradient")
_MEX_RESULTS = ("output", "input gradient", "offsets gradient", "epsilon gradient")
_SIMILARITY_RESULTS = ("output", "input gradient", "templates gradient", "weights gradient")

_TRUNCATION = 3 / 4  # error per accumulated product on an A100, in float32 eps; an H100 has less

# Five times the float32 error of the original SimNets code.
_PATCH_TOLERANCE = 2e-5
_FLOAT64_PATCH_TOLERANCE = 1e-11
_FLUSHED = torch.finfo(torch.float32).smallest_normal  # the exponentials flush denormals to zero


def shares_of_bound(
    layer: ConvLayer | NormLayer | PoolLayer | InterpolationLayer,
    operands: list[Tensor],
    results: Sequence[Tensor | None],
    *,
    tf32: bool = False,
) -> dict[str, float]:
    """Return each non-None result's worst ratio of error to allowed error. A ratio above 1 is a failure.

    The bound is twice torch's own error + 4 eps(float32) * conv(|x|, |w|) + one ulp, or 1e-12 in float64.
    With `tf32` it allows for tensor cores, which truncate as they add: docs/numerics.md derives that term.
    """
    dtype = operands[0].dtype
    wide = [operand.detach().cpu().double().contiguous() for operand in operands]
    exact = all_passes(layer.in_reference, wide)
    magnitudes = all_passes(layer.in_magnitudes, [operand.abs() for operand in wide])
    from_torch = all_passes(layer.in_peer, [operand.contiguous() for operand in operands])
    products = layer.products if tf32 and isinstance(layer, ConvLayer) else [0] * len(exact)
    names = layer.results if isinstance(layer, NormLayer) else RESULTS[: len(exact)]
    shares = {}
    for name, actual, expected, magnitude, peer, count in zip(
        names, results, exact, magnitudes, from_torch, products, strict=True
    ):
        if actual is None:
            continue
        if (actual.shape, actual.dtype) != (expected.shape, dtype):
            shares[name] = math.inf
            continue
        if dtype == torch.float64:
            bound = 1e-12 * expected.abs().max()
        else:
            bound = (
                2 * (peer.cpu() - expected).abs().max()
                + (4 + _TRUNCATION * count) * torch.finfo(torch.float32).eps * magnitude
                + _ulp(expected, dtype)
            )
        error = (actual.cpu() - expected).abs()
        shares[name] = float(torch.where(error == 0, 0, error / bound).nan_to_num(math.inf, math.inf).max())
    return shares


def patch_shares_of_bound(
    layer: PatchLayer, operands: list[Tensor], results: Sequence[Tensor]
) -> dict[str, float]:
    """Return `shares_of_bound` for MEX and similarity.

    The bound is 2e-5 * (|exact| + the result's root mean square) + one ulp, with 1e-11 in float64. Epsilon's
    gradient is one sum of terms of either sign, so the size of those terms stands in for the mean.
    """
    wide = [operand.detach().cpu().double() for operand in operands]
    exact = all_passes(layer.in_reference, wide)
    tolerance = _FLOAT64_PATCH_TOLERANCE if operands[0].dtype == torch.float64 else _PATCH_TOLERANCE
    names = _MEX_RESULTS if layer.formula.is_mex else (*_SIMILARITY_RESULTS, *_MEX_RESULTS[2:])
    shares = {}
    for name, result, expected in zip(names[: len(exact)], results, exact, strict=True):
        actual = result.cpu().double()
        typical = expected.nan_to_num(0, 0, 0).square().mean().sqrt()
        if expected.dim() == 0:
            typical = all_passes(layer.in_reference, [*wide[:-1], wide[-1].abs()])[-1].abs()
        bound = tolerance * (expected.abs() + typical) + _ulp(expected, result.dtype) + _FLUSHED
        agrees = (actual == expected.to(result.dtype)) | (actual.isnan() & expected.isnan())
        share = torch.where(agrees, 0, (actual - expected).abs() / bound).nan_to_num(math.inf, math.inf).max()
        shares[name] = float(share) if actual.shape == expected.shape else math.inf
    return shares


def labels_share_of_bound(layer: ArgmaxLayer, input: Tensor, labels: Tensor) -> float:
    """Return how far a label's exact score falls short of the best at worst, over the error of two scores.

    Each may be off by the bound of an interpolation.
    """
    exact = layer.in_reference(input.cpu())
    labels, best = labels.cpu().long().view(len(exact), 1, *exact.shape[2:]), exact.amax(1, keepdim=True)
    if not 0 <= labels.min() <= labels.max() < exact.shape[1]:
        return math.inf
    from_torch = interpolate(input.to(accumulator_dtype(input.dtype)), *layer.arguments).cpu()
    bound = 2 * (from_torch - exact).abs().max() + _ulp(best, input.dtype)
    return float(((best - exact.gather(1, labels)) / (2 * bound)).max())


def _ulp(values: Tensor, dtype: torch.dtype) -> Tensor:
    info = torch.finfo(dtype)
    return info.eps * values.abs().clamp(min=info.smallest_normal).log2().floor().exp2()
