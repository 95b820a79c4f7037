"""Queries and edits of FX nodes. A node's "example" is the fake tensor of eager torch's result."""

import logging
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from voxkern import _torch
from voxkern.graph import calls

logger = logging.getLogger("voxkern")

CASTS = {"to", "type_as", "float", "half", "bfloat16"}
DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d"}
# The values of these ops do not depend on strides. Unless the result aliases an operand, they only read.
_READERS = {
    *("add", "sub", "mul", "truediv", "div", "neg", "pow", "square", "sqrt", "rsqrt", "exp", "sin", "cos"),
    *("cat", "concat", "concatenate", "stack", "pad", "repeat", "repeat_interleave", "clone", "zeros_like"),
    *CASTS,
    *("sum", "mean", "normalize", "rms_norm", "layer_norm"),
    *("relu", "relu6", "leaky_relu", "prelu", "elu", "silu", "gelu", "mish", "hardswish", "sigmoid", "tanh"),
    *("dropout", "dropout2d", "dropout3d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "linear"),
    *("scaled_dot_product_attention", "new_zeros", "new_ones", "new_full"),
}
# These ignore strides too, but may return a view of the whole operand. The other `_VIEWS` may select a part.
REARRANGEMENTS = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "movedim", "transpose", "contiguous"),
}
_VIEWS = {*REARRANGEMENTS, "getitem", "expand", "split", "chunk", "unbind"}


def name_of(node: Node) -> str:
    """Return the name of the torch function or method called, or "" for a user's, which may do anything."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
    module = getattr(node.target, "__module__", None) or ""
    # Anyone can add a function of any name to `torch.ops`.
    is_torchs = module.partition(".")[0] == "torch" and not module.startswith("torch._ops")
    if name in _READERS or name in _VIEWS:
        is_torchs = any(
            node.target is getattr(space, name, None) for space in (torch, F, _torch.native_functional)
        )
    return name if is_torchs or node.target is getattr(operator, name, None) else ""


def is_known(node: Node) -> bool:
    return name_of(node) in _READERS or name_of(node) in _VIEWS


def example(value: Any) -> Any:
    return value.meta.get("example_value") if isinstance(value, Node) else value


def is_ours(node: Node) -> bool:
    return node.target in calls.LAYERS


def is_size(node: Node) -> bool:
    """Return whether the node is a size, or a number computed from sizes."""
    if name_of(node) == "size" or (node.target is getattr and node.args[1] == "shape"):
        return True
    numbers = torch.Size, int, float, torch.SymInt, torch.SymFloat, torch.SymBool
    reads_tensor = any(isinstance(example(arg), Tensor) for arg in node.all_input_nodes)
    return isinstance(example(node), numbers) and not reads_tensor


def shares_memory(node: Node, other: Node) -> bool:
    first, second = example(node), example(other)
    are_dense = all(isinstance(value, Tensor) and value.layout == torch.strided for value in (first, second))
    return are_dense and first.untyped_storage() is second.untyped_storage()


def only_reads(node: Node) -> bool:
    """Return whether the node makes a new tensor and mutates nothing but a norm's running statistics."""
    if is_ours(node):
        return True
    is_reader = name_of(node) in _READERS and isinstance(example(node), Tensor)
    return is_reader and not any(shares_memory(node, arg) for arg in node.all_input_nodes)


def is_view(node: Node) -> bool:
    """Return whether the node is a view of its first argument, which may be a tuple of views."""
    if name_of(node) not in _VIEWS or not node.args or not isinstance(operand := node.args[0], Node):
        return False
    if not isinstance(example(operand), Tensor):
        return is_view(operand)
    is_retyped = any(isinstance(arg, torch.dtype) for arg in (*node.args, *node.kwargs.values()))
    return not is_retyped and all(arg is operand or is_size(arg) for arg in node.all_input_nodes)


def may_delay(node: Node, until: Node) -> bool:
    """Return whether `node` can move to `until`: nothing between mutates, or sets autocast or grad mode."""
    between = node.next
    while between is not until:
        is_operand = between.op in ("placeholder", "get_attr") or name_of(between) == "item"
        if not (is_operand or is_size(between) or is_view(between) or only_reads(between)):
            return False
        if _updates_operand(node, between) or _updates_operand(between, node):
            return False
        between = between.next
    return not _updates_operand(node, until)


def _updates_operand(norm: Node, other: Node) -> bool:
    running: list[Any] = [norm.kwargs.get(name) for name in ("running_mean", "running_var")]
    is_updated = norm.kwargs.get("kind") != "fixed"
    return is_updated and any(
        shares_memory(buffer, operand) for buffer in running for operand in other.all_input_nodes
    )


def parsed(node: Node, signature: Callable[..., Any]) -> Any:
    """Call `signature` with the node's arguments. Return None if they do not fit it."""
    try:
        return signature(*node.args, **node.kwargs)
    except TypeError:
        return None


def are_numbers(value: Any) -> bool:
    """Return whether the value, or every item of a list or tuple, is a number and not a symbol."""
    items = value if isinstance(value, (list, tuple)) else [value]
    return all(isinstance(item, (int, float)) for item in items)


def has_constant_window(conv: Node) -> bool:
    """Return whether the convolution's stride, padding, dilation and groups are all constants."""
    computed: list[Node] = []
    torch.fx.node.map_arg(conv.kwargs["window"], computed.append)
    return not computed


def _cat(tensors: Any, dim: Any = 0, axis: Any = None) -> tuple[Any, Any]:
    return tensors, dim if axis is None else axis


def concatenated(node: Node, dim: int) -> list[Node]:
    """Return the parts of a concatenation along `dim`, or [] if the node is anything else."""
    if name_of(node) not in ("cat", "concat", "concatenate") or not (found := parsed(node, _cat)):
        return []
    (parts, cat_dim), dims = found, example(node).dim()
    is_plain = isinstance(parts, (list, tuple)) and all(example(part).dim() == dims for part in parts)
    return list(parts) if is_plain and cat_dim in (dim, dim - dims) else []


def erase_unread(*nodes: Node) -> None:
    """Erase the nodes that are pure and unused, and then their operands likewise."""
    pending = set(nodes)
    while pending:
        pending.remove(node := max(pending))
        is_pure = is_view(node) or (only_reads(node) and node.kwargs.get("running_mean") is None)
        if is_pure and not node.users:
            pending.update(node.all_input_nodes)
            node.graph.erase_node(node)


def replace(node: Node, function: Callable[..., Any], **arguments: Any) -> Node:
    """Retarget the node in place, so that it keeps its example and its users."""
    node.op, node.target, node.args, node.kwargs = "call_function", function, (), arguments
    return node


def absorb(producer: Node, reader: Node, **changes: Any) -> None:
    """Replace the producer's only user with the producer's call, updated with `changes`."""
    replace(reader, producer.target, **{**producer.kwargs, **changes})  # type: ignore[arg-type]
    reader.meta["nn_module_stack"] = producer.meta.get("nn_module_stack", {})
    producer.graph.erase_node(producer)


def note(node: Node, message: str, *values: Any) -> None:
    layers = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    logger.info(f"voxkern: %s: {message}", layers[-1] if layers else node.name, *values)
