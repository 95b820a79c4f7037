"""Divides a matrix kernel's work among programs: the length of a walk along time, and the split-K count.

Both follow from a config's tiles and the call's size. So they are derived again for each size, whether the
tiles come from the heuristic or from a measurement at another size. A `geometry` here is the product that the
kernel sees, from `forms`.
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

FULL_WAVE = 0.8  # of the SMs
_PROGRAMS_PER_SM = 4  # enough waves that the last one's idle SMs matter little
OVERHEAD_STEPS = 8  # what a program's start and its stores are taken to cost
FEWEST_SPLIT_STEPS = 4  # so that a split fills its pipeline
_SHORTEST_WALK = 8  # frames; a forward walk also spends a step on each time tap but one
_RESIDENT_WARPS = 8  # an SM's 65,536 registers hold that many, at up to 255 for each thread


def divided(config: _Config, problem: ConvProblem, gpu: Gpu) -> _Config:
    """The config, with the `frames` and `splits` that suit this size.

    One that does not split K is left so, since its tile may have no registers for partial sums.
    """
    geometry = variants.product(problem)
    time = geometry.axes[0]
    if isinstance(config, WeightGradientConfig):
        # Its splits depend on the weight's tiles alone. Several walks a program keep their shares even.
        rows = geometry.batch * math.prod(axis.output_size for axis in geometry.axes[1:])
        walks = ceil_div(8 * config.splits, ceil_div(rows, config.block_k))
        shortest = _SHORTEST_WALK * (2 if config.shifts_lines or config.step_frames > 1 else 1)
        return cast(_Config, replace(config, frames=max(ceil_div(time.output_size, walks), shortest)))
    tiles, slots = count_tiles(config, geometry), resident_programs(config.num_warps, gpu)
    frames = splits = 1
    if _walks(config, geometry) and config.lines > 1:
        frames = _fastest_walk(tiles, time, slots)
    elif _walks(config, geometry):
        frames = ceil_div(time.output_size, walks_for(tiles, time, gpu))
    elif config.phases:
        splits = max(min(gpu.sm_count // tiles, geometry.in_channels // (4 * config.block_k)), 1)
    elif config.splits > 1 and tiles < FULL_WAVE * gpu.sm_count:
        steps = geometry.taps * padded_channels(geometry.in_channels, problem.dtype) // config.block_k
        splits = _fastest_split(tiles, steps, slots)
    return cast(_Config, replace(config, frames=frames, splits=splits))


def count_tiles(config: ConvConfig, geometry: ConvGeometry) -> int:
    """The programs of a launch, before time is cut into walks or K is split."""
    sizes, along = [axis.output_size for axis in geometry.axes], variants.axis_of_output_rows(geometry.axes)
    sizes[along] = ceil_div(sizes[along], config.lines)
    rows = geometry.batch * math.prod(sizes[_walks(config, geometry) :])
    columns = ceil_div(geometry.out_channels, config.slices * config.block_n)
    return ceil_div(rows, config.block_m) * columns * geometry.groups


def count_programs(config: ConvConfig, geometry: ConvGeometry) -> int:
    walks = ceil_div(geometry.axes[0].output_size, config.frames)
    return count_tiles(config, geometry) * (walks if _walks(config, geometry) else config.splits)


def resident_programs(num_warps: int, gpu: Gpu) -> int:
    """How many programs the GPU runs at once, if registers limit them."""
    return gpu.sm_count * max(_RESIDENT_WARPS // num_warps, 1)


def walks_for(tiles: int, time: Axis, gpu: Gpu) -> int:
    """Into how many parts to cut time, given the programs that each part takes."""
    longest = time.output_size // max(_SHORTEST_WALK, 2 * time.taps)
    return max(min(ceil_div(_PROGRAMS_PER_SM * gpu.sm_count, tiles), longest), 1)


def _walks(config: MatrixConfig, geometry: ConvGeometry) -> bool:
    return config.diagonal and can_sum_diagonally(geometry.axes[0])


def _fastest_walk(tiles: int, time: Axis, slots: int) -> int:
    """The length of a walk with which the busiest SM takes the fewest steps."""

    def steps(frames: int) -> int:
        return ceil_div(tiles * ceil_div(time.output_size, frames), slots) * (frames + time.taps - 1)

    return min((ceil_div(time.output_size, walks) for walks in range(1, 33)), key=steps)


def _fastest_split(tiles: int, steps: int, slots: int) -> int:
    """How many programs share each tile's steps, so that the busiest SM finishes soonest."""

    def duration(splits: int) -> float:
        return ceil_div(tiles * splits, slots) * (steps / splits + OVERHEAD_STEPS)

    return min(range(1, min(max(steps // FEWEST_SPLIT_STEPS, 1), slots) + 1), key=duration)
