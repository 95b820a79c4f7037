"""How the norm kernels divide a volume into [rows, channels] tiles, and the tiles among programs.

Rows are the positions of one sample if each sample has its own statistics, and otherwise of the whole batch.
A program takes one block of channels and one split of the rows: every `splits`-th tile.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.geometry.norm import NormGeometry
from voxkern.geometry.window import ceil_div, next_power_of_two
from voxkern.kernels.constant import Constant
from voxkern.kernels.indexing import decode, encode, index_dtype
from voxkern.kernels.norm.config import NormConfig
from voxkern.kernels.strided import Access, access_of, aligned, load_tile, significant_strides, store_tile
from voxkern.kernels.tiling import program_number, take_block
from voxkern.runtime.plan import Plan

_MIN_SEGMENT_BYTES = 64  # a tile's contiguous segments should be as long as one DRAM access
_MAX_CHANNELS, _MIN_POSITIONS = 64, 128  # limits for channels-last and for NCDHW tiles, respectively
_MAX_RMS_CHANNELS = 4096  # per channels-last tile; more would spill
_MAX_RMS_SEGMENTS = 512  # per NCDHW tile; twice as many channels get half a segment each
_MAX_WARPS = 16


class NormTile(Constant):
    index: tl.dtype
    accumulator: tl.dtype
    rows: int
    columns: int
    channels: int  # in the whole volume
    by_sample: bool


class FlatVolume(NamedTuple):
    data: tl.tensor
    strides: tl.tuple  # (sample, channel, position); encoded
    access: tl.constexpr


class Split(NamedTuple):
    sample: tl.tensor  # 0 if the rows cover the whole batch
    id: tl.tensor
    splits: tl.tensor
    steps: tl.tensor
    rows: tl.tensor
    positions: tl.tensor  # per sample


def flatten(plan: Plan, tensor: torch.Tensor | None) -> FlatVolume | None:
    """View a tensor as (sample, channel, position). Unevenly spaced positions, as in a crop, need a copy."""
    if tensor is None:
        return None
    batch, channels = tensor.shape[:2]
    if tensor.stride(1) == 1:
        flat = plan.reshape(tensor.movedim(1, -1), batch, -1, channels).movedim(-1, 1)
    else:
        flat = plan.reshape(tensor, batch, channels, -1)
    return FlatVolume(
        flat, encode(significant_strides(flat)), tl.constexpr(access_of(flat[:, :, None, None]))
    )


class NormLauncher:
    """The grid and tile shape that one norm's launches share. The first volume's layout decides them."""

    def __init__(
        self, plan: Plan, geometry: NormGeometry, config: NormConfig, *volumes: FlatVolume | None
    ) -> None:
        assert volumes[0] is not None
        input, access, channels = volumes[0].data, volumes[0].access.value, geometry.channels
        rows, columns, self._warps = _tile_shape(geometry, config, access, input.element_size())
        by_sample = geometry.kind == "group"
        self._samples = geometry.shape[0] if by_sample else 1
        count = geometry.shape[0] // self._samples * geometry.positions
        self._blocks = self._samples * ceil_div(channels, columns)
        programs = config.programs * config.num_warps // self._warps
        self._splits = max(min(programs // self._blocks, ceil_div(count, rows)), 1)
        self._sizes = encode([self._splits, count, geometry.positions])
        index = index_dtype(
            *(volume.data for volume in volumes if volume), counts=[3 * self._blocks * columns]
        )
        accumulator = tl.float64 if input.dtype == torch.float64 else tl.float32
        self._tile = NormTile(index, accumulator, rows, columns, channels, by_sample)
        self._plan, self._dtype = plan, torch.promote_types(input.dtype, torch.float32)

    def new_partials(self, count: int) -> torch.Tensor:
        """Allocate partials [samples, C, splits, count]."""
        return self._plan.empty(self._samples, self._tile.channels, self._splits, count, dtype=self._dtype)

    def launch(self, kernel: triton.JITFunction, *arguments: object) -> None:
        programs = self._blocks * self._splits
        self._plan.launch(kernel, programs, *arguments, self._sizes, TILE=self._tile, num_warps=self._warps)


def _tile_shape(
    geometry: NormGeometry, config: NormConfig, access: Access, itemsize: int
) -> tuple[int, int, int]:
    """Return the tile's rows and columns, and the number of warps."""
    channels, warps, per_warp = geometry.channels, config.num_warps, 32 * config.block_entries
    divisor, padded, segment = (
        channels & -channels,
        next_power_of_two(channels),
        _MIN_SEGMENT_BYTES // itemsize,
    )
    if geometry.kind == "rms":  # RMS reduces over channels, so a tile should hold them all
        columns = min(padded, _MAX_RMS_CHANNELS if access.channels_inner else 2 * _MAX_RMS_SEGMENTS)
        rows = 1 if access.channels_inner else segment // ceil_div(columns, _MAX_RMS_SEGMENTS)
        warps = max(warps, min(rows * columns // per_warp, _MAX_WARPS))
    elif access.channels_inner:
        columns = min(divisor if divisor >= segment else padded, _MAX_CHANNELS)
    else:
        columns = min(divisor, max(warps * per_warp // _MIN_POSITIONS, 1))
    return max(warps * per_warp // columns, 1), columns, warps


@triton.jit
def program_split(sizes: tl.tuple, TILE: tl.constexpr, first_program: tl.tensor | None) -> tl.tuple:
    """Return this program's split of the rows, and its channel indices."""
    splits, rows, positions = decode(sizes, TILE.index)
    channel, rest = take_block(program_number(first_program, TILE.index), TILE.channels, TILE.columns)
    id = rest % splits
    steps = tl.cdiv(tl.cdiv(rows, TILE.rows) - id, splits)
    return Split(rest // splits, id, splits, steps, rows, positions), channel


@triton.jit
def zero_tile(TILE: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = TILE.rows
    COLUMNS: tl.constexpr = TILE.columns
    return tl.zeros((ROWS, COLUMNS), TILE.accumulator)


@triton.jit
def rows_at(split: Split, step: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return (split.id + step * split.splits) * TILE.rows + tl.arange(0, TILE.rows)


@triton.jit
def _locate(
    volume: FlatVolume, split: Split, row: tl.tensor, channel: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    ACCESS: tl.constexpr = volume.access
    sample_step, channel_step, position_step = decode(volume.strides, TILE.index)
    rows, positions = split.rows, split.positions
    if ACCESS.vector > 1 and not ACCESS.channels_inner:
        rows, positions = aligned(rows, ACCESS), aligned(positions, ACCESS)
    if TILE.by_sample:
        sample, position = split.sample, row
    else:
        sample, position = row // positions, row % positions
    if ACCESS.vector == 1 or ACCESS.channels_inner:
        position *= aligned(position_step, ACCESS)
    column = channel
    if ACCESS.vector == 1 or not ACCESS.channels_inner:
        column *= aligned(channel_step, ACCESS)
    offset = (sample * aligned(sample_step, ACCESS) + position)[:, None] + column[None, :]
    mask = (row < rows)[:, None]
    if TILE.channels % TILE.columns != 0:
        mask &= (channel < TILE.channels)[None, :]
    return offset, tl.broadcast_to(mask, offset.shape)


@triton.jit
def load(
    volume: FlatVolume, split: Split, row: tl.tensor, channel: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Load a tile in the accumulator dtype, with 0 for elements out of bounds."""
    offset, mask = _locate(volume, split, row, channel, TILE)
    return load_tile(volume.data, offset, mask, volume.access).to(TILE.accumulator)


@triton.jit
def store(
    volume: FlatVolume, tile: tl.tensor, split: Split, row: tl.tensor, channel: tl.tensor, TILE: tl.constexpr
) -> None:
    offset, mask = _locate(volume, split, row, channel, TILE)
    store_tile(volume.data, offset, tile, mask, volume.access)


@triton.jit
def store_partials(
    partials: tl.tensor, values: tl.tuple, split: Split, channel: tl.tensor, TILE: tl.constexpr
) -> None:
    """Store this program's partials. Each of `values` has one element per channel."""
    offset = ((split.sample * TILE.channels + channel) * split.splits + split.id) * len(values)
    for K in tl.static_range(len(values)):
        tl.store(partials + offset + K, values[K], channel < TILE.channels)
