"""Queries and edits of a functional ATen graph. A node's "value" is the fake tensor of its result."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map_only, tree_structure

from voxkern import _torch
from voxkern.graph import calls

aten = torch.ops.aten

# These keep the elements and their order. Only `alias` also keeps the shape.
RESHAPES = {
    *(aten.view.default, aten._unsafe_view.default, aten.alias.default, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
}
# This metadata describes a node's own result. The rest, such as a checkpoint's tags, tells where it belongs.
_OWN_METADATA = {"val", "tensor_meta", "eager_input_vals", "unbacked_bindings", "original_aten", "desc"}


def value(nodes: Any) -> Any:
    return map_arg(nodes, lambda node: node.meta.get("val"))


def arguments(node: Any, *targets: Any) -> list[Any]:
    """Return a call's arguments in the schema's order, with defaults, or [] if it calls no such target."""
    if not isinstance(node, Node) or node.target not in targets:
        return []
    omitted = node.target._schema.arguments[len(node.args) :]  # type: ignore[union-attr]
    return [*node.args, *(node.kwargs.get(parameter.name, parameter.default_value) for parameter in omitted)]


def operand(node: Node) -> Node:
    """Return the first argument, which is the tensor that a view or a copy is made of."""
    return node.args[0]  # type: ignore[return-value]


def options(layer: Node) -> dict[str, Any]:
    """Return the keywords of a call of `calls.py`, without FX's type for them."""
    return layer.kwargs


def update(layer: Node, **changes: Any) -> None:
    layer.kwargs = {**layer.kwargs, **changes}


def layers(graph: Graph, *functions: Callable[..., Any]) -> list[Node]:
    """Return the calls of these functions or ops, in the graph's order."""
    return [node for node in graph.nodes if node.target in functions]


def is_constant(arguments: Any) -> bool:
    computed: list[Node] = []
    map_arg(arguments, computed.append)
    return not computed


def mark_backward(graph: Graph) -> None:
    """Mark the backward pass. AOTAutograd's own tag is missing inside a user's `autograd.Function`."""
    for node in graph.nodes:
        is_tagged = node.meta.get("partitioner_tag") == "is_backward"
        node.meta["voxkern_is_backward"] = is_tagged or any(map(is_backward, node.all_input_nodes))


def is_backward(node: Node) -> bool:
    return bool(node.meta.get("voxkern_is_backward"))


def is_trained(graph: Graph) -> bool:
    """Return whether the graph has a backward pass, and so takes its outputs' gradients as inputs."""
    return any(map(is_backward, graph.find_nodes(op="placeholder")))


def readers(node: Node) -> list[Node]:
    """Return the users of the node's own value, which leaves out a layer's further results."""
    return [user for user in node.users if user.target is not calls.result]


def only_reader(node: Node) -> Node | None:
    found = readers(node)
    return found[0] if len(found) == 1 else None


def by_result(op: Node) -> dict[Node, Any]:
    """Return the nodes that hold an op's results, each with its index among them."""
    return {user: user.args[1] for user in op.users} if isinstance(value(op), (tuple, list)) else {op: 0}


def results(layer: Node, name: str) -> list[Node]:
    return [user for user in layer.users if user.target is calls.result and user.args[1] == name]


def add_result(layer: Node, name: str, like: Tensor) -> Node:
    """Ask the layer for a further result, which has the shape and the dtype of `like`."""
    return add_node(layer.next, calls.result, like, (layer, name), origin=layer)


def is_view(node: Node) -> bool:
    """Return whether the node may share the memory of its first argument."""
    if node.target is operator.getitem:
        return is_view(operand(node))
    return node.target in (*RESHAPES, calls.with_eager_strides) or getattr(node.target, "is_view", False)


def base(node: Node) -> Node:
    return base(operand(node)) if is_view(node) else node


def aliases(node: Node) -> Iterator[Node]:
    """Yield the node, and all the views that are taken of it."""
    yield node
    for user in node.users:
        if is_view(user) and operand(user) is node:
            yield from aliases(user)


def is_write(node: Node) -> bool:
    """Return whether the node mutates a tensor, as AOTAutograd's last nodes do to changed inputs."""
    return hasattr(node.target, "_schema") and _torch.is_mutable(node.target)


def escapes(node: Node) -> bool:
    """Return whether the node or a view of it is returned, or is an operand of a write."""
    return any(user.op == "output" or is_write(user) for alias in aliases(node) for user in alias.users)


def may_save(node: Node) -> bool:
    """Return whether a backward pass may be made to read the node.

    The caller holds the graph's inputs and outputs, and may overwrite them between the two passes.
    """
    return base(node).op == "call_function" and not escapes(base(node))


def is_cast(node: Node) -> bool:
    """Return whether the node converts between floating-point dtypes, on one device."""
    if node.target is not aten._to_copy.default:
        return False
    old, new = value([operand(node), node])
    return bool(old.is_floating_point() and new.is_floating_point() and old.device == new.device)


def is_interpolation(node: Node) -> bool:
    return node.target is calls.resampling and options(node)["op"] is torch.ops.voxkern.interpolate.default


def unwidened(node: Node) -> Node:
    """Return the half-precision tensor that the node casts to float32, or else the node."""
    is_widened = is_cast(node) and value(node).dtype == torch.float32
    return operand(node) if is_widened and value(operand(node)).element_size() == 2 else node


def cast(before: Node, node: Node, dtype: torch.dtype) -> Node:
    source = next((tensor for tensor in (node, unwidened(node)) if value(tensor).dtype == dtype), None)
    return source or add_call(before, aten._to_copy.default, node, dtype=dtype)


def concatenated(node: Node, dim: int) -> list[Node]:
    """Return the parts of a concatenation along `dim`, or [] if the node is anything else."""
    match arguments(node, aten.cat.default):
        case [parts, along] if along in (dim, dim - value(node).dim()):
            return list(parts) if all(part.dim() == value(node).dim() for part in value(parts)) else []
    return []


def inverse(order: Sequence[int]) -> list[int]:
    """Return the permutation that undoes this one."""
    return sorted(range(len(order)), key=order.__getitem__)


def add_node(
    before: Node, target: Any, fake: Any, args: Any = (), kwargs: Any = None, origin: Node | None = None
) -> Node:
    """Insert a call whose value is `fake`. It belongs to the pass and the checkpoint of `origin`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta = _context(origin or before) | {"val": fake}
    return node


def add_call(before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    return add_node(before, target, target(*value(args), **value(kwargs)), args, kwargs)


def add_traced(before: Node, function: Callable[..., Any], *args: Any, decompositions: Any = None) -> Any:
    """Insert the ops that `function` calls, and return the nodes of its results.

    It must take every symbolic size from its arguments.
    """
    leaves: dict[Node, None] = {}
    map_arg(args, leaves.setdefault)
    found: list[Any] = []

    def run(*fakes: Any) -> Any:
        found.append(function(*map_arg(args, dict(zip(leaves, fakes, strict=True)).get)))
        return tree_leaves(found)

    # The tracer tells tensors apart by identity, and two nodes may hold one fake tensor.
    fakes = tree_map_only(Tensor, Tensor.detach, value(list(leaves)))
    with _torch.without_fx_sources():
        patch = make_fx(run, decompositions)(*fakes).graph
    patch.eliminate_dead_code()
    for node in patch.nodes:
        node.meta = _context(before) | {key: node.meta[key] for key in node.meta.keys() & _OWN_METADATA}
    inputs = dict(zip(patch.find_nodes(op="placeholder"), leaves, strict=True))
    with before.graph.inserting_before(before):
        outputs: Any = before.graph.graph_copy(patch, inputs)
    return tree_structure(found[0]).unflatten(outputs)


def _context(node: Node) -> dict[str, Any]:
    return {key: entry for key, entry in node.meta.items() if key not in _OWN_METADATA}


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new, lambda user: user is not new)
    erase_unread(old)


def erase_unread(*nodes: Node) -> None:
    """Erase the nodes that are pure and unused, and then their operands likewise."""
    pending = set(nodes)
    while pending:
        pending.remove(node := max(pending))
        if not (node.users or node._erased or node.is_impure()):
            pending.update(node.all_input_nodes)
            node.graph.erase_node(node)


def move_after(node: Node, later: Node) -> bool:
    """Move the node, with all that depends on it, behind `later`. Return False if that depends on it too."""
    moved, between = {node: None}, node
    while between < later:
        between = between.next
        if not moved.keys().isdisjoint(between.all_input_nodes):
            moved[between] = None
    if later in moved:
        return False
    for dependent in reversed(moved) if node < later else ():
        later.append(dependent)
    return True
