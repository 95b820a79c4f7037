"""The input gradient of pooling.

    dx[i] = the sum of dy[o] over windows o whose argmax is i, or of dy[o] / divisor[o] over those that hold i

The kernel gathers, so one thread writes each element of dx, once. A work item loops over the stride phases
along T and H, so all threads are in the same phase and visit only the taps that reach it.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from voxkern.geometry.pool import PoolGeometry
from voxkern.kernels.indexing import Spatial, decode, in_range
from voxkern.kernels.pool.config import PoolConfig
from voxkern.kernels.pool.layout import gradient_layout, launch_pooling
from voxkern.kernels.pool.rows import argmax_code, counted_taps, load_row, locate_items, store_row
from voxkern.kernels.strided import Strided, rows_of
from voxkern.kernels.tiling import new_accumulator
from voxkern.runtime.plan import Plan


class _ReachingTaps(NamedTuple):
    """The taps that read a given input position, along one axis."""

    tap: tl.tensor  # the first such tap
    output: tl.tensor  # The output whose window holds that tap.
    steps: tl.tensor  # the number of loop steps that visit all such taps


@triton.jit
def _reaching_taps(
    position: tl.tensor, phase: tl.tensor, taps: tl.tensor, AXIS: tl.constexpr, IN_PHASE: tl.constexpr
) -> _ReachingTaps:
    shifted = (phase if IN_PHASE else position) + AXIS.before
    # Solve tap * dilation = shifted, modulo the stride.
    first = shifted // AXIS.gcd % AXIS.tap_step
    if AXIS.inverse > 1:
        first = (first.to(tl.int64) * AXIS.inverse % AXIS.tap_step).to(taps.dtype)
    if AXIS.gcd > 1:
        first = tl.where(shifted % AXIS.gcd == 0, first, taps)
    steps = (taps - (first if IN_PHASE else 0) + (AXIS.tap_step - 1)) // AXIS.tap_step
    return _ReachingTaps(first, (position + AXIS.before - first * AXIS.dilation) // AXIS.stride, steps)


@triton.jit
def _nth_tap(reaching: _ReachingTaps, step: tl.tensor, outputs: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """Return the tap for this loop step, its output position, and whether both exist."""
    tap, output = reaching.tap + step * AXIS.tap_step, reaching.output - step * (AXIS.dilation // AXIS.gcd)
    return tap, output, in_range(output, outputs) & (tap < AXIS.taps)


@triton.jit
def _add_terms(
    acc: tl.tuple, row: tl.tuple, codes: tl.tuple, first_code: tl.tensor, POOL: tl.constexpr
) -> tl.tuple:
    ROW: tl.constexpr = POOL.row
    TAPS: tl.constexpr = ROW.taps
    updated: tl.tuple = []
    for i in tl.static_range(len(acc)):
        total = acc[i]
        for tap in tl.static_range(TAPS):
            if ROW.element_of[i * TAPS + tap] >= 0:
                new = total + row[ROW.element_of[i * TAPS + tap]].to(total.dtype)
                if POOL.is_max:
                    code = first_code + (i if POOL.indices else tap)
                    new = tl.where(codes[ROW.element_of[i * TAPS + tap]].to(code.dtype) == code, new, total)
                total = new
        updated += [total]
    return updated


@triton.jit
def pool_gradient_kernel(
    dy: Strided,
    dx: Strided,
    argmax: Strided,
    grid: tl.tuple,
    window: tl.tuple,
    POOL: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Each thread gathers one work item: per phase, RESULTS inputs along W, by a vector of channels."""
    ROW: tl.constexpr = POOL.row
    RESULTS: tl.constexpr = ROW.results
    outputs, size = rows_of(dy, POOL.index), rows_of(dx, POOL.index)
    taps = Spatial(*decode(window, POOL.index))
    items = locate_items(first_program, grid, POOL, dx.access)
    w = items.w * RESULTS
    if ROW.looped:
        along_w = _reaching_taps(w, w, taps.w, POOL.w, False)

    for phase in range(POOL.t.phases * POOL.h.phases):
        t_phase = tl.cast(phase, POOL.index) // POOL.h.phases
        h_phase = tl.cast(phase, POOL.index) % POOL.h.phases
        first = Spatial(items.t * POOL.t.phases + t_phase, items.h * POOL.h.phases + h_phase, w)  # in dx
        along_t = _reaching_taps(first.t, t_phase, taps.t, POOL.t, POOL.t.phases == POOL.t.stride)
        along_h = _reaching_taps(first.h, h_phase, taps.h, POOL.h, POOL.h.phases == POOL.h.stride)
        acc = [new_accumulator(dy.data, POOL.items, POOL.vector_channels)] * RESULTS
        for t_step in range(along_t.steps):
            t_tap, at_t, t_inside = _nth_tap(along_t, t_step, outputs.t, POOL.t)
            for h_step in range(along_h.steps):
                h_tap, at_h, h_inside = _nth_tap(along_h, h_step, outputs.h, POOL.h)
                for w_step in range(along_w.steps if ROW.looped else 1):
                    w_tap, at_w = 0, items.w * (RESULTS // POOL.w.stride)
                    inside = items.exists & t_inside & h_inside
                    if ROW.looped:
                        w_tap, at_w, w_inside = _nth_tap(along_w, w_step, outputs.w, POOL.w)
                        inside &= w_inside
                    at = Spatial(at_t, at_h, at_w)
                    row = load_row(dy, items, at, inside, 0.0, ROW)
                    codes = row
                    if POOL.is_max:
                        codes = load_row(argmax, items, at, inside, 0, ROW)
                    elif POOL.divisor == 0:
                        area = counted_taps(at_t, size.t, POOL.t, POOL)
                        area *= counted_taps(at_h, size.h, POOL.h, POOL)
                        scaled: tl.tuple = []
                        for i in tl.static_range(len(row)):
                            count = area * counted_taps(at_w + ROW.offsets[i], size.w, POOL.w, POOL)
                            scaled += [row[i].to(acc[0].dtype) / count.to(acc[0].dtype)]
                        row = scaled
                    first_code = argmax_code(first, Spatial(t_tap, h_tap, w_tap), size, POOL)
                    acc = _add_terms(acc, row, codes, first_code, POOL)
        if POOL.divisor != 0:
            acc = [total / POOL.divisor for total in acc]
        store_row(dx, items, first, items.exists & (first.t < size.t) & (first.h < size.h), acc)


def input_gradient(
    plan: Plan, dy: Tensor, argmax: Tensor | None, dx: Tensor, geometry: PoolGeometry, config: PoolConfig
) -> None:
    """Compute the input gradient of a max pooling, or of an average pooling if `argmax` is None."""
    sources = [dy] if argmax is None else [dy, argmax]
    layout = gradient_layout(sources, dx, geometry.axes, config)
    is_max = argmax is not None
    launch_pooling(plan, pool_gradient_kernel, layout, dy, dx, argmax, geometry, is_max, config)
