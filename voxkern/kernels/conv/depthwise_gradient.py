"""The weight gradient of a depthwise layer."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import ceil_div
from voxkern.kernels.constant import Constant
from voxkern.kernels.conv.config import DepthwiseGradientConfig
from voxkern.kernels.conv.operand import Operand
from voxkern.kernels.conv.window import (
    Source,
    locate_frame,
    locate_in_frame,
    locate_windows,
    source_of,
    split_taps,
    window_over,
)
from voxkern.kernels.indexing import Spatial, decode, encode, in_range, index_dtype, split_rows
from voxkern.kernels.split_sum import new_partials, sum_partials
from voxkern.kernels.strided import significant_strides
from voxkern.kernels.tiling import Blocks, new_accumulator, program_number, take_block
from voxkern.runtime.launch import launch


class _Layout(Constant):
    """Of the packed dy, and of the (split, filter, tap, channel) result."""

    dy_channels: int  # per group, as padded
    dy_pitch: int
    groups: int
    filters: int  # per group and unpadded, as are the channels
    channels: int
    split_step: int
    filter_step: int
    tap_step: int
    channel_step: int


class _Walks(NamedTuple):
    """Each tile of one frame's positions is walked from `first` to `end`, `share` frames at a time."""

    rows: tl.tensor  # positions (n, h, w)
    frames: tl.tensor  # of dy
    height: tl.tensor
    width: tl.tensor
    first: tl.tensor
    end: tl.tensor
    share: tl.tensor
    splits: tl.tensor  # the programs that take turns at the walks


@triton.jit
def _count(walks: _Walks, ROWS: tl.constexpr) -> tl.tensor:
    return tl.cdiv(walks.rows, ROWS) * tl.cdiv(walks.end - walks.first, walks.share)


@triton.jit
def _open_walk(
    x: Source, walks: _Walks, walk: tl.tensor, WINDOW: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """Which rows exist, their windows and their positions in frame 0 of dy; the first frame, and how many."""
    row_tiles = tl.cdiv(walks.rows, ROWS)
    row = (walk % row_tiles * ROWS + tl.arange(0, ROWS))[:, None]
    at = split_rows(row, 1, walks.height, walks.width)
    position = (at.sample * walks.frames * walks.height + at.h) * walks.width + at.w
    start = walks.first + walk // row_tiles * walks.share
    length = tl.minimum(walks.share, walks.end - start)
    return row < walks.rows, locate_windows(x, at, WINDOW), position, start, length


@triton.jit
def _load_frame(
    dy: tl.tensor, offset: tl.tensor, mask: tl.tensor, frame: tl.tensor, walks: _Walks, LAYOUT: tl.constexpr
) -> tl.tensor:
    offset += frame * (walks.height * walks.width * LAYOUT.dy_pitch)
    return tl.load(dy + offset, mask & in_range(frame, walks.frames), 0.0)


@triton.jit
def depthwise_gradient_kernel(
    x: Source,
    dy: tl.tensor,
    result: tl.tensor,
    work: tl.tuple,
    WINDOW: tl.constexpr,
    LAYOUT: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Entry by entry: a program takes TAPS taps of one (f, c) pair, on tiles of M positions by N groups.

    It keeps the last frames of dy in registers. Its sums stay spread over the tile's rows until the end, so
    the main loop is loads and multiply-adds alone.
    """
    AGES: tl.constexpr = WINDOW.accumulators
    TAP_TILES: tl.constexpr = (WINDOW.taps + TAPS - 1) // TAPS
    walks, before = _Walks(*decode(work, BLOCK.index)), Spatial(*decode(x.before, BLOCK.index))
    # Programs that read the same positions are neighbours, so that those are still in L2.
    program = program_number(first_program, BLOCK.index)
    first_tap = program % TAP_TILES * TAPS
    groups, rest = take_block(program // TAP_TILES, LAYOUT.groups, BLOCK.n)
    channel, f = rest % LAYOUT.channels, rest // LAYOUT.channels % LAYOUT.filters
    group, split = groups[None, :], rest // (LAYOUT.channels * LAYOUT.filters)

    zeros = new_accumulator(dy, BLOCK.m, BLOCK.n)
    totals = [zeros] * (TAPS * AGES)
    for walk in range(split, _count(walks, BLOCK.m), walks.splits):
        is_row, windows, position, start, length = _open_walk(x, walks, walk, WINDOW, BLOCK.m)
        exists = is_row & (group < LAYOUT.dy_channels)
        dy_offset = position * LAYOUT.dy_pitch + (f * LAYOUT.dy_channels + group)
        earlier = [
            _load_frame(dy, dy_offset, exists, start - i, walks, LAYOUT) for i in tl.tuple(range(1, AGES))
        ]

        for step in range(length):
            frame = start + step
            gradients = [_load_frame(dy, dy_offset, exists, frame, walks, LAYOUT)] + earlier
            t = frame * WINDOW.t.stride - before.t
            updated: tl.tuple = []
            for along in tl.static_range(TAPS):
                # A tap past the last repeats it, and is not stored.
                taps = split_taps(tl.minimum(first_tap + along, WINDOW.taps - 1), WINDOW)
                frame_offset, is_data = locate_frame(t, taps.t, windows.size, WINDOW)
                offset, is_inside = locate_in_frame(windows, taps.h, taps.w, WINDOW)
                offset += channel * WINDOW.channels + group
                is_inside &= exists
                if AGES == 1:
                    is_inside &= is_data
                entries = tl.load(x.data + (offset + frame_offset), is_inside, 0.0).to(zeros.dtype)  # [M, N]
                for age in tl.static_range(AGES):
                    updated += [totals[along * AGES + age] + entries * gradients[age].to(zeros.dtype)]
            totals, earlier = updated, gradients[:-1]

    result += split * LAYOUT.split_step + channel * LAYOUT.channel_step
    result += (groups * LAYOUT.filters + f) * LAYOUT.filter_step
    for along in tl.static_range(TAPS):
        is_stored = (groups < LAYOUT.groups) & (first_tap + along < WINDOW.taps)
        for age in tl.static_range(AGES):
            total = tl.sum(totals[along * AGES + age], 0).to(result.dtype.element_ty)
            tl.store(result + (age * WINDOW.taps + first_tap + along) * LAYOUT.tap_step, total, is_stored)


def depthwise_gradient(
    gradient: Operand,
    input: Operand,
    result: torch.Tensor,
    geometry: ConvGeometry,
    config: DepthwiseGradientConfig,
) -> None:
    """Fill `result`, a (filter, tap, channel) view of the gradient."""
    dy, x = (one.packed(geometry.groups, across_groups=True) for one in (gradient, input))
    axes, (batch, frames, height, width) = geometry.axes, dy.data.shape[:4]
    groups, filters, channels = geometry.groups, geometry.out_channels, geometry.in_channels
    window = window_over(x, axes, geometry.padding_modes, config.diagonal)
    kernel, block_rows, taps = depthwise_gradient_kernel, config.block_m, min(config.taps, window.taps)
    tiles = ceil_div(window.taps, taps) * ceil_div(groups, config.block_n) * channels * filters
    own: dict[str, Any] = {"TAPS": taps, "num_stages": 1}

    # The diagonal form walks the frames of the padded input, less those that are zeros.
    time, first, end = axes[0], 0, frames
    if window.accumulators > 1 and window.t.padding_mode == "zeros":
        first, end = time.before, time.before + time.size
    elif window.accumulators > 1:
        end = time.padded_size
    rows, parts = batch * height * width, ceil_div(end - first, config.frames)
    partials = new_partials(result, min(config.splits, parts * ceil_div(rows, block_rows)))
    index = index_dtype(x.data, dy.data, partials, counts=[axis.padded_size for axis in axes])
    launch(
        kernel,
        tiles * len(partials),
        source_of(x, axes),
        dy.data,
        partials,
        encode(_Walks(rows, frames, height, width, first, end, ceil_div(end - first, parts), len(partials))),
        WINDOW=window,
        LAYOUT=_Layout(dy.channels, dy.pitch, groups, filters, channels, *significant_strides(partials)),
        BLOCK=Blocks(index, config.block_m, config.block_n, block_rows, x.precision),
        num_warps=config.num_warps,
        **own,
    )
    sum_partials(partials, result)
