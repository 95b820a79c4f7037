"""Folds padding, upsampling, frame caches and concatenation into the loads of the next convolution."""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

from voxkern.geometry.arguments import per_axis
from voxkern.geometry.conv import MAX_PARTS
from voxkern.graph import calls
from voxkern.graph.nodes import (
    are_numbers,
    concatenated,
    erase_unread,
    example,
    has_constant_window,
    may_delay,
    name_of,
    note,
    parsed,
)
from voxkern.graph.repeats import repeats_of, time_index
from voxkern.graph.saving import may_save
from voxkern.graph.sizes import holds, is_nonempty, may_guard


def fold_into_convolutions(graph: Graph) -> None:
    folds: dict[str, Callable[[Node, Node], dict[str, Any] | None]] = {
        "padding": _padding,
        "upsampling or repeated frames": _repeats,
        "a cache of frames": _frame_cache,
        "a concatenation": _concatenation,
    }
    for node in graph.find_nodes(op="call_function", target=calls.convolution):
        for title, fold in folds.items() if has_constant_window(node) else ():  # nearest to the layer first
            (source,) = node.kwargs["parts"]
            if not (changes := fold(node, source)):
                continue
            operands = [*changes["parts"], *filter(None, [changes.get("history")])]
            if not all(is_nonempty(example(operand)) for operand in operands):
                continue
            _slice_the_last_part(source)
            if not all(reader.target is calls.convolution for reader in source.users):
                note(node, "left %s to Inductor, since it has another reader", title)
            elif not may_delay(min(source, *changes["parts"][0].users) if fold is _repeats else source, node):
                note(node, "left %s to Inductor, since its input may change before the convolution", title)
            elif not may_save(node, *operands):
                note(node, "left %s to Inductor, since its input may change before the backward pass", title)
            else:
                node.kwargs = {**node.kwargs, **changes}
                note(node, "folded %s", title)
                erase_unread(source)


def _slice_the_last_part(whole: Node) -> None:
    """Redirect a clone of the concatenation's last frames (a model's next cache) to its last part."""
    last = (concatenated(whole, 2) or [whole])[-1]
    for tail in list(whole.users) if last is not whole else ():
        frames: Any = time_index(*tail.args) if name_of(tail) == "getitem" else None
        is_suffix = isinstance(frames, slice) and frames == slice(frames.start, None)
        if not is_suffix or not are_numbers(frames.start):
            continue
        is_inside = frames.start < 0 and holds(-frames.start <= example(last).shape[2])
        is_alike = len({(part.dtype, part.requires_grad) for part in map(example, (last, whole))}) == 1
        is_cloned = all(name_of(user) == "clone" and may_delay(whole, user) for user in tail.users)
        if is_inside and is_alike and is_cloned:
            tail.update_arg(0, last)
            tail.meta["has_other_strides"] = True


def _add_padding(conv: Node, sides: list[tuple[int, int]], mode: str) -> dict[str, Any] | None:
    """Return the window with `sides` padded before its own padding, or None if the two cannot be merged."""
    window = _window_of(conv)
    if (own_sides := _sides_of(conv)) is None:
        return None
    pairs, modes = [], []
    for inner, outer, own_mode in zip(sides, own_sides, _modes_of(conv), strict=True):
        if any(inner) and any(outer) and (own_mode != mode or mode not in ("zeros", "replicate")):
            return None
        pairs.append((inner[0] + outer[0], inner[1] + outer[1]))
        modes.append(mode if any(inner) else own_mode)
    return {**window, "padding": pairs, "padding_mode": tuple(modes)} if min(map(min, pairs)) >= 0 else None


def _window_of(conv: Node) -> Any:
    return conv.kwargs["window"]


def _sides_of(conv: Node) -> list[tuple[int, int]] | None:
    padding, rank = _window_of(conv)["padding"], example(conv).dim() - 2
    if are_numbers(padding):
        return [(side, side) for side in per_axis("padding", padding, rank, 0)]
    return list(padding) if isinstance(padding, list) else None


def _modes_of(conv: Node) -> tuple[str, ...]:
    mode = _window_of(conv)["padding_mode"]
    return (mode,) * (example(conv).dim() - 2) if isinstance(mode, str) else tuple(mode)


def _pad(input: Node, pad: Any, mode: str = "constant", value: Any = None) -> tuple[Node, Any, str] | None:
    return (input, pad, mode.replace("constant", "zeros")) if value in (None, 0) else None


def _padding(conv: Node, source: Node) -> dict[str, Any] | None:
    if not (found := name_of(source) == "pad" and parsed(source, _pad)):
        return None
    (input, sides, mode), rank = found, example(source).dim() - 2
    if not isinstance(sides, (list, tuple)):
        return None
    # Padding that fills up a short cache takes only a few values, so each can be compiled.
    if concatenated(input, 2) and all(may_guard(example(side)) for side in sides):
        sides = [int(example(side)) for side in sides]
    if not are_numbers(sides) or len(sides) > 2 * rank or min(sides, default=0) < 0:
        return None
    sides = [*sides, *[0] * (2 * rank - len(sides))]
    window = _add_padding(conv, list(zip(sides[::2], sides[1::2], strict=True))[::-1], mode)
    return window and {"parts": [input], "window": window}


def _repeats(conv: Node, source: Node) -> dict[str, Any] | None:
    input, factors, before, after, _ = repeats_of(source)
    if input is source or example(input).dim() != example(source).dim() or -before >= factors[0]:
        return None
    sides = [(before, after)] + [(0, 0)] * (len(factors) - 1)
    window = _add_padding(conv, sides, "replicate") if before or after else _window_of(conv)
    upsample = factors if max(factors) > 1 else None
    return {"parts": [input], "window": window, "upsample": upsample} if window else None


def _frame_cache(conv: Node, source: Node) -> dict[str, Any] | None:
    parts, sides, window = concatenated(source, 2), _sides_of(conv), _window_of(conv)
    if len(parts) != 2 or example(source).dim() != 5 or not sides or conv.kwargs.get("upsample"):
        return None
    (before, after), taps = sides[0], example(conv.kwargs["weight"]).shape[2]
    reach = (taps - 1) * per_axis("dilation", window["dilation"], 3)[0]
    if after or (before and _modes_of(conv)[0] != "zeros") or not _are_plain(parts, source):
        return None
    if not holds(before + example(parts[0]).shape[2] <= reach):
        return None
    window = {**window, "padding_mode": ("zeros", *_modes_of(conv)[1:])}
    return {"parts": parts[1:], "history": parts[0], "window": window}


def _concatenation(conv: Node, source: Node) -> dict[str, Any] | None:
    parts, groups = concatenated(source, 1), _window_of(conv)["groups"]
    is_fusable = 0 < len(parts) <= MAX_PARTS and groups == 1 and _are_plain(parts, source)
    return {"parts": parts} if is_fusable else None


def _are_plain(parts: list[Node], whole: Node) -> bool:
    return all(type(example(part)) is type(example(whole)) for part in parts)
