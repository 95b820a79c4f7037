"""y[o] = the maximum, or the mean, over taps k of x[o * stride + k * dilation - before].

A thread walks its windows a line at a time, in torch's order, which is what decides ties.
"""

import triton
import triton.language as tl
from torch import Tensor

from voxkern.geometry.pool import PoolGeometry
from voxkern.kernels.indexing import decode, in_range, new_accumulator, repeated
from voxkern.kernels.pool.config import PoolConfig
from voxkern.kernels.pool.lines import counted_taps, label, load_line, locate_items, open_volume, store_line
from voxkern.kernels.pool.plan import forward_plan, launch_plan


@triton.jit
def _first_inside(start: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """The position and the number of a window's first tap in the input."""
    tap = (tl.maximum(-start, 0) + (AXIS.dilation - 1)) // AXIS.dilation
    return start + tap * AXIS.dilation, tap


@triton.jit
def _add_line(totals: tl.tuple, line: tl.tuple, LINE: tl.constexpr) -> tl.tuple:
    TAPS: tl.constexpr = LINE.taps
    updated: tl.tuple = ()
    for slot in tl.static_range(len(totals)):
        part = line[LINE.entries[slot * TAPS]].to(totals[slot].dtype)
        for tap in tl.static_range(1, TAPS):
            part += line[LINE.entries[slot * TAPS + tap]].to(part.dtype)
        updated = updated + (totals[slot] + part,)
    return updated


@triton.jit
def _compare_line(
    bests: tl.tuple,
    labels: tl.tuple,
    line: tl.tuple,
    first_label: tl.tensor,
    LINE: tl.constexpr,
    FORMULA: tl.constexpr,
) -> tl.tuple:
    TAPS: tl.constexpr = LINE.taps
    new_bests: tl.tuple = ()
    new_labels: tl.tuple = ()
    for slot in tl.static_range(len(bests)):
        best, winner = bests[slot], labels[slot]
        for tap in tl.static_range(TAPS):
            value = line[LINE.entries[slot * TAPS + tap]].to(best.dtype)
            wins = (value > best) | (value != value)  # as in torch: the first of equals, but the last NaN
            best = tl.where(wins, value, best)
            if FORMULA.indices:
                winner = tl.where(wins, first_label + LINE.places[LINE.entries[slot * TAPS + tap]], winner)
            elif FORMULA.has_winners:
                winner = tl.where(wins, first_label + tap, winner)
        new_bests, new_labels = new_bests + (best,), new_labels + (winner,)
    return new_bests, new_labels


@triton.jit
def pool_kernel(
    input: tl.tensor,
    output: tl.tensor,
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
    PADDING: tl.constexpr = float("-inf") if FORMULA.is_max else 0.0
    size, taps = decode(source_size, INDEX), decode(window, INDEX)
    exists, sample, group, d, h, run = locate_items(grid, GROUPS, ITEMS, SOURCE, INDEX)
    w = run * RUN
    d_start, h_start = d * D.stride - D.before, h * H.stride - H.before
    source = open_volume(input, source_strides, sample, group, LANES, SOURCE)

    results = repeated(new_accumulator(input, ITEMS, LANES) + PADDING, RUN)
    labels = repeated(tl.zeros((ITEMS, LANES), INDEX), RUN)
    if FORMULA.has_winners:
        # Padding is -inf and so never wins. If nothing else does, the first real entry has.
        first_d, first_h = _first_inside(d_start, D), _first_inside(h_start, H)
        firsts: tl.tuple = ()
        for slot in tl.static_range(RUN):
            first_w = _first_inside((w + slot) * W.stride - W.before, W)
            position, tap = (first_d[0], first_h[0], first_w[0]), (first_d[1], first_h[1], first_w[1])
            firsts = firsts + (labels[slot] + label(position, tap, size, H, W, FORMULA),)
        labels = firsts

    for d_tap in range(taps[0]):
        for h_tap in range(taps[1]):
            at_d, at_h = d_start + d_tap * D.dilation, h_start + h_tap * H.dilation
            inside = exists & in_range(at_d, size[0]) & in_range(at_h, size[1])
            for step in range(taps[2] // LINE.taps if LINE.looped else 1):
                at_w = w * W.stride + step * (LINE.taps * W.dilation)
                line = load_line(source, at_d, at_h, at_w, size[2], inside, PADDING, LINE, SOURCE)
                if FORMULA.is_max:
                    number = label((at_d, at_h, at_w), (d_tap, h_tap, step * LINE.taps), size, H, W, FORMULA)
                    results, labels = _compare_line(results, labels, line, number, LINE, FORMULA)
                else:
                    results = _add_line(results, line, LINE)

    if not FORMULA.is_max:
        means: tl.tuple = ()
        for slot in tl.static_range(RUN):
            if FORMULA.divisor != 0:
                means = means + (results[slot] / FORMULA.divisor,)
            else:
                count = counted_taps(d, size[0], D, FORMULA) * counted_taps(h, size[1], H, FORMULA)
                count *= counted_taps(w + slot, size[2], W, FORMULA)
                means = means + (results[slot] / count.to(results[slot].dtype),)
        results = means
    width = decode(result_size, INDEX)[2]
    target = open_volume(output, result_strides, sample, group, LANES, RESULT)
    store_line(target, d, h, w, width, exists, results, RESULT)
    if FORMULA.has_winners:
        record = open_volume(winners, winners_strides, sample, group, LANES, RESULT)
        store_line(record, d, h, w, width, exists, labels, RESULT)


def forward(
    input: Tensor,
    output: Tensor,
    winners: Tensor | None,
    geometry: PoolGeometry,
    is_max: bool,
    config: PoolConfig,
) -> None:
    """Fills the output, and the winners if there are any."""
    plan = forward_plan(input, [output] if winners is None else [output, winners], geometry.axes[2], config)
    launch_plan(pool_kernel, plan, input, output, winners, geometry, is_max, config)
