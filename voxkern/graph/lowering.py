"""Prepares a rewritten graph for Inductor, which lowers only what its decompositions leave."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from voxkern import _inductor
from voxkern.graph.nodes import add_traced, base, by_result, erase_unread, inverse, is_view, operand, value
from voxkern.graph.rewrites import MATCHED_OPS, evaluating, rewrite_graph
from voxkern.graph.sizes import are_equal
from voxkern.graph.strides import has_order, is_dense


def rewrite_for_inductor(graph: Graph) -> None:
    decomposed = {node for node in graph.nodes if node.target not in MATCHED_OPS}
    output = graph.output_node()
    old_outputs = value(tree_leaves(output.args))
    rewrite_graph(graph)
    table = _inductor.decompositions()
    with evaluating(graph):
        for node in [node for node in graph.nodes if node.target in table and node not in decomposed]:
            _decompose(node, table)
        for owner in dict.fromkeys(base(operand(node)) for node in graph.nodes if _relies_on_strides(node)):
            _fix_strides(owner)
        if _inductor.is_subgraph(graph):
            for node, old in zip(tree_leaves(output.args), old_outputs, strict=True):
                _restore_unit_strides(output, node, old)


def _decompose(node: Node, table: dict[Any, Any]) -> None:
    op: Any = node.target
    # A decomposition may choose other strides than its op, and later views rely on the op's.
    orders = [
        isinstance(fake, Tensor) and is_dense(fake) and fake.dim_order() for fake in tree_leaves(value(node))
    ]

    def run(args: Any, kwargs: Any) -> list[Any]:
        return list(map(_in_order, tree_leaves(op(*args, **kwargs)), orders))

    found = add_traced(node, run, node.args, node.kwargs, decompositions=table)
    olds = by_result(node)
    for old, index in olds.items():
        old.replace_all_uses_with(found[index])
    erase_unread(*olds, node)


def _in_order(result: Any, order: Any) -> Any:
    if not order or result is None or has_order(result, order):
        return result
    return result.permute(order).contiguous().permute(inverse(order))


def _relies_on_strides(node: Node) -> bool:
    """Return whether the node is a random op, or a slice whose bounds depend on the data."""
    if not node.args or not isinstance(node.args[0], Node) or not isinstance(value(node.args[0]), Tensor):
        return False
    if is_view(node):
        return bool(free_unbacked_symbols(value(node)))
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_random and "attention" not in str(node.target)


def _fix_strides(node: Node) -> None:
    """Inductor lays a tensor out as it likes, which would move a dropout's mask, or a slice's elements."""
    fake, users = value(node), list(node.users)
    if node.op == "call_function" and not free_unbacked_symbols(fake) and is_dense(fake):
        fixed = add_traced(min(users), _inductor.with_fixed_strides, node)
        for user in users:
            user.replace_input_with(node, fixed)


def _restore_unit_strides(output: Node, node: Any, old: Any) -> None:
    """`torch.cond` and `while_loop` compare their graphs' strides even along axes of length 1."""
    if isinstance(old, Tensor) and is_dense(old) and not are_equal(old.stride(), value(node).stride()):
        output.replace_input_with(node, add_traced(output, _with_usual_strides, node, old.dim_order()))


def _with_usual_strides(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    strides = [math.prod(tensor.shape[inner] for inner in order[at + 1 :]) for at in inverse(order)]
    return tensor.as_strided(tensor.shape, strides)
