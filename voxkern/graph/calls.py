"""The functions that a rewritten graph calls. Inductor traces through them, down to voxkern's ops.

The rewrites edit their arguments, which are keyword-only. Each returns a channels-last result, in the ranks
that have that format. A float argument may arrive as a symbol, and is then specialised to a constant.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from voxkern.geometry.activation import Activation
from voxkern.geometry.conv import ConvGeometry, conv_geometry
from voxkern.graph.formats import channels_last, contiguous
from voxkern.ops import conv, fused, pool, views
from voxkern.ops.autocast import autocast_dtype
from voxkern.ops.interpolate import interpolate
from voxkern.ops.library.fused_conv import affine_conv3d, fused_conv3d
from voxkern.ops.library.normed_conv import Norm, Normed, normed_conv3d
from voxkern.ops.norm import norm
from voxkern.portable.formats import accumulator_dtype
from voxkern.runtime import dispatch

_MIN_LARGE_WEIGHT = 2**18  # elements; copying a smaller weight stays within the CPU's cache


def geometry_of(
    parts: Sequence[Tensor], weight: Tensor, window: dict[str, Any], upsample: Any = None, history: int = 0
) -> ConvGeometry:
    batch, _, frames, *plane = parts[0].shape
    shape = batch, sum(part.shape[1] for part in parts), history + frames, *plane
    return conv_geometry(shape, weight.shape, **window, upsample=upsample).as_volume(
        conv.UNIT_AXES[len(shape) - 2]
    )


def _is_mostly_weight(weight: Tensor, output_shape: Sequence[int]) -> bool:
    """Return whether converting this CPU weight's layout would cost more than converting the volumes."""
    is_large = statically_known_true(weight.numel() >= _MIN_LARGE_WEIGHT)
    dominates = statically_known_true(weight.numel() > 4 * math.prod(output_shape))
    choice = dispatch.current_choice()
    return is_large and dominates and weight.is_cpu and dispatch.is_surely_torch(choice, weight.device)


def convolution(
    *,
    parts: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    window: dict[str, Any],
    upsample: Sequence[int] | None = None,
    history: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str = "none",
    slope: float = 0.0,
    fixed_norm: tuple[Any, ...] | None = None,
    bias_cancels: bool = False,
    gives_moments: bool = False,
    normed: tuple[Any, ...] | None = None,
) -> Any:
    """Return the convolution's output, or with `gives_moments` a pair of the output and its moments.

    `fixed_norm` holds `_affine`'s arguments for a norm of the output. `bias_cancels` says that the next norm
    subtracts the bias again. `normed` describes a norm of the input: `Normed`'s other fields, then `Norm`'s.
    """
    rank, units = weight.dim() - 2, conv.UNIT_AXES[weight.dim() - 2]
    if bias_cancels and bias is not None and weight.requires_grad:
        weight, bias = _WithZeroGradient.apply(weight, bias), bias.detach()
    dtype = autocast_dtype(weight)
    bias = None if bias is None else bias.to(dtype)
    geometry = geometry_of(parts, weight, window, upsample, 0 if history is None else history.shape[2])
    is_ncdhw = weight.is_contiguous() and _is_mostly_weight(weight, geometry.output_shape)
    to_layout = contiguous if is_ncdhw else channels_last
    settings = conv.settings_of(geometry, rank > 1 and not is_ncdhw, dispatch.current_choice())
    history = None if history is None else to_layout(history, dtype)
    weight, *parts = (views.as_volume(to_layout(tensor, dtype), units) for tensor in (weight, *parts))
    if residual is not None:
        residual = views.as_volume(to_layout(residual), units)
    epilogue = Activation(activation, float(slope))
    if fixed_norm is not None:
        affine = _affine(accumulator_dtype(dtype), *fixed_norm)
        output = affine_conv3d(parts, weight, bias, history, residual, affine, epilogue, settings)
    elif normed is not None:
        operands = Normed(parts[0], *normed[:3]), weight, bias, Norm(*normed[3:])
        output, moments = normed_conv3d(*operands, gives_moments, settings)
    elif gives_moments:
        output, _, moments = fused_conv3d(
            parts, weight, bias, history, residual, False, True, epilogue, settings
        )
    else:
        output = fused.convolve(parts, weight, bias, history, residual, epilogue, settings)
    output = views.with_rank(output, rank, units)
    output = channels_last(output) if is_ncdhw else output
    return (output, moments) if gives_moments else output


class _WithZeroGradient(torch.autograd.Function):
    """Gives the bias a zero gradient whenever the weight gets one, without reducing over the volume."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor) -> Tensor:
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_zeros(len(gradient))


def _affine(dtype: torch.dtype, mean: Tensor, variance: Tensor, gain: Any, shift: Any, eps: float) -> Tensor:
    """Return a norm with fixed statistics as a row of per-channel scales and a row of offsets."""
    scale = (variance.to(dtype) + eps).rsqrt() * (1 if gain is None else gain)
    return torch.stack([scale, (0 if shift is None else shift) - mean * scale])


def transposed_convolution(
    *, input: Tensor, weight: Tensor, bias: Tensor | None, window: dict[str, Any]
) -> Tensor:
    input, weight = (channels_last(tensor, autocast_dtype(tensor)) for tensor in (input, weight))
    return conv.conv_transpose(weight.dim() - 2, input, weight, bias, **window)


def normalisation(
    *,
    input: Tensor,
    eps: float,
    momentum: float = 0.0,
    residual: Tensor | None = None,
    activation: str = "none",
    slope: Any = 0.0,
    dim: int = 1,
    gains: Sequence[Any] = (),
    **others: Any,
) -> Tensor:
    """Apply a norm. For a PReLU, `slope` is its weight.

    An RMS norm has its channels at `dim`. Its `gains` and its bias are numbers, or tensors of any rank.
    """
    slopes, slope = (slope, 0.0) if activation == "prelu" else (None, float(slope))
    if others["kind"] == "rms":
        others |= _rms_parameters(input, input.shape[dim], [others["weight"], *gains], others["bias"])
    output = norm(
        input=channels_last(_moved(input, dim, 1)),
        eps=float(eps),
        momentum=float(momentum),
        residual=None if residual is None else channels_last(_moved(residual, dim, 1)),
        activation=Activation(activation, slope),
        slopes=slopes,
        **others,
    )
    return _moved(output, 1, dim)


def _moved(tensor: Tensor, source: int, destination: int) -> Tensor:
    return tensor if source == destination else tensor.movedim(source, destination)


def _rms_parameters(
    input: Tensor, channels: int, gains: Sequence[Any], bias: Any
) -> dict[str, Tensor | None]:
    weight = ones = input.new_ones(channels, dtype=accumulator_dtype(input.dtype))

    def broadcast(value: Any) -> Tensor:
        return ones * (value.flatten().to(ones.dtype) if isinstance(value, Tensor) else value)

    for gain in gains:
        weight = weight if gain is None else weight * broadcast(gain)
    return {"weight": weight, "bias": None if not isinstance(bias, Tensor) and not bias else broadcast(bias)}


def pooling(*, input: Tensor, is_max: bool, window: Sequence[Any]) -> Tensor:
    function = pool.max_pool if is_max else pool.avg_pool
    output: Tensor = function(input.dim() - 2, channels_last(input), *window)
    return output


def interpolation(*, input: Tensor, scale_factor: Any, **others: Any) -> Tensor:
    if scale_factor is not None:
        scale_factor = (
            list(map(float, scale_factor)) if isinstance(scale_factor, Sequence) else float(scale_factor)
        )
    return interpolate(channels_last(input), scale_factor=scale_factor, **others)


LAYERS = convolution, transposed_convolution, normalisation, pooling, interpolation
