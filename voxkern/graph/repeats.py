"""Traces slices, repeats and concatenations along time back to one source volume."""

import itertools
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from voxkern.geometry.interpolate import MAX_REPEATS
from voxkern.graph.nodes import (
    RESHAPES,
    arguments,
    aten,
    concatenated,
    is_interpolation,
    operand,
    options,
    value,
)
from voxkern.graph.sizes import are_provably_equal, holds
from voxkern.graph.slices import is_suffix, sliced


class Repeats(NamedTuple):
    """`source` upsampled by `factors`, with copies of its first frame `before` and of its last `after`.

    A negative `before` drops leading frames. With `only_ends`, the value consists of copies of one end alone.
    """

    source: Node
    factors: tuple[int, ...]
    before: int = 0
    after: int = 0
    only_ends: bool = False

    def upsampled(self, factors: Any) -> "Repeats":
        counts = self.before * factors[0], self.after * factors[0]
        return Repeats(self.source, tuple(map(operator.mul, self.factors, factors)), *counts, self.only_ends)

    def end(self, is_first: bool, count: int = 1) -> "Repeats":
        return self._replace(before=count * is_first, after=count * (not is_first), only_ends=True)


def repeats_of(node: Node) -> Repeats:
    """Describe the node as repeats of a source, which is the node itself if it repeats nothing."""
    found = _trace(node)
    if found.only_ends and _has_one_frame(found.source):
        return Repeats(found.source, (1, *found.factors[1:]), found.before + found.after - 1)
    return _identity(node) if found.only_ends else found


def _identity(node: Node) -> Repeats:
    return Repeats(node, (1,) * (value(node).dim() - 2))


def _has_one_frame(node: Node) -> bool:
    return value(node).dim() == 5 and are_provably_equal(value(node).shape[2:3], [1])


def _trace(node: Node) -> Repeats:
    """Trace the node back to its source. A 4D node may be a volume's single frame, without its time axis."""
    found = None
    if is_interpolation(node):
        found = _upsampled(options(node)["input"], _whole_factors(node))
    elif node.target is aten.clone.default:
        found = _trace(operand(node))
    elif node.target in RESHAPES:
        found = _interleaved(node) or _with_or_without_time(node)
    elif value(node).dim() == 5 and (parts := concatenated(node, 2)):
        found = _joined([_trace(part) for part in parts])
    elif node.target in (aten.repeat.default, aten.expand.default):
        found = _repeated_end(node)
    elif node.target in (aten.select.int, aten.slice.Tensor, operator.getitem):
        found = _indexed(node)
    if found and value(found.source).dtype == value(node).dtype:
        return found
    return _identity(node).end(is_first=True) if _has_one_frame(node) else _identity(node)


def _whole_factors(interpolation: Node) -> Any:
    settings, rank = options(interpolation)["settings"], value(interpolation).dim() - 2
    sizes = value(options(interpolation)["input"]).shape[2:], value(interpolation).shape[2:]
    if settings.linear or not (settings.factors or all(isinstance(n, int) for n in (*sizes[0], *sizes[1]))):
        return None
    return settings.factors[-rank:] or [after / before for before, after in zip(*sizes, strict=True)]


def _upsampled(input: Node, factors: Any) -> Repeats | None:
    if not factors or not all(factor in range(1, MAX_REPEATS + 1) for factor in factors):
        return None
    inner = _trace(input)
    return inner.upsampled([1] * (len(inner.factors) - len(factors)) + list(map(int, factors)))


def _interleaved(node: Node) -> Repeats | None:
    """Match `repeat_interleave`, which broadcasts a new axis and merges it into the axis before it."""
    expanded = operand(operand(node)) if operand(node).target is aten.clone.default else operand(node)
    if expanded.target is not aten.expand.default:
        return None
    match arguments(operand(expanded), aten.unsqueeze.default):
        case [input, dim] if 3 <= dim <= value(input).dim() <= 5:
            shape, count = list(value(input).shape), value(expanded).shape[dim]
            factors = [count if axis == dim - 1 else 1 for axis in range(len(shape))]
            is_only_that_axis = are_provably_equal(value(expanded).shape, [*shape[:dim], count, *shape[dim:]])
            is_merged = are_provably_equal(value(node).shape, list(map(operator.mul, shape, factors)))
            if isinstance(count, int) and is_only_that_axis and is_merged:
                return _upsampled(input, factors[2:])
    return None


def _with_or_without_time(node: Node) -> Repeats | None:
    """Match a view that adds or drops the time axis of a single frame."""
    image, volume = sorted(value([node, operand(node)]), key=torch.Tensor.dim)
    if volume.dim() != 5 or not are_provably_equal(volume.shape, [*image.shape[:2], 1, *image.shape[2:]]):
        return None
    return inner if (inner := _trace(operand(node))).only_ends else None


def _repeated_end(node: Node) -> Repeats | None:
    old, new = value(operand(node)).shape, value(node).shape
    if len(old) != 5 or not are_provably_equal([*old[:2], *old[3:]], [*new[:2], *new[3:]]):
        return None
    inner = _trace(operand(node))
    return inner.end(inner.after == 0, new[2]) if inner.only_ends and isinstance(new[2], int) else None


def _indexed(node: Node) -> Repeats | None:
    if found := arguments(node, aten.select.int):
        source, dim, start = found
        if value(source).dim() != 5 or dim % 5 != 2:
            return None
        count, reaches_end = (
            1,
            start == -1 or (isinstance(start, int) and holds(start + 1 == _frames(source))),
        )
    elif value(node).dim() == 5 and (piece := sliced(node, 2)):
        source, start, count, reaches_end = piece.source, piece.start, _frames(node), is_suffix(piece, 2)
    else:
        return None
    inner, is_single = _trace(source), isinstance(count, int) and count == 1
    if inner.only_ends:
        return inner.end(inner.after == 0, count) if isinstance(count, int) else None
    is_near_start = isinstance(start, int) and 0 <= start < MAX_REPEATS
    if is_single and is_near_start and start == 0 and -inner.before < inner.factors[0]:
        return inner.end(is_first=True)
    if is_single and reaches_end:
        return inner.end(is_first=False)
    return inner._replace(before=inner.before - start) if reaches_end and is_near_start else None


def _frames(volume: Node) -> Any:
    return value(volume).shape[2]


def _joined(parts: list[Repeats]) -> Repeats | None:
    if len({(part.source, part.factors[1:]) for part in parts}) > 1:
        return None
    before, after = sum(part.before for part in parts), sum(part.after for part in parts)
    bodies = [index for index, part in enumerate(parts) if not part.only_ends]
    if not bodies and before and after:
        # A source of two frames consists of its ends.
        is_ordered = not any(part.after and later.before for part, later in itertools.combinations(parts, 2))
        is_whole = is_ordered and are_provably_equal([_frames(parts[0].source)], [2])
        return Repeats(parts[0].source, (after, *parts[0].factors[1:]), before - after) if is_whole else None
    if not bodies:
        return parts[0].end(after == 0, before + after)
    ahead, body, behind = parts[: bodies[0]], parts[bodies[0]], parts[bodies[0] + 1 :]
    has_misplaced_ends = any(part.after for part in ahead) or any(part.before for part in behind)
    if len(bodies) > 1 or has_misplaced_ends or -body.before > body.factors[0]:
        return None
    return body._replace(before=before, after=after)
