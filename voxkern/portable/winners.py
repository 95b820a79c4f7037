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
    if winners.dtype == torch.int64:
        return winners
    taps, later_taps, indices = winners.long(), geometry.taps, winners.new_zeros((), dtype=torch.int64)
    for dim, axis in enumerate(geometry.covered_axes):
        later_taps = later_taps // axis.taps
        position = window_starts(axis, dim, winners.device) + taps // later_taps % axis.taps * axis.dilation
        indices = indices * axis.size + position
    return indices


def from_indices(indices: Tensor, geometry: PoolGeometry, dtype: torch.dtype) -> Tensor:
    if dtype == torch.int64:
        return indices
    positions, taps = split_indices(indices, geometry.input_shape[2:]), indices.new_zeros(())
    for dim, axis in enumerate(geometry.covered_axes):
        taps = taps * axis.taps + (positions[dim] - window_starts(axis, dim, indices.device)) // axis.dilation
    return taps.to(dtype)


def split_indices(indices: Tensor, size: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    _, height, width = size
    lines = indices // width
    return lines // height, lines % height, indices % width


def select(values: Tensor, winners: Tensor, geometry: PoolGeometry) -> Tensor:
    """The entries of `values` at the winners' places. torch can differentiate it."""
    return values.flatten(2).gather(2, as_indices(winners, geometry).flatten(2)).view(winners.shape)
