"""The configs that the tuner tries: the default, then its neighbours, with and without a depth loop."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar, cast

import torch

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import ceil_div
from voxkern.kernels.conv.config import ConvConfig, WeightGradientConfig
from voxkern.kernels.conv.igemm import heuristic, variants
from voxkern.kernels.conv.problem import ConvProblem, can_sum_diagonally
from voxkern.runtime.device import Gpu

_Config = TypeVar("_Config", bound=ConvConfig | WeightGradientConfig)

_MAX_CANDIDATES = 20  # Each costs a compile.
_MAX_TIME_TAPS = 5
_MAX_ACCUMULATORS_PER_THREAD = 192  # A thread has 255 registers.


def around(default: _Config, problem: ConvProblem, gpu: Gpu) -> list[_Config]:
    geometry, dtype, tf32 = variants.product(problem), problem.dtype, problem.tf32
    plain: _Config = heuristic.plain_config(problem, gpu)
    time = geometry.axes[0]
    tried = [plain, *_tiles(plain, geometry, dtype, tf32), *_schedules(plain, geometry)]
    if can_sum_diagonally(time) and time.taps <= _MAX_TIME_TAPS:
        other = replace(plain, diagonal=not plain.diagonal, block_n=min(plain.block_n, 64))
        if not isinstance(other, WeightGradientConfig):
            other = replace(other, frames=ceil_div(time.output_size, 2) if other.diagonal else 1, splits=1)
        tried += _tiles(other, geometry, dtype, tf32)

    def fits(config: _Config) -> bool:
        accumulators = time.taps if config.diagonal else 1
        per_thread = accumulators * config.block_m * config.block_n // (32 * config.num_warps)
        pipeline = heuristic.pipeline_bytes(config, accumulators, dtype)
        return per_thread <= _MAX_ACCUMULATORS_PER_THREAD and pipeline <= gpu.shared_memory

    fitting = [config for config in tried if config == plain or fits(config)]
    ordered = default, *fitting[:1], *_multi_tiles(default, plain), *fitting
    return list(dict.fromkeys(ordered))[:_MAX_CANDIDATES]


def _multi_tiles(default: _Config, plain: _Config) -> Iterator[_Config]:
    """Vary a multi-accumulator default's pipeline depth, its programs to an SM, and its output rows."""
    if default == plain:
        return
    yield replace(default, num_stages=3 if default.num_stages == 2 else 2)
    block_m, warps, stages = (128, 8, 3) if default.block_m == 64 else (64, 4, 2)
    yield replace(default, block_m=block_m, num_warps=warps, num_stages=stages)
    if isinstance(default, ConvConfig) and not default.phases and default.block_n <= 64:
        yield cast(_Config, replace(default, lines=2 if default.lines > 2 else 4))


def _tiles(base: _Config, geometry: ConvGeometry, dtype: torch.dtype, tf32: bool) -> Iterator[_Config]:
    accumulators = geometry.axes[0].taps if base.diagonal else 1
    m, n = base.block_m, base.block_n
    for block_m, block_n in (m, n), (2 * m, n), (m // 2, n), (m, 2 * n), (m, n // 2):
        if 64 <= block_m <= 256 and (block_n == n or 32 <= block_n < min(2 * geometry.out_channels, 512)):
            warps = heuristic.warps_for(accumulators * block_m * block_n, dtype, tf32)
            yield replace(base, block_m=block_m, block_n=block_n, num_warps=warps)


def _schedules(base: _Config, geometry: ConvGeometry) -> Iterator[_Config]:
    yield replace(base, num_warps=4 if base.num_warps == 8 else 8)
    for stages in base.num_stages - 1, base.num_stages + 1:
        yield replace(base, num_stages=stages)
    for block_k in max(base.block_k // 2, 16), base.block_k * 2:
        yield replace(base, block_k=block_k)
    # The rest are run-time values, and cost no compile.
    if isinstance(base, WeightGradientConfig) or base.splits > 1:
        for splits in ceil_div(base.splits, 2), ceil_div(3 * base.splits, 2), 2 * base.splits:
            yield replace(base, splits=splits)
    elif base.diagonal:
        for frames in ceil_div(base.frames, 4), ceil_div(base.frames, 2), 2 * base.frames:
            yield replace(base, frames=min(frames, geometry.axes[0].output_size))
