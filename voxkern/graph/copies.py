"""Removes the copies, views and casts that change no value, so that the other rewrites need not see them.

`strides.py` has marked each place where strides can be seen, and `layout.py` adds the copies that are needed.
"""

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from voxkern.graph.nodes import (
    RESHAPES,
    add_call,
    arguments,
    aten,
    escapes,
    is_cast,
    is_trained,
    may_save,
    operand,
    replace,
    unwidened,
    value,
)
from voxkern.graph.sizes import are_provably_equal


def drop_copies(graph: Graph) -> None:
    has_backward, output = is_trained(graph), graph.output_node()
    for node in graph.nodes:
        if source := _copied(node):
            # An output must not come to alias another tensor, nor a saved tensor one that may change.
            if not escapes(node) and may_save(source) and not _is_broadcast(source):
                replace(node, source)
            elif node.target is not aten.clone.default:
                replace(node, add_call(node, aten.clone.default, source))
        # Autograd detaches what it saves. Any other graph may yet be differentiated.
        elif (source := _viewed(node, has_backward)) and output not in node.users:
            replace(node, source)


def _copied(node: Node) -> Node | None:
    """Return the tensor that the node is a plain copy of, if there is one."""
    source = None
    if node.target in (aten.clone.default, aten.repeat.default):
        source = operand(node)
    elif is_cast(node):
        is_undone = value(unwidened(operand(node))).dtype == value(node).dtype
        source = unwidened(operand(node)) if is_undone else operand(node)
    elif found := arguments(node, aten.cat.default):  # A part as large as the whole leaves the others empty.
        source = next((part for part in found[0] if _is_alike(node, part)), None)
    elif (found := arguments(node, aten.constant_pad_nd.default)) and not any(found[1]):
        source = found[0]
    return source if source and _is_alike(node, source) else None


def _viewed(node: Node, drops_detach: bool) -> Node | None:
    """Return the farthest tensor that the node is an unchanged view of, if there is one."""
    if node.target is aten.slice.Tensor or (drops_detach and node.target is aten.detach.default):
        return operand(node) if _is_alike(node, operand(node)) else None
    found, source = None, node
    while source.target in RESHAPES:
        source = operand(source)
        found = source if _is_alike(node, source) else found
    return found


def _is_alike(first: Node, second: Node) -> bool:
    fakes = value([first, second])
    kinds = {(fake.dtype, fake.layout, fake.is_conj(), fake.is_neg()) for fake in fakes}
    # A tensor whose size depends on the data keeps its strides, and so its copies.
    return (
        len(kinds) == 1
        and not free_unbacked_symbols(fakes)
        and are_provably_equal(*(fake.shape for fake in fakes))
    )


def _is_broadcast(node: Node) -> bool:
    """Some ops give their result the strides of an operand, which must then not overlap itself."""
    return any(statically_known_true(stride == 0) for stride in value(node).stride())
