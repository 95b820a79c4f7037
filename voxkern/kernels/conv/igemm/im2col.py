"""im2col along w, for an input of very few channels: the taps along w become channels.

    packed[n, t, h, o, k * C + c] = padded[n, c, t, h, o * stride + k * dilation]

One or three channels give a main loop no vectors to load, whereas a row of a window does. For a patch
embedding the copy is the size of the input, or is a view of it.
"""

import torch
import triton
import triton.language as tl

from voxkern.geometry.window import Axis
from voxkern.kernels.conv.window import sliding_of, source_index
from voxkern.kernels.indexing import decode, encode, in_range, index_dtype, split_rows
from voxkern.kernels.pack import Packed, pack, round_to_tf32
from voxkern.kernels.strided import Access, Strided, load_tile, strided
from voxkern.kernels.tiling import blocks_for, count_tiles, program_tile
from voxkern.kernels.vectors import padded_channels
from voxkern.runtime.plan import Plan

_TILE_ELEMENTS = 4096
_MAX_TILE_COLUMNS = 32


@triton.jit
def unfold_kernel(
    source: Strided,
    packed: tl.tensor,
    sizes: tl.tuple,
    AXIS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PITCH: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Gather a tile whose rows are windows along w, and whose columns are (tap, channel) pairs."""
    total, frames, height, windows, width, before = decode(sizes, BLOCK.index)
    sample_step, channel_step, t_step, h_step, w_step = decode(source.strides, BLOCK.index)
    row, column = program_tile(first_program, PITCH, BLOCK)
    row, column = row[:, None], column[None, :]
    is_row = row < total

    sample, t, h, window = split_rows(row, frames, height, windows)
    w = source_index(window * AXIS.stride - before + column // CHANNELS * AXIS.dilation, width, AXIS)
    offset = sample * sample_step + t * t_step + h * h_step + column % CHANNELS * channel_step + w * w_step
    is_data = is_row & (column < AXIS.taps * CHANNELS) & in_range(w, width)
    tile = load_tile(source.data, offset, is_data, source.access)  # A thread divides once for a whole window.
    if TF32:
        tile = round_to_tf32(tile)
    tl.store(packed + (row * PITCH + column), tile, is_row & (column < PITCH))


def im2col(plan: Plan, source: torch.Tensor, axis: Axis, padding_mode: str, tf32: bool) -> Packed:
    """Return `source`, packed with the taps of `axis`, which is w, as its channels."""
    batch, channels, frames, height, _ = source.shape
    windows, columns = axis.output_size, axis.taps * channels
    are_patches = axis.span == axis.taps == axis.stride and axis.before == 0
    are_patches &= windows * axis.taps <= axis.size
    if are_patches and (channels == 1 or source.stride(4) == channels * source.stride(1)):
        patches = source[..., : windows * axis.taps].unflatten(4, (windows, axis.taps))
        return pack(plan, patches.movedim(5, 1).flatten(1, 2), 1, tf32)

    pitch = padded_channels(columns, source.dtype)
    packed = plan.empty(batch, frames, height, windows, 1, pitch, dtype=source.dtype)
    rows = packed.numel() // pitch
    index = index_dtype(source, packed, counts=[axis.padded_size])
    block = blocks_for(index, _TILE_ELEMENTS, pitch, _MAX_TILE_COLUMNS)
    plan.launch(
        unfold_kernel,
        count_tiles(rows, pitch, block),
        strided(source, Access(False, 1)),
        packed,
        encode((rows, frames, height, windows, axis.size, axis.before)),
        AXIS=sliding_of(axis, padding_mode),
        CHANNELS=channels,
        PITCH=pitch,
        TF32=tf32,
        BLOCK=block,
    )
    return Packed(packed, pitch, "tf32" if tf32 else "ieee", columns)
