"""Removes identity and in-place calls where that is safe, since their aliases hide who reads a value."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from voxkern import _torch
from voxkern.graph.nodes import (
    CASTS,
    DROPOUTS,
    example,
    is_view,
    may_delay,
    name_of,
    only_reads,
    shares_memory,
)

_MAYBE_IDENTITIES = {*CASTS, "contiguous"}
# Maps a call to its out-of-place function, and to how many arguments that takes after the operand.
_OUT_OF_PLACE: dict[str, tuple[Any, int]] = {
    **dict.fromkeys(["iadd", "add_"], (operator.add, 1)),
    **dict.fromkeys(["relu", "relu_"], (F.relu, 0)),
    **dict.fromkeys(["leaky_relu", "leaky_relu_"], (F.leaky_relu, 1)),
    "silu": (F.silu, 0),
}


def drop_identities(graph: Graph) -> None:
    for node in list(graph.nodes):
        operand = node.args[0] if node.args else None
        if not isinstance(operand, Node):
            continue
        is_noop = name_of(node) in DROPOUTS and _drops_nothing(*node.args, **node.kwargs)
        if is_noop and len(operand.users) == 1 and only_reads(operand):
            operand.meta["example_value"] = example(node)  # On fake tensors, dropout returns a copy.
        if (is_noop or name_of(node) in _MAYBE_IDENTITIES) and example(node) is example(operand):
            node.replace_all_uses_with(operand)
            graph.erase_node(node)


def _drops_nothing(
    input: Node, p: Any = 0.5, training: Any = True, inplace: bool = False, train: Any = True
) -> bool:
    return p == 0 or training is False or train is False


def write_out_of_place(graph: Graph) -> None:
    """Make in-place calls on fresh, unaliased tensors functional. Later users then read the new result."""
    for node in graph.nodes:
        target = node.args[0] if name_of(node) in _OUT_OF_PLACE and node.args else None
        if not (isinstance(target, Node) and shares_memory(node, target) and set(node.kwargs) <= {"inplace"}):
            continue
        dtypes = {example(arg).dtype for arg in node.all_input_nodes if torch.is_tensor(example(arg))}
        is_viewed = any(reader < node and is_view(reader) for reader in target.users)
        if len(dtypes) == 1 and only_reads(target) and not is_viewed and may_delay(target, node):
            function, count = _OUT_OF_PLACE[name_of(node)]
            node.op, node.target, node.kwargs = "call_function", function, {}
            node.args = node.args[: 1 + count]
            # Later in-place calls alias this node's example, so it is the operand that gets new memory.
            with _torch.faking(example(target)):
                changed = example(target)
                target.meta["example_value"] = changed.detach().clone().requires_grad_(changed.requires_grad)
            target.replace_all_uses_with(node, lambda reader, node=node: reader > node)  # type: ignore[misc]
