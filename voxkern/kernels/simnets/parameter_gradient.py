"""The gradients of MEX's offsets, or of a similarity's templates and weights: split sums over the rows.

    d table[region, instance, tap] = sum over the region's rows of dy[row, instance] * d term / d table

As a GEMM, M is instances, N is taps, and K is rows. MEX keeps one sum. Similarity keeps three, from which
both its gradients follow: of dy times the distance, of dy times its derivative, and of dy.
A tile that meets an entry outside the matrix form is redone term by term.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.geometry.window import ceil_div
from voxkern.kernels.indexing import clamped, decode, encode
from voxkern.kernels.simnets.config import ParameterGradientConfig
from voxkern.kernels.simnets.layer import Incoming, Operands, PatchLayer, Tables, is_channels_inner
from voxkern.kernels.simnets.patches import (
    Images,
    Patches,
    load_anchor_peaks,
    load_incoming,
    load_patch_peaks,
    load_patches,
    locate_rows,
    open_source,
    table_offset,
    turns_end,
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
from voxkern.kernels.split_sum import new_partials, sum_partials
from voxkern.kernels.tiling import program_number
from voxkern.portable.simnets.statistics import Statistics

# Instances and taps at a time, so that the rare route does not set the register count.
_EXACT_BLOCK = tl.constexpr(4)
_EXACT_ROWS = tl.constexpr(128)


class _Share(NamedTuple):
    """The rows that a program sums: from `start` to `end`, of one region."""

    source: Images
    tables: Tables
    incoming: Incoming
    region: tl.tensor
    start: tl.tensor
    end: tl.tensor
    result: tl.tensor
    fudge: tl.tensor


class _Sums(NamedTuple):
    """Over rows, as [instances, taps], of dy times each of these. MEX has only the first."""

    terms: tl.tensor  # the distance, or MEX's shares
    slopes: tl.tensor  # the distance's derivative
    ones: tl.tensor


@triton.jit
def _rows_from(share: _Share, first: tl.tensor, LAYER: tl.constexpr, ROWS: tl.constexpr) -> Patches:
    row = tl.cast(first, share.region.dtype) + tl.arange(0, ROWS)[:, None]
    sample, position, exists = locate_rows(
        row, share.region, share.source.batch, share.source.positions, LAYER
    )
    return Patches(sample, position, exists & (row < share.end))


@triton.jit
def _by_products(
    share: _Share,
    instance: tl.tensor,
    tap: tl.tensor,
    LAYER: tl.constexpr,
    ROWS: tl.constexpr,
    OF_SIZES: tl.constexpr,
) -> tl.tuple:
    """The sums, and for a similarity that of dy times x^2 + t^2. OF_SIZES takes |dy| for dy."""
    source, tables, positions = share.source, share.tables, share.source.positions
    count = tl.zeros((instance.shape[0], tap.shape[0]), source.outside.dtype)
    first_powers, second_powers = count, count
    if LAYER.is_mex:
        sign, rate = load_epsilon(tables)
    else:
        centres = tl.load(tables.centres + clamped(tap, LAYER.length))[None, :]
    for first in range(share.start, share.end, ROWS):
        rows = _rows_from(share, first, LAYER, ROWS)
        dy, scale, _peak = load_incoming(share.incoming, rows, instance[None, :], positions, LAYER)
        weights = tl.trans(matrix_weights(tl.abs(dy) if OF_SIZES else dy, scale))
        x = load_patches(source, rows, 0, tap[None, :], LAYER)
        if LAYER.is_mex:
            powers = exp(exponents(sign * x, load_patch_peaks(tables, rows, positions), rate))
            count = product(weights, powers, count, LAYER)
        else:
            if LAYER.skips_nan:
                count = product(weights, (x == x).to(x.dtype), count, LAYER)
            else:
                count += tl.sum(weights, 1)[:, None]
            centred = present(tl.where(rows.exists, x - centres, 0.0), x, LAYER)
            first_powers = product(weights, centred, first_powers, LAYER)
            second_powers = product(weights, centred * centred, second_powers, LAYER)
    offset = table_offset(share.region, instance[:, None], tap[None, :], LAYER)
    anchors = tl.load(tables.anchors + offset).to(count.dtype)
    if LAYER.is_mex:
        peaks = load_anchor_peaks(tables, share.region, instance[:, None], LAYER)
        sums, squares = _Sums(count * exp(exponents(sign * anchors, peaks, rate)), count, count), count
    else:
        templates = anchors - centres
        differences = first_powers - templates * count
        distance = second_powers - templates * (first_powers + differences)
        sums, squares = _Sums(distance, 2 * differences, count), second_powers + templates * templates * count
    return sums, squares


@triton.jit
def _exactly(
    share: _Share, instance: tl.tensor, tap: tl.tensor, LAYER: tl.constexpr, ROWS: tl.constexpr
) -> _Sums:
    """Term by term. The loop keeps [instances, taps, rows], so that it needs no reduction."""
    source, tables, positions = share.source, share.tables, share.source.positions
    offset = table_offset(share.region, instance[:, None, None], tap[None, :, None], LAYER)
    anchors = tl.load(tables.anchors + offset).to(source.outside.dtype)
    total = tl.zeros((instance.shape[0], tap.shape[0], ROWS), anchors.dtype)
    pull, count = total, total
    for first in range(share.start, share.end, ROWS):
        rows = _rows_from(share, first, LAYER, ROWS)
        dy, scale, peak = load_incoming(share.incoming, rows, instance[None, :], positions, LAYER)
        dy, scale, peak = tl.trans(dy)[:, None, :], tl.trans(scale)[:, None, :], tl.trans(peak)[:, None, :]
        x = tl.trans(load_patches(source, rows, 0, tap[None, :], LAYER))[None, :, :]
        counts = tl.trans(rows.exists)[None, :, :]
        if LAYER.is_mex:
            peaks = (peak, peak)
            if LAYER.factorised:
                peaks = (
                    tl.trans(load_patch_peaks(tables, rows, positions))[None, :, :],
                    load_anchor_peaks(tables, share.region, instance[:, None, None], LAYER),
                )
            shares = mex_shares(x, anchors, scale, peak, peaks, tables, LAYER)
            total = tl.where(counts, total + dy * tl.abs(scale) * shares, total)
        else:
            if LAYER.skips_nan:
                counts &= x == x
            distance, slope = distances(x - anchors, LAYER)
            total = tl.where(counts, total + dy * distance, total)
            pull = tl.where(counts, pull + dy * slope, pull)
            count = tl.where(counts, count + dy, count)
    return _Sums(tl.sum(total, 2), tl.sum(pull, 2), tl.sum(count, 2))


@triton.jit
def _store(
    share: _Share, sums: _Sums, instance: tl.tensor, tap: tl.tensor, is_due: tl.tensor, LAYER: tl.constexpr
) -> None:
    offset = table_offset(share.region, instance[:, None], tap[None, :], LAYER)
    mask = (instance < LAYER.instances)[:, None] & (tap < LAYER.length)[None, :] & is_due
    if LAYER.is_mex:
        tl.store(share.result + offset, sums.terms, mask)
    else:
        weights = tl.load(share.tables.gains + offset).to(sums.terms.dtype)
        d_weights = -sums.terms
        if LAYER.normalised:
            d_weights += tl.where(sums.ones == 0, 0.0, sums.ones / (weights + share.fudge.to(weights.dtype)))
        tl.store(share.result + offset, LAYER.factor * weights * sums.slopes, mask)
        tl.store(share.result + LAYER.instances * LAYER.length + offset, LAYER.factor * d_weights, mask)


@triton.jit
def _tile(
    operands: Operands,
    tables: Tables,
    incoming: Incoming,
    partials: tl.tensor,
    work: tl.tuple,
    outside: tl.float64,
    fudge: tl.float64,
    LAYER: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    source = open_source(operands, outside, LAYER)
    regions, rows, each, split_step = decode(work, LAYER.index)

    TAP_TILES: tl.constexpr = (LAYER.length + LAYER.block_taps - 1) // LAYER.block_taps
    INSTANCE_TILES: tl.constexpr = (LAYER.instances + LAYER.block_instances - 1) // LAYER.block_instances
    program = program_number(first_program, LAYER.index)
    first_tap = program % TAP_TILES * LAYER.block_taps
    first_instance = program // TAP_TILES % INSTANCE_TILES * LAYER.block_instances
    program //= TAP_TILES * INSTANCE_TILES
    region, split = program % regions, program // regions
    start, end = split * each, tl.minimum((split + 1) * each, rows)
    share = _Share(source, tables, incoming, region, start, end, partials + split * split_step, fudge)

    instance, tap = (
        first_instance + tl.arange(0, LAYER.block_instances),
        first_tap + tl.arange(0, LAYER.block_taps),
    )
    if not LAYER.factorised:
        _store(share, _exactly(share, instance, tap, LAYER, LAYER.block_rows), instance, tap, True, LAYER)
    else:
        is_trusted = True
        if not LAYER.is_mex:
            # The forward guard weighs a whole patch, in which a single tap may still cancel.
            sizes, squares = _by_products(share, instance, tap, LAYER, LAYER.block_rows, True)
            is_trusted = ~any_of(squares > sizes.terms * LAYER.most_cancellation)
        sums, _squares = _by_products(share, instance, tap, LAYER, LAYER.block_rows, False)
        is_trusted &= ~any_of(~(tl.abs(sums.terms) < INFINITY))
        _store(share, sums, instance, tap, is_trusted, LAYER)
        if not is_trusted:
            lane = tl.arange(0, _EXACT_BLOCK)
            last = tl.minimum(first_instance + LAYER.block_instances, LAYER.instances)
            for i in range(first_instance, last, _EXACT_BLOCK):
                for k in range(
                    first_tap, tl.minimum(first_tap + LAYER.block_taps, LAYER.length), _EXACT_BLOCK
                ):
                    some, taps = tl.cast(i, LAYER.index) + lane, tl.cast(k, LAYER.index) + lane
                    _store(share, _exactly(share, some, taps, LAYER, _EXACT_ROWS), some, taps, True, LAYER)


@triton.jit
def patch_parameter_gradient_kernel(
    operands: Operands,
    tables: Tables,
    incoming: Incoming,
    partials: tl.tensor,
    work: tl.tuple,
    outside: tl.float64,
    fudge: tl.float64,
    redo: tl.tuple,
    LAYER: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Sums a tile of instances by taps over this program's share of one region's rows."""
    if len(redo) == 0:
        _tile(operands, tables, incoming, partials, work, outside, fudge, LAYER, first_program)
    else:
        for first in range(0, turns_end(redo), tl.num_programs(0)):
            _tile(operands, tables, incoming, partials, work, outside, fudge, LAYER, first)


def parameter_gradient(
    layer: PatchLayer,
    dy: torch.Tensor,
    statistics: Statistics,
    result: torch.Tensor,
    config: ParameterGradientConfig,
    partials: torch.Tensor | None = None,
) -> None:
    """Fill the contiguous `result`: the offsets' gradient, or the templates' and then the weights'."""
    geometry = layer.geometry
    config = layer.fitted(config, geometry.taps)
    regions, rows = geometry.region_count, geometry.region_rows(geometry.positions)
    tiles = (
        regions
        * ceil_div(geometry.instances, config.block_instances)
        * ceil_div(geometry.taps, config.block_taps)
    )
    steps = ceil_div(rows, config.block_rows)
    result = result.view(-1, geometry.instances, geometry.taps)
    if partials is None:
        partials = new_partials(layer.plan, result, min(max(config.programs // tiles, 1), steps))
    channels_inner = is_channels_inner(layer.input), layer.channels_last
    vectors = layer.input if geometry.taps == geometry.axes[0].taps else None, dy
    layer.launch(
        patch_parameter_gradient_kernel,
        tiles * len(partials),
        incoming=layer.incoming(dy, statistics),
        partials=partials,
        work=encode((regions, rows, ceil_div(steps, len(partials)) * config.block_rows, result.numel())),
        fudge=layer.formula.fudge,
        **layer.arguments(
            config, statistics, [dy, partials], "taps", channels_inner, by_region=True, vectors=vectors
        ),
    )
    sum_partials(layer.plan, partials, result)
