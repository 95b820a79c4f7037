"""The forward pass, whose two kernels also compute the input gradient.

    y[n, f, o] = epilogues(sum over c and k of x[n, c, o * stride + k * dilation - before] * w[f, c, k])

    n  sample             f  filter, within its group      o  output position (t, h, w)
    c  input channel      k  tap (t, h, w)

A program computes a tile of BLOCK.m positions by BLOCK.n filters, and LOOP sums over K, BLOCK.k at a time.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import Axis, ceil_div
from voxkern.kernels.conv import depthwise, forms, pointwise
from voxkern.kernels.conv.config import ConvConfig, DepthwiseConfig
from voxkern.kernels.conv.finish import new_partial_outputs, sum_outputs
from voxkern.kernels.conv.fusion import (
    Chain,
    Epilogue,
    Prologue,
    apply_epilogues,
    call_of,
    chain_of,
    tensors_in,
)
from voxkern.kernels.conv.loops import FilterLayout, Filters, Tile, matrix_loop
from voxkern.kernels.conv.operand import Operand
from voxkern.kernels.conv.unfold import unfold
from voxkern.kernels.conv.window import (
    Source,
    bits_outside,
    locate_frame,
    locate_windows,
    source_of,
    window_over,
)
from voxkern.kernels.indexing import Position, Rows, Spatial, decode, encode, index_dtype, position_of
from voxkern.kernels.pack import Packed, pack
from voxkern.kernels.split_sum import splits_under_cap
from voxkern.kernels.strided import (
    Strided,
    access_of,
    aligned,
    locate_tile,
    significant_strides,
    store_tile,
    strided,
)
from voxkern.kernels.tiling import Blocks, count_tiles, new_accumulator, program_number, take_block
from voxkern.runtime.launch import launch


@triton.jit
def implicit_gemm_kernel(
    x: Source,
    filters: Filters,
    y: Strided,
    epilogues: Chain,
    work: tl.tuple,
    SPLIT: tl.constexpr,
    WINDOW: tl.constexpr,
    LOOP: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """A matrix product whose left operand is gathered from the input as it is needed.

        M = (n, t, h, w)      N = f      K = (k, c)

    With SPLIT, several programs each take `share` of a tile's `steps` along K, and `y` holds their sums.
    """
    _batch, frames, height, width = decode(y.size, BLOCK.index)
    rows, steps, share = decode(work, BLOCK.index)
    tile, part = _open_tile(
        first_program, x, filters, y, Rows(rows, frames, height, width), SPLIT, WINDOW, BLOCK
    )
    first, end, result = 0, steps, y.data
    if SPLIT:
        first, end = part * share, tl.minimum((part + 1) * share, steps)
        result += part * rows * (filters.layout.groups * filters.layout.count)
    zeros = new_accumulator(x.data, BLOCK.m, BLOCK.n)
    (total,) = LOOP([zeros], x, filters, tile, tile.windows.t, first, end, WINDOW, BLOCK)
    total = apply_epilogues(epilogues, total, tile.at, tile.channel, tile.exists)
    store_tile(result, tile.offset, total, tile.exists, y.access)


@triton.jit
def diagonal_kernel(
    x: Source,
    filters: Filters,
    y: Strided,
    epilogues: Chain,
    work: tl.tuple,
    addends: Chain,
    WINDOW: tl.constexpr,
    LOOP: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """A walk along time, with a 2D convolution's matrix product for each input frame and each time tap.

        M = (n, h, w)      N = f      K = (k along h and w, c)

    An input frame feeds one output frame through each time tap, so it is loaded once for all of them:

        totals[0]     output frame `frame - LAG`, which this input frame finishes
        totals[LAG]   output frame `frame`, which it starts

    After each frame the oldest total is stored and the others move up. A walk makes `share` output frames.
    """
    LAG: tl.constexpr = WINDOW.accumulators - 1
    _batch, frames, height, width = decode(y.size, BLOCK.index)
    rows, steps, share = decode(work, BLOCK.index)
    tile, part = _open_tile(first_program, x, filters, y, Rows(rows, 1, height, width), True, WINDOW, BLOCK)
    _sample, _channel, frame_step, _h, _w = decode(y.strides, BLOCK.index)
    frame_step, before = aligned(frame_step, y.access), Spatial(*decode(x.before, BLOCK.index))
    first_frame = part * share
    end_frame = tl.minimum(first_frame + share, frames)

    zeros = new_accumulator(x.data, BLOCK.m, BLOCK.n)
    totals = [zeros] * LAG + [_in_frame(addends, zeros, tile, first_frame, tile.exists)]
    # Moving accumulators by plain assignment makes ptxas serialise the wgmma instructions (C7514).
    one = 1.0 if WINDOW.depthwise else (steps > 0).to(zeros.dtype)
    for walked in range(tl.minimum(share, frames - first_frame) + LAG):
        frame = first_frame + walked
        t = frame - before.t
        _offset, is_data = locate_frame(t, 0, tile.windows.size, WINDOW)  # zero padding adds nothing
        totals = LOOP(totals, x, filters, tile, t, 0, tl.where(is_data, steps, 0), WINDOW, BLOCK)

        # A mask, since a branch around the store crashes Triton 3.6's compiler for sm_100.
        is_due = tile.exists & (walked >= LAG)
        oldest = _in_frame(epilogues, totals[0], tile, tl.maximum(frame - LAG, 0), is_due)
        store_tile(y.data, tile.offset + (frame - LAG) * frame_step, oldest, is_due, y.access)
        moved = [younger * one for younger in totals[1:]]
        is_due = tile.exists & (frame + 1 < end_frame)
        totals = moved + [_in_frame(addends, zeros, tile, tl.minimum(frame + 1, frames - 1), is_due)]


@triton.jit
def _in_frame(chain: Chain, total: tl.tensor, tile: Tile, frame: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Apply epilogues to one output frame of a walk."""
    at = Position(tile.at.sample, frame, tile.at.h, tile.at.w)
    return apply_epilogues(chain, total, at, tile.channel, exists)


@triton.jit
def _open_tile(
    first_program: tl.tensor | None,
    x: Source,
    filters: Filters,
    y: Strided,
    rows: Rows,
    IN_PARTS: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """This program's tile, and which part of that tile's work it does."""
    LAYOUT: tl.constexpr = filters.layout
    # Programs that read the same input are neighbours, so that it is still in L2.
    f, rest = take_block(program_number(first_program, BLOCK.index), LAYOUT.count, BLOCK.n)
    group, row_tile, part = rest % LAYOUT.groups, rest // LAYOUT.groups, 0
    if IN_PARTS:
        row_tiles = tl.cdiv(rows.total, BLOCK.m)
        row_tile, part = row_tile % row_tiles, row_tile // row_tiles
    row = row_tile * BLOCK.m + tl.arange(0, BLOCK.m)
    at = position_of(row, rows)
    windows = locate_windows(x, at, WINDOW)
    outside = bits_outside(windows, WINDOW)
    channel = f * LAYOUT.groups + group if WINDOW.depthwise else group * LAYOUT.count + f
    offset, is_row = locate_tile(y, row, channel, rows)
    if LAYOUT.count % BLOCK.n != 0:
        channel = tl.minimum(channel, LAYOUT.groups * LAYOUT.count - 1)
    exists = is_row & (f < LAYOUT.count)[None, :]
    return Tile(at, windows, outside, group, f, channel[None, :], offset, exists), part


def forward(
    x: Operand,
    weight: torch.Tensor,
    y: torch.Tensor,
    geometry: ConvGeometry,
    config: ConvConfig | DepthwiseConfig,
    *,
    history: torch.Tensor | None = None,
    prologue: Prologue | None = None,
    epilogues: Sequence[Epilogue] = (),
) -> None:
    """Fill `y`, of any strides. `geometry` counts the frames of `history`, which come before those of `x`."""
    groups, tf32, form = geometry.groups, x.tf32, forms.forward_form(geometry, y.dtype)
    operands = [x] if history is None else [x, Operand(history, tf32)]
    if form == "pointwise" and prologue is None and isinstance(config, ConvConfig):
        pointwise.scatter(x, pack(weight, 1, tf32).data.flatten(0, 4), y, geometry.axes, config, epilogues)
        return
    if form == "depthwise":
        filters = depthwise.pack_filters(weight, groups)
        sources = [operand.packed(groups, across_groups=True) for operand in operands]
    elif form == "thin" and prologue is None:  # unfolding mixes padding with the channels
        line = geometry.axes[2]
        whole = Axis(line.taps, line.taps, line.taps, 1, 0, 0)  # a filter's line is one window
        filters = unfold(weight, whole, "zeros", tf32).data.movedim(4, 0)
        sources = [unfold(operand.tensor, line, geometry.padding_mode, tf32) for operand in operands]
        geometry = forms.unfolded(geometry)
    else:
        filters = pack(weight, 1, tf32).data.squeeze(4).unflatten(0, (groups, -1))
        sources = [operand.packed(groups) for operand in operands]
    if sources[0].pitch != sources[-1].pitch:  # one is a view of some of a tensor's channels
        pitch = sources[0].data.shape[4] * sources[0].channels
        sources = [source._replace(data=source.data.contiguous(), pitch=pitch) for source in sources]
    convolve(sources, filters, y, geometry.axes, geometry.padding_modes, config, epilogues, prologue=prologue)


def convolve(
    sources: Sequence[Packed],
    filters: torch.Tensor,
    y: torch.Tensor,
    axes: Sequence[Axis],
    padding_modes: Sequence[str],
    config: ConvConfig | DepthwiseConfig,
    epilogues: Sequence[Epilogue],
    *,
    prologue: Prologue | None = None,
    phase: Sequence[slice] = (),
) -> None:
    """Launch one of the two kernels. `sources` are the input and its history, if any, with one pitch.

    `filters` is a (group, filter, t, h, w, channel) view of a packed weight, or in a depthwise layer
    (filter, channel, t, h, w, group). For an input gradient they are applied in reverse, and fill the slices
    `phase` of `y`.
    """
    if isinstance(config, DepthwiseConfig):
        depthwise.convolve(sources, filters, y, axes, padding_modes, config, epilogues, prologue, phase)
        return
    x, y = sources[0], y[:, :, *phase]
    source = source_of(x, axes)
    if prologue is not None:
        source = source._replace(prologue=call_of(prologue))
    if len(sources) > 1:
        source = source._replace(history=sources[1].data, history_frames=encode([sources[1].data.shape[1]]))
    window = window_over(x, axes, padding_modes, config.diagonal)
    batch, channels, frames, height, width = y.shape
    layout = _filter_layout(filters, channels // len(filters), reverse=bool(phase))
    loop, block_k, stages, splits = matrix_loop, config.block_k, config.num_stages, config.splits
    # Were `steps` a constant, LLVM would unroll the main loop and hoist its addresses until they spill.
    steps = ceil_div(window.length, block_k)
    counts = [batch * math.prod(axis.size for axis in axes) * x.pitch, *(axis.padded_size for axis in axes)]
    index = index_dtype(filters, y, *tensors_in((prologue, epilogues)), counts=counts)
    block = Blocks(index, config.block_m, config.block_n, block_k, x.precision)

    result, partials = y, None
    own: dict[str, Any]
    if window.accumulators > 1:
        addends = list(itertools.takewhile(lambda epilogue: epilogue.is_addend, epilogues))
        kernel, fused, own = diagonal_kernel, epilogues[len(addends) :], {"addends": chain_of(addends, phase)}
        rows, parts = batch * height * width, ceil_div(frames, config.frames)
        share = ceil_div(frames, parts)
    else:
        share = ceil_div(steps, splits_under_cap(y, splits))
        rows, parts = batch * frames * height * width, ceil_div(steps, share)
        kernel, fused, own = implicit_gemm_kernel, epilogues, {"SPLIT": parts > 1}
        if parts > 1:
            partials = new_partial_outputs(y, parts)
            result, fused = partials[0], ()
    output = strided(result, access_of(result, layout.groups, window.depthwise and layout.groups > 1))
    launch(
        kernel,
        parts * layout.groups * count_tiles(rows, layout.count, block),
        source,
        Filters(filters, tl.constexpr(layout)),
        output if partials is None else output._replace(data=partials),
        chain_of(fused, phase),
        encode((rows, steps, share)),
        **own,
        WINDOW=window,
        LOOP=loop,
        BLOCK=block,
        num_warps=config.num_warps,
        num_stages=stages,
    )
    if partials is not None:
        sum_outputs(partials, y, chain_of(epilogues, phase))


def _filter_layout(filters: torch.Tensor, count: int, reverse: bool) -> FilterLayout:
    group_step, filter_step, *tap_steps, _ = significant_strides(filters)
    first = 0
    if reverse:
        first = sum((taps - 1) * step for taps, step in zip(filters.shape[2:5], tap_steps, strict=True))
        tap_steps = [-step for step in tap_steps]
    return FilterLayout(len(filters), count, first, group_step, filter_step, *tap_steps)
