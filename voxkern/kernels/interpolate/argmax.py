"""The argmax over the channels of an interpolation, whose values never leave the registers.

A work item is a few labels along W. Its thread interpolates the channels in turn, a group at a time.
"""

import triton
import triton.language as tl

from voxkern.kernels.interpolate.gather import interpolated, own_items
from voxkern.kernels.pool.rows import Items, store_row
from voxkern.kernels.strided import Strided
from voxkern.kernels.tiling import new_accumulator


@triton.jit
def argmax_kernel(
    source: Strided,
    labels: Strided,
    grid: tl.tuple,
    scales: tl.tuple,
    MAP: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    RESULTS: tl.constexpr = MAP.row.results
    SCALARS: tl.constexpr = MAP.scalar_channels
    items, first, writes = own_items(labels, grid, MAP, first_program)
    best = [new_accumulator(source.data, MAP.items, 1) - float("inf")] * RESULTS
    label = [tl.full((MAP.items, 1), 0, tl.int32)] * RESULTS
    for group in range(MAP.groups_per_item):
        at_group = Items(items.exists, items.sample, items.channel + group, items.t, items.h, items.w)
        rows = interpolated(source, labels, at_group, first, scales, MAP)
        for c in tl.static_range(SCALARS):
            # Rounding as `interpolate` stores its output gives the same ties.
            row = [value.to(source.data.dtype.element_ty).to(value.dtype) for value in rows[c]]
            # As in torch, the first maximum wins, and a NaN is greater than any number.
            wins = [~(row[i] <= best[i]) & (best[i] == best[i]) for i in tl.tuple(range(RESULTS))]
            best = [tl.where(wins[i], row[i], best[i]) for i in tl.tuple(range(RESULTS))]
            channel = group * SCALARS + c
            label = [tl.where(wins[i], channel, label[i]) for i in tl.tuple(range(RESULTS))]
    store_row(labels, items, first, writes, label)
