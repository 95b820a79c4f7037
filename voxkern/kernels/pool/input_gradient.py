"""dx[i] = the sum of dy[o] over the windows o that i won, or of dy[o] / divisor[o] over those that hold i.

It gathers: each entry of dx is written once, by one thread. An item covers a stride's worth of lines along
D and H, one after another, so all threads are at the same phase and visit only the taps that reach it.
"""

import triton
import triton.language as tl
from torch import Tensor

from voxkern.geometry.pool import PoolGeometry
from voxkern.kernels.indexing import decode, in_range, new_accumulator, repeated
from voxkern.kernels.pool.config import PoolConfig
from voxkern.kernels.pool.lines import counted_taps, label, load_line, locate_items, open_volume, store_line
from voxkern.kernels.pool.plan import gradient_plan, launch_plan


@triton.jit
def _reaching_taps(
    position: tl.tensor, phase: tl.tensor, taps: tl.tensor, AXIS: tl.constexpr, IN_PHASE: tl.constexpr
) -> tl.tuple:
    """The first tap that reaches `position`, its window, and how many steps find all the others."""
    shifted = (phase if IN_PHASE else position) + AXIS.before
    # It solves tap * dilation = shifted, modulo the stride.
    first = shifted // AXIS.common % AXIS.tap_step
    if AXIS.inverse > 1:
        first = (first.to(tl.int64) * AXIS.inverse % AXIS.tap_step).to(taps.dtype)
    if AXIS.common > 1:
        first = tl.where(shifted % AXIS.common == 0, first, taps)
    steps = (taps - (first if IN_PHASE else 0) + (AXIS.tap_step - 1)) // AXIS.tap_step
    return first, (position + AXIS.before - first * AXIS.dilation) // AXIS.stride, steps


@triton.jit
def _step(reaching: tl.tuple, step: tl.tensor, outputs: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """A tap, its window, and whether both exist."""
    tap, output = reaching[0] + step * AXIS.tap_step, reaching[1] - step * (AXIS.dilation // AXIS.common)
    return tap, output, in_range(output, outputs) & (tap < AXIS.taps)


@triton.jit
def _add_terms(
    totals: tl.tuple,
    line: tl.tuple,
    labels: tl.tuple,
    first_label: tl.tensor,
    LINE: tl.constexpr,
    FORMULA: tl.constexpr,
) -> tl.tuple:
    TAPS: tl.constexpr = LINE.taps
    updated: tl.tuple = ()
    for slot in tl.static_range(len(totals)):
        total = totals[slot]
        for tap in tl.static_range(TAPS):
            if LINE.entries[slot * TAPS + tap] >= 0:
                more = total + line[LINE.entries[slot * TAPS + tap]].to(total.dtype)
                if FORMULA.is_max:
                    own = first_label + (slot if FORMULA.indices else tap)
                    more = tl.where(labels[LINE.entries[slot * TAPS + tap]].to(own.dtype) == own, more, total)
                total = more
        updated = updated + (total,)
    return updated


@triton.jit
def pool_gradient_kernel(
    grad_output: tl.tensor,
    grad_input: tl.tensor,
    winners: tl.tensor,
    source_strides: tl.tuple,
    result_strides: tl.tuple,
    winners_strides: tl.tuple,
    source_size: tl.tuple,
    result_size: tl.tuple,
    grid: tl.tuple,
    window: tl.tuple,
    D: tl.constexpr,
    H: tl.constexpr,
    W: tl.constexpr,
    LINE: tl.constexpr,
    FORMULA: tl.constexpr,
    SOURCE: tl.constexpr,
    RESULT: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    ITEMS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    RUN: tl.constexpr = LINE.run
    outputs, size, taps = decode(source_size, INDEX), decode(result_size, INDEX), decode(window, INDEX)
    exists, sample, group, d_cell, h_cell, run = locate_items(grid, GROUPS, ITEMS, RESULT, INDEX)
    source = open_volume(grad_output, source_strides, sample, group, LANES, SOURCE)
    record = open_volume(winners, winners_strides, sample, group, LANES, SOURCE)
    target = open_volume(grad_input, result_strides, sample, group, LANES, RESULT)
    w = run * RUN
    if LINE.looped:
        along_w = _reaching_taps(w, w, taps[2], W, False)

    for phase in range(D.cell * H.cell):
        d_phase, h_phase = tl.cast(phase, INDEX) // H.cell, tl.cast(phase, INDEX) % H.cell
        d, h = d_cell * D.cell + d_phase, h_cell * H.cell + h_phase
        along_d = _reaching_taps(d, d_phase, taps[0], D, D.cell == D.stride)
        along_h = _reaching_taps(h, h_phase, taps[1], H, H.cell == H.stride)
        totals = repeated(new_accumulator(grad_output, ITEMS, LANES), RUN)
        for d_step in range(along_d[2]):
            d_tap, at_d, d_inside = _step(along_d, d_step, outputs[0], D)
            for h_step in range(along_h[2]):
                h_tap, at_h, h_inside = _step(along_h, h_step, outputs[1], H)
                for w_step in range(along_w[2] if LINE.looped else 1):
                    if LINE.looped:
                        w_tap, at_w, inside = _step(along_w, w_step, outputs[2], W)
                        inside = inside & exists & d_inside & h_inside
                    else:
                        w_tap, at_w, inside = 0, run * (RUN // W.stride), exists & d_inside & h_inside
                    line = load_line(source, at_d, at_h, at_w, outputs[2], inside, 0.0, LINE, SOURCE)
                    labels = line
                    if FORMULA.is_max:
                        labels = load_line(record, at_d, at_h, at_w, outputs[2], inside, 0, LINE, SOURCE)
                    elif FORMULA.divisor == 0:
                        area = counted_taps(at_d, size[0], D, FORMULA)
                        area *= counted_taps(at_h, size[1], H, FORMULA)
                        shares: tl.tuple = ()
                        for i in tl.static_range(len(line)):
                            count = area * counted_taps(at_w + LINE.places[i], size[2], W, FORMULA)
                            shares = shares + (line[i].to(totals[0].dtype) / count.to(totals[0].dtype),)
                        line = shares
                    number = label((d, h, w), (d_tap, h_tap, w_tap), size, H, W, FORMULA)
                    totals = _add_terms(totals, line, labels, number, LINE, FORMULA)
        if FORMULA.divisor != 0:
            means: tl.tuple = ()
            for slot in tl.static_range(RUN):
                means = means + (totals[slot] / FORMULA.divisor,)
            totals = means
        store_line(target, d, h, w, size[2], exists & (d < size[0]) & (h < size[1]), totals, RESULT)


def input_gradient(
    grad_output: Tensor, winners: Tensor | None, gradient: Tensor, geometry: PoolGeometry, config: PoolConfig
) -> None:
    """Of a max pooling if there are winners, and else of an average."""
    sources = [grad_output] if winners is None else [grad_output, winners]
    plan = gradient_plan(sources, gradient, geometry.axes, config)
    is_max = winners is not None
    launch_plan(pool_gradient_kernel, plan, grad_output, gradient, winners, geometry, is_max, config)
