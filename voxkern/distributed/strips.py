"""Which outputs a rank can compute from its own shard, and which elements it needs for the rest.

Every rank computes every other rank's plan, so they agree without communicating.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from voxkern.geometry.window import Axis, ceil_div


def chunk(length: int, rank: int, ranks: int) -> range:
    """Return a rank's part of an axis, as `DTensor` splits it. The last ranks may get nothing."""
    chunk_size = ceil_div(length, ranks)
    return range(min(rank * chunk_size, length), min((rank + 1) * chunk_size, length))


class Reach(NamedTuple):
    """The receptive field of an op's outputs along the sharded axis."""

    size: int
    output_size: int
    of: Callable[[range], range]  # maps outputs to the indices that they read; padding is out of range
    padding_mode: str = "zeros"

    @classmethod
    def sliding(cls, axis: Axis, padding_mode: str = "zeros") -> "Reach":
        def of(outputs: range) -> range:
            first, last = (at * axis.stride - axis.before for at in (outputs[0], outputs[-1]))
            return range(first, last + axis.span)

        return cls(axis.size, axis.output_size, of, padding_mode)

    @classmethod
    def transposed(cls, axis: Axis) -> "Reach":
        def of(outputs: range) -> range:
            first = ceil_div(outputs[0] + axis.before - axis.span + 1, axis.stride)
            first, last = min(max(first, 0), size - 1), (outputs[-1] + axis.before) // axis.stride
            return range(first, min(max(last, first), size - 1) + 1)

        size = axis.output_size
        return cls(size, axis.size, of)

    def read(self, outputs: range) -> range:
        """Return the indices to fetch. The op adds zero padding itself, but other padding is fetched."""
        indices = self.of(outputs)
        op_pads = self.padding_mode == "zeros"
        return range(max(indices.start, 0), min(indices.stop, self.size)) if op_pads else indices

    def source(self, index: int) -> int:
        last = self.size - 1
        if self.padding_mode == "reflect":
            return last - abs(last - abs(index))
        return index % self.size if self.padding_mode == "circular" else min(max(index, 0), last)


class Strip(NamedTuple):
    """Outputs that are computed from fetched elements."""

    kept: range
    computed: range  # A superset of `kept`, widened until it reads at least one input element.


class RankPlan(NamedTuple):
    outputs: range
    has_interior: bool  # If so, all outputs are computed from the shard, and the strips overwrite the edges.
    strips: list[Strip]


def plan_of(reach: Reach, rank: int, ranks: int) -> RankPlan:
    own, outputs = chunk(reach.size, rank, ranks), chunk(reach.output_size, rank, ranks)
    first, end = outputs.start, outputs.stop
    while first < end and reach.read(range(first, first + 1)).start < own.start:
        first += 1
    while first < end and reach.read(range(end - 1, end)).stop > own.stop:
        end -= 1
    if first < end and reach.of(outputs[:1]).stop > own.start and reach.of(outputs[-1:]).start < own.stop:
        edges = range(outputs.start, first), range(end, outputs.stop)
        return RankPlan(outputs, True, [_strip(reach, edge) for edge in edges if edge])
    # A rank with no outputs still computes one, so that its backward pass takes part in the exchange.
    return RankPlan(outputs, False, [_strip(reach, outputs)])


def _strip(reach: Reach, kept: range) -> Strip:
    computed = kept or range(kept.start - 1, kept.start)
    while reach.of(computed).start >= reach.size:
        computed = range(computed.start - 1, computed.stop)
    while reach.of(computed).stop <= 0:
        computed = range(computed.start, computed.stop + 1)
    return Strip(kept, computed)


class Span(NamedTuple):
    """Adjacent elements of one shard that a strip reads."""

    owner: int
    first: int  # within the owner's shard
    length: int
    reader: int
    strip: int


def spans_of(reach: Reach, ranks: int) -> Iterator[Span]:
    """Yield the spans of every rank's strips, in the order in which they are read."""
    chunk_size = ceil_div(reach.size, ranks)
    for reader in range(ranks):
        for at, strip in enumerate(plan_of(reach, reader, ranks).strips):
            spans: list[Span] = []
            for index in reach.read(strip.computed):
                owner, place = divmod(reach.source(index), chunk_size)
                if spans and (spans[-1].owner, spans[-1].first + spans[-1].length) == (owner, place):
                    spans[-1] = spans[-1]._replace(length=spans[-1].length + 1)
                else:
                    spans.append(Span(owner, place, 1, reader, at))
            yield from spans
