"""Addressing of a tile's patches, taps and instances. Patches are gathered straight from the input.

A tile's row is a patch: an output position, or in the input gradient a cell of the input. The matmul
algorithm keeps rows on the first axis. The exact algorithm keeps them on the last, which Triton spreads over
the threads. Each thread then holds a few rows by many columns, so a term needs no load of its own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from voxkern.kernels.indexing import clamped, decode, in_range
from voxkern.kernels.simnets.layer import EncodedInput, OutputGradient, Tables
from voxkern.kernels.strided import aligned, load_tile, store_tile
from voxkern.kernels.tiling import program_number


class Input(NamedTuple):
    """The decoded form of `EncodedInput`."""

    x: tl.tensor
    batch: tl.tensor
    size: tl.tuple  # (C, [D,] H, W)
    strides: tl.tuple
    positions: tl.tuple
    outside: tl.tensor  # the padding value, in the accumulator dtype


class Patches(NamedTuple):
    """The rows of a tile."""

    sample: tl.tensor
    position: tl.tuple  # (c, [d,] h, w)
    exists: tl.tensor


class OutputTile(NamedTuple):
    """A [rows, instances] tile of the output, and the operands that it is computed from."""

    source: Input
    rows: Patches
    tables: Tables
    region: tl.tensor
    instance: tl.tensor


@triton.jit
def decode_input(input: EncodedInput, outside: tl.tensor, LAYER: tl.constexpr) -> Input:
    shape = decode(input.shape, LAYER.index)
    outside = outside.to(tl.float64 if input.x.dtype.element_ty == tl.float64 else tl.float32)
    strides, positions = decode(input.strides, LAYER.index), decode(input.positions, LAYER.index)
    return Input(input.x, shape[0], shape[1:], strides, positions, outside)


@triton.jit
def locate_rows(
    row: tl.tensor, group: tl.tensor, batch: tl.tensor, lengths: tl.tuple, LAYER: tl.constexpr
) -> Patches:
    """Map a group's row indices to patches. A group is one region, or else the whole grid of `lengths`."""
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
    """Return a position's region. A position out of bounds is clamped, so the region always exists."""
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
    """Load a single row, a single column or a [rows, columns] tile, with 0 where it is masked."""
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
    """Return the input offsets of each row's `tap`, which has an index per axis, and an in-bounds mask."""
    sample, position, inside = rows
    # Keep the row and tap offsets separate, so that one of them can be hoisted out of a loop.
    row_offset, tap_offset = sample * strides[0], 0
    for i in tl.static_range(len(LAYER.taps)):
        start = position[i] * LAYER.stride[i] - LAYER.before[i]
        row_offset += start * strides[i + 1]
        if i > 0 or LAYER.x_access.vector == 1:
            tap_offset += tap[i] * strides[i + 1]
        if CELLS or LAYER.is_padded[i]:
            inside &= in_range(start + tap[i], size[i])
    if LAYER.x_access.vector > 1:
        row_offset = aligned(row_offset, LAYER.x_access)
        tap_offset = aligned(tap_offset, LAYER.x_access) + tap[0]
    return row_offset + tap_offset, inside


@triton.jit
def unravelled(index: tl.tensor, SIZES: tl.constexpr, FIRST: tl.constexpr) -> tl.tuple:
    """Convert a flat index to an index on each axis of SIZES from FIRST on."""
    indices: tl.tuple = ()
    for i in tl.static_range(len(SIZES) - 1, FIRST, -1):
        indices = (index % SIZES[i],) + indices
        index //= SIZES[i]
    return (index,) + indices


@triton.jit
def _split_taps(first: tl.tensor, lane: tl.tensor, LAYER: tl.constexpr) -> tl.tuple:
    """Unravel the taps `first + lane`, which are in the tables' order. Taps past the last repeat it."""
    TAPS: tl.constexpr = LAYER.taps  # Triton 3.6 cannot pass on a bare tuple
    if LAYER.order == "channels":
        # A block has one spatial tap, which is therefore a scalar, and the mask is per row.
        tap = (first % TAPS[0] + lane,) + unravelled(first // TAPS[0], TAPS, 1)
    else:
        tap = unravelled(clamped(first + lane, LAYER.length), TAPS, 0)
    return tap


@triton.jit
def load_patches(
    source: Input, rows: Patches, first: tl.tensor, lane: tl.tensor, LAYER: tl.constexpr
) -> tl.tensor:
    """Load x [rows, taps] for the taps `first + lane`. Masked rows get the padding value."""
    tap = _split_taps(first, lane, LAYER)
    offset, inside = locate_taps(rows, tap, source.size, source.strides, LAYER, False)
    values = gather(source.x, offset, inside, LAYER.x_access)
    return tl.where(inside, values.to(source.outside.dtype), source.outside)


@triton.jit
def table_offset(region: tl.tensor, instance: tl.tensor, tap: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """Return offsets into a table. Instances and taps are clamped, so that loads need no mask."""
    start = region * (LAYER.instances * LAYER.length)
    instance, tap = clamped(instance, LAYER.instances), clamped(tap, LAYER.length)
    if LAYER.order == "instances":
        offset = start + instance + tap * LAYER.instances
    else:
        offset = start + instance * LAYER.length + tap
    return offset


@triton.jit
def locate_outputs(
    rows: Patches, instance: tl.tensor, positions: tl.tuple, strides: tl.tuple, LAYER: tl.constexpr
) -> tl.tuple:
    """Return offsets [rows, instances] into a tensor that is shaped like the output, and their mask."""
    sample, position, exists = rows
    offset = sample * strides[0]
    for i in tl.static_range(len(LAYER.taps)):
        offset += position[i] * strides[i + 1]
    if LAYER.y_access.vector > 1:
        offset = aligned(offset, LAYER.y_access) + instance
    else:
        offset += instance * (positions[0] * strides[1])
    return offset, exists & (instance < LAYER.instances)


@triton.jit
def patch_index(rows: Patches, positions: tl.tuple) -> tl.tensor:
    """Return each row's offset into a contiguous (N, *positions) tensor."""
    index, position, _ = rows
    for i in tl.static_range(len(positions)):
        index = index * positions[i] + position[i]
    return index


@triton.jit
def load_grad(
    grad: OutputGradient, rows: Patches, instance: tl.tensor, positions: tl.tuple, LAYER: tl.constexpr
) -> tl.tuple:
    """Load dy, and the saved scale and peak, for a tile of outputs. The compiler drops unused loads."""
    dy_strides, strides = decode(grad.dy_strides, LAYER.index), decode(grad.strides, LAYER.index)
    offset, exists = locate_outputs(rows, instance, positions, dy_strides, LAYER)
    dy = gather(grad.dy, offset, exists, LAYER.y_access)
    dy = dy.to(tl.float64 if dy.dtype == tl.float64 else tl.float32)
    offset, _ = locate_outputs(rows, instance, positions, strides, LAYER)
    scale, peak = tl.full(dy.shape, 1.0, dy.dtype), tl.zeros_like(dy)
    if grad.scale is not None:
        scale = gather(grad.scale, offset, exists, LAYER.y_access)
    if grad.peak is not None:
        peak = gather(grad.peak, offset, exists, LAYER.y_access)
    return dy, scale, peak


@triton.jit
def load_patch_peaks(tables: Tables, rows: Patches, positions: tl.tuple) -> tl.tensor:
    """Load each patch's peak. A masked row gets NaN, which makes its powers 0."""
    return tl.load(tables.patch_peaks + patch_index(rows, positions), rows.exists, float("nan"))


@triton.jit
def load_anchor_peaks(
    tables: Tables, region: tl.tensor, instance: tl.tensor, LAYER: tl.constexpr
) -> tl.tensor:
    return tl.load(tables.anchor_peaks + (region * LAYER.instances + clamped(instance, LAYER.instances)))


@triton.jit
def fallback_end(fallback: tl.tuple) -> tl.tensor:
    """Return the fallback loop's bound, from (flag, encoded tile count). It runs only if the flag is set."""
    return tl.load(fallback[0]) * (fallback[1] >> 2) - program_number(None, tl.int32)
