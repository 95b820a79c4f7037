"""Which outputs a rank can compute from its own shard, and which entries it needs for the rest.

Every rank works out every other's plan, so they need not talk to agree.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from voxkern.geometry.window import Axis, ceil_div


def chunk(length: int, rank: int, ranks: int) -> range:
    """As a `DTensor` divides an axis. The last ranks may get nothing."""
    each = ceil_div(length, ranks)
    return range(min(rank * each, length), min((rank + 1) * each, length))


class Reach(NamedTuple):
    """How the outputs along the sharded axis depend on the input's entries."""

    size: int
    output_size: int
    of: Callable[[range], range]  # the entries under some outputs; those of the padding lie beyond the ends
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
        """Without the padding that the op adds itself. Any other is fetched, as entries are."""
        entries = self.of(outputs)
        is_own = self.padding_mode == "zeros"
        return range(max(entries.start, 0), min(entries.stop, self.size)) if is_own else entries

    def source(self, entry: int) -> int:
        last = self.size - 1
        if self.padding_mode == "reflect":
            return last - abs(last - abs(entry))
        return entry % self.size if self.padding_mode == "circular" else min(max(entry, 0), last)


class Strip(NamedTuple):
    """Outputs that are computed from fetched entries."""

    kept: range
    computed: range  # more, if that is what it takes to read any entry


class Plan(NamedTuple):
    outputs: range
    has_interior: (
        bool  # if so, it computes all its outputs from its shard, and the strips overwrite the edges
    )
    strips: list[Strip]


def plan_of(reach: Reach, rank: int, ranks: int) -> Plan:
    own, outputs = chunk(reach.size, rank, ranks), chunk(reach.output_size, rank, ranks)
    first, end = outputs.start, outputs.stop
    while first < end and reach.read(range(first, first + 1)).start < own.start:
        first += 1
    while first < end and reach.read(range(end - 1, end)).stop > own.stop:
        end -= 1
    if first < end and reach.of(outputs[:1]).stop > own.start and reach.of(outputs[-1:]).start < own.stop:
        edges = range(outputs.start, first), range(end, outputs.stop)
        return Plan(outputs, True, [_strip(reach, edge) for edge in edges if edge])
    # A rank with no outputs computes one too, so that its backward pass joins the others' messages.
    return Plan(outputs, False, [_strip(reach, outputs)])


def _strip(reach: Reach, kept: range) -> Strip:
    computed = kept or range(kept.start - 1, kept.start)
    while reach.of(computed).start >= reach.size:
        computed = range(computed.start - 1, computed.stop)
    while reach.of(computed).stop <= 0:
        computed = range(computed.start, computed.stop + 1)
    return Strip(kept, computed)


class Run(NamedTuple):
    """Neighbouring entries of one shard, which a strip reads."""

    owner: int
    first: int  # within the owner's shard
    length: int
    reader: int
    strip: int


def runs_of(reach: Reach, ranks: int) -> Iterator[Run]:
    """Of every rank's strips, in the order in which they are read."""
    each = ceil_div(reach.size, ranks)
    for reader in range(ranks):
        for at, strip in enumerate(plan_of(reach, reader, ranks).strips):
            runs: list[Run] = []
            for entry in reach.read(strip.computed):
                owner, place = divmod(reach.source(entry), each)
                if runs and (runs[-1].owner, runs[-1].first + runs[-1].length) == (owner, place):
                    runs[-1] = runs[-1]._replace(length=runs[-1].length + 1)
                else:
                    runs.append(Run(owner, place, 1, reader, at))
            yield from runs
