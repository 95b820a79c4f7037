"""Divides a GEMM's work among programs: the length of a depth loop, and the split-K count.

Both follow from a config's tiles and the call's size. So they are derived again for each size, whether the
tiles come from the heuristic or from a measurement at another size. A `geometry` here is `variants.product`.
"""

import math
from dataclasses import replace
from typing import TypeVar, cast

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import Axis, ceil_div
from voxkern.kernels.conv.config import ConvConfig, MatrixConfig, WeightGradientConfig
from voxkern.kernels.conv.igemm import variants
from voxkern.kernels.conv.problem import ConvProblem, can_sum_diagonally
from voxkern.kernels.vectors import padded_channels
from voxkern.runtime.device import Gpu

_Config = TypeVar("_Config", bound=ConvConfig | WeightGradientConfig)

FULL_WAVE = 0.8  # The fraction of the SMs that counts as all of them.
_PROGRAMS_PER_SM = 4  # With this many waves, the last one's idle SMs matter little.
OVERHEAD_STEPS = 8  # The assumed cost of a program's start and its stores.
MIN_SPLIT_STEPS = 4  # Fewer would not fill the pipeline.
_MIN_CHUNK_FRAMES = 8  # A depth loop of fprop also spends a step on each time tap but one.
_RESIDENT_WARPS = 8  # An SM's 65,536 registers hold this many, at up to 255 for each thread.


def divided(config: _Config, problem: ConvProblem, gpu: Gpu) -> _Config:
    """Return the config, with the `frames` and `splits` that suit this size.

    A config without split-K stays so, since its tile may have no registers for partial sums.
    """
    geometry = variants.product(problem)
    time = geometry.axes[0]
    if isinstance(config, WeightGradientConfig):
        # Its splits depend on the weight's tiles alone. Several loops a program keep the load even.
        rows = geometry.batch * math.prod(axis.output_size for axis in geometry.axes[1:])
        chunks = ceil_div(8 * config.splits, ceil_div(rows, config.block_k))
        min_frames = _MIN_CHUNK_FRAMES * (2 if config.shifts_lines or config.step_frames > 1 else 1)
        return cast(_Config, replace(config, frames=max(ceil_div(time.output_size, chunks), min_frames)))
    tiles, slots = count_tiles(config, geometry), resident_programs(config.num_warps, gpu)
    frames = splits = 1
    if _has_depth_loop(config, geometry) and config.lines > 1:
        frames = _fastest_chunk(tiles, time, slots)
    elif _has_depth_loop(config, geometry):
        frames = ceil_div(time.output_size, count_chunks(tiles, time, gpu))
    elif config.phases:
        splits = max(min(gpu.sm_count // tiles, geometry.in_channels // (4 * config.block_k)), 1)
    elif config.splits > 1 and tiles < FULL_WAVE * gpu.sm_count:
        steps = geometry.taps * padded_channels(geometry.in_channels, problem.dtype) // config.block_k
        splits = _fastest_split(tiles, steps, slots)
    return cast(_Config, replace(config, frames=frames, splits=splits))


def count_tiles(config: ConvConfig, geometry: ConvGeometry) -> int:
    """Return the programs of a launch, before time is cut into chunks or K is split."""
    sizes, along = [axis.output_size for axis in geometry.axes], variants.axis_of_output_rows(geometry.axes)
    sizes[along] = ceil_div(sizes[along], config.lines)
    rows = geometry.batch * math.prod(sizes[_has_depth_loop(config, geometry) :])
    columns = ceil_div(geometry.out_channels, config.slices * config.block_n)
    return ceil_div(rows, config.block_m) * columns * geometry.groups


def count_programs(config: ConvConfig, geometry: ConvGeometry) -> int:
    chunks = ceil_div(geometry.axes[0].output_size, config.frames)
    return count_tiles(config, geometry) * (chunks if _has_depth_loop(config, geometry) else config.splits)


def resident_programs(num_warps: int, gpu: Gpu) -> int:
    """Return how many programs the GPU runs at once, if registers limit them."""
    return gpu.sm_count * max(_RESIDENT_WARPS // num_warps, 1)


def count_chunks(tiles: int, time: Axis, gpu: Gpu) -> int:
    """Return how many chunks to cut time into, if each takes `tiles` programs."""
    max_chunks = time.output_size // max(_MIN_CHUNK_FRAMES, 2 * time.taps)
    return max(min(ceil_div(_PROGRAMS_PER_SM * gpu.sm_count, tiles), max_chunks), 1)


def _has_depth_loop(config: MatrixConfig, geometry: ConvGeometry) -> bool:
    return config.diagonal and can_sum_diagonally(geometry.axes[0])


def _fastest_chunk(tiles: int, time: Axis, slots: int) -> int:
    """Return the length of a depth loop with which the busiest SM takes the fewest steps."""

    def steps(frames: int) -> int:
        return ceil_div(tiles * ceil_div(time.output_size, frames), slots) * (frames + time.taps - 1)

    return min((ceil_div(time.output_size, chunks) for chunks in range(1, 33)), key=steps)


def _fastest_split(tiles: int, steps: int, slots: int) -> int:
    """Return the split-K count with which the busiest SM finishes soonest."""

    def duration(splits: int) -> float:
        return ceil_div(tiles * splits, slots) * (steps / splits + OVERHEAD_STEPS)

    return min(range(1, min(max(steps // MIN_SPLIT_STEPS, 1), slots) + 1), key=duration)
