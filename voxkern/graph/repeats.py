"""Traces slices, repeats and concatenations along time back to one source volume."""

import operator
from typing import Any, NamedTuple

from torch.fx import Node

from voxkern.geometry.interpolate import MAX_REPEATS
from voxkern.graph import calls
from voxkern.graph.nodes import are_numbers, concatenated, example, name_of, parsed
from voxkern.graph.sizes import holds, is_nonempty


class Repeats(NamedTuple):
    """`source` upsampled by `factors`, with copies of its first frame `before` and of its last `after`.

    A negative `before` drops leading frames. With `only_ends`, the value consists of those copies alone.
    """

    source: Node
    factors: tuple[int, ...]
    before: int = 0
    after: int = 0
    only_ends: bool = False

    def upsampled(self, factors: Any) -> "Repeats":
        counts = self.before * factors[0], self.after * factors[0]
        return Repeats(self.source, tuple(map(operator.mul, self.factors, factors)), *counts, self.only_ends)


def repeats_of(node: Node) -> Repeats:
    """Describe the node as repeats of a source, which is the node itself if it repeats nothing."""
    found = _trace(node)
    if found.only_ends and holds(example(found.source).shape[2] == 1):
        return found._replace(
            factors=(1, *found.factors[1:]), before=found.before + found.after - 1, after=0, only_ends=False
        )
    return _identity(node) if found.only_ends else found


def _identity(node: Node) -> Repeats:
    return Repeats(node, (1,) * (example(node).dim() - 2))


def _trace(node: Node) -> Repeats:
    """Trace the node back to its source. A 4D node may be a volume's single frame, without its time axis."""
    name, dims = name_of(node), example(node).dim()
    found = None
    # An empty slice has no first or last frame. `repeat` is exempt, since 0 copies are a valid count.
    if name != "repeat" and not is_nonempty(example(node)):
        return _identity(node)
    if node.target is calls.interpolation and node.kwargs["mode"] == "nearest":
        found = _upsampled(node.kwargs["input"], _whole_factors(node))
    elif name == "repeat_interleave":
        call = parsed(node, lambda input, repeats, dim: (input, repeats, dim))
        if call and are_numbers(call[1:]) and call[2] % dims >= 2:
            found = _upsampled(call[0], [call[1] if dim == call[2] % dims else 1 for dim in range(2, dims)])
    elif dims == 5 and (parts := concatenated(node, 2)):
        found = _joined([_trace(part) for part in parts])
    elif name == "getitem":
        found = _indexed(*node.args)
    elif name == "contiguous":
        found = _trace(node.args[0])  # type: ignore[arg-type]
    elif name in ("squeeze", "unsqueeze", "repeat", "expand") and example(node.args[0]).dim() in (4, 5):
        found = _repeated_end_frame(node)
    is_alike = found is not None and example(found.source).dtype == example(node).dtype
    return found if found and is_alike else _identity(node)


def _whole_factors(interpolation: Node) -> Any:
    factors = interpolation.kwargs["scale_factor"]
    sizes = example(interpolation.kwargs["input"]).shape[2:], example(interpolation).shape[2:]
    if factors is None and are_numbers([*sizes[0], *sizes[1]]):
        return [after / before for before, after in zip(*sizes, strict=True)]
    return factors if isinstance(factors, (list, tuple)) else [factors] * len(sizes[0])


def _upsampled(input: Any, factors: Any) -> Repeats | None:
    if not all(factor in range(1, MAX_REPEATS + 1) for factor in factors):
        return None
    inner = _trace(input)
    return inner.upsampled([1] * (len(inner.factors) - len(factors)) + list(map(int, factors)))


def _repeated_end_frame(node: Node) -> Repeats | None:
    operand, *others = node.args
    inner, before, after = _trace(operand), example(operand), example(node)  # type: ignore[arg-type]
    if inner.before + inner.after != 1 or not inner.only_ends or after.dim() not in (4, 5):
        return None
    if name_of(node) in ("squeeze", "unsqueeze"):
        return inner if (*others, *node.kwargs.values()) == (2,) else None
    is_of_time = before.dim() == after.dim() == 5 and isinstance(after.shape[2], int)
    if is_of_time and all(holds(before.shape[dim] == after.shape[dim]) for dim in (0, 1, 3, 4)):
        return inner.upsampled((after.shape[2], 1, 1))
    return None


def time_index(operand: Any, index: Any) -> Any:
    """Return the int or slice that a `getitem` applies to time, or None unless it keeps other axes whole."""
    items = list(index) if isinstance(index, tuple) else [index]
    if items.count(...) == 1:
        items[(at := items.index(...)) : at + 1] = [slice(None)] * (6 - len(items))
    keeps_other_axes = len(items) >= 3 and all(item == slice(None) for item in items[:2] + items[3:])
    return items[2] if example(operand).dim() == 5 and keeps_other_axes else None


def _indexed(operand: Any, index: Any) -> Repeats | None:
    if name_of(operand) == "split":  # Only a split of the first frame from the rest is traced.
        call = parsed(operand, lambda input, sizes, dim=0: (input, sizes, dim))
        has_sizes = call and isinstance(call[1], (list, tuple))
        if not has_sizes or (call[1][0], len(call[1]), call[2]) != (1, 2, 2):
            return None
        operand, index = call[0], (slice(None), slice(None), slice(1, None) if index else slice(1))
    if not hasattr(example(operand), "dim") or example(operand).dim() not in (4, 5):
        return None
    inner = _trace(operand)
    if inner.only_ends:
        gains_time = example(operand).dim() == 4 and index == (*[slice(None)] * 2, None, *[slice(None)] * 2)
        return inner if gains_time else None
    frames = time_index(operand, index)
    if frames in (0, slice(1), slice(0, 1)) and -inner.before < inner.factors[0]:
        return inner._replace(before=1, after=0, only_ends=True)
    if frames in (-1, slice(-1, None)):
        return inner._replace(before=0, after=1, only_ends=True)
    is_suffix = isinstance(frames, slice) and frames == slice(frames.start, None)
    if is_suffix and frames.start in range(MAX_REPEATS):
        return inner._replace(before=inner.before - frames.start)
    return None


def _joined(parts: list[Repeats]) -> Repeats | None:
    bodies = [index for index, part in enumerate(parts) if not part.only_ends]
    if len(bodies) != 1 or len({(part.source, part.factors[1:]) for part in parts}) > 1:
        return None
    ahead, body, behind = parts[: bodies[0]], parts[bodies[0]], parts[bodies[0] + 1 :]
    has_misplaced_ends = any(part.after for part in ahead) or any(part.before for part in behind)
    if has_misplaced_ends or -body.before > body.factors[0]:
        return None
    return body._replace(before=sum(part.before for part in parts), after=sum(part.after for part in parts))
