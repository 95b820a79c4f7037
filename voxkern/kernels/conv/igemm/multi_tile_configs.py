"""The defaults that use multi-accumulator tiles, where those won on an H100.

Each `with_*` function takes a config, and returns it unless the layer and the GPU suit something better.
These tiles fill an SM with 8 warps, so they need Hopper's shared memory and enough work for every SM.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import Axis, ceil_div
from voxkern.kernels.conv.config import ConvConfig, MatrixConfig, WeightGradientConfig
from voxkern.kernels.conv.igemm import division, heuristic, variants
from voxkern.kernels.conv.problem import ConvProblem, can_sum_diagonally
from voxkern.kernels.vectors import padded_channels
from voxkern.runtime.device import Gpu

_BLOCK_M, _BLOCK_K, _WARPS = 128, 32, 8
_MAX_COLUMNS = 288  # Over all of a tile's accumulators, which then take 144 registers.
_MAX_OUTPUT_ROWS = 4
_MIN_FILTER_TILE = 512  # In elements. An asynchronous load takes at least 4 bytes for each thread.
_MAX_INPUT_TILES = 16  # A step holds them all in registers.
_STORE_BYTES = 32 * 1024  # The shared memory that a store takes, beside the pipeline.
_MAX_SHARED_TAPS = 3
_MIN_BUSY = 0.7  # The fraction of the SMs, or of a tile's rows, that must have work.
_MIN_WGRAD_STEPS = 32  # Fewer would not pay for storing a program's partial sums.


class _Columns(NamedTuple):
    """The accumulators of one output row."""

    block_n: int
    sub_tiles: int  # Along N.
    in_flight: int  # In a depth loop.

    @property
    def accumulators(self) -> int:
        return self.sub_tiles * self.in_flight


def default_config(problem: ConvProblem, gpu: Gpu) -> Any:
    plain = heuristic.plain_config(problem, gpu)
    if problem.direction == "wgrad":
        return _with_shifts(plain, problem, gpu)
    if problem.direction == "dgrad" and variants.phases_fit_a_tile(variants.gemm_layer(problem)):
        return with_room_for_parts(_with_phases(plain, problem, gpu), problem, gpu)
    return with_room_for_parts(_with_output_rows(plain, problem, gpu), problem, gpu)


def _with_output_rows(plain: ConvConfig, problem: ConvProblem, gpu: Gpu) -> ConvConfig:
    geometry = variants.product(problem)
    columns = _choose_columns(plain, geometry)
    if _plain_loop_wins(plain, columns, problem) or not _has_registers(columns, problem, gpu):
        return plain
    rows, block_k = _choose_rows_and_step(columns, problem)
    if not _rows_pay_off(rows, columns, geometry) or columns.block_n * block_k < _MIN_FILTER_TILE:
        return plain
    block_m, warps, stages = _BLOCK_M, _WARPS, 3
    if columns.accumulators > 1:  # Two programs to an SM hide each other's waits.
        block_m, warps = _BLOCK_M // 2, _WARPS // 2
        stages = 2 if block_k == _BLOCK_K else 3  # Shorter steps need more of them in flight.
    block_n, slices, in_flight = columns
    config = ConvConfig(block_m, block_n, block_k, warps, stages, in_flight > 1, 1, lines=rows, slices=slices)
    config = division.divided(config, problem, gpu)
    slots = division.resident_programs(warps, gpu)
    return config if _keeps_busy(division.count_programs(config, geometry), slots) else plain


def _choose_columns(plain: ConvConfig, geometry: ConvGeometry) -> _Columns:
    time, (block_n, sub_tiles) = geometry.axes[0], _split_n(plain, geometry)
    if sub_tiles > 1 and _can_share(time) and time.size < _MIN_BUSY * time.output_size:
        return _Columns(block_n, 1, time.taps)  # Much of time is padding, which only a depth loop skips.
    return _Columns(block_n, sub_tiles, time.taps if plain.diagonal and block_n <= 32 else 1)


def _plain_loop_wins(plain: ConvConfig, columns: _Columns, problem: ConvProblem) -> bool:
    """Split-K ran faster without output rows. So did a depth loop with 128-byte steps, or just one step."""
    geometry = variants.product(problem)
    channels = padded_channels(geometry.in_channels, problem.dtype)
    has_long_steps = columns.block_n == 32 and channels * problem.dtype.itemsize % 128 == 0
    is_one_step = geometry.taps // _row_axis(geometry).taps * channels == columns.in_flight * _BLOCK_K
    return plain.splits > 1 or (columns.in_flight > 1 and (has_long_steps or is_one_step))


def _has_registers(columns: _Columns, problem: ConvProblem, gpu: Gpu) -> bool:
    """TF32's steps cannot be shortened to spare registers, so it takes only the tiles that have room."""
    geometry = variants.product(problem)
    is_tight = columns.accumulators > 1 or _stores_scalars(columns, problem)
    copies = set(geometry.padding_modes) != {"zeros"} or geometry.upsample
    # A step that runs across taps takes an address for each column.
    alignment = 16 if is_tight or problem.tf32 or copies else 8
    is_aligned = padded_channels(geometry.in_channels, problem.dtype) % alignment == 0
    return is_aligned and _suits(problem, gpu, allows_tf32=not is_tight)


def _stores_scalars(columns: _Columns, problem: ConvProblem) -> bool:
    """Return whether the output cannot be stored in vectors, which costs a register for each element."""
    geometry = variants.product(problem)
    channels_last = problem.channels_last and not variants.uses_col2im(problem)  # col2im reads NCDHW.
    inner = geometry.out_channels if channels_last else geometry.axes[2].output_size
    return inner % 8 != 0 and columns.block_n > 16


def _choose_rows_and_step(columns: _Columns, problem: ConvProblem) -> tuple[int, int]:
    """Return the number of output rows, and block_k."""
    geometry, stores_scalars = variants.product(problem), _stores_scalars(columns, problem)
    channels = padded_channels(geometry.in_channels, problem.dtype)
    rows = min(_MAX_COLUMNS // (columns.accumulators * max(columns.block_n, 32)), _MAX_OUTPUT_ROWS)
    if stores_scalars:
        is_along_h = variants.axis_of_output_rows(geometry.axes) == 1
        rows = 2 if columns.sub_tiles * columns.block_n <= 64 and is_along_h else 1
    if columns.accumulators > 1 and (stores_scalars or _keeps_operands_longer()):
        return min(rows, 2), 16
    if columns.accumulators == 1 and channels >= 64:
        rows = min(rows, 2)  # Four output rows won only with fewer channels.
    return rows, 16 if problem.tf32 or channels % _BLOCK_K == 16 else _BLOCK_K


def _rows_pay_off(rows: int, columns: _Columns, geometry: ConvGeometry) -> bool:
    # A narrow layer gains only in a depth loop. One too small for that would just compile another kernel.
    wants_depth_loop = columns.block_n <= 32 and columns.sub_tiles == 1 and _can_share(geometry.axes[0])
    if wants_depth_loop and (columns.in_flight == 1 or variants.axis_of_output_rows(geometry.axes) == 0):
        return False
    axis = _row_axis(geometry)
    return rows > 1 and _can_share(axis) and _keeps_busy(axis.output_size, rows)


def _with_phases(plain: ConvConfig, problem: ConvProblem, gpu: Gpu) -> ConvConfig:
    """A launch for each phase won where each fills the GPU. But in NCDHW a phase stores single elements."""
    layer, programs = variants.gemm_layer(problem), division.count_programs(plain, variants.product(problem))
    is_large = programs >= division.resident_programs(plain.num_warps, gpu)
    if not _suits(problem, gpu, allows_tf32=False) or (is_large and problem.channels_last):
        return plain
    rows = 2 if _can_share(_row_axis(layer)) and not _keeps_operands_longer() else 1
    outputs, inputs, filters = _count_phase_tiles(layer, rows)
    block_n = min(plain.block_n, 256 // outputs)
    block_k, stages = _BLOCK_K if inputs <= 4 else 16, 3 if inputs <= 8 else 2
    stage_bytes = block_k * (inputs * _BLOCK_M + filters * block_n) * problem.dtype.itemsize
    if inputs > _MAX_INPUT_TILES or stages * stage_bytes > gpu.shared_memory - _STORE_BYTES:
        return plain
    is_small = block_n * block_k < _MIN_FILTER_TILE
    block_m, warps = (_BLOCK_M // 2, _WARPS // 2) if is_small else (_BLOCK_M, _WARPS)
    config = ConvConfig(block_m, block_n, block_k, warps, stages, False, 1, lines=rows, phases=True)
    return division.divided(config, problem, gpu)


def _count_phase_tiles(layer: ConvGeometry, rows: int) -> tuple[int, int, int]:
    """Return the accumulators of a tile that holds every phase, and a step's input and filter tiles."""
    strided, row_taps = [axis for axis in layer.axes if axis.stride > 1], _row_axis(layer).taps
    inputs = math.prod(min(axis.taps, axis.span // 2 + 1) for axis in strided)
    filters = math.prod(axis.taps for axis in strided)
    if rows > 1:
        inputs, filters = inputs * (row_taps + 1), filters * row_taps
    return rows * 2 ** len(strided), inputs, filters


def _with_shifts(plain: WeightGradientConfig, problem: ConvProblem, gpu: Gpu) -> WeightGradientConfig:
    geometry = variants.product(problem)
    (t, h, w), (diagonal, shifts_h) = geometry.axes, _choose_shifts(plain.block_n, geometry)
    block_n, slices = _split_n(plain, geometry)
    has_won = block_n == 64 if problem.tf32 else block_n <= 32  # Other widths ran faster without shifts.
    if not (_suits(problem, gpu) and has_won and (diagonal or shifts_h)):
        return plain
    taps = (1 if diagonal else t.taps) * (1 if shifts_h else h.taps) * w.taps
    m, block_k = taps * padded_channels(geometry.in_channels, problem.dtype), 16 if problem.tf32 else _BLOCK_K
    tiles = ceil_div(m, _BLOCK_M) * ceil_div(geometry.out_channels, plain.block_n) * geometry.groups
    steps = ceil_div(geometry.batch * h.output_size * w.output_size, block_k) * t.output_size
    splits = _split_k_count(tiles, steps, gpu)
    if not splits or m < _MIN_BUSY * _BLOCK_M:
        return plain
    step_frames = 2 if plain.block_n < 128 and t.output_size > 1 else 1
    config = WeightGradientConfig(_BLOCK_M, block_n, block_k, _WARPS, 3, diagonal, 1, splits, slices=slices)
    return division.divided(replace(config, shifts_lines=shifts_h, step_frames=step_frames), problem, gpu)


def _choose_shifts(block_n: int, geometry: ConvGeometry) -> tuple[bool, bool]:
    """Return whether wgrad's taps along time, and those along h, shift dy and not x."""
    t, h, _ = geometry.axes
    # A depth loop meets every input frame with every time tap, which wastes much of a short one.
    min_frames = (8 if block_n == 64 and _can_share(h) else 4) * (t.taps - 1)
    shifts_t = _can_share(t) and t.output_size >= min_frames
    # Only the narrowest tiles have registers for both. Middling ones gain more from steps of two frames.
    shifts_h = _can_share(h) and not (shifts_t and block_n == 64)
    return shifts_t and (block_n <= 64 or not shifts_h), shifts_h


def _split_k_count(tiles: int, steps: int, gpu: Gpu) -> int:
    """Return the count that fills one to three waves, or 0 if none does with enough steps per split."""
    counts = (max(waves * gpu.sm_count // tiles, 1) for waves in (1, 2, 3))
    splits = next((count for count in counts if _keeps_busy(count * tiles, gpu.sm_count, 0.85)), 0)
    return 0 if splits > 1 and steps < _MIN_WGRAD_STEPS * splits else splits


def with_room_for_parts(config: Any, problem: ConvProblem, gpu: Gpu) -> Any:
    """Shrink the tile as far as a fused op's concatenated inputs and moments need."""
    parts = problem.fusion.parts
    if not parts or config.lines == 1:
        return config
    if any(channels % config.block_k for channels in parts):  # Each step must lie under one tap.
        return heuristic.plain_config(problem, gpu)
    # With 3 output rows, a depth loop has no registers for a second input's addresses or for Welford state.
    if config.diagonal and config.lines > 2 and (len(parts) > 1 or problem.fusion.gives_moments):
        return division.divided(replace(config, lines=2), problem, gpu)
    return config


def with_long_epilogue(config: ConvConfig, problem: ConvProblem, gpu: Gpu) -> ConvConfig:
    """Leave registers for an epilogue that loads several tiles, as CoordConv's does."""
    if config.diagonal:
        plain: ConvConfig = heuristic.plain_config(problem, gpu)
        would_spill = plain.num_warps == 4 and (plain.block_k == 16 or _keeps_operands_longer())
        return replace(plain, block_m=_BLOCK_M // 2) if would_spill else plain
    return replace(config, lines=min(config.lines, 2 if config.slices * config.block_n <= 64 else 1))


def has_room_to_fuse(config: MatrixConfig, problem: ConvProblem) -> bool:
    """Return whether a config's accumulators take no more registers than the largest default's."""
    t, h, _ = variants.product(problem).axes
    rows = config.lines if isinstance(config, ConvConfig) else 1
    if isinstance(config, WeightGradientConfig) and config.shifts_lines:
        rows = h.taps
    columns = (t.taps if config.diagonal else 1) * rows * config.slices * config.block_n
    return config.block_m * columns // config.num_warps <= _BLOCK_M * _MAX_COLUMNS // _WARPS


def _split_n(plain: MatrixConfig, geometry: ConvGeometry) -> tuple[int, int]:
    """Return block_n, and the number of N sub-tiles."""
    return (32, 3) if geometry.out_channels == 96 else (plain.block_n, 1)


def _row_axis(geometry: ConvGeometry) -> Axis:
    return geometry.axes[variants.axis_of_output_rows(geometry.axes)]


def _suits(problem: ConvProblem, gpu: Gpu, allows_tf32: bool = True) -> bool:
    return (problem.dtype.itemsize == 2 or (problem.tf32 and allows_tf32)) and gpu.arch.startswith("sm_9")


def _keeps_operands_longer() -> bool:
    """Triton 3.9 takes more registers for left operands than 3.7, so the largest tiles would spill."""
    import triton

    return not triton.__version__.startswith(("3.6.", "3.7."))


def _can_share(axis: Axis) -> bool:
    """Return whether neighbouring outputs read the same inputs, under few enough taps."""
    return can_sum_diagonally(axis) and axis.taps <= _MAX_SHARED_TAPS


def _keeps_busy(work: int, slots: int, min_busy: float = _MIN_BUSY) -> bool:
    """Return whether the work fills enough of its waves, of `slots` each."""
    return work >= min_busy * ceil_div(work, slots) * slots
