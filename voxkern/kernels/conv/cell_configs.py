"""Default configs whose steps share their loads among many products, where those won on an H100.

Each takes a plain config, and returns it unless the layer and the GPU suit something better. They fill an
SM with 8 warps, so they need Hopper's shared memory and enough work for every SM.
"""

import math
from dataclasses import replace

import torch

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import Axis, ceil_div
from voxkern.kernels.conv import division, forms
from voxkern.kernels.conv.config import ConvConfig, MatrixConfig, WeightGradientConfig
from voxkern.kernels.vectors import padded_channels
from voxkern.runtime.device import Gpu

_ROWS, _WARPS, _STEP = 128, 8, 32
_MOST_COLUMNS = 288  # of all of a cell's accumulators, which then take 144 registers
_MOST_LINES = 4
_LEAST_TILE = 512  # entries of a filter tile: an asynchronous load takes at least 4 bytes for each thread
_MOST_INPUTS = 16  # tiles of a step, which are all in registers
_STORE_BYTES = 32 * 1024  # of shared memory, beside the pipeline
_MOST_LINE_TAPS = 3
_LEAST_BUSY = 0.7  # the share of the SMs, or of the lines, that must have work
_FEWEST_STEPS = 32  # of a weight gradient's program, to pay for storing its partial sums


def with_lines(
    plain: ConvConfig, geometry: ConvGeometry, dtype: torch.dtype, tf32: bool, gpu: Gpu, channels_last: bool
) -> ConvConfig:
    """`geometry` is the product that the kernel sees, and the format is its output's."""
    at = forms.axis_of_lines(geometry.axes)
    time, along = geometry.axes[0], geometry.axes[at]
    channels, filters = padded_channels(geometry.in_channels, dtype), geometry.out_channels
    block_n, slices = (32, 3) if filters == 96 else (plain.block_n, 1)
    ages = time.taps if plain.diagonal and block_n <= 32 else 1
    if slices > 1 and _can_share(time) and time.size < _LEAST_BUSY * time.output_size:
        ages, slices = time.taps, 1  # much of time is padding, which only a walk skips
    length = geometry.taps // along.taps * channels
    # A split K, and a walk of whole 128-byte steps, ran faster without a cell. So did a loop of one step.
    has_long_steps = ages > 1 and block_n == 32 and channels * dtype.itemsize % 128 == 0
    is_one_step = ages > 1 and length == ages * _STEP
    if plain.splits > 1 or has_long_steps or is_one_step:
        return plain
    inner = filters if channels_last else geometry.axes[2].output_size
    is_scattered = inner % 8 != 0 and block_n > 16  # stores that are not vectors take a register an entry
    is_tight = ages * slices > 1 or is_scattered
    if not _suits(dtype, gpu, tf32 and not is_tight) or not _can_share(along):
        return plain
    copies = set(geometry.padding_modes) != {"zeros"} or geometry.upsample
    # A step that runs across taps takes an address for each column.
    if channels % (16 if is_tight or tf32 or copies else 8) != 0:
        return plain
    lines = min(_MOST_COLUMNS // (ages * slices * max(block_n, 32)), _MOST_LINES)
    if is_scattered:
        lines = 2 if slices * block_n <= 64 and at == 1 else 1
    block_k = 16 if tf32 or channels % _STEP == 16 else _STEP
    if ages * slices > 1 and (is_scattered or _keeps_operands_longer()):
        lines, block_k = min(lines, 2), 16
    if ages * slices == 1 and channels >= 64:
        lines = min(lines, 2)  # on an H100, four output rows won only with fewer channels
    cells = ceil_div(along.output_size, lines)
    # A narrow layer takes its lines in a walk. One too small for that would only compile another kernel.
    is_stranded = block_n <= 32 and slices == 1 and _can_share(time) and (ages == 1 or at == 0)
    if lines == 1 or block_n * block_k < _LEAST_TILE:
        return plain
    if is_stranded or along.output_size < _LEAST_BUSY * cells * lines:
        return plain
    config = ConvConfig(_ROWS, block_n, block_k, _WARPS, 3, ages > 1, 1, lines=lines, slices=slices)
    if ages * slices > 1:  # two programs to an SM hide each other's waits
        stages = 2 if block_k == _STEP else 3  # shorter steps need more of them in flight
        config = replace(config, block_m=_ROWS // 2, num_warps=_WARPS // 2, num_stages=stages)
    config = division.divided(config, geometry, dtype, gpu)
    slots = division.resident_programs(config.num_warps, gpu)
    return config if _keeps_busy(division.count_programs(config, geometry), slots) else plain


def with_long_epilogue(config: ConvConfig, plain: ConvConfig) -> ConvConfig:
    """Leave registers for an epilogue that loads several tiles, such as the coordinates' share."""
    if config.diagonal:
        would_spill = plain.num_warps == 4 and (plain.block_k == 16 or _keeps_operands_longer())
        return replace(plain, block_m=_ROWS // 2) if would_spill else plain
    if config.lines == 1:
        return config
    return replace(config, lines=2 if config.slices * config.block_n <= 64 else 1)


def has_room_to_fuse(config: MatrixConfig, geometry: ConvGeometry) -> bool:
    """Whether a config's accumulators take no more registers than the largest default cell's."""
    time, down, _ = geometry.axes
    lines = config.lines if isinstance(config, ConvConfig) else 1
    if isinstance(config, WeightGradientConfig) and config.shifts_lines:
        lines = down.taps
    columns = (time.taps if config.diagonal else 1) * lines * config.slices * config.block_n
    return config.block_m * columns // config.num_warps <= _ROWS * _MOST_COLUMNS // _WARPS


def with_phases(
    plain: ConvConfig, geometry: ConvGeometry, dtype: torch.dtype, gpu: Gpu, channels_last: bool
) -> ConvConfig:
    """For the input gradient of the layer `geometry`.

    A launch for each phase won where each fills the GPU. But in NCDHW a phase stores single elements.
    """
    product = forms.gradient_product(geometry)
    is_large = division.count_programs(plain, product) >= division.resident_programs(plain.num_warps, gpu)
    if not _suits(dtype, gpu) or (is_large and channels_last):
        return plain
    along = geometry.axes[forms.axis_of_lines(geometry.axes)]
    strided = [axis for axis in geometry.axes if axis.stride > 1]
    lines = 2 if _can_share(along) and not _keeps_operands_longer() else 1
    outputs = lines * 2 ** len(strided)
    block_n = min(plain.block_n, 256 // outputs)
    inputs = math.prod(min(axis.taps, axis.span // 2 + 1) for axis in strided)
    filters = math.prod(axis.taps for axis in strided)
    if lines > 1:
        inputs, filters = inputs * (along.taps + 1), filters * along.taps
    block_k, stages = _STEP if inputs <= 4 else 16, 3 if inputs <= 8 else 2
    stage_bytes = block_k * (inputs * _ROWS + filters * block_n) * dtype.itemsize
    if inputs > _MOST_INPUTS or stages * stage_bytes > gpu.shared_memory - _STORE_BYTES:
        return plain
    block_m, warps = (_ROWS, _WARPS) if block_n * block_k >= _LEAST_TILE else (_ROWS // 2, _WARPS // 2)
    config = ConvConfig(block_m, block_n, block_k, warps, stages, False, 1, lines=lines, phases=True)
    return division.divided(config, product, dtype, gpu)


def with_shifts(
    plain: WeightGradientConfig, geometry: ConvGeometry, dtype: torch.dtype, tf32: bool, gpu: Gpu
) -> WeightGradientConfig:
    time, down, across = geometry.axes
    # A walk meets every input frame with every time tap, which wastes much of a short one.
    shortest = 8 if plain.block_n == 64 and _can_share(down) else 4
    diagonal = _can_share(time) and time.output_size >= shortest * (time.taps - 1)
    # Only the narrowest tiles have registers for both. Middling ones gain more from steps of two frames.
    shifts_lines = _can_share(down) and not (diagonal and plain.block_n == 64)
    diagonal = diagonal and (plain.block_n <= 64 or not shifts_lines)
    block_n, slices = (32, 3) if geometry.out_channels == 96 else (plain.block_n, 1)
    # In half precision, every wider tile ran faster without shifts.
    has_won = block_n == 64 if tf32 else block_n <= 32
    if not (_suits(dtype, gpu, tf32) and has_won and (diagonal or shifts_lines)):
        return plain
    taps = (1 if diagonal else time.taps) * (1 if shifts_lines else down.taps) * across.taps
    length = taps * padded_channels(geometry.in_channels, dtype)
    tiles = ceil_div(length, _ROWS) * ceil_div(geometry.out_channels, plain.block_n) * geometry.groups
    enough = (max(waves * gpu.sm_count // tiles, 1) for waves in (1, 2, 3))
    splits = next((count for count in enough if _keeps_busy(count * tiles, gpu.sm_count, 0.85)), 0)
    block_k = 16 if tf32 else _STEP
    row_tiles = ceil_div(geometry.batch * down.output_size * across.output_size, block_k)
    is_brief = splits > 1 and row_tiles * time.output_size < _FEWEST_STEPS * splits
    if not splits or length < _LEAST_BUSY * _ROWS or is_brief:
        return plain
    config = WeightGradientConfig(
        _ROWS,
        block_n,
        block_k,
        _WARPS,
        3,
        diagonal,
        1,
        splits,
        shifts_lines=shifts_lines,
        step_frames=2 if plain.block_n < 128 and time.output_size > 1 else 1,
        slices=slices,
    )
    return division.divided(config, geometry, dtype, gpu)


def _suits(dtype: torch.dtype, gpu: Gpu, tf32: bool = False) -> bool:
    """TF32's steps cannot be shortened to spare registers, so it takes only the cells that have room."""
    return (dtype.itemsize == 2 or tf32) and gpu.arch.startswith("sm_9")


def _keeps_operands_longer() -> bool:
    """Triton 3.9 takes more registers for left operands than 3.7, so the largest cells would spill."""
    import triton

    return not triton.__version__.startswith(("3.6.", "3.7."))


def _can_share(axis: Axis) -> bool:
    """Whether neighbouring outputs read the same inputs, under few enough taps."""
    return forms.can_sum_diagonally(axis) and axis.taps <= _MOST_LINE_TAPS


def _keeps_busy(programs: int, slots: int, least: float = _LEAST_BUSY) -> bool:
    return programs >= least * ceil_div(programs, slots) * slots
