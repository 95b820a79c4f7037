"""The operands of a MEX whose window is a convolution's, packed for a main loop to load and multiply.

A frame is the padded input's grid, counted flat through (sample, d, h, w). With epsilon's sign applied,

    voxels[v, c] = exp(rate * (x[v, c] - peaks[v])), under the largest of the voxel's own channels
    table[m, place, c] = exp(rate * (offsets[m, c, place] - peaks[m]))
    windows[v, m] = dy * scale, of the window that starts at v, with that patch's peak; else 0 and inf

Rows are padded with zeros to whole steps. Each is stored as its nearest TF32, then under "tf32x3" the rest.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.geometry.window import ceil_div, next_power_of_two
from voxkern.kernels.indexing import clamped, decode, encode
from voxkern.kernels.pack import round_finite_to_tf32
from voxkern.kernels.simnets.config import PatchConfig
from voxkern.kernels.simnets.heuristic import LEAST_MATRIX_BLOCK
from voxkern.kernels.simnets.layer import Incoming, Operands, PatchLayer, Tables, is_channels_inner
from voxkern.kernels.simnets.mex_tiles import peaks_of
from voxkern.kernels.simnets.patches import (
    Images,
    Patches,
    gather,
    load_incoming,
    load_patch_peaks,
    locate_rows,
    locate_taps,
    open_source,
)
from voxkern.kernels.simnets.terms import INFINITY, any_of, exp, exponents, load_epsilon, matrix_weights
from voxkern.kernels.tiling import program_number
from voxkern.portable.simnets.statistics import Statistics

_TILE_ELEMENTS = 2048
_MOST_TILE_COLUMNS = 64
_TABLE_BLOCK = tl.constexpr(256)


class Factors(NamedTuple):
    high: Any
    low: Any  # None under "tf32"
    peaks: Any


def width_of(count: int) -> int:
    return ceil_div(count, LEAST_MATRIX_BLOCK) * LEAST_MATRIX_BLOCK


@triton.jit
def _store(result: Factors, offset: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    high = round_finite_to_tf32(values)
    tl.store(result.high + offset, high, mask)
    if result.low is not None:
        tl.store(result.low + offset, values - high, mask)


@triton.jit
def _frame_rows(
    source: Images, frame: tl.tuple, first_program: tl.tensor | None, LAYER: tl.constexpr
) -> tl.tuple:
    program = program_number(first_program, LAYER.index)
    voxel = program * LAYER.block_rows + tl.arange(0, LAYER.block_rows)[:, None]
    return program, voxel, locate_rows(voxel, 0, source.batch, decode(frame, LAYER.index), LAYER)


@triton.jit
def _load_channels(source: Images, rows: Patches, channel: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    tap = (clamped(channel, LAYER.taps[0]), 0, 0, 0)
    offset, inside = locate_taps(rows, tap, source.size, source.strides, LAYER, False)
    return tl.where(inside, gather(source.x, offset, inside, LAYER.x_access).to(tl.float32), source.outside)


@triton.jit
def voxel_powers_kernel(
    result: Factors,
    operands: Operands,
    tables: Tables,
    frame: tl.tuple,
    outside: tl.float64,
    LAYER: tl.constexpr,
    WIDTH: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Takes each exponential of a tile of voxels once."""
    source = open_source(operands, outside, LAYER)
    _, voxel, rows = _frame_rows(source, frame, first_program, LAYER)
    sign, rate = load_epsilon(tables)
    lane = tl.arange(0, LAYER.block_taps)[None, :]
    x = sign * _load_channels(source, rows, lane, LAYER)
    peaks = peaks_of(x)
    for first in range(LAYER.block_taps, WIDTH, LAYER.block_taps):
        peaks = tl.maximum(
            peaks, peaks_of(sign * _load_channels(source, rows, tl.cast(first, LAYER.index) + lane, LAYER))
        )
    tl.store(result.peaks + voxel, peaks, rows.exists)
    for first in range(0, WIDTH, LAYER.block_taps):
        if LAYER.block_taps < WIDTH:
            x = sign * _load_channels(source, rows, tl.cast(first, LAYER.index) + lane, LAYER)
        powers = tl.where(first + lane < LAYER.taps[0], exp(exponents(x, peaks, rate)), 0.0)
        _store(result, voxel * WIDTH + first + lane, powers, rows.exists & (first + lane < WIDTH))


@triton.jit
def window_weights_kernel(
    result: Factors,
    doubts: tl.tensor,
    operands: Operands,
    tables: Tables,
    incoming: Incoming,
    frame: tl.tuple,
    outside: tl.float64,
    LAYER: tl.constexpr,
    WIDTH: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Its doubt is whether an entry is not finite, as one that was computed term by term is not."""
    source = open_source(operands, outside, LAYER)
    program, voxel, rows = _frame_rows(source, frame, first_program, LAYER)
    is_start = rows.exists
    for i in tl.static_range(len(LAYER.taps)):
        is_start &= rows.position[i] < source.positions[i]
    starts = Patches(rows.sample, rows.position, is_start)
    peaks = load_patch_peaks(tables, starts, source.positions)
    tl.store(result.peaks + voxel, tl.where(is_start, peaks, INFINITY), rows.exists)
    is_doubted = tl.full((voxel.shape[0], LAYER.block_instances), False, tl.int1)
    for first in range(0, WIDTH, LAYER.block_instances):
        instance = tl.cast(first, LAYER.index) + tl.arange(0, LAYER.block_instances)[None, :]
        dy, scale, _peak = load_incoming(incoming, starts, instance, source.positions, LAYER)
        weights = matrix_weights(dy, scale)
        is_doubted |= ~(tl.abs(weights) < INFINITY)
        _store(result, voxel * WIDTH + instance, weights, rows.exists & (instance < WIDTH))
    tl.store(doubts + program, any_of(is_doubted).to(tl.int32))


@triton.jit
def table_powers_kernel(
    result: Factors, tables: Tables, SHAPE: tl.constexpr, STEPS: tl.constexpr, first_program: tl.tensor | None
) -> None:
    """Takes one instance. SHAPE is (instances, channels, places, padded channels), and STEPS the result's."""
    instance, lane = program_number(first_program, tl.int64), tl.arange(0, _TABLE_BLOCK)[None, :]
    sign, rate = load_epsilon(tables)
    LENGTH: tl.constexpr = SHAPE[1] * SHAPE[2]
    offsets = tables.anchors + tl.minimum(instance, SHAPE[0] - 1) * LENGTH
    peak = tl.full((1, 1), -INFINITY, tl.float32)
    for first in range(0, LENGTH, _TABLE_BLOCK):
        own = tl.load(offsets + tl.minimum(first + lane, LENGTH - 1)).to(tl.float32)
        peak = tl.maximum(peak, peaks_of(sign * own))
    tl.store(result.peaks + instance, tl.max(peak), instance < SHAPE[0])
    for first in range(0, SHAPE[2] * SHAPE[3], _TABLE_BLOCK):
        place, channel = (first + lane) // SHAPE[3], (first + lane) % SHAPE[3]
        exists = (place < SHAPE[2]) & (channel < SHAPE[1]) & (instance < SHAPE[0])
        own = tl.load(offsets + (channel * SHAPE[2] + place), exists, 0.0).to(tl.float32)
        offset = instance * STEPS[0] + place.to(tl.int64) * STEPS[1] + channel.to(tl.int64) * STEPS[2]
        _store(
            result, offset, tl.where(exists, exp(exponents(sign * own, peak, rate)), 0.0), place < SHAPE[2]
        )


def frame_of(layer: PatchLayer) -> list[int]:
    """Its lengths, with one place along the channels."""
    return [1, *(axis.padded_size for axis in layer.geometry.axes[1:])]


def _new_factors(layer: PatchLayer, shape: tuple[int, ...], peaks: torch.Tensor) -> Factors:
    high = layer.plan.empty(*shape, dtype=torch.float32)
    return Factors(high, layer.plan.empty_like(high) if layer.precision == "tf32x3" else None, peaks)


def _over_frame(
    layer: PatchLayer, count: int, statistics: Statistics | None, *others: torch.Tensor
) -> tuple[Factors, int, dict[str, Any]]:
    """New factors of `count` columns, the programs that fill them, and the arguments of either kernel."""
    voxels, columns = (
        layer.geometry.batch * math.prod(frame_of(layer)),
        min(next_power_of_two(count), _MOST_TILE_COLUMNS),
    )
    result = _new_factors(layer, (voxels, width_of(count)), layer.plan.empty(voxels, dtype=torch.float32))
    config = PatchConfig(_TILE_ELEMENTS // columns, columns, columns, 4, 1)
    channels_inner = is_channels_inner(layer.input), layer.channels_last
    arguments = layer.arguments(
        config,
        statistics,
        [result.high, *others],
        "taps",
        channels_inner,
        vectors=(layer.input, others[0] if others else None),
    )
    own = {"result": result, "frame": encode(frame_of(layer)), "WIDTH": width_of(count)}
    return result, ceil_div(voxels, config.block_rows), arguments | own


def voxel_powers(layer: PatchLayer) -> Factors:
    result, programs, arguments = _over_frame(layer, layer.geometry.axes[0].size, None)
    layer.plan.launch(voxel_powers_kernel, programs, **arguments)
    return result


def window_weights(
    layer: PatchLayer, dy: torch.Tensor, statistics: Statistics
) -> tuple[Factors, torch.Tensor]:
    """With a scalar that is 1 if the products cannot be trusted."""
    result, programs, arguments = _over_frame(layer, layer.geometry.instances, statistics, dy)
    doubts = layer.plan.empty(programs, dtype=torch.int32)
    layer.plan.launch(
        window_weights_kernel, programs, doubts=doubts, incoming=layer.incoming(dy, statistics), **arguments
    )
    return result, layer.any_flag(doubts)


def table_powers(layer: PatchLayer, instances_inner: bool, peaks: torch.Tensor | None = None) -> Factors:
    """As [instance, place, channel], or else as [channel, place, instance]."""
    instances, channels = layer.geometry.instances, layer.geometry.axes[0].size
    shape = width_of(instances), layer.geometry.taps // channels, width_of(channels)
    peaks = layer.plan.empty(instances, dtype=torch.float32) if peaks is None else peaks
    result = _new_factors(layer, shape[::-1] if instances_inner else shape, peaks)
    steps = result.high.stride()[:: -1 if instances_inner else 1]
    layer.plan.launch(
        table_powers_kernel, shape[0], result, layer.tables("taps"), (instances, channels, *shape[1:]), steps
    )
    return result
