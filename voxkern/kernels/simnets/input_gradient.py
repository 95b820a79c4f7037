"""The input gradient of MEX and similarity, gathered, so that it needs no atomics and no unfolded patches.

The input is cut into cells, a stride long on each axis. Entry `phase` of cell p lies under tap
phase + shift * stride of output position p - shift:

    dx[cell, phase] = sum over shifts and instances of dy[cell - shift, instance] * d term / dx

For each shift, as a GEMM, M is cells whose positions share a region, N is phases, and K is instances.
A tile that meets an entry outside the matrix form is redone term by term.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.geometry.window import ceil_div
from voxkern.kernels.constant import Constant
from voxkern.kernels.indexing import clamped, decode, encode, in_range
from voxkern.kernels.simnets.config import PatchConfig
from voxkern.kernels.simnets.layer import Incoming, Operands, PatchLayer, TableOrder, Tables
from voxkern.kernels.simnets.patches import (
    Images,
    Patches,
    gather,
    load_anchor_peaks,
    load_incoming,
    load_patch_peaks,
    locate_rows,
    locate_taps,
    open_source,
    region_of,
    scatter,
    table_offset,
    turns_end,
    unravelled,
)
from voxkern.kernels.simnets.terms import (
    INFINITY,
    any_of,
    distances,
    exp,
    exponents,
    load_epsilon,
    matrix_weights,
    mex_shares,
    present,
    product,
)
from voxkern.kernels.strided import significant_strides
from voxkern.kernels.tiling import program_number
from voxkern.portable.simnets.statistics import Statistics

_EXACT_PHASES = tl.constexpr(16)  # at a time, so that the rare route does not set the register count


class _Cells(Constant):
    """How the input is cut into cells. Each member has an entry for each axis."""

    phases: tuple[int, ...]  # that lie under a tap
    shifts: tuple[int, ...]
    sides: tuple[int, ...]  # 2 where a shift can move a tile across the border of two regions

    @property
    def columns(self) -> int:
        return math.prod(self.phases)


class _CellTile(NamedTuple):
    """Some cells by some phases."""

    source: Images
    tables: Tables
    incoming: Incoming
    cells: Patches
    first_cell: tl.tuple  # of their group
    phase: tl.tuple


@triton.jit
def _split_phases(column: tl.tensor, CELLS: tl.constexpr) -> tl.tuple:
    """The phase of each column, by axis. Columns past the last repeat it."""
    PHASES: tl.constexpr = CELLS.phases
    return unravelled(clamped(column, CELLS.columns), PHASES, 0)


@triton.jit
def _shifted(tile: _CellTile, step: tl.tensor, LAYER: tl.constexpr, CELLS: tl.constexpr) -> tl.tuple:
    """For one (shift, side) on each axis: the rows of the output, their region, the taps, and which exist."""
    sample, cell, exists = tile.cells
    positions = tile.source.positions
    step = tl.cast(step, sample.dtype)
    position: tl.tuple = ()
    in_region: tl.tuple = ()  # a position that stands for the tile
    tap, is_tap = 0, tl.full((1, 1), True, tl.int1)
    for i in tl.static_range(len(LAYER.taps)):
        shift, side = step % CELLS.shifts[i], step // CELLS.shifts[i] % CELLS.sides[i]
        step //= CELLS.shifts[i] * CELLS.sides[i]
        at = cell[i] - shift
        exists &= in_range(at, positions[i])
        # Whole periods or regions keep this from being negative, where `//` and `%` would truncate.
        lead = tile.first_cell[i] - shift + CELLS.shifts[i] * LAYER.region[i]
        if not LAYER.by_region:
            lead = at
        elif LAYER.periodic[i]:
            lead %= LAYER.region[i]
        else:
            lead = (lead // LAYER.region[i] - CELLS.shifts[i] + side) * LAYER.region[i]
            if CELLS.sides[i] > 1:
                exists &= (at >= lead) & (at < lead + LAYER.region[i])
        position, in_region = position + (at,), in_region + (lead,)
        its_tap = tile.phase[i] + shift * LAYER.stride[i]
        if LAYER.taps[i] % CELLS.phases[i] != 0:
            is_tap &= its_tap < LAYER.taps[i]
            its_tap = tl.minimum(its_tap, LAYER.taps[i] - 1)
        tap = tap * LAYER.taps[i] + its_tap
    return Patches(sample, position, exists), region_of(in_region, positions, LAYER), tap, is_tap


@triton.jit
def _by_products(
    x: tl.tensor,
    tile: _CellTile,
    shifts: tl.tensor,
    steps: tl.tensor,
    LAYER: tl.constexpr,
    CELLS: tl.constexpr,
) -> tl.tensor:
    """The gradient of `x`, as [cells, phases]."""
    tables, positions = tile.tables, tile.source.positions
    gradient = tl.zeros_like(x)
    if LAYER.is_mex:
        sign, rate = load_epsilon(tables)
    for shift in range(shifts):
        rows, region, tap, is_tap = _shifted(tile, shift, LAYER, CELLS)
        total = tl.zeros_like(x)
        pull = total
        if not LAYER.is_mex:
            centres = tl.load(tables.centres + tap)
        for step in range(steps):
            instance = tl.cast(step, tap.dtype) * LAYER.block_instances + tl.arange(0, LAYER.block_instances)
            dy, scale, _peak = load_incoming(tile.incoming, rows, instance[None, :], positions, LAYER)
            weights = matrix_weights(dy, scale)
            offset = table_offset(region, instance[None, :], tl.trans(tap), LAYER)
            anchors = tl.load(tables.anchors + offset).to(x.dtype)  # [phases, instances]
            if LAYER.is_mex:
                peaks = load_anchor_peaks(tables, region, instance[None, :], LAYER)
                total = product(weights, tl.trans(exp(exponents(sign * anchors, peaks, rate))), total, LAYER)
            else:
                gains = tl.load(tables.gains + offset).to(x.dtype)
                total = product(weights, tl.trans(gains), total, LAYER)
                pull = product(weights, tl.trans(gains * (anchors - tl.trans(centres))), pull, LAYER)
        if LAYER.is_mex:
            total *= exp(exponents(sign * x, load_patch_peaks(tables, rows, positions), rate))
        else:
            total = 2 * LAYER.factor * (pull - total * (x - centres))
        gradient += tl.where(is_tap & rows.exists, total, 0.0)
    return present(gradient, x, LAYER)


@triton.jit
def _exactly(
    x: tl.tensor, tile: _CellTile, shifts: tl.tensor, LAYER: tl.constexpr, CELLS: tl.constexpr
) -> tl.tensor:
    """The gradient of `x`, as [phases, cells]."""
    tables, positions = tile.tables, tile.source.positions
    gradient = tl.zeros_like(x)
    for shift in range(shifts):
        rows, region, tap, is_tap = _shifted(tile, shift, LAYER, CELLS)
        total = tl.zeros_like(x)
        for step in range(LAYER.instances):
            instance = tl.cast(step, tap.dtype)
            dy, scale, peak = load_incoming(tile.incoming, rows, instance, positions, LAYER)
            offset = table_offset(region, instance, tap, LAYER)
            anchors = tl.load(tables.anchors + offset).to(x.dtype)
            if LAYER.is_mex:
                peaks = (peak, peak)
                if LAYER.factorised:
                    patch_peaks = load_patch_peaks(tables, rows, positions)
                    peaks = (patch_peaks, load_anchor_peaks(tables, region, instance, LAYER))
                total += dy * tl.abs(scale) * mex_shares(x, anchors, scale, peak, peaks, tables, LAYER)
            else:
                _distance, slopes = distances(x - anchors, LAYER)
                total += -LAYER.factor * dy * (slopes * tl.load(tables.gains + offset).to(x.dtype))
        gradient += tl.where(is_tap & rows.exists, total, 0.0)
    return present(gradient, x, LAYER)


@triton.jit
def _tile(
    operands: Operands,
    tables: Tables,
    incoming: Incoming,
    dx: tl.tensor,
    dx_strides: tl.tuple,
    cell_counts: tl.tuple,
    work: tl.tuple,
    outside: tl.float64,
    LAYER: tl.constexpr,
    CELLS: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    source = open_source(operands, outside, LAYER)
    x, batch, size, x_strides, _positions, outside = source
    cell_counts, dx_strides = decode(cell_counts, LAYER.index), decode(dx_strides, LAYER.index)
    groups, shifts, steps = decode(work, LAYER.index)

    PHASE_TILES: tl.constexpr = (CELLS.columns + LAYER.block_taps - 1) // LAYER.block_taps
    program = program_number(first_program, LAYER.index)
    first_column = program % PHASE_TILES * LAYER.block_taps
    group, row_tile = program // PHASE_TILES % groups, program // PHASE_TILES // groups
    row = row_tile * LAYER.block_rows + tl.arange(0, LAYER.block_rows)
    first_cell = locate_rows(0 * group, group, batch, cell_counts, LAYER).position

    is_trusted = False
    if LAYER.factorised:
        column = first_column + tl.arange(0, LAYER.block_taps)[None, :]
        rows = locate_rows(row[:, None], group, batch, cell_counts, LAYER)
        phases = _split_phases(column, CELLS)
        offset, inside = locate_taps(rows, phases, size, x_strides, LAYER, True)
        inside &= column < CELLS.columns
        values = gather(x, offset, inside, LAYER.x_access).to(outside.dtype)
        tile = _CellTile(source, tables, incoming, rows, first_cell, phases)
        gradient = _by_products(values, tile, shifts, steps, LAYER, CELLS)
        is_trusted = ~any_of(inside & ~(tl.abs(gradient) < INFINITY))
        offset = locate_taps(rows, phases, size, dx_strides, LAYER, True)[0]
        scatter(dx, offset, gradient, inside & is_trusted, LAYER.x_access)

    PART: tl.constexpr = _EXACT_PHASES if LAYER.factorised else LAYER.block_taps
    if not is_trusted:
        cells = locate_rows(row[None, :], group, batch, cell_counts, LAYER)
        for first in range(first_column, tl.minimum(first_column + LAYER.block_taps, CELLS.columns), PART):
            some = tl.cast(first, LAYER.index) + tl.arange(0, PART)[:, None]
            phase = _split_phases(some, CELLS)
            place, is_due = locate_taps(cells, phase, size, x_strides, LAYER, True)
            is_due = tl.trans(is_due & (some < CELLS.columns))
            its_x = tl.trans(gather(x, tl.trans(place), is_due, LAYER.x_access)).to(outside.dtype)
            part = _CellTile(source, tables, incoming, cells, first_cell, phase)
            exact = _exactly(its_x, part, shifts, LAYER, CELLS)
            place = locate_taps(cells, phase, size, dx_strides, LAYER, True)[0]
            scatter(dx, tl.trans(place), tl.trans(exact), is_due, LAYER.x_access)


@triton.jit
def patch_input_gradient_kernel(
    operands: Operands,
    tables: Tables,
    incoming: Incoming,
    dx: tl.tensor,
    dx_strides: tl.tuple,
    cell_counts: tl.tuple,
    work: tl.tuple,
    outside: tl.float64,
    redo: tl.tuple,
    LAYER: tl.constexpr,
    CELLS: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Computes a tile of cells by phases, of which it takes `block_taps`."""
    if len(redo) == 0:
        _tile(
            operands,
            tables,
            incoming,
            dx,
            dx_strides,
            cell_counts,
            work,
            outside,
            LAYER,
            CELLS,
            first_program,
        )
    else:
        for first in range(0, turns_end(redo), tl.num_programs(0)):
            _tile(operands, tables, incoming, dx, dx_strides, cell_counts, work, outside, LAYER, CELLS, first)


def input_gradient(
    layer: PatchLayer, dy: torch.Tensor, statistics: Statistics, dx: torch.Tensor, config: PatchConfig
) -> None:
    geometry = layer.geometry
    shifts = tuple(ceil_div(axis.taps, axis.stride) for axis in geometry.axes)
    cells = _Cells(
        tuple(min(axis.taps, axis.stride) for axis in geometry.axes),
        shifts,
        tuple(
            2 if layer.by_region and count > 1 and regions.size > 1 and not regions.periodic else 1
            for count, regions in zip(shifts, geometry.regions, strict=True)
        ),
    )
    if any(axis.stride > axis.taps for axis in geometry.axes):
        layer.plan.call(torch.Tensor.zero_, dx)  # for the entries between patches
    config = layer.fitted(config, cells.columns)
    groups, rows = layer.grid(geometry.cells)
    # x and dx are touched once, so coalescing matters less than the indices that channels-last lanes spill.
    channels_inner = False, layer.channels_last
    order: TableOrder = "instances" if layer.factorised else "taps"
    vectors = None, dy
    layer.launch(
        patch_input_gradient_kernel,
        ceil_div(rows, config.block_rows) * groups * ceil_div(cells.columns, config.block_taps),
        incoming=layer.incoming(dy, statistics),
        dx=dx,
        dx_strides=encode(significant_strides(dx)),
        cell_counts=encode(geometry.cells),
        work=encode(
            (groups, math.prod(shifts + cells.sides), ceil_div(geometry.instances, config.block_instances))
        ),
        CELLS=cells,
        **layer.arguments(config, statistics, [dy, dx], order, channels_inner, vectors=vectors),
    )
