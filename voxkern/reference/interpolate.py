"""Interpolation by its definition, in float64. Autograd supplies the gradient."""

import torch
from torch import Tensor

from voxkern.geometry.interpolate import InterpolationGeometry


def interpolate(volume: Tensor, geometry: InterpolationGeometry) -> Tensor:
    """Interpolate one axis at a time. Nearest mode computes positions in float32, as torch does."""
    result = volume.double()
    for dim, (size, output_size, scale) in enumerate(geometry.axes, start=2):
        half = 0.5 * geometry.is_centred
        outputs = torch.arange(output_size, dtype=torch.float64 if geometry.linear else torch.float32)
        position = ((outputs + half) * scale - half).clamp(0, size - 1)
        lower = result.index_select(dim, position.floor().long())
        upper = result.index_select(dim, position.ceil().long())
        weight = position.frac().view(-1, *[1] * (4 - dim))
        result = (1 - weight) * lower + weight * upper if geometry.linear else lower
    return result
