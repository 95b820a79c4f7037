"""Packs the operands of a MEX whose window is a convolution's, so a main loop only loads and multiplies.

v is a flat index over (sample, d, h, w) of the padded input, and p a spatial tap. After epsilon's sign,

    voxels[v, c] = exp(rate * (x[v, c] - peaks[v])), where peaks[v] is the maximum over v's channels
    table[m, p, c] = exp(rate * (offsets[m, c, p] - peaks[m]))
    windows[v, m] = dy * scale of the window that starts at v, with that patch's peak; 0 and inf if none does

Rows are zero-padded to whole K steps. A value is stored as its nearest TF32, and for "tf32x3" a remainder.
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
from voxkern.kernels.simnets.heuristic import MIN_MATMUL_BLOCK
from voxkern.kernels.simnets.layer import BoundLayer, EncodedInput, OutputGradient, Tables, is_channels_inner
from voxkern.kernels.simnets.mex_tiles import peaks_of
from voxkern.kernels.simnets.patches import (
    Input,
    Patches,
    decode_input,
    gather,
    load_grad,
    load_patch_peaks,
    locate_rows,
    locate_taps,
)
from voxkern.kernels.simnets.terms import INFINITY, any_of, exp, exponents, load_epsilon, matmul_weights
from voxkern.kernels.tiling import program_number
from voxkern.portable.simnets.statistics import Statistics

_TILE_ELEMENTS = 2048
_MAX_TILE_COLUMNS = 64
_TABLE_BLOCK = tl.constexpr(256)


class Tf32Operand(NamedTuple):
    high: Any
    low: Any  # None under "tf32"
    peaks: Any


def _padded_width(count: int) -> int:
    return ceil_div(count, MIN_MATMUL_BLOCK) * MIN_MATMUL_BLOCK


@triton.jit
def _store(result: Tf32Operand, offset: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    high = round_finite_to_tf32(values)
    tl.store(result.high + offset, high, mask)
    if result.low is not None:
        tl.store(result.low + offset, values - high, mask)


@triton.jit
def _locate_voxels(
    source: Input, padded: tl.tuple, first_program: tl.tensor | None, LAYER: tl.constexpr
) -> tl.tuple:
    program = program_number(first_program, LAYER.index)
    voxel = program * LAYER.block_rows + tl.arange(0, LAYER.block_rows)[:, None]
    return program, voxel, locate_rows(voxel, 0, source.batch, decode(padded, LAYER.index), LAYER)


@triton.jit
def _load_channels(source: Input, rows: Patches, channel: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    tap = (clamped(channel, LAYER.taps[0]), 0, 0, 0)
    offset, inside = locate_taps(rows, tap, source.size, source.strides, LAYER, False)
    return tl.where(inside, gather(source.x, offset, inside, LAYER.x_access).to(tl.float32), source.outside)


@triton.jit
def voxel_powers_kernel(
    result: Tf32Operand,
    input: EncodedInput,
    tables: Tables,
    padded: tl.tuple,
    outside: tl.float64,
    LAYER: tl.constexpr,
    WIDTH: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Pack `voxels` for a tile of the padded input, so that each exponential is computed once."""
    source = decode_input(input, outside, LAYER)
    _, voxel, rows = _locate_voxels(source, padded, first_program, LAYER)
    sign, rate = load_epsilon(tables)
    lane = tl.arange(0, LAYER.block_taps)[None, :]
    x = sign * _load_channels(source, rows, lane, LAYER)
    peaks = peaks_of(x)
    for first in range(LAYER.block_taps, WIDTH, LAYER.block_taps):
        more = sign * _load_channels(source, rows, tl.cast(first, LAYER.index) + lane, LAYER)
        peaks = tl.maximum(peaks, peaks_of(more))
    tl.store(result.peaks + voxel, peaks, rows.exists)
    for first in range(0, WIDTH, LAYER.block_taps):
        if LAYER.block_taps < WIDTH:
            x = sign * _load_channels(source, rows, tl.cast(first, LAYER.index) + lane, LAYER)
        powers = tl.where(first + lane < LAYER.taps[0], exp(exponents(x, peaks, rate)), 0.0)
        _store(result, voxel * WIDTH + first + lane, powers, rows.exists & (first + lane < WIDTH))


@triton.jit
def window_weights_kernel(
    result: Tf32Operand,
    flags: tl.tensor,
    input: EncodedInput,
    tables: Tables,
    grad: OutputGradient,
    padded: tl.tuple,
    outside: tl.float64,
    LAYER: tl.constexpr,
    WIDTH: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Pack `windows`. Flag any non-finite weight, which includes every output computed term by term."""
    source = decode_input(input, outside, LAYER)
    program, voxel, rows = _locate_voxels(source, padded, first_program, LAYER)
    is_start = rows.exists
    for i in tl.static_range(len(LAYER.taps)):
        is_start &= rows.position[i] < source.positions[i]
    starts = Patches(rows.sample, rows.position, is_start)
    peaks = load_patch_peaks(tables, starts, source.positions)
    tl.store(result.peaks + voxel, tl.where(is_start, peaks, INFINITY), rows.exists)
    failed = tl.full((voxel.shape[0], LAYER.block_instances), False, tl.int1)
    for first in range(0, WIDTH, LAYER.block_instances):
        instance = tl.cast(first, LAYER.index) + tl.arange(0, LAYER.block_instances)[None, :]
        dy, scale, _peak = load_grad(grad, starts, instance, source.positions, LAYER)
        weights = matmul_weights(dy, scale)
        failed |= ~(tl.abs(weights) < INFINITY)
        _store(result, voxel * WIDTH + instance, weights, rows.exists & (instance < WIDTH))
    tl.store(flags + program, any_of(failed).to(tl.int32))


@triton.jit
def table_powers_kernel(
    result: Tf32Operand,
    tables: Tables,
    SHAPE: tl.constexpr,
    STRIDE: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Pack one instance of `table`. SHAPE is (instances, channels, spatial taps, padded channels)."""
    instance, lane = program_number(first_program, tl.int64), tl.arange(0, _TABLE_BLOCK)[None, :]
    sign, rate = load_epsilon(tables)
    LENGTH: tl.constexpr = SHAPE[1] * SHAPE[2]
    offsets = tables.anchors + tl.minimum(instance, SHAPE[0] - 1) * LENGTH
    peak = tl.full((1, 1), -INFINITY, tl.float32)
    for first in range(0, LENGTH, _TABLE_BLOCK):
        values = tl.load(offsets + tl.minimum(first + lane, LENGTH - 1)).to(tl.float32)
        peak = tl.maximum(peak, peaks_of(sign * values))
    tl.store(result.peaks + instance, tl.max(peak), instance < SHAPE[0])
    for first in range(0, SHAPE[2] * SHAPE[3], _TABLE_BLOCK):
        tap, channel = (first + lane) // SHAPE[3], (first + lane) % SHAPE[3]
        exists = (tap < SHAPE[2]) & (channel < SHAPE[1]) & (instance < SHAPE[0])
        values = tl.load(offsets + (channel * SHAPE[2] + tap), exists, 0.0).to(tl.float32)
        offset = instance * STRIDE[0] + tap.to(tl.int64) * STRIDE[1] + channel.to(tl.int64) * STRIDE[2]
        _store(
            result, offset, tl.where(exists, exp(exponents(sign * values, peak, rate)), 0.0), tap < SHAPE[2]
        )


def padded_grid(layer: BoundLayer) -> list[int]:
    """Return the lengths of the padded input, with 1 for the channel axis."""
    return [1, *(axis.padded_size for axis in layer.geometry.axes[1:])]


def _new_operand(layer: BoundLayer, shape: tuple[int, ...], peaks: torch.Tensor) -> Tf32Operand:
    high = layer.plan.empty(*shape, dtype=torch.float32)
    return Tf32Operand(high, layer.plan.empty_like(high) if layer.precision == "tf32x3" else None, peaks)


def _prepare_packing(
    layer: BoundLayer, count: int, statistics: Statistics | None, *others: torch.Tensor
) -> tuple[Tf32Operand, int, dict[str, Any]]:
    """Allocate a [voxels, count] operand. Return it, with the grid size and arguments of its kernel."""
    voxels = layer.geometry.batch * math.prod(padded_grid(layer))
    columns = min(next_power_of_two(count), _MAX_TILE_COLUMNS)
    result = _new_operand(
        layer, (voxels, _padded_width(count)), layer.plan.empty(voxels, dtype=torch.float32)
    )
    config = PatchConfig(_TILE_ELEMENTS // columns, columns, columns, 4, 1)
    channels_inner = is_channels_inner(layer.input), layer.channels_last
    vectors = layer.input, others[0] if others else None
    arguments = layer.arguments(
        config, statistics, [result.high, *others], "taps", channels_inner, vectors=vectors
    )
    extra = {"result": result, "padded": encode(padded_grid(layer)), "WIDTH": _padded_width(count)}
    return result, ceil_div(voxels, config.block_rows), arguments | extra


def voxel_powers(layer: BoundLayer) -> Tf32Operand:
    result, programs, arguments = _prepare_packing(layer, layer.geometry.axes[0].size, None)
    layer.plan.launch(voxel_powers_kernel, programs, **arguments)
    return result


def window_weights(
    layer: BoundLayer, dy: torch.Tensor, statistics: Statistics
) -> tuple[Tf32Operand, torch.Tensor]:
    """Return the packed `windows`, and the fallback flag: a scalar that is 1 if a guard failed."""
    result, programs, arguments = _prepare_packing(layer, layer.geometry.instances, statistics, dy)
    flags = layer.plan.empty(programs, dtype=torch.int32)
    grad = layer.output_gradient(dy, statistics)
    layer.plan.launch(window_weights_kernel, programs, flags=flags, grad=grad, **arguments)
    return result, layer.any_flag(flags)


def table_powers(layer: BoundLayer, instances_inner: bool, peaks: torch.Tensor | None = None) -> Tf32Operand:
    """Pack `table` as [instance, tap, channel], or with `instances_inner` as [channel, tap, instance]."""
    instances, channels = layer.geometry.instances, layer.geometry.axes[0].size
    shape = _padded_width(instances), layer.geometry.taps // channels, _padded_width(channels)
    peaks = layer.plan.empty(instances, dtype=torch.float32) if peaks is None else peaks
    result = _new_operand(layer, shape[::-1] if instances_inner else shape, peaks)
    strides = result.high.stride()[:: -1 if instances_inner else 1]
    sizes = instances, channels, *shape[1:]
    layer.plan.launch(table_powers_kernel, shape[0], result, layer.tables("taps"), sizes, strides)
    return result
