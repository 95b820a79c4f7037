"""The weight gradient.

    dw[f, c, k] = sum over n and o of dy[n, f, o] * x[n, c, o * stride + k * dilation - before]

    n  sample             f  filter, within its group      o  output position (t, h, w)
    c  input channel      k  tap (t, h, w)

The result is tiny and the sum is huge, so several programs share each tile and `split_sum` adds them up.
A program's share is a number of walks. A walk takes a tile of positions (n, h, w), works out its offsets and
masks once, and steps along time. In the diagonal form there is an accumulator per time tap: each input tile
is loaded once, and meets the output gradient of every frame that it fed.
"""

from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import ceil_div
from voxkern.kernels.constant import Constant
from voxkern.kernels.conv import forms
from voxkern.kernels.conv.config import DepthwiseGradientConfig, WeightGradientConfig
from voxkern.kernels.conv.depthwise_gradient import depthwise_gradient
from voxkern.kernels.conv.operand import Operand
from voxkern.kernels.conv.unfold import unfold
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
from voxkern.kernels.pack import Packed
from voxkern.kernels.split_sum import new_partials, sum_partials
from voxkern.kernels.strided import Strided, locate_tile, rows_of, significant_strides, strided
from voxkern.kernels.tiling import Blocks, count_tiles, new_accumulator, program_number, take_block
from voxkern.runtime.launch import launch

_Config: TypeAlias = WeightGradientConfig | DepthwiseGradientConfig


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
def weight_gradient_kernel(
    x: Source,
    dy: tl.tensor,
    result: tl.tensor,
    work: tl.tuple,
    WINDOW: tl.constexpr,
    LAYOUT: tl.constexpr,
    ONE_FRAME: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """A matrix product on tensor cores. In the diagonal form, M holds only the taps along h and w.

        M = (k, c)      N = f      K = (n, t, h, w)

    An output of ONE_FRAME leaves nothing to walk, so there the loop over walks is the pipelined one.
    """
    AGES: tl.constexpr = WINDOW.accumulators
    walks, before = _Walks(*decode(work, BLOCK.index)), Spatial(*decode(x.before, BLOCK.index))
    # Programs that read the same positions are neighbours, so that those are still in L2.
    pair, rest = take_block(program_number(first_program, BLOCK.index), WINDOW.length, BLOCK.m)
    f, rest = take_block(rest, LAYOUT.filters, BLOCK.n)
    pair, f, group, split = pair[None, :], f[None, :], rest % WINDOW.groups, rest // WINDOW.groups
    taps, channel = split_taps(pair // WINDOW.channels, WINDOW), pair % WINDOW.channels

    totals = [new_accumulator(dy, BLOCK.m, BLOCK.n)] * AGES
    for walk in range(split, _count(walks, BLOCK.k), walks.splits):
        is_row, windows, position, start, length = _open_walk(x, walks, walk, WINDOW, BLOCK.k)
        x_offset, x_mask = locate_in_frame(windows, taps.h, taps.w, WINDOW)
        x_offset += group * WINDOW.channels + channel
        x_mask &= is_row & (pair < WINDOW.length)
        dy_offset = position * LAYOUT.dy_pitch + (group * LAYOUT.dy_channels + f)
        dy_mask = is_row & (f < LAYOUT.dy_channels)

        for step in range(1 if ONE_FRAME else length):  # the compiler removes a loop of one step
            frame = start + step
            frame_offset, is_data = locate_frame(
                frame * WINDOW.t.stride - before.t, taps.t, windows.size, WINDOW
            )
            mask = x_mask if AGES > 1 else x_mask & is_data
            # Transposing the loaded tile instead would keep the load out of the pipeline before sm_90.
            patches = tl.load(x.data + tl.trans(x_offset + frame_offset), tl.trans(mask), 0.0)  # [M, K]
            updated: tl.tuple = []
            for age in tl.static_range(AGES):
                gradient = _load_frame(dy, dy_offset, dy_mask, frame - age, walks, LAYOUT)  # [K, N]
                total = totals[age]
                updated += [
                    tl.dot(patches, gradient, total, input_precision=BLOCK.precision, out_dtype=total.dtype)
                ]
            totals = updated

    result += split * LAYOUT.split_step + (group * LAYOUT.filters + f) * LAYOUT.filter_step
    exists = tl.trans((pair < WINDOW.length) & (channel < LAYOUT.channels)) & (f < LAYOUT.filters)
    for age in tl.static_range(AGES):
        tap = age * WINDOW.taps + pair // WINDOW.channels
        place = tl.trans(tap * LAYOUT.tap_step + channel * LAYOUT.channel_step)
        tl.store(result + place, totals[age].to(result.dtype.element_ty), exists)


@triton.jit
def _load_frame(
    dy: tl.tensor, offset: tl.tensor, mask: tl.tensor, frame: tl.tensor, walks: _Walks, LAYOUT: tl.constexpr
) -> tl.tensor:
    offset += frame * (walks.height * walks.width * LAYOUT.dy_pitch)
    return tl.load(dy + offset, mask & in_range(frame, walks.frames), 0.0)


@triton.jit
def pointwise_gradient_kernel(
    x: Strided,
    dy: Strided,
    result: tl.tensor,
    work: tl.tuple,
    CHANNELS: tl.constexpr,
    FILTERS: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Of a 1x1x1 layer whose operands are read in place: M = c, N = f and K = (n, t, h, w)."""
    volume = rows_of(x, BLOCK.index)
    (splits,) = decode(work, BLOCK.index)
    channel, rest = take_block(program_number(first_program, BLOCK.index), CHANNELS, BLOCK.m)
    f, split = take_block(rest, FILTERS, BLOCK.n)
    is_channel, is_filter = (channel < CHANNELS)[:, None], (f < FILTERS)[None, :]

    total = new_accumulator(x.data, BLOCK.m, BLOCK.n)
    for tile in range(split, tl.cdiv(volume.total, BLOCK.k), splits):
        row = tl.cast(tile, BLOCK.index) * BLOCK.k + tl.arange(0, BLOCK.k)
        offset, is_row = locate_tile(x, row, channel, volume)
        entries = tl.load(x.data + tl.trans(offset), tl.trans(is_row) & is_channel, 0.0)  # [M, K]
        offset, is_row = locate_tile(dy, row, f, volume)
        gradient = tl.load(dy.data + offset, is_row & is_filter, 0.0)  # [K, N]
        total = tl.dot(entries, gradient, total, input_precision="ieee", out_dtype=total.dtype)
    place = (split * FILTERS + f[None, :]) * CHANNELS + channel[:, None]
    tl.store(result + place, total.to(result.dtype.element_ty), is_channel & is_filter)


def weight_gradient(
    dy: Operand, x: Operand, dw: torch.Tensor, geometry: ConvGeometry, config: _Config
) -> None:
    """Fill `dw`, which is contiguous or channels-last."""
    form = forms.forward_form(geometry, dw.dtype)
    result = dw.view(*dw.shape[:2], -1).transpose(1, 2)  # (filter, tap, channel)
    if isinstance(config, DepthwiseGradientConfig):
        depthwise_gradient(dy, x, result, geometry, config)
    elif form == "pointwise" and dy.is_planar and x.is_planar:
        _sum_in_place(dy.tensor, x.tensor, result, config)
    elif form == "thin":
        unfolded = forms.unfolded(geometry)
        lines = result if result.is_contiguous() else result.new_empty(result.shape)
        operands = dy.packed(1), unfold(x.tensor, geometry.axes[2], geometry.padding_mode, x.tf32)
        _sum_walks(*operands, lines.view(len(dw), unfolded.taps, -1), unfolded, config)
        if lines is not result:
            result.copy_(lines)
    else:
        _sum_walks(dy.packed(geometry.groups), x.packed(geometry.groups), result, geometry, config)


def _sum_walks(
    dy: Packed, x: Packed, result: torch.Tensor, geometry: ConvGeometry, config: WeightGradientConfig
) -> None:
    axes, (batch, frames, height, width) = geometry.axes, dy.data.shape[:4]
    groups, filters, channels = geometry.groups, geometry.out_channels, geometry.in_channels
    window = window_over(x, axes, geometry.padding_modes, config.diagonal)
    kernel, block_rows = weight_gradient_kernel, config.block_k
    tiles = ceil_div(window.length, config.block_m) * ceil_div(filters, config.block_n) * groups
    own: dict[str, Any] = {
        "ONE_FRAME": window.accumulators == 1 and frames == 1,
        "num_stages": config.num_stages,
    }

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


def _sum_in_place(
    dy: torch.Tensor, x: torch.Tensor, result: torch.Tensor, config: WeightGradientConfig
) -> None:
    filters, _, channels = result.shape
    partials = new_partials(result, min(config.splits, ceil_div(x.numel() // channels, config.block_k)))
    block = Blocks(index_dtype(x, dy, partials), config.block_m, config.block_n, config.block_k)
    programs = count_tiles(channels, filters, block) * len(partials)
    arguments = strided(x), strided(dy), partials, encode([len(partials)]), channels, filters
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    launch(pointwise_gradient_kernel, programs, *arguments, BLOCK=block, **options)
    sum_partials(partials, result)
