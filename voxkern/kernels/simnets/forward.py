"""The forward pass of MEX and similarity.

    y[row, instance] = reduction over taps of term(x[row, tap], tables[region of row, instance, tap])

As a GEMM, M is the rows of one region, N is instances, and K is taps. If a tile fails the matmul algorithm's
guard, the same program recomputes it term by term.
"""

import torch
import triton
import triton.language as tl

from voxkern.geometry.window import ceil_div
from voxkern.kernels.indexing import decode, encode
from voxkern.kernels.simnets.config import PatchConfig
from voxkern.kernels.simnets.layer import BoundLayer, EncodedInput, TableOrder, Tables, is_channels_inner
from voxkern.kernels.simnets.mex_tiles import find_peaks, mex_by_matmul, mex_exactly
from voxkern.kernels.simnets.patches import (
    OutputTile,
    decode_input,
    fallback_end,
    locate_outputs,
    locate_rows,
    patch_index,
    region_of,
    scatter,
)
from voxkern.kernels.simnets.similarity_tiles import similarity_by_matmul, similarity_exactly
from voxkern.kernels.strided import significant_strides
from voxkern.kernels.tiling import program_number
from voxkern.portable.simnets.statistics import Statistics

_EXACT_INSTANCES = tl.constexpr(16)  # per step, so that the rare fallback does not set the register count


@triton.jit
def _tile(
    results: tl.tuple,
    tables: Tables,
    input: EncodedInput,
    y_strides: tl.tuple,
    work: tl.tuple,
    outside: tl.float64,
    LAYER: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    source, y_strides = decode_input(input, outside, LAYER), decode(y_strides, LAYER.index)
    batch, positions = source.batch, source.positions
    groups, steps = decode(work, LAYER.index)
    RESULTS: tl.constexpr = len(results)

    # Programs that read the same input, or the same cache lines of it, get adjacent ids.
    INSTANCE_TILES: tl.constexpr = (LAYER.instances + LAYER.block_instances - 1) // LAYER.block_instances
    program = program_number(first_program, LAYER.index)
    first_instance = program % INSTANCE_TILES * LAYER.block_instances
    group, row_tile = program // INSTANCE_TILES % groups, program // INSTANCE_TILES // groups
    row = row_tile * LAYER.block_rows + tl.arange(0, LAYER.block_rows)

    trusted = 0  # how many of the results the matmul algorithm has computed accurately
    if LAYER.factorised:
        rows = locate_rows(row[:, None], group, batch, positions, LAYER)
        instance = first_instance + tl.arange(0, LAYER.block_instances)[None, :]
        tile = OutputTile(source, rows, tables, group, instance)
        offset, exists = locate_outputs(rows, instance, positions, y_strides, LAYER)
        if LAYER.is_mex:
            x_peaks, offset_peaks = find_peaks(tile, steps, LAYER)
            if tables.patch_peaks is not None:
                is_first = rows.exists & (first_instance == 0)
                tl.store(tables.patch_peaks + patch_index(rows, positions), x_peaks, is_first)
                is_first = (instance < LAYER.instances) & (row_tile == 0)
                peak_offset = group * LAYER.instances + instance
                tl.store(tables.anchor_peaks + peak_offset, tl.trans(offset_peaks), is_first)
            peaks = (x_peaks, offset_peaks)
            values, trusted = mex_by_matmul(tile, peaks, exists, steps, LAYER, RESULTS)
        else:
            values, trusted = similarity_by_matmul(tile, exists, steps, LAYER, RESULTS)
        for index in tl.static_range(RESULTS):
            scatter(results[index], offset, values[index], exists & (index < trusted), LAYER.y_access)

    PART: tl.constexpr = _EXACT_INSTANCES if LAYER.factorised else LAYER.block_instances
    if trusted < RESULTS:
        rows_t = locate_rows(row[None, :], group, batch, positions, LAYER)
        region = group if LAYER.by_region else region_of(rows_t.position, positions, LAYER)
        end = tl.minimum(first_instance + LAYER.block_instances, LAYER.instances)
        for first in range(first_instance, end, PART):
            instances = tl.cast(first, LAYER.index) + tl.arange(0, PART)[:, None]
            part = OutputTile(source, rows_t, tables, region, instances)
            exact = mex_exactly(part, LAYER, RESULTS) if LAYER.is_mex else similarity_exactly(part, LAYER)
            offset_t, exists_t = locate_outputs(rows_t, instances, positions, y_strides, LAYER)
            offset_t, exists_t = tl.trans(offset_t), tl.trans(exists_t)
            for k in tl.static_range(RESULTS):
                scatter(results[k], offset_t, tl.trans(exact[k]), exists_t & (k >= trusted), LAYER.y_access)


@triton.jit
def patch_forward_kernel(
    results: tl.tuple,
    tables: Tables,
    input: EncodedInput,
    y_strides: tl.tuple,
    work: tl.tuple,
    outside: tl.float64,
    fallback: tl.tuple,
    LAYER: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Compute a [rows, instances] tile. `results` holds the output, then the statistics that are kept."""
    if len(fallback) == 0:
        _tile(results, tables, input, y_strides, work, outside, LAYER, first_program)
    else:
        for first in range(0, fallback_end(fallback), tl.num_programs(0)):
            _tile(results, tables, input, y_strides, work, outside, LAYER, first)


def forward(layer: BoundLayer, output: torch.Tensor, statistics: Statistics, config: PatchConfig) -> None:
    """Compute `output`, and the statistics that are not empty."""
    geometry = layer.geometry
    config = layer.fitted(config, geometry.taps)
    groups, rows = layer.grid(geometry.positions)
    order: TableOrder = "instances"  # Each step of the exact algorithm reads one tap of many instances.
    if layer.factorised:
        order = "channels" if geometry.axes[0].taps % config.block_taps == 0 else "taps"
    channels_inner = is_channels_inner(layer.input), is_channels_inner(output)
    vectors = layer.input if order == "channels" else None, output
    layer.launch(
        patch_forward_kernel,
        ceil_div(rows, config.block_rows) * groups * ceil_div(geometry.instances, config.block_instances),
        results=(output, *statistics.per_entry),
        y_strides=encode(significant_strides(output)),
        work=encode((groups, ceil_div(geometry.taps, config.block_taps))),
        **layer.arguments(
            config, statistics, [output], order, channels_inner, with_logs=True, vectors=vectors
        ),
    )
