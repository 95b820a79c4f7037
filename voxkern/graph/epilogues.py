"""Folds a residual sum and an activation into the convolution or the norm that they follow."""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

from voxkern.graph import calls
from voxkern.graph.nodes import (
    REARRANGEMENTS,
    absorb,
    example,
    is_view,
    may_delay,
    name_of,
    note,
    only_reads,
    parsed,
)
from voxkern.graph.saving import may_save
from voxkern.graph.sizes import are_equal, may_guard

# Each lambda has the signature of torch's function, and returns (input, `Activation` name, slope).
_ACTIVATIONS: dict[str, Callable[..., tuple[Node, str, Any]]] = {
    "relu": lambda input, inplace=False: (input, "relu", 0.0),
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False: (input, "leaky_relu", negative_slope),
    "silu": lambda input, inplace=False: (input, "silu", 0.0),
    "gelu": lambda input, approximate="none": (input, "gelu_tanh" if approximate == "tanh" else "gelu", 0.0),
    "prelu": lambda input, weight: (input, "prelu", weight),
}


def fold_into_producers(graph: Graph) -> None:
    for node in graph.nodes:
        if name_of(node) == "add" and only_reads(node):
            _fold_sum(node)
        elif name_of(node) in _ACTIVATIONS and only_reads(node):
            _fold_activation(node)


def _fold_sum(node: Node) -> None:
    terms: list[Any] = [arg for arg in node.args if type(example(arg)) is type(example(node))]
    if not len(node.args) == len(terms) == 2 or node.kwargs or terms[0] is terms[1]:
        return
    total = example(node)
    if all(term.dtype == total.dtype and are_equal(term.shape, total.shape) for term in map(example, terms)):
        for producer, residual in sorted([terms, terms[::-1]], reverse=True):  # Try the later term first.
            # Under autocast torch's norms may give float32, where ours would round the residual.
            is_exact = example(producer.kwargs.get("input", producer)).dtype == example(node).dtype
            if is_exact and "residual" not in producer.kwargs and _may_fuse(producer, node, "a sum"):
                absorb(producer, node, residual=residual)
                return


def _fold_activation(node: Node) -> None:
    if not (found := parsed(node, _ACTIVATIONS[name_of(node)])):
        return
    input, name, slope = found
    if name != "prelu" and not may_guard(example(slope)):  # The kernels need it as a constant.
        return
    producer = input
    while name != "prelu" and name_of(producer) in REARRANGEMENTS:
        if not is_view(producer) or len(producer.users) != 1:
            break
        producer = producer.args[0]
    if name == "prelu":
        is_by_channel = producer.kwargs.get("dim", 1) == 1 and example(slope).dim() == 1
        if producer.target is not calls.normalisation or not is_by_channel:
            return
    # A norm's backward pass computes the activation again, and so needs the residual.
    residual = producer.kwargs.get("residual") if producer.target is calls.normalisation else None
    if residual is not None and not may_save(node, residual):
        note(producer, "left %s to Inductor, since the residual may change before the backward pass", name)
        return
    if example(input).dtype != example(node).dtype or not _may_fuse(producer, node, name):
        return
    if producer is input:
        absorb(producer, node, activation=name, slope=slope)
    else:  # Keep the views in between; the last one replaces the activation's node.
        producer.kwargs = {**producer.kwargs, "activation": name, "slope": float(example(slope))}
        input.meta["example_value"] = example(node)
        node.replace_all_uses_with(input)
        node.graph.erase_node(node)


def _may_fuse(producer: Node, node: Node, title: str) -> bool:
    if producer.target not in (calls.convolution, calls.normalisation) or "activation" in producer.kwargs:
        return False
    if "fixed_norm" in producer.kwargs and example(node).requires_grad:
        note(producer, "left %s to Inductor, since a folded batch norm has no gradient", title)
    elif len(producer.users) > 1:
        note(producer, "left %s to Inductor, since its input has another reader", title)
    elif not may_delay(producer, node):
        note(producer, "left %s to Inductor, since a tensor may change before it", title)
    else:
        note(producer, "folded %s", title)
        return True
    return False
