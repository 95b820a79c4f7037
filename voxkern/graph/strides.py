"""Marks each tensor whose strides can be seen: by the caller, or by an op that is not known to ignore them.

This runs before the rewrites, which may then ignore strides altogether. `layout.py` restores the marked ones.
"""

import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from voxkern.graph import calls
from voxkern.graph.nodes import add_node, aten, base, is_view, is_write, layers, operand, value

# These ops give the same values at any strides, and so do their backward ops. Views do too.
_FREE_TAGS = {torch.Tag.core, torch.Tag.pointwise, torch.Tag.reduction}
_FREE_NAMES = {
    *("stack", "roll", "rev", "fill", "zero", "masked_fill", "convert_element_type", "baddbmm", "hardswish"),
    *("_unsafe_view", "_unsafe_index", "_prelu_kernel", "_fused_rms_norm", "_softmax_backward_data"),
    *("zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"),
    *("new_empty_strided", "replication_pad1d", "select", "slice"),
}
# These have one of the tags, but their kernels need a contiguous operand.
_BOUND_NAMES = {"native_group_norm", "_embedding_bag"}
# These address the memory itself, so they can see an operand's offset and its gaps too.
_ADDRESSING_NAMES = {
    *("as_strided", "as_strided_copy", "as_strided_scatter", "_reshape_alias", "slice_inverse", "resize"),
    *("sym_stride", "sym_storage_offset", "sym_is_contiguous", "view_as_real", "view_as_complex"),
}


def mark_visible(graph: Graph, marks_outputs: bool) -> None:
    marks: dict[tuple[Node, str], Node] = {}

    def marked(node: Node, reader: str, with_base: bool) -> Node:
        """With `with_base`, mark the tensor that owns the memory and view that again, to keep aliases."""
        if base(node).op != "call_function" or not isinstance(value(base(node)), Tensor):
            return node
        if free_unbacked_symbols(value(node)):  # Its op's operands are marked, so it cannot change.
            return node
        if (node, reader) in marks:
            return marks[node, reader]
        if is_view(node) and (with_base or _repeats_elements(node)):
            viewed = marked(operand(node), reader, with_base)
            place, call = max(node, viewed), (node.target, value(node), (viewed, *node.args[1:]), node.kwargs)
        else:
            place, call = node, (calls.with_eager_strides, value(node), (node, reader), {})
        marks[node, reader] = add_node(place.next, *call, origin=node)
        return marks[node, reader]

    output = graph.output_node()
    sharers = Counter(map(base, output.all_input_nodes))
    for node in [node for node in graph.nodes if node is not output]:
        sees_memory = _sees_memory(node)
        for input in node.all_input_nodes if sees_memory or not _ignores_strides(node) else ():
            node.replace_input_with(input, marked(input, _name(node), sees_memory))
    for node in output.all_input_nodes if marks_outputs else ():
        output.replace_input_with(node, marked(node, "outputs", sharers[base(node)] > 1))


def allow_any(graph: Graph) -> None:
    """Prepare a graph to run with nothing to check its strides. A view would fail at some."""
    for view in layers(graph, aten.view.default, aten._unsafe_view.default):
        view.target = aten.reshape.default


def _repeats_elements(view: Node) -> bool:
    """A copy of such a view would be larger than the tensor that it is taken of."""
    is_broadcast = view.target in (aten.expand.default, aten.unfold.default)
    return is_broadcast or (is_view(view) and _repeats_elements(operand(view)))


def _name(node: Node) -> str:
    return str(getattr(getattr(node.target, "overloadpacket", node.target), "__name__", node.target))


def is_predictable(node: Node) -> bool:
    """Return whether the node is a plain op, whose fake result can be computed again from its operands'."""
    if getattr(node.target, "namespace", None) not in ("aten", "prims", "voxkern") or is_write(node):
        return node.target is operator.getitem and is_predictable(operand(node))
    fakes = tree_leaves(value([node, *node.all_input_nodes]))
    are_strided = all(fake.layout == torch.strided for fake in fakes if isinstance(fake, Tensor))
    symbolic = [fake for fake in fakes if isinstance(fake, (Tensor, *torch.types.py_sym_types))]
    return are_strided and not free_unbacked_symbols(symbolic) and not node.meta.get("unbacked_bindings")


def _sees_memory(node: Node) -> bool:
    if node.target is operator.getitem or not node.all_input_nodes:
        return False
    if not is_predictable(node) or node.target is aten.view.dtype or _name(node) in _ADDRESSING_NAMES:
        return True
    if is_view(node):
        return getattr(node.target, "namespace", None) != "aten"
    # A result with gaps has taken them from an operand, and could not be given them again.
    return isinstance(value(node), Tensor) and not is_dense(value(node))


def _ignores_strides(node: Node) -> bool:
    op: Any = node.target
    if not hasattr(op, "tags") or op.is_view or op.namespace == "voxkern":
        return True
    name = _name(node).removesuffix("_backward")
    tags = {*op.tags, *getattr(getattr(getattr(aten, name, None), "default", None), "tags", ())}
    # Random numbers are drawn in the order of memory.
    is_bound = name in _BOUND_NAMES or torch.Tag.nondeterministic_seeded in tags
    # Some 3D kernels take a 4D tensor in channels-last for a batch of images, and fail.
    is_bound |= "3d" in name and value(operand(node)).dim() == 4
    return not is_bound and (name in _FREE_NAMES or not _FREE_TAGS.isdisjoint(tags))


def has_order(tensor: Tensor, order: tuple[int, ...]) -> bool:
    """An order lists the axes from the outermost in memory to the innermost, like `Tensor.dim_order`."""
    return tensor.permute(order).is_contiguous()


def is_dense(tensor: Tensor) -> bool:
    return has_order(tensor, tensor.dim_order())
