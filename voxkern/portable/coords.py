"""Coordinate channels, and a convolution's share of them, in plain torch ops.

A linear coordinate times a window's mask is a product of one vector for each axis. So the share is
contracted one axis at a time, and only the last step, a matrix product, touches the output.
Everything here takes volumes, and an extent of (1 or N, rank, 2) in the working dtype, or None.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.coords import Coords
from voxkern.geometry.window import Axis
from voxkern.portable import conv
from voxkern.portable.formats import accumulator_dtype

_LEAST_SHARING_BATCH = 8


def add_coords(input: Tensor, extent: Tensor | None, output: Tensor, coords: Coords) -> None:
    output[:, : input.shape[1]] = input
    for channel, grid in enumerate(coordinate_channels(input, extent, coords), input.shape[1]):
        output[:, channel] = grid


def coordinate_channels(input: Tensor, extent: Tensor | None, coords: Coords) -> list[Tensor]:
    """Each broadcasts to (N, t, h, w)."""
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
    """In the working dtype. `geometry` is that of the input's own channels."""
    dtype, channels = accumulator_dtype(input.dtype), geometry.in_channels
    weight = weight.to(dtype)
    output = conv.forward(input.to(dtype), weight[:, :channels], None, geometry)
    if coords.radius:
        radius, its_geometry = _radius_layer(output, extent, geometry, coords)
        output += conv.forward(radius, weight[:, -1:], None, its_geometry)

    frames, lines, across = _factors(output, extent, geometry, coords)
    # (sample, filter, t, h, coordinate, w tap), then with the coordinates that share a factor along w summed.
    rows = torch.einsum(
        "fjabc,njat,njbh->nfthjc", weight[:, channels : channels + coords.rank], frames, lines
    )
    *others, last = rows.unbind(-2)
    summed = [sum(others, torch.zeros_like(last)), last]
    constant = rows.new_zeros(1) if bias is None else bias.to(dtype)
    rows = torch.cat([*summed, constant.view(-1, 1, 1, 1).expand(*rows.shape[:4], 1)], -1)
    is_planar = output.is_contiguous()
    if not is_planar:
        output = output.contiguous(memory_format=torch.channels_last_3d)
    if _is_shared(output, extent):
        return output.add_(_add_products(torch.zeros_like(output[:1]), rows, across, is_planar))
    return _add_products(output, rows, across, is_planar)


def _is_shared(output: Tensor, extent: Tensor | None) -> bool:
    """Whether to work on one sample for all. Its buffer must be a small part of the output."""
    return len(output) >= _LEAST_SHARING_BATCH and (extent is None or len(extent) == 1)


def _add_products(output: Tensor, rows: Tensor, across: Tensor, is_planar: bool) -> Tensor:
    batch = len(output)
    across = across.expand(batch, -1, -1)
    if is_planar:
        output.flatten(1, 3).baddbmm_(rows.flatten(1, 3).expand(batch, -1, -1), across)
        return output
    rows = rows.movedim(1, -1).flatten(1, 2).contiguous().expand(batch, -1, -1, -1)
    for sample, its_rows, its_across in zip(output.movedim(1, -1).flatten(1, 2), rows, across, strict=True):
        sample.baddbmm_(its_across.T.expand(len(sample), -1, -1), its_rows)
    return output


def coordinate_gradient(
    grad_output: Tensor, extent: Tensor | None, geometry: ConvGeometry, coords: Coords
) -> Tensor:
    """For each filter, the gradients of its coordinate channels' weights, then that of its bias."""
    dy = grad_output.to(accumulator_dtype(grad_output.dtype))
    if _is_shared(dy, extent):
        dy = dy.movedim(1, -1).sum(0, True).movedim(-1, 1) if dy.stride(1) == 1 else dy.sum(0, True)
    frames, lines, across = _factors(dy, extent, geometry, coords)
    is_planar = dy.stride(1) != 1
    if is_planar:
        rows = (dy.flatten(1, 3) @ across.mT).unflatten(1, dy.shape[1:4])
    else:
        rows = torch.stack(list(map(torch.matmul, across.expand(len(dy), -1, -1), dy.movedim(1, -1))))
    if len(across) == 1:
        rows = rows.sum(0, keepdim=True)
    if not is_planar:
        rows = rows.movedim(-1, 1).contiguous()
    masked, placed, plain = rows.split(geometry.axes[2].taps, -1)
    by_coordinate = torch.stack([*[masked] * (coords.rank - 1), placed], -2)
    gradients = [torch.einsum("nfthjc,njat,njbh->fjabc", by_coordinate, frames, lines).flatten(1)]
    if coords.radius:
        radius, its_geometry = _radius_layer(dy, extent, geometry, coords)
        summed = dy if len(radius) == len(dy) else dy.sum(0, keepdim=True)
        weight = dy.new_empty(its_geometry.weight_shape)
        _, d_weight, _ = conv.backward(summed, radius, weight, its_geometry, [False, True, False])
        assert d_weight is not None
        gradients.append(d_weight.flatten(1))
    return torch.cat([*gradients, plain.sum((0, 2, 3))], 1)


def _line(like: Tensor, size: int, extent: Tensor | None, axis: int) -> Tensor:
    """(1 or N, size). `axis` counts back from the last."""
    index = torch.arange(1 - size, size, 2, device=like.device)
    # The last index is `size - 1`. Python's `max` would hold a trace to its example's branch.
    unit = (index.to(accumulator_dtype(like.dtype)) / index[-1:].clamp(min=1))[None]
    if extent is None:
        return unit
    first, last = extent[:, axis, :1], extent[:, axis, 1:]
    return (first + last) / 2 + (last - first) / 2 * unit


def _grids(like: Tensor, size: Sequence[int], extent: Tensor | None, coords: Coords) -> list[Tensor]:
    """Each broadcasts to (N, t, h, w)."""
    return [
        _line(like, size[axis], extent, axis)[:, None, None].movedim(-1, axis)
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


def _under_taps(line: Tensor, axis: Axis, mode: str) -> Tensor:
    """(samples, tap, output)."""
    padded = torch.nn.functional.pad(line, (axis.before, axis.after), mode.replace("zeros", "constant"))
    return padded.unfold(1, axis.span, axis.stride)[..., :: axis.dilation].mT


def _factors(like: Tensor, extent: Tensor | None, geometry: ConvGeometry, coords: Coords) -> list[Tensor]:
    """For t and for h, (sample, coordinate, tap, output). For w, rows of masks, coordinates and ones."""
    samples = 1 if extent is None else len(extent)
    factors = []
    for index, axis in enumerate(geometry.axes, -3):
        mask = _under_taps(like.new_ones(samples, axis.size), axis, geometry.padding_modes[index])
        placed = mask
        if index >= -coords.rank:
            placed = _under_taps(_line(like, axis.size, extent, index), axis, geometry.padding_modes[index])
        if index == -1:
            factors.append(torch.cat([mask, placed, torch.ones_like(mask[:, :1])], 1))
        else:
            factors.append(torch.stack([placed if j == index else mask for j in range(-coords.rank, 0)], 1))
    return factors
