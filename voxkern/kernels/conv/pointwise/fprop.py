"""fprop and dgrad as one plain GEMM. It reads an aligned NCDHW volume without repacking it.

    y[n, c, o * stride + k] = epilogues(sum over f of x[n, f, o] * w[c, k, f])

M is the positions of x, N is (channel, tap) pairs and K is the channels of x. With one tap that is a 1x1x1
convolution or its dgrad. With more it is a transposed convolution whose windows do not overlap, or the dgrad
of a patch embedding: each column goes to its own place in the window.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import Axis
from voxkern.kernels.constant import Constant
from voxkern.kernels.conv.config import ConvConfig
from voxkern.kernels.conv.fusion import Chain, apply_epilogues, chain_of
from voxkern.kernels.conv.interface import ConvTensors
from voxkern.kernels.conv.operand import Operand
from voxkern.kernels.conv.split_k import ReachedPhases, fill_unreached
from voxkern.kernels.conv.statistics import fill_moments
from voxkern.kernels.indexing import Position, Rows, Spatial, decode, encode, index_dtype, position_of
from voxkern.kernels.pack import pack
from voxkern.kernels.strided import (
    Access,
    Strided,
    access_of,
    aligned,
    flat_access_of,
    locate_tile,
    rows_of,
    significant_strides,
    store_tile,
    strided,
)
from voxkern.kernels.tiling import Blocks, count_tiles, new_accumulator, program_number
from voxkern.kernels.vectors import VECTOR_BYTES
from voxkern.runtime.plan import Plan, tensors_in


class _Columns(Constant):
    """The GEMM's N axis. Channel counts are run-time values, so a network's layers share a few kernels."""

    taps: tuple[int, ...]  # along (t, h, w)
    stride: tuple[int, ...]
    channels_inner: bool  # The order is (tap, channel), not (channel, tap).
    moved_taps: int  # This many taps along w move from N to M before the store, which makes it dense.
    vector: int  # It divides the length of a packed filter.


@triton.jit
def _channel_and_tap(
    column: tl.tensor, channels: tl.tensor, TAPS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    if TAPS == 1:
        pair = (column, tl.zeros((1,), column.dtype))
    elif COLUMNS.channels_inner:
        pair = (column % channels, column // channels)
    else:
        pair = (column // TAPS, column % TAPS)
    return pair


@triton.jit
def _split_taps(tap: tl.tensor, MOVED: tl.constexpr, COLUMNS: tl.constexpr) -> Spatial:
    row = tap // (COLUMNS.taps[2] // MOVED)
    return Spatial(row // COLUMNS.taps[1], row % COLUMNS.taps[1], tap % (COLUMNS.taps[2] // MOVED))


@triton.jit
def pointwise_kernel(
    x: Strided,
    filters: tl.tensor,
    y: Strided,
    epilogues: Chain,
    work: tl.tuple,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Compute a tile of the GEMM, and store each column under its tap."""
    TAPS: tl.constexpr = COLUMNS.taps[0] * COLUMNS.taps[1] * COLUMNS.taps[2]
    volume = rows_of(x, BLOCK.index)
    channels, depth, padded_depth, filter_step, t_step, h_step, w_step = decode(work, BLOCK.index)
    padded_depth, filter_step = [n // COLUMNS.vector * COLUMNS.vector for n in (padded_depth, filter_step)]
    if x.access.channels_inner:
        depth = padded_depth
    if COLUMNS.channels_inner:
        channels = aligned(channels, y.access)
    count = channels * TAPS
    column_tiles = tl.cdiv(count, BLOCK.n)
    program = program_number(first_program, BLOCK.index)
    first_row, first_column = program // column_tiles * BLOCK.m, program % column_tiles * BLOCK.n
    row, column = first_row + tl.arange(0, BLOCK.m), first_column + tl.arange(0, BLOCK.n)
    # The end of a ragged tile repeats the last column, so the loop needs no mask for it.
    channel, tap = _channel_and_tap(tl.minimum(column, count - 1), channels, TAPS, COLUMNS)
    filters += (channel * TAPS + tap)[:, None] * filter_step
    acc = new_accumulator(x.data, BLOCK.m, BLOCK.n)
    for step in range(tl.cdiv(depth, BLOCK.k)):
        k = tl.cast(step, BLOCK.index) * BLOCK.k + tl.arange(0, BLOCK.k)
        offset, is_row = locate_tile(x, row, k, volume)
        inputs = tl.load(x.data + offset, is_row & (k < depth)[None, :], 0.0)  # [M, K]
        weights = tl.load(filters + k[None, :], (k < padded_depth)[None, :], 0.0)  # [N, K]
        acc = tl.dot(inputs, tl.trans(weights), acc, input_precision=BLOCK.precision, out_dtype=acc.dtype)

    sample, t, h, w = position_of(row, volume)
    taps = _split_taps(tap[None, :], 1, COLUMNS)
    t, h, w = t * COLUMNS.stride[0] + taps.t, h * COLUMNS.stride[1] + taps.h, w * COLUMNS.stride[2] + taps.w
    exists = (row < volume.total)[:, None] & (column < count)[None, :]
    place = locate_tile(y, row, column, volume)[0] if TAPS == 1 else None
    acc = apply_epilogues(
        epilogues, acc, Position(sample, t, h, w), channel[None, :], exists, place, y.access
    )

    MOVED: tl.constexpr = COLUMNS.moved_taps
    if MOVED > 1:
        acc = tl.permute(tl.reshape(acc, (BLOCK.m, BLOCK.n // MOVED, MOVED)), (0, 2, 1))
        acc = tl.reshape(acc, (BLOCK.m * MOVED, BLOCK.n // MOVED))
    row = first_row * MOVED + tl.arange(0, BLOCK.m * MOVED)
    column = first_column // MOVED + tl.arange(0, BLOCK.n // MOVED)
    channel, tap = _channel_and_tap(column, channels, TAPS // MOVED, COLUMNS)
    rows = Rows(volume.total * MOVED, volume.t, volume.h, volume.w * MOVED)
    offset, is_row = locate_tile(y, row, channel, rows)
    if TAPS > MOVED:
        t_step, h_step, w_step = [aligned(stride, y.access) for stride in (t_step, h_step, w_step)]
        taps = _split_taps(tap, MOVED, COLUMNS)
        offset += (taps.t * t_step + taps.h * h_step + taps.w * w_step)[None, :]
    store_tile(y.data, offset, acc, is_row & (column < channels * (TAPS // MOVED))[None, :], y.access)


def fprop(plan: Plan, tensors: ConvTensors, geometry: ConvGeometry, config: ConvConfig) -> None:
    filters = pack(plan, tensors.weight, 1, tensors.x[0].tf32).data
    _scatter(plan, tensors.x[0], filters, tensors, geometry.axes, config)
    fill_moments(plan, tensors)


def dgrad(plan: Plan, tensors: ConvTensors, geometry: ConvGeometry, config: ConvConfig) -> None:
    axes, filters = geometry.axes, pack(plan, tensors.weight.transpose(0, 1), 1, tensors.dy.tf32).data
    if any(axis.output_size * axis.taps < axis.size for axis in axes):
        phases = tuple(tuple(range(axis.taps)) for axis in axes)
        reach = ReachedPhases(tuple(axis.stride for axis in axes), phases)
        end = [axis.output_size * axis.stride for axis in axes]
        fill_unreached(plan, tensors.result, tensors.epilogues, reach, end)
    _scatter(plan, tensors.dy, filters, tensors, axes, config)


def _scatter(
    plan: Plan,
    source: Operand,
    filters: torch.Tensor,
    tensors: ConvTensors,
    axes: Sequence[Axis],
    config: ConvConfig,
) -> None:
    """Launch the GEMM. `axes` are the result's, and the packed `filters` end with the source's channels."""
    y, epilogues, filters = tensors.result, tensors.epilogues, filters.flatten(0, 4)
    x = source.in_vectors(plan)
    _, taps, stride, *_ = zip(*axes, strict=True)
    rows, depth = x.data.numel() // x.data.shape[1], x.data.shape[1]
    corners, access, moved_taps = _plan_store(y, axes, config.block_n)
    (count, padded_depth), (step, _) = filters.shape, significant_strides(filters)
    index = index_dtype(x.data, filters, y, *tensors_in(epilogues))
    channels_inner, vector = access_of(y).channels_inner, math.gcd(padded_depth, VECTOR_BYTES // y.itemsize)
    block = Blocks(index, config.block_m, config.block_n, config.block_k, "tf32" if source.tf32 else "ieee")
    plan.launch(
        pointwise_kernel,
        count_tiles(rows, count, block),
        x,
        filters,
        strided(corners, access)._replace(data=y),
        chain_of(epilogues),
        encode([y.shape[1], depth, padded_depth, step, *significant_strides(y)[2:]]),
        COLUMNS=_Columns(taps, stride, channels_inner, moved_taps, vector),
        BLOCK=block,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )


def _plan_store(y: torch.Tensor, axes: Sequence[Axis], block_n: int) -> tuple[torch.Tensor, Access, int]:
    """Return the view of `y` that a stored tile's rows index, its access, and how many taps move to M."""
    t, h, w = (slice(0, (axis.output_size - 1) * axis.stride + 1, axis.stride) for axis in axes)
    corners, w_axis, whole = y[:, :, t, h, w], axes[2], access_of(y)
    if all(axis.taps == 1 for axis in axes):
        return corners, flat_access_of(corners), 1
    if whole.channels_inner:
        return corners, whole, 1
    if w_axis.taps == w_axis.stride and block_n % w_axis.taps == 0:
        rows = y[:, :, t, h, : w_axis.output_size * w_axis.taps]
        vector = VECTOR_BYTES // y.element_size()
        common = math.gcd(vector, rows.shape[4], *significant_strides(y)[:4])
        is_aligned = common == vector and y.stride(4) == 1 and y.data_ptr() % VECTOR_BYTES == 0
        return rows, Access(False, vector, by_row=True) if is_aligned else Access(False, 1), w_axis.taps
    return corners, Access(w_axis.taps > 1, 1), 1  # A window's taps along w are adjacent columns.
