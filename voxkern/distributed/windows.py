"""Runs an op whose outputs each read a few neighbouring entries of a sharded axis.

A rank sends its halos, and meanwhile runs the op on its shard as it is, with padding where the halos belong.
It then computes the outputs at its edges again, from thin strips. So no shard is copied, along any axis.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.distributed.halos import Exchange
from voxkern.distributed.shards import Shards
from voxkern.distributed.strips import Reach, chunk, plan_of, runs_of


class Section(NamedTuple):
    """One call of the op, which must give exactly these outputs."""

    inputs: list[Tensor]
    entries: range  # that the inputs hold
    outputs: range
    padding: tuple[int, int]  # what they lack of the entries under a sliding window's outputs


def windowed(
    shards: Shards, volumes: Sequence[Tensor], reach: Reach, run: Callable[[Section], Tensor]
) -> Tensor:
    """This rank's outputs."""
    dim, plan = shards.dim, plan_of(reach, shards.rank, shards.ranks)
    own, runs = chunk(reach.size, shards.rank, shards.ranks), list(runs_of(reach, shards.ranks))
    exchanges = [Exchange(local, shards, runs) for local in list(map(shards.local, volumes))]

    def computed(inputs: Sequence[Tensor], entries: range, outputs: range) -> Tensor:
        under = reach.of(outputs)
        return run(
            Section(list(inputs), entries, outputs, (entries.start - under.start, under.stop - entries.stop))
        )

    interior = None
    try:
        if plan.has_interior:
            under = reach.of(plan.outputs)
            entries = range(max(under.start, own.start), min(under.stop, own.stop))
            inputs = [cut(exchange.shard, dim, own, entries) for exchange in exchanges]
            interior = computed(inputs, entries, plan.outputs)
    finally:
        # A checkpoint's recomputation stops early by raising, and the other ranks still need their halos.
        strips = [exchange.strips() for exchange in exchanges]
    edges = [
        cut(computed(inputs, reach.read(strip.computed), strip.computed), dim, strip.computed, strip.kept)
        for strip, *inputs in zip(plan.strips, *strips, strict=True)
    ]
    if interior is None or not edges:
        return edges[0] if interior is None else interior
    starts = [strip.kept.start - plan.outputs.start for strip in plan.strips]
    output: Tensor = _Overwritten.apply(dim, starts, interior, *edges)
    return output


def cut(tensor: Tensor, dim: int, held: range, wanted: range) -> Tensor:
    """Entries that it does not hold are zeros."""
    before, after = held.start - wanted.start, wanted.stop - held.stop
    if before > 0 or after > 0:
        return torch.nn.functional.pad(tensor, [0, 0] * (tensor.dim() - 1 - dim) + [before, after])
    return tensor.narrow(dim, -before, len(wanted)) if before or after else tensor


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dim: int, starts: Sequence[int], interior: Tensor, *edges: Tensor) -> Tensor:
        ctx.places = [(dim, start, edge.shape[dim]) for start, edge in zip(starts, edges, strict=True)]
        for place, edge in zip(ctx.places, edges, strict=True):
            interior.data.narrow(*place).copy_(edge)  # its op may have saved it, but gets no gradient there
        return interior.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inner = gradient.clone()
        for place in ctx.places:
            inner.narrow(*place).zero_()
        return None, None, inner, *(gradient.narrow(*place) for place in ctx.places)
