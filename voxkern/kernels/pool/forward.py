"""The forward pass of pooling.

    y[o] = the maximum, or the mean, over taps k of x[o * stride + k * dilation - before]

A thread reads its windows one input row at a time, in torch's order, so that ties break as they do in torch.
"""

import triton
import triton.language as tl
from torch import Tensor

from voxkern.geometry.pool import PoolGeometry
from voxkern.kernels.indexing import Spatial, decode, in_range
from voxkern.kernels.pool.config import PoolConfig
from voxkern.kernels.pool.layout import forward_layout, launch_pooling
from voxkern.kernels.pool.rows import argmax_code, counted_taps, load_row, locate_items, store_row
from voxkern.kernels.strided import Strided, rows_of
from voxkern.kernels.tiling import new_accumulator
from voxkern.runtime.plan import Plan


@triton.jit
def _first_inside(start: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """Return the input position and the tap number of a window's first tap that is not in the padding."""
    tap = (tl.maximum(-start, 0) + (AXIS.dilation - 1)) // AXIS.dilation
    return start + tap * AXIS.dilation, tap


@triton.jit
def _add_row(acc: tl.tuple, row: tl.tuple, ROW: tl.constexpr) -> tl.tuple:
    TAPS: tl.constexpr = ROW.taps
    updated: tl.tuple = []
    for i in tl.static_range(len(acc)):
        part = row[ROW.element_of[i * TAPS]].to(acc[i].dtype)
        for tap in tl.static_range(1, TAPS):
            part += row[ROW.element_of[i * TAPS + tap]].to(part.dtype)
        updated += [acc[i] + part]
    return updated


@triton.jit
def _compare_row(
    maxima: tl.tuple, codes: tl.tuple, row: tl.tuple, first_code: tl.tensor, POOL: tl.constexpr
) -> tl.tuple:
    ROW: tl.constexpr = POOL.row
    TAPS: tl.constexpr = ROW.taps
    new_maxima: tl.tuple = []
    new_codes: tl.tuple = []
    for i in tl.static_range(len(maxima)):
        best, code = maxima[i], codes[i]
        for tap in tl.static_range(TAPS):
            value = row[ROW.element_of[i * TAPS + tap]].to(best.dtype)
            wins = (value > best) | (value != value)  # as in torch: the first tie wins, or the last NaN
            best = tl.where(wins, value, best)
            if POOL.indices:
                code = tl.where(wins, first_code + ROW.offsets[ROW.element_of[i * TAPS + tap]], code)
            elif POOL.has_argmax:
                code = tl.where(wins, first_code + tap, code)
        new_maxima, new_codes = new_maxima + [best], new_codes + [code]
    return new_maxima, new_codes


@triton.jit
def pool_kernel(
    x: Strided,
    y: Strided,
    argmax: Strided,
    grid: tl.tuple,
    window: tl.tuple,
    POOL: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Each thread reduces the windows of one work item: RESULTS outputs along W, by a vector of channels."""
    ROW: tl.constexpr = POOL.row
    RESULTS: tl.constexpr = ROW.results
    PADDING: tl.constexpr = float("-inf") if POOL.is_max else 0.0
    size, taps = rows_of(x, POOL.index), Spatial(*decode(window, POOL.index))
    items = locate_items(first_program, grid, POOL, x.access)
    first = Spatial(items.t, items.h, items.w * RESULTS)  # the item's first output
    t_start, h_start = first.t * POOL.t.stride - POOL.t.before, first.h * POOL.h.stride - POOL.h.before

    results = [new_accumulator(x.data, POOL.items, POOL.vector_channels) + PADDING] * RESULTS
    codes = [tl.full((POOL.items, POOL.vector_channels), 0, POOL.index)] * RESULTS
    if POOL.has_argmax:
        # Start at the first real element: padding must not be the argmax, even if every element is -inf.
        t, t_first = _first_inside(t_start, POOL.t)
        h, h_first = _first_inside(h_start, POOL.h)
        first_codes: tl.tuple = []
        for i in tl.static_range(RESULTS):
            w, w_first = _first_inside((first.w + i) * POOL.w.stride - POOL.w.before, POOL.w)
            code = argmax_code(Spatial(t, h, w), Spatial(t_first, h_first, w_first), size, POOL)
            first_codes += [codes[i] + code]
        codes = first_codes

    for t_tap in range(taps.t):
        for h_tap in range(taps.h):
            at_t, at_h = t_start + t_tap * POOL.t.dilation, h_start + h_tap * POOL.h.dilation
            inside = items.exists & in_range(at_t, size.t) & in_range(at_h, size.h)
            for step in range(taps.w // ROW.taps if ROW.looped else 1):
                at = Spatial(at_t, at_h, first.w * POOL.w.stride + step * (ROW.taps * POOL.w.dilation))
                row = load_row(x, items, at, inside, PADDING, ROW)
                if POOL.is_max:
                    first_code = argmax_code(at, Spatial(t_tap, h_tap, step * ROW.taps), size, POOL)
                    results, codes = _compare_row(results, codes, row, first_code, POOL)
                else:
                    results = _add_row(results, row, ROW)

    if POOL.divisor != 0:
        results = [total / POOL.divisor for total in results]
    elif not POOL.is_max:
        area = counted_taps(first.t, size.t, POOL.t, POOL) * counted_taps(first.h, size.h, POOL.h, POOL)
        counts = [area * counted_taps(first.w + i, size.w, POOL.w, POOL) for i in tl.tuple(range(RESULTS))]
        results = [results[i] / counts[i].to(results[i].dtype) for i in tl.tuple(range(RESULTS))]
    store_row(y, items, first, items.exists, results)
    if POOL.has_argmax:
        store_row(argmax, items, first, items.exists, codes)


def forward(
    plan: Plan,
    input: Tensor,
    output: Tensor,
    argmax: Tensor | None,
    geometry: PoolGeometry,
    is_max: bool,
    config: PoolConfig,
) -> None:
    """Compute the output, and the argmax unless it is None."""
    layout = forward_layout(input, [output] if argmax is None else [output, argmax], geometry.axes[2], config)
    launch_pooling(plan, pool_kernel, layout, input, output, argmax, geometry, is_max, config)
