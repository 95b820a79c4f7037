"""A similarity, and then a MEX over all of its templates, with no similarity map in memory.

    s[row, template] = similarity of x[row, :] to that template
    y[row, instance] = MEX over templates of s[row, template] + offsets[region of row, instance, template]

A program computes a [rows, instances] tile, one block of templates at a time. Each block is two GEMMs, and
the first one's N is the second one's K. Both have their usual guards, and fall back to the exact algorithm.
The blocks' sums are merged as in an online softmax.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.geometry.window import ceil_div
from voxkern.kernels.indexing import decode, encode
from voxkern.kernels.simnets.config import MixtureConfig, PatchConfig
from voxkern.kernels.simnets.layer import BoundLayer, EncodedInput, TableOrder, Tables, is_channels_inner
from voxkern.kernels.simnets.mex_tiles import MIN_TRUSTED_SUM, log_mean, maximum, peaks_of
from voxkern.kernels.simnets.patches import (
    OutputTile,
    Patches,
    decode_input,
    locate_outputs,
    locate_rows,
    scatter,
    table_offset,
)
from voxkern.kernels.simnets.similarity_tiles import similarity_by_matmul, similarity_exactly
from voxkern.kernels.simnets.terms import INFINITY, any_of, dot, exp, expm1, exponents, gaps, load_epsilon
from voxkern.kernels.strided import significant_strides
from voxkern.kernels.tiling import program_number


class _RunningSum(NamedTuple):
    """The sum of exp(rate * (term - peak)) over `count` terms. For a mean, it sums the terms themselves."""

    peak: tl.tensor
    total: tl.tensor
    excess: tl.tensor  # total - count, summed without cancellation
    count: tl.tensor


@triton.jit
def _merged(a: _RunningSum, b: _RunningSum, rate: tl.tensor, MEX: tl.constexpr) -> _RunningSum:
    peak = maximum(a.peak, b.peak)
    total, excess = a.total + b.peak, a.excess
    if MEX.name == "logsumexp":
        u, v = gaps(a.peak, peak) * rate, gaps(b.peak, peak) * rate
        total = a.total * exp(u) + b.total * exp(v)
        if MEX.normalised:
            excess = a.excess * exp(u) + a.count * expm1(u, exp(u))
            excess += b.excess * exp(v) + b.count * expm1(v, exp(v))
    return _RunningSum(peak, total, excess, a.count + b.count)


@triton.jit
def _similarities(tile: OutputTile, rows_t: Patches, steps: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """Return the similarities [rows, templates]. Templates past the last repeat it."""
    values = tl.zeros((tile.rows.sample.shape[0], tile.instance.shape[1]), tile.source.outside.dtype)
    trusted = 0
    if LAYER.factorised:
        exists = tile.rows.exists & (tile.instance < LAYER.instances)
        results, trusted = similarity_by_matmul(tile, exists, steps, LAYER, 1)
        values = results[0]
    if trusted == 0:
        part = OutputTile(tile.source, rows_t, tile.tables, tile.region, tl.trans(tile.instance))
        values = tl.trans(similarity_exactly(part, LAYER)[0])
    return values


@triton.jit
def _by_matmul(
    s: tl.tensor, offsets: tl.tensor, is_template: tl.tensor, rate: tl.tensor, MEX: tl.constexpr
) -> _RunningSum:
    """Sum over one block of templates, for `s` [rows, templates] plus `offsets` [instances, templates]."""
    s_peaks, offset_peaks = peaks_of(s), peaks_of(offsets)
    u, v = exponents(s, s_peaks, rate), exponents(offsets, offset_peaks, rate)
    offset_powers = tl.where(is_template, exp(v), 0.0)
    excess = tl.zeros((s.shape[0], offsets.shape[0]), s.dtype)
    total = dot(exp(u), tl.trans(offset_powers), excess, MEX)
    if MEX.normalised:
        excess += tl.sum(tl.where(is_template, expm1(v, offset_powers), 0.0), 1)[None, :]
        excess = dot(expm1(u, exp(u)), tl.trans(offset_powers), excess, MEX)
    return _RunningSum(s_peaks + tl.trans(offset_peaks), total, excess, tl.sum(is_template.to(tl.int32)))


@triton.jit
def mixture_kernel(
    output: tl.tensor,
    tables: Tables,
    mixing: Tables,
    input: EncodedInput,
    y_strides: tl.tuple,
    work: tl.tuple,
    outside: tl.float64,
    LAYER: tl.constexpr,
    MEX: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Compute one tile. `tables` and LAYER describe the similarity, but LAYER has the MEX's regions."""
    source, y_strides = decode_input(input, outside, LAYER), decode(y_strides, LAYER.index)
    groups, steps, blocks = decode(work, LAYER.index)
    sign, rate = load_epsilon(mixing)

    INSTANCE_TILES: tl.constexpr = (MEX.instances + MEX.block_instances - 1) // MEX.block_instances
    program = program_number(first_program, LAYER.index)
    instance = program % INSTANCE_TILES * MEX.block_instances + tl.arange(0, MEX.block_instances)[None, :]
    region, row_tile = program // INSTANCE_TILES % groups, program // INSTANCE_TILES // groups
    row = row_tile * LAYER.block_rows + tl.arange(0, LAYER.block_rows)
    rows = locate_rows(row[:, None], region, source.batch, source.positions, LAYER)
    rows_t = locate_rows(row[None, :], region, source.batch, source.positions, LAYER)
    offset, exists = locate_outputs(rows, instance, source.positions, y_strides, MEX)

    zeros = tl.zeros(exists.shape, rate.dtype)
    acc = _RunningSum(zeros - INFINITY, zeros, zeros, tl.zeros((), tl.int32))
    for block in range(blocks):
        first = tl.cast(block, LAYER.index) * LAYER.block_instances
        template = first + tl.arange(0, LAYER.block_instances)[None, :]
        s = sign * _similarities(OutputTile(source, rows, tables, 0 * region, template), rows_t, steps, LAYER)
        is_trusted = False
        if MEX.name == "logsumexp":
            offsets = tl.load(mixing.anchors + table_offset(region, tl.trans(instance), template, MEX))
            part = _by_matmul(s, sign * offsets.to(s.dtype), template < MEX.length, rate, MEX)
            is_trusted = ~any_of(exists & (part.total < MIN_TRUSTED_SUM))
            if is_trusted:
                acc = _merged(acc, part, rate, MEX)
        if not is_trusted:
            for k in range(first, tl.minimum(first + LAYER.block_instances, MEX.length)):
                column = tl.load(
                    mixing.anchors + table_offset(region, instance, tl.cast(k, LAYER.index), MEX)
                )
                terms = tl.sum(tl.where(template == k, s, 0.0), 1)[:, None] + sign * column.to(s.dtype)
                acc = _merged(acc, _RunningSum(terms, zeros + 1, zeros, tl.full((), 1, tl.int32)), rate, MEX)

    value = acc.total / MEX.length if MEX.name == "mean" else acc.peak
    if MEX.name == "logsumexp":
        value += (log_mean(acc.total, acc.excess, MEX) if MEX.normalised else tl.log(acc.total)) / rate
    scatter(output, offset, sign * value, exists, LAYER.y_access)


def mixture(similarity: BoundLayer, mex: BoundLayer, output: torch.Tensor, config: MixtureConfig) -> None:
    geometry = similarity.geometry
    inner = similarity.fitted(config, geometry.taps, as_matmul=True)
    blocks = inner.block_rows, config.block_outputs, inner.block_instances
    outer = mex.fitted(PatchConfig(*blocks, config.num_warps, config.num_stages), blocks[2], as_matmul=True)
    order: TableOrder = "instances"
    if similarity.factorised:
        order = "channels" if geometry.axes[0].taps % inner.block_taps == 0 else "taps"
    channels_inner = is_channels_inner(similarity.input), is_channels_inner(output)
    mex_arguments = mex.arguments(outer, None, [], "taps", channels_inner)
    others = [output, mex_arguments["tables"].anchors]
    groups, rows = geometry.region_count, geometry.region_rows(geometry.positions)
    steps = ceil_div(geometry.taps, inner.block_taps), ceil_div(geometry.instances, inner.block_instances)
    mex.plan.launch(
        mixture_kernel,
        ceil_div(rows, inner.block_rows) * groups * ceil_div(mex.geometry.instances, outer.block_instances),
        output=output,
        mixing=mex_arguments["tables"],
        y_strides=encode(significant_strides(output)),
        work=encode((groups, *steps)),
        MEX=mex_arguments["LAYER"],
        **similarity.arguments(inner, None, others, order, channels_inner, with_logs=True, by_region=True),
    )
