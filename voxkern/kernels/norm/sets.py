"""Reduction of partials [samples, channels, parts, values] in a fixed order, with one program per set.

A set covers all the parts of some adjacent channels, in one sample or in every sample.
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
MAX_SET_CHANNELS = 4  # A wider set is first reduced per channel, since one program would be too slow.


class Sets(NamedTuple):
    """The partials and their division into sets, as run-time values so that one kernel serves every layer."""

    partials: tl.tensor
    sizes: tl.tuple  # (groups, channels per set, parts per channel, parts per set); encoded
    strides: tl.tuple


def launch_sets(
    plan: Plan,
    kernel: triton.JITFunction,
    partials: torch.Tensor,
    samples: int,
    groups: int,
    *arguments: object,
) -> None:
    """Launch a program for each of `samples` x `groups` sets. `samples` is 1 or the partials' batch size."""
    batch, channels, parts, _ = partials.shape
    set_channels = channels // groups
    sizes = encode([groups, set_channels, parts, batch // samples * set_channels * parts])
    sets = Sets(partials, sizes, encode(partials.stride()))
    plan.launch(kernel, samples * groups, sets, *arguments, INDEX=index_dtype(partials), num_warps=_WARPS)


@triton.jit
def count_parts(sets: Sets, INDEX: tl.constexpr) -> tl.tensor:
    return decode(sets.sizes, INDEX)[3]


@triton.jit
def load_parts(sets: Sets, set_id: tl.tensor, first: tl.tensor, VALUES: tl.constexpr) -> tl.tuple:
    """Load a block of a set's parts. Return their values (0 past the end), channels and validity mask."""
    groups, set_channels, parts, set_parts = decode(sets.sizes, set_id.dtype)
    sample_step, channel_step, part_step, value_step = decode(sets.strides, set_id.dtype)
    part = first + tl.arange(0, BLOCK)
    sample = set_id // groups + part // parts // set_channels
    channel = set_id % groups * set_channels + part // parts % set_channels
    pointer = sets.partials + (sample * sample_step + channel * channel_step + part % parts * part_step)
    values = [tl.load(pointer + i * value_step, part < set_parts, 0.0) for i in tl.tuple(range(VALUES))]
    return values, channel, part < set_parts


@triton.jit
def norm_total_kernel(
    sets: Sets,
    weight: tl.tensor | None,
    outputs: tl.tuple,
    INDEX: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    set_id = program_number(first_program, INDEX)
    acc = [tl.zeros((BLOCK,), sets.partials.dtype.element_ty) for _ in tl.tuple(range(len(outputs)))]
    for first in range(0, count_parts(sets, INDEX), BLOCK):
        values, channel, _exists = load_parts(sets, set_id, first, len(outputs))
        factor = 1 if weight is None else tl.load(weight + channel).to(acc[0].dtype)
        acc = [acc[i] + values[i] * factor for i in tl.tuple(range(len(outputs)))]
    for K in tl.static_range(len(outputs)):
        tl.store(outputs[K] + set_id, tl.sum(acc[K]).to(outputs[K].dtype.element_ty))


def sum_sets(
    plan: Plan,
    partials: torch.Tensor,
    sums: Sequence[torch.Tensor | None],
    samples: int,
    groups: int,
    weight: torch.Tensor | None = None,
) -> None:
    """Sum value i of the partials over each set into `sums[i]`, unless it is None, scaling by `weight`."""
    if all(total is None for total in sums):
        return
    channels, count = partials.shape[1], len(sums)
    if channels // groups > MAX_SET_CHANNELS:
        # Align each value's sums to a vector, or some batch sizes would compile another kernel.
        by_channel = plan.empty(count, 4 * samples * channels, dtype=partials.dtype)[:, : samples * channels]
        launch_sets(plan, norm_total_kernel, partials, samples, channels, None, by_channel.unbind())
        partials = by_channel.T.view(samples, channels, 1, count)
    # Triton 3.6 cannot take the length of a tuple that holds None.
    outputs = tuple(
        plan.empty(samples * groups, dtype=partials.dtype) if total is None else total for total in sums
    )
    launch_sets(plan, norm_total_kernel, partials, samples, groups, weight, outputs)
