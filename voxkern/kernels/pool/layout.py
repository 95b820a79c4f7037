"""What a thread of a pooling kernel does, worked out before it is compiled.

A thread's item is a run of neighbouring results along W, times `lanes` neighbouring channels. Channels-last
tensors are read in vectors of channels. Others have one lane, and are read in vectors along W, which are
taken apart in registers: so a stride or a padding costs no alignment.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.geometry.pool import PoolGeometry
from voxkern.geometry.window import Axis, ceil_div
from voxkern.kernels.constant import Constant
from voxkern.kernels.indexing import encode, index_dtype
from voxkern.kernels.pool.config import PoolConfig
from voxkern.kernels.strided import Access, access_of, significant_strides, strided
from voxkern.kernels.vectors import VECTOR_BYTES
from voxkern.runtime.plan import Plan

_MOST_UNROLLED_TAPS = 8  # along W. The other axes are always loops
_MOST_CELL = 4
_MOST_INDEX_LANES = 4  # with 8 lanes of int64 indices, the input gradient spills


class PoolAxis(Constant):
    """An axis without its size."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    # The rest serves the input gradient.
    cell: int  # neighbouring inputs that one item covers
    common: int  # the greatest common divisor of the stride and the dilation
    tap_step: int  # between the taps that reach one input
    inverse: int  # of dilation / common, modulo tap_step


class Line(Constant):
    """One step of an item's loop: the pieces of a source line that it loads, and the results they feed."""

    run: int  # results of an item
    taps: int  # of W, in one step
    looped: bool  # W takes more than one step
    starts: tuple[int, ...]  # of each piece, from the item's place in the source
    widths: tuple[int, ...]
    places: tuple[int, ...]  # of each entry of the pieces
    entries: tuple[int, ...]  # which of those serves [result * taps + tap], or -1


class Pooling(Constant):
    """What a kernel knows when it is compiled."""

    t: PoolAxis
    h: PoolAxis
    w: PoolAxis
    line: Line
    groups: int  # of `lanes` channels
    lanes: int
    items: int  # of a program
    index: Any  # the type of offsets
    is_max: bool
    has_winners: bool
    indices: bool  # winners are flat indices, not tap numbers
    divisor: int  # 0 if it depends on the window
    count_include_pad: bool


class ThreadLayout(NamedTuple):
    line: Line
    source: Access
    result: Access
    winners: Access  # they are shaped like the pooling's output
    lanes: int
    cells: tuple[int, int]  # lines of the result that an item covers, along T and H


def forward_layout(input: Tensor, results: Sequence[Tensor], axis: Axis, config: PoolConfig) -> ThreadLayout:
    channels_inner = access_of(input).channels_inner
    source, result = vector_length([input], channels_inner), vector_length(results, channels_inner)
    taps = max(count for count in range(1, _MOST_UNROLLED_TAPS + 1) if axis.taps % count == 0)
    run = 2 if config.double_run else 1
    if channels_inner:
        lanes, width, result = source, 1, min(source, result)
    else:
        if taps < axis.taps:  # each step must start on a vector
            source = math.gcd(source, taps * axis.dilation)
        run *= source // math.gcd(source, axis.stride)
        lanes, width, result = 1, source, math.gcd(result, run)
    places = tuple(
        slot * axis.stride + tap * axis.dilation - axis.before for slot in range(run) for tap in range(taps)
    )
    line = line_loads(run, taps < axis.taps, places, width)
    loads, stores = Access(channels_inner, source), Access(channels_inner, result)
    return ThreadLayout(line, loads, stores, stores, lanes, (1, 1))


def gradient_layout(
    sources: Sequence[Tensor], gradient: Tensor, axes: Sequence[Axis], config: PoolConfig
) -> ThreadLayout:
    channels_inner, axis = access_of(gradient).channels_inner, axes[2]
    source, result = vector_length(sources, channels_inner), vector_length([gradient], channels_inner)
    if channels_inner and sources[-1].dtype == torch.int64:
        result = min(result, _MOST_INDEX_LANES)
    looped = axis.taps > _MOST_UNROLLED_TAPS or axis.stride > _MOST_CELL
    places: tuple[int | None, ...] = (0,)
    run = 1
    if not looped:
        # A whole number of strides, so that every item meets the same taps.
        run = math.lcm(axis.stride, 1 if channels_inner else result) * (2 if config.double_run else 1)
        reach = [slot + axis.before - tap * axis.dilation for slot in range(run) for tap in range(axis.taps)]
        places = tuple(None if one % axis.stride else one // axis.stride for one in reach)
    if channels_inner:
        lanes, width, source = result, 1, min(source, result)
    else:
        source, result = math.gcd(source, ceil_div(run, axis.stride)), math.gcd(result, run)
        lanes, width = 1, source
    line, cells = line_loads(run, looped, places, width), (_cell(axes[0].stride), _cell(axes[1].stride))
    loads, stores = Access(channels_inner, source), Access(channels_inner, result)
    return ThreadLayout(line, loads, stores, loads, lanes, cells)


def launch_pooling(
    plan: Plan,
    kernel: Any,
    layout: ThreadLayout,
    source: Tensor,
    result: Tensor,
    winners: Tensor | None,
    geometry: PoolGeometry,
    is_max: bool,
    config: PoolConfig,
) -> None:
    """Both kernels take the same arguments."""
    grid = [ceil_div(*pair) for pair in zip(result.shape[2:], (*layout.cells, layout.line.run), strict=True)]
    groups = geometry.channels // layout.lanes
    items = geometry.batch * groups * math.prod(grid)
    record = result if winners is None else winners  # a stand-in, which is never touched under that name
    furthest = [axis.padded_size + layout.line.run * axis.stride for axis in geometry.covered_axes]
    t, h, w = (_pool_axis(*axis[1:]) for axis in geometry.axes)
    pooling = Pooling(
        t,
        h,
        w,
        layout.line,
        groups,
        layout.lanes,
        config.block_items,
        index_dtype(source, result, record, counts=[*furthest, geometry.taps]),
        is_max,
        has_winners=winners is not None,
        indices=record.dtype == torch.int64,
        divisor=0 if is_max else geometry.common_divisor or 0,
        count_include_pad=geometry.count_include_pad,
    )
    tensors = strided(source, layout.source), strided(result, layout.result), strided(record, layout.winners)
    taps = encode(axis.taps for axis in geometry.axes)  # as constants, they would unroll the loops
    programs, work = ceil_div(items, config.block_items), encode([items, *grid])
    plan.launch(
        kernel, programs, *tensors, work, taps, POOL=pooling, num_warps=config.num_warps, num_stages=1
    )


def vector_length(tensors: Sequence[Tensor], channels_inner: bool) -> int:
    """The most neighbours, in channels or along W, that always form an aligned vector in every tensor."""
    dim = 1 if channels_inner else 4
    length = VECTOR_BYTES // tensors[0].element_size()
    for tensor in tensors:
        strides = significant_strides(tensor)
        if strides.pop(dim) != 1 or tensor.data_ptr() % VECTOR_BYTES:
            return 1
        length = math.gcd(length, tensor.shape[dim], *strides)
    return length


def _cell(stride: int) -> int:
    """Long cells would leave a global pooling with too few threads."""
    return stride if stride <= _MOST_CELL else 1


@functools.lru_cache(maxsize=1024)
def _pool_axis(taps: int, stride: int, dilation: int, before: int, after: int) -> PoolAxis:
    common = math.gcd(stride, dilation)
    tap_step = stride // common
    inverse = pow(dilation // common, -1, tap_step)
    return PoolAxis(taps, stride, dilation, before, after, _cell(stride), common, tap_step, inverse)


@functools.lru_cache(maxsize=1024)
def line_loads(run: int, looped: bool, wanted: tuple[int | None, ...], vector: int) -> Line:
    """From each vector that holds a wanted place, it loads the narrowest aligned piece that holds all."""
    by_vector: dict[int, list[int]] = {}
    for place in sorted({place for place in wanted if place is not None}):
        by_vector.setdefault(place // vector, []).append(place)
    widths = tuple(1 << (held[0] ^ held[-1]).bit_length() for held in by_vector.values())
    starts = tuple(held[0] // width * width for held, width in zip(by_vector.values(), widths, strict=True))
    places = tuple(start + lane for start, width in zip(starts, widths, strict=True) for lane in range(width))
    entries = tuple(-1 if place is None else places.index(place) for place in wanted)
    return Line(run, len(wanted) // run, looped, starts, widths, places, entries)
