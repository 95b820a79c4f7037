"""Keeps our results channels-last through layout-agnostic ops, and gives other ops eager's strides."""

import torch
from torch.fx import Graph, Node

from voxkern.graph import calls, formats
from voxkern.graph.nodes import example, is_ours, is_size, is_view, name_of, note, only_reads, replace
from voxkern.graph.sizes import is_empty_or_data_dependent


def restore_at_borders(graph: Graph) -> None:
    moved: dict[Node, None] = {}  # An ordered set of the nodes whose strides may differ from eager's.
    for node in graph.nodes:
        reads_moved = any(operand in moved for operand in node.all_input_nodes)
        if is_ours(node) or "has_other_strides" in node.meta or (reads_moved and _ignores_layout(node)):
            moved[node] = None
    for node in moved:
        # The first layout-sensitive user may mutate or view its copy, so later users read that copy too.
        if first := min((use for use in node.users if use not in moved and not is_size(use)), default=None):
            _restore_strides(node, first)
        if is_ours(node) and node.target not in (calls.convolution, calls.transposed_convolution):
            _restore_dtype(node)
        elif name_of(node) == "view":
            node.target, node.args, node.kwargs = "reshape", (*node.args, *node.kwargs.values()), {}
        elif name_of(node) == "contiguous":
            node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
            graph.erase_node(node)


def _ignores_layout(node: Node) -> bool:
    if is_view(node):
        return _is_only_read(node) and _is_only_read(node.args[0], or_returned=True)  # type: ignore[arg-type]
    # Whether a cast to a memory format copies, or returns its operand, depends on the strides.
    if not only_reads(node) or (name_of(node) != "clone" and "memory_format" in node.kwargs):
        return False
    return not is_empty_or_data_dependent(example(node)) and formats.is_dense(example(node))


def _is_only_read(node: Node, or_returned: bool = False) -> bool:
    """Return whether the node and all of its views are only read, by layout-agnostic ops."""
    return all(
        _is_only_read(user, or_returned)
        if is_view(user)
        else is_size(user) or (or_returned and user.op == "output") or _ignores_layout(user)
        for user in node.users
    )


def _restore_strides(node: Node, first: Node) -> None:
    order = formats.order_of(example(node))
    if name_of(node) == "clone" and first is min(node.users):
        replace(node, formats.copied, tensor=node.args[0], order=order)
        return
    with node.graph.inserting_after(node):  # Here the grad mode is still the node's.
        # Our ops may save their results, which the reader must not change.
        copy = node.graph.call_function(formats.copied if is_ours(node) else formats.laid_out, (node, order))
    copy.meta["example_value"] = example(node)
    node.replace_all_uses_with(copy, lambda reader: reader >= first)
    if first.op != "output":
        note(first, "%s reads a copy with eager's strides", name_of(first) or "a call")


def _restore_dtype(node: Node) -> None:
    """Upcast a result as autocast would, except for convolutions, which would only round it again."""
    dtype: torch.dtype = example(node).dtype
    readers = [user for user in node.users if node not in user.kwargs.get("parts", ())]  # type: ignore[operator]
    if readers and dtype != example(node.kwargs["input"]).dtype:
        with node.graph.inserting_after(node):
            widened = node.graph.call_method("to", (node, dtype))
        widened.meta["example_value"] = example(node)
        node.replace_all_uses_with(widened, lambda reader: reader in readers)
