"""The work of one thread of a pooling kernel, planned before the kernel is compiled.

A thread's work item is a few adjacent results along W, by `vector_channels` adjacent channels. Channels-last
tensors are read in vectors of channels. NCDHW tensors are read one channel at a time, in aligned vectors
along W that are split up in registers, so neither stride nor padding breaks the alignment.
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

_MAX_UNROLLED_TAPS = 8  # along W; the other axes are always loops
_MAX_PHASES = 4
_MAX_INDEX_CHANNELS = 4  # With int64 indices of 8 channels, the input gradient spills.


class PoolAxis(Constant):
    """One axis's window. It omits the size, which is a run-time value."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    # Only the input gradient uses the rest.
    phases: int  # the adjacent input positions that one item covers
    gcd: int  # of the stride and the dilation
    tap_step: int  # the distance between taps that read the same input
    inverse: int  # the inverse of dilation / gcd, modulo tap_step


class RowLoads(Constant):
    """One step of an item's loop: the pieces that it loads from a source row, and the results they feed."""

    results: int  # per item, along W
    taps: int  # the taps along W in one step
    looped: bool  # W takes more than one step
    starts: tuple[int, ...]  # each piece's offset from the item's position in the source
    widths: tuple[int, ...]
    offsets: tuple[int, ...]  # each loaded element's offset from that position
    element_of: tuple[int, ...]  # [result * taps + tap] gives the index of the loaded element to use, or -1


class PoolConstants(Constant):
    """The compile-time arguments of both pooling kernels."""

    t: PoolAxis
    h: PoolAxis
    w: PoolAxis
    row: RowLoads
    groups: int  # channels // vector_channels
    vector_channels: int
    items: int  # per program
    index: Any  # the dtype of offsets
    is_max: bool
    has_argmax: bool
    indices: bool  # The argmax holds torch's flat indices, not tap numbers.
    divisor: int  # 0 if it depends on the window
    count_include_pad: bool


class ThreadLayout(NamedTuple):
    row: RowLoads
    source: Access
    result: Access
    argmax: Access  # The argmax is shaped like the pooling's output.
    vector_channels: int
    phases: tuple[int, int]  # the result rows that an item covers, along T and H


def forward_layout(input: Tensor, results: Sequence[Tensor], axis: Axis, config: PoolConfig) -> ThreadLayout:
    channels_inner = access_of(input).channels_inner
    source, result = vector_length([input], channels_inner), vector_length(results, channels_inner)
    taps = max(divisor for divisor in range(1, _MAX_UNROLLED_TAPS + 1) if axis.taps % divisor == 0)
    count = 2 if config.double_run else 1  # an item's results along W
    if channels_inner:
        vector_channels, width, result = source, 1, min(source, result)
    else:
        if taps < axis.taps:  # Each step must start on a vector.
            source = math.gcd(source, taps * axis.dilation)
        count *= source // math.gcd(source, axis.stride)
        vector_channels, width, result = 1, source, math.gcd(result, count)
    offsets = tuple(
        i * axis.stride + tap * axis.dilation - axis.before for i in range(count) for tap in range(taps)
    )
    row = row_loads(count, taps < axis.taps, offsets, width)
    loads, stores = Access(channels_inner, source), Access(channels_inner, result)
    return ThreadLayout(row, loads, stores, stores, vector_channels, (1, 1))


def gradient_layout(
    sources: Sequence[Tensor], gradient: Tensor, axes: Sequence[Axis], config: PoolConfig
) -> ThreadLayout:
    channels_inner, axis = access_of(gradient).channels_inner, axes[2]
    source, result = vector_length(sources, channels_inner), vector_length([gradient], channels_inner)
    if channels_inner and sources[-1].dtype == torch.int64:
        result = min(result, _MAX_INDEX_CHANNELS)
    looped = axis.taps > _MAX_UNROLLED_TAPS or axis.stride > _MAX_PHASES
    offsets: tuple[int | None, ...] = (0,)
    count = 1
    if not looped:
        # An item spans a whole number of strides, so that every item uses the same taps.
        count = math.lcm(axis.stride, 1 if channels_inner else result) * (2 if config.double_run else 1)
        reach = [i + axis.before - tap * axis.dilation for i in range(count) for tap in range(axis.taps)]
        offsets = tuple(None if offset % axis.stride else offset // axis.stride for offset in reach)
    if channels_inner:
        vector_channels, width, source = result, 1, min(source, result)
    else:
        source, result = math.gcd(source, ceil_div(count, axis.stride)), math.gcd(result, count)
        vector_channels, width = 1, source
    phases = _item_phases(axes[0].stride), _item_phases(axes[1].stride)
    loads, stores = Access(channels_inner, source), Access(channels_inner, result)
    return ThreadLayout(
        row_loads(count, looped, offsets, width), loads, stores, loads, vector_channels, phases
    )


def launch_pooling(
    plan: Plan,
    kernel: Any,
    layout: ThreadLayout,
    source: Tensor,
    result: Tensor,
    argmax: Tensor | None,
    geometry: PoolGeometry,
    is_max: bool,
    config: PoolConfig,
) -> None:
    """Launch the forward or the gradient kernel, which take the same arguments."""
    grid = list(map(ceil_div, result.shape[2:], (*layout.phases, layout.row.results)))
    groups = geometry.channels // layout.vector_channels
    items = geometry.batch * groups * math.prod(grid)
    codes = result if argmax is None else argmax  # a placeholder, which is not accessed as the argmax
    furthest = [axis.padded_size + layout.row.results * axis.stride for axis in geometry.covered_axes]
    t, h, w = (_pool_axis(*axis[1:]) for axis in geometry.axes)
    constants = PoolConstants(
        t,
        h,
        w,
        layout.row,
        groups,
        layout.vector_channels,
        config.block_items,
        index_dtype(source, result, codes, counts=[*furthest, geometry.taps]),
        is_max,
        has_argmax=argmax is not None,
        indices=codes.dtype == torch.int64,
        divisor=0 if is_max else geometry.common_divisor or 0,
        count_include_pad=geometry.count_include_pad,
    )
    tensors = strided(source, layout.source), strided(result, layout.result), strided(codes, layout.argmax)
    taps = encode(axis.taps for axis in geometry.axes)  # as constants, they would unroll the loops
    programs, work = ceil_div(items, config.block_items), encode([items, *grid])
    plan.launch(
        kernel, programs, *tensors, work, taps, POOL=constants, num_warps=config.num_warps, num_stages=1
    )


def vector_length(tensors: Sequence[Tensor], channels_inner: bool) -> int:
    """Return the longest aligned vector, of channels or along W, that all of the tensors allow."""
    dim = 1 if channels_inner else 4
    length = VECTOR_BYTES // tensors[0].element_size()
    for tensor in tensors:
        strides = significant_strides(tensor)
        if strides.pop(dim) != 1 or tensor.data_ptr() % VECTOR_BYTES:
            return 1
        length = math.gcd(length, tensor.shape[dim], *strides)
    return length


def _item_phases(stride: int) -> int:
    """Return the stride phases per item. Too many would leave a global pooling with few threads."""
    return stride if stride <= _MAX_PHASES else 1


@functools.lru_cache(maxsize=1024)
def _pool_axis(taps: int, stride: int, dilation: int, before: int, after: int) -> PoolAxis:
    gcd = math.gcd(stride, dilation)
    tap_step = stride // gcd
    inverse = pow(dilation // gcd, -1, tap_step)
    return PoolAxis(taps, stride, dilation, before, after, _item_phases(stride), gcd, tap_step, inverse)


@functools.lru_cache(maxsize=1024)
def row_loads(count: int, looped: bool, wanted: tuple[int | None, ...], vector: int) -> RowLoads:
    """Plan a row's loads: in each vector, the narrowest aligned piece that holds its `wanted` offsets."""
    by_vector: dict[int, list[int]] = {}
    for offset in sorted({offset for offset in wanted if offset is not None}):
        by_vector.setdefault(offset // vector, []).append(offset)
    widths = tuple(1 << (hits[0] ^ hits[-1]).bit_length() for hits in by_vector.values())
    starts = tuple(hits[0] // width * width for hits, width in zip(by_vector.values(), widths, strict=True))
    offsets = tuple(start + i for start, width in zip(starts, widths, strict=True) for i in range(width))
    element_of = tuple(-1 if offset is None else offsets.index(offset) for offset in wanted)
    return RowLoads(count, len(wanted) // count, looped, starts, widths, offsets, element_of)
