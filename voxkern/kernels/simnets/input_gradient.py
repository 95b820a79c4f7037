"""The input gradient of MEX and similarity. It gathers, so it needs no atomics and no im2col buffer.

The input is cut into cells, which are one stride long on each axis. Element `phase` of cell p lies under tap
phase + shift * stride of output position p - shift:

    dx[cell, phase] = sum over shifts and instances of dy[cell - shift, instance] * d term / dx

Each shift is a GEMM, in which M is cells whose positions share a region, N is phases, and K is instances.
A tile is recomputed term by term if it reads an output that was computed that way.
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
from voxkern.kernels.simnets.layer import BoundLayer, EncodedInput, OutputGradient, TableOrder, Tables
from voxkern.kernels.simnets.patches import (
    Input,
    Patches,
    decode_input,
    fallback_end,
    gather,
    load_anchor_peaks,
    load_grad,
    load_patch_peaks,
    locate_rows,
    locate_taps,
    region_of,
    scatter,
    table_offset,
    unravelled,
)
from voxkern.kernels.simnets.terms import (
    INFINITY,
    any_of,
    distances,
    dot,
    exp,
    exponents,
    load_epsilon,
    matmul_weights,
    mex_derivative,
    present,
)
from voxkern.kernels.strided import significant_strides
from voxkern.kernels.tiling import program_number
from voxkern.portable.simnets.statistics import Statistics

_EXACT_PHASES = tl.constexpr(16)  # per step, so that the rare fallback does not set the register count


class _Cells(Constant):
    """How the input is cut into cells. Each field has one value per axis."""

    phases: tuple[int, ...]  # a cell's elements that lie under a tap
    shifts: tuple[int, ...]
    sides: tuple[int, ...]  # 2 where a shift can move a tile across the border of two regions

    @property
    def columns(self) -> int:
        return math.prod(self.phases)


class _CellTile(NamedTuple):
    """A [cells, phases] tile of dx, and the operands that it is computed from."""

    source: Input
    tables: Tables
    grad: OutputGradient
    cells: Patches
    first_cell: tl.tuple  # the first cell of the tile's group
    phase: tl.tuple


@triton.jit
def _split_phases(column: tl.tensor, CELLS: tl.constexpr) -> tl.tuple:
    """Unravel each column into a phase per axis. Columns past the last repeat it."""
    PHASES: tl.constexpr = CELLS.phases
    return unravelled(clamped(column, CELLS.columns), PHASES, 0)


@triton.jit
def _shifted(tile: _CellTile, step: tl.tensor, LAYER: tl.constexpr, CELLS: tl.constexpr) -> tl.tuple:
    """Return the output rows, their region, the taps and the taps' mask for one (shift, side) per axis."""
    sample, cell, exists = tile.cells
    positions = tile.source.positions
    step = tl.cast(step, sample.dtype)
    position: tl.tuple = ()
    in_region: tl.tuple = ()  # a position in the region that the whole tile shares
    tap, is_tap = 0, tl.full((1, 1), True, tl.int1)
    for i in tl.static_range(len(LAYER.taps)):
        shift, side = step % CELLS.shifts[i], step // CELLS.shifts[i] % CELLS.sides[i]
        step //= CELLS.shifts[i] * CELLS.sides[i]
        at = cell[i] - shift
        exists &= in_range(at, positions[i])
        # Adding whole periods or regions avoids negative values, which `//` and `%` would truncate.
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
        axis_tap = tile.phase[i] + shift * LAYER.stride[i]
        if LAYER.taps[i] % CELLS.phases[i] != 0:
            is_tap &= axis_tap < LAYER.taps[i]
            axis_tap = tl.minimum(axis_tap, LAYER.taps[i] - 1)
        tap = tap * LAYER.taps[i] + axis_tap
    return Patches(sample, position, exists), region_of(in_region, positions, LAYER), tap, is_tap


@triton.jit
def _by_matmul(
    x: tl.tensor,
    tile: _CellTile,
    shifts: tl.tensor,
    steps: tl.tensor,
    LAYER: tl.constexpr,
    CELLS: tl.constexpr,
) -> tl.tensor:
    """Compute the gradient of `x` by matmuls, as [cells, phases]."""
    tables, positions = tile.tables, tile.source.positions
    gradient = tl.zeros_like(x)
    if LAYER.is_mex:
        sign, rate = load_epsilon(tables)
    for shift in range(shifts):
        rows, region, tap, is_tap = _shifted(tile, shift, LAYER, CELLS)
        acc = tl.zeros_like(x)
        template_acc = acc
        if not LAYER.is_mex:
            centres = tl.load(tables.centres + tap)
        for step in range(steps):
            instance = tl.cast(step, tap.dtype) * LAYER.block_instances + tl.arange(0, LAYER.block_instances)
            dy, scale, _peak = load_grad(tile.grad, rows, instance[None, :], positions, LAYER)
            weights = matmul_weights(dy, scale)
            offset = table_offset(region, instance[None, :], tl.trans(tap), LAYER)
            anchors = tl.load(tables.anchors + offset).to(x.dtype)  # [phases, instances]
            if LAYER.is_mex:
                peaks = load_anchor_peaks(tables, region, instance[None, :], LAYER)
                acc = dot(weights, tl.trans(exp(exponents(sign * anchors, peaks, rate))), acc, LAYER)
            else:
                gains = tl.load(tables.gains + offset).to(x.dtype)
                acc = dot(weights, tl.trans(gains), acc, LAYER)
                template_acc = dot(
                    weights, tl.trans(gains * (anchors - tl.trans(centres))), template_acc, LAYER
                )
        if LAYER.is_mex:
            acc *= exp(exponents(sign * x, load_patch_peaks(tables, rows, positions), rate))
        else:
            acc = 2 * LAYER.factor * (template_acc - acc * (x - centres))
        gradient += tl.where(is_tap & rows.exists, acc, 0.0)
    return present(gradient, x, LAYER)


@triton.jit
def _exactly(
    x: tl.tensor, tile: _CellTile, shifts: tl.tensor, LAYER: tl.constexpr, CELLS: tl.constexpr
) -> tl.tensor:
    """Compute the gradient of `x` term by term, as [phases, cells]."""
    tables, positions = tile.tables, tile.source.positions
    gradient = tl.zeros_like(x)
    for shift in range(shifts):
        rows, region, tap, is_tap = _shifted(tile, shift, LAYER, CELLS)
        acc = tl.zeros_like(x)
        for step in range(LAYER.instances):
            instance = tl.cast(step, tap.dtype)
            dy, scale, peak = load_grad(tile.grad, rows, instance, positions, LAYER)
            offset = table_offset(region, instance, tap, LAYER)
            anchors = tl.load(tables.anchors + offset).to(x.dtype)
            if LAYER.is_mex:
                peaks = (peak, peak)
                if LAYER.factorised:
                    patch_peaks = load_patch_peaks(tables, rows, positions)
                    peaks = (patch_peaks, load_anchor_peaks(tables, region, instance, LAYER))
                acc += dy * tl.abs(scale) * mex_derivative(x, anchors, scale, peak, peaks, tables, LAYER)
            else:
                _distance, slopes = distances(x - anchors, LAYER)
                acc += -LAYER.factor * dy * (slopes * tl.load(tables.gains + offset).to(x.dtype))
        gradient += tl.where(is_tap & rows.exists, acc, 0.0)
    return present(gradient, x, LAYER)


@triton.jit
def _tile(
    input: EncodedInput,
    tables: Tables,
    grad: OutputGradient,
    dx: tl.tensor,
    dx_strides: tl.tuple,
    cell_counts: tl.tuple,
    work: tl.tuple,
    outside: tl.float64,
    LAYER: tl.constexpr,
    CELLS: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    source = decode_input(input, outside, LAYER)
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
        tile = _CellTile(source, tables, grad, rows, first_cell, phases)
        gradient = _by_matmul(values, tile, shifts, steps, LAYER, CELLS)
        is_trusted = ~any_of(inside & ~(tl.abs(gradient) < INFINITY))
        offset = locate_taps(rows, phases, size, dx_strides, LAYER, True)[0]
        scatter(dx, offset, gradient, inside & is_trusted, LAYER.x_access)

    PART: tl.constexpr = _EXACT_PHASES if LAYER.factorised else LAYER.block_taps
    if not is_trusted:
        cells = locate_rows(row[None, :], group, batch, cell_counts, LAYER)
        for first in range(first_column, tl.minimum(first_column + LAYER.block_taps, CELLS.columns), PART):
            columns = tl.cast(first, LAYER.index) + tl.arange(0, PART)[:, None]
            phase = _split_phases(columns, CELLS)
            offset_t, mask = locate_taps(cells, phase, size, x_strides, LAYER, True)
            mask = tl.trans(mask & (columns < CELLS.columns))
            x_t = tl.trans(gather(x, tl.trans(offset_t), mask, LAYER.x_access)).to(outside.dtype)
            part = _CellTile(source, tables, grad, cells, first_cell, phase)
            exact = _exactly(x_t, part, shifts, LAYER, CELLS)
            offset_t = locate_taps(cells, phase, size, dx_strides, LAYER, True)[0]
            scatter(dx, tl.trans(offset_t), tl.trans(exact), mask, LAYER.x_access)


@triton.jit
def patch_input_gradient_kernel(
    input: EncodedInput,
    tables: Tables,
    grad: OutputGradient,
    dx: tl.tensor,
    dx_strides: tl.tuple,
    cell_counts: tl.tuple,
    work: tl.tuple,
    outside: tl.float64,
    fallback: tl.tuple,
    LAYER: tl.constexpr,
    CELLS: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Compute a tile of `block_rows` cells by `block_taps` phases."""
    if len(fallback) == 0:
        _tile(input, tables, grad, dx, dx_strides, cell_counts, work, outside, LAYER, CELLS, first_program)
    else:
        for first in range(0, fallback_end(fallback), tl.num_programs(0)):
            _tile(input, tables, grad, dx, dx_strides, cell_counts, work, outside, LAYER, CELLS, first)


def input_gradient(
    layer: BoundLayer, dy: torch.Tensor, statistics: Statistics, dx: torch.Tensor, config: PatchConfig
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
        layer.plan.call(torch.Tensor.zero_, dx)  # for the elements between patches
    config = layer.fitted(config, cells.columns)
    groups, rows = layer.grid(geometry.cells)
    # x and dx are accessed once, so coalescing matters less than the spills that channels-last indices cause.
    channels_inner = False, layer.channels_last
    order: TableOrder = "instances" if layer.factorised else "taps"
    vectors = None, dy
    layer.launch(
        patch_input_gradient_kernel,
        ceil_div(rows, config.block_rows) * groups * ceil_div(cells.columns, config.block_taps),
        grad=layer.output_gradient(dy, statistics),
        dx=dx,
        dx_strides=encode(significant_strides(dx)),
        cell_counts=encode(geometry.cells),
        work=encode(
            (groups, math.prod(shifts + cells.sides), ceil_div(geometry.instances, config.block_instances))
        ),
        CELLS=cells,
        **layer.arguments(config, statistics, [dy, dx], order, channels_inner, vectors=vectors),
    )
