"""Each op composed from torch's differentiable functions, for tracers and subclasses that know only those.

Unlike the torch fallback, these run outside our ops, and are not optimised for time or memory.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.coords import Coords
from voxkern.geometry.formula import Formula
from voxkern.geometry.pool import PoolGeometry
from voxkern.geometry.simnets import PatchGeometry
from voxkern.geometry.window import Axis
from voxkern.ops import tracing
from voxkern.portable import pool
from voxkern.portable.coords import coordinate_channels
from voxkern.portable.formats import accumulator_dtype
from voxkern.reference import simnets
from voxkern.runtime import dispatch


def check_is_allowed() -> None:
    dispatch.torch_choice(dispatch.current_choice(), "a tracer or a tensor subclass needs torch's own ops")


def conv(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: ConvGeometry, unit_axes: Sequence[int] = ()
) -> Tensor:
    """Convolve operands that lack the geometry's `unit_axes`, with torch's function of that rank."""
    kept = [i for i in range(3) if i not in unit_axes]
    axes, modes = [geometry.axes[i] for i in kept], [geometry.padding_modes[i] for i in kept]
    _, _, stride, dilation, before, _ = zip(*axes, strict=True)
    for dim, i in enumerate(kept, start=2):
        if geometry.upsample and geometry.upsample[i] > 1:
            input = input.repeat_interleave(geometry.upsample[i], dim)
    if geometry.transposed:
        extra = [axis.before - axis.after for axis in axes]
        function = getattr(F, f"conv_transpose{len(axes)}d")
        if all(0 <= more < axis.stride for more, axis in zip(extra, axes, strict=True)):
            return function(input, weight, bias, stride, before, extra, geometry.groups, dilation)  # type: ignore[no-any-return]
        whole = function(input, weight, None, stride, 0, 0, geometry.groups, dilation)
        output = F.pad(whole, [-side for side in _sides(axes)])
        return output if bias is None else output + bias.to(output.dtype).view(-1, *[1] * len(axes))
    torch_pads = [
        mode == "zeros" and axis.before == axis.after for axis, mode in zip(axes, modes, strict=True)
    ]
    for mode in dict.fromkeys(modes):
        chosen = [axis_mode == mode and not skip for axis_mode, skip in zip(modes, torch_pads, strict=True)]
        if any(chosen):
            sides = [side if chosen[-1 - i // 2] else 0 for i, side in enumerate(_sides(axes))]
            input = F.pad(input, sides, mode.replace("zeros", "constant"))
    padding = [side if native else 0 for side, native in zip(before, torch_pads, strict=True)]
    function = getattr(F, f"conv{len(axes)}d")
    return function(input, weight, bias, stride, padding, dilation, geometry.groups)  # type: ignore[no-any-return]


def max_pool(input: Tensor, geometry: PoolGeometry, with_indices: bool) -> tuple[Tensor, Tensor | None]:
    _, kernel, stride, dilation, padding, _ = zip(*geometry.axes, strict=True)
    if pool.torch_pads(geometry):
        window = kernel, stride, padding, dilation, geometry.ceil_mode
        return F.max_pool3d(input, *window, True) if with_indices else (F.max_pool3d(input, *window), None)
    padded = F.pad(input, _sides(geometry.covered_axes), value=-math.inf)
    if with_indices and is_tracing():
        tracing.pin("the indices of a max pooling", input.shape[2:])
    indices = pool.max_forward(input.detach(), geometry, True)[1] if with_indices else None
    return F.max_pool3d(padded, kernel, stride, 0, dilation), indices


def avg_pool(input: Tensor, geometry: PoolGeometry) -> Tensor:
    if is_tracing() and geometry.common_divisor is None and not pool.torch_averages(geometry):
        tracing.pin("the divisors of an average pooling", input.shape[2:])
    return pool.avg_forward(input, geometry).to(input.dtype)


def add_coords(input: Tensor, extent: Tensor | None, coords: Coords) -> Tensor:
    added = [
        axis.to(input.dtype).expand_as(input[:, 0]) for axis in coordinate_channels(input, extent, coords)
    ]
    return torch.cat([input, torch.stack(added, 1)], 1)


def simnet(
    input: Tensor, anchors: Tensor, gains: Tensor, geometry: PatchGeometry, formula: Formula
) -> Tensor:
    if is_tracing():  # the geometry picks its own stride for an axis with a single output
        axes = zip(input.shape[1:], geometry.axes, strict=True)
        pinned = [size for size, axis in axes if formula.is_mex or (axis.output_size == 1 and axis.taps > 1)]
        tracing.pin("the patches of a SimNets layer", pinned)
    dtype = accumulator_dtype(input.dtype)
    _, taps, stride, *_ = zip(*geometry.axes, strict=True)
    padded = F.pad(input.to(dtype), _sides(geometry.axes), value=formula.outside)
    windows, anchors = simnets.patches(padded, taps, stride, [0] * len(taps), 0.0), anchors.to(dtype)
    if not formula.is_mex:
        options = formula.name, formula.normalised, formula.fudge, formula.skips_nan
        return simnets.similarity(windows, anchors[0], gains[0].to(dtype), *options).to(input.dtype)
    index = torch.zeros((), dtype=torch.long, device=input.device)
    for regions, length in zip(geometry.regions, geometry.positions, strict=True):
        position = torch.arange(length, device=input.device)
        group = position % regions.size if regions.periodic else position // regions.size
        index = index[..., None] * regions.groups(length) + group
    terms = windows + anchors.flatten(2)[index].movedim(-2, 0)
    return _mex(terms, gains, formula).flatten(1, 2).to(input.dtype)


def _mex(terms: Tensor, epsilon: Tensor, formula: Formula) -> Tensor:
    """Compute MEX relative to the extreme term, so that no value or derivative overflows or cancels."""
    if formula.name == "mean":
        return terms.mean(-1)
    sign = epsilon.detach().sign()
    peak = (terms * sign).amax(-1, keepdim=True) * sign
    if formula.name == "max":
        return peak.squeeze(-1)
    peak = peak.detach()
    gaps = torch.where(terms == peak, terms.nan_to_num(0, 0, 0) - peak.nan_to_num(0, 0, 0), terms - peak)
    # An infinite gap times a softmax weight of 0 would make epsilon's derivatives NaN.
    exponents = torch.where(gaps.isinf(), -math.inf, epsilon * gaps.nan_to_num(math.nan, 0, 0))
    if not formula.normalised:
        return peak.squeeze(-1) + exponents.logsumexp(-1) / epsilon
    mean, excess = exponents.exp().mean(-1), exponents.expm1().mean(-1).clamp(min=-0.75)
    return peak.squeeze(-1) + torch.where(mean > 0.5, excess.log1p(), mean.log()) / epsilon


def _sides(axes: Sequence[Axis]) -> list[int]:
    return [side for axis in reversed(axes) for side in (axis.before, axis.after)]
