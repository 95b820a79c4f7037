"""Multi-accumulator tiles, in which a row of M is a block of neighbouring outputs, each with an accumulator.

A step of the main loop loads each input tile and each filter tile once, for all the products that need it.
Two output rows under three taps load 4 input tiles and 3 filter tiles, in place of 6 of each:

                input 0   input 1   input 2   input 3
    output 0     tap 0     tap 1     tap 2
    output 1               tap 0     tap 1     tap 2

The phases of a strided dgrad form such a block too. An axis is either unrolled like that, or else has one
output, whose taps the main loop steps through.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from voxkern.geometry.window import Axis
from voxkern.kernels.constant import Constant


class TileAxis(NamedTuple):
    """An unrolled axis of an output block."""

    outputs: int
    axis: Axis  # All that the outputs read, as one window. The last block may overhang the padding.
    terms: tuple[tuple[int, int, int], ...]  # (tap, input, output)


class MultiTile(Constant):
    """The products of one step. The accumulators are ordered by (slot in flight, N sub-tile, t, h, w)."""

    size: tuple[int, ...]  # The outputs of a block, along (t, h, w).
    sub_tiles: int  # Tiles of filters, side by side along N.
    inputs: tuple[tuple[int, ...], ...]  # Each input tile's tap (t, h, w) in the block's window.
    filters: tuple[int, ...]  # Each filter tile's offset.
    products: tuple[tuple[tuple[int, int], ...], ...]  # For each filter tile, its (input, accumulator) pairs.

    @property
    def shares_inputs(self) -> bool:
        return len(self.inputs) > 1 and sum(map(len, self.products)) > len(self.inputs)

    @property
    def outputs(self) -> int:
        return self.sub_tiles * self.size[0] * self.size[1] * self.size[2]


def output_rows_of(axis: Axis, count: int) -> TileAxis:
    pairs = itertools.product(range(axis.taps), range(count))
    terms = tuple((tap, out * axis.stride + tap * axis.dilation, out) for tap, out in pairs)
    span = (count - 1) * axis.stride + axis.span
    window = Axis(axis.size, span, count * axis.stride, 1, axis.before, axis.after + span)
    return TileAxis(count, window, terms)


def phases_of(axis: Axis) -> TileAxis:
    """Unroll one stride of dgrad's result. The input is then dy, and the taps are reversed."""
    reached = [(tap, *divmod(tap * axis.dilation - axis.before, axis.stride)) for tap in range(axis.taps)]
    leads = [lead for _, lead, _ in reached]
    terms = [(axis.taps - 1 - tap, max(leads) - lead, phase) for tap, lead, phase in reached]
    span = max(leads) - min(leads) + 1
    return TileAxis(axis.stride, Axis(axis.output_size, span, 1, 1, max(leads), axis.size), tuple(terms))


def multi_tile_of(
    axes: Sequence[TileAxis | None],
    tap_steps: Sequence[int],
    in_flight: int,
    sub_tiles: int,
    sub_tile_step: int,
) -> MultiTile:
    """List the products. The steps are the packed filters', and the oldest slot takes the last time tap."""
    t, h, w = size = tuple(axis.outputs if axis else 1 for axis in axes)
    inputs: dict[tuple[int, ...], int] = {}
    products = defaultdict(list)
    for terms in itertools.product(*(axis.terms if axis else [(0, 0, 0)] for axis in axes)):
        taps, input, (t_at, h_at, w_at) = zip(*terms, strict=True)
        first = sum(tap * step for tap, step in zip(taps, tap_steps, strict=True))
        for slot, sub_tile in itertools.product(range(in_flight), range(sub_tiles)):
            acc = (((slot * sub_tiles + sub_tile) * t + t_at) * h + h_at) * w + w_at
            offset = first + (in_flight - 1 - slot) * tap_steps[0] + sub_tile * sub_tile_step
            products[offset].append((inputs.setdefault(input, len(inputs)), acc))
    return MultiTile(size, sub_tiles, tuple(inputs), tuple(products), tuple(map(tuple, products.values())))
