"""Runs an op whose outputs each read a few adjacent elements of a sharded axis.

While its halos are in flight, a rank runs the op on its shard, with padding where the halos belong. It then
recomputes the outputs at its edges from thin strips. No shard is copied, whichever axis is sharded.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.distributed.halos import Exchange
from voxkern.distributed.shards import Shards
from voxkern.distributed.strips import Reach, chunk, plan_of, spans_of


class Section(NamedTuple):
    """One call of the op, which must give exactly these outputs."""

    inputs: list[Tensor]
    entries: range  # the indices along the sharded axis that `inputs` hold
    outputs: range
    padding: tuple[int, int]  # the elements that a sliding window needs before and after `inputs`


def windowed(
    shards: Shards, volumes: Sequence[Tensor], reach: Reach, run: Callable[[Section], Tensor]
) -> Tensor:
    """Compute this rank's outputs, by calling `run` on the interior and on each edge strip."""
    dim, plan = shards.dim, plan_of(reach, shards.rank, shards.ranks)
    own, spans = chunk(reach.size, shards.rank, shards.ranks), list(spans_of(reach, shards.ranks))
    exchanges = [Exchange(local, shards, spans) for local in list(map(shards.local, volumes))]

    def computed(inputs: Sequence[Tensor], held: range, outputs: range) -> Tensor:
        needed = reach.of(outputs)
        padding = held.start - needed.start, needed.stop - held.stop
        return run(Section(list(inputs), held, outputs, padding))

    interior = None
    try:
        if plan.has_interior:
            needed = reach.of(plan.outputs)
            held = range(max(needed.start, own.start), min(needed.stop, own.stop))
            inputs = [cut(exchange.shard, dim, own, held) for exchange in exchanges]
            interior = computed(inputs, held, plan.outputs)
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
    """Slice the `wanted` range from a tensor that holds the `held` range, with zeros for the rest."""
    before, after = held.start - wanted.start, wanted.stop - held.stop
    if before > 0 or after > 0:
        return torch.nn.functional.pad(tensor, [0, 0] * (tensor.dim() - 1 - dim) + [before, after])
    return tensor.narrow(dim, -before, len(wanted)) if before or after else tensor


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dim: int, starts: Sequence[int], interior: Tensor, *edges: Tensor) -> Tensor:
        ctx.places = [(dim, start, edge.shape[dim]) for start, edge in zip(starts, edges, strict=True)]
        for place, edge in zip(ctx.places, edges, strict=True):
            interior.data.narrow(*place).copy_(edge)  # safe if the op saved it: no gradient flows there
        return interior.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inner = gradient.clone()
        for place in ctx.places:
            inner.narrow(*place).zero_()
        return None, None, inner, *(gradient.narrow(*place) for place in ctx.places)
