"""What a thread of the interpolation kernel does, worked out before it is compiled.

Its item is a run of results along W, of several channels, which share their indices and their weights. With
a small whole factor along W, every item meets the same neighbours, so it loads each once, in vectors.
Otherwise the run is one result, and finds its neighbours at run time.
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
from voxkern.kernels.pool.layout import Line, line_loads, vector_length
from voxkern.kernels.strided import Access, access_of

_MOST_FACTOR = 8  # up to this, float32's nearest positions are the exact ones
_MOST_PLANNED_LENGTH = 2**20  # and beyond this, rounding could move a position past a planned neighbour
_MOST_FLOAT32_LENGTH = 2**24
_RUN = 8  # outputs of a channels-last item
_MOST_PLANES = 8
_MOST_ENTRIES = 64  # that an item of several planes loads from a line. 80 spill on sm_100


class Mapping(Constant):
    """What the kernel knows when it is compiled."""

    is_gradient: bool
    linear: bool
    centred: bool
    copied: tuple[bool, ...]  # for each axis
    line: Line  # the entries that an item's results meet
    loaded: Line  # those that it loads
    borrows: bool  # it takes the rest from the items on either side
    advance: int  # of the source from one item to the next, or 0 if the neighbours are found at run time
    groups: int  # of `planes` times `lanes` channels
    planes: int  # channels that are loaded one by one, where there are no vectors of them
    lanes: int
    items: int  # of a program
    index: Any  # the type of offsets
    real: Any  # and of positions

    @property
    def rounding(self) -> float:
        """A few units in the last place of a position."""
        return 2.0 ** (-50 if self.real == tl.float64 else -21)

    @property
    def makers(self) -> int:
        """The items of a program that make results. The first and the last may only lend their entries."""
        return self.items - 2 * self.borrows

    @property
    def weighs_w(self) -> bool:
        return not self.copied[2] and (self.linear or self.advance == 0)


def thread_layout(
    source: Tensor,
    result: Tensor,
    geometry: InterpolationGeometry,
    is_gradient: bool,
    config: InterpolationConfig,
) -> tuple[Mapping, Access, Access]:
    """With how the source is loaded, and how the result is stored."""
    channels_inner = access_of(result).channels_inner
    loads, stores = (vector_length([one], channels_inner) for one in (source, result))
    lanes, factor = stores if channels_inner else 1, geometry.whole_factor(2)
    wanted: list[int | None]
    if factor and factor <= _MOST_FACTOR and (factor == 1 or geometry.size[2] <= _MOST_PLANNED_LENGTH):
        if channels_inner:
            inputs = max(_RUN // factor >> config.half_item, 1)
        else:
            wide = loads if is_gradient else stores
            inputs = wide // math.gcd(wide, factor)
        run, advance = (inputs, inputs * factor) if is_gradient else (inputs * factor, inputs)
        wanted = _neighbours(run, factor, geometry, is_gradient)
    else:
        run, advance, wanted = 1, 0, [*range((1 + geometry.linear) * (1 + is_gradient))]
    if channels_inner:
        loads = min(loads, stores)
    else:
        loads, stores = math.gcd(loads, advance or 1), math.gcd(stores, run)
    line = line_loads(run, advance == 0, tuple(wanted), 1)
    # A load of one entry beside a vector along W costs L1 as much as the vector does. A shuffle is cheaper,
    # but only within one warp.
    borrows = (
        config.num_warps == 1
        and config.block_items > 2
        and not channels_inner
        and advance > 0
        and line.places[0] < 0
    )
    own = tuple(range(advance)) if borrows else line.places
    loaded = line_loads(1, line.looped, own, 1 if channels_inner else loads)

    channels = source.shape[1]
    most = (
        min(_MOST_PLANES, _MOST_ENTRIES // max(len(line.places), run)) >> config.half_item
        if lanes == 1
        else 1
    )
    planes = max(count for count in range(1, max(most, 1) + 1) if channels % count == 0)
    longest = max(max(axis[:2]) for axis in geometry.axes)
    is_wide = longest > _MOST_FLOAT32_LENGTH or (geometry.linear and source.dtype == torch.float64)
    mapping = Mapping(
        is_gradient,
        geometry.linear,
        geometry.is_centred,
        tuple(axis.is_copied for axis in geometry.axes),
        line,
        loaded,
        borrows,
        advance,
        channels // (planes * lanes),
        planes,
        lanes,
        config.block_items,
        index_dtype(source, result),
        tl.float64 if is_wide else tl.float32,
    )
    return mapping, Access(channels_inner, loads), Access(channels_inner, stores)


def _neighbours(
    run: int, factor: int, geometry: InterpolationGeometry, is_gradient: bool
) -> list[int | None]:
    """The sources of each result of a run in turn, filled up with None to the same number."""

    def meets(output: int, input: int) -> bool:
        if not geometry.linear or factor == 1:
            return output // factor == input
        if geometry.align_corners:  # the positions drift by most of an input along the line
            return abs(output // factor - input) <= 1
        return abs(2 * output + 1 - factor * (2 * input + 1)) <= 2 * factor

    near = range(-factor - 1, (run + 2) * factor)
    found = [
        [at for at in near if (meets(at, slot) if is_gradient else meets(slot, at))] for slot in range(run)
    ]
    taps = max(map(len, found))
    return [place for places in found for place in [*places, *[None] * (taps - len(places))]]
