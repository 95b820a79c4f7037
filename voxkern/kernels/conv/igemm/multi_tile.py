"""Cells: the neighbouring outputs that one row of a tile computes, each in an accumulator of its own.

A step of the main loop loads each input tile and each filter tile of a cell once, for all the products that
need it. Two lines under three taps load 4 input tiles and 3 filter tiles, in place of 6 of each:

                input 0   input 1   input 2   input 3
    output 0     tap 0     tap 1     tap 2
    output 1               tap 0     tap 1     tap 2

The phases of a strided input gradient are a cell too. An axis is either spelt out like that, or else has one
output, whose taps the main loop steps through.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from voxkern.geometry.window import Axis
from voxkern.kernels.constant import Constant


class TileAxis(NamedTuple):
    """A cell along one axis that is spelt out."""

    outputs: int
    axis: Axis  # all that they read, as one window; the last one may overhang the padding
    terms: tuple[tuple[int, int, int], ...]  # (tap, input, output)


class MultiTile(Constant):
    """The products of one step. Accumulators count through (age, slice, t, h, w)."""

    size: tuple[int, ...]  # outputs along (t, h, w)
    slices: int  # tiles of filters, side by side
    inputs: tuple[tuple[int, ...], ...]  # taps (t, h, w) of the cell's window
    filters: tuple[int, ...]  # offsets of the filter tiles
    products: tuple[tuple[tuple[int, int], ...], ...]  # for each filter tile, (input, accumulator) pairs

    @property
    def shares_inputs(self) -> bool:
        return len(self.inputs) > 1 and sum(map(len, self.products)) > len(self.inputs)

    @property
    def outputs(self) -> int:
        return self.slices * self.size[0] * self.size[1] * self.size[2]


def output_rows_of(axis: Axis, count: int) -> TileAxis:
    terms = [
        (tap, out * axis.stride + tap * axis.dilation, out)
        for tap in range(axis.taps)
        for out in range(count)
    ]
    span = (count - 1) * axis.stride + axis.span
    return TileAxis(
        count, Axis(axis.size, span, count * axis.stride, 1, axis.before, axis.after + span), tuple(terms)
    )


def phases_of(axis: Axis) -> TileAxis:
    """A stride's worth of the input gradient. Its input is the output gradient, and its taps are reversed."""
    reached = [(tap, *divmod(tap * axis.dilation - axis.before, axis.stride)) for tap in range(axis.taps)]
    leads = [lead for _, lead, _ in reached]
    terms = [(axis.taps - 1 - tap, max(leads) - lead, entry) for tap, lead, entry in reached]
    span = max(leads) - min(leads) + 1
    return TileAxis(axis.stride, Axis(axis.output_size, span, 1, 1, max(leads), axis.size), tuple(terms))


def multi_tile_of(
    sides: Sequence[TileAxis | None], tap_steps: Sequence[int], ages: int, slices: int, slice_step: int
) -> MultiTile:
    """The steps are those of the packed filters. The oldest of the `ages` takes the last time tap."""
    t, h, w = size = tuple(side.outputs if side else 1 for side in sides)
    inputs: dict[tuple[int, ...], int] = {}
    products = defaultdict(list)
    for terms in itertools.product(*(side.terms if side else [(0, 0, 0)] for side in sides)):
        taps, input, (frame, line, entry) = zip(*terms, strict=True)
        first = sum(tap * step for tap, step in zip(taps, tap_steps, strict=True))
        for age, part in itertools.product(range(ages), range(slices)):
            total = (((age * slices + part) * t + frame) * h + line) * w + entry
            offset = first + (ages - 1 - age) * tap_steps[0] + part * slice_step
            products[offset].append((inputs.setdefault(input, len(inputs)), total))
    return MultiTile(size, slices, tuple(inputs), tuple(products), tuple(map(tuple, products.values())))
