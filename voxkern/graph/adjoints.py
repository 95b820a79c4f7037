"""Finds where the backward pass undoes a padding, an upsampling or a concatenation.

Each is linear, so its gradient is one fixed op of the result's gradient. A node is recognised by that op and
its arguments alone, so the value that it holds is certain.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from voxkern.graph import calls
from voxkern.graph.nodes import arguments, aten, is_cast, only_reader, operand, options, value
from voxkern.graph.sizes import are_equal
from voxkern.graph.slices import sliced

# Maps each of these pads to its mode and its backward op.
EDGE_PADS = {
    getattr(aten, f"{name}_pad{rank}d").default: (mode, getattr(aten, f"{name}_pad{rank}d_backward").default)
    for name, mode in [("reflection", "reflect"), ("replication", "replicate")]
    for rank in (1, 2, 3)
}


def summed(gradients: Sequence[Node]) -> Node | None:
    """Return the node that adds up exactly these gradients, if nothing else reads them or a partial sum."""
    terms = set(gradients)
    while len(terms) > 1:
        sums = [only_reader(term) for term in terms]
        pairs = {
            total: found[:2] for total in sums if (found := arguments(total, aten.add.Tensor))[2:] == [1]
        }
        total = next((total for total, pair in pairs.items() if len(terms.intersection(pair)) == 2), None)
        if total is None:
            return None
        terms = terms.difference(pairs[total]) | {total}
    return terms.pop()


def before_cast(cast: Node, gradient: Node) -> Node | None:
    """Return the gradient of the cast's operand."""
    found = only_reader(gradient)
    return found if found and is_cast(found) and value(found).dtype == value(operand(cast)).dtype else None


def of_operands(node: Node, gradient: Node, operands: Sequence[Node]) -> list[Node | None] | None:
    """Return each operand's gradient, or None for one that has none. `gradient` must have no other use."""
    if (found := arguments(node, aten.cat.default)) and list(found[0]) == list(operands):
        return _of_parts(gradient, operands, found[1] % value(node).dim())
    adjoint = only_reader(gradient)
    if not adjoint or not (source := _source(node, adjoint, gradient)):
        return None
    return [adjoint] if [source] == list(operands) else of_operands(source, adjoint, operands)


def _source(node: Node, adjoint: Node, gradient: Node) -> Any:
    """Return the node's operand, if `adjoint` is that operand's gradient."""
    if found := arguments(node, aten.constant_pad_nd.default):
        cut = arguments(adjoint, aten.constant_pad_nd.default)
        return found[0] if cut and are_equal(value(cut[1]), [-side for side in value(found[1])]) else None
    if found := arguments(node, *EDGE_PADS):
        return found[0] if arguments(adjoint, EDGE_PADS[node.target][1]) == [gradient, *found] else None
    if node.target is adjoint.target is calls.resampling:
        forward, backward, ops = options(node), options(adjoint), torch.ops.voxkern
        is_pair = (forward["op"], backward["op"]) == (
            ops.interpolate.default,
            ops.interpolate_backward.default,
        )
        names = "factors", "linear", "align_corners"
        is_alike = all(getattr(forward["settings"], n) == getattr(backward["settings"], n) for n in names)
        has_its_size = are_equal(value(adjoint).shape, value(forward["input"]).shape)
        return forward["input"] if is_pair and is_alike and has_its_size else None
    return None


def _of_parts(gradient: Node, parts: Sequence[Node], dim: int) -> list[Node | None] | None:
    pieces = {reader: sliced(reader, dim) for reader in gradient.users}
    found: list[Node | None] = []
    start = 0
    for part in parts:
        bounds = start, (start := start + value(part).shape[dim])
        found.append(
            next((use for use, piece in pieces.items() if piece and are_equal(piece[1:], bounds)), None)
        )
    return found if pieces.keys() <= set(found) else None
