"""The record of which entry won each window of a max pooling.

An int64 tensor holds torch's indices, into the flattened volume. A narrower one holds the numbers of the
winning taps, counted through the window. Both back ends read and write both forms.
"""

import torch
from torch import Tensor

from voxkern.geometry.pool import PoolGeometry
from voxkern.geometry.window import Axis


def tap_dtype(taps: int) -> torch.dtype:
    """The narrowest that numbers so many taps."""
    for dtype, most in (torch.uint8, 2**8), (torch.int16, 2**15), (torch.int32, 2**31 - 1):
        if taps <= most:
            return dtype
    return torch.int64


def window_starts(axis: Axis, dim: int, device: torch.device) -> Tensor:
    """Where each window begins on spatial axis `dim` of three, shaped to broadcast over the output."""
    starts = torch.arange(axis.output_size, device=device) * axis.stride - axis.before
    return starts.view(-1, *[1] * (2 - dim))


def as_indices(winners: Tensor, geometry: PoolGeometry) -> Tensor:
    """An index is the window's origin plus its tap's offset. Small tables of both spare passes."""
    if winners.dtype == torch.int64:
        return winners
    origins = offsets = torch.zeros((), dtype=torch.int64, device=winners.device)
    for dim, axis in enumerate(geometry.covered_axes):
        origins = origins * axis.size + window_starts(axis, dim, winners.device)
        offsets = (
            offsets[..., None] * axis.size + torch.arange(axis.taps, device=winners.device) * axis.dilation
        )
    return offsets.flatten()[winners.int()] + origins


def from_indices(indices: Tensor, geometry: PoolGeometry, dtype: torch.dtype) -> Tensor:
    """A tap's number is linear in its position, so it is the winner's label less that of the window's origin.

    The labels may wrap around in `dtype`, which leaves their difference right.
    """
    if dtype == torch.int64:
        return indices
    labels = origins = indices.new_zeros((), dtype=dtype)
    for dim, axis in enumerate(geometry.covered_axes):
        positions = torch.arange(axis.size, device=indices.device)
        labels = labels[..., None] * axis.taps + (positions // axis.dilation).to(dtype)
        origins = origins * axis.taps + (window_starts(axis, dim, indices.device) // axis.dilation).to(dtype)
    return labels.flatten()[indices].sub_(origins)


def split_indices(indices: Tensor, size: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    _, height, width = size
    lines = indices // width
    return lines // height, lines % height, indices % width


def select(values: Tensor, winners: Tensor, geometry: PoolGeometry) -> Tensor:
    """The entries of `values` at the winners' places. torch can differentiate it."""
    return values.flatten(2).gather(2, as_indices(winners, geometry).flatten(2)).view(winners.shape)
