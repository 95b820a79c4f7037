"""The statistics pass. `portable/norm/moments.py` defines the moments that it computes.

Partials are a tensor [N, C, parts, 3] in the accumulator dtype, with any strides. Each part is the Welford
state (count, mean, M2) of some of a channel's elements, where M2 sums their squared distances from the mean.
Parts may differ in size, and an empty one is (0, 0, 0). Any kernel may write them, such as a convolution's
epilogue. Unlike sums of squares, they keep their precision when the data is far from zero.
"""

import torch
import triton
import triton.language as tl

from voxkern.kernels.norm.sets import BLOCK, MAX_SET_CHANNELS, Sets, count_parts, launch_sets, load_parts
from voxkern.kernels.norm.tiles import FlatVolume, load, program_split, rows_at, store_partials, zero_tile
from voxkern.kernels.tiling import program_number
from voxkern.runtime.plan import Plan


@triton.jit
def norm_moments_kernel(
    input: FlatVolume,
    partials: tl.tensor,
    sizes: tl.tuple,
    TILE: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Run Welford's update separately in each tile element, so that threads communicate only at the end."""
    split, channel = program_split(sizes, TILE, first_program)
    means = zero_tile(TILE)
    m2, seen = means, tl.zeros((), TILE.accumulator)
    for step in range(split.steps):
        row = rows_at(split, step, TILE)
        x = load(input, split, row, channel, TILE)
        seen += 1
        change = tl.where((row < split.rows)[:, None], x - means, 0)
        means += change * (1 / seen)
        m2 += change * (x - means)
    counts = tl.where(rows_at(split, split.steps - 1, TILE) < split.rows, seen, seen - 1)[:, None]
    count = tl.sum(counts, 0)
    estimate = tl.sum(counts * means, 0) / count
    delta = means - estimate[None, :]
    mean, variance = _refine(
        count, estimate, tl.sum(counts * delta, 0), tl.sum(m2 + counts * delta * delta, 0)
    )
    store_partials(partials, (count, mean, variance * count), split, channel, TILE)


@triton.jit
def _refine(count: tl.tensor, estimate: tl.tensor, deltas: tl.tensor, m2: tl.tensor) -> tl.tuple:
    """Return the mean and variance from sums about an estimated mean. Constant data gets an exact mean."""
    shift = deltas / count
    variance = m2 / count - shift * shift
    return estimate + shift, tl.where(variance < 0, 0, variance)


@triton.jit
def _load_welford(sets: Sets, set_id: tl.tensor, first: tl.tensor, VALUES: tl.constexpr) -> tl.tuple:
    """Load a block of (count, mean, M2). With VALUES = 2 the parts are moments, and each has a count of 1."""
    values, _channel, exists = load_parts(sets, set_id, first, VALUES)
    counts = values[0] if VALUES == 3 else exists.to(values[0].dtype)
    return counts, values[VALUES - 2], values[VALUES - 1]


@triton.jit
def norm_merge_kernel(
    sets: Sets, moments: tl.tensor, VALUES: tl.constexpr, INDEX: tl.constexpr, first_program: tl.tensor | None
) -> None:
    set_id = program_number(first_program, INDEX)
    zeros = tl.zeros((BLOCK,), moments.dtype.element_ty)
    count_acc, sums, deltas, m2_acc = zeros, zeros, zeros, zeros
    for first in range(0, count_parts(sets, INDEX), BLOCK):
        counts, means, m2 = _load_welford(sets, set_id, first, VALUES)
        count_acc += counts
        sums += counts * means
    count = tl.sum(count_acc)
    estimate = tl.sum(sums) / count
    for first in range(0, count_parts(sets, INDEX), BLOCK):
        counts, means, m2 = _load_welford(sets, set_id, first, VALUES)
        # A running mean may be infinite, and must not become NaN.
        delta = tl.where((means == estimate) | (counts == 0), 0.0, means - estimate)
        deltas += counts * delta
        m2_acc += m2 + counts * delta * delta
    mean, variance = _refine(count, estimate, tl.sum(deltas), tl.sum(m2_acc))
    tl.store(moments + 2 * set_id, mean)
    tl.store(moments + 2 * set_id + 1, variance)


def merge_partials(plan: Plan, partials: torch.Tensor, moments: torch.Tensor) -> None:
    """Merge partials, or moments, into contiguous `moments`, which are [N, C, 2] or pooled."""
    if partials.dim() == 4 and partials.shape[1] // moments.shape[1] > MAX_SET_CHANNELS:
        merge_partials(plan, partials, partials := plan.empty(*partials.shape[:2], 2, dtype=moments.dtype))
    parts = partials if partials.dim() == 4 else partials[:, :, None]
    launch_sets(plan, norm_merge_kernel, parts, *moments.shape[:2], moments, parts.shape[3])
