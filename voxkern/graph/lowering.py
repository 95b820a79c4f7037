"""Prepares a rewritten graph for Inductor, which lowers only what its decompositions leave."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from voxkern import _inductor
from voxkern.graph.nodes import add_traced, aten, by_result, erase_unread, inverse, layers, value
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
        for copy in [node for node in layers(graph, aten.clone.default) if node not in decomposed]:
            _fix_strides(copy)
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


def _fix_strides(copy: Node) -> None:
    """Inductor lays a copy out as it likes, which would move a dropout's mask, or a data-dependent slice."""
    for user in list(copy.users):
        is_random = torch.Tag.nondeterministic_seeded in getattr(user.target, "tags", ())
        is_data_dependent = isinstance(value(user), Tensor) and free_unbacked_symbols(value(user))
        if is_data_dependent or (is_random and "attention" not in str(user.target)):
            user.replace_input_with(copy, add_traced(user, _inductor.with_fixed_strides, copy))


def _restore_unit_strides(output: Node, node: Any, old: Any) -> None:
    """`torch.cond` and `while_loop` compare their graphs' strides even along axes of length 1."""
    if isinstance(old, Tensor) and is_dense(old) and not are_equal(old.stride(), value(node).stride()):
        output.replace_input_with(node, add_traced(output, _with_usual_strides, node, old.dim_order()))


def _with_usual_strides(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    strides = [math.prod(tensor.shape[inner] for inner in order[at + 1 :]) for at in inverse(order)]
    return tensor.as_strided(tensor.shape, strides)
