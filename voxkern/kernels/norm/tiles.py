"""How the norm kernels walk a volume. A tile is [rows, channels].

Rows are the positions of one sample where each sample has statistics of its own, and else those of the whole
batch. A program takes one block of channels, and a span: every `spans`-th tile of those rows.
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

_LEAST_RUN_BYTES = 64  # of a tile in memory, which is what DRAM moves at once
_MOST_CHANNELS, _LEAST_POSITIONS = 64, 128  # of a tile, by which of them are neighbours in memory
_MOST_RMS_CHANNELS = 4096  # of a channels-last tile. More would spill
_MOST_RMS_RUNS = 512  # of a contiguous one. Twice as many channels get half a run each
_MOST_WARPS = 16


class Tile(Constant):
    index: tl.dtype
    accumulator: tl.dtype
    rows: int
    columns: int
    channels: int  # of the volume
    by_sample: bool


class Volume(NamedTuple):
    data: tl.tensor
    strides: tl.tuple  # of a sample, a channel and a position; encoded
    access: tl.constexpr


class Span(NamedTuple):
    sample: tl.tensor  # 0 if the rows are the batch's
    number: tl.tensor
    spans: tl.tensor
    steps: tl.tensor
    rows: tl.tensor
    positions: tl.tensor  # of a sample


def as_volume(plan: Plan, tensor: torch.Tensor | None) -> Volume | None:
    """It is copied only if its positions are not evenly spaced, as in a crop."""
    if tensor is None:
        return None
    batch, channels = tensor.shape[:2]
    if tensor.stride(1) == 1:
        flat = plan.reshape(tensor.movedim(1, -1), batch, -1, channels).movedim(-1, 1)
    else:
        flat = plan.reshape(tensor, batch, channels, -1)
    return Volume(flat, encode(significant_strides(flat)), tl.constexpr(access_of(flat[:, :, None, None])))


class Walk:
    """The launches over one norm's volumes. The first of those decides the tile's shape."""

    def __init__(
        self, plan: Plan, geometry: NormGeometry, config: NormConfig, *volumes: Volume | None
    ) -> None:
        assert volumes[0] is not None
        input, access, channels = volumes[0].data, volumes[0].access.value, geometry.channels
        rows, columns, self._warps = _tile_shape(geometry, config, access, input.element_size())
        by_sample = geometry.kind == "group"
        self._samples = geometry.shape[0] if by_sample else 1
        count = geometry.shape[0] // self._samples * geometry.positions
        self._blocks = self._samples * ceil_div(channels, columns)
        programs = config.programs * config.num_warps // self._warps
        self._spans = max(min(programs // self._blocks, ceil_div(count, rows)), 1)
        self._sizes = encode([self._spans, count, geometry.positions])
        index = index_dtype(*(one.data for one in volumes if one), counts=[3 * self._blocks * columns])
        accumulator = tl.float64 if input.dtype == torch.float64 else tl.float32
        self._tile = Tile(index, accumulator, rows, columns, channels, by_sample)
        self._plan, self._partials_dtype = plan, torch.promote_types(input.dtype, torch.float32)

    def new_partials(self, count: int) -> torch.Tensor:
        """[samples, C, spans, count]"""
        return self._plan.empty(
            self._samples, self._tile.channels, self._spans, count, dtype=self._partials_dtype
        )

    def launch(self, kernel: triton.JITFunction, *arguments: object) -> None:
        programs = self._blocks * self._spans
        self._plan.launch(kernel, programs, *arguments, self._sizes, TILE=self._tile, num_warps=self._warps)


def _tile_shape(
    geometry: NormGeometry, config: NormConfig, access: Access, itemsize: int
) -> tuple[int, int, int]:
    """Rows, columns and warps."""
    channels, warps, a_warp = geometry.channels, config.num_warps, 32 * config.block_entries
    divisor, whole, least = channels & -channels, next_power_of_two(channels), _LEAST_RUN_BYTES // itemsize
    if geometry.kind == "rms":  # it sums across the tile, so that should hold every channel
        columns = min(whole, _MOST_RMS_CHANNELS if access.channels_inner else 2 * _MOST_RMS_RUNS)
        rows = 1 if access.channels_inner else least // ceil_div(columns, _MOST_RMS_RUNS)
        warps = max(warps, min(rows * columns // a_warp, _MOST_WARPS))
    elif access.channels_inner:
        columns = min(divisor if divisor >= least else whole, _MOST_CHANNELS)
    else:
        columns = min(divisor, max(warps * a_warp // _LEAST_POSITIONS, 1))
    return max(warps * a_warp // columns, 1), columns, warps


@triton.jit
def take_span(sizes: tl.tuple, TILE: tl.constexpr, first_program: tl.tensor | None) -> tl.tuple:
    """This program's span, and its channels."""
    spans, rows, positions = decode(sizes, TILE.index)
    channel, rest = take_block(program_number(first_program, TILE.index), TILE.channels, TILE.columns)
    number = rest % spans
    steps = tl.cdiv(tl.cdiv(rows, TILE.rows) - number, spans)
    return Span(rest // spans, number, spans, steps, rows, positions), channel


@triton.jit
def zero_tile(TILE: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = TILE.rows
    COLUMNS: tl.constexpr = TILE.columns
    return tl.zeros((ROWS, COLUMNS), TILE.accumulator)


@triton.jit
def rows_at(span: Span, step: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return (span.number + step * span.spans) * TILE.rows + tl.arange(0, TILE.rows)


@triton.jit
def _locate(volume: Volume, span: Span, row: tl.tensor, channel: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    ACCESS: tl.constexpr = volume.access
    sample_step, channel_step, position_step = decode(volume.strides, TILE.index)
    rows, positions = span.rows, span.positions
    if ACCESS.run > 1 and not ACCESS.channels_inner:
        rows, positions = aligned(rows, ACCESS), aligned(positions, ACCESS)
    if TILE.by_sample:
        sample, position = span.sample, row
    else:
        sample, position = row // positions, row % positions
    if ACCESS.run == 1 or ACCESS.channels_inner:
        position *= aligned(position_step, ACCESS)
    column = channel
    if ACCESS.run == 1 or not ACCESS.channels_inner:
        column *= aligned(channel_step, ACCESS)
    offset = (sample * aligned(sample_step, ACCESS) + position)[:, None] + column[None, :]
    mask = (row < rows)[:, None]
    if TILE.channels % TILE.columns != 0:
        mask &= (channel < TILE.channels)[None, :]
    return offset, tl.broadcast_to(mask, offset.shape)


@triton.jit
def load(volume: Volume, span: Span, row: tl.tensor, channel: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """With 0 for what does not exist."""
    offset, mask = _locate(volume, span, row, channel, TILE)
    return load_tile(volume.data, offset, mask, volume.access).to(TILE.accumulator)


@triton.jit
def store(
    volume: Volume, tile: tl.tensor, span: Span, row: tl.tensor, channel: tl.tensor, TILE: tl.constexpr
) -> None:
    offset, mask = _locate(volume, span, row, channel, TILE)
    store_tile(volume.data, offset, tile, mask, volume.access)


@triton.jit
def store_partials(
    partials: tl.tensor, values: tl.tuple, span: Span, channel: tl.tensor, TILE: tl.constexpr
) -> None:
    """Each of `values` has an entry for each channel."""
    place = ((span.sample * TILE.channels + channel) * span.spans + span.number) * len(values)
    for AT in tl.static_range(len(values)):
        tl.store(partials + place + AT, values[AT], channel < TILE.channels)
