"""The input and its coordinate channels, written in one pass."""

import torch
import triton
import triton.language as tl

from voxkern.geometry.coords import Coords
from voxkern.geometry.window import next_power_of_two
from voxkern.kernels.coords.zones import Extent, axis_ends, extent_of, fraction
from voxkern.kernels.indexing import index_dtype, position_of
from voxkern.kernels.strided import Strided, access_of, load_rows, locate_tile, rows_of, store_tile, strided
from voxkern.kernels.tiling import blocks_for, count_tiles, new_accumulator, program_number, program_tile
from voxkern.runtime.plan import Plan

_TILE_ELEMENTS = 4096
_MAX_TILE_ROWS = 1024
_MAX_TILE_CHANNELS = 64
_NCDHW_TILE_CHANNELS = 4  # Channels that lie apart gain nothing from sharing a tile.


@triton.jit
def add_coords_kernel(
    x: Strided,
    extent: Extent,
    y: Strided,
    radius_center: tl.float64,
    FIRST_COORDINATE: tl.constexpr,
    CHANNELS: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Write a tile of positions by channels: those of `x`, then RANK coordinates, then any radius."""
    DTYPE: tl.constexpr = tl.float64 if y.data.dtype.element_ty == tl.float64 else tl.float32
    volume = rows_of(y, BLOCK.index)
    row, channel = program_tile(first_program, CHANNELS, BLOCK)

    tile = tl.full((BLOCK.m, BLOCK.n), 0.0, y.data.dtype.element_ty)
    if FIRST_COORDINATE > 0:
        tile = load_rows(x, row, channel, channel < FIRST_COORDINATE)
    channel_tile = program_number(first_program, BLOCK.index) % ((CHANNELS + BLOCK.n - 1) // BLOCK.n)
    if (channel_tile + 1) * BLOCK.n > FIRST_COORDINATE:
        at = position_of(row, volume)
        place, size = (at.t, at.h, at.w), (volume.t, volume.h, volume.w)
        squares = new_accumulator(y.data, BLOCK.m, 1)
        for j in tl.static_range(RANK):
            length = size[3 - RANK + j]
            middle, half = axis_ends(extent, at.sample, j, DTYPE)
            coordinate = middle + half * fraction(2 * place[3 - RANK + j] - (length - 1), length, DTYPE)
            tile = tl.where((channel == FIRST_COORDINATE + j)[None, :], coordinate.to(tile.dtype), tile)
            distance = coordinate - radius_center.to(DTYPE)
            squares += distance * distance
        if CHANNELS > FIRST_COORDINATE + RANK:
            radius = tl.sqrt(squares) if tl.float64 == DTYPE else tl.sqrt_rn(squares)
            tile = tl.where((channel == CHANNELS - 1)[None, :], radius.to(tile.dtype), tile)
    offset, is_row = locate_tile(y, row, channel, volume)
    store_tile(y.data, offset, tile, is_row & (channel < CHANNELS)[None, :], y.access)


def add_coords(
    plan: Plan, input: torch.Tensor | None, extent: torch.Tensor | None, output: torch.Tensor, coords: Coords
) -> None:
    """Fill `output`, whose last channels are the coordinates. With no input, it may omit the first ones."""
    batch, channels, *size = output.shape
    source = output if input is None or not input.numel() else input  # A stand-in is never read.
    widest = _MAX_TILE_CHANNELS if access_of(output).channels_inner else _NCDHW_TILE_CHANNELS
    index = index_dtype(output, source, counts=[2 * max(size), 6 * batch])
    elements = min(_TILE_ELEMENTS, _MAX_TILE_ROWS * next_power_of_two(channels))
    block = blocks_for(index, elements, channels, widest)
    plan.launch(
        add_coords_kernel,
        count_tiles(output.numel() // channels, channels, block),
        strided(source),
        extent_of(extent),
        strided(output),
        coords.radius_center,
        FIRST_COORDINATE=channels - coords.channels,
        CHANNELS=channels,
        RANK=coords.rank,
        BLOCK=block,
    )
