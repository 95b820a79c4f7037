"""Where a tile's patches, taps and instances lie in memory. Patches are gathered from the input as it is.

A row of a tile is a patch: an output position, or in the input gradient a cell of the input. Matrix forms
keep rows along the first axis. Exact forms keep them along the last, which Triton spreads over the threads:
each thread then holds a few rows by many columns, and a term costs no load of its own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from voxkern.kernels.indexing import clamped, decode, in_range
from voxkern.kernels.simnets.layer import Incoming, Operands, Tables
from voxkern.kernels.strided import aligned, load_tile, store_tile
from voxkern.kernels.tiling import program_number


class Images(NamedTuple):
    """`Operands`, decoded."""

    x: tl.tensor
    batch: tl.tensor
    size: tl.tuple  # (C, [D,] H, W)
    strides: tl.tuple
    positions: tl.tuple
    outside: tl.tensor  # the value beyond the input, in the working dtype


class Patches(NamedTuple):
    """The rows of a tile."""

    sample: tl.tensor
    position: tl.tuple  # (c, [d,] h, w)
    exists: tl.tensor


class OutputTile(NamedTuple):
    """Some rows by some instances."""

    source: Images
    rows: Patches
    tables: Tables
    region: tl.tensor
    instance: tl.tensor


@triton.jit
def open_source(operands: Operands, outside: tl.tensor, LAYER: tl.constexpr) -> Images:
    shape = decode(operands.shape, LAYER.index)
    outside = outside.to(tl.float64 if operands.x.dtype.element_ty == tl.float64 else tl.float32)
    strides, positions = decode(operands.strides, LAYER.index), decode(operands.positions, LAYER.index)
    return Images(operands.x, shape[0], shape[1:], strides, positions, outside)


@triton.jit
def locate_rows(
    row: tl.tensor, group: tl.tensor, batch: tl.tensor, lengths: tl.tuple, LAYER: tl.constexpr
) -> Patches:
    """The patches of some rows of a group, which is one region or else all of a grid of `lengths`."""
    position: tl.tuple = ()
    exists = row >= 0
    for i in tl.static_range(len(LAYER.taps) - 1, -1, -1):
        if not LAYER.by_region:
            members = lengths[i]
            at = row % members
        elif LAYER.periodic[i]:
            members = tl.cdiv(lengths[i], LAYER.region[i])
            at = row % members * LAYER.region[i] + group % LAYER.region[i]
            group //= LAYER.region[i]
        else:
            members = LAYER.region[i]
            groups = tl.cdiv(lengths[i], LAYER.region[i])
            at = group % groups * LAYER.region[i] + row % members
            group //= groups
        row //= members
        if LAYER.by_region and LAYER.region[i] > 1:
            exists &= at < lengths[i]
        position = (at,) + position
    return Patches(row, position, exists & (row < batch))


@triton.jit
def region_of(position: tl.tuple, positions: tl.tuple, LAYER: tl.constexpr) -> tl.tensor:
    """The region of a position. Always one that exists, even for a position that does not."""
    region = 0
    for i in tl.static_range(len(LAYER.taps)):
        at = tl.minimum(tl.maximum(position[i], 0), positions[i] - 1)
        if LAYER.periodic[i]:
            region = region * LAYER.region[i] + at % LAYER.region[i]
        else:
            region = region * tl.cdiv(positions[i], LAYER.region[i]) + at // LAYER.region[i]
    return region


@triton.jit
def gather(base: tl.tensor, offset: tl.tensor, mask: tl.tensor, ACCESS: tl.constexpr) -> tl.tensor:
    """A vector or a [rows, columns] tile, with 0 where it is masked."""
    offset, mask = tl.broadcast(offset, mask)
    if offset.shape[0] == 1 or offset.shape[1] == 1:
        tile = tl.load(base + offset, mask, 0.0)
    else:
        tile = load_tile(base, offset, mask, ACCESS)
    return tile


@triton.jit
def scatter(
    base: tl.tensor, offset: tl.tensor, tile: tl.tensor, mask: tl.tensor, ACCESS: tl.constexpr
) -> None:
    offset, mask = tl.broadcast(offset, mask)
    store_tile(base, offset, tl.broadcast_to(tile, offset.shape), mask, ACCESS)


@triton.jit
def locate_taps(
    rows: Patches, tap: tl.tuple, size: tl.tuple, strides: tl.tuple, LAYER: tl.constexpr, CELLS: tl.constexpr
) -> tl.tuple:
    """Offsets into the input of each row's `tap`, given by axis, and whether they are inside it."""
    sample, position, inside = rows
    # The rows' term and the taps' term stay apart, so that one of them can leave a loop.
    row_offset, tap_offset = sample * strides[0], 0
    for i in tl.static_range(len(LAYER.taps)):
        start = position[i] * LAYER.stride[i] - LAYER.before[i]
        row_offset += start * strides[i + 1]
        if i > 0 or LAYER.x_access.run == 1:
            tap_offset += tap[i] * strides[i + 1]
        if CELLS or LAYER.is_padded[i]:
            inside &= in_range(start + tap[i], size[i])
    if LAYER.x_access.run > 1:
        row_offset = aligned(row_offset, LAYER.x_access)
        tap_offset = aligned(tap_offset, LAYER.x_access) + tap[0]
    return row_offset + tap_offset, inside


@triton.jit
def unravelled(index: tl.tensor, SIZES: tl.constexpr, FIRST: tl.constexpr) -> tl.tuple:
    """Its place on each of the axes from FIRST on."""
    places: tl.tuple = ()
    for i in tl.static_range(len(SIZES) - 1, FIRST, -1):
        places = (index % SIZES[i],) + places
        index //= SIZES[i]
    return (index,) + places


@triton.jit
def _split_taps(first: tl.tensor, lane: tl.tensor, LAYER: tl.constexpr) -> tl.tuple:
    """The taps `first + lane`, in the tables' order, by axis. Taps past the last repeat it."""
    TAPS: tl.constexpr = LAYER.taps  # Triton 3.6 cannot pass on a bare tuple
    if LAYER.order == "channels":
        # A whole block lies under one place, which is then a scalar, and the mask is per row.
        tap = (first % TAPS[0] + lane,) + unravelled(first // TAPS[0], TAPS, 1)
    else:
        tap = unravelled(clamped(first + lane, LAYER.length), TAPS, 0)
    return tap


@triton.jit
def load_patches(
    source: Images, rows: Patches, first: tl.tensor, lane: tl.tensor, LAYER: tl.constexpr
) -> tl.tensor:
    """[rows, taps], under the taps `first + lane`. Rows that do not exist get the outside value."""
    tap = _split_taps(first, lane, LAYER)
    offset, inside = locate_taps(rows, tap, source.size, source.strides, LAYER, False)
    entries = gather(source.x, offset, inside, LAYER.x_access)
    return tl.where(inside, entries.to(source.outside.dtype), source.outside)


@triton.jit
def table_offset(region: tl.tensor, instance: tl.tensor, tap: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """Instances and taps past the last repeat it, so that a table needs no mask."""
    start = region * (LAYER.instances * LAYER.length)
    instance, tap = clamped(instance, LAYER.instances), clamped(tap, LAYER.length)
    if LAYER.order == "instances":
        offset = start + instance + tap * LAYER.instances
    else:
        offset = start + instance * LAYER.length + tap
    return offset


@triton.jit
def locate_entries(
    rows: Patches, instance: tl.tensor, positions: tl.tuple, strides: tl.tuple, LAYER: tl.constexpr
) -> tl.tuple:
    """Offsets [rows, instances] into a tensor that is shaped like the output, and which exist."""
    sample, position, exists = rows
    offset = sample * strides[0]
    for i in tl.static_range(len(LAYER.taps)):
        offset += position[i] * strides[i + 1]
    if LAYER.y_access.run > 1:
        offset = aligned(offset, LAYER.y_access) + instance
    else:
        offset += instance * (positions[0] * strides[1])
    return offset, exists & (instance < LAYER.instances)


@triton.jit
def patch_index(rows: Patches, positions: tl.tuple) -> tl.tensor:
    """Into a contiguous (N, *positions) tensor."""
    index, position, _ = rows
    for i in tl.static_range(len(positions)):
        index = index * positions[i] + position[i]
    return index


@triton.jit
def load_incoming(
    incoming: Incoming, rows: Patches, instance: tl.tensor, positions: tl.tuple, LAYER: tl.constexpr
) -> tl.tuple:
    """The output gradient, the scale and the peak of some entries. A load that nothing uses is dropped."""
    dy_strides, strides = decode(incoming.dy_strides, LAYER.index), decode(incoming.strides, LAYER.index)
    offset, exists = locate_entries(rows, instance, positions, dy_strides, LAYER)
    dy = gather(incoming.dy, offset, exists, LAYER.y_access)
    dy = dy.to(tl.float64 if dy.dtype == tl.float64 else tl.float32)
    offset, _ = locate_entries(rows, instance, positions, strides, LAYER)
    scale, peak = tl.full(dy.shape, 1.0, dy.dtype), tl.zeros_like(dy)
    if incoming.scale is not None:
        scale = gather(incoming.scale, offset, exists, LAYER.y_access)
    if incoming.peak is not None:
        peak = gather(incoming.peak, offset, exists, LAYER.y_access)
    return dy, scale, peak


@triton.jit
def load_patch_peaks(tables: Tables, rows: Patches, positions: tl.tuple) -> tl.tensor:
    """NaN for a row that does not exist, which makes its powers 0."""
    return tl.load(tables.patch_peaks + patch_index(rows, positions), rows.exists, float("nan"))


@triton.jit
def load_anchor_peaks(
    tables: Tables, region: tl.tensor, instance: tl.tensor, LAYER: tl.constexpr
) -> tl.tensor:
    return tl.load(tables.anchor_peaks + (region * LAYER.instances + clamped(instance, LAYER.instances)))


@triton.jit
def turns_end(redo: tl.tuple) -> tl.tensor:
    """Of the programs that are left from this one on, or none if the pass is not doubted."""
    return tl.load(redo[0]) * (redo[1] >> 2) - program_number(None, tl.int32)
