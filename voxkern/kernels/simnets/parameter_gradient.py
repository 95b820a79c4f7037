"""The gradients of MEX's offsets, or of a similarity's templates and weights, as split-K sums over rows.

    d table[region, instance, tap] = sum over the region's rows of dy[row, instance] * d term / d table

As a GEMM, M is instances, N is taps, and K is rows. MEX keeps one sum. Similarity keeps three, from which
both its gradients follow: dy times the distance, dy times its derivative, and dy alone.
A tile is recomputed term by term if it reads an output that was computed that way.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.geometry.window import ceil_div
from voxkern.kernels.indexing import clamped, decode, encode
from voxkern.kernels.simnets.config import ParameterGradientConfig
from voxkern.kernels.simnets.layer import BoundLayer, EncodedInput, OutputGradient, Tables, is_channels_inner
from voxkern.kernels.simnets.patches import (
    Input,
    Patches,
    decode_input,
    fallback_end,
    load_anchor_peaks,
    load_grad,
    load_patch_peaks,
    load_patches,
    locate_rows,
    table_offset,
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
from voxkern.kernels.split_sum import new_partials, sum_partials
from voxkern.kernels.tiling import program_number
from voxkern.portable.simnets.statistics import Statistics

# The fallback's instances and taps per step, few enough that it does not set the register count.
_EXACT_BLOCK = tl.constexpr(4)
_EXACT_ROWS = tl.constexpr(128)


class _Split(NamedTuple):
    """One program's split of K: the rows from `start` to `end` of one region."""

    source: Input
    tables: Tables
    grad: OutputGradient
    region: tl.tensor
    start: tl.tensor
    end: tl.tensor
    result: tl.tensor
    fudge: tl.tensor


class _Sums(NamedTuple):
    """The sums over rows of dy times each of these, as [instances, taps]. MEX uses only the first."""

    terms: tl.tensor  # the distance, or MEX's derivative
    slopes: tl.tensor  # the distance's derivative
    ones: tl.tensor


@triton.jit
def _rows_from(split: _Split, first: tl.tensor, LAYER: tl.constexpr, ROWS: tl.constexpr) -> Patches:
    row = tl.cast(first, split.region.dtype) + tl.arange(0, ROWS)[:, None]
    source = split.source
    sample, position, exists = locate_rows(row, split.region, source.batch, source.positions, LAYER)
    return Patches(sample, position, exists & (row < split.end))


@triton.jit
def _by_matmul(
    split: _Split,
    instance: tl.tensor,
    tap: tl.tensor,
    LAYER: tl.constexpr,
    ROWS: tl.constexpr,
    ABSOLUTE: tl.constexpr,
) -> tl.tuple:
    """Return the sums, and a similarity's sum of dy * (x^2 + t^2). ABSOLUTE replaces dy with |dy|."""
    source, tables, positions = split.source, split.tables, split.source.positions
    count = tl.zeros((instance.shape[0], tap.shape[0]), source.outside.dtype)
    x_acc, x2_acc = count, count
    if LAYER.is_mex:
        sign, rate = load_epsilon(tables)
    else:
        centres = tl.load(tables.centres + clamped(tap, LAYER.length))[None, :]
    for first in range(split.start, split.end, ROWS):
        rows = _rows_from(split, first, LAYER, ROWS)
        dy, scale, _peak = load_grad(split.grad, rows, instance[None, :], positions, LAYER)
        weights = tl.trans(matmul_weights(tl.abs(dy) if ABSOLUTE else dy, scale))
        x = load_patches(source, rows, 0, tap[None, :], LAYER)
        if LAYER.is_mex:
            powers = exp(exponents(sign * x, load_patch_peaks(tables, rows, positions), rate))
            count = dot(weights, powers, count, LAYER)
        else:
            if LAYER.skips_nan:
                count = dot(weights, (x == x).to(x.dtype), count, LAYER)
            else:
                count += tl.sum(weights, 1)[:, None]
            centred = present(tl.where(rows.exists, x - centres, 0.0), x, LAYER)
            x_acc = dot(weights, centred, x_acc, LAYER)
            x2_acc = dot(weights, centred * centred, x2_acc, LAYER)
    offset = table_offset(split.region, instance[:, None], tap[None, :], LAYER)
    anchors = tl.load(tables.anchors + offset).to(count.dtype)
    if LAYER.is_mex:
        peaks = load_anchor_peaks(tables, split.region, instance[:, None], LAYER)
        sums, squares = _Sums(count * exp(exponents(sign * anchors, peaks, rate)), count, count), count
    else:
        templates = anchors - centres
        differences = x_acc - templates * count
        distance = x2_acc - templates * (x_acc + differences)
        sums, squares = _Sums(distance, 2 * differences, count), x2_acc + templates * templates * count
    return sums, squares


@triton.jit
def _exactly(
    split: _Split, instance: tl.tensor, tap: tl.tensor, LAYER: tl.constexpr, ROWS: tl.constexpr
) -> _Sums:
    """Compute the sums term by term. The loop keeps [instances, taps, rows], and reduces only at the end."""
    source, tables, positions = split.source, split.tables, split.source.positions
    offset = table_offset(split.region, instance[:, None, None], tap[None, :, None], LAYER)
    anchors = tl.load(tables.anchors + offset).to(source.outside.dtype)
    acc = tl.zeros((instance.shape[0], tap.shape[0], ROWS), anchors.dtype)
    slope_acc, count = acc, acc
    for first in range(split.start, split.end, ROWS):
        rows = _rows_from(split, first, LAYER, ROWS)
        dy, scale, peak = load_grad(split.grad, rows, instance[None, :], positions, LAYER)
        dy, scale, peak = tl.trans(dy)[:, None, :], tl.trans(scale)[:, None, :], tl.trans(peak)[:, None, :]
        x = tl.trans(load_patches(source, rows, 0, tap[None, :], LAYER))[None, :, :]
        mask = tl.trans(rows.exists)[None, :, :]
        if LAYER.is_mex:
            peaks = (peak, peak)
            if LAYER.factorised:
                peaks = (
                    tl.trans(load_patch_peaks(tables, rows, positions))[None, :, :],
                    load_anchor_peaks(tables, split.region, instance[:, None, None], LAYER),
                )
            derivative = mex_derivative(x, anchors, scale, peak, peaks, tables, LAYER)
            acc = tl.where(mask, acc + dy * tl.abs(scale) * derivative, acc)
        else:
            if LAYER.skips_nan:
                mask &= x == x
            distance, slope = distances(x - anchors, LAYER)
            acc = tl.where(mask, acc + dy * distance, acc)
            slope_acc = tl.where(mask, slope_acc + dy * slope, slope_acc)
            count = tl.where(mask, count + dy, count)
    return _Sums(tl.sum(acc, 2), tl.sum(slope_acc, 2), tl.sum(count, 2))


@triton.jit
def _store(
    split: _Split, sums: _Sums, instance: tl.tensor, tap: tl.tensor, enabled: tl.tensor, LAYER: tl.constexpr
) -> None:
    offset = table_offset(split.region, instance[:, None], tap[None, :], LAYER)
    mask = (instance < LAYER.instances)[:, None] & (tap < LAYER.length)[None, :] & enabled
    if LAYER.is_mex:
        tl.store(split.result + offset, sums.terms, mask)
    else:
        weights = tl.load(split.tables.gains + offset).to(sums.terms.dtype)
        d_weights = -sums.terms
        if LAYER.normalised:
            d_weights += tl.where(sums.ones == 0, 0.0, sums.ones / (weights + split.fudge.to(weights.dtype)))
        tl.store(split.result + offset, LAYER.factor * weights * sums.slopes, mask)
        tl.store(split.result + LAYER.instances * LAYER.length + offset, LAYER.factor * d_weights, mask)


@triton.jit
def _tile(
    input: EncodedInput,
    tables: Tables,
    grad: OutputGradient,
    partials: tl.tensor,
    work: tl.tuple,
    outside: tl.float64,
    fudge: tl.float64,
    LAYER: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    source = decode_input(input, outside, LAYER)
    regions, rows, split_rows, split_step = decode(work, LAYER.index)

    TAP_TILES: tl.constexpr = (LAYER.length + LAYER.block_taps - 1) // LAYER.block_taps
    INSTANCE_TILES: tl.constexpr = (LAYER.instances + LAYER.block_instances - 1) // LAYER.block_instances
    program = program_number(first_program, LAYER.index)
    first_tap = program % TAP_TILES * LAYER.block_taps
    first_instance = program // TAP_TILES % INSTANCE_TILES * LAYER.block_instances
    program //= TAP_TILES * INSTANCE_TILES
    region, split_id = program % regions, program // regions
    start, end = split_id * split_rows, tl.minimum((split_id + 1) * split_rows, rows)
    split = _Split(source, tables, grad, region, start, end, partials + split_id * split_step, fudge)

    instance = first_instance + tl.arange(0, LAYER.block_instances)
    tap = first_tap + tl.arange(0, LAYER.block_taps)
    if not LAYER.factorised:
        _store(split, _exactly(split, instance, tap, LAYER, LAYER.block_rows), instance, tap, True, LAYER)
    else:
        is_trusted = True
        if not LAYER.is_mex:
            # The forward guard checks a whole patch, in which a single tap may still cancel.
            bounds, squares = _by_matmul(split, instance, tap, LAYER, LAYER.block_rows, True)
            is_trusted = ~any_of(squares > bounds.terms * LAYER.max_cancellation)
        sums, _squares = _by_matmul(split, instance, tap, LAYER, LAYER.block_rows, False)
        is_trusted &= ~any_of(~(tl.abs(sums.terms) < INFINITY))
        _store(split, sums, instance, tap, is_trusted, LAYER)
        if not is_trusted:
            lane = tl.arange(0, _EXACT_BLOCK)
            last = tl.minimum(first_instance + LAYER.block_instances, LAYER.instances)
            for i in range(first_instance, last, _EXACT_BLOCK):
                for k in range(
                    first_tap, tl.minimum(first_tap + LAYER.block_taps, LAYER.length), _EXACT_BLOCK
                ):
                    instances, taps = tl.cast(i, LAYER.index) + lane, tl.cast(k, LAYER.index) + lane
                    _store(
                        split,
                        _exactly(split, instances, taps, LAYER, _EXACT_ROWS),
                        instances,
                        taps,
                        True,
                        LAYER,
                    )


@triton.jit
def patch_parameter_gradient_kernel(
    input: EncodedInput,
    tables: Tables,
    grad: OutputGradient,
    partials: tl.tensor,
    work: tl.tuple,
    outside: tl.float64,
    fudge: tl.float64,
    fallback: tl.tuple,
    LAYER: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Sum an [instances, taps] tile over this program's split of one region's rows."""
    if len(fallback) == 0:
        _tile(input, tables, grad, partials, work, outside, fudge, LAYER, first_program)
    else:
        for first in range(0, fallback_end(fallback), tl.num_programs(0)):
            _tile(input, tables, grad, partials, work, outside, fudge, LAYER, first)


def parameter_gradient(
    layer: BoundLayer,
    dy: torch.Tensor,
    statistics: Statistics,
    result: torch.Tensor,
    config: ParameterGradientConfig,
    partials: torch.Tensor | None = None,
) -> None:
    """Compute the contiguous `result`: the offsets' gradient, or the templates' and then the weights'."""
    geometry = layer.geometry
    config = layer.fitted(config, geometry.taps)
    regions, rows = geometry.region_count, geometry.region_rows(geometry.positions)
    tiles = regions * ceil_div(geometry.instances, config.block_instances)
    tiles *= ceil_div(geometry.taps, config.block_taps)
    steps = ceil_div(rows, config.block_rows)
    result = result.view(-1, geometry.instances, geometry.taps)
    if partials is None:
        partials = new_partials(layer.plan, result, min(max(config.programs // tiles, 1), steps))
    channels_inner = is_channels_inner(layer.input), layer.channels_last
    vectors = layer.input if geometry.taps == geometry.axes[0].taps else None, dy
    layer.launch(
        patch_parameter_gradient_kernel,
        tiles * len(partials),
        grad=layer.output_gradient(dy, statistics),
        partials=partials,
        work=encode((regions, rows, ceil_div(steps, len(partials)) * config.block_rows, result.numel())),
        fudge=layer.formula.fudge,
        **layer.arguments(
            config, statistics, [dy, partials], "taps", channels_inner, by_region=True, vectors=vectors
        ),
    )
    sum_partials(layer.plan, partials, result)
