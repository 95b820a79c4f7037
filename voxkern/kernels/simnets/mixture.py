"""A similarity, and then a MEX over all of its templates, with no similarity map in memory.

    s[row, template] = similarity of x[row, :] to that template
    y[row, instance] = MEX over templates of s[row, template] + offsets[region of row, instance, template]

A program takes a tile of rows by instances, and a block of templates at a time. Each block is two GEMMs, of
which the first one's N is the second one's K. Both have their usual guards, and are redone term by term if
those fail. The blocks' sums are merged as in an online softmax.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.geometry.window import ceil_div
from voxkern.kernels.indexing import decode, encode
from voxkern.kernels.simnets.config import MixtureConfig, PatchConfig
from voxkern.kernels.simnets.layer import Operands, PatchLayer, TableOrder, Tables, is_channels_inner
from voxkern.kernels.simnets.mex_tiles import LEAST_TRUSTED_SUM, log_mean, maximum, peaks_of
from voxkern.kernels.simnets.patches import (
    OutputTile,
    Patches,
    locate_entries,
    locate_rows,
    open_source,
    scatter,
    table_offset,
)
from voxkern.kernels.simnets.similarity_tiles import similarity_by_products, similarity_exactly
from voxkern.kernels.simnets.terms import INFINITY, any_of, exp, expm1, exponents, gaps, load_epsilon, product
from voxkern.kernels.strided import significant_strides
from voxkern.kernels.tiling import program_number


class _Sum(NamedTuple):
    """Over `count` terms, of exp(rate * (term - peak)). The mean's `total` is of the terms themselves."""

    peak: tl.tensor
    total: tl.tensor
    excess: tl.tensor  # total - count, without that cancellation
    count: tl.tensor


@triton.jit
def _merged(one: _Sum, other: _Sum, rate: tl.tensor, MIX: tl.constexpr) -> _Sum:
    peak = maximum(one.peak, other.peak)
    total, excess = one.total + other.peak, one.excess
    if MIX.name == "logsumexp":
        u, v = gaps(one.peak, peak) * rate, gaps(other.peak, peak) * rate
        total = one.total * exp(u) + other.total * exp(v)
        if MIX.normalised:
            excess = one.excess * exp(u) + one.count * expm1(u, exp(u))
            excess += other.excess * exp(v) + other.count * expm1(v, exp(v))
    return _Sum(peak, total, excess, one.count + other.count)


@triton.jit
def _similarities(tile: OutputTile, across: Patches, steps: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """[rows, templates]. Templates past the last repeat it."""
    values = tl.zeros((tile.rows.sample.shape[0], tile.instance.shape[1]), tile.source.outside.dtype)
    trusted = 0
    if LAYER.factorised:
        exists = tile.rows.exists & (tile.instance < LAYER.instances)
        results, trusted = similarity_by_products(tile, exists, steps, LAYER, 1)
        values = results[0]
    if trusted == 0:
        part = OutputTile(tile.source, across, tile.tables, tile.region, tl.trans(tile.instance))
        values = tl.trans(similarity_exactly(part, LAYER)[0])
    return values


@triton.jit
def _by_products(
    s: tl.tensor, offsets: tl.tensor, is_template: tl.tensor, rate: tl.tensor, MIX: tl.constexpr
) -> _Sum:
    """Of `s` [rows, templates] plus `offsets` [instances, templates]."""
    s_peaks, offset_peaks = peaks_of(s), peaks_of(offsets)
    u, v = exponents(s, s_peaks, rate), exponents(offsets, offset_peaks, rate)
    offset_powers = tl.where(is_template, exp(v), 0.0)
    excess = tl.zeros((s.shape[0], offsets.shape[0]), s.dtype)
    total = product(exp(u), tl.trans(offset_powers), excess, MIX)
    if MIX.normalised:
        excess += tl.sum(tl.where(is_template, expm1(v, offset_powers), 0.0), 1)[None, :]
        excess = product(expm1(u, exp(u)), tl.trans(offset_powers), excess, MIX)
    return _Sum(s_peaks + tl.trans(offset_peaks), total, excess, tl.sum(is_template.to(tl.int32)))


@triton.jit
def mixture_kernel(
    output: tl.tensor,
    tables: Tables,
    mixing: Tables,
    operands: Operands,
    y_strides: tl.tuple,
    work: tl.tuple,
    outside: tl.float64,
    LAYER: tl.constexpr,
    MIX: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """`tables` and LAYER are the similarity's, with the regions of the MEX, whose are `mixing` and MIX."""
    source, y_strides = open_source(operands, outside, LAYER), decode(y_strides, LAYER.index)
    groups, steps, blocks = decode(work, LAYER.index)
    sign, rate = load_epsilon(mixing)

    INSTANCE_TILES: tl.constexpr = (MIX.instances + MIX.block_instances - 1) // MIX.block_instances
    program = program_number(first_program, LAYER.index)
    instance = program % INSTANCE_TILES * MIX.block_instances + tl.arange(0, MIX.block_instances)[None, :]
    region, row_tile = program // INSTANCE_TILES % groups, program // INSTANCE_TILES // groups
    row = row_tile * LAYER.block_rows + tl.arange(0, LAYER.block_rows)
    rows = locate_rows(row[:, None], region, source.batch, source.positions, LAYER)
    across = locate_rows(row[None, :], region, source.batch, source.positions, LAYER)
    offset, exists = locate_entries(rows, instance, source.positions, y_strides, MIX)

    zeros = tl.zeros(exists.shape, rate.dtype)
    whole = _Sum(zeros - INFINITY, zeros, zeros, tl.zeros((), tl.int32))
    for block in range(blocks):
        first = tl.cast(block, LAYER.index) * LAYER.block_instances
        template = first + tl.arange(0, LAYER.block_instances)[None, :]
        s = sign * _similarities(OutputTile(source, rows, tables, 0 * region, template), across, steps, LAYER)
        is_trusted = False
        if MIX.name == "logsumexp":
            offsets = tl.load(mixing.anchors + table_offset(region, tl.trans(instance), template, MIX))
            part = _by_products(s, sign * offsets.to(s.dtype), template < MIX.length, rate, MIX)
            is_trusted = ~any_of(exists & (part.total < LEAST_TRUSTED_SUM))
            if is_trusted:
                whole = _merged(whole, part, rate, MIX)
        if not is_trusted:
            for one in range(first, tl.minimum(first + LAYER.block_instances, MIX.length)):
                own = tl.load(mixing.anchors + table_offset(region, instance, tl.cast(one, LAYER.index), MIX))
                terms = tl.sum(tl.where(template == one, s, 0.0), 1)[:, None] + sign * own.to(s.dtype)
                whole = _merged(whole, _Sum(terms, zeros + 1, zeros, tl.full((), 1, tl.int32)), rate, MIX)

    value = whole.total / MIX.length if MIX.name == "mean" else whole.peak
    if MIX.name == "logsumexp":
        value += (log_mean(whole.total, whole.excess, MIX) if MIX.normalised else tl.log(whole.total)) / rate
    scatter(output, offset, sign * value, exists, LAYER.y_access)


def mixture(similarity: PatchLayer, mex: PatchLayer, output: torch.Tensor, config: MixtureConfig) -> None:
    geometry = similarity.geometry
    inner = similarity.fitted(config, geometry.taps, as_matrix=True)
    blocks = inner.block_rows, config.block_outputs, inner.block_instances
    outer = mex.fitted(PatchConfig(*blocks, config.num_warps, config.num_stages), blocks[2], as_matrix=True)
    order: TableOrder = "instances"
    if similarity.factorised:
        order = "channels" if geometry.axes[0].taps % inner.block_taps == 0 else "taps"
    channels_inner = is_channels_inner(similarity.input), is_channels_inner(output)
    mixing = mex.arguments(outer, None, [], "taps", channels_inner)
    others = [output, mixing["tables"].anchors]
    groups, rows = geometry.region_count, geometry.region_rows(geometry.positions)
    steps = ceil_div(geometry.taps, inner.block_taps), ceil_div(geometry.instances, inner.block_instances)
    mex.plan.launch(
        mixture_kernel,
        ceil_div(rows, inner.block_rows) * groups * ceil_div(mex.geometry.instances, outer.block_instances),
        output=output,
        mixing=mixing["tables"],
        y_strides=encode(significant_strides(output)),
        work=encode((groups, *steps)),
        MIX=mixing["LAYER"],
        **similarity.arguments(inner, None, others, order, channels_inner, with_logs=True, by_region=True),
    )
