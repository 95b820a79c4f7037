"""col2im, for a result of very few channels: it adds up the taps along w, and runs the epilogues.

    y[n, c, t, h, o * stride + k - before] += columns[n, k * C + c, t, h, o]

One or three channels would leave most of a GEMM tile's columns empty, whereas a row of taps fills them.
"""

import torch
import triton
import triton.language as tl

from voxkern.kernels.conv.fusion import Chain, apply_epilogues, chain_of
from voxkern.kernels.conv.interface import ConvTensors
from voxkern.kernels.conv.problem import ConvProblem
from voxkern.kernels.conv.statistics import fill_moments
from voxkern.kernels.indexing import clamped, decode, encode, in_range, index_dtype, position_of
from voxkern.kernels.strided import (
    Access,
    Strided,
    flat_access_of,
    load_tile,
    locate_tile,
    rows_of,
    store_tile,
    strided,
)
from voxkern.kernels.tiling import blocks_for, count_tiles, new_accumulator, program_tile
from voxkern.portable.formats import accumulator_dtype
from voxkern.runtime.plan import Plan, tensors_in

_TILE_ELEMENTS = 1024


@triton.jit
def fold_kernel(
    columns: tl.tensor,
    y: Strided,
    epilogues: Chain,
    sizes: tl.tuple,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    NCDHW: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Gather a tile of positions by channels, from the windows that cover each position."""
    windows, before = decode(sizes, BLOCK.index)
    volume = rows_of(y, BLOCK.index)
    row, channel = program_tile(first_program, CHANNELS, BLOCK)
    offset, is_row = locate_tile(y, row, channel, volume)
    exists = is_row & (channel < CHANNELS)[None, :]
    at, channel = position_of(row, volume), clamped(channel, CHANNELS)[None, :]
    channel_step = volume.t * volume.h * windows
    source = (at.sample * (TAPS * CHANNELS) + channel) * channel_step + (at.t * volume.h + at.h) * windows
    acc = new_accumulator(columns, BLOCK.m, BLOCK.n)
    last, first_tap = (at.w + before) // STRIDE, (at.w + before) % STRIDE
    source += first_tap * CHANNELS * channel_step + last
    for i in tl.static_range((TAPS + STRIDE - 1) // STRIDE):
        is_reached = exists & (first_tap + i * STRIDE < TAPS) & in_range(last - i, windows)
        acc += load_tile(columns, source + i * (STRIDE * CHANNELS * channel_step - 1), is_reached, NCDHW)
    acc = apply_epilogues(epilogues, acc, at, channel, exists, offset, y.access)
    store_tile(y.data, offset, acc, exists, y.access)


def with_taps_as_columns(plan: Plan, problem: ConvProblem, tensors: ConvTensors) -> ConvTensors:
    """Return the tensors of the GEMM that comes first, whose result has channels for each tap along w."""
    weight, w, y = tensors.weight, problem.geometry.axes[2], tensors.result
    if problem.direction == "fprop":  # The kernel below applies the taps in dgrad's order.
        by_tap = weight.movedim(4, 0)
        plan.call(torch.flip, by_tap, [0], returns=(flipped := plan.empty(*by_tap.shape, dtype=weight.dtype)))
        weight, windows = flipped.flatten(0, 1)[..., None], w.size
    else:
        weight = plan.reshape(weight.movedim(4, 1), len(weight), -1, *weight.shape[2:4], 1)
        windows = w.output_size
    shape = len(y), w.taps * y.shape[1], *y.shape[2:4], windows
    return ConvTensors(tensors.x, weight, tensors.dy, plan.empty(*shape, dtype=accumulator_dtype(y.dtype)))


def col2im(plan: Plan, problem: ConvProblem, columns: torch.Tensor, tensors: ConvTensors) -> None:
    y, epilogues, w = tensors.result, tensors.epilogues, problem.geometry.axes[2]
    before = w.before if problem.direction == "dgrad" else w.taps - 1 - w.before
    channels = y.shape[1]
    index = index_dtype(columns, y, *tensors_in(epilogues), counts=[y.shape[4] + before])
    block = blocks_for(index, _TILE_ELEMENTS, channels, _TILE_ELEMENTS)
    plan.launch(
        fold_kernel,
        count_tiles(y.numel() // channels, channels, block),
        columns,
        strided(y, flat_access_of(y)),
        chain_of(epilogues),
        encode((columns.shape[4], before)),
        TAPS=columns.shape[1] // channels,
        STRIDE=w.stride,
        CHANNELS=channels,
        NCDHW=Access(False, 1),
        BLOCK=block,
    )
    fill_moments(plan, tensors)
