"""The forward pass of a depthwise layer, whose kernel also computes the input gradient."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from voxkern.geometry.window import Axis, ceil_div
from voxkern.kernels.constant import Constant
from voxkern.kernels.conv.config import DepthwiseConfig
from voxkern.kernels.conv.fusion import (
    Chain,
    Epilogue,
    Prologue,
    apply_epilogues,
    call_of,
    chain_of,
    tensors_in,
)
from voxkern.kernels.conv.window import (
    Source,
    locate_frame,
    locate_in_frame,
    locate_windows,
    source_of,
    split_taps,
    window_over,
)
from voxkern.kernels.indexing import Position, Rows, Spatial, decode, encode, index_dtype, position_of
from voxkern.kernels.pack import Packed, pack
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


class _Layout(Constant):
    """Of the packed filters. The tap steps are negative where they are applied in reverse."""

    filters: int  # per group
    first: int  # the offset of the first tap
    filter_step: int
    channel_step: int
    t_step: int
    h_step: int
    w_step: int


@triton.jit
def depthwise_kernel(
    x: Source,
    filters: tl.tensor,
    y: Strided,
    epilogues: Chain,
    work: tl.tuple,
    WINDOW: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """A walk along time that multiplies entry by entry, for one filter of each group.

    M = (n, h, w)      N = group
    """
    LAG: tl.constexpr = WINDOW.accumulators - 1
    batch, frames, height, width = decode(y.size, BLOCK.index)
    share, steps = decode(work, BLOCK.index)
    rows = Rows(batch * height * width, 1, height, width)
    groups, rest = take_block(program_number(first_program, BLOCK.index), WINDOW.unpadded, BLOCK.n)
    f, rest, row_tiles = rest % LAYOUT.filters, rest // LAYOUT.filters, tl.cdiv(rows.total, BLOCK.m)
    row, first_frame = rest % row_tiles * BLOCK.m + tl.arange(0, BLOCK.m), rest // row_tiles * share
    at, group = position_of(row, rows), groups[None, :]
    windows, is_group = locate_windows(x, at, WINDOW), group < WINDOW.channels
    place, is_row = locate_tile(y, row, groups * LAYOUT.filters + f, rows)
    named = tl.minimum(group, WINDOW.unpadded - 1)
    frame_step = aligned(decode(y.strides, BLOCK.index)[2], y.access)
    size, before = windows.size, Spatial(*decode(x.before, BLOCK.index))

    zeros = new_accumulator(x.data, BLOCK.m, BLOCK.n)
    totals = [zeros] * (LAG + 1)
    for walked in range(tl.minimum(share, frames - first_frame) + LAG):
        t = (first_frame + walked) * WINDOW.t.stride - before.t
        for step in range(steps):
            channel = tl.cast(step, BLOCK.index) // WINDOW.taps
            taps = split_taps(tl.cast(step, BLOCK.index) % WINDOW.taps, WINDOW)
            frame_offset, is_data = locate_frame(t, taps.t, size, WINDOW)
            offset, mask = locate_in_frame(windows, taps.h, taps.w, WINDOW)
            offset += frame_offset + channel * WINDOW.channels + group
            mask &= is_group & is_data
            if x.history is None:
                entries = tl.load(x.data + offset, mask, 0.0)
            else:
                (earlier,) = decode(x.history_frames, BLOCK.index)
                is_history, plane = t + taps.t * WINDOW.t.dilation < earlier, size.h * size.w * WINDOW.pitch
                old = tl.load(
                    x.history + (offset - at.sample * (size.t - earlier) * plane), mask & is_history, 0.0
                )
                new = tl.load(x.data + (offset - (at.sample + 1) * earlier * plane), mask & ~is_history, 0.0)
                entries = tl.where(is_history, old, new)
            entries = entries.to(zeros.dtype)
            if x.prologue.function is not None:
                entries = x.prologue.function(
                    entries, at.sample, named * WINDOW.groups + channel, *x.prologue.arguments
                )
                entries = tl.where(mask, entries, 0.0).to(x.data.dtype.element_ty).to(zeros.dtype)
            under_tap = filters + (
                LAYOUT.first + f * LAYOUT.filter_step + channel * LAYOUT.channel_step + group
            )
            under_tap += taps.t * LAYOUT.t_step + taps.h * LAYOUT.h_step + taps.w * LAYOUT.w_step
            updated: tl.tuple = []
            for age in tl.static_range(LAG + 1):
                weights = tl.load(under_tap + (LAG - age) * LAYOUT.t_step, is_group, 0.0)
                updated += [totals[age] + entries * weights.to(zeros.dtype)]
            totals = updated
        frame, is_due = first_frame + walked - LAG, is_row & (group < WINDOW.unpadded) & (walked >= LAG)
        done = Position(at.sample, tl.maximum(frame, 0), at.h, at.w)
        oldest = apply_epilogues(epilogues, totals[0], done, named * LAYOUT.filters + f, is_due)
        store_tile(y.data, place + frame * frame_step, oldest, is_due, y.access)
        totals = totals[1:] + [zeros]


def pack_filters(weight: torch.Tensor, groups: int) -> torch.Tensor:
    """As (filter, channel, t, h, w, group)."""
    return pack(weight.transpose(0, 1), groups, False, across_groups=True).data.movedim(4, 0)


def convolve(
    sources: Sequence[Packed],
    filters: torch.Tensor,
    y: torch.Tensor,
    axes: Sequence[Axis],
    padding_modes: Sequence[str],
    config: DepthwiseConfig,
    epilogues: Sequence[Epilogue],
    prologue: Prologue | None = None,
    phase: Sequence[slice] = (),
) -> None:
    """`sources` are the input and its history, if any, with one pitch. `filters` are from `pack_filters`.

    For an input gradient they are applied in reverse, and fill the slices `phase` of `y`.
    """
    x, y = sources[0], y[:, :, *phase]
    source = source_of(x, axes)
    if prologue is not None:
        source = source._replace(prologue=call_of(prologue))
    if len(sources) > 1:
        source = source._replace(history=sources[1].data, history_frames=encode([sources[1].data.shape[1]]))
    window = window_over(x, axes, padding_modes, config.diagonal)
    batch, _, frames, height, width = y.shape
    counts = [batch * math.prod(axis.size for axis in axes) * x.pitch, *(axis.padded_size for axis in axes)]
    index = index_dtype(filters, y, *tensors_in((prologue, epilogues)), counts=counts)
    block, walks = Blocks(index, config.block_m, config.block_n), ceil_div(frames, config.frames)
    launch(
        depthwise_kernel,
        walks * len(filters) * count_tiles(batch * height * width, x.unpadded, block),
        source,
        filters,
        strided(y, access_of(y, len(filters), len(filters) > 1)),
        chain_of(epilogues, phase),
        encode((ceil_div(frames, walks), window.length)),
        WINDOW=window,
        LAYOUT=_layout_of(filters, reverse=bool(phase)),
        BLOCK=block,
        num_warps=config.num_warps,
        num_stages=1,
    )


def _layout_of(filters: torch.Tensor, reverse: bool) -> _Layout:
    filter_step, channel_step, *tap_steps, _ = significant_strides(filters)
    first = 0
    if reverse:
        first = sum((taps - 1) * step for taps, step in zip(filters.shape[2:5], tap_steps, strict=True))
        tap_steps = [-step for step in tap_steps]
    return _Layout(len(filters), first, filter_step, channel_step, *tap_steps)
