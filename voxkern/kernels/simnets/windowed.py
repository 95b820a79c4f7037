"""The three passes of a MEX whose window is a convolution's, as implicit GEMMs on what `powers` packs.

    total[v, m] = sum over spatial taps p of  f[v, p] * sum over c of voxels[v + p, c] * table[m, p, c]
    f[v, p] = exp(rate * (peak of voxel v + p - peak of patch v))

This is the matmul algorithm, with the same guards and statistics. f is per row, so it scales a product and no
operand. Each launcher returns a flag on the device. If a guard sets it, the general kernel reruns the pass.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from voxkern.geometry.window import ceil_div
from voxkern.kernels.indexing import clamped, decode, encode
from voxkern.kernels.simnets.config import ParameterGradientConfig, PatchConfig
from voxkern.kernels.simnets.layer import BoundLayer, Tables
from voxkern.kernels.simnets.mex_tiles import MIN_TRUSTED_SUM
from voxkern.kernels.simnets.patches import locate_outputs, locate_rows, patch_index, scatter, unravelled
from voxkern.kernels.simnets.powers import (
    Tf32Operand,
    padded_grid,
    table_powers,
    voxel_powers,
    window_weights,
)
from voxkern.kernels.simnets.terms import any_of, exp, exponents, load_epsilon, split_tf32
from voxkern.kernels.split_sum import new_partials
from voxkern.kernels.strided import significant_strides
from voxkern.kernels.tiling import program_number, wait_for_wgmma
from voxkern.portable.simnets.statistics import Statistics


@triton.jit
def _shift(p: tl.tensor, padded: tl.tuple, LAYER: tl.constexpr) -> tl.tensor:
    """Return the distance, in voxels of the padded input, from a window's start to its spatial tap `p`."""
    TAPS: tl.constexpr = LAYER.taps
    taps = unravelled(p, TAPS, 1)
    shift = taps[0]
    for i in tl.static_range(2, len(LAYER.taps)):
        shift = shift * padded[i] + taps[i - 1]
    return shift


@triton.jit
def _load(operand: Tf32Operand, offset: tl.tensor) -> tl.tuple:
    high = tl.load(operand.high + offset)
    return high, high if operand.low is None else tl.load(operand.low + offset)


@triton.jit
def _dot(a: tl.tuple, b: tl.tuple, LAYER: tl.constexpr) -> tl.tensor:
    """Multiply two operands that are each a (high, low) pair of TF32 parts."""
    acc = None
    if LAYER.precision == "tf32x3":
        acc = tl.dot(a[0], b[1], tl.dot(a[1], b[0], input_precision="tf32"), input_precision="tf32")
    return tl.dot(a[0], b[0], acc, input_precision="tf32")


@triton.jit
def _sum_over_taps(
    rows: Tf32Operand,
    table: Tf32Operand,
    voxel: tl.tensor,
    column: tl.tensor,
    own_peaks: tl.tensor,
    rate: tl.tensor,
    padded: tl.tuple,
    voxels: tl.tensor,
    steps: tl.tensor,
    LAYER: tl.constexpr,
    LOOP: tl.constexpr,
) -> tl.tensor:
    """Run the main loop for [voxels, columns]. LOOP is (width of `rows`, K block, sign of the shift)."""
    WIDTH: tl.constexpr = LOOP[0]
    BLOCK: tl.constexpr = LOOP[1]
    acc = tl.zeros((voxel.shape[0], column.shape[1]), tl.float32)
    for step in range(steps):
        first = tl.cast(step, voxel.dtype) * BLOCK
        other = voxel + LOOP[2] * _shift(first // WIDTH, padded, LAYER)
        if LOOP[2] < 0:
            other = tl.where(other < 0, voxels - 1, other)  # No window starts at the last voxel.
        a = _load(rows, other * WIDTH + (step % (WIDTH // BLOCK) * BLOCK + tl.arange(0, BLOCK))[None, :])
        b = _load(
            table, column * (LAYER.length // LAYER.taps[0] * WIDTH) + (first + tl.arange(0, BLOCK))[:, None]
        )
        factor = exp(exponents(LOOP[2] * tl.load(rows.peaks + other), LOOP[2] * own_peaks, rate))
        acc += factor * _dot(a, b, LAYER)
    return acc


@triton.jit
def _locate_tile(
    work: tl.tuple,
    lengths: tl.tuple,
    padded: tl.tuple,
    first_program: tl.tensor | None,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Return the program id, rows, voxels and columns. TILE is (columns, N block, 1 to skip the padding)."""
    batch = decode(work, LAYER.index)[0]
    program = program_number(first_program, LAYER.index)
    TILES: tl.constexpr = (TILE[0] + TILE[1] - 1) // TILE[1]
    row = program // TILES * LAYER.block_rows + tl.arange(0, LAYER.block_rows)[:, None]
    rows = locate_rows(row, 0, batch, lengths, LAYER)
    voxel = rows.sample
    for i in tl.static_range(1, len(LAYER.taps)):
        voxel = voxel * padded[i] + rows.position[i] + TILE[2] * LAYER.before[i]
    column = program % TILES * TILE[1] + tl.arange(0, TILE[1])[None, :]
    return program, rows, tl.where(rows.exists, voxel, 0), column


@triton.jit
def windowed_forward_kernel(
    results: tl.tuple,
    flags: tl.tensor,
    powers: Tf32Operand,
    table: Tf32Operand,
    tables: Tables,
    positions: tl.tuple,
    padded: tl.tuple,
    y_strides: tl.tuple,
    work: tl.tuple,
    LAYER: tl.constexpr,
    LOOP: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Compute the output. M is windows, N is instances, and K is (spatial tap, channel)."""
    positions, padded = decode(positions, LAYER.index), decode(padded, LAYER.index)
    _, voxels, steps = decode(work, LAYER.index)
    TILE: tl.constexpr = (LAYER.instances, LAYER.block_instances, 0)
    program, rows, voxel, instance = _locate_tile(work, positions, padded, first_program, LAYER, TILE)
    sign, rate = load_epsilon(tables)
    peaks = tl.load(powers.peaks + voxel)
    for p in range(1, LAYER.length // LAYER.taps[0]):
        peaks = tl.maximum(peaks, tl.load(powers.peaks + voxel + _shift(p, padded, LAYER)))
    if tables.patch_peaks is not None:
        is_first = rows.exists & (tl.min(instance) == 0)
        tl.store(tables.patch_peaks + patch_index(rows, positions), peaks, is_first)
    column = clamped(instance, LAYER.instances)
    total = _sum_over_taps(powers, table, voxel, column, peaks, rate, padded, voxels, steps, LAYER, LOOP)

    offset, exists = locate_outputs(rows, instance, positions, decode(y_strides, LAYER.index), LAYER)
    failed = total < MIN_TRUSTED_SUM
    if LAYER.normalised:  # The logarithm of a mean near 1 would lose precision.
        failed |= total > LAYER.length / 2
    tl.store(flags + program, any_of(exists & failed).to(tl.int32))
    for k in tl.static_range(1, len(results)):
        scatter(results[k], offset, 1 / total if k == 1 else tl.zeros_like(total), exists, LAYER.y_access)
    log = tl.log(total * (1 / LAYER.length) if LAYER.normalised else total)
    y = sign * (peaks + tl.load(table.peaks + column) + log * (1 / rate))
    scatter(results[0], offset, y, exists, LAYER.y_access)


@triton.jit
def windowed_input_gradient_kernel(
    dx: tl.tensor,
    weights: Tf32Operand,
    table: Tf32Operand,
    powers: Tf32Operand,
    tables: Tables,
    lengths: tl.tuple,
    padded: tl.tuple,
    dx_strides: tl.tuple,
    work: tl.tuple,
    LAYER: tl.constexpr,
    LOOP: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Compute dx. M is the input's voxels, N is channels, and K is (spatial tap, instance)."""
    lengths, padded = decode(lengths, LAYER.index), decode(padded, LAYER.index)
    dx_strides = decode(dx_strides, LAYER.index)
    _, voxels, steps = decode(work, LAYER.index)
    CHANNELS: tl.constexpr = LAYER.taps[0]
    TILE: tl.constexpr = (CHANNELS, LAYER.block_taps, 1)
    _, rows, voxel, channel = _locate_tile(work, lengths, padded, first_program, LAYER, TILE)
    _, rate = load_epsilon(tables)
    column, peaks = clamped(channel, CHANNELS), tl.load(powers.peaks + voxel)
    total = _sum_over_taps(weights, table, voxel, column, peaks, rate, padded, voxels, steps, LAYER, LOOP)
    high, low = _load(powers, voxel * ((CHANNELS + 15) // 16 * 16) + column)
    offset, _ = locate_outputs(rows, channel, lengths, dx_strides, LAYER)
    gradient = total * (high if powers.low is None else high + low)
    scatter(dx, offset, gradient, rows.exists & (channel < CHANNELS), LAYER.y_access)


@triton.jit
def windowed_parameter_gradient_kernel(
    partials: tl.tensor,
    weights: Tf32Operand,
    powers: Tf32Operand,
    tables: Tables,
    padded: tl.tuple,
    work: tl.tuple,
    LAYER: tl.constexpr,
    WIDTHS: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """M is (spatial tap, channel), N is instances, and K is a split of the voxels, so f varies along K."""
    padded = decode(padded, LAYER.index)
    voxels, per_split = decode(work, LAYER.index)
    sign, rate = load_epsilon(tables)
    TAPS: tl.constexpr = LAYER.length // LAYER.taps[0]
    TAP_TILES: tl.constexpr = (TAPS * WIDTHS[0] + LAYER.block_taps - 1) // LAYER.block_taps
    INSTANCE_TILES: tl.constexpr = (LAYER.instances + LAYER.block_instances - 1) // LAYER.block_instances
    program = program_number(first_program, LAYER.index)
    tap = program % TAP_TILES * LAYER.block_taps + tl.arange(0, LAYER.block_taps)[:, None]
    first_instance = program // TAP_TILES % INSTANCE_TILES * LAYER.block_instances
    instance = first_instance + tl.arange(0, LAYER.block_instances)[None, :]
    split = program // (TAP_TILES * INSTANCE_TILES)
    p, channel = tl.minimum(tap // WIDTHS[0], TAPS - 1), tap % WIDTHS[0]
    shift = _shift(p, padded, LAYER)
    # Each group of 16 rows has the same spatial tap, and so the same factors.
    group = program % TAP_TILES * LAYER.block_taps + 16 * tl.arange(0, LAYER.block_taps // 16)[:, None, None]
    group_shift = _shift(tl.minimum(group // WIDTHS[0], TAPS - 1), padded, LAYER)

    acc = tl.zeros((tap.shape[0], instance.shape[1]), tl.float32)
    for first in range(split * per_split, tl.minimum((split + 1) * per_split, voxels), LAYER.block_rows):
        if LAYER.precision == "tf32":  # Triton already waits for each of tf32x3's products
            wait_for_wgmma()
        voxel = tl.minimum(first + tl.arange(0, LAYER.block_rows), voxels - 1)  # No window starts there.
        other = tl.minimum(voxel[None, :] + shift, voxels - 1)
        high, low = _load(powers, other * WIDTHS[0] + channel)
        x_peaks = tl.load(powers.peaks + tl.minimum(voxel[None, None, :] + group_shift, voxels - 1))
        factor = exp(exponents(x_peaks, tl.load(weights.peaks + voxel)[None, None, :], rate))
        factor = tl.reshape(tl.broadcast_to(factor, (group.shape[0], 16, voxel.shape[0])), high.shape)
        a = split_tf32(factor * (high if powers.low is None else high + low))
        acc += _dot(a, _load(weights, voxel[:, None] * WIDTHS[1] + clamped(instance, WIDTHS[1])), LAYER)

    exists = (tap < TAPS * WIDTHS[0]) & (channel < LAYER.taps[0]) & (instance < LAYER.instances)
    offset = instance * LAYER.length + channel * TAPS + p
    offsets = sign * tl.load(tables.anchors + offset, exists, 0.0).to(tl.float32)
    peaks = tl.load(tables.anchor_peaks + clamped(instance, LAYER.instances))
    partials += split * (LAYER.instances * LAYER.length)
    tl.store(partials + offset, acc * exp(exponents(offsets, peaks, rate)), exists)


def _arguments(
    layer: BoundLayer, config: PatchConfig, statistics: Statistics, result: torch.Tensor, *others: Any
) -> dict[str, Any]:
    vectors = None, result if result.dim() > 3 else None
    common = layer.arguments(
        config, statistics, [result, *others], "taps", (False, layer.channels_last), vectors=vectors
    )
    del common["input"], common["outside"]
    return common | {"padded": encode(padded_grid(layer))}


def _loop_arguments(layer: BoundLayer, rows: Tf32Operand, block: int, direction: int) -> dict[str, Any]:
    (voxels, width), geometry = rows.high.shape, layer.geometry
    block = math.gcd(block, width)
    steps = geometry.taps // geometry.axes[0].size * width // block
    return {"work": encode((geometry.batch, voxels, steps)), "LOOP": (width, block, direction)}


def forward(
    layer: BoundLayer, output: torch.Tensor, statistics: Statistics, config: PatchConfig
) -> tuple[torch.Tensor]:
    geometry, config = layer.geometry, layer.fitted(config, layer.geometry.taps)
    powers = voxel_powers(layer)
    table = table_powers(layer, False, statistics.anchor_peaks if statistics.anchor_peaks.numel() else None)
    rows = geometry.batch * math.prod(geometry.positions)
    programs = ceil_div(rows, config.block_rows) * ceil_div(geometry.instances, config.block_instances)
    flags = layer.plan.empty(programs, dtype=torch.int32)
    layer.plan.launch(
        windowed_forward_kernel,
        programs,
        (output, *statistics.per_entry),
        flags,
        powers,
        table,
        positions=encode(geometry.positions),
        y_strides=encode(significant_strides(output)),
        **_loop_arguments(layer, powers, config.block_taps, 1),
        **_arguments(layer, config, statistics, output, powers.high, table.high),
    )
    return (layer.any_flag(flags),)


def _packed(layer: BoundLayer, dy: torch.Tensor, statistics: Statistics) -> Any:
    if "powers" not in layer.plan.shared:
        layer.plan.shared["powers"] = voxel_powers(layer), *window_weights(layer, dy, statistics)
    return layer.plan.shared["powers"]


def input_gradient(
    layer: BoundLayer, dy: torch.Tensor, statistics: Statistics, dx: torch.Tensor, config: PatchConfig
) -> Any:
    (batch, channels, *size), (powers, weights, fallback_flag) = dx.shape, _packed(layer, dy, statistics)
    config, table = layer.fitted(config, channels), table_powers(layer, True)
    layer.plan.launch(
        windowed_input_gradient_kernel,
        ceil_div(batch * math.prod(size), config.block_rows) * ceil_div(channels, config.block_taps),
        dx,
        weights,
        table,
        powers,
        lengths=encode([1, *size]),
        dx_strides=encode(significant_strides(dx)),
        **_loop_arguments(layer, weights, config.block_instances, -1),
        **_arguments(layer, config, statistics, dx, powers.high, weights.high, table.high),
    )
    return (fallback_flag,)


def parameter_gradient(
    layer: BoundLayer,
    dy: torch.Tensor,
    statistics: Statistics,
    result: torch.Tensor,
    config: ParameterGradientConfig,
) -> tuple[Any, torch.Tensor]:
    """Return the fallback flag, and the partial sums of `result`, which the caller must reduce."""
    result = result.view(1, layer.geometry.instances, -1)
    geometry, (powers, weights, fallback_flag) = layer.geometry, _packed(layer, dy, statistics)
    voxels, widths = len(powers.high), (powers.high.shape[1], weights.high.shape[1])
    taps = geometry.taps // geometry.axes[0].size * widths[0]
    config = layer.fitted(config, taps)
    tiles = ceil_div(taps, config.block_taps) * ceil_div(geometry.instances, config.block_instances)
    steps = ceil_div(voxels, config.block_rows)
    partials = new_partials(layer.plan, result, min(max(config.programs // tiles, 1), steps))
    layer.plan.launch(
        windowed_parameter_gradient_kernel,
        tiles * len(partials),
        partials,
        weights,
        powers,
        work=encode((voxels, ceil_div(steps, len(partials)) * config.block_rows)),
        WIDTHS=widths,
        **_arguments(layer, config, statistics, result, partials, powers.high, weights.high),
    )
    return fallback_flag, partials
