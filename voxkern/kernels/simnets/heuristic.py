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

LEAST_MATRIX_BLOCK = 16
# Below these a direct tile would be mostly empty, or gain little from sharing a region's anchors.
_LEAST_SHARING_INSTANCES = 16
_LEAST_REGION_ROWS = 32
_PROGRAMS_PER_SM = 4
_DIRECT_TILE_ELEMENTS = 4096  # 32 a thread
_MOST_BLOCK = 512


def tiles_by_region(geometry: PatchGeometry, formula: Formula) -> bool:
    """Whether all the rows of a tile are from one region, and so share their parameters."""
    return (
        formula.factorises(geometry)
        or geometry.region_count == 1
        or (
            geometry.instances >= _LEAST_SHARING_INSTANCES
            and geometry.region_rows(geometry.positions) >= _LEAST_REGION_ROWS
        )
    )


def tile_taps(name: str, geometry: PatchGeometry) -> int:
    """What a pass's `block_taps` divides. In the input gradient those are a cell's phases."""
    if name == "input_gradient":
        return math.prod(min(axis.taps, axis.stride) for axis in geometry.axes)
    return geometry.taps


def default_config(
    name: str, geometry: PatchGeometry, formula: Formula, dtype: torch.dtype, channels_last: bool, gpu: Gpu
) -> PatchConfig:
    if formula.factorises(geometry):
        rows, instances, taps = _matrix_blocks(name, formula, dtype, channels_last)
        least = LEAST_MATRIX_BLOCK
    else:
        rows, instances, taps = _direct_blocks(name, geometry, formula)
        least = 1
    instances = max(_fitted(instances, geometry.instances), least)
    taps = max(_fitted(taps, tile_taps(name, geometry)), least)
    if name == "parameter_gradient":
        # With 4 warps these spill: a channels-last MEX on Triton 3.9, and a similarity of volumes.
        is_tight = channels_last if formula.is_mex else len(geometry.axes) > 3
        warps = 8 if least > 1 and is_tight else 4
        return ParameterGradientConfig(rows, instances, taps, warps, 1, _PROGRAMS_PER_SM * gpu.sm_count)
    if least > 1:
        row_tiles = ceil_div(geometry.batch * math.prod(geometry.positions), rows)
        if name == "forward":
            instances = _filling(instances, geometry.instances, row_tiles, gpu)
        else:
            taps = _filling(taps, tile_taps(name, geometry), row_tiles, gpu)
    return PatchConfig(rows, instances, taps, 4, 1)


def _filling(block: int, columns: int, row_tiles: int, gpu: Gpu) -> int:
    """The widest tile that gives every SM a program, if any does."""
    narrower = (one for one in (block, block // 2, block // 4) if one >= LEAST_MATRIX_BLOCK)
    return next((one for one in narrower if row_tiles * ceil_div(columns, one) >= gpu.sm_count), block)


def _fitted(most: int, length: int) -> int:
    return min(most, next_power_of_two(length))


def _matrix_blocks(
    name: str, formula: Formula, dtype: torch.dtype, channels_last: bool
) -> tuple[int, int, int]:
    """Similarity keeps two or three accumulators where MEX keeps one."""
    if dtype == torch.float64:
        return 32, 32, 16
    if name == "forward":
        return (64, 64, 32) if formula.is_mex else (64, 32 if formula.normalised else 64, 16)
    taps = 64 if formula.is_mex else 32
    return (64, 16 if channels_last else 32, taps) if name == "input_gradient" else (32, 64, taps)


def _direct_blocks(name: str, geometry: PatchGeometry, formula: Formula) -> tuple[int, int, int]:
    """A thread holds a few rows by a few columns. The rows shrink, in a few steps, to fit a small region."""
    rows = geometry.region_rows(geometry.positions)
    if name == "parameter_gradient":
        rows = 128 if rows > 32 else 32 if rows > 4 else 4
        instances = _fitted(4, geometry.instances)
        return rows, instances, min(_DIRECT_TILE_ELEMENTS // rows // max(instances, 2), _MOST_BLOCK)
    is_small = rows <= 256 and geometry.region_count > 1 and tiles_by_region(geometry, formula)
    rows, columns = (128, 16) if is_small else (512, 4 if formula.name == "logsumexp" else 8)
    return (rows, columns, 1) if name == "forward" else (rows, 1, columns)


def candidates(
    default: PatchConfig, name: str, geometry: PatchGeometry, formula: Formula
) -> list[PatchConfig]:
    is_matrix = formula.factorises(geometry)
    lengths = {
        "block_rows": _MOST_BLOCK,
        "block_instances": geometry.instances,
        "block_taps": tile_taps(name, geometry),
    }
    if not is_matrix and name != "parameter_gradient":
        del lengths["block_taps" if name == "forward" else "block_instances"]  # its loop steps by one

    def neighbours() -> Iterator[PatchConfig]:
        yield default
        for field, length in lengths.items():
            block = getattr(default, field)
            if block > (LEAST_MATRIX_BLOCK if is_matrix else 1):
                yield replace(default, **{field: block // 2})
            if block < min(length, _MOST_BLOCK):
                yield from (replace(default, **{field: 2 * block}, num_warps=warps) for warps in (4, 8))
        yield replace(default, num_warps=8)
        if is_matrix:
            yield replace(default, num_stages=2)
        if isinstance(default, ParameterGradientConfig):
            yield from (replace(default, programs=default.programs * halves // 2) for halves in (1, 4))

    return list(dict.fromkeys(neighbours()))


def mixture_candidates(dtype: torch.dtype) -> list[MixtureConfig]:
    """A wider tile of outputs computes each similarity fewer times, and takes more registers."""
    default = MixtureConfig(32 if dtype == torch.float64 else 64, 32, 16, 4, 1, 32)
    changes: list[dict[str, int]] = [{}, {"block_outputs": 64}, {"block_instances": 16}, {"block_taps": 32}]
    return [replace(default, **one, num_warps=warps) for warps in (4, 8) for one in changes]


def is_windowed(geometry: PatchGeometry, formula: Formula, precision: str | None) -> bool:
    """Whether it is a MEX on tensor cores whose windows are those of a dense convolution, and overlap."""
    channels, *spatial = geometry.axes
    is_dense = (
        channels.taps == channels.size >= LEAST_MATRIX_BLOCK
        and not channels.before
        and geometry.positions[0] == 1
    )
    overlap = all(axis.stride == 1 for axis in spatial) and geometry.taps > channels.taps
    return (
        formula.is_mex
        and precision in ("tf32", "tf32x3")
        and geometry.region_count == 1
        and is_dense
        and overlap
    )


def windowed_config(
    name: str, geometry: PatchGeometry, precision: str | None, channels_last: bool, gpu: Gpu
) -> PatchConfig:
    """Larger tiles share more loads. Three products take twice the registers and the loads."""
    step, has_room = (32, gpu.arch == "sm_90") if precision == "tf32" else (16, False)
    columns = _fitted(128, geometry.axes[0].size if name == "input_gradient" else geometry.instances)
    if name == "parameter_gradient":
        scale = 2 if has_room and columns > 64 else 1
        return ParameterGradientConfig(step, columns, 64 * scale, 4 * scale, 3, 2 * gpu.sm_count // scale)
    if precision != "tf32" or not channels_last:
        columns = min(columns, 64)  # or the stores would spill
    is_long = geometry.batch * math.prod(geometry.positions) >= 200 * gpu.sm_count
    rows = 256 if has_room and channels_last and is_long and columns <= 64 else 128
    return PatchConfig(rows, *((columns, step) if name == "forward" else (step, columns)), 8, 3)


def redoing_config(name: str, formula: Formula) -> ParameterGradientConfig:
    """Of the gathering kernel, after `windowed`. It is seldom run, so it is not tuned."""
    return ParameterGradientConfig(*_matrix_blocks(name, formula, torch.float32, True), 8, 1, 1)
