"""The depthwise kernels' default configs, from register counts and not from timings, and their neighbours.

A thread holds one run, of a few neighbouring groups: its vector. So a tile has as many entries as a program
has threads, times that vector.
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
_SEGMENT_LENGTHS = (8, 4, 2, 1)
# Of a thread's 255 registers, those for sums and operands. The rest hold addresses, masks and loads.
_FORWARD_REGISTERS, _GRADIENT_REGISTERS = 140, 174
_MOST_RESIDENT = 6  # programs on an SM at once
_MOST_TIME_TAPS = 7
_MOST_PIECE_WEIGHTS = 49  # with those of every time tap
_MOST_GRADIENT_LINES = 3
_MOST_WALKS = 256
_GRADIENT_PROGRAMS_PER_SM = 6  # whole waves, whether two or three are resident


def fprop_config(geometry: ConvGeometry, dtype: torch.dtype, gpu: Gpu) -> DepthwiseConfig:
    """For the input gradient, `geometry` is that of its largest phase."""
    time, _, line = geometry.axes
    accumulators = _accumulators(time)
    taps = line.taps if accumulators * line.taps <= _MOST_PIECE_WEIGHTS else 1

    segment = _longest(
        line,
        [
            segment
            for segment in _SEGMENT_LENGTHS
            if _registers(geometry, segment, taps) <= _FORWARD_REGISTERS
        ],
    )
    block_m, block_n = _tile(geometry, dtype, gpu)
    return divided(
        DepthwiseConfig(block_m, block_n, _WARPS, accumulators > 1, 1, taps > 1, segment), geometry, gpu
    )


def wgrad_config(geometry: ConvGeometry, dtype: torch.dtype, gpu: Gpu) -> DepthwiseGradientConfig:
    time, column, line = geometry.axes
    accumulators = _accumulators(time)
    # Even with one accumulator, a tap takes an entry's registers beside those of its sum.
    pieces_a_line = ceil_div(line.taps, _MOST_PIECE_WEIGHTS // max(accumulators, 2))
    taps = ceil_div(line.taps, pieces_a_line)
    pieces = (time.stride if accumulators > 1 else time.taps) * column.taps * pieces_a_line

    def fits(segment: int, pieces: int) -> bool:
        sums = 2 * accumulators * (pieces * taps + segment)
        return sums + pieces * _entry_registers(geometry, segment, taps) <= _GRADIENT_REGISTERS

    segment = _longest(line, [segment for segment in _SEGMENT_LENGTHS if fits(segment, 1)])
    tap_tiles = ceil_div(pieces, max(sum(fits(segment, more + 1) for more in range(_MOST_GRADIENT_LINES)), 1))
    block_m, block_n = _tile(geometry, dtype, gpu)
    tiles = tap_tiles * ceil_div(geometry.groups, block_n) * geometry.in_channels * geometry.out_channels
    splits = max(_GRADIENT_PROGRAMS_PER_SM * gpu.sm_count // tiles, 1)
    taps *= ceil_div(pieces, tap_tiles)
    config = DepthwiseGradientConfig(block_m, block_n, _WARPS, accumulators > 1, 1, taps, splits, segment)
    return divided(config, geometry, gpu)


def divided(config: _Either, geometry: ConvGeometry, gpu: Gpu) -> _Either:
    """The config, with the length of a walk that suits its tiles at this size."""
    time, _, line = geometry.axes
    row_tiles = _row_tiles(geometry, config.block_w, config.block_m)
    if isinstance(config, DepthwiseGradientConfig):
        return replace(config, frames=_walk_frames(row_tiles, time, 1, config.splits))
    programs = row_tiles * ceil_div(geometry.groups, config.block_n) * geometry.out_channels
    # An SM holds two of the largest programs. It needs more of the smaller ones to hide their loads' latency.
    registers = _registers(geometry, config.block_w, line.taps if config.unroll else 1)
    pairs = min(_FORWARD_REGISTERS // registers, _MOST_RESIDENT // 2)
    frames = _walk_frames(programs, time, _accumulators(time) - 0.5, 2 * gpu.sm_count, pairs)
    return replace(config, frames=frames)


def _registers(geometry: ConvGeometry, segment: int, taps: int) -> int:
    """A forward thread's, for its sums and its entries."""
    return 2 * _accumulators(geometry.axes[0]) * segment + _entry_registers(geometry, segment, taps)


def _accumulators(time: Axis) -> int:
    return diagonal_accumulators(time, True) if time.taps <= _MOST_TIME_TAPS and time.output_size > 1 else 1


def _entry_registers(geometry: ConvGeometry, segment: int, taps: int) -> int:
    """For the entries under a run. Where padding copies the input, each also has an address."""
    line = geometry.axes[2]
    entries = min(segment * taps, (segment - 1) * line.stride + (taps - 1) * line.dilation + 1)
    return entries * (2 if geometry.padding_mode == "zeros" else 4)


def _longest(line: Axis, segments: list[int]) -> int:
    return max((segment for segment in segments if segment <= line.output_size), default=1)


def _tile(geometry: ConvGeometry, dtype: torch.dtype, gpu: Gpu) -> tuple[int, int]:
    """A row has 64 bytes of groups, or half of that where it pads much less. Fewer would waste sectors."""
    threads, vector = _WARPS * (32 if gpu.is_nvidia else 64), 1 if dtype == torch.float64 else 2
    block_n = block_for(geometry.groups, 64 // dtype.itemsize)
    return threads * vector // block_n, block_n


def _row_tiles(geometry: ConvGeometry, segment: int, block_m: int) -> int:
    _, column, line = geometry.axes
    return ceil_div(geometry.batch * column.output_size * ceil_div(line.output_size, segment), block_m)


def _walk_frames(tiles: int, time: Axis, overhead: float, slots: int, fewest_turns: int = 1) -> int:
    """The walk that finishes soonest, if `slots` take their turn at once and each adds `overhead` frames."""
    frames = time.output_size

    def duration(length: int) -> float:
        return max(ceil_div(tiles * ceil_div(frames, length), slots), fewest_turns) * (length + overhead)

    return min((ceil_div(frames, walks) for walks in range(1, min(frames, _MOST_WALKS) + 1)), key=duration)


def candidates(default: _Config, geometry: ConvGeometry) -> list[_Config]:
    block_m, block_n, segment = default.block_m, default.block_n, default.block_w
    tried = [
        default,
        replace(default, block_m=2 * block_m, num_warps=2 * default.num_warps),
        replace(default, block_w=ceil_div(segment, 2)),  # more programs are resident
        replace(default, block_m=2 * block_m, block_w=ceil_div(segment, 2)),  # wider loads
    ]
    if 2 * segment <= geometry.axes[2].output_size:
        tried.append(replace(default, block_m=block_m // 2, block_w=2 * segment))
    if block_n < geometry.groups:
        tried.append(replace(default, block_m=block_m // 2, block_n=2 * block_n))
    tried += _walks(default, geometry) if isinstance(default, DepthwiseConfig) else _shares(default, geometry)
    return [config for config in dict.fromkeys(tried) if 1 <= config.block_m <= 512]


def _walks(base: DepthwiseConfig, geometry: ConvGeometry) -> Iterator[_Config]:
    yield replace(base, block_m=2 * base.block_m)
    for frames in ceil_div(base.frames, 4), ceil_div(base.frames, 2), 2 * base.frames:
        yield replace(base, frames=min(frames, geometry.axes[0].output_size))


def _shares(base: DepthwiseGradientConfig, geometry: ConvGeometry) -> Iterator[_Config]:
    if (line := geometry.axes[2].taps) < base.taps:
        yield replace(base, taps=line, splits=ceil_div(base.splits * line, base.taps))
    for splits in ceil_div(base.splits, 2), 2 * base.splits:
        yield replace(base, splits=splits)
