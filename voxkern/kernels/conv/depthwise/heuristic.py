"""The depthwise kernels' default configs and their neighbours. They follow register counts, not timings.

A thread holds one segment for a few neighbouring groups, which are its vector. So a tile has as many elements
as a program has threads, times that vector.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias, TypeVar

import torch

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import Axis, ceil_div
from voxkern.kernels.conv.config import block_for
from voxkern.kernels.conv.depthwise.config import DepthwiseConfig, DepthwiseGradientConfig
from voxkern.kernels.conv.problem import diagonal_accumulators
from voxkern.runtime.device import Gpu

_Config: TypeAlias = DepthwiseConfig | DepthwiseGradientConfig
_Either = TypeVar("_Either", DepthwiseConfig, DepthwiseGradientConfig)

_WARPS = 4
_LENGTHS = (8, 4, 2, 1)
# So many of a thread's 255 registers hold sums and operands. The rest hold addresses, masks and loads.
_FPROP_REGISTERS, _WGRAD_REGISTERS = 140, 174
_MAX_RESIDENT = 6  # Programs on an SM at once.
_MAX_TIME_TAPS = 7
_MAX_PIECE_WEIGHTS = 49  # This counts the weights of every time tap.
_MAX_WGRAD_PIECES = 3
_MAX_CHUNKS = 256
_WGRAD_PROGRAMS_PER_SM = 6  # This makes whole waves, whether two or three are resident.


def fprop_config(geometry: ConvGeometry, dtype: torch.dtype, gpu: Gpu) -> DepthwiseConfig:
    """Return the default of fprop, or of dgrad if `geometry` is that of its largest phase."""
    time, _, w = geometry.axes
    accumulators = _accumulators(time)
    taps = w.taps if accumulators * w.taps <= _MAX_PIECE_WEIGHTS else 1

    length = _longest(w, [n for n in _LENGTHS if _registers(geometry, n, taps) <= _FPROP_REGISTERS])
    block_m, block_n = _tile(geometry, dtype, gpu)
    config = DepthwiseConfig(block_m, block_n, _WARPS, accumulators > 1, 1, taps > 1, length)
    return divided(config, geometry, gpu)


def wgrad_config(geometry: ConvGeometry, dtype: torch.dtype, gpu: Gpu) -> DepthwiseGradientConfig:
    time, h, w = geometry.axes
    accumulators = _accumulators(time)
    # Even with one accumulator, a tap takes an input's registers beside those of its sum.
    row_pieces = ceil_div(w.taps, _MAX_PIECE_WEIGHTS // max(accumulators, 2))
    taps = ceil_div(w.taps, row_pieces)
    pieces = (time.stride if accumulators > 1 else time.taps) * h.taps * row_pieces

    def fits(length: int, pieces: int) -> bool:
        sums = 2 * accumulators * (pieces * taps + length)
        return sums + pieces * _input_registers(geometry, length, taps) <= _WGRAD_REGISTERS

    length = _longest(w, [length for length in _LENGTHS if fits(length, 1)])
    tap_tiles = ceil_div(pieces, max(sum(fits(length, more + 1) for more in range(_MAX_WGRAD_PIECES)), 1))
    block_m, block_n = _tile(geometry, dtype, gpu)
    tiles = tap_tiles * ceil_div(geometry.groups, block_n) * geometry.in_channels * geometry.out_channels
    splits = max(_WGRAD_PROGRAMS_PER_SM * gpu.sm_count // tiles, 1)
    taps *= ceil_div(pieces, tap_tiles)
    config = DepthwiseGradientConfig(block_m, block_n, _WARPS, accumulators > 1, 1, taps, splits, length)
    return divided(config, geometry, gpu)


def divided(config: _Either, geometry: ConvGeometry, gpu: Gpu) -> _Either:
    """Return the config, with the length of a depth loop that suits its tiles at this size."""
    time, _, w = geometry.axes
    row_tiles = _row_tiles(geometry, config.block_w, config.block_m)
    if isinstance(config, DepthwiseGradientConfig):
        return replace(config, frames=_chunk_frames(row_tiles, time, 1, config.splits))
    programs = row_tiles * ceil_div(geometry.groups, config.block_n) * geometry.out_channels
    # An SM holds two of the largest programs. It needs more of the smaller ones to hide their loads' latency.
    registers = _registers(geometry, config.block_w, w.taps if config.unroll else 1)
    pairs = min(_FPROP_REGISTERS // registers, _MAX_RESIDENT // 2)
    frames = _chunk_frames(programs, time, _accumulators(time) - 0.5, 2 * gpu.sm_count, pairs)
    return replace(config, frames=frames)


def _registers(geometry: ConvGeometry, length: int, taps: int) -> int:
    """Return the registers that an fprop thread needs for its sums and its inputs."""
    return 2 * _accumulators(geometry.axes[0]) * length + _input_registers(geometry, length, taps)


def _accumulators(time: Axis) -> int:
    return diagonal_accumulators(time, True) if time.taps <= _MAX_TIME_TAPS and time.output_size > 1 else 1


def _input_registers(geometry: ConvGeometry, length: int, taps: int) -> int:
    """Return the registers of a segment's inputs. Where padding copies, each also needs an address."""
    w = geometry.axes[2]
    inputs = min(length * taps, (length - 1) * w.stride + (taps - 1) * w.dilation + 1)
    return inputs * (2 if geometry.padding_mode == "zeros" else 4)


def _longest(w: Axis, lengths: list[int]) -> int:
    return max((length for length in lengths if length <= w.output_size), default=1)


def _tile(geometry: ConvGeometry, dtype: torch.dtype, gpu: Gpu) -> tuple[int, int]:
    """Return (block_m, block_n). A row has 64 bytes of groups, or 32 if that pads much less.

    Fewer bytes would waste sectors.
    """
    threads, vector = _WARPS * (32 if gpu.is_nvidia else 64), 1 if dtype == torch.float64 else 2
    block_n = block_for(geometry.groups, 64 // dtype.itemsize)
    return threads * vector // block_n, block_n


def _row_tiles(geometry: ConvGeometry, length: int, block_m: int) -> int:
    _, h, w = geometry.axes
    return ceil_div(geometry.batch * h.output_size * ceil_div(w.output_size, length), block_m)


def _chunk_frames(tiles: int, time: Axis, overhead: float, slots: int, min_waves: int = 1) -> int:
    """Return the loop length that finishes soonest, if `slots` run at once and each adds some frames."""
    frames = time.output_size

    def duration(length: int) -> float:
        return max(ceil_div(tiles * ceil_div(frames, length), slots), min_waves) * (length + overhead)

    return min((ceil_div(frames, chunks) for chunks in range(1, min(frames, _MAX_CHUNKS) + 1)), key=duration)


def candidates(default: _Config, geometry: ConvGeometry) -> list[_Config]:
    block_m, block_n, length = default.block_m, default.block_n, default.block_w
    tried = [
        default,
        replace(default, block_m=2 * block_m, num_warps=2 * default.num_warps),
        replace(default, block_w=ceil_div(length, 2)),  # More programs are resident.
        replace(default, block_m=2 * block_m, block_w=ceil_div(length, 2)),  # The loads are wider.
    ]
    if 2 * length <= geometry.axes[2].output_size:
        tried.append(replace(default, block_m=block_m // 2, block_w=2 * length))
    if block_n < geometry.groups:
        tried.append(replace(default, block_m=block_m // 2, block_n=2 * block_n))
    tried += _schedules(default, geometry)
    return [config for config in dict.fromkeys(tried) if 1 <= config.block_m <= 512]


def _schedules(base: _Config, geometry: ConvGeometry) -> Iterator[_Config]:
    if isinstance(base, DepthwiseConfig):
        yield replace(base, block_m=2 * base.block_m)
        for frames in ceil_div(base.frames, 4), ceil_div(base.frames, 2), 2 * base.frames:
            yield replace(base, frames=min(frames, geometry.axes[0].output_size))
        return
    if (row_taps := geometry.axes[2].taps) < base.taps:
        yield replace(base, taps=row_taps, splits=ceil_div(base.splits * row_taps, base.taps))
    for splits in ceil_div(base.splits, 2), 2 * base.splits:
        yield replace(base, splits=splits)
