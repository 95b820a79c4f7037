"""The filters, packed as shared memory holds them, so that a kernel copies them with no address arithmetic.

    wide      [filter block, time tap, chunk, h tap, w tap, k, filter, 16 channels]
    narrow    [filter block, chunk, h tap, w tap, k, time tap from last to first, filter, 16 channels]

The last axes are one wgmma's B, in rows of 32 bytes with wgmma's swizzle. An accumulator gives a lane two of
every eight columns, so the filters are permuted such that those columns are neighbouring filters. A thread
then stores 16 bytes straight from its registers.
"""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from voxkern.geometry.window import next_power_of_two
from voxkern.kernels.conv.sm90 import ptx
from voxkern.kernels.conv.sm90.layer import Layer
from voxkern.kernels.conv.sm90.tile import Tile
from voxkern.kernels.indexing import decode, encode, index_dtype
from voxkern.kernels.tiling import program_number
from voxkern.runtime.plan import Plan

_BLOCK_FILTERS = tl.constexpr(8)
_COPY_BYTES = tl.constexpr(256 * 16)  # One cp.async of each of a program's threads.


@triton.jit
def pack_filters_kernel(
    weight: tl.tensor,
    packed: tl.tensor,
    strides: tl.tuple,
    REVERSE: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Pack a [taps, filters, 16 channels] block, which covers whole sectors of a weight in any layout."""
    TAPS: tl.constexpr = 9 * TILE.t.taps
    K_STEPS: tl.constexpr = TILE.chunk // 16
    filter_step, channel_step, t_step, h_step, w_step = decode(strides, INDEX)
    program = program_number(first_program, INDEX)
    k, filter_block = program % (TILE.chunks * K_STEPS), program // (TILE.chunks * K_STEPS)
    tap = tl.arange(0, BLOCK_TAPS)[:, None, None].to(INDEX)
    f = filter_block * _BLOCK_FILTERS + tl.arange(0, _BLOCK_FILTERS)[None, :, None]
    c = tl.arange(0, 16)[None, None, :]
    source = TAPS - 1 - tap if REVERSE else tap
    offset = source // 9 * t_step + source // 3 % 3 * h_step + source % 3 * w_step
    values = tl.load(weight + (offset + f * filter_step + (k * 16 + c) * channel_step), tap < TAPS)

    lane, element = f // TILE.vector % 4, f % TILE.vector
    column = f % TILE.filters - lane * TILE.vector - element + element // 2 * 8 + lane * 2 + element % 2
    step = f // TILE.filters * TILE.steps + k // K_STEPS
    if TILE.n == TILE.filters:
        step += tap // 9 * TILE.chunks
    else:
        column += (2 - tap // 9) * TILE.filters
    row = ((step * 9 + tap % 9) * K_STEPS + k % K_STEPS) * TILE.n + column
    tl.store(packed + (row * 16 + (c // 8 ^ column // 4 % 2) * 8 + c % 8), values, tap < TAPS)


def pack_filters(plan: Plan, weight: torch.Tensor, layer: Layer, tile: Tile, is_dgrad: bool) -> torch.Tensor:
    weight = weight.transpose(0, 1) if is_dgrad else weight
    weight = weight.transpose(2, 3) if layer.is_2d else weight
    packed = plan.empty(weight.numel(), dtype=weight.dtype)
    programs = layer.filters // _BLOCK_FILTERS.value * layer.channels // 16
    constants = is_dgrad, next_power_of_two(9 * tile.t.taps), tile, index_dtype(weight)
    plan.launch(
        pack_filters_kernel, programs, weight, packed, encode(weight.stride()), *constants, num_warps=8
    )
    return packed


@gluon.jit
def copy_filters(
    target: tl.tensor,
    source: tl.tensor,
    mask: tl.tensor,
    BYTES: tl.constexpr,
    PIECE: tl.constexpr = 0,
    PIECES: tl.constexpr = 1,
) -> None:
    """Start one of several equal pieces of a copy of packed filters, which the whole program shares."""
    COPIES: tl.constexpr = (BYTES + _COPY_BYTES - 1) // _COPY_BYTES
    start = ptx.thread_index() * 16
    for i in gl.static_range(PIECE * COPIES // PIECES, (PIECE + 1) * COPIES // PIECES):
        is_inside = mask if (i + 1) * _COPY_BYTES <= BYTES else mask & (start < BYTES % _COPY_BYTES)
        ptx.async_copy(
            target + start, i * _COPY_BYTES, source + start // 2 + i * _COPY_BYTES // 2, True, is_inside
        )


@gluon.jit
def load_filters(target: tl.tensor, source: tl.tensor, BYTES: tl.constexpr) -> None:
    """Copy filters that stay in shared memory, and wait until every warp's wgmma can read them."""
    copy_filters(target, source, True, BYTES)
    ptx.wait_for_copies()
    ptx.fence_async_proxy()
    ptx.barrier()
