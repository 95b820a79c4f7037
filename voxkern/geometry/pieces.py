"""A grid of output positions, cut into boxes that keep its regions whole."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from voxkern.geometry.simnets import PatchGeometry, Regions
from voxkern.geometry.window import Axis, ceil_div


class Piece(NamedTuple):
    """Each indexes a tensor. All span its channels."""

    outputs: tuple[slice, ...]
    inputs: tuple[slice, ...]  # of the padded input
    groups: tuple[slice, ...]  # of a table with an axis for each spatial one's groups


def pieces(geometry: PatchGeometry, most_rows: int) -> Iterator[Piece]:
    """Each has about that many (sample, position) pairs, or else one region or period on each axis."""
    room, cuts = most_rows, []
    for axis, regions in zip(geometry.axes[:0:-1], geometry.regions[:0:-1], strict=True):
        length, step = axis.output_size, max(room // regions.size, 1) * regions.size
        cuts.append([_cut(axis, regions, at, min(at + step, length)) for at in range(0, length, step)])
        room = max(room // min(step, length), 1)
    for first, *box in itertools.product(range(0, geometry.batch, room), *reversed(cuts)):
        (outputs, inputs, groups), leading = zip(*box, strict=True), (slice(first, first + room), slice(None))
        yield Piece((*leading, *outputs), (*leading, *inputs), groups)


def _cut(axis: Axis, regions: Regions, first: int, end: int) -> tuple[slice, slice, slice]:
    groups = slice(None) if regions.periodic else slice(first // regions.size, ceil_div(end, regions.size))
    return slice(first, end), slice(first * axis.stride, (end - 1) * axis.stride + axis.taps), groups
