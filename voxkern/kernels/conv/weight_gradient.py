"""The weight gradient.

    dw[f, c, k] = sum over n and o of dy[n, f, o] * x[n, c, o * stride + k * dilation - before]

As a GEMM, M is (tap, channel) pairs, N is a group's output channels, and K is output positions. The
result is tiny and the sum is huge, so several programs share each tile and a second pass adds them up.

A program takes a tile of positions (n, h, w), works out its offsets and masks once, and walks along
time. In the diagonal form M holds only the spatial taps: each input tile is loaded once and meets
the output gradient of every frame that it fed, with one accumulator per time tap.

An output of one frame leaves nothing to walk, so there the loop over tiles is the pipelined one.
"""

import torch
import triton
import triton.language as tl

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import ceil_div
from voxkern.kernels.conv import forms, pointwise
from voxkern.kernels.conv.config import DepthwiseGradientConfig, WeightGradientConfig
from voxkern.kernels.conv.depthwise_gradient import depthwise_gradient
from voxkern.kernels.conv.gradient_walks import launch_walks
from voxkern.kernels.conv.operand import Operand
from voxkern.kernels.conv.unfold import unfold
from voxkern.kernels.conv.window import locate_frame, locate_in_frame, split_taps, window_over
from voxkern.kernels.indexing import decode, in_range, new_accumulator, repeated, split_rows
from voxkern.kernels.pack import Packed


@triton.jit
def weight_gradient_kernel(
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
    ONE_FRAME: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    x_size = decode(x_size, INDEX)
    frames, height, width = decode(y_size, INDEX)
    t_before, h_before, w_before = decode(before, INDEX)
    rows, first_frame, end_frame, walk_frames, splits = decode(work, INDEX)

    # Programs that read the same positions are neighbours, so that those are still in L2.
    TAP_TILES: tl.constexpr = (WINDOW.length + BLOCK_M - 1) // BLOCK_M
    FILTER_TILES: tl.constexpr = (RESULT.filters + BLOCK_N - 1) // BLOCK_N
    program = tl.program_id(0).to(INDEX)
    k = (program % TAP_TILES * BLOCK_M + tl.arange(0, BLOCK_M))[None, :]
    f = (program // TAP_TILES % FILTER_TILES * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    group = program // (TAP_TILES * FILTER_TILES) % WINDOW.groups
    split = program // (TAP_TILES * FILTER_TILES * WINDOW.groups)
    t_tap, h_tap, w_tap = split_taps(k // WINDOW.channels, WINDOW)
    channel = k % WINDOW.channels

    totals = repeated(new_accumulator(x, BLOCK_M, BLOCK_N), WINDOW.accumulators)

    row_tiles = tl.cdiv(rows, BLOCK_K)
    for walk in range(split, row_tiles * tl.cdiv(end_frame - first_frame, walk_frames), splits):
        row = (walk % row_tiles * BLOCK_K + tl.arange(0, BLOCK_K))[:, None]
        sample, _t, h, w = split_rows(row, 1, height, width)
        corner = (sample, h * WINDOW.h.stride - h_before, w * WINDOW.w.stride - w_before)
        x_offset, x_mask = locate_in_frame(corner, h_tap, w_tap, x_size, WINDOW)
        x_offset += group * WINDOW.channels + channel
        x_mask &= (row < rows) & (k < WINDOW.length)
        dy_offset = ((sample * frames * height + h) * width + w) * DY_PITCH + (group * DY_CHANNELS + f)
        dy_mask = (row < rows) & (f < DY_CHANNELS)

        start = first_frame + walk // row_tiles * walk_frames
        # The compiler removes a loop of one step.
        for step in range(1 if ONE_FRAME else tl.minimum(walk_frames, end_frame - start)):
            frame = start + step
            frame_offset, is_data = locate_frame(frame * WINDOW.t.stride - t_before, t_tap, x_size, WINDOW)
            mask = x_mask if WINDOW.accumulators > 1 else x_mask & is_data
            # Transposing the loaded tile instead would keep the load out of the pipeline before sm_90.
            patches = tl.load(x + tl.trans(x_offset + frame_offset), tl.trans(mask), 0.0)  # [M, K]
            updated: tl.tuple = ()
            for tap in tl.static_range(len(totals)):
                fed = frame - tap
                offset = dy_offset + fed * (height * width * DY_PITCH)
                gradient = tl.load(dy + offset, dy_mask & in_range(fed, frames), 0.0)  # [K, N]
                total = totals[tap]
                total = tl.dot(patches, gradient, total, input_precision=PRECISION, out_dtype=total.dtype)
                updated = updated + (total,)
            totals = updated

    result += split * RESULT.split_step + (group * RESULT.filters + f) * RESULT.filter_step
    exists = tl.trans((k < WINDOW.length) & (channel < RESULT.channels)) & (f < RESULT.filters)
    for tap in tl.static_range(len(totals)):
        flat_tap = tap * WINDOW.h.taps * WINDOW.w.taps + k // WINDOW.channels
        place = tl.trans(flat_tap * RESULT.tap_step + channel * RESULT.channel_step)
        tl.store(result + place, totals[tap].to(result.dtype.element_ty), exists)


def weight_gradient(
    dy: Operand,
    x: Operand,
    dw: torch.Tensor,
    geometry: ConvGeometry,
    config: WeightGradientConfig | DepthwiseGradientConfig,
) -> None:
    """Fill `dw`, which is contiguous or channels-last."""
    groups = geometry.groups
    result = dw.view(*dw.shape[:2], -1).transpose(1, 2)  # (filter, tap, channel)
    if isinstance(config, DepthwiseGradientConfig):
        dy_packed, x_packed = (operand.packed(groups, across_groups=True) for operand in (dy, x))
        depthwise_gradient(dy_packed, x_packed, result, geometry, config)
    elif forms.is_pointwise(geometry) and dy.is_planar and x.is_planar:
        pointwise.weight_gradient(dy.tensor, x.tensor, result, config)
    elif forms.is_thin(geometry, dw.dtype):
        unfolded = forms.unfolded(geometry)
        lines = result if result.is_contiguous() else result.new_empty(result.shape)
        by_line = lines.view(len(dw), unfolded.taps, -1)
        _sum_products(dy.packed(1), unfold(x, geometry), by_line, unfolded, config)
        if lines is not result:
            result.copy_(lines)
    else:
        _sum_products(dy.packed(groups), x.packed(groups), result, geometry, config)


def _sum_products(
    dy: Packed, x: Packed, result: torch.Tensor, geometry: ConvGeometry, config: WeightGradientConfig
) -> None:
    window = window_over(x, geometry.axes, geometry.padding_modes, config.diagonal)
    tiles = ceil_div(window.length, config.block_m) * ceil_div(geometry.out_channels, config.block_n)
    launch_walks(
        weight_gradient_kernel,
        tiles * geometry.groups,
        config.block_k,
        (dy, x, result),
        geometry,
        window,
        config,
        ONE_FRAME=window.accumulators == 1 and dy.data.shape[1] == 1,
        BLOCK_K=config.block_k,
        PRECISION=x.precision,
        num_stages=config.num_stages,
    )
