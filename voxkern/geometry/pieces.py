"""Splitting of a SimNets layer's output positions into boxes that keep its offset regions intact."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from voxkern.geometry.simnets import PatchGeometry, Regions
from voxkern.geometry.window import Axis, ceil_div


class Piece(NamedTuple):
    """The indices of one box in three tensors. A box always spans all channels."""

    outputs: tuple[slice, ...]
    inputs: tuple[slice, ...]  # indexes the padded input
    groups: tuple[slice, ...]  # indexes a table that has one axis of groups per spatial axis


def pieces(geometry: PatchGeometry, max_rows: int) -> Iterator[Piece]:
    """Yield boxes of about `max_rows` (sample, position) pairs, and at least a region or period per axis."""
    budget, cuts = max_rows, []
    for axis, regions in zip(geometry.axes[:0:-1], geometry.regions[:0:-1], strict=True):
        length, step = axis.output_size, max(budget // regions.size, 1) * regions.size
        cuts.append([_cut(axis, regions, at, min(at + step, length)) for at in range(0, length, step)])
        budget = max(budget // min(step, length), 1)
    for first, *box in itertools.product(range(0, geometry.batch, budget), *reversed(cuts)):
        outputs, inputs, groups = zip(*box, strict=True)
        leading = slice(first, first + budget), slice(None)
        yield Piece((*leading, *outputs), (*leading, *inputs), groups)


def _cut(axis: Axis, regions: Regions, first: int, end: int) -> tuple[slice, slice, slice]:
    groups = slice(None) if regions.periodic else slice(first // regions.size, ceil_div(end, regions.size))
    return slice(first, end), slice(first * axis.stride, (end - 1) * axis.stride + axis.taps), groups
