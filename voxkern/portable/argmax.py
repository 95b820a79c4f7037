"""The argmax of each window of a max pooling, in two encodings.

An int64 tensor holds torch's indices into the flattened volume. A narrower one holds tap numbers, counted
through the window. Both back ends read and write both encodings.
"""

import torch
from torch import Tensor

from voxkern.geometry.pool import PoolGeometry
from voxkern.geometry.window import Axis


def tap_dtype(taps: int) -> torch.dtype:
    """Return the narrowest dtype that can number this many taps."""
    for dtype, limit in (torch.uint8, 2**8), (torch.int16, 2**15), (torch.int32, 2**31 - 1):
        if taps <= limit:
            return dtype
    return torch.int64


def window_starts(axis: Axis, dim: int, device: torch.device) -> Tensor:
    """Return each window's start on spatial axis `dim` (0 to 2), shaped to broadcast over the output."""
    starts = torch.arange(axis.output_size, device=device) * axis.stride - axis.before
    return starts.view(-1, *[1] * (2 - dim))


def as_indices(argmax: Tensor, geometry: PoolGeometry) -> Tensor:
    """Convert to torch's indices: window origin plus tap offset. Small tables of both save memory passes."""
    if argmax.dtype == torch.int64:
        return argmax
    origins = offsets = torch.zeros((), dtype=torch.int64, device=argmax.device)
    for dim, axis in enumerate(geometry.covered_axes):
        origins = origins * axis.size + window_starts(axis, dim, argmax.device)
        taps = torch.arange(axis.taps, device=argmax.device)
        offsets = offsets[..., None] * axis.size + taps * axis.dilation
    return offsets.flatten()[argmax.int()] + origins


def from_indices(indices: Tensor, geometry: PoolGeometry, dtype: torch.dtype) -> Tensor:
    """Convert torch's indices to tap numbers, unless `dtype` is int64.

    A tap number is linear in position, so it is the argmax's label minus the label of the window's origin.
    The labels may wrap around in `dtype`, which does not affect their difference.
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
    rows = indices // width
    return rows // height, rows % height, indices % width


def select(values: Tensor, argmax: Tensor, geometry: PoolGeometry) -> Tensor:
    """Gather the elements of `values` at the argmax. Autograd can differentiate this."""
    return values.flatten(2).gather(2, as_indices(argmax, geometry).flatten(2)).view(argmax.shape)
