"""Merges the calls of a layer that a model runs on a few samples or frames at a time for torch's sake."""

import operator
from typing import Any

from torch.fx import Graph, Node

from voxkern.graph import calls
from voxkern.graph.nodes import (
    concatenated,
    erase_unread,
    example,
    has_constant_window,
    may_delay,
    name_of,
    note,
    parsed,
    replace,
)
from voxkern.graph.repeats import time_index
from voxkern.graph.sizes import holds


def join_chunks(graph: Graph) -> None:
    for node in graph.nodes:
        if (layers := concatenated(node, 0)) and _are_alike(layers, calls.normalisation, "input"):
            is_by_sample = layers[0].kwargs["kind"] == "group"
            if is_by_sample and (whole := _unsplit([norm.kwargs["input"] for norm in layers], 0, node)):
                _join(node, layers, input=whole)
        elif (layers := concatenated(node, 2)) and _are_alike(layers, calls.convolution, "parts"):
            whole = _unsplit(_without_overlaps(layers), 2, node)
            if whole:
                _join(node, layers, parts=[whole])


def _are_alike(layers: list[Node], function: Any, operand: str) -> bool:
    """Return whether the layers all call `function`, differ only in `operand`, and have one user each."""
    settings = [(layer.target, len(layer.users), {**layer.kwargs, operand: None}) for layer in layers]
    return settings[0][:2] == (function, 1) and settings.count(settings[0]) == len(layers)


def _without_overlaps(convs: list[Node]) -> list[Any]:
    """Return the inputs without their overlap in time, or [] unless that is exactly the window's halo."""
    if not has_constant_window(convs[0]):
        return []
    weight, window = example(convs[0].kwargs["weight"]), convs[0].kwargs["window"]
    inputs: list[Any] = [conv.kwargs["parts"][0] for conv in convs]  # type: ignore[index]
    _, taps, *rest = calls.geometry_of([example(inputs[0])], weight, window).axes[0]  # type: ignore[arg-type]
    if weight.dim() != 5 or rest != [1, 1, 0, 0] or isinstance(window["padding"], str):  # type: ignore[index,call-overload]
        return []
    chunks = inputs if taps == 1 else inputs[:1]
    for input in inputs[len(chunks) :]:
        tail, *fresh = concatenated(input, 2) or [input]
        is_tail = len(fresh) == 1 and name_of(tail) == "getitem" and tail.args[0] is chunks[-1]
        if not is_tail or time_index(*tail.args) != slice(1 - taps, None):
            return []
        if not holds(example(tail).shape[2] >= taps - 1):
            return []
        chunks += fresh
    return chunks


def _unsplit(chunks: list[Any], dim: int, until: Node) -> Any:
    """Return the tensor that was split into exactly these chunks, or None."""
    split = chunks[0].args[0] if chunks and chunks[0].args else None
    if not isinstance(split, Node) or name_of(split) not in ("split", "chunk") or parsed(split, _dim) != dim:
        return None
    in_order = [(operator.getitem, (split, index)) for index in range(len(example(split)))]
    is_whole = [(chunk.target, chunk.args) for chunk in chunks] == in_order
    return split.args[0] if is_whole and may_delay(split, until) else None


def _dim(input: Node, count: Any, dim: Any = 0) -> Any:
    return dim


def _join(node: Node, layers: list[Node], **operand: Any) -> None:
    replace(node, layers[0].target, **{**layers[0].kwargs, **operand})  # type: ignore[arg-type]
    erase_unread(*layers)
    note(node, "joined a layer's %d chunks", len(layers))
