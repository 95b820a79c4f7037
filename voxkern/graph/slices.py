"""Reads a slice's bounds, whether it was spelled as an index, a `narrow` or a `split`."""

import operator
import sys
from typing import Any, NamedTuple

from torch.fx import Node

from voxkern.graph.nodes import arguments, aten, operand, value
from voxkern.graph.sizes import holds


class Slice(NamedTuple):
    source: Node
    start: Any  # an int or a SymInt, from 0
    stop: Any


def sliced(node: Node, dim: int) -> Slice | None:
    """Describe the node as a slice along `dim`, or return None if it is none, or may be empty."""
    split = operand(node) if node.target is operator.getitem else None
    start = None
    if found := arguments(split, aten.split.Tensor, aten.split_with_sizes.default):
        source, _, along = found
        start = sum(piece.shape[along] for piece in value(split)[: node.args[1]])
    elif (found := arguments(node, aten.slice.Tensor)) and found[4] == 1:
        source, along, start, stop, _ = found
        start = _start(value(start), value(stop), value(source).shape[along], value(node).shape[along])
    if start is None or along % value(node).dim() != dim or not holds(value(node).shape[dim] > 0):
        return None
    return Slice(source, start, start + value(node).shape[dim])


def _start(start: Any, stop: Any, size: Any, length: Any) -> Any:
    if stop is None or (isinstance(stop, int) and stop == sys.maxsize):
        return size - length
    if start is None or holds(start >= 0):
        return 0 if start is None else start
    return start + size if holds(start < 0) and holds(start + size >= 0) else None


def is_suffix(piece: Slice, dim: int) -> bool:
    return holds(piece.stop == value(piece.source).shape[dim])
