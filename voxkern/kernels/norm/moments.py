"""The statistics pass. `portable/norm/moments.py` describes moments.

Partials are a tensor [N, C, parts, 3] in the accumulator's dtype, with any strides. Each part describes some
of a channel's entries by (count, mean, M2), where M2 is the sum of their squared distances from that mean.
Parts may differ in size, and one that is empty is (0, 0, 0). Any kernel may write them, such as a
convolution's epilogue. Unlike sums of squares, they lose nothing when the data is far from zero.
"""

import torch
import triton
import triton.language as tl

from voxkern.kernels.norm.sets import BLOCK, MOST_CHANNELS, Sets, count_items, launch_sets, load_items
from voxkern.kernels.norm.tiles import Volume, load, rows_at, store_partials, take_span, zero_tile
from voxkern.kernels.tiling import program_number
from voxkern.runtime.plan import Plan


@triton.jit
def norm_moments_kernel(
    input: Volume, partials: tl.tensor, sizes: tl.tuple, TILE: tl.constexpr, first_program: tl.tensor | None
) -> None:
    """Welford's update in each entry of the tile, so that threads meet only at the end."""
    span, channel = take_span(sizes, TILE, first_program)
    means = zero_tile(TILE)
    squares, seen = means, tl.zeros((), TILE.accumulator)
    for step in range(span.steps):
        row = rows_at(span, step, TILE)
        x = load(input, span, row, channel, TILE)
        seen += 1
        change = tl.where((row < span.rows)[:, None], x - means, 0)
        means += change * (1 / seen)
        squares += change * (x - means)
    counts = tl.where(rows_at(span, span.steps - 1, TILE) < span.rows, seen, seen - 1)[:, None]
    count = tl.sum(counts, 0)
    rough = tl.sum(counts * means, 0) / count
    off = means - rough[None, :]
    mean, variance = _refined(count, rough, tl.sum(counts * off, 0), tl.sum(squares + counts * off * off, 0))
    store_partials(partials, (count, mean, variance * count), span, channel, TILE)


@triton.jit
def _refined(count: tl.tensor, rough: tl.tensor, offs: tl.tensor, squares: tl.tensor) -> tl.tuple:
    """The mean and the variance, from sums about a rough mean. So a constant's mean is exact."""
    shift = offs / count
    variance = squares / count - shift * shift
    return rough + shift, tl.where(variance < 0, 0, variance)


@triton.jit
def _load_parts(sets: Sets, number: tl.tensor, first: tl.tensor, VALUES: tl.constexpr) -> tl.tuple:
    """Moments serve as parts whose counts are 1."""
    values, _channel, exists = load_items(sets, number, first, VALUES)
    counts = values[0] if VALUES == 3 else exists.to(values[0].dtype)
    return counts, values[VALUES - 2], values[VALUES - 1]


@triton.jit
def norm_merge_kernel(
    sets: Sets, moments: tl.tensor, VALUES: tl.constexpr, INDEX: tl.constexpr, first_program: tl.tensor | None
) -> None:
    number = program_number(first_program, INDEX)
    zeros = tl.zeros((BLOCK,), moments.dtype.element_ty)
    all_counts, sums, offs, all_squares = zeros, zeros, zeros, zeros
    for first in range(0, count_items(sets, INDEX), BLOCK):
        counts, means, squares = _load_parts(sets, number, first, VALUES)
        all_counts += counts
        sums += counts * means
    count = tl.sum(all_counts)
    rough = tl.sum(sums) / count
    for first in range(0, count_items(sets, INDEX), BLOCK):
        counts, means, squares = _load_parts(sets, number, first, VALUES)
        # A running mean may be infinite, and must not become NaN.
        off = tl.where((means == rough) | (counts == 0), 0.0, means - rough)
        offs += counts * off
        all_squares += squares + counts * off * off
    mean, variance = _refined(count, rough, tl.sum(offs), tl.sum(all_squares))
    tl.store(moments + 2 * number, mean)
    tl.store(moments + 2 * number + 1, variance)


def merge_partials(plan: Plan, partials: torch.Tensor, moments: torch.Tensor) -> None:
    """Fill contiguous moments: [N, C, 2], or pooled ones. `partials` may be moments too."""
    if partials.dim() == 4 and partials.shape[1] // moments.shape[1] > MOST_CHANNELS:
        merge_partials(plan, partials, partials := plan.empty(*partials.shape[:2], 2, dtype=moments.dtype))
    parts = partials if partials.dim() == 4 else partials[:, :, None]
    launch_sets(plan, norm_merge_kernel, parts, *moments.shape[:2], moments, parts.shape[3])
