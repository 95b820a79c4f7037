"""Sums of partials [samples, channels, parts, values] over sets, a program for each, in a fixed order.

A set is every part of some neighbouring channels: of one sample, or of them all.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.kernels.indexing import decode, encode, index_dtype
from voxkern.kernels.tiling import program_number
from voxkern.runtime.plan import Plan

BLOCK = tl.constexpr(256)
_WARPS = 2
MOST_CHANNELS = 4  # of a set. A wider one is summed by channel first, or one program would take long over it


class Sets(NamedTuple):
    """Everything is a run-time value, so that one kernel serves every layer."""

    partials: tl.tensor
    sizes: tl.tuple  # (groups, a set's channels, a channel's parts, a set's items); encoded
    strides: tl.tuple


def launch_sets(
    plan: Plan,
    kernel: triton.JITFunction,
    partials: torch.Tensor,
    samples: int,
    groups: int,
    *arguments: object,
) -> None:
    """For `samples` by `groups` sets. `samples` is 1, or that of the partials."""
    batch, channels, parts, _ = partials.shape
    each = channels // groups
    sizes = encode([groups, each, parts, batch // samples * each * parts])
    sets = Sets(partials, sizes, encode(partials.stride()))
    plan.launch(kernel, samples * groups, sets, *arguments, INDEX=index_dtype(partials), num_warps=_WARPS)


@triton.jit
def count_items(sets: Sets, INDEX: tl.constexpr) -> tl.tensor:
    return decode(sets.sizes, INDEX)[3]


@triton.jit
def load_items(sets: Sets, number: tl.tensor, first: tl.tensor, VALUES: tl.constexpr) -> tl.tuple:
    """A block of set `number`: its values, which are 0 past the end, its channels, and which items exist."""
    groups, each, parts, items = decode(sets.sizes, number.dtype)
    sample_step, channel_step, part_step, value_step = decode(sets.strides, number.dtype)
    item = first + tl.arange(0, BLOCK)
    sample, channel = number // groups + item // parts // each, number % groups * each + item // parts % each
    place = sets.partials + (sample * sample_step + channel * channel_step + item % parts * part_step)
    values = [tl.load(place + at * value_step, item < items, 0.0) for at in tl.tuple(range(VALUES))]
    return values, channel, item < items


@triton.jit
def norm_total_kernel(
    sets: Sets,
    weight: tl.tensor | None,
    totals: tl.tuple,
    INDEX: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    number = program_number(first_program, INDEX)
    sums = [tl.zeros((BLOCK,), sets.partials.dtype.element_ty) for _ in tl.tuple(range(len(totals)))]
    for first in range(0, count_items(sets, INDEX), BLOCK):
        values, channel, _exists = load_items(sets, number, first, len(totals))
        factor = 1 if weight is None else tl.load(weight + channel).to(sums[0].dtype)
        sums = [sums[at] + values[at] * factor for at in tl.tuple(range(len(totals)))]
    for AT in tl.static_range(len(totals)):
        tl.store(totals[AT] + number, tl.sum(sums[AT]).to(totals[AT].dtype.element_ty))


def add_up(
    plan: Plan,
    partials: torch.Tensor,
    totals: Sequence[torch.Tensor | None],
    samples: int,
    groups: int,
    weight: torch.Tensor | None = None,
) -> None:
    """Each of `totals` that is not None gets the sets' sums of one value, times their channels' `weight`."""
    if all(total is None for total in totals):
        return
    channels, count = partials.shape[1], len(totals)
    if channels // groups > MOST_CHANNELS:
        # Each value's sums start at a whole vector, or some batch sizes would compile another kernel.
        sums = plan.empty(count, 4 * samples * channels, dtype=partials.dtype)[:, : samples * channels]
        launch_sets(plan, norm_total_kernel, partials, samples, channels, None, sums.unbind())
        partials = sums.T.view(samples, channels, 1, count)
    # Triton 3.6 cannot take the length of a tuple that holds None.
    rooms = tuple(
        plan.empty(samples * groups, dtype=partials.dtype) if one is None else one for one in totals
    )
    launch_sets(plan, norm_total_kernel, partials, samples, groups, weight, rooms)
