"""Interpolation, and its gradient.

    result[r] = the sum over sources s of weight(r.t, s.t) * weight(r.h, s.h) * weight(r.w, s.w) * source[s]

The source is the input, or the output gradient. A thread first blends the few source rows that its work item
needs along T and H, and then blends their elements along W. An element whose weight is zero is skipped, so
that an infinity there does not become NaN.
"""

import triton
import triton.language as tl

from voxkern.kernels.indexing import Spatial, in_range
from voxkern.kernels.interpolate.positions import AxisScale, axis_scale, sources_of, weight_of
from voxkern.kernels.pool.rows import Items, load_row, numbered_items, store_row
from voxkern.kernels.strided import Strided, rows_of
from voxkern.kernels.tiling import new_accumulator, program_number


@triton.jit
def _at_channel(items: Items, C: tl.constexpr, MAP: tl.constexpr) -> Items:
    exists, sample, channel, t, h, w = items
    return Items(exists, sample, channel * MAP.scalar_channels + C, t, h, w)


@triton.jit
def _source_weight(
    result: tl.tensor, source: tl.tensor, axis: AxisScale, COPIED: tl.constexpr, MAP: tl.constexpr
) -> tl.tuple:
    """Return a source's weight along one axis, and whether the source contributes at all."""
    weight, is_used = tl.full(result.shape, 1.0, MAP.real), tl.full(result.shape, True, tl.int1)
    if not COPIED and (MAP.linear or MAP.is_gradient):
        linear = weight_of(result.to(MAP.real), source.to(MAP.real), axis, MAP)
        is_used = linear > 0
        if MAP.is_gradient:
            is_used &= source.to(MAP.real) <= axis.last_output
        if MAP.linear:
            weight = linear
    return weight, is_used


@triton.jit
def _add_row(sums: tl.tuple, row: tl.tuple, weight: tl.tensor) -> tl.tuple:
    return [sums[i] + weight * row[i].to(weight.dtype) for i in tl.tuple(range(len(sums)))]


@triton.jit
def _with_neighbours(own: tl.tuple, start: tl.tensor, width: tl.tensor, MAP: tl.constexpr) -> tl.tuple:
    """Extend the elements that a thread loaded with those that it needs from its neighbours, by shuffles."""
    OFFSETS: tl.constexpr = MAP.row.offsets
    thread = tl.arange(0, MAP.items)[:, None]
    row: tl.tuple = []
    for i in tl.static_range(len(OFFSETS)):
        element = own[(OFFSETS[i] + MAP.advance) % MAP.advance]
        if OFFSETS[i] < 0 or OFFSETS[i] >= MAP.advance:
            neighbour = (thread + (-1 if OFFSETS[i] < 0 else 1)) & (MAP.items - 1)
            element = tl.where(in_range(start + OFFSETS[i], width), tl.gather(element, neighbour, 0), 0.0)
        row += [element]
    return row


@triton.jit
def _add_along_w(
    acc: tl.tuple, row: tl.tuple, first: tl.tensor, start: tl.tensor, axis: AxisScale, MAP: tl.constexpr
) -> tl.tuple:
    """Blend a row along W into `acc`. The item's first result is `first`, and offsets count from `start`."""
    ROW: tl.constexpr = MAP.row
    TAPS: tl.constexpr = ROW.taps
    updated: tl.tuple = []
    for i in tl.static_range(len(acc)):
        total = acc[i]
        for tap in tl.static_range(TAPS):
            if ROW.element_of[i * TAPS + tap] >= 0:
                value = row[ROW.element_of[i * TAPS + tap]]
                if MAP.weighs_w:
                    source = start.to(MAP.real) + ROW.offsets[ROW.element_of[i * TAPS + tap]]
                    weight = weight_of(first.to(MAP.real) + i, source, axis, MAP)
                    total = tl.where(weight > 0, total + weight.to(total.dtype) * value, total)
                else:
                    total += value
        updated += [total]
    return updated


@triton.jit
def own_items(
    result: Strided, grid: tl.tuple, MAP: tl.constexpr, first_program: tl.tensor | None
) -> tl.tuple:
    """Return each thread's work item, the position of its first result, and whether the thread stores it."""
    writer = tl.arange(0, MAP.items)[:, None] - (1 if MAP.shuffles else 0)
    item = tl.maximum(program_number(first_program, MAP.index) * MAP.writers + writer, 0)
    items = numbered_items(item, grid, MAP, result.access)
    first = Spatial(items.t, items.h, items.w * MAP.row.results)
    return items, first, items.exists & (writer >= 0) & (writer < MAP.writers)


@triton.jit
def interpolated(
    source: Strided, result: Strided, items: Items, first: Spatial, scales: tl.tuple, MAP: tl.constexpr
) -> tl.tuple:
    """Return a row for each of an item's scalar channels, with RESULTS adjacent results along W."""
    ROW: tl.constexpr = MAP.row
    RESULTS: tl.constexpr = ROW.results
    ELEMENTS: tl.constexpr = len(MAP.loaded.offsets)
    SCALARS: tl.constexpr = MAP.scalar_channels
    source_size, result_size = rows_of(source, MAP.index), rows_of(result, MAP.index)
    t_axis = axis_scale(scales[0], source_size.t, result_size.t, MAP)
    h_axis = axis_scale(scales[1], source_size.h, result_size.h, MAP)
    w_axis = axis_scale(scales[2], source_size.w, result_size.w, MAP)
    t_start, frames = sources_of(first.t, t_axis, MAP.copied[0], MAP)
    h_start, rows = sources_of(first.h, h_axis, MAP.copied[1], MAP)
    if ROW.looped:
        w_start, width = sources_of(first.w, w_axis, False, MAP)
    else:
        w_start, width = items.w * MAP.advance, 1

    zero = new_accumulator(source.data, MAP.items, MAP.vector_channels) * -1.0  # -0 + x is x, even for -0
    acc = [[zero] * RESULTS] * SCALARS
    for step in range(0, width, ROW.taps):
        blended = [[zero] * ELEMENTS] * SCALARS
        for frame in range(frames):
            t_weight, t_used = _source_weight(first.t, t_start + frame, t_axis, MAP.copied[0], MAP)
            for row in range(rows):
                h_weight, h_used = _source_weight(first.h, h_start + row, h_axis, MAP.copied[1], MAP)
                at = Spatial(t_start + frame, h_start + row, w_start + step)
                weight, used = (t_weight * h_weight).to(zero.dtype), items.exists & t_used & h_used
                blended = [
                    _add_row(
                        blended[c],
                        load_row(source, _at_channel(items, c, MAP), at, used, 0.0, MAP.loaded),
                        weight,
                    )
                    for c in tl.tuple(range(SCALARS))
                ]
        if MAP.shuffles:
            blended = [_with_neighbours(own, w_start, source_size.w, MAP) for own in blended]
        acc = [
            _add_along_w(acc[c], blended[c], first.w, w_start + step, w_axis, MAP)
            for c in tl.tuple(range(SCALARS))
        ]
    return acc


@triton.jit
def interpolate_kernel(
    source: Strided,
    result: Strided,
    grid: tl.tuple,
    scales: tl.tuple,
    MAP: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    items, first, writes = own_items(result, grid, MAP, first_program)
    rows = interpolated(source, result, items, first, scales, MAP)
    for c in tl.static_range(len(rows)):
        store_row(result, _at_channel(items, c, MAP), first, writes, rows[c])
