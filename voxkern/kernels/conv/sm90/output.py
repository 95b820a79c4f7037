"""Stores straight from the accumulators, with the portable kernels' epilogues and moments.

An epilogue sees an ordinary tile of [threads, vector]: each thread's neighbouring filters at one position.
Nothing here moves data between warps, so it needs no shared memory and no barrier.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from voxkern.kernels.constant import Constant
from voxkern.kernels.conv.fusion import Chain, apply_epilogues, chain_of
from voxkern.kernels.conv.interface import ConvTensors
from voxkern.kernels.conv.sm90 import ptx
from voxkern.kernels.conv.sm90.layer import Layer
from voxkern.kernels.conv.sm90.tile import Tile
from voxkern.kernels.conv.statistics import update_welford
from voxkern.kernels.indexing import Position, decode, encode, index_dtype
from voxkern.kernels.strided import Access, store_tile
from voxkern.runtime.plan import Plan, tensors_in

_MAX_MOMENTS_FILTERS = 64  # Wider tiles have no registers for Welford state.


class OutputLayout(Constant):
    filters: int  # The layer's.
    is_2d: bool
    access: Access
    index: tl.dtype


class Output(NamedTuple):
    data: tl.tensor  # It is dense and channels-last.
    size: tl.tuple  # (t, h, w), encoded.
    layout: tl.constexpr
    slots: tl.tuple  # The number of slots in `partials`, encoded.
    partials: tl.tensor | None  # The moments: [sample, slot, warp, (count, mean, M2), filter].


def output_of(plan: Plan, tensors: ConvTensors, layer: Layer, tile: Tile, slots: int) -> tuple[Output, Chain]:
    """Return the result and its epilogues, as a kernel takes them. Up to `slots` workers share a sample."""
    y, partials = tensors.result, None
    if tensors.moments is not None and tile.filters <= _MAX_MOMENTS_FILTERS:
        partials = plan.empty(layer.batch, slots * 8, 3, layer.filters, dtype=torch.float32)
        plan.call(torch.Tensor.zero_, partials)
        partials = partials.permute(0, 3, 1, 2)
    index = index_dtype(y, *tensors_in((tensors.epilogues, partials)))
    layout = OutputLayout(layer.filters, layer.is_2d, Access(True, tile.vector), index)
    output = Output(y, encode(layer.output_size), tl.constexpr(layout), encode([slots]), partials)
    return output, chain_of(tensors.epilogues)


@gluon.constexpr_function
def _tile_layout(vector: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, vector], [32, 1], [8, 1], [1, 0])


@gluon.jit
def _as_column(register: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return gl.convert_layout(register, gl.SliceLayout(1, _tile_layout(TILE.vector)), assert_trivial=True)[
        :, None
    ]


@gluon.jit
def _as_tile(acc: tl.tuple, AT: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Gather the registers of one position's filters, from AT on. No data moves."""
    if TILE.vector == 8:
        even = gl.join(gl.join(acc[AT], acc[AT + 8]), gl.join(acc[AT + 4], acc[AT + 12]))
        odd = gl.join(gl.join(acc[AT + 1], acc[AT + 9]), gl.join(acc[AT + 5], acc[AT + 13]))
    else:
        even, odd = gl.join(acc[AT], acc[AT + 4]), gl.join(acc[AT + 1], acc[AT + 5])
    tile = gl.join(even, odd).reshape(256, TILE.vector)
    return gl.convert_layout(tile, _tile_layout(TILE.vector), assert_trivial=True)


@gluon.jit
def _channels(first: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Return each thread's filters, among the 4 * vector from `first` on."""
    in_vector = gl.arange(0, TILE.vector, gl.SliceLayout(0, _tile_layout(TILE.vector)))
    return first + _as_column(ptx.thread_index() % 4 * TILE.vector, TILE) + in_vector[None, :]


@gluon.jit
def new_welford(TILE: tl.constexpr) -> tl.tuple:
    """Return a (count, mean, M2) for each of a thread's vectors of filters."""
    zeros = _as_tile(ptx.zeros(16), 0, TILE)
    return ((_as_column(ptx.zeros(1)[0], TILE), zeros, zeros),) * gl.constexpr(
        TILE.filters // (4 * TILE.vector)
    )


@gluon.jit
def store_tiles(
    accs: tl.tuple,
    welford: tl.tuple,
    y: Output,
    epilogues: Chain,
    corner: Position,
    first_filter: tl.tensor,
    mask: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Store the first TILE.filters columns of each accumulator, and return the updated Welford states."""
    LAYOUT: tl.constexpr = y.layout
    COLUMNS: tl.constexpr = 4 * TILE.vector
    frames, height, width = decode(y.size, LAYOUT.index)
    thread = ptx.opaque(ptx.thread_index())
    first_h = _as_column((corner.h + thread // 32 % 4 * TILE.rows) * TILE.h.count, TILE).to(LAYOUT.index)
    first_w = _as_column((corner.w + thread % 32 // 4) * TILE.w.count, TILE).to(LAYOUT.index)
    sample, t = corner.sample.to(LAYOUT.index), gl.maximum(corner.t, 0).to(LAYOUT.index)
    first_offset = (((sample * frames + t) * height + first_h) * width + first_w) * LAYOUT.filters

    updated: tl.tuple = ()
    for column in gl.static_range(0, gl.constexpr(TILE.filters), COLUMNS):
        channel = _channels(first_filter + column, TILE).to(LAYOUT.index)
        finished: tl.tuple = ()
        for i in gl.static_range(gl.constexpr(TILE.accumulators)):
            for half in gl.static_range(2):  # A lane has two of an accumulator's positions, 8 apart.
                down, across = i // TILE.w.count, i % TILE.w.count + half * 8 * TILE.w.count
                exists = mask & (first_h + down < height) & (first_w + across < width)
                h, w = gl.minimum(first_h + down, height - 1), gl.minimum(first_w + across, width - 1)
                at = Position(sample, h, t, w) if LAYOUT.is_2d else Position(sample, t, h, w)
                offset = first_offset + (down * width + across) * LAYOUT.filters + channel
                tile = _as_tile(accs[i], column // 2 + 2 * half, TILE)
                tile = apply_epilogues(epilogues, tile, at, channel, exists, offset, LAYOUT.access)
                finished += ((tile.to(y.data.dtype.element_ty), offset, exists),)
        # No load may pass a store, so the stores come last, and the epilogues' loads overlap each other.
        state = welford[column // COLUMNS]
        for i in gl.static_range(len(finished)):
            tile, offset, exists = finished[i]
            store_tile(y.data, offset, tile, exists, LAYOUT.access)
            if y.partials is not None:
                state = update_welford(state, tile, exists)
        updated += (state,)
    return updated


@gluon.jit
def _sum_over_warp(tile: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Give each element the sum over the eight lanes of its warp that hold the same filter."""
    by_warp = tile.reshape(8, 8, 4 * TILE.vector)
    total, _ = gl.broadcast(gl.sum(by_warp, 1, keep_dims=True), by_warp)
    return gl.convert_layout(total.reshape(256, TILE.vector), _tile_layout(TILE.vector), assert_trivial=True)


@gluon.jit
def store_moments(
    welford: tl.tuple,
    y: Output,
    sample: tl.tensor,
    slot: tl.tensor,
    first_filter: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Merge the Welford states of each warp's lanes, and store them as that warp's partial moments."""
    LAYOUT: tl.constexpr = y.layout
    (slots,) = decode(y.slots, LAYOUT.index)
    thread = _as_column(ptx.opaque(ptx.thread_index()), TILE)
    partials = y.partials + ((sample * slots + slot) * 8 + thread // 32) * (3 * LAYOUT.filters)
    for i in gl.static_range(len(welford)):
        counts, means, m2 = welford[i]
        count = _sum_over_warp(gl.broadcast(counts, means)[0], TILE)
        mean = _sum_over_warp(counts * means, TILE) / gl.maximum(count, 1)
        merged = count, mean, _sum_over_warp(m2 + counts * (means - mean) * (means - mean), TILE)
        channel = _channels(first_filter + i * 4 * TILE.vector, TILE)
        for value in gl.static_range(3):
            gl.store(partials + value * LAYOUT.filters + channel, merged[value], thread % 32 < 4)
