"""Per-axis arguments, from the forms that users write to one form."""

import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from torch import SymInt

from voxkern._errors import ArgumentError
from voxkern.geometry.window import Axis

PerAxis: TypeAlias = int | Sequence[int] | Mapping[str, int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]] | Mapping[str, int | Sequence[int]]
Pairs: TypeAlias = tuple[tuple[int, int], ...]

PADDING_NAMES = ("valid", "same", "full")
PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


def positive_integer(name: str, value: Any) -> int:
    return _integer(name, value, value, minimum=1)


def number(name: str, value: Any) -> float:
    if not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a number, but got {value!r}")
    return float(value)


def per_axis(name: str, value: PerAxis, rank: int, minimum: int = 1) -> tuple[int, ...]:
    """One integer for each axis."""
    return tuple(_integer(name, entry, value, minimum) for entry in entries(name, value, rank))


def integers(name: str, value: Any, minimum: int | None = None) -> tuple[int, ...]:
    """An int, or any number of them."""
    return tuple(
        _integer(name, entry, value, minimum) for entry in (value if is_sequence(value) else [value])
    )


def parse_padding(padding: Padding, rank: int) -> str | Pairs:
    """One of PADDING_NAMES, or a (before, after) pair for each axis."""
    if isinstance(padding, str):
        if padding not in PADDING_NAMES:
            raise ArgumentError(f"padding must be numbers or one of {PADDING_NAMES}, but got {padding!r}")
        return padding
    pairs = []
    for entry in entries("padding", padding, rank):
        sides = tuple(entry) if is_sequence(entry) else (entry, entry)
        if len(sides) != 2:
            raise ArgumentError(
                f"each entry of padding must be an int or a (before, after) pair, but got {padding!r}"
            )
        before, after = (_integer("padding", side, padding, minimum=0) for side in sides)
        pairs.append((before, after))
    return tuple(pairs)


def named_padding(name: str, axis: Axis) -> tuple[int, int]:
    """The (before, after) pair that a padding name stands for."""
    if name == "valid":
        return 0, 0
    reach = axis.span - 1
    if name == "full":
        return reach, reach
    # "same": the least padding that gives ceil(size / stride) outputs, the odd entry going last.
    total = reach if axis.stride == 1 else max(reach - (axis.size - 1) % axis.stride, 0)
    return total // 2, total - total // 2


def padded(axis: Axis, padding: str | Pairs, index: int) -> Axis:
    """With its entry of a parsed `padding`."""
    return axis.with_padding(*(named_padding(padding, axis) if isinstance(padding, str) else padding[index]))


def check_padding_mode(mode: str) -> None:
    if mode not in PADDING_MODES:
        raise ArgumentError(f"padding_mode must be one of {PADDING_MODES}, but got {mode!r}")


def is_sequence(value: Any) -> bool:
    if isinstance(value, (int, str, Mapping)):
        return False
    # torch's modules take any iterable, and planning code passes arrays and config lists.
    return isinstance(value, (tuple, list)) or (hasattr(value, "__iter__") and getattr(value, "ndim", 1) > 0)


def entries(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    found = tuple(value) if is_sequence(value) else (value,)
    if len(found) == 1:
        return found * rank
    if len(found) != rank:
        raise ArgumentError(f"{name} must be one int or have {rank} entries, but got {value!r}")
    return found


def _integer(name: str, entry: Any, whole: Any, minimum: int | None) -> int:
    # operator.index would pin a symbolic size to one value.
    if isinstance(entry, bool) or not (isinstance(entry, int) or hasattr(entry, "__index__")):
        raise TypeError(f"{name} must be made of ints, but got {whole!r}")
    integer: Any = entry if isinstance(entry, (int, SymInt)) else operator.index(entry)
    if minimum is not None and integer < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}, but got {whole!r}")
    return integer  # type: ignore[no-any-return]
