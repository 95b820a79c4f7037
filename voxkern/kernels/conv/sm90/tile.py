"""The tile of the narrow and wide kernels, and the list of products that one step of their main loop makes.

A program is two warp groups, and each has a tile of one frame. A warp has `rows` rows of 16 positions, with
an accumulator for each, so one wgmma's M = 64 is a row of each of four warps:

         w:  0 1 2 ...   15 16 17
    h:  0    . . . . . . . . .        the halo tile, with `rows` = 2
        1    . a a a a a a a .   \\
        2    . b b b b b b b .   /    warp 0        a, b: its two accumulators
        3    . a a a a a a a .   \\
        4    . b b b b b b b .   /    warp 1
        ...
        9    . . . . . . . . .

A tap along w is a shift of ldmatrix's address. A fragment of one halo row serves the taps along h of up to
three accumulators. In a strided dgrad each position has an accumulator for each phase of the output.
"""

import functools
import itertools
import math
from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon

from voxkern.geometry.window import ceil_div
from voxkern.kernels.constant import Constant
from voxkern.kernels.conv.sm90 import ptx
from voxkern.kernels.conv.sm90.config import NarrowConfig, TileConfig
from voxkern.kernels.conv.sm90.halo import Halo
from voxkern.kernels.conv.sm90.layer import Layer
from voxkern.kernels.indexing import Position


class Phases(Constant):
    """How the outputs along an axis meet its taps. Only a strided dgrad has more than one phase."""

    count: int
    skew: int  # The padding, modulo `count`.
    taps: int


class Product(Constant):
    acc: int
    fragment: int  # Among those of its batch.
    filter_offset: int  # In bytes, from the step's first filters.


class Batch(Constant):
    """Products that are committed together. Their fragments are neighbouring rows of the halo tile."""

    first_row: int
    rows: int
    shift: int  # Along w.
    k: int  # The fragments' channels start at 16 * k.
    products: tuple[Product, ...]


class Tile(Constant):
    rows: int
    filters: int  # Those of one program.
    n: int  # wgmma's N. In the narrow kernel that is the filters of three time taps.
    chunk: int  # The channels that one step takes.
    chunks: int
    t: Phases
    h: Phases
    w: Phases

    @property
    def accumulators(self) -> int:
        return self.rows * self.h.count * self.w.count

    @property
    def halo(self) -> Halo:
        return Halo(4 * self.rows + 2 // self.h.count, 16 + 2 // self.w.count, self.chunk, 128)

    @property
    def filter_bytes(self) -> int:
        """The filters that one step reads: nine taps of a chunk."""
        return 9 * self.chunk * self.n * 2

    @property
    def steps(self) -> int:
        """The steps that it takes to read all of a program's filters."""
        return self.chunks * self.t.taps * self.filters // self.n

    @property
    def vector(self) -> int:
        """The neighbouring filters that a thread holds. Four lanes hold a position's 32 filters, or 16."""
        return math.gcd(self.filters, 32) // 4

    @functools.cached_property
    def batches(self) -> tuple[Batch, ...]:
        """Each has half of a warp's halo rows, since registers must hold the fragments of two batches."""
        halo_rows, k_steps, batches = self.rows + 2 // self.h.count, self.chunk // 16, []
        halves = range(halo_rows // 2), range(halo_rows // 2, halo_rows)
        for shift, k, rows in itertools.product(range(self.halo.width - 15), range(k_steps), halves):
            products = tuple(
                Product(h * self.w.count + w, fragment, ((h_tap * 3 + w_tap) * k_steps + k) * self.n * 32)
                for fragment, row in enumerate(rows)
                for h, h_tap in _readers(row, self.rows, self.h)
                for w, w_tap in _readers(shift, 1, self.w)
            )
            batches.append(Batch(rows.start, len(rows), shift, k, products))
        return tuple(batches)


def _readers(index: int, positions: int, phases: Phases) -> list[tuple[int, int]]:
    """Return the (output, tap) pairs that read this index of a halo, for the outputs of `positions`."""
    pairs = itertools.product(range(positions * phases.count), range(phases.taps))
    return [(output, tap) for output, tap in pairs if output + tap - phases.skew == index * phases.count]


def tile_of(layer: Layer, config: TileConfig) -> Tile:
    chunk = next(size for size in (32, 48, 16) if all(part % size == 0 for part in layer.parts))
    n = config.filters * (3 if isinstance(config, NarrowConfig) else 1)
    t, h, w = (
        Phases(count, axis.before % count, axis.taps)
        for count, axis in zip(layer.phases, layer.axes, strict=True)
    )
    return Tile(config.rows, config.filters, n, chunk, layer.channels // chunk, t, h, w)


class Work(NamedTuple):
    """A launch's work items, each a pair of tiles in one frame. A worker has a program per filter block."""

    items: int
    frames: int  # Items count frames first, then a frame's pairs of tiles, and then samples.
    pairs: int
    across: int  # The tiles along w.
    workers: int


def work_of(layer: Layer, config: TileConfig) -> Work:
    frames, height, width = layer.output_size
    across = ceil_div(width, 16 * layer.phases[2])
    pairs = ceil_div(across * ceil_div(height, 4 * config.rows * layer.phases[1]), 2)
    items = layer.batch * pairs * frames
    workers = min(max(config.programs * config.filters // layer.filters, 1), items)
    if layer.phases[0] == 2:  # Every second frame has more taps. An odd stride gives each worker both kinds.
        workers -= 1 - workers % 2
    return Work(items, frames, pairs, across, workers)


@gluon.jit
def locate_item(item: tl.tensor, work: Work, TILE: tl.constexpr) -> Position:
    """Return the output frame, and the corner of this warp group's tile. It may lie below the frame."""
    pair = item // work.frames
    tile = pair % work.pairs * 2 + ptx.warp_group()
    h, w = tile // work.across * (4 * TILE.rows), tile % work.across * 16
    return Position(pair // work.pairs, item % work.frames, h, w)
