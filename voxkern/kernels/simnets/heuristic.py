"""The configs that run when nothing is tuned, and their neighbours, which the tuner tries.

The defaults are tiles that compile for sm_90 without spilling. None of them was timed.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from voxkern.geometry.formula import Formula
from voxkern.geometry.simnets import PatchGeometry
from voxkern.geometry.window import ceil_div, next_power_of_two
from voxkern.kernels.simnets.config import MixtureConfig, ParameterGradientConfig, PatchConfig
from voxkern.runtime.device import Gpu

MIN_MATMUL_BLOCK = 16
# Below these, a term-by-term tile would be mostly empty, or gain little from sharing a region's anchors.
_MIN_SHARING_INSTANCES = 16
_MIN_REGION_ROWS = 32
_PROGRAMS_PER_SM = 4
_EXACT_TILE_ELEMENTS = 4096  # 32 per thread
_MAX_BLOCK = 512


def tiles_by_region(geometry: PatchGeometry, formula: Formula) -> bool:
    """Whether all the rows of a tile are from one region, and so share their parameters."""
    rows = geometry.region_rows(geometry.positions)
    is_large = geometry.instances >= _MIN_SHARING_INSTANCES and rows >= _MIN_REGION_ROWS
    return formula.factorises(geometry) or geometry.region_count == 1 or is_large


def tile_taps(name: str, geometry: PatchGeometry) -> int:
    """Return the length that `block_taps` tiles: the taps, or in the input gradient a cell's phases."""
    if name == "input_gradient":
        return math.prod(min(axis.taps, axis.stride) for axis in geometry.axes)
    return geometry.taps


def default_config(
    name: str, geometry: PatchGeometry, formula: Formula, dtype: torch.dtype, channels_last: bool, gpu: Gpu
) -> PatchConfig:
    if formula.factorises(geometry):
        rows, instances, taps = _matmul_blocks(name, formula, dtype, channels_last)
        min_block = MIN_MATMUL_BLOCK
    else:
        rows, instances, taps = _exact_blocks(name, geometry, formula)
        min_block = 1
    instances = max(_fitted(instances, geometry.instances), min_block)
    taps = max(_fitted(taps, tile_taps(name, geometry)), min_block)
    if name == "parameter_gradient":
        # With 4 warps these spill: a channels-last MEX on Triton 3.9, and a similarity of volumes.
        would_spill = channels_last if formula.is_mex else len(geometry.axes) > 3
        warps = 8 if min_block > 1 and would_spill else 4
        return ParameterGradientConfig(rows, instances, taps, warps, 1, _PROGRAMS_PER_SM * gpu.sm_count)
    if min_block > 1:
        row_tiles = ceil_div(geometry.batch * math.prod(geometry.positions), rows)
        if name == "forward":
            instances = _block_to_fill(instances, geometry.instances, row_tiles, gpu)
        else:
            taps = _block_to_fill(taps, tile_taps(name, geometry), row_tiles, gpu)
    return PatchConfig(rows, instances, taps, 4, 1)


def _block_to_fill(block: int, columns: int, row_tiles: int, gpu: Gpu) -> int:
    """Return the widest block that gives every SM a program, or `block` if none does."""
    narrower = (size for size in (block, block // 2, block // 4) if size >= MIN_MATMUL_BLOCK)
    return next((size for size in narrower if row_tiles * ceil_div(columns, size) >= gpu.sm_count), block)


def _fitted(limit: int, length: int) -> int:
    return min(limit, next_power_of_two(length))


def _matmul_blocks(
    name: str, formula: Formula, dtype: torch.dtype, channels_last: bool
) -> tuple[int, int, int]:
    """Return the (rows, instances, taps) blocks. Similarity has two or three accumulators, and MEX one."""
    if dtype == torch.float64:
        return 32, 32, 16
    if name == "forward":
        return (64, 64, 32) if formula.is_mex else (64, 32 if formula.normalised else 64, 16)
    taps = 64 if formula.is_mex else 32
    return (64, 16 if channels_last else 32, taps) if name == "input_gradient" else (32, 64, taps)


def _exact_blocks(name: str, geometry: PatchGeometry, formula: Formula) -> tuple[int, int, int]:
    """Return the (rows, instances, taps) blocks. The rows shrink, in a few steps, to fit a small region."""
    rows = geometry.region_rows(geometry.positions)
    if name == "parameter_gradient":
        rows = 128 if rows > 32 else 32 if rows > 4 else 4
        instances = _fitted(4, geometry.instances)
        return rows, instances, min(_EXACT_TILE_ELEMENTS // rows // max(instances, 2), _MAX_BLOCK)
    is_small = rows <= 256 and geometry.region_count > 1 and tiles_by_region(geometry, formula)
    rows, columns = (128, 16) if is_small else (512, 4 if formula.name == "logsumexp" else 8)
    return (rows, columns, 1) if name == "forward" else (rows, 1, columns)


def candidates(
    default: PatchConfig, name: str, geometry: PatchGeometry, formula: Formula
) -> list[PatchConfig]:
    is_matmul = formula.factorises(geometry)
    lengths = {
        "block_rows": _MAX_BLOCK,
        "block_instances": geometry.instances,
        "block_taps": tile_taps(name, geometry),
    }
    if not is_matmul and name != "parameter_gradient":
        del lengths["block_taps" if name == "forward" else "block_instances"]  # its loop steps by one

    def neighbours() -> Iterator[PatchConfig]:
        yield default
        for field, length in lengths.items():
            block = getattr(default, field)
            if block > (MIN_MATMUL_BLOCK if is_matmul else 1):
                yield replace(default, **{field: block // 2})
            if block < min(length, _MAX_BLOCK):
                yield from (replace(default, **{field: 2 * block}, num_warps=warps) for warps in (4, 8))
        yield replace(default, num_warps=8)
        if is_matmul:
            yield replace(default, num_stages=2)
        if isinstance(default, ParameterGradientConfig):
            yield from (replace(default, programs=default.programs * halves // 2) for halves in (1, 4))

    return list(dict.fromkeys(neighbours()))


def mixture_candidates(dtype: torch.dtype) -> list[MixtureConfig]:
    """Return the configs to tune. More outputs per tile recompute fewer similarities, but need registers."""
    default = MixtureConfig(32 if dtype == torch.float64 else 64, 32, 16, 4, 1, 32)
    changes: list[dict[str, int]] = [{}, {"block_outputs": 64}, {"block_instances": 16}, {"block_taps": 32}]
    return [replace(default, **change, num_warps=warps) for warps in (4, 8) for change in changes]


def is_windowed(geometry: PatchGeometry, formula: Formula, precision: str | None) -> bool:
    """Whether this is a tensor-core MEX whose windows overlap and are those of a dense convolution."""
    channels, *spatial = geometry.axes
    spans_channels = channels.taps == channels.size >= MIN_MATMUL_BLOCK and not channels.before
    is_dense = spans_channels and geometry.positions[0] == 1 and geometry.region_count == 1
    overlap = all(axis.stride == 1 for axis in spatial) and geometry.taps > channels.taps
    return formula.is_mex and precision in ("tf32", "tf32x3") and is_dense and overlap


def windowed_config(
    name: str, geometry: PatchGeometry, precision: str | None, channels_last: bool, gpu: Gpu
) -> PatchConfig:
    """Return `windowed`'s default. Large tiles share loads, but tf32x3 doubles the registers and loads."""
    step, has_room = (32, gpu.arch == "sm_90") if precision == "tf32" else (16, False)
    columns = _fitted(128, geometry.axes[0].size if name == "input_gradient" else geometry.instances)
    if name == "parameter_gradient":
        scale = 2 if has_room and columns > 64 else 1
        return ParameterGradientConfig(step, columns, 64 * scale, 4 * scale, 3, 2 * gpu.sm_count // scale)
    if precision != "tf32" or not channels_last:
        columns = min(columns, 64)  # Wider stores would spill.
    is_long = geometry.batch * math.prod(geometry.positions) >= 200 * gpu.sm_count
    rows = 256 if has_room and channels_last and is_long and columns <= 64 else 128
    return PatchConfig(rows, *((columns, step) if name == "forward" else (step, columns)), 8, 3)


def fallback_config(name: str, formula: Formula) -> ParameterGradientConfig:
    """Return the config of the general kernel that backs up `windowed`. It seldom runs, so is not tuned."""
    return ParameterGradientConfig(*_matmul_blocks(name, formula, torch.float32, True), 8, 1, 1)
