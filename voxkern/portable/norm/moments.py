"""Moments: a [samples, channels, 2] tensor of means and biased variances, in the accumulator dtype.

Pooled moments are per set of a norm: [N, groups, 2], or [1, C, 2] over the batch. Every function that takes
moments accepts both kinds.
"""

import torch
from torch import Tensor

from voxkern.geometry.norm import NormGeometry
from voxkern.portable.formats import accumulator_dtype
from voxkern.portable.norm.batch_norm_kernels import BatchNormKernels, are_preferred


def pooled(moments: Tensor, geometry: NormGeometry) -> Tensor:
    if moments.shape == geometry.moments_shape:
        return moments
    is_group = geometry.kind == "group"
    parts = moments.unflatten(1, (geometry.groups, -1)) if is_group else moments.transpose(0, 1)[None]
    means, variances = parts.unbind(3)
    spread, mean = torch.var_mean(means, 2, correction=0)
    return torch.stack([mean, variances.mean(2) + spread], 2)


def coefficients(
    moments: Tensor, weight: Tensor | None, bias: Tensor | None, geometry: NormGeometry
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (mean, scale, shift), each [N, C], such that the norm is (x - mean) * scale + shift.

    Folding the mean into the shift would lose precision on data that is far from zero.
    """
    mean, variance = for_channels(pooled(moments, geometry), geometry).unbind(2)
    scale = (variance + geometry.eps).rsqrt()
    scale = scale if weight is None else scale * weight
    shift = torch.zeros_like(mean) if bias is None else bias.to(mean.dtype)
    shape = geometry.shape[:2]
    return mean.expand(shape), scale.expand(shape), shift.expand(shape)


def for_channels(per_set: Tensor, geometry: NormGeometry) -> Tensor:
    """Repeat each group's value for each of its channels."""
    group_size = geometry.channels // geometry.groups
    return per_set if group_size == 1 else per_set.repeat_interleave(group_size, 1)


def channel_moments(volume: Tensor) -> Tensor:
    if are_preferred(volume):
        kernels = BatchNormKernels(volume, per_sample=True, channels_last=volume.stride(1) == 1)
        return kernels.moments(kernels.dense(volume))
    variance, mean = torch.var_mean(volume.to(accumulator_dtype(volume.dtype)), (2, 3, 4), correction=0)
    return torch.stack([mean, variance], 2)


def new_channel_moments(volume: Tensor) -> Tensor:
    return volume.new_empty((*volume.shape[:2], 2), dtype=accumulator_dtype(volume.dtype))
