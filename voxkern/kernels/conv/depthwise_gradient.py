"""The weight gradient of a depthwise layer.

    dw[g, f, c, k] = sum over n and o of dy[n, g, f, o] * x[n, g, c, o * stride + k * dilation - before]

A program takes a few taps of one (f, c) pair, for a tile of groups, and its share of the positions. It walks
along time as the matrix kernel does, and keeps the last frames of dy in registers. Its sums stay spread over
the tile's rows until the end, so the main loop is loads and multiply-adds alone.
"""

import torch
import triton
import triton.language as tl

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import ceil_div
from voxkern.kernels.conv.config import DepthwiseGradientConfig
from voxkern.kernels.conv.gradient_walks import launch_walks
from voxkern.kernels.conv.window import locate_frame, locate_in_frame, split_taps, window_over
from voxkern.kernels.indexing import decode, in_range, new_accumulator, repeated, split_rows
from voxkern.kernels.pack import Packed


@triton.jit
def depthwise_gradient_kernel(
    x: tl.tensor,
    dy: tl.tensor,
    result: tl.tensor,
    x_size: tl.tuple,
    y_size: tl.tuple,
    before: tl.tuple,
    work: tl.tuple,
    WINDOW: tl.constexpr,
    RESULT: tl.constexpr,
    DY_CHANNELS: tl.constexpr,
    DY_PITCH: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    x_size = decode(x_size, INDEX)
    frames, height, width = decode(y_size, INDEX)
    t_before, h_before, w_before = decode(before, INDEX)
    rows, first_frame, end_frame, walk_frames, splits = decode(work, INDEX)

    # Programs that read the same positions are neighbours, so that those are still in L2.
    AGES: tl.constexpr = WINDOW.accumulators
    TAP_TILES: tl.constexpr = (WINDOW.taps + TAPS - 1) // TAPS
    GROUP_TILES: tl.constexpr = (RESULT.groups + BLOCK_N - 1) // BLOCK_N
    program = tl.program_id(0).to(INDEX)
    first_tap, tile = program % TAP_TILES * TAPS, program // TAP_TILES
    groups, tile = tile % GROUP_TILES * BLOCK_N + tl.arange(0, BLOCK_N), tile // GROUP_TILES
    channel, f = tile % RESULT.channels, tile // RESULT.channels % RESULT.filters
    split = tile // (RESULT.channels * RESULT.filters)
    group = groups[None, :]

    zeros = new_accumulator(x, BLOCK_M, BLOCK_N)
    totals = repeated(zeros, TAPS * AGES)
    dy_step = height * width * DY_PITCH
    row_tiles = tl.cdiv(rows, BLOCK_M)
    for walk in range(split, row_tiles * tl.cdiv(end_frame - first_frame, walk_frames), splits):
        row = (walk % row_tiles * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
        exists = (row < rows) & (group < DY_CHANNELS)
        sample, _t, h, w = split_rows(row, 1, height, width)
        corner = (sample, h * WINDOW.h.stride - h_before, w * WINDOW.w.stride - w_before)
        dy_offset = ((sample * frames * height + h) * width + w) * DY_PITCH + (f * DY_CHANNELS + group)

        start = first_frame + walk // row_tiles * walk_frames
        earlier: tl.tuple = ()
        for age in tl.static_range(1, AGES):
            fed = start - age
            earlier = earlier + (
                tl.load(dy + (dy_offset + fed * dy_step), exists & in_range(fed, frames), 0.0),
            )

        for step in range(tl.minimum(walk_frames, end_frame - start)):
            frame = start + step
            newest = tl.load(dy + (dy_offset + frame * dy_step), exists & in_range(frame, frames), 0.0)
            gradients = (newest,) + earlier
            updated: tl.tuple = ()
            for along in tl.static_range(TAPS):
                # A tap past the last repeats it, and is not stored.
                t_tap, h_tap, w_tap = split_taps(tl.minimum(first_tap + along, WINDOW.taps - 1), WINDOW)
                frame_offset, is_data = locate_frame(
                    frame * WINDOW.t.stride - t_before, t_tap, x_size, WINDOW
                )
                offset, is_inside = locate_in_frame(corner, h_tap, w_tap, x_size, WINDOW)
                offset += channel * WINDOW.channels + group
                is_inside &= exists
                if AGES == 1:
                    is_inside &= is_data
                entries = tl.load(x + (offset + frame_offset), is_inside, 0.0).to(zeros.dtype)  # [M, N]
                for age in tl.static_range(AGES):
                    updated = updated + (
                        totals[along * AGES + age] + entries * gradients[age].to(zeros.dtype),
                    )
            totals = updated
            kept: tl.tuple = ()
            for age in tl.static_range(AGES - 1):
                kept = kept + (gradients[age],)
            earlier = kept

    result += split * RESULT.split_step + channel * RESULT.channel_step
    result += (groups * RESULT.filters + f) * RESULT.filter_step
    for along in tl.static_range(TAPS):
        is_stored = (groups < RESULT.groups) & (first_tap + along < WINDOW.taps)
        for age in tl.static_range(AGES):
            total = tl.sum(totals[along * AGES + age], 0).to(result.dtype.element_ty)
            tl.store(result + (age * WINDOW.taps + first_tap + along) * RESULT.tap_step, total, is_stored)


def depthwise_gradient(
    dy: Packed, x: Packed, result: torch.Tensor, geometry: ConvGeometry, config: DepthwiseGradientConfig
) -> None:
    window = window_over(x, geometry.axes, geometry.padding_modes, config.diagonal)
    taps = min(config.taps, window.taps)
    tiles = ceil_div(window.taps, taps) * ceil_div(geometry.groups, config.block_n)
    launch_walks(
        depthwise_gradient_kernel,
        tiles * geometry.in_channels * geometry.out_channels,
        config.block_m,
        (dy, x, result),
        geometry,
        window,
        config,
        TAPS=taps,
        num_stages=1,
    )
