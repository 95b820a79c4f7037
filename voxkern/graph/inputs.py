"""Padding, nearest upsampling and concatenation before a convolution become part of how it reads."""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

from voxkern.geometry.arguments import per_axis
from voxkern.geometry.conv import MOST_PARTS
from voxkern.graph import calls
from voxkern.graph.nodes import example, may_delay, name_of, note, parsed

_MOST_REPEATS = 16  # torch's "nearest" misplaces entries for some larger factors


def fold_into_convolutions(graph: Graph) -> None:
    folds: dict[str, Callable[[Node, Node], dict[str, Any] | None]]
    folds = {"padding": _padding, "upsampling": _upsampling, "a concatenation": _concatenation}
    for node in graph.find_nodes(op="call_function", target=calls.convolution):
        for title, fold in folds.items():  # from the convolution outwards
            (source,) = node.kwargs["parts"]
            if not (changes := fold(node, source)):
                continue
            if not all(reader.target is calls.convolution for reader in source.users):
                note(node, "left %s to Inductor, since it has another reader", title)
            elif not may_delay(source, node):
                note(node, "left %s to Inductor, since its input may change before the convolution", title)
            else:
                node.kwargs = {**node.kwargs, **changes}
                note(node, "folded %s", title)
                if not source.users:
                    graph.erase_node(source)


def _pad(input: Node, pad: Any, mode: str = "constant", value: Any = None) -> tuple[Node, Any, str] | None:
    return (input, pad, mode.replace("constant", "zeros")) if value in (None, 0) else None


def _padding(conv: Node, source: Node) -> dict[str, Any] | None:
    window: Any = conv.kwargs["window"]
    if not (found := name_of(source) == "pad" and parsed(source, _pad)) or isinstance(window["padding"], str):
        return None
    (input, sides, mode), rank = found, example(source).dim() - 2
    if (
        not _are_numbers(sides)
        or not _are_numbers(window["padding"])
        or len(sides) > 2 * rank
        or min(sides) < 0
    ):
        return None
    own, sides = per_axis("padding", window["padding"], rank, 0), [*sides, *[0] * (2 * rank - len(sides))]
    if mode != "zeros" and any(own):
        return None
    pairs = [(sides[-2 * at - 2] + more, sides[-2 * at - 1] + more) for at, more in enumerate(own)]
    return {"parts": [input], "window": {**window, "padding": pairs, "padding_mode": mode}}


def _are_numbers(value: Any) -> bool:
    return all(
        isinstance(one, (int, float)) for one in (value if isinstance(value, (list, tuple)) else [value])
    )


def _upsampling(conv: Node, source: Node) -> dict[str, Any] | None:
    if source.target is not calls.interpolation or source.kwargs["mode"] != "nearest":
        return None
    input, factors = source.kwargs["input"], source.kwargs["scale_factor"]
    sizes = example(input).shape[2:], example(source).shape[2:]
    if factors is None and _are_numbers([*sizes[0], *sizes[1]]):
        factors = [after / before for before, after in zip(*sizes, strict=True)]
    if not _are_numbers(factors):
        return None
    each: Any = factors if isinstance(factors, (list, tuple)) else [factors] * len(sizes[0])
    if not all(factor in range(1, _MOST_REPEATS + 1) for factor in each):
        return None
    return {"parts": [input], "upsample": tuple(map(int, each)) if max(each) > 1 else None}


def _cat(tensors: Any, dim: Any = 0, axis: Any = None) -> tuple[Any, Any]:
    return tensors, dim if axis is None else axis


def _concatenation(conv: Node, source: Node) -> dict[str, Any] | None:
    if not (found := name_of(source) in ("cat", "concat", "concatenate") and parsed(source, _cat)):
        return None
    (parts, dim), whole, window = found, example(source), conv.kwargs["window"]
    if not isinstance(parts, (list, tuple)) or len(parts) > MOST_PARTS or dim not in (1, 1 - whole.dim()):
        return None
    are_plain = all(type(example(part)) is type(whole) and example(part).numel() > 0 for part in parts)
    return {"parts": list(parts)} if are_plain and window["groups"] == 1 else None  # type: ignore[index,call-overload]
