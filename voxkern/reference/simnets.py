"""MEX and similarity by their definitions, in the operands' dtype. Autograd supplies the gradients.

Both materialise a term for every patch, instance and tap. Per-axis arguments are expanded, with no -1.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def patches(
    input: Tensor,
    blocks: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    outside: float,
    round_down: bool = True,
) -> Tensor:
    """Return every patch, as (N, 1, C', [D',] H', W', K)."""
    sides: list[int] = []
    for side, stride in zip(padding, strides, strict=True):
        sides = [side, side if round_down else side + stride - 1, *sides]
    windows = torch.nn.functional.pad(input, sides, value=outside) if any(sides) else input
    for dim, (block, stride) in enumerate(zip(blocks, strides, strict=True), start=1):
        windows = windows.unfold(dim, block, stride)
    return windows.flatten(input.dim()).unsqueeze(1)


def mex_terms(windows: Tensor, offsets: Tensor, unshared: bool, region: Sequence[int]) -> Tensor:
    """Return x + o as (N, M, C', [D',] H', W', K). A size in `region` may exceed its axis."""
    index = torch.zeros((), dtype=torch.long, device=offsets.device)
    for length, size in zip(windows.shape[2:-1], region, strict=True):
        position = torch.arange(length, device=offsets.device)
        group = position % size if unshared else position // size
        index = index[..., None] * (min(size, length) if unshared else math.ceil(length / size)) + group
    if len(offsets) == 1:
        index = index.new_zeros([1] * index.dim())
    return windows + offsets.flatten(2)[index].movedim(-2, 0)


def plain_mex(terms: Tensor, epsilon: float | Tensor, softmax_mode: bool) -> Tensor:
    """Compute MEX the way a torch user would write it."""
    if isinstance(epsilon, float) and math.isinf(epsilon):
        return (terms.amax(-1) if epsilon > 0 else terms.amin(-1)).flatten(1, 2)
    if isinstance(epsilon, float) and epsilon == 0:
        return terms.mean(-1).flatten(1, 2)
    normaliser = 0 if softmax_mode else math.log(terms.shape[-1])
    return (((epsilon * terms).logsumexp(-1) - normaliser) / epsilon).flatten(1, 2)


def mex(terms: Tensor, epsilon: float | Tensor, softmax_mode: bool) -> Tensor:
    """Compute MEX with the right limit at an infinite extreme term, and no cancellation at small epsilon."""
    if isinstance(epsilon, float) and (math.isinf(epsilon) or epsilon == 0):
        return plain_mex(terms, epsilon, softmax_mode)
    extreme = terms.amax(-1) if epsilon > 0 else terms.amin(-1)
    is_infinite = extreme.isinf()
    shift = extreme.detach().masked_fill(is_infinite, 0)
    gaps = terms.masked_fill(is_infinite[..., None], 0) - shift[..., None]
    exponents = (epsilon * gaps.masked_fill(gaps.isinf(), 0)).masked_fill(gaps.isinf(), -math.inf)
    # expm1's own derivative cancels where its result is near -1.
    less_one = torch.where(exponents < -1, exponents.exp() - 1, exponents.expm1())
    is_first_extreme = torch.nn.functional.one_hot(exponents.argmax(-1), terms.shape[-1]).bool()
    excess = (
        torch.where(is_first_extreme, less_one, exponents.exp()).sum(-1)
        if softmax_mode
        else less_one.mean(-1)
    )
    finite = shift + excess.log1p() / epsilon
    return torch.where(is_infinite, extreme.masked_fill(~is_infinite, 0), finite).flatten(1, 2)


def similarity(
    windows: Tensor,
    templates: Tensor,
    weights: Tensor,
    function: str,
    normalised: bool,
    fudge: float,
    ignore_nan: bool,
) -> Tensor:
    windows = windows.squeeze(2)
    templates, weights = (
        table.reshape(len(table), *[1] * (table.dim() - 2), -1) for table in (templates, weights)
    )
    differences = (windows.masked_fill(windows.isnan(), 0) if ignore_nan else windows) - templates
    terms = -weights * (differences.abs() if function == "L1" else differences.square())
    if normalised:
        terms = (terms + (weights + fudge).log() - math.log(2 * math.pi)) / 2
    return (terms.masked_fill(windows.isnan(), 0) if ignore_nan else terms).sum(-1)
