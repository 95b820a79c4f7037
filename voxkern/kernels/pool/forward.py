"""The forward pass of pooling.

    y[o] = the maximum, or the mean, over taps k of x[o * stride + k * dilation - before]

A thread walks its windows a line at a time, in torch's order, which is what decides ties.
"""

import triton
import triton.language as tl
from torch import Tensor

from voxkern.geometry.pool import PoolGeometry
from voxkern.kernels.indexing import Spatial, decode, in_range
from voxkern.kernels.pool.config import PoolConfig
from voxkern.kernels.pool.layout import forward_layout, launch_pooling
from voxkern.kernels.pool.lines import counted_taps, label, load_line, locate_items, store_line
from voxkern.kernels.strided import Strided, rows_of
from voxkern.kernels.tiling import new_accumulator
from voxkern.runtime.plan import Plan


@triton.jit
def _first_inside(start: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """The position and the number of a window's first tap in the input."""
    tap = (tl.maximum(-start, 0) + (AXIS.dilation - 1)) // AXIS.dilation
    return start + tap * AXIS.dilation, tap


@triton.jit
def _add_line(totals: tl.tuple, line: tl.tuple, LINE: tl.constexpr) -> tl.tuple:
    TAPS: tl.constexpr = LINE.taps
    updated: tl.tuple = []
    for slot in tl.static_range(len(totals)):
        part = line[LINE.entries[slot * TAPS]].to(totals[slot].dtype)
        for tap in tl.static_range(1, TAPS):
            part += line[LINE.entries[slot * TAPS + tap]].to(part.dtype)
        updated += [totals[slot] + part]
    return updated


@triton.jit
def _compare_line(
    bests: tl.tuple, labels: tl.tuple, line: tl.tuple, first_label: tl.tensor, POOL: tl.constexpr
) -> tl.tuple:
    LINE: tl.constexpr = POOL.line
    TAPS: tl.constexpr = LINE.taps
    new_bests: tl.tuple = []
    new_labels: tl.tuple = []
    for slot in tl.static_range(len(bests)):
        best, winner = bests[slot], labels[slot]
        for tap in tl.static_range(TAPS):
            value = line[LINE.entries[slot * TAPS + tap]].to(best.dtype)
            wins = (value > best) | (value != value)  # as in torch: the first of equals, but the last NaN
            best = tl.where(wins, value, best)
            if POOL.indices:
                winner = tl.where(wins, first_label + LINE.places[LINE.entries[slot * TAPS + tap]], winner)
            elif POOL.has_winners:
                winner = tl.where(wins, first_label + tap, winner)
        new_bests, new_labels = new_bests + [best], new_labels + [winner]
    return new_bests, new_labels


@triton.jit
def pool_kernel(
    x: Strided,
    y: Strided,
    winners: Strided,
    grid: tl.tuple,
    window: tl.tuple,
    POOL: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Each thread reduces the windows of one item: RUN outputs along w, in a vector of channels."""
    LINE: tl.constexpr = POOL.line
    RUN: tl.constexpr = LINE.run
    PADDING: tl.constexpr = float("-inf") if POOL.is_max else 0.0
    size, taps = rows_of(x, POOL.index), Spatial(*decode(window, POOL.index))
    items = locate_items(first_program, grid, POOL, x.access)
    first = Spatial(items.t, items.h, items.w * RUN)  # output
    t_start, h_start = first.t * POOL.t.stride - POOL.t.before, first.h * POOL.h.stride - POOL.h.before

    results = [new_accumulator(x.data, POOL.items, POOL.lanes) + PADDING] * RUN
    labels = [tl.full((POOL.items, POOL.lanes), 0, POOL.index)] * RUN
    if POOL.has_winners:
        # Padding is -inf and so never wins. If nothing else does, the first real entry has.
        t, t_first = _first_inside(t_start, POOL.t)
        h, h_first = _first_inside(h_start, POOL.h)
        firsts: tl.tuple = []
        for slot in tl.static_range(RUN):
            w, w_first = _first_inside((first.w + slot) * POOL.w.stride - POOL.w.before, POOL.w)
            its_label = label(Spatial(t, h, w), Spatial(t_first, h_first, w_first), size, POOL)
            firsts += [labels[slot] + its_label]
        labels = firsts

    for t_tap in range(taps.t):
        for h_tap in range(taps.h):
            at_t, at_h = t_start + t_tap * POOL.t.dilation, h_start + h_tap * POOL.h.dilation
            inside = items.exists & in_range(at_t, size.t) & in_range(at_h, size.h)
            for step in range(taps.w // LINE.taps if LINE.looped else 1):
                at = Spatial(at_t, at_h, first.w * POOL.w.stride + step * (LINE.taps * POOL.w.dilation))
                line = load_line(x, items, at, inside, PADDING, LINE)
                if POOL.is_max:
                    number = label(at, Spatial(t_tap, h_tap, step * LINE.taps), size, POOL)
                    results, labels = _compare_line(results, labels, line, number, POOL)
                else:
                    results = _add_line(results, line, LINE)

    if POOL.divisor != 0:
        results = [total / POOL.divisor for total in results]
    elif not POOL.is_max:
        area = counted_taps(first.t, size.t, POOL.t, POOL) * counted_taps(first.h, size.h, POOL.h, POOL)
        counts = [area * counted_taps(first.w + i, size.w, POOL.w, POOL) for i in tl.tuple(range(RUN))]
        results = [results[i] / counts[i].to(results[i].dtype) for i in tl.tuple(range(RUN))]
    store_line(y, items, first, items.exists, results)
    if POOL.has_winners:
        store_line(winners, items, first, items.exists, labels)


def forward(
    plan: Plan,
    input: Tensor,
    output: Tensor,
    winners: Tensor | None,
    geometry: PoolGeometry,
    is_max: bool,
    config: PoolConfig,
) -> None:
    """Fills the output, and the winners if there are any."""
    layout = forward_layout(
        input, [output] if winners is None else [output, winners], geometry.axes[2], config
    )
    launch_pooling(plan, pool_kernel, layout, input, output, winners, geometry, is_max, config)
