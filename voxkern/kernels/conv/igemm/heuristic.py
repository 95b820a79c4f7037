"""The plain tiles of the GEMM kernels, fitted to the configs that won on an H100."""

import math
from dataclasses import replace
from typing import Any, TypeVar

import torch

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import ceil_div
from voxkern.kernels.conv.config import ConvConfig, MatrixConfig, WeightGradientConfig, block_for
from voxkern.kernels.conv.igemm import division, variants
from voxkern.kernels.conv.problem import ConvProblem, can_sum_diagonally
from voxkern.kernels.vectors import padded_channels
from voxkern.runtime.device import Gpu

_Config = TypeVar("_Config", bound=MatrixConfig)

_MIN_BLOCK = 16  # The smallest side of a tensor-core instruction.
_MAX_ACCUMULATORS = 3
_MAX_DIAGONAL_CHANNELS = 64  # Wider tiles reuse their input enough, and need the registers.


def plain_config(problem: ConvProblem, gpu: Gpu) -> Any:
    """Return the default config, before `multi_tile_configs` improves on it."""
    if problem.direction == "wgrad":
        return wgrad_config(problem, gpu)
    config = fprop_config(problem, gpu)
    if config.diagonal and problem.direction == "dgrad" and problem.geometry.axes[0].stride > 1:
        config = replace(config, block_m=64, num_warps=4)  # A phase has few taps, so small programs won.
        return division.divided(config, problem, gpu)
    return config


def fprop_config(problem: ConvProblem, gpu: Gpu) -> ConvConfig:
    """Return the plain config of the fprop kernels, which dgrad runs too."""
    geometry, dtype, tf32 = variants.product(problem), problem.dtype, problem.tf32
    time, *plane = geometry.axes
    rows = geometry.batch * math.prod(axis.output_size for axis in plane)
    filters = geometry.out_channels
    block_m, widest = (128, 128) if _uses_tensor_cores(dtype, tf32) else (64, 64)
    block_n = _block(filters, widest)

    def programs(row_count: int) -> int:
        return ceil_div(row_count, block_m) * ceil_div(filters, block_n) * geometry.groups

    chunks = division.count_chunks(programs(rows), time, gpu)
    diagonal = _suits_diagonal(geometry, dtype, tf32) and chunks * programs(rows) >= gpu.sm_count
    accumulators = time.taps if diagonal else 1
    channels = padded_channels(geometry.in_channels, dtype)
    length = geometry.taps // accumulators * channels
    block_k = min(_reduction_block(channels, block_n, diagonal, dtype, tf32), _block(length, 64))

    max_splits, all_rows = 1, rows * time.output_size
    steps, full_wave = length // block_k, division.FULL_WAVE * gpu.sm_count
    if not diagonal and all_rows <= 64:
        block_m = 64
    # Smaller tiles would not speed up a short sum, and would be another kernel to compile.
    if not diagonal and programs(all_rows) < full_wave and steps > division.OVERHEAD_STEPS:
        max_splits = 1 if variants.is_pointwise(geometry) else steps // division.MIN_SPLIT_STEPS
        block_n = min(block_n, 64)  # A wider tile of partial sums spills, or serialises the wgmma.
        if programs(all_rows) * max_splits < full_wave:
            block_m = 64
    warps = warps_for(accumulators * block_m * block_n, dtype, tf32)
    # A short step is mostly overhead, which every warp pays. With 8, a scattered store serialises the wgmma.
    is_short = block_k * dtype.itemsize == 64 or variants.is_pointwise(geometry)
    if is_short and not diagonal and _uses_tensor_cores(dtype, tf32):
        warps = 4
    stages = 2 if length <= block_k <= 32 and not diagonal else 3  # One short step has nothing to prefetch.
    config = ConvConfig(block_m, block_n, block_k, warps, stages, diagonal, 1, max_splits)
    return division.divided(_fit(config, accumulators, dtype, gpu), problem, gpu)


def wgrad_config(problem: ConvProblem, gpu: Gpu) -> WeightGradientConfig:
    geometry, dtype, tf32 = variants.product(problem), problem.dtype, problem.tf32
    time, diagonal = geometry.axes[0], _suits_diagonal(geometry, dtype, tf32)
    length = geometry.taps * padded_channels(geometry.in_channels, dtype)
    accumulators = time.taps if diagonal else 1
    length //= accumulators
    widest = 128 if _uses_tensor_cores(dtype, tf32) else 64
    block_m = max(_block(length, widest), 64)  # wgmma takes no fewer rows.
    block_n = _block(geometry.out_channels, widest)
    block_k = 64 if dtype.itemsize == 2 else 32 if tf32 else 16

    warps = warps_for(accumulators * block_m * block_n, dtype, tf32)
    if not diagonal and dtype.itemsize == 2 and not gpu.holds_operands_in_registers:
        warps = 4  # Two programs to an SM hide each other's waits.

    tiles = ceil_div(length, block_m) * ceil_div(geometry.out_channels, block_n) * geometry.groups
    programs = division.resident_programs(warps, gpu)
    if variants.is_pointwise(geometry) and block_m * block_n <= 64 * 64:
        programs = 3 * gpu.sm_count  # So small a tile keeps too few bytes in flight.
    splits = max(programs // tiles, 1)
    config = WeightGradientConfig(block_m, block_n, block_k, warps, 3, diagonal, 1, splits)
    return division.divided(_fit(config, accumulators, dtype, gpu), problem, gpu)


def _uses_tensor_cores(dtype: torch.dtype, tf32: bool) -> bool:
    return dtype.itemsize == 2 or tf32


def _suits_diagonal(geometry: ConvGeometry, dtype: torch.dtype, tf32: bool) -> bool:
    time = geometry.axes[0]
    narrow = geometry.out_channels <= _MAX_DIAGONAL_CHANNELS and time.taps <= _MAX_ACCUMULATORS
    return narrow and time.output_size > 1 and can_sum_diagonally(time) and _uses_tensor_cores(dtype, tf32)


def _block(size: int, largest: int) -> int:
    return max(block_for(size, largest), _MIN_BLOCK)


def _reduction_block(channels: int, block_n: int, diagonal: bool, dtype: torch.dtype, tf32: bool) -> int:
    """Return a block_k of 128 bytes if they lie within a tap or, with no depth loop, are two taps. Else 64.

    The narrowest tile takes 128 too, or its filters would be less than a vector for each thread.
    """
    if not _uses_tensor_cores(dtype, tf32):
        return _MIN_BLOCK
    tap_bytes = channels * dtype.itemsize
    is_long = tap_bytes % 128 == 0 or (tap_bytes == 64 and not diagonal) or block_n == _MIN_BLOCK
    return (128 if is_long else 64) // dtype.itemsize


def warps_for(accumulator_elements: int, dtype: torch.dtype, tf32: bool) -> int:
    per_thread = 96 if _uses_tensor_cores(dtype, tf32) else 16
    return 4 if accumulator_elements <= per_thread * 4 * 32 else 8


def pipeline_bytes(config: MatrixConfig, accumulators: int, dtype: torch.dtype) -> int:
    """Return the shared memory that holds operands."""
    step_elements = config.block_k * (config.block_m + accumulators * config.block_n)
    return config.num_stages * step_elements * dtype.itemsize


def _fit(config: _Config, accumulators: int, dtype: torch.dtype, gpu: Gpu) -> _Config:
    """Shrink the pipeline until it fits in shared memory, beside a tile that is being stored."""
    if not gpu.is_nvidia:
        config = replace(config, num_stages=2)  # AMD's pipeliner stages through registers.
    elif accumulators > 1 and gpu.holds_operands_in_registers:
        # A longer step would spill the operands.
        config = replace(config, block_k=min(config.block_k, 32 if dtype.itemsize == 2 else 16))
    room = gpu.shared_memory - 4 * config.block_m * min(config.block_n, 64)
    while config.block_k > _MIN_BLOCK and pipeline_bytes(config, accumulators, dtype) > room:
        config = replace(config, block_k=config.block_k // 2)
    return config
