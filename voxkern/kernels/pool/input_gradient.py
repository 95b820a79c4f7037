"""The input gradient of pooling.

    dx[i] = the sum of dy[o] over the windows o that i won, or of dy[o] / divisor[o] over those that hold i

It gathers: each entry of dx is written once, by one thread. An item covers a stride's worth of lines along
t and h, one after another, so all threads are at the same phase and visit only the taps that reach it.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from voxkern.geometry.pool import PoolGeometry
from voxkern.kernels.indexing import Spatial, decode, in_range
from voxkern.kernels.pool.config import PoolConfig
from voxkern.kernels.pool.layout import gradient_layout, launch_pooling
from voxkern.kernels.pool.lines import counted_taps, label, load_line, locate_items, store_line
from voxkern.kernels.strided import Strided, rows_of
from voxkern.kernels.tiling import new_accumulator
from voxkern.runtime.plan import Plan


class _Reaching(NamedTuple):
    """The taps that reach an input along one axis."""

    tap: tl.tensor  # the first
    output: tl.tensor  # whose window that is in
    steps: tl.tensor  # that find all the others


@triton.jit
def _reaching_taps(
    position: tl.tensor, phase: tl.tensor, taps: tl.tensor, AXIS: tl.constexpr, IN_PHASE: tl.constexpr
) -> _Reaching:
    shifted = (phase if IN_PHASE else position) + AXIS.before
    # It solves tap * dilation = shifted, modulo the stride.
    first = shifted // AXIS.common % AXIS.tap_step
    if AXIS.inverse > 1:
        first = (first.to(tl.int64) * AXIS.inverse % AXIS.tap_step).to(taps.dtype)
    if AXIS.common > 1:
        first = tl.where(shifted % AXIS.common == 0, first, taps)
    steps = (taps - (first if IN_PHASE else 0) + (AXIS.tap_step - 1)) // AXIS.tap_step
    return _Reaching(first, (position + AXIS.before - first * AXIS.dilation) // AXIS.stride, steps)


@triton.jit
def _step(reaching: _Reaching, step: tl.tensor, outputs: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """A tap, its window, and whether both exist."""
    tap, output = reaching.tap + step * AXIS.tap_step, reaching.output - step * (AXIS.dilation // AXIS.common)
    return tap, output, in_range(output, outputs) & (tap < AXIS.taps)


@triton.jit
def _add_terms(
    totals: tl.tuple, line: tl.tuple, labels: tl.tuple, first_label: tl.tensor, POOL: tl.constexpr
) -> tl.tuple:
    LINE: tl.constexpr = POOL.line
    TAPS: tl.constexpr = LINE.taps
    updated: tl.tuple = []
    for slot in tl.static_range(len(totals)):
        total = totals[slot]
        for tap in tl.static_range(TAPS):
            if LINE.entries[slot * TAPS + tap] >= 0:
                more = total + line[LINE.entries[slot * TAPS + tap]].to(total.dtype)
                if POOL.is_max:
                    own = first_label + (slot if POOL.indices else tap)
                    more = tl.where(labels[LINE.entries[slot * TAPS + tap]].to(own.dtype) == own, more, total)
                total = more
        updated += [total]
    return updated


@triton.jit
def pool_gradient_kernel(
    dy: Strided,
    dx: Strided,
    winners: Strided,
    grid: tl.tuple,
    window: tl.tuple,
    POOL: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Each thread gathers one item: a cell of lines of RUN inputs each, in a vector of channels."""
    LINE: tl.constexpr = POOL.line
    RUN: tl.constexpr = LINE.run
    outputs, size = rows_of(dy, POOL.index), rows_of(dx, POOL.index)
    taps = Spatial(*decode(window, POOL.index))
    items = locate_items(first_program, grid, POOL, dx.access)
    w = items.w * RUN
    if LINE.looped:
        along_w = _reaching_taps(w, w, taps.w, POOL.w, False)

    for phase in range(POOL.t.cell * POOL.h.cell):
        t_phase, h_phase = tl.cast(phase, POOL.index) // POOL.h.cell, tl.cast(phase, POOL.index) % POOL.h.cell
        first = Spatial(items.t * POOL.t.cell + t_phase, items.h * POOL.h.cell + h_phase, w)  # input
        along_t = _reaching_taps(first.t, t_phase, taps.t, POOL.t, POOL.t.cell == POOL.t.stride)
        along_h = _reaching_taps(first.h, h_phase, taps.h, POOL.h, POOL.h.cell == POOL.h.stride)
        totals = [new_accumulator(dy.data, POOL.items, POOL.lanes)] * RUN
        for t_step in range(along_t.steps):
            t_tap, at_t, t_inside = _step(along_t, t_step, outputs.t, POOL.t)
            for h_step in range(along_h.steps):
                h_tap, at_h, h_inside = _step(along_h, h_step, outputs.h, POOL.h)
                for w_step in range(along_w.steps if LINE.looped else 1):
                    w_tap, at_w = 0, items.w * (RUN // POOL.w.stride)
                    inside = items.exists & t_inside & h_inside
                    if LINE.looped:
                        w_tap, at_w, w_inside = _step(along_w, w_step, outputs.w, POOL.w)
                        inside &= w_inside
                    at = Spatial(at_t, at_h, at_w)
                    line = load_line(dy, items, at, inside, 0.0, LINE)
                    labels = line
                    if POOL.is_max:
                        labels = load_line(winners, items, at, inside, 0, LINE)
                    elif POOL.divisor == 0:
                        area = counted_taps(at_t, size.t, POOL.t, POOL)
                        area *= counted_taps(at_h, size.h, POOL.h, POOL)
                        shares: tl.tuple = []
                        for i in tl.static_range(len(line)):
                            count = area * counted_taps(at_w + LINE.places[i], size.w, POOL.w, POOL)
                            shares += [line[i].to(totals[0].dtype) / count.to(totals[0].dtype)]
                        line = shares
                    number = label(first, Spatial(t_tap, h_tap, w_tap), size, POOL)
                    totals = _add_terms(totals, line, labels, number, POOL)
        if POOL.divisor != 0:
            totals = [total / POOL.divisor for total in totals]
        store_line(dx, items, first, items.exists & (first.t < size.t) & (first.h < size.h), totals)


def input_gradient(
    plan: Plan,
    grad_output: Tensor,
    winners: Tensor | None,
    gradient: Tensor,
    geometry: PoolGeometry,
    config: PoolConfig,
) -> None:
    """Of a max pooling if there are winners, and else of an average."""
    sources = [grad_output] if winners is None else [grad_output, winners]
    layout = gradient_layout(sources, gradient, geometry.axes, config)
    is_max = winners is not None
    launch_pooling(
        plan, pool_gradient_kernel, layout, grad_output, gradient, winners, geometry, is_max, config
    )
