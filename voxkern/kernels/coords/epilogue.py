"""CoordConv's fprop, as an epilogue that adds the coordinate channels' term to a plain convolution.

    term[n, f, o] = table[n, zone of o, 0, f] + sum over axes j of table[n, zone of o, 1 + j, f] * o[j]

A small kernel first makes that table from the coordinate channels' weights and the bias, in float32.
"""

import math

import torch
import triton
import triton.language as tl

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.coords import Coords, zones
from voxkern.geometry.window import ceil_div
from voxkern.kernels.conv.fusion import Epilogue, Place
from voxkern.kernels.coords.radius import radius_term
from voxkern.kernels.coords.zones import (
    Extent,
    Zones,
    affine_coordinates,
    decode_layer,
    encode_layer,
    extent_of,
    from_centre,
    zone_box,
    zone_of,
    zoning_of,
)
from voxkern.kernels.indexing import decode, encode, index_dtype
from voxkern.kernels.tiling import Blocks, new_accumulator, program_number, take_block
from voxkern.portable.formats import accumulator_dtype
from voxkern.runtime.plan import Plan

_BLOCK_FILTERS = 32
_BLOCK_TAPS = 32


@triton.jit
def zone_table_kernel(
    weight: tl.tensor,
    bias: tl.tensor | None,
    extent: Extent,
    table: tl.tensor,
    layer: Zones,
    ZONING: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Sum the intercepts and the slopes over the taps, for one (sample, zone) and BLOCK.m filters."""
    RANK: tl.constexpr = ZONING.rank
    DTYPE: tl.constexpr = table.dtype.element_ty
    layer = decode_layer(layer, BLOCK.index)
    count = layer.counts.t * layer.counts.h * layer.counts.w
    f, row = take_block(program_number(first_program, BLOCK.index), ZONING.filters, BLOCK.m)
    is_filter = f < ZONING.filters
    corner, _size = zone_box(row % count, layer, ZONING)

    constant = new_accumulator(table, BLOCK.m, BLOCK.n)
    accs = [constant] * RANK
    for first in range(0, ZONING.length, BLOCK.n):
        tap = tl.cast(first, BLOCK.index) + tl.arange(0, BLOCK.n)[None, :]
        constants, slopes = affine_coordinates(tap, corner, extent, row // count, layer, ZONING, DTYPE)
        updated: tl.tuple = []
        for j in tl.static_range(RANK):
            offset = (f[:, None] * RANK + j) * ZONING.length + tap
            weights = tl.load(weight + offset, is_filter[:, None] & (tap < ZONING.length), 0.0).to(DTYPE)
            constant += weights * constants[j]
            updated += [accs[j] + weights * slopes[j]]
        accs = updated

    table += row * ((1 + RANK) * ZONING.filters) + f
    intercept = tl.sum(constant, 1)
    if bias is not None:
        intercept += tl.load(bias + f, is_filter, 0.0).to(DTYPE)
    tl.store(table, intercept, is_filter)
    for j in tl.static_range(RANK):
        tl.store(table + (1 + j) * ZONING.filters, tl.sum(accs[j], 1), is_filter)


@triton.jit
def _add_term(
    tile: tl.tensor,
    place: Place,
    table: tl.tensor,
    radius: tl.tensor | None,
    layer: Zones,
    steps: tl.tuple,
    ZONING: tl.constexpr,
) -> tl.tensor:
    RANK: tl.constexpr = ZONING.rank
    output = (place.t, place.h, place.w)
    layer = decode_layer(layer, place.sample.dtype)
    table_step, radius_step = decode(steps, place.sample.dtype)
    row = place.sample * table_step + zone_of(output, layer, ZONING)
    table += row * ((1 + RANK) * ZONING.filters) + place.channel
    term = tl.load(table)
    for j in tl.static_range(RANK):
        distance = from_centre(output[3 - RANK + j], layer, 3 - RANK + j).to(term.dtype)
        term += tl.load(table + (1 + j) * ZONING.filters) * distance
    if radius is not None:
        position = (
            place.sample * radius_step + (place.t * layer.outputs.h + place.h) * layer.outputs.w + place.w
        )
        term += tl.load(radius + (position * ZONING.filters + place.channel))
    return tile + term


def coordinate_epilogue(
    plan: Plan,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    extent: torch.Tensor | None,
    geometry: ConvGeometry,
    coords: Coords,
) -> Epilogue:
    """Build the table, and return the epilogue that reads it. `geometry` counts no coordinate channels."""
    linear = weight.narrow(1, geometry.in_channels, coords.rank)
    zoning, layer = zoning_of(geometry, coords), encode_layer(geometry)
    samples = 1 if extent is None else len(extent)
    count = math.prod(len(zones(axis)) for axis in geometry.axes)
    table = plan.empty(samples, count, 1 + coords.rank, len(weight), dtype=accumulator_dtype(weight.dtype))
    index = index_dtype(table, weight, counts=[4 * axis.padded_size for axis in geometry.axes])
    block = Blocks(index, _BLOCK_FILTERS, _BLOCK_TAPS)
    arguments = plan.contiguous(linear), plan.contiguous(bias), extent_of(extent), table, layer, zoning, block
    plan.launch(zone_table_kernel, samples * count * ceil_div(len(weight), block.m), *arguments)
    radius = radius_term(plan, weight, extent, geometry, coords) if coords.radius else None
    positions = math.prod(axis.output_size for axis in geometry.axes)
    sample_steps = encode((count, positions) if samples > 1 else (0, 0))
    return Epilogue(_add_term, (table, radius, layer, sample_steps), (zoning,))
