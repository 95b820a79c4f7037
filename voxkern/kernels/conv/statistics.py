"""The moments of a convolution's output, taken from its tiles before they leave the registers.

The partials are those of `kernels/norm/moments.py`: one for what each program computes of each sample.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.geometry.activation import NO_ACTIVATION
from voxkern.geometry.norm import NormGeometry
from voxkern.geometry.window import ceil_div
from voxkern.kernels.conv.interface import ConvTensors
from voxkern.kernels.indexing import decode, encode
from voxkern.kernels.norm.config import NormConfig
from voxkern.kernels.norm.forward import compute_moments
from voxkern.kernels.norm.moments import merge_partials
from voxkern.portable.formats import accumulator_dtype
from voxkern.runtime.plan import Plan

_NORM_CONFIG = NormConfig(block_entries=16, num_warps=4, programs=1024)


class Partials(NamedTuple):
    data: tl.tensor  # In memory it is [sample, row tile, chunk of time, value, channel].
    sizes: tl.tuple  # A sample's rows and its row tiles, the chunks of time, and the batch; encoded.


def new_partials(plan: Plan, y: torch.Tensor, rows: int, block_m: int, chunks: int) -> Partials:
    """Return zeroed partials for a GEMM with `rows` rows. A sample may start within a tile."""
    batch, channels = y.shape[:2]
    tiles = ceil_div(rows // batch - 1, block_m) + 1
    data = plan.empty(batch, tiles * chunks, 3, channels, dtype=accumulator_dtype(y.dtype))
    plan.call(torch.Tensor.zero_, data)
    return Partials(data.permute(0, 3, 1, 2), encode([rows // batch, tiles, chunks, batch]))


def fill_moments(plan: Plan, tensors: ConvTensors, partials: torch.Tensor | None = None) -> None:
    """Fill the moments, if they are wanted. Without partials, this reads the result again."""
    moments, y = tensors.moments, tensors.result
    if moments is None:
        return
    if partials is None:
        by_channel = NormGeometry(tuple(y.shape), "group", y.shape[1], 0.0, NO_ACTIVATION)
        compute_moments(plan, y, moments, by_channel, _NORM_CONFIG)
    else:
        merge_partials(plan, partials, moments)


@triton.jit
def new_welford(zeros: tl.tensor) -> tl.tuple:
    """Return each row's count, and each element's mean and M2. Threads then meet only at a program's end."""
    return tl.zeros((zeros.shape[0], 1), zeros.dtype), zeros, zeros


@triton.jit
def update_welford(welford: tl.tuple, tile: tl.tensor, is_row: tl.tensor) -> tl.tuple:
    counts, means, m2 = welford
    counts += is_row.to(counts.dtype)
    delta = tl.where(is_row, tile.to(means.dtype) - means, 0)
    weight = 1 / tl.maximum(counts, 1)
    return counts, means + delta * weight, m2 + delta * (delta * (1 - weight))


@triton.jit
def store_welford(
    partials: Partials,
    welford: tl.tuple,
    samples: tl.tensor,
    channel: tl.tensor,
    is_channel: tl.tensor,
    row_tile: tl.tensor,
    chunk: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    counts, means, m2 = welford
    ROWS: tl.constexpr = means.shape[0]
    rows, row_tiles, chunks, batch = decode(partials.sizes, channel.dtype)
    for sample in range(row_tile * ROWS // rows, tl.minimum((row_tile * ROWS + ROWS - 1) // rows + 1, batch)):
        is_own = samples == sample
        count = tl.sum(tl.where(is_own, counts, 0))
        mean = tl.sum(tl.where(is_own, counts * means, 0), 0, keep_dims=True) / tl.maximum(count, 1)
        spread = tl.where(is_own, m2 + counts * (means - mean) * (means - mean), 0)
        part = (sample * row_tiles + row_tile - sample * rows // ROWS) * chunks + chunk
        place = partials.data + (part * 3 * CHANNELS + channel)
        tl.store(place, count, is_channel)
        tl.store(place + CHANNELS, mean, is_channel)
        tl.store(place + 2 * CHANNELS, tl.sum(spread, 0, keep_dims=True), is_channel)
