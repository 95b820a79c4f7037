"""Prepares a rewritten graph for Inductor, which lowers only what its decompositions leave."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from voxkern import _inductor
from voxkern.graph.nodes import add_traced, aten, by_result, erase_unread, inverse, operand, value
from voxkern.graph.rewrites import MATCHED_OPS, evaluating, rewrite_graph
from voxkern.graph.strides import has_order, is_dense


def rewrite_for_inductor(graph: Graph) -> None:
    decomposed = {node for node in graph.nodes if node.target not in MATCHED_OPS}
    rewrite_graph(graph)
    table = _inductor.decompositions()
    with evaluating(graph):
        for node in [node for node in graph.nodes if node.target in table and node not in decomposed]:
            _decompose(node, table)
        _fix_strides_of_random_ops(node for node in graph.nodes if node not in decomposed)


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


def _fix_strides_of_random_ops(added: Iterable[Node]) -> None:
    """torch 2.11's Inductor would lay out their copies as it likes, and so move the mask of a dropout."""
    for copy in [node for node in added if node.target is aten.clone.default]:
        for user in list(copy.users):
            is_random = torch.Tag.nondeterministic_seeded in getattr(user.target, "tags", ())
            if is_random and operand(user) is copy and "attention" not in str(user.target):
                user.update_arg(0, add_traced(user, _inductor.with_fixed_strides, copy))
