"""Recognises a channel RMS norm written as arithmetic, with its casts and gains, and makes it one call."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from voxkern.graph import calls
from voxkern.graph.nodes import (
    CASTS,
    absorb,
    erase_unread,
    example,
    may_delay,
    name_of,
    note,
    only_reads,
    parsed,
    replace,
)
from voxkern.graph.recognise import why_not_ours
from voxkern.graph.saving import may_save, may_save_parameter
from voxkern.graph.sizes import are_equal, holds, may_guard
from voxkern.ops.tensors import kernels_could_take

# We compare squared lengths with the square of `normalize`'s eps, which must be a normal float32.
_MIN_LENGTH_EPS, _MAX_LENGTH_EPS = 1e-12, 1


def gather_norms(graph: Graph) -> None:
    for node in graph.nodes:
        name = name_of(node)
        if only_reads(node) and not _replace_norm(node):
            if name in CASTS:
                _drop_widening(node)
            elif name in ("mul", "add") and len(node.args) == 2 and not node.kwargs:
                _fold_factor_or_term(node)


def _replace_norm(node: Node) -> bool:
    name = name_of(node)
    if name in ("normalize", "rms_norm"):
        found = parsed(node, _normalize if name == "normalize" else _rms_norm)
    else:
        found = not node.kwargs and len(node.args) == 2 and _match_rms(name, *node.args)
        if not found and name == "mul" and _is_call(node, name, 2):
            found = _match_rms(name, *node.args[::-1])
    if not found:
        return False
    input, dim, first_reader, settings = found
    volume, dims = example(input), example(input).dim()
    is_moved = dim in (-1, dims - 1) and name_of(_uncast(input)) in ("movedim", "permute")
    if dims not in (4, 5) or not (is_moved or dim in (1, 1 - dims)) or not may_guard(volume.shape[dim]):
        return False
    tensors = [value for value in map(example, node.all_input_nodes) if isinstance(value, Tensor)]
    if why_not_ours(volume, *tensors) or not may_delay(first_reader or node.prev, node):
        return False
    if name == "normalize":  # The L2 norm is the RMS times sqrt(channels).
        channels = int(volume.shape[dim])
        settings |= {"eps": settings["eps"] ** 2 / channels, "gains": (channels**-0.5,)}
    elif not holds(example(settings["eps"]) >= 0):
        return False
    operands = node.all_input_nodes
    replace(node, calls.normalisation, kind="rms", input=input, dim=-1 if is_moved else 1, **settings)
    erase_unread(*operands)
    note(node, "took an RMS norm")
    return True


def _normalize(input: Node, p: Any = 2, dim: Any = 1, eps: Any = 1e-12) -> Any:
    if p != 2 or not isinstance(eps, float) or not _MIN_LENGTH_EPS <= eps <= _MAX_LENGTH_EPS:
        return None
    return input, dim, None, {"weight": None, "bias": None, "eps": eps, "eps_is_floor": True}


def _rms_norm(input: Node, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    settings = {"weight": weight, "bias": None, "eps": eps}
    return (input, -1, None, settings) if eps is not None and len(normalized_shape) == 1 else None


def _match_rms(name: str, input: Any, root: Any) -> Any:
    """Match x * rsqrt(mean(x^2) + eps) or x / sqrt(mean(x^2) + eps). The squared x may be upcast first."""
    inverse = {"mul": "rsqrt", "truediv": "sqrt", "div": "sqrt"}.get(name)
    if not (inverse and _is_call(root, inverse, 1) and _is_call(total := root.args[0], "add", 2)):
        return None
    mean, eps = total.args
    if not (_is_number(eps) and isinstance(mean, Node) and name_of(mean) == "mean"):
        return None
    square, dim = parsed(mean, _mean) or (mean, None)
    if not ((_is_call(square, "pow", 2) and square.args[1] == 2) or _is_call(square, "square", 1)):
        return None
    squared: Any = square.args[0]
    if input is not squared and not (name_of(squared) in CASTS and squared.args[0] is input):
        return None
    widest = max(squared, input, key=lambda node: example(node).element_size())
    first_reader = square if squared is input else squared
    return widest, dim, first_reader, {"weight": None, "bias": None, "eps": eps}


def _mean(input: Node, dim: Any, keepdim: bool = False) -> tuple[Node, Any] | None:
    return (input, dim) if keepdim else None


def _is_call(node: Any, name: str, arguments: int) -> bool:
    return isinstance(node, Node) and (name_of(node), len(node.args), node.kwargs) == (name, arguments, {})


def _is_number(value: Any) -> bool:
    return isinstance(example(value), (int, float, torch.SymFloat)) and may_guard(example(value))


def _uncast(node: Node) -> Any:
    """Return the operand of an upcast. Any other node is returned unchanged."""
    if name_of(node) not in CASTS or not isinstance(operand := example(node.args[0]), Tensor):
        return node
    is_wider = operand.is_floating_point() and operand.element_size() < example(node).element_size()
    return node.args[0] if is_wider and operand.device == example(node).device else node


def _drop_widening(cast: Node) -> None:
    """Remove an upcast and the matching downcast around an op that computes in float32 anyway."""
    layer: Any = cast.args[0]
    if layer.target not in (calls.normalisation, calls.interpolation) or len(layer.users) > 1:
        return
    wide = layer.kwargs["input"]
    narrow, result = _uncast(wide), example(cast)
    is_undone = (example(narrow).dtype, example(narrow).device) == (result.dtype, result.device)
    if not is_undone or not may_delay(layer, cast):
        return
    # A norm saves its input. The upcast was a private copy, but the original may be mutated later.
    may_read_narrow = layer.target is calls.interpolation or may_save(layer, narrow)
    if narrow is wide or (
        example(wide).dtype == torch.float32 and may_read_narrow and may_delay(wide, layer)
    ):
        absorb(layer, cast, input=narrow)
        erase_unread(wide)


def _fold_factor_or_term(node: Node) -> None:
    norm: Any
    for norm, other in node.args, node.args[::-1]:
        is_norm = isinstance(norm, Node) and norm.target is calls.normalisation
        if not is_norm or norm.kwargs["kind"] != "rms":
            continue
        before, after = example(norm), example(node)
        is_alike = before.dtype == after.dtype and are_equal(before.shape, after.shape)
        is_fusable = len(norm.users) == 1 and other is not norm and norm.kwargs["bias"] is None
        is_vector = is_alike and _is_per_channel(other, norm) and may_save_parameter(node, other)
        if is_fusable and is_vector and may_delay(norm, node):
            gains: Any = norm.kwargs.get("gains", ())
            absorb(norm, node, **{"gains": (*gains, other)} if name_of(node) == "mul" else {"bias": other})
            return


def _is_per_channel(value: Any, norm: Node) -> bool:
    vector, volume, dim = example(value), example(norm), example(norm.kwargs["dim"])
    if not isinstance(vector, Tensor):
        return _is_number(value)
    shape = [1] * (volume.dim() - vector.dim()) + list(vector.shape)
    is_plain = kernels_could_take(volume, vector) and vector.device == volume.device
    return is_plain and holds(vector.numel() == shape[dim])
