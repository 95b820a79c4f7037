"""wgrad as an implicit GEMM.

    dw[f, c, k] = sum over n and o of dy[n, f, o] * x[n, c, o * stride + k * dilation - before]

    n  sample             f  filter, within its group      o  output position (t, h, w)
    c  input channel      k  tap (t, h, w)

The result is tiny and K is huge, so K is split among programs, and `split_sum` adds them up. Each program
runs several depth loops. A depth loop takes a tile of positions (n, h, w), works out its offsets and masks
once, and steps along time.

A tap is a shift between x and dy, and either may take it. Taps that shift x are rows of M. Taps that shift dy
have an accumulator each, so one tile of x meets several of dy: the time taps with `diagonal`, and those
along h with `shifts_lines`. Along such an axis the loops count positions of the input.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import ceil_div
from voxkern.kernels.constant import Constant
from voxkern.kernels.conv.config import WeightGradientConfig
from voxkern.kernels.conv.igemm import variants
from voxkern.kernels.conv.igemm.im2col import im2col
from voxkern.kernels.conv.igemm.main_loop import add_product, apply_prologue, held_in_registers
from voxkern.kernels.conv.interface import ConvTensors
from voxkern.kernels.conv.window import (
    Source,
    data_range,
    locate_frame,
    locate_in_frame,
    locate_windows,
    source_of,
    split_taps,
    window_over,
)
from voxkern.kernels.indexing import Position, Spatial, decode, encode, in_range, index_dtype, split_rows
from voxkern.kernels.pack import Packed
from voxkern.kernels.split_sum import new_partials, sum_partials
from voxkern.kernels.strided import significant_strides
from voxkern.kernels.tiling import (
    Blocks,
    count_tiles,
    new_accumulator,
    program_number,
    take_block,
    wait_for_wgmma,
)
from voxkern.runtime.plan import Plan


class _Layout(Constant):
    """The strides of the packed dy, and of the [split, filter, tap, channel] result."""

    dy_channels: int  # Per group, and padded.
    dy_pitch: int
    groups: int
    filters: int  # Per group and unpadded, as are the channels.
    channels: int
    split_step: int
    filter_step: int
    tap_step: int
    channel_step: int


class _Shifts(Constant):
    """The tiles of dy that one step takes."""

    h_taps: int
    h_dilation: int
    frames: int  # The frames of x, each of which meets a frame of dy for each time tap.
    sub_tiles: int  # Along N. Each comes from its own part of the filters.


class _Loops(NamedTuple):
    """The depth loops. Each tile of positions covers frames `first` to `end`, `chunk_frames` to a loop."""

    rows: tl.tensor  # The positions (n, h, w).
    h_count: tl.tensor  # How many values of h they have, from `first_h` on.
    first_h: tl.tensor
    frames: tl.tensor  # dy's, as are the height and the width.
    height: tl.tensor
    width: tl.tensor
    first: tl.tensor
    end: tl.tensor
    chunk_frames: tl.tensor
    splits: tl.tensor  # The split-K count.


@triton.jit
def weight_gradient_kernel(
    x: Source,
    dy: tl.tensor,
    result: tl.tensor,
    work: tl.tuple,
    WINDOW: tl.constexpr,
    SHIFTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    ONE_FRAME: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Compute a tile of the GEMM, with an accumulator for each (time tap, tap along h) that shifts dy.

        M = (k that shifts x, c)      N = f      K = (n, t, h, w)

    With ONE_FRAME of output there is no depth loop, so the outer loop is the pipelined one.
    """
    IN_FLIGHT: tl.constexpr = WINDOW.accumulators
    H_TAPS: tl.constexpr = SHIFTS.h_taps
    FRAMES: tl.constexpr = SHIFTS.frames
    SUB_TILES: tl.constexpr = SHIFTS.sub_tiles
    PART: tl.constexpr = LAYOUT.filters // SUB_TILES
    HOLDS_LEFT: tl.constexpr = H_TAPS * FRAMES * SUB_TILES > 1 and BLOCK.n < 128
    loops, before = _Loops(*decode(work, BLOCK.index)), Spatial(*decode(x.before, BLOCK.index))
    # Programs that read the same positions are neighbours, so that those are still in L2.
    pair, rest = take_block(program_number(first_program, BLOCK.index), WINDOW.length, BLOCK.m)
    f, rest = take_block(rest, PART, BLOCK.n)
    pair, f, group, split = pair[None, :], f[None, :], rest % WINDOW.groups, rest // WINDOW.groups
    taps, channel = split_taps(pair // WINDOW.channels, WINDOW), pair % WINDOW.channels

    accs = [new_accumulator(dy, BLOCK.m, BLOCK.n)] * (IN_FLIGHT * H_TAPS * SUB_TILES)
    row_tiles = tl.cdiv(loops.rows, BLOCK.k)
    for loop in range(split, row_tiles * tl.cdiv(loops.end - loops.first, loops.chunk_frames), loops.splits):
        row = (loop % row_tiles * BLOCK.k + tl.arange(0, BLOCK.k))[:, None]
        sample, t, h, w = split_rows(row, 1, loops.h_count, loops.width)
        at, is_row = Position(sample, t, h + loops.first_h, w), row < loops.rows
        start = loops.first + loop // row_tiles * loops.chunk_frames
        end = tl.minimum(start + loops.chunk_frames, loops.end)
        windows = locate_windows(x, at, WINDOW)
        x_offset, x_mask = locate_in_frame(windows, taps.h, taps.w, WINDOW)
        x_offset += group * WINDOW.channels + channel
        x_mask &= is_row & (pair < WINDOW.length)
        position = (sample * loops.frames * loops.height + at.h) * loops.width + w
        dy_offset = position * LAYOUT.dy_pitch + (group * LAYOUT.dy_channels + f)
        dy_mask = is_row & (f < LAYOUT.dy_channels)

        for step in range(1 if ONE_FRAME else tl.cdiv(end - start, FRAMES)):  # A loop of one step is removed.
            if HOLDS_LEFT or x.prologue.function is not None:
                wait_for_wgmma()
            frame = start + step * FRAMES
            patches: tl.tuple = []  # each [M, K]
            for i in tl.static_range(FRAMES):
                first_tap = (frame + i) * WINDOW.t.stride - before.t
                frame_offset, is_data = locate_frame(first_tap, taps.t, windows.size, WINDOW)
                mask = x_mask if IN_FLIGHT > 1 else x_mask & is_data
                if i > 0:
                    mask &= frame + i < end
                # Transposing the loaded tile instead would keep the load out of the pipeline before sm_90.
                patch = tl.load(x.data + tl.trans(x_offset + frame_offset), tl.trans(mask), 0.0)
                if x.prologue.function is not None:
                    row_sample = tl.trans(tl.where(is_row, sample, 0))
                    patch = apply_prologue(
                        x, patch, row_sample, group, tl.trans(channel), tl.trans(mask), WINDOW, BLOCK
                    )
                patches += [held_in_registers(patch) if HOLDS_LEFT else patch]
            for j in tl.static_range((FRAMES + IN_FLIGHT - 1) * H_TAPS):
                fed, h_shift = frame + (FRAMES - 1 - j // H_TAPS), j % H_TAPS * SHIFTS.h_dilation
                is_fed = dy_mask & in_range(fed, loops.frames)
                if H_TAPS > 1:
                    is_fed &= in_range(at.h - h_shift, loops.height)
                shift = (fed * loops.height - h_shift) * (loops.width * LAYOUT.dy_pitch)
                for part in tl.static_range(SUB_TILES):
                    gradient = tl.load(dy + (dy_offset + shift) + part * PART, is_fed, 0.0)  # [K, N]
                    for slot in tl.static_range(IN_FLIGHT):
                        if j // H_TAPS >= slot and j // H_TAPS - slot < FRAMES:
                            patch = patches[FRAMES - 1 - j // H_TAPS + slot]
                            accs = add_product(
                                accs, (slot * H_TAPS + j % H_TAPS) * SUB_TILES + part, patch, gradient, BLOCK
                            )

    result += split * LAYOUT.split_step + (group * LAYOUT.filters + f) * LAYOUT.filter_step
    exists = tl.trans((pair < WINDOW.length) & (channel < LAYOUT.channels)) & (f < LAYOUT.filters)
    for i in tl.static_range(IN_FLIGHT * H_TAPS):
        tap_row = (taps.t + i // H_TAPS) * (WINDOW.h.taps * H_TAPS) + taps.h + i % H_TAPS
        tap = tap_row * WINDOW.w.taps + taps.w
        place = tl.trans(tap * LAYOUT.tap_step + channel * LAYOUT.channel_step)
        for part in tl.static_range(SUB_TILES):
            acc = accs[i * SUB_TILES + part].to(result.dtype.element_ty)
            tl.store(result + place + part * PART * LAYOUT.filter_step, acc, exists)


def wgrad(plan: Plan, tensors: ConvTensors, geometry: ConvGeometry, config: WeightGradientConfig) -> None:
    (x,), dy, dw = tensors.x, tensors.dy.packed(plan, geometry.groups), tensors.result
    result = dw.view(*dw.shape[:2], -1).mT  # [filter, tap, channel]
    if variants.uses_im2col(geometry, dw.dtype) and x.is_plain:
        dense = result if result.is_contiguous() else plan.empty(*result.shape, dtype=result.dtype)
        columns = im2col(plan, x.tensor, geometry.axes[2], geometry.padding_mode, x.tf32)
        geometry = variants.after_im2col(geometry)
        _launch(plan, dy, columns, dense.view(len(dw), geometry.taps, -1), geometry, config)
        if dense is not result:
            plan.call(torch.Tensor.copy_, result, dense)
    else:
        _launch(plan, dy, x.packed(plan, geometry.groups), result, geometry, config)


def _launch(
    plan: Plan,
    dy: Packed,
    x: Packed,
    result: torch.Tensor,
    geometry: ConvGeometry,
    config: WeightGradientConfig,
) -> None:
    axes, (batch, frames, height, width) = geometry.axes, dy.data.shape[:4]
    groups, filters, channels = geometry.groups, geometry.out_channels, geometry.in_channels
    (time, down, across), modes = axes, geometry.padding_modes
    sub_tiles = config.slices if filters % (config.slices * config.block_n) == 0 else 1
    shifts, h_range = _Shifts(1, 1, config.step_frames, sub_tiles), range(height)
    if config.shifts_lines and down.stride == 1 and down.taps > 1:
        shifts = _Shifts(down.taps, down.dilation, config.step_frames, sub_tiles)
        h_range = data_range(down, modes[1])
        axes = time, down._replace(taps=1), across
    window = window_over(x, axes, modes, config.diagonal)
    t_range = data_range(time, modes[0]) if window.accumulators > 1 else range(frames)
    rows, chunks = batch * len(h_range) * width, ceil_div(len(t_range), config.frames)
    chunk_frames = ceil_div(len(t_range), chunks * shifts.frames) * shifts.frames
    loops = ceil_div(len(t_range), chunk_frames) * ceil_div(rows, config.block_k)
    partials = new_partials(plan, result, min(config.splits, loops))
    counts = [batch * math.prod(axis.padded_size for axis in axes)]
    index = index_dtype(x.data, dy.data, partials, counts=counts)
    block = Blocks(index, config.block_m, config.block_n, config.block_k, x.precision)
    sizes = rows, len(h_range), h_range.start, frames, height, width
    work = _Loops(*sizes, t_range.start, t_range.stop, chunk_frames, len(partials))
    plan.launch(
        weight_gradient_kernel,
        count_tiles(window.length, filters // sub_tiles, block) * groups * len(partials),
        source_of(x, axes, batch == 1 or rows // batch % block.k == 0),
        dy.data,
        partials,
        encode(work),
        WINDOW=window,
        SHIFTS=shifts,
        LAYOUT=_Layout(dy.channels, dy.pitch, groups, filters, channels, *significant_strides(partials)),
        ONE_FRAME=window.accumulators == 1 and frames == 1,
        BLOCK=block,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )
    sum_partials(plan, partials, result)
