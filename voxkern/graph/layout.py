"""Our results stay channels-last through calls that cannot tell. Others get what eager torch gives."""

import torch
from torch.fx import Graph, Node

from voxkern.graph import calls, formats
from voxkern.graph.nodes import example, is_ours, is_size, name_of, note, only_reads


def restore_at_borders(graph: Graph) -> None:
    moved: dict[Node, None] = {}  # whose strides may not be eager's
    for node in graph.nodes:
        if is_ours(node) or (any(one in moved for one in node.all_input_nodes) and _is_indifferent(node)):
            moved[node] = None
    for node in moved:
        # The first such reader may change its copy or take a view, so the later ones read that copy too.
        if first := min((one for one in node.users if one not in moved and not is_size(one)), default=None):
            with graph.inserting_after(node):  # where gradients are on, if they are for the node
                copy = graph.call_function(formats.copied, (node, formats.format_of(example(node))))
            copy.meta["example_value"] = example(node)
            node.replace_all_uses_with(copy, lambda reader, first=first: reader >= first)  # type: ignore[misc]
            if first.op != "output":
                note(first, "%s reads a copy with eager's strides", name_of(first) or "a call")
        if is_ours(node) and node.target not in (calls.convolution, calls.transposed_convolution):
            _restore_dtype(node)


def _is_indifferent(node: Node) -> bool:
    result = example(node)
    return only_reads(node) and result.is_contiguous(memory_format=formats.format_of(result))


def _restore_dtype(node: Node) -> None:
    """Under autocast torch widens some results. A convolution would only round them again."""
    dtype: torch.dtype = example(node).dtype
    readers = [one for one in node.users if node not in one.kwargs.get("parts", ())]  # type: ignore[operator]
    if readers and dtype != example(node.kwargs["input"]).dtype:
        with node.graph.inserting_after(node):
            widened = node.graph.call_method("to", (node, dtype))
        widened.meta["example_value"] = example(node)
        node.replace_all_uses_with(widened, lambda reader: reader in readers)
