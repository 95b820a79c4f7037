"""Coordinates and zones, inside a kernel.

Along an axis, the outputs whose windows have the same taps in the padding form a zone. Within a zone the
coordinate under each tap is affine in the output's position, and so is the coordinates' term of the output.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.coords import Coords, zones
from voxkern.kernels.constant import Constant
from voxkern.kernels.indexing import Spatial, decode, encode
from voxkern.kernels.strided import significant_strides


class Zoning(Constant):
    """What a kernel knows of a layer when it is compiled. Tuples are for (t, h, w)."""

    taps: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding_modes: tuple[str, ...]
    rank: int
    filters: int

    @property
    def length(self) -> int:
        return math.prod(self.taps)


class Zones(NamedTuple):
    """What a kernel learns of a layer when it runs."""

    size: Spatial  # The input's.
    outputs: Spatial
    before: Spatial  # The leading padding.
    first: Spatial  # The number of the first zone that has outputs.
    counts: Spatial  # The number of zones.


class Extent(NamedTuple):
    data: tl.tensor | None
    step: tl.tuple  # The stride between samples, encoded.


def zoning_of(geometry: ConvGeometry, coords: Coords) -> Zoning:
    _, taps, stride, dilation, _, _ = zip(*geometry.axes, strict=True)
    return Zoning(taps, stride, dilation, geometry.padding_modes, coords.rank, geometry.out_channels)


def encode_layer(geometry: ConvGeometry) -> Zones:
    by_axis = (
        (axis.size, axis.output_size, axis.before, zones(axis).start, len(zones(axis)))
        for axis in geometry.axes
    )
    return Zones(*map(encode, zip(*by_axis, strict=True)))


def extent_of(extent: torch.Tensor | None) -> Extent:
    return Extent(extent, encode([0 if extent is None else significant_strides(extent)[0]]))


@triton.jit
def decode_layer(encoded: Zones, INDEX: tl.constexpr) -> Zones:
    return Zones(*[Spatial(*decode(member, INDEX)) for member in encoded])


@triton.jit
def axis_ends(extent: Extent, sample: tl.tensor, AXIS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """Return the middle of a sample's extent along one of its axes, and half its length."""
    if extent.data is None:
        middle, half = tl.zeros((), DTYPE), tl.full((), 1.0, DTYPE)
    else:
        ends = extent.data + (sample * decode(extent.step, sample.dtype)[0] + 2 * AXIS)
        first, last = tl.load(ends), tl.load(ends + 1)
        middle, half = (first + last) * 0.5, (last - first) * 0.5
    return middle, half


@triton.jit
def fraction(numerator: tl.tensor, size: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return numerator / (size - 1), correctly rounded, so that an axis ends at exactly 1."""
    above, below = numerator.to(DTYPE), tl.maximum(size - 1, 1).to(DTYPE)
    return above / below if tl.float64 == DTYPE else tl.div_rn(above, below)


@triton.jit
def zone_of(output: tl.tuple, layer: Zones, ZONING: tl.constexpr) -> tl.tensor:
    """Return the zone of the output at (t, h, w), as a flat index into the zones of the three axes."""
    RANK: tl.constexpr = ZONING.rank
    size, _, before, first, counts = layer
    zone = 0
    for i in tl.static_range(3 - RANK, 3):
        start = output[i] * ZONING.stride[i] - before[i]
        ahead = tl.minimum(tl.cdiv(tl.maximum(-start, 0), ZONING.dilation[i]), ZONING.taps[i])
        within = tl.minimum(tl.cdiv(tl.maximum(size[i] - start, 0), ZONING.dilation[i]), ZONING.taps[i])
        zone = zone * counts[i] + (2 * ZONING.taps[i] - first[i] - ahead - within)
    return zone


@triton.jit
def _first_output(zone: tl.tensor, layer: Zones, ZONING: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """Return the first output of a zone along an axis.

    As a window slides, a new zone starts whenever a tap enters the input or leaves it. Taps enter one
    dilation apart and each leaves `size` later, so this finds the zone's event in those two series, merged.
    """
    size, outputs, before = layer.size[AXIS], layer.outputs[AXIS], layer.before[AXIS]
    TAPS: tl.constexpr = ZONING.taps[AXIS]
    DILATION: tl.constexpr = ZONING.dilation[AXIS]
    reached = tl.minimum(tl.maximum((zone + size // DILATION + 1) // 2, zone - TAPS), tl.minimum(zone, TAPS))
    passed = zone - reached
    start = (reached - TAPS) * DILATION
    start = tl.where(passed > 0, tl.maximum(start, (passed - TAPS) * DILATION + size), start)
    first = tl.cdiv(tl.maximum(start + before, 0), ZONING.stride[AXIS])
    return tl.where(zone == 0, 0, tl.where(zone > 2 * TAPS, outputs, tl.minimum(first, outputs)))


@triton.jit
def zone_box(zone: tl.tensor, layer: Zones, ZONING: tl.constexpr) -> tl.tuple:
    """Return a zone's first output, and its size, on each axis."""
    corner: tl.tuple = ()
    size: tl.tuple = ()
    for i in tl.static_range(2, -1, -1):
        axis_zone = layer.first[i] + zone % layer.counts[i]
        zone //= layer.counts[i]
        first = _first_output(axis_zone, layer, ZONING, i)
        corner, size = (first,) + corner, (_first_output(axis_zone + 1, layer, ZONING, i) - first,) + size
    return Spatial(*corner), Spatial(*size)


@triton.jit
def from_centre(output: tl.tensor, layer: Zones, AXIS: tl.constexpr) -> tl.tensor:
    """Return the position that the affine terms take. Measured from the centre, they cancel less."""
    return output - layer.outputs[AXIS] // 2


@triton.jit
def affine_coordinates(
    tap: tl.tensor,
    corner: tl.tuple,
    extent: Extent,
    sample: tl.tensor,
    layer: Zones,
    ZONING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """Return each coordinate under a tap as constant + slope * from_centre(o), in the zone at `corner`."""
    RANK: tl.constexpr = ZONING.rank
    is_data = tap < ZONING.length
    constants: tl.tuple = ()
    slopes: tl.tuple = ()
    for i in tl.static_range(2, 2 - RANK, -1):
        size = layer.size[i]
        reach = tap % ZONING.taps[i] * ZONING.dilation[i] - layer.before[i]
        tap //= ZONING.taps[i]
        at = corner[i] * ZONING.stride[i] + reach
        is_ahead, is_past = at < 0, at >= size
        # This is the index at the centre, were the zone to extend there.
        index = layer.outputs[i] // 2 * ZONING.stride[i] + reach
        step = tl.zeros_like(index) + ZONING.stride[i]
        if ZONING.padding_modes[i] == "zeros":
            is_data &= ~(is_ahead | is_past)
        elif ZONING.padding_modes[i] == "reflect":
            index = tl.where(is_ahead, -index, tl.where(is_past, 2 * (size - 1) - index, index))
            step = tl.where(is_ahead | is_past, -step, step)
        elif ZONING.padding_modes[i] == "replicate":
            index = tl.where(is_ahead, 0, tl.where(is_past, size - 1, index))
            step = tl.where(is_ahead | is_past, 0, step)
        else:
            index = tl.where(is_ahead, index + size, tl.where(is_past, index - size, index))
        middle, half = axis_ends(extent, sample, i + RANK - 3, DTYPE)
        constants = (middle + half * fraction(2 * index - (size - 1), size, DTYPE),) + constants
        slopes = (half * fraction(2 * step, size, DTYPE),) + slopes
    constants = [tl.where(is_data, constant, 0.0) for constant in constants]
    return constants, [tl.where(is_data, slope, 0.0) for slope in slopes]
