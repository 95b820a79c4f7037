"""fprop as an implicit GEMM. Its two kernels also compute dgrad.

    y[n, f, o] = epilogues(sum over c and k of x[n, c, o * stride + k * dilation - before] * w[f, c, k])

    n  sample             f  filter, within its group      o  output position (t, h, w)
    c  input channel      k  tap (t, h, w)

A program computes BLOCK.m output blocks by BLOCK.n filters, and sums over K, BLOCK.k at a time. An output
block is one position, or several in a multi-accumulator tile (see `multi_tile`). An input that is the
concatenation of several parts takes a main loop for each.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import Axis, ceil_div
from voxkern.kernels.conv.config import ConvConfig
from voxkern.kernels.conv.fusion import Chain, Epilogue, chain_of
from voxkern.kernels.conv.igemm import variants
from voxkern.kernels.conv.igemm.im2col import im2col
from voxkern.kernels.conv.igemm.main_loop import FilterLayout, Filters, Parts, main_loop
from voxkern.kernels.conv.igemm.multi_tile import MultiTile, TileAxis, multi_tile_of, output_rows_of
from voxkern.kernels.conv.igemm.tiles import (
    Output,
    locate_corners,
    open_tile,
    output_of,
    store_moments,
    store_outputs,
)
from voxkern.kernels.conv.interface import ConvTensors
from voxkern.kernels.conv.split_k import new_partial_outputs, sum_outputs
from voxkern.kernels.conv.statistics import Partials, fill_moments, new_partials, new_welford
from voxkern.kernels.conv.window import Window, filter_steps, locate_frame, source_of, window_over
from voxkern.kernels.indexing import Rows, Spatial, decode, encode, index_dtype
from voxkern.kernels.pack import Packed, pack
from voxkern.kernels.split_sum import capped_splits
from voxkern.kernels.tiling import Blocks, count_tiles, new_accumulator
from voxkern.kernels.vectors import VECTOR_BYTES
from voxkern.runtime.plan import Plan, tensors_in

_MAX_MOMENTS_FILTERS = 64  # Wider tiles would spill their Welford state.


class _Work(NamedTuple):
    """How one launch's work is divided among its programs."""

    rows: int  # M
    steps: list[int]  # Along K, for each part of the input.
    programs_per_tile: int  # The split-K count, or the number of chunks of time.
    chunk_frames: int | None  # The output frames of one depth loop, or None without one.


@triton.jit
def implicit_gemm_kernel(
    x: tl.tuple,
    filters: Filters,
    y: Output,
    epilogues: Chain,
    work: tl.tuple,
    steps: tl.tuple,
    SPLIT: tl.constexpr,
    PARTS: tl.constexpr,
    MULTI: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Compute a tile of a GEMM whose left operand is gathered from the input as it is needed.

        M = (n, t, h, w)      N = f      K = (k, c)

    With SPLIT, `splits` programs divide a tile's `steps` along K, and `y` holds their partial sums.
    """
    LAYOUT: tl.constexpr = filters.layout
    OUTPUTS: tl.constexpr = MULTI.outputs
    batch, frames, height, width = decode(y.corners.size, BLOCK.index)
    rows, splits = decode(work, BLOCK.index)
    steps = decode(steps, BLOCK.index)
    blocks = Rows(rows, frames, height, width)
    tile, split = open_tile(first_program, x[0], blocks, SPLIT, LAYOUT, PARTS.windows[0], MULTI, BLOCK)
    result = y.corners.data
    if SPLIT:
        frames, height = decode(y.size, BLOCK.index)
        result += split * (batch * frames * height * width) * (LAYOUT.groups * LAYOUT.count)
    accs = [new_accumulator(filters.data, BLOCK.m, BLOCK.n)] * OUTPUTS
    for part in tl.static_range(len(PARTS.windows)):
        first, end = 0, steps[part]
        if SPLIT:
            split_steps, remainder = end // splits, end % splits
            first = split * split_steps + tl.minimum(split, remainder)
            end = first + split_steps + tl.where(split < remainder, 1, 0)
        if OUTPUTS > 1:
            tl.assume(first < end)  # A path around the loop makes ptxas serialise the wgmma (C7515).
        accs = main_loop(accs, x[part], filters, tile, tile.windows.t, first, end, PARTS, part, MULTI, BLOCK)
    # The output's addresses are computed only now, to spare the loop's registers.
    corners = locate_corners(y.corners, tile, blocks, LAYOUT, MULTI, BLOCK)
    welford = new_welford(new_accumulator(filters.data, BLOCK.m, BLOCK.n))
    welford = store_outputs(result, epilogues, accs, welford, y, corners, None, True, MULTI)
    store_moments(welford, y, tile, corners, 0, LAYOUT)


@triton.jit
def diagonal_kernel(
    x: tl.tuple,
    filters: Filters,
    y: Output,
    epilogues: Chain,
    work: tl.tuple,
    steps: tl.tuple,
    PARTS: tl.constexpr,
    MULTI: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Run a depth loop along time, with a 2D convolution's GEMM for each input frame and each time tap.

        M = (n, h, w)      N = f      K = (k along h and w, c)

    An input frame feeds one output frame through each time tap, so it is loaded once for all of them:

        the oldest accumulators     output frame `frame - LAG`, which this input frame finishes
        the newest accumulators     output frame `frame`, which it starts

    After each frame the oldest are stored and the others move up. A program makes `chunk_frames` frames.
    """
    WINDOW: tl.constexpr = PARTS.windows[0]
    LAG: tl.constexpr = WINDOW.accumulators - 1
    OUTPUTS: tl.constexpr = MULTI.outputs
    _batch, frames, height, width = decode(y.corners.size, BLOCK.index)
    rows, chunk_frames = decode(work, BLOCK.index)
    steps = decode(steps, BLOCK.index)
    blocks = Rows(rows, 1, height, width)
    tile, chunk = open_tile(first_program, x[0], blocks, True, filters.layout, WINDOW, MULTI, BLOCK)
    corners = locate_corners(y.corners, tile, blocks, filters.layout, MULTI, BLOCK)
    before = Spatial(*decode(x[0].before, BLOCK.index))
    first_frame = chunk * chunk_frames

    zeros = new_accumulator(filters.data, BLOCK.m, BLOCK.n)
    accs = [zeros] * ((LAG + 1) * OUTPUTS)
    # Moving accumulators by plain assignment makes ptxas serialise the wgmma instructions (C7514).
    unit = (steps[0] > 0).to(zeros.dtype)
    welford = new_welford(zeros)
    for depth in range(tl.minimum(chunk_frames, frames - first_frame) + LAG):
        frame = first_frame + depth
        t = frame - before.t
        _offset, is_data = locate_frame(t, 0, tile.windows.size, WINDOW)  # Zero padding is skipped.
        for part in tl.static_range(len(PARTS.windows)):
            end = tl.where(is_data, steps[part], 0)
            accs = main_loop(accs, x[part], filters, tile, t, 0, end, PARTS, part, MULTI, BLOCK)

        # This is a mask, since a branch around the store crashes Triton 3.6's compiler for sm_100.
        is_due, done = depth >= LAG, tl.maximum(frame - LAG, 0)
        welford = store_outputs(y.corners.data, epilogues, accs, welford, y, corners, done, is_due, MULTI)
        moved = [younger * unit for younger in accs[OUTPUTS:]]
        accs = moved + [zeros] * OUTPUTS
    store_moments(welford, y, tile, corners, chunk, filters.layout)


def fprop(plan: Plan, tensors: ConvTensors, geometry: ConvGeometry, config: ConvConfig) -> None:
    (x, *other_parts), weight, y = tensors.x, tensors.weight, tensors.result
    if variants.uses_im2col(geometry, y.dtype) and x.is_plain and not other_parts:
        w, mode = geometry.axes[2], geometry.padding_mode
        filter_row = Axis(w.taps, w.taps, w.taps, 1, 0, 0)  # A filter's row is one window.
        filters = im2col(plan, weight, filter_row, "zeros", x.tf32).data.movedim(4, 0)
        parts = [x.packed_by(plan, lambda tensor: im2col(plan, tensor, w, mode, x.tf32))]
        geometry = variants.after_im2col(geometry)
    else:
        parts = [part.packed(plan, geometry.groups) for part in tensors.x]
        filters = pack(plan, _align_parts(plan, weight, parts), 1, x.tf32).data
        filters = filters.squeeze(4).unflatten(0, (geometry.groups, -1))
    arguments = filters, y, geometry.axes, geometry.padding_modes, tensors.epilogues
    partials = convolve(plan, parts, config, *arguments, wants_moments=tensors.moments is not None)
    fill_moments(plan, tensors, partials.data if partials else None)


def _part_widths(parts: Sequence[Packed]) -> list[int]:
    """Return each part's channels in the packed filters, where every part starts a vector."""
    vector = VECTOR_BYTES // parts[0].data.element_size()
    return [ceil_div(part.channels, vector) * vector for part in parts]


def _align_parts(plan: Plan, weight: torch.Tensor, parts: Sequence[Packed]) -> torch.Tensor:
    """Return the weight, with zeros after each part's channels up to its width."""
    counts, widths = [part.unpadded for part in parts], _part_widths(parts)
    if len(parts) == 1 or counts == widths:
        return weight
    aligned = plan.empty(len(weight), sum(widths), *weight.shape[2:], dtype=weight.dtype)
    plan.call(torch.Tensor.zero_, aligned)
    for source, room in zip(weight.split(counts, 1), aligned.split(widths, 1), strict=True):
        plan.call(torch.Tensor.copy_, room[:, : source.shape[1]], source)
    return aligned


def convolve(
    plan: Plan,
    parts: Sequence[Packed],
    config: ConvConfig,
    filters: torch.Tensor,  # [group, filter, t, h, w, channel]
    y: torch.Tensor,
    axes: Sequence[Axis],
    padding_modes: Sequence[str],
    epilogues: Sequence[Epilogue],
    phase: Sequence[slice] = (),
    tile_axes: Sequence[TileAxis | None] = (None,) * 3,
    wants_moments: bool = False,
) -> Partials | None:
    """Launch one of the two kernels, and return its partial moments if they are wanted and it has room.

    For dgrad, the filters are applied in reverse and fill the slices `phase` of `y`. `tile_axes` replace the
    axes that a multi-accumulator tile unrolls.
    """
    y = y[:, :, *phase]
    axes, tile_axes = _unroll_output_rows(axes, tile_axes, config.lines)
    windows = _windows_over(parts, axes, padding_modes, tile_axes, config.diagonal)
    layout = FilterLayout(len(filters), y.shape[1] // len(filters), *filter_steps(filters, bool(phase)))
    multi = _multi_tile(tile_axes, layout, windows[0].accumulators, config)
    work = _divide_work(y, windows, multi, config)
    index = _index_dtype(parts, axes, filters, y, *tensors_in(epilogues))
    block = Blocks(index, config.block_m, config.block_n, config.block_k, parts[0].precision)

    splits_k = work.chunk_frames is None and work.programs_per_tile > 1
    partial_sums = new_partial_outputs(plan, y, work.programs_per_tile) if splits_k else None
    output = output_of(y, partial_sums, layout.groups, multi)
    if wants_moments and not splits_k and multi.sub_tiles == 1 and layout.count <= _MAX_MOMENTS_FILTERS:
        output = output._replace(partials=new_partials(plan, y, work.rows, block.m, work.programs_per_tile))

    in_one_sample = len(y) == 1 or work.rows // len(y) % block.m == 0
    plan.launch(
        diagonal_kernel if work.chunk_frames else implicit_gemm_kernel,
        work.programs_per_tile
        * layout.groups
        * count_tiles(work.rows, layout.count // multi.sub_tiles, block),
        tuple(source_of(part, axes, in_one_sample) for part in parts),
        Filters(filters, tl.constexpr(layout)),
        output,
        chain_of(() if splits_k else epilogues, phase),
        encode((work.rows, work.chunk_frames or work.programs_per_tile)),
        # Were the steps a constant, LLVM would unroll the main loop and hoist its addresses until they spill.
        encode(work.steps),
        **{} if work.chunk_frames else {"SPLIT": splits_k},
        PARTS=Parts(windows, tuple(itertools.accumulate(_part_widths(parts), initial=0))),
        MULTI=multi,
        BLOCK=block,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )
    if partial_sums is not None:
        sum_outputs(plan, partial_sums, y, chain_of(epilogues, phase))
    return output.partials


def _unroll_output_rows(
    axes: Sequence[Axis], tile_axes: Sequence[TileAxis | None], rows: int
) -> tuple[list[Axis], list[TileAxis | None]]:
    """Add the output rows to `tile_axes`. Return those, after the axes that the main loop then sees."""
    tile_axes, at = list(tile_axes), variants.axis_of_output_rows(axes)
    if rows > 1 and tile_axes[at] is None:
        tile_axes[at] = output_rows_of(axes[at], rows)
    return [tiled.axis if tiled else axis for tiled, axis in zip(tile_axes, axes, strict=True)], tile_axes


def _windows_over(
    parts: Sequence[Packed],
    axes: Sequence[Axis],
    padding_modes: Sequence[str],
    tile_axes: Sequence[TileAxis | None],
    diagonal: bool,
) -> tuple[Window, ...]:
    t, _, w = unrolled = [tiled is not None for tiled in tile_axes]
    diagonal = diagonal and not (t or w)
    return tuple(window_over(part, axes, padding_modes, diagonal, unrolled) for part in parts)


def _multi_tile(
    tile_axes: Sequence[TileAxis | None], layout: FilterLayout, in_flight: int, config: ConvConfig
) -> MultiTile:
    sub_tiles = config.slices if layout.count % (config.slices * config.block_n) == 0 else 1
    tap_steps = layout.t_step, layout.h_step, layout.w_step
    return multi_tile_of(tile_axes, tap_steps, in_flight, sub_tiles, config.block_n * layout.filter_step)


def _divide_work(y: torch.Tensor, windows: Sequence[Window], multi: MultiTile, config: ConvConfig) -> _Work:
    batch, _, frames, height, width = y.shape
    rows = batch * ceil_div(height, multi.size[1]) * ceil_div(width, multi.size[2])
    steps = [ceil_div(window.length, config.block_k) for window in windows]
    if windows[0].accumulators > 1:
        chunks = ceil_div(frames, config.frames)
        return _Work(rows, steps, chunks, ceil_div(frames, chunks))
    steps_per_split = ceil_div(min(steps), capped_splits(y, config.splits))
    return _Work(rows * ceil_div(frames, multi.size[0]), steps, ceil_div(min(steps), steps_per_split), None)


def _index_dtype(parts: Sequence[Packed], axes: Sequence[Axis], *tensors: torch.Tensor) -> tl.dtype:
    elements = len(parts[0].data) * math.prod(axis.size for axis in axes) * max(part.pitch for part in parts)
    in_prologues = tensors_in([part.prologue for part in parts])
    return index_dtype(*tensors, *in_prologues, counts=[elements, *(axis.padded_size for axis in axes)])
