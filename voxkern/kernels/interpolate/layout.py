"""The work of one thread of the interpolation kernel, planned before the kernel is compiled.

A work item is a few results along W, for several channels, which share indices and weights. With a small
integer factor along W, every item reads the same relative offsets, so it loads each source once, in vectors.
Otherwise an item has one result along W, and finds its sources at run time.
"""

import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from voxkern.geometry.interpolate import InterpolationGeometry
from voxkern.kernels.constant import Constant
from voxkern.kernels.indexing import index_dtype
from voxkern.kernels.interpolate.config import InterpolationConfig
from voxkern.kernels.pool.layout import RowLoads, row_loads, vector_length
from voxkern.kernels.strided import Access, access_of
from voxkern.kernels.vectors import VECTOR_BYTES

_MAX_FACTOR = 8  # Up to this, float32's nearest positions are the exact ones.
_MAX_PLANNED_LENGTH = 2**20  # beyond this, rounding could move a position past the planned sources
_ITEM_WIDTH = 8  # outputs along W in a channels-last item
_MAX_SCALAR_CHANNELS = 8
_MAX_ELEMENTS = 64  # loaded per row by an item of several scalar channels; 80 spill on sm_100


class ResizeMap(Constant):
    """The compile-time arguments of the interpolation kernel."""

    is_gradient: bool
    linear: bool
    centred: bool
    copied: tuple[bool, ...]  # whether each axis keeps its length
    row: RowLoads  # the source elements that an item's results need
    loaded: RowLoads  # the elements that the item loads itself
    shuffles: bool  # It gets the rest from the threads on either side.
    advance: int  # The source's step along W between items, or 0 if sources are found at run time.
    # A group is scalar_channels * vector_channels adjacent channels.
    groups: int  # work items along the channels: one for each group, or 1 for an argmax
    groups_per_item: int  # 1, or for an argmax all the groups, which its item loops over
    scalar_channels: int  # an item's channels that are loaded one at a time, when vector_channels is 1
    vector_channels: int
    items: int  # per program
    index: Any  # the dtype of offsets
    real: Any  # the float dtype of positions

    @property
    def rounding(self) -> float:
        """A bound on a position's relative rounding error, of a few units in the last place."""
        return 2.0 ** (-50 if self.real == tl.float64 else -21)

    @property
    def writers(self) -> int:
        """The items per program that store results. With shuffles, the first and last only load."""
        return self.items - 2 * self.shuffles

    @property
    def weighs_w(self) -> bool:
        return not self.copied[2] and (self.linear or self.advance == 0)


def thread_layout(
    source: Tensor,
    result: Tensor,
    geometry: InterpolationGeometry,
    pass_name: str,
    config: InterpolationConfig,
) -> tuple[ResizeMap, Access, Access]:
    """Return the kernel's constants, and the accesses for loading the source and storing the result."""
    is_gradient = pass_name == "input_gradient"
    channels_inner = access_of(result).channels_inner
    loads, stores = (vector_length([tensor], channels_inner) for tensor in (source, result))
    stores = min(stores, VECTOR_BYTES // source.itemsize)  # A full vector of labels would fill the registers.
    vector_channels, factor = stores if channels_inner else 1, geometry.whole_factor(2)
    wanted: list[int | None]
    if factor and factor <= _MAX_FACTOR and (factor == 1 or geometry.size[2] <= _MAX_PLANNED_LENGTH):
        if channels_inner:
            inputs = max(_ITEM_WIDTH // factor >> config.half_item, 1)
        else:
            wide = loads if is_gradient else stores
            inputs = wide // math.gcd(wide, factor)
        results, advance = (inputs, inputs * factor) if is_gradient else (inputs * factor, inputs)
        wanted = _source_offsets(results, factor, geometry, is_gradient)
    else:
        results, advance, wanted = 1, 0, [*range((1 + geometry.linear) * (1 + is_gradient))]
    if channels_inner:
        loads = min(loads, stores)
    else:
        loads, stores = math.gcd(loads, advance or 1), math.gcd(stores, results)
    row = row_loads(results, advance == 0, tuple(wanted), 1)
    # Loading one extra element beside a vector along W costs L1 as much as the vector. A shuffle is cheaper,
    # but works only within one warp.
    is_one_warp = config.num_warps == 1 and config.block_items > 2
    shuffles = is_one_warp and not channels_inner and advance > 0 and row.offsets[0] < 0
    offsets = tuple(range(advance)) if shuffles else row.offsets
    loaded = row_loads(1, row.looped, offsets, 1 if channels_inner else loads)

    channels = source.shape[1]
    limit = min(_MAX_SCALAR_CHANNELS, _MAX_ELEMENTS // max(len(row.offsets), results)) >> config.half_item
    limit = max(limit, 1) if vector_channels == 1 else 1
    scalar_channels = max(count for count in range(1, limit + 1) if channels % count == 0)
    groups = channels // (scalar_channels * vector_channels)
    groups_per_item = groups if pass_name == "argmax" else 1
    mapping = ResizeMap(
        is_gradient,
        geometry.linear,
        geometry.is_centred,
        tuple(axis.is_copied for axis in geometry.axes),
        row,
        loaded,
        shuffles,
        advance,
        groups // groups_per_item,
        groups_per_item,
        scalar_channels,
        vector_channels,
        config.block_items,
        index_dtype(source, result),
        tl.float64 if geometry.position_dtype(source.dtype) == torch.float64 else tl.float32,
    )
    return mapping, Access(channels_inner, loads), Access(channels_inner, stores)


def _source_offsets(
    results: int, factor: int, geometry: InterpolationGeometry, is_gradient: bool
) -> list[int | None]:
    """List the source offsets of each of an item's results in turn, padded with None to equal lengths."""

    def reads(output: int, input: int) -> bool:
        if not geometry.linear or factor == 1:
            return output // factor == input
        if geometry.align_corners:  # positions drift by up to one input along the row
            return abs(output // factor - input) <= 1
        return abs(2 * output + 1 - factor * (2 * input + 1)) <= 2 * factor

    near = range(-factor - 1, (results + 2) * factor)
    sources = [[at for at in near if (reads(at, i) if is_gradient else reads(i, at))] for i in range(results)]
    taps = max(map(len, sources))
    return [offset for offsets in sources for offset in [*offsets, *[None] * (taps - len(offsets))]]
