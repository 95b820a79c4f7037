"""A tile of similarities, computed by matmuls or term by term.

Centre x and t on each tap's mean template, and let p be 1 where x is present (not a skipped NaN). Then

    sum of w (x - t)^2 = (x^2 @ w + p @ w t^2) - 2 x @ w t

Both algorithms return the output and a scale, whose sign records which algorithm ran.
"""

import triton
import triton.language as tl

from voxkern.kernels.simnets.patches import OutputTile, load_patches, table_offset
from voxkern.kernels.simnets.terms import INFINITY, any_of, distances, dot, present


@triton.jit
def similarity_exactly(tile: OutputTile, LAYER: tl.constexpr) -> tl.tuple:
    """Compute the results term by term, as [instances, rows]."""
    source, rows, tables, region, instance = tile
    total = tl.zeros((instance.shape[0], rows.sample.shape[1]), source.outside.dtype)
    for step in range(LAYER.length):
        tap = tl.cast(step, instance.dtype)
        x = load_patches(source, rows, tap, 0, LAYER)
        offset = table_offset(region, instance, tap, LAYER)
        distance, _ = distances(x - tl.load(tables.anchors + offset).to(x.dtype), LAYER)
        terms = distance * tl.load(tables.gains + offset).to(x.dtype)
        if LAYER.normalised:
            terms -= tl.load(tables.logs + offset)
        total += present(terms, x, LAYER)
    return -LAYER.factor * total, tl.full(total.shape, -1.0, total.dtype)


@triton.jit
def _add_present(acc: tl.tensor, x: tl.tensor, table: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """Add the sum of `table` [instances, taps] over the taps at which x is present."""
    if LAYER.skips_nan:
        acc = dot((x == x).to(x.dtype), tl.trans(table), acc, LAYER)
    else:
        acc += tl.sum(table, 1)[None, :]
    return acc


@triton.jit
def similarity_by_matmul(
    tile: OutputTile, exists: tl.tensor, steps: tl.tensor, LAYER: tl.constexpr, RESULTS: tl.constexpr
) -> tl.tuple:
    """Return the results as [rows, instances], and how many of them passed the guard: all or none."""
    source, rows, tables, region, instance = tile
    squares = tl.zeros(exists.shape, source.outside.dtype)
    cross, logs = squares, squares
    for step in range(steps):
        first = tl.cast(step, instance.dtype) * LAYER.block_taps
        lane = tl.arange(0, LAYER.block_taps)[None, :]
        tap = first + lane
        is_tap = tap < LAYER.length
        centre = tl.load(tables.centres + tap, is_tap, 0.0)
        x = load_patches(source, rows, first, lane, LAYER)
        centred = present(x - centre, x, LAYER)
        offset = table_offset(region, tl.trans(instance), tap, LAYER)
        templates = tl.load(tables.anchors + offset).to(x.dtype) - centre
        weights = tl.where(is_tap, tl.load(tables.gains + offset).to(x.dtype), 0.0)
        # A negative weight would hide cancellation from the guard.
        weighted = tl.where(weights < 0, INFINITY, weights) * templates
        squares = dot(centred * centred, tl.trans(weights), squares, LAYER)
        squares = _add_present(squares, x, weighted * templates, LAYER)
        cross = dot(centred, tl.trans(weighted), cross, LAYER)
        if LAYER.normalised:
            logs = _add_present(logs, x, tl.where(is_tap, tl.load(tables.logs + offset), 0.0), LAYER)
    total = squares - 2 * cross
    output = -LAYER.factor * (total - logs)
    is_trusted = (squares <= LAYER.max_cancellation * total) & (tl.abs(output) < INFINITY)
    trusted = tl.where(any_of(exists & ~is_trusted), 0, RESULTS)
    return (output, tl.full(total.shape, 1.0, total.dtype)), trusted
