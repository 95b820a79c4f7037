"""Interpolation, and its gradient.

    result[r] = the sum over sources s of weight(r.t, s.t) * weight(r.h, s.h) * weight(r.w, s.w) * source[s]

The source is the input, or the output's gradient. A thread first mixes the few lines that its item meets
along T and H, and then their entries along W. An entry whose weight is zero is left out, infinite or not.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from voxkern.geometry.interpolate import InterpolationGeometry
from voxkern.geometry.window import ceil_div
from voxkern.kernels.indexing import Spatial, encode, in_range
from voxkern.kernels.interpolate.config import InterpolationConfig
from voxkern.kernels.interpolate.layout import thread_layout
from voxkern.kernels.interpolate.positions import Ruler, encode_scales, ruler_of, sources_of, weight_of
from voxkern.kernels.pool.lines import Items, load_line, numbered_items, store_line
from voxkern.kernels.strided import Strided, rows_of, strided
from voxkern.kernels.tiling import new_accumulator, program_number
from voxkern.runtime.plan import Plan


@triton.jit
def _plane(items: Items, PLANE: tl.constexpr, MAP: tl.constexpr) -> Items:
    return Items(items.exists, items.sample, items.channel * MAP.planes + PLANE, items.t, items.h, items.w)


@triton.jit
def _share(
    result: tl.tensor, source: tl.tensor, ruler: Ruler, COPIED: tl.constexpr, MAP: tl.constexpr
) -> tl.tuple:
    """A source's weight, and whether it counts."""
    weight, counts = tl.full(result.shape, 1.0, MAP.real), tl.full(result.shape, True, tl.int1)
    if not COPIED and (MAP.linear or MAP.is_gradient):
        found = weight_of(result.to(MAP.real), source.to(MAP.real), ruler, MAP)
        counts = found > 0
        if MAP.is_gradient:
            counts &= source.to(MAP.real) <= ruler.last_output
        if MAP.linear:
            weight = found
    return weight, counts


@triton.jit
def _add_line(sums: tl.tuple, line: tl.tuple, weight: tl.tensor) -> tl.tuple:
    return [sums[i] + weight * line[i].to(weight.dtype) for i in tl.tuple(range(len(sums)))]


@triton.jit
def _with_borrowed(
    own: tl.tuple, thread: tl.tensor, start: tl.tensor, width: tl.tensor, MAP: tl.constexpr
) -> tl.tuple:
    PLACES: tl.constexpr = MAP.line.places
    line: tl.tuple = []
    for i in tl.static_range(len(PLACES)):
        entry = own[(PLACES[i] + MAP.advance) % MAP.advance]
        if PLACES[i] < 0 or PLACES[i] >= MAP.advance:
            lender = (thread + (-1 if PLACES[i] < 0 else 1)) & (MAP.items - 1)
            entry = tl.where(in_range(start + PLACES[i], width), tl.gather(entry, lender, 0), 0.0)
        line += [entry]
    return line


@triton.jit
def _add_along_w(
    totals: tl.tuple, line: tl.tuple, first: tl.tensor, start: tl.tensor, ruler: Ruler, MAP: tl.constexpr
) -> tl.tuple:
    """`first` is the run's first result, and `start` is where the line's places count from."""
    LINE: tl.constexpr = MAP.line
    TAPS: tl.constexpr = LINE.taps
    updated: tl.tuple = []
    for slot in tl.static_range(len(totals)):
        total = totals[slot]
        for tap in tl.static_range(TAPS):
            if LINE.entries[slot * TAPS + tap] >= 0:
                value = line[LINE.entries[slot * TAPS + tap]]
                if MAP.weighs_w:
                    source = start.to(MAP.real) + LINE.places[LINE.entries[slot * TAPS + tap]]
                    weight = weight_of(first.to(MAP.real) + slot, source, ruler, MAP)
                    total = tl.where(weight > 0, total + weight.to(total.dtype) * value, total)
                else:
                    total += value
        updated += [total]
    return updated


@triton.jit
def interpolate_kernel(
    source: Strided,
    result: Strided,
    grid: tl.tuple,
    scales: tl.tuple,
    MAP: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Each thread makes one item: a run of results along w, in each of its planes."""
    LINE: tl.constexpr = MAP.line
    RUN: tl.constexpr = LINE.run
    ENTRIES: tl.constexpr = len(MAP.loaded.places)
    PLANES: tl.constexpr = MAP.planes
    thread = tl.arange(0, MAP.items)[:, None]
    maker = thread - (1 if MAP.borrows else 0)
    number = tl.maximum(program_number(first_program, MAP.index) * MAP.makers + maker, 0)
    items = numbered_items(number, grid, MAP, result.access)
    first = Spatial(items.t, items.h, items.w * RUN)
    old, new = rows_of(source, MAP.index), rows_of(result, MAP.index)
    t_ruler = ruler_of(scales[0], old.t, new.t, MAP)
    h_ruler = ruler_of(scales[1], old.h, new.h, MAP)
    w_ruler = ruler_of(scales[2], old.w, new.w, MAP)
    t_start, frames = sources_of(first.t, t_ruler, MAP.copied[0], MAP)
    h_start, lines = sources_of(first.h, h_ruler, MAP.copied[1], MAP)
    if LINE.looped:
        w_start, width = sources_of(first.w, w_ruler, False, MAP)
    else:
        w_start, width = items.w * MAP.advance, 1

    zero = new_accumulator(source.data, MAP.items, MAP.lanes) * -1.0  # adding to -0 changes nothing
    totals = [[zero] * RUN] * PLANES
    for step in range(0, width, LINE.taps):
        mixed = [[zero] * ENTRIES] * PLANES
        for frame in range(frames):
            t_weight, t_counts = _share(first.t, t_start + frame, t_ruler, MAP.copied[0], MAP)
            for line in range(lines):
                h_weight, h_counts = _share(first.h, h_start + line, h_ruler, MAP.copied[1], MAP)
                at = Spatial(t_start + frame, h_start + line, w_start + step)
                weight, counts = (t_weight * h_weight).to(zero.dtype), items.exists & t_counts & h_counts
                mixed = [
                    _add_line(
                        mixed[p],
                        load_line(source, _plane(items, p, MAP), at, counts, 0.0, MAP.loaded),
                        weight,
                    )
                    for p in tl.tuple(range(PLANES))
                ]
        if MAP.borrows:
            mixed = [_with_borrowed(own, thread, w_start, old.w, MAP) for own in mixed]
        totals = [
            _add_along_w(totals[p], mixed[p], first.w, w_start + step, w_ruler, MAP)
            for p in tl.tuple(range(PLANES))
        ]
    makes = items.exists & (maker >= 0) & (maker < MAP.makers)
    for plane in tl.static_range(PLANES):
        store_line(result, _plane(items, plane, MAP), first, makes, totals[plane])


def gather(
    plan: Plan,
    source: Tensor,
    result: Tensor,
    geometry: InterpolationGeometry,
    is_gradient: bool,
    config: InterpolationConfig,
) -> None:
    """Fills the output from the input, or the input's gradient from the output's."""
    mapping, loads, stores = thread_layout(source, result, geometry, is_gradient, config)
    grid = [*result.shape[2:4], ceil_div(result.shape[4], mapping.line.run)]
    items = len(result) * mapping.groups * math.prod(grid)
    plan.launch(
        interpolate_kernel,
        ceil_div(items, mapping.makers),
        strided(source, loads),
        strided(result, stores),
        encode([items, *grid]),
        tuple(map(encode_scales, geometry.axes)),
        MAP=mapping,
        num_warps=config.num_warps,
        num_stages=1,
    )
