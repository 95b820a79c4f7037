"""Our results stay channels-last through calls that cannot tell. Others get what eager torch gives."""

import torch
from torch.fx import Graph, Node

from voxkern.graph import calls, formats
from voxkern.graph.nodes import example, is_ours, is_size, is_view, name_of, note, only_reads, replace
from voxkern.graph.sizes import is_empty_or_data_dependent


def restore_at_borders(graph: Graph) -> None:
    moved: dict[Node, None] = {}  # whose strides may not be eager's
    for node in graph.nodes:
        reads_moved = any(one in moved for one in node.all_input_nodes)
        if is_ours(node) or "has_other_strides" in node.meta or (reads_moved and _is_indifferent(node)):
            moved[node] = None
    for node in moved:
        # The first such reader may change its copy or take a view, so the later ones read that copy too.
        if first := min((one for one in node.users if one not in moved and not is_size(one)), default=None):
            _restore_strides(node, first)
        if is_ours(node) and node.target not in (calls.convolution, calls.transposed_convolution):
            _restore_dtype(node)
        elif name_of(node) == "view":
            node.target, node.args, node.kwargs = "reshape", (*node.args, *node.kwargs.values()), {}
        elif name_of(node) == "contiguous":
            node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
            graph.erase_node(node)


def _is_indifferent(node: Node) -> bool:
    if is_view(node):
        return _is_only_read(node) and _is_only_read(node.args[0], or_returned=True)  # type: ignore[arg-type]
    # Whether a cast to a memory format copies, or returns its operand, depends on the strides.
    if not only_reads(node) or (name_of(node) != "clone" and "memory_format" in node.kwargs):
        return False
    return not is_empty_or_data_dependent(example(node)) and formats.is_dense(example(node))


def _is_only_read(node: Node, or_returned: bool = False) -> bool:
    """Through all of its views."""
    return all(
        _is_only_read(one, or_returned)
        if is_view(one)
        else is_size(one) or (or_returned and one.op == "output") or _is_indifferent(one)
        for one in node.users
    )


def _restore_strides(node: Node, first: Node) -> None:
    order = formats.order_of(example(node))
    if name_of(node) == "clone" and first is min(node.users):
        replace(node, formats.copied, tensor=node.args[0], order=order)
        return
    with node.graph.inserting_after(node):  # where gradients are on, if they are for the node
        # Our ops may save their results, which the reader must not change.
        copy = node.graph.call_function(formats.copied if is_ours(node) else formats.laid_out, (node, order))
    copy.meta["example_value"] = example(node)
    node.replace_all_uses_with(copy, lambda reader: reader >= first)
    if first.op != "output":
        note(first, "%s reads a copy with eager's strides", name_of(first) or "a call")


def _restore_dtype(node: Node) -> None:
    """Under autocast torch widens some results. A convolution would only round them again."""
    dtype: torch.dtype = example(node).dtype
    readers = [one for one in node.users if node not in one.kwargs.get("parts", ())]  # type: ignore[operator]
    if readers and dtype != example(node.kwargs["input"]).dtype:
        with node.graph.inserting_after(node):
            widened = node.graph.call_method("to", (node, dtype))
        widened.meta["example_value"] = example(node)
        node.replace_all_uses_with(widened, lambda reader: reader in readers)
