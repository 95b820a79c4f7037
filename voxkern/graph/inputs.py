"""Folds padding, upsampling, frame caches and concatenation into the convolutions that read them.

A fold changes the forward and the backward layers alike. It is made only if nothing else reads the tensor,
which then need not be built.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from voxkern.geometry.conv import MAX_PARTS
from voxkern.graph import adjoints, calls, report
from voxkern.graph.nodes import (
    add_call,
    add_result,
    arguments,
    aten,
    cast,
    concatenated,
    erase_unread,
    is_cast,
    is_constant,
    layers,
    may_save,
    operand,
    options,
    replace,
    results,
    update,
    value,
)
from voxkern.graph.repeats import repeats_of
from voxkern.graph.sizes import holds, is_nonempty, may_guard
from voxkern.graph.slices import is_suffix, sliced
from voxkern.graph.windows import Window
from voxkern.ops.library.conv import ConvSettings
from voxkern.ops.tensors import kernels_could_take


class _Folded(NamedTuple):
    """What a layer reads in place of one tensor."""

    parts: list[Node]
    settings: ConvSettings
    history: Node | None = None

    @property
    def operands(self) -> dict[str, Node]:
        """Return them in the order of their concatenation, by the names of their gradients."""
        parts = {f"inputs[{at}]": part for at, part in enumerate(self.parts)}
        return {"history": self.history, **parts} if self.history else parts


def fold_into_convolutions(graph: Graph) -> None:
    for conv in layers(graph, calls.convolution):
        while (source := _source(conv)) and any(_fold(conv, source, *fold) for fold in _FOLDS.items()):
            pass


def _source(layer: Node) -> Node | None:
    """Return the one tensor that the layer reads, from before autocast's cast, if it may fold more."""
    if layer.target not in calls.CONVOLUTIONS:
        return None
    (part, *others), settings = options(layer)["parts"], options(layer)["settings"]
    if others or settings.transposed or not is_constant(settings):
        return None
    is_narrowed = is_cast(part) and value(part).element_size() < value(operand(part)).element_size()
    return operand(part) if is_narrowed else part


def _fold(conv: Node, source: Node, title: str, fold: Callable[[Node, Node], _Folded | None]) -> bool:
    if not (folded := fold(conv, source)):
        return False
    operands = list(folded.operands.values())
    if not all(is_nonempty(fake) and kernels_could_take(fake) for fake in value(operands)):
        return False
    _cut_tails_from_operands(source)
    readers = [last for use in source.users for last in (use.users if is_cast(use) else [use])]
    folds = {reader: _source(reader) is source and fold(reader, source) for reader in readers}
    backward = [reader for reader in folds if reader.target is calls.convolution_backward]
    if not all(folds.values()):
        report.left(conv, title, "the tensor has another reader")
    elif backward and not all(map(may_save, operands)):
        report.left(conv, title, "an operand may change before the backward pass")
    elif (gradients := _old_gradients(source, backward, operands)) is None:
        report.left(conv, title, "the backward pass has no single op that undoes it")
    else:
        _apply(folds, dict(zip(folded.operands, gradients, strict=True)), title)  # type: ignore[arg-type]
        return True
    return False


def _old_gradients(source: Node, backward: list[Node], operands: list[Node]) -> list[Node | None] | None:
    terms: list[Any] = []
    for layer in backward:
        (part,) = options(layer)["parts"]
        for gradient in results(layer, "inputs[0]"):
            terms.append(gradient if part is source else adjoints.before_cast(part, gradient))
    if not terms:
        return [None] * len(operands)
    total = adjoints.summed(terms) if all(terms) else None
    return total and adjoints.of_operands(source, total, operands)  # type: ignore[return-value]


def _apply(folds: dict[Node, _Folded], old_gradients: dict[str, Node | None], title: str) -> None:
    old_parts = [options(layer)["parts"][0] for layer in folds]
    differentiated = [layer for layer in folds if results(layer, "inputs[0]")]
    casts: dict[Any, Node] = {}  # The backward pass reads what the forward pass has cast.
    for layer, folded in sorted(folds.items()):
        dtype = value(options(layer)["weight"]).dtype
        for node in folded.operands.values():
            casts[node, dtype] = casts.get((node, dtype)) or cast(layer, node, dtype)
        update(layer, parts=[casts[part, dtype] for part in folded.parts], settings=folded.settings)
        if folded.history:
            update(layer, history=casts[folded.history, dtype])
        report.fused(layer, title)
    news = {old: _new_gradient(old, name, differentiated) for name, old in old_gradients.items() if old}
    for old, new in news.items():
        replace(old, new)
    erase_unread(*old_parts)


def _new_gradient(old: Node, name: str, backward: list[Node]) -> Node:
    """Add up what each layer gives for this operand, in the operand's dtype."""
    terms = []
    for layer in backward:
        gradient = add_result(layer, name, value(old).to(value(options(layer)["weight"]).dtype))
        terms.append(cast(old, gradient, value(old).dtype))
    return functools.reduce(functools.partial(add_call, old, aten.add.Tensor), terms)


def _cut_tails_from_operands(whole: Node) -> None:
    """Build the last frames of a concatenation or a padding, a model's next cache, from its operands."""
    for tail in list(whole.users):
        piece = sliced(tail, 2) if tail.target is aten.slice.Tensor else None
        count = piece and is_suffix(piece, 2) and value(tail).shape[2]
        if type(count) is int and (frames := _last_frames(tail, whole, count)):
            replace(tail, frames)


def _last_frames(before: Node, whole: Node, count: Any) -> Node | None:
    """Return a new tensor, so that an output does not come to alias an operand, which may be an input."""
    parts = concatenated(whole, 2)
    match arguments(whole, aten.replication_pad3d.default):
        case [clip, [0, 0, 0, 0, int(repeats), 0]] if repeats > 0:
            parts = [*[add_call(before, aten.slice.Tensor, clip, 2, 0, 1)] * repeats, clip]
    if not parts or any(value(part).dtype != value(whole).dtype for part in parts):
        return None
    kept: list[Node] = []
    for part in reversed(parts):
        if holds(count <= (length := value(part).shape[2])):
            first = add_call(before, aten.slice.Tensor, part, 2, -count)
            call = (aten.cat.default, [first, *kept], 2) if kept else (aten.clone.default, first)
            return add_call(before, *call)
        if not holds(count > length):
            break
        kept.insert(0, part)
        count -= length
    return None


def _is_bare(layer: Node) -> bool:
    """A layer pads last, so nothing that changes the sizes can go before its upsampling or its cache."""
    return not (options(layer).get("history") or options(layer)["settings"].upsample)


def _padding(layer: Node, source: Node) -> _Folded | None:
    rank = value(source).dim() - 2
    if not (_is_bare(layer) and (found := _pad(source) or _wrapped(source))):
        return None
    input, sides, mode = found
    # Padding that fills up a short cache takes only a few values, so each can be compiled.
    if concatenated(input, 2) and all(map(may_guard, value(sides))):
        sides = list(map(int, value(sides)))
    if not is_constant(sides) or len(sides) > 2 * rank or min(sides, default=0) < 0:
        return None
    sides = [*sides, *[0] * (2 * rank - len(sides))]
    window = Window.of(layer).after(list(zip(sides[::2], sides[1::2], strict=True))[::-1], mode)
    return window and _Folded([input], window.applied_to(options(layer)["settings"]))


def _pad(node: Node) -> tuple[Node, list[Any], str] | None:
    """Return the input, the sides in the order of `F.pad`, and the mode."""
    if found := arguments(node, *adjoints.EDGE_PADS):
        return found[0], found[1], adjoints.EDGE_PADS[node.target][0]
    found = arguments(node, aten.constant_pad_nd.default)
    return (found[0], found[1], "zeros") if found[2:] == [0] else None


def _wrapped(node: Node) -> tuple[Node, list[Any], str] | None:
    """Match circular padding of one axis: a tensor between its own end and its own start."""
    for dim in range(2, value(node).dim()):
        parts = concatenated(node, dim)
        for at, body in enumerate(parts[:2]):
            before, after = _edge(parts[:at], body, dim, is_end=True), _edge(parts[at + 1 :], body, dim)
            if before is not None and after is not None and before + after:
                return body, [0, 0] * (value(node).dim() - 1 - dim) + [before, after], "circular"
    return None


def _edge(parts: list[Node], body: Node, dim: int, is_end: bool = False) -> int | None:
    """Return the parts' length, if they are none, or one slice from that end of the body."""
    if len(parts) != 1:
        return None if parts else 0
    piece, length = sliced(parts[0], dim), value(parts[0]).shape[dim]
    if not piece or piece.source is not body or not isinstance(length, int):
        return None
    return length if (is_suffix(piece, dim) if is_end else holds(piece.start == 0)) else None


def _repeats(layer: Node, source: Node) -> _Folded | None:
    if not _is_bare(layer):
        return None
    input, factors, before, after, _ = repeats_of(source)
    is_changed = before or after or max(factors) > 1
    if not is_changed or value(input).dim() != value(source).dim() or -before >= factors[0]:
        return None
    if not (window := Window.of(layer).after([(before, after)] + [(0, 0)] * (len(factors) - 1), "replicate")):
        return None
    by_axis = dict(zip(window.axes, factors, strict=True))
    upsample = [by_axis.get(axis, 1) for axis in range(3)] if max(factors) > 1 else None
    return _Folded([input], window.applied_to(options(layer)["settings"])._replace(upsample=upsample))


def _frame_cache(layer: Node, source: Node) -> _Folded | None:
    parts, window, settings = concatenated(source, 2), Window.of(layer), options(layer)["settings"]
    if len(parts) != 2 or value(source).dim() != 5 or not _is_bare(layer):
        return None
    (before, after), taps = window.sides[0], value(options(layer)["weight"]).shape[2]
    has_causal_padding = not after and (not before or window.modes[0] == "zeros")
    is_within_reach = holds(before + value(parts[0]).shape[2] <= (taps - 1) * settings.dilation[0])
    if not (has_causal_padding and is_within_reach):
        return None
    window = window._replace(modes=["zeros", *window.modes[1:]])
    return _Folded(parts[1:], window.applied_to(settings), history=parts[0])


def _concatenation(layer: Node, source: Node) -> _Folded | None:
    parts, settings = concatenated(source, 1), options(layer)["settings"]
    return _Folded(parts, settings) if 1 < len(parts) <= MAX_PARTS and settings.groups == 1 else None


_FOLDS: dict[str, Callable[[Node, Node], _Folded | None]] = {
    "padding": _padding,
    "upsampling or repeated frames": _repeats,
    "frame caches": _frame_cache,
    "concatenations": _concatenation,
}
