"""Coordinate channels, and their contribution to a convolution, in plain torch ops.

A linear coordinate times a window's mask is an outer product of one vector per axis. The contribution is
therefore contracted one axis at a time, and only the last step, a matmul, touches the output.
All functions take volumes. `extent` is (1 or N, rank, 2) in the accumulator dtype, or None.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.coords import Coords
from voxkern.geometry.window import Axis
from voxkern.portable import conv
from voxkern.portable.formats import accumulator_dtype

_MIN_SHARED_BATCH = 8


def add_coords(input: Tensor, extent: Tensor | None, output: Tensor, coords: Coords) -> None:
    output[:, : input.shape[1]] = input
    for channel, grid in enumerate(coordinate_channels(input, extent, coords), input.shape[1]):
        output[:, channel] = grid


def coordinate_channels(input: Tensor, extent: Tensor | None, coords: Coords) -> list[Tensor]:
    """Return the coordinate channels, each of which broadcasts to (N, t, h, w)."""
    grids = _grids(input, input.shape[2:], extent, coords)
    return [*grids, _radius(grids, coords)] if coords.radius else grids


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    extent: Tensor | None,
    geometry: ConvGeometry,
    coords: Coords,
) -> Tensor:
    """Return the output in the accumulator dtype. `geometry` counts only the input's own channels."""
    dtype, channels = accumulator_dtype(input.dtype), geometry.in_channels
    weight = weight.to(dtype)
    output = conv.forward(input.to(dtype), weight[:, :channels], None, geometry)
    if coords.radius:
        radius, radius_geometry = _radius_layer(output, extent, geometry, coords)
        output += conv.forward(radius, weight[:, -1:], None, radius_geometry)

    t_factors, h_factors, w_factors = _factors(output, extent, geometry, coords)
    # (sample, filter, t, h, coordinate, w tap). Coordinates with the same factor along W are then summed.
    coord_weight = weight[:, channels : channels + coords.rank]
    rows = torch.einsum("fjabc,njat,njbh->nfthjc", coord_weight, t_factors, h_factors)
    *others, last = rows.unbind(-2)
    summed = [sum(others, torch.zeros_like(last)), last]
    constant = rows.new_zeros(1) if bias is None else bias.to(dtype)
    rows = torch.cat([*summed, constant.view(-1, 1, 1, 1).expand(*rows.shape[:4], 1)], -1)
    is_ncdhw = output.is_contiguous()
    if not is_ncdhw:
        output = output.contiguous(memory_format=torch.channels_last_3d)
    if _is_shared(output, extent):
        return output.add_(_add_products(torch.zeros_like(output[:1]), rows, w_factors, is_ncdhw))
    return _add_products(output, rows, w_factors, is_ncdhw)


def _is_shared(output: Tensor, extent: Tensor | None) -> bool:
    """Whether to compute one sample for the whole batch. That buffer must be small beside the output."""
    return len(output) >= _MIN_SHARED_BATCH and (extent is None or len(extent) == 1)


def _add_products(output: Tensor, rows: Tensor, w_factors: Tensor, is_ncdhw: bool) -> Tensor:
    batch = len(output)
    w_factors = w_factors.expand(batch, -1, -1)
    if is_ncdhw:
        output.flatten(1, 3).baddbmm_(rows.flatten(1, 3).expand(batch, -1, -1), w_factors)
        return output
    rows = rows.movedim(1, -1).flatten(1, 2).contiguous().expand(batch, -1, -1, -1)
    for sample, left, right in zip(output.movedim(1, -1).flatten(1, 2), rows, w_factors, strict=True):
        sample.baddbmm_(right.T.expand(len(sample), -1, -1), left)
    return output


def coordinate_gradient(
    grad_output: Tensor, extent: Tensor | None, geometry: ConvGeometry, coords: Coords
) -> Tensor:
    """Return, for each filter, the gradients of its coordinate weights followed by that of its bias."""
    dy = grad_output.to(accumulator_dtype(grad_output.dtype))
    if _is_shared(dy, extent):
        dy = dy.movedim(1, -1).sum(0, True).movedim(-1, 1) if dy.stride(1) == 1 else dy.sum(0, True)
    t_factors, h_factors, w_factors = _factors(dy, extent, geometry, coords)
    is_ncdhw = dy.stride(1) != 1
    if is_ncdhw:
        rows = (dy.flatten(1, 3) @ w_factors.mT).unflatten(1, dy.shape[1:4])
    else:
        rows = torch.stack(list(map(torch.matmul, w_factors.expand(len(dy), -1, -1), dy.movedim(1, -1))))
    if len(w_factors) == 1:
        rows = rows.sum(0, keepdim=True)
    if not is_ncdhw:
        rows = rows.movedim(-1, 1).contiguous()
    masked, placed, plain = rows.split(geometry.axes[2].taps, -1)
    by_coordinate = torch.stack([*[masked] * (coords.rank - 1), placed], -2)
    gradients = [torch.einsum("nfthjc,njat,njbh->fjabc", by_coordinate, t_factors, h_factors).flatten(1)]
    if coords.radius:
        radius, radius_geometry = _radius_layer(dy, extent, geometry, coords)
        summed = dy if len(radius) == len(dy) else dy.sum(0, keepdim=True)
        weight = dy.new_empty(radius_geometry.weight_shape)
        _, d_weight, _ = conv.backward(summed, radius, weight, radius_geometry, [False, True, False])
        assert d_weight is not None
        gradients.append(d_weight.flatten(1))
    return torch.cat([*gradients, plain.sum((0, 2, 3))], 1)


def _coordinates(like: Tensor, size: int, extent: Tensor | None, axis: int) -> Tensor:
    """Return one axis's coordinates as (1 or N, size). `axis` is negative, and counts from the end."""
    index = torch.arange(1 - size, size, 2, device=like.device)
    # The last index is `size - 1`. Python's `max` would specialise a trace on its example input.
    unit = (index.to(accumulator_dtype(like.dtype)) / index[-1:].clamp(min=1))[None]
    if extent is None:
        return unit
    first, last = extent[:, axis, :1], extent[:, axis, 1:]
    return (first + last) / 2 + (last - first) / 2 * unit


def _grids(like: Tensor, size: Sequence[int], extent: Tensor | None, coords: Coords) -> list[Tensor]:
    """Return one coordinate grid per axis, each of which broadcasts to (N, t, h, w)."""
    return [
        _coordinates(like, size[axis], extent, axis)[:, None, None].movedim(-1, axis)
        for axis in range(-coords.rank, 0)
    ]


def _radius(grids: list[Tensor], coords: Coords) -> Tensor:
    first, *rest = ((grid - coords.radius_center).square() for grid in grids)
    return sum(rest, first).sqrt()


def _radius_layer(
    like: Tensor, extent: Tensor | None, geometry: ConvGeometry, coords: Coords
) -> tuple[Tensor, ConvGeometry]:
    radius = _radius(_grids(like, geometry.input_shape[2:], extent, coords), coords)[:, None]
    return radius, geometry._replace(batch=len(radius), in_channels=1)


def _under_taps(values: Tensor, axis: Axis, mode: str) -> Tensor:
    """Return the value under each tap of each window, as (sample, tap, output)."""
    padded = torch.nn.functional.pad(values, (axis.before, axis.after), mode.replace("zeros", "constant"))
    return padded.unfold(1, axis.span, axis.stride)[..., :: axis.dilation].mT


def _factors(like: Tensor, extent: Tensor | None, geometry: ConvGeometry, coords: Coords) -> list[Tensor]:
    """Return each axis's factors. T's and H's are (sample, coordinate, tap, output). W's has a row for each
    tap's mask, a row for each tap's coordinate, and a row of ones.
    """
    samples = 1 if extent is None else len(extent)
    factors, modes = [], geometry.padding_modes
    for index, axis in enumerate(geometry.axes, -3):
        mask = _under_taps(like.new_ones(samples, axis.size), axis, modes[index])
        placed = mask
        if index >= -coords.rank:
            placed = _under_taps(_coordinates(like, axis.size, extent, index), axis, modes[index])
        if index == -1:
            factors.append(torch.cat([mask, placed, torch.ones_like(mask[:, :1])], 1))
        else:
            factors.append(torch.stack([placed if j == index else mask for j in range(-coords.rank, 0)], 1))
    return factors
