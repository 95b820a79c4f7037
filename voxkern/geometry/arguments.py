"""Validation and normalisation of user arguments."""

import itertools
import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import SymInt

from voxkern._errors import ArgumentError
from voxkern.geometry.window import Axis

PerAxis: TypeAlias = int | Sequence[int] | Mapping[str, int]
_AxisPadding: TypeAlias = int | str | Sequence[int]
Padding: TypeAlias = int | str | Sequence[_AxisPadding] | Mapping[str, _AxisPadding]
PaddingMode: TypeAlias = str | Sequence[str] | Mapping[str, str]
Pairs: TypeAlias = tuple[tuple[int, int], ...]
ParsedPadding: TypeAlias = str | tuple[str | tuple[int, int], ...]

PADDING_NAMES = ("valid", "same", "full")
PADDING_MODES = ("zeros", "reflect", "replicate", "circular")

WINDOW_BITS = 31  # torch's own kernels hold a window's numbers in C ints.
_SIZE_BITS = 63
_ELEMENT_BITS = 36  # 256 GiB of float32
_MAX_ITEMS = 64


def integer(name: str, value: Any, minimum: int | None = None, bits: int = _SIZE_BITS) -> int:
    return _integer(name, value, value, minimum, bits)


def positive_integer(name: str, value: Any) -> int:
    return integer(name, value, 1)


def number(name: str, value: Any) -> float:
    if not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a number, but got {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ArgumentError(f"{name} is too large for a float") from None


def finite_number(name: str, value: Any) -> float:
    parsed = number(name, value)
    if not abs(parsed) < math.inf:
        raise ArgumentError(f"{name} must be finite, but got {parsed}")
    return parsed


def check_fits(name: str, value: float, dtype: torch.dtype) -> None:
    if torch.finfo(dtype).max < abs(value) < math.inf:
        raise ArgumentError(f"{name} is too large for {dtype}, at {value}")


def flag(name: str, value: Any, if_none: bool | None = None) -> bool:
    """Parse a bool, 0 or 1, or a scalar array of those. None is an error unless `if_none` is given."""
    if isinstance(value, bool):
        return value
    parsed = if_none if value is None else value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(parsed, int) or parsed not in (0, 1):
        raise TypeError(f"{name} must be a bool, but got {value!r}")
    return bool(parsed)


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {choices}, but got {value!r}")


def padding_modes(value: Any, rank: int) -> tuple[str, ...]:
    if isinstance(value, (tuple, list)) and len(value) != rank:
        raise ArgumentError(f"padding_mode must be one mode or have {rank} entries, but got {value!r}")
    modes = tuple(value) if isinstance(value, (tuple, list)) else (value,) * rank
    for mode in modes:
        check_choice("padding_mode", mode, PADDING_MODES)
    return modes


def per_axis(name: str, value: PerAxis, rank: int, minimum: int = 1) -> tuple[int, ...]:
    """Parse a window argument, such as the stride, into one int per axis."""
    return tuple(_integer(name, entry, value, minimum, WINDOW_BITS) for entry in entries(name, value, rank))


def integers(name: str, value: Any, minimum: int | None = None, bits: int = _SIZE_BITS) -> tuple[int, ...]:
    """Parse an int, or a sequence of any length, into a tuple of ints."""
    return tuple(_integer(name, entry, value, minimum, bits) for entry in listed(value))


def parse_padding(padding: Padding, rank: int) -> ParsedPadding:
    """Return a name from PADDING_NAMES, or a tuple with a name or a (before, after) pair per axis."""
    parsed: list[str | tuple[int, int]] = []
    for entry in entries("padding", padding, rank):
        if isinstance(entry, str):
            if entry not in PADDING_NAMES:
                raise ArgumentError(f"padding must be numbers or one of {PADDING_NAMES}, but got {padding!r}")
            parsed.append(entry)
            continue
        sides = listed(entry) if is_sequence(entry) else (entry, entry)
        if len(sides) != 2:
            raise ArgumentError(
                f"each entry of padding must be an int or a (before, after) pair, but got {padding!r}"
            )
        before, after = (_integer("padding", side, padding, 0, WINDOW_BITS) for side in sides)
        parsed.append((before, after))
    return padding if isinstance(padding, str) else tuple(parsed)


def padding_of(padding: ParsedPadding, index: int) -> str | tuple[int, int]:
    return padding if isinstance(padding, str) else padding[index]


def named_padding(name: str, axis: Axis) -> tuple[int, int]:
    """Return the (before, after) pair that a padding name stands for."""
    if name == "valid":
        return 0, 0
    reach = axis.span - 1
    if name == "full":
        return reach, reach
    # "same" is the smallest padding that gives ceil(size / stride) outputs. An odd element goes at the end.
    total = reach if axis.stride == 1 else max(reach - (axis.size - 1) % axis.stride, 0)
    return total // 2, total - total // 2


def padded(axis: Axis, padding: ParsedPadding, index: int) -> Axis:
    """Return `axis` with the padding that `padding` specifies for axis `index`."""
    entry = padding_of(padding, index)
    return axis.with_padding(*(named_padding(entry, axis) if isinstance(entry, str) else entry))


def check_elements(cause: str, result: str, sizes: Sequence[int], given: Sequence[int] = ()) -> None:
    """Reject `sizes` that no memory can hold, unless the caller's tensor (`given`) is over the limit too."""
    count, known = (math.prod([size for size in shape if _is_static(size)]) for shape in (sizes, given))
    if count > 2**_ELEMENT_BITS >= known:
        raise ArgumentError(
            f"{cause} would give {result} the sizes {tuple(sizes)}, which is more than "
            f"2**{_ELEMENT_BITS} entries"
        )


def check_growth(cause: str, axes: Sequence[Axis], given: Sequence[int]) -> None:
    check_elements(cause, "a padded volume", [axis.padded_size for axis in axes], given)


def is_sequence(value: Any) -> bool:
    if isinstance(value, (int, str, bytes, set, frozenset, Mapping, type)):
        return False
    # torch's modules take any iterable, and planning code passes arrays and config lists.
    return isinstance(value, (tuple, list)) or (hasattr(value, "__iter__") and getattr(value, "ndim", 1) > 0)


def listed(value: Any) -> tuple[Any, ...]:
    """Return a sequence as a tuple, or wrap a scalar. Endless iterators are cut to an invalid length."""
    if isinstance(value, (tuple, list)):
        return tuple(value)
    return tuple(itertools.islice(value, _MAX_ITEMS)) if is_sequence(value) else (value,)


def entries(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    items = listed(value)
    if len(items) == 1:
        return items * rank
    if len(items) != rank:
        raise ArgumentError(f"{name} must be one int or have {rank} entries, but got {value!r}")
    return items


def _integer(name: str, entry: Any, whole: Any, minimum: int | None, bits: int) -> int:
    parsed: Any = entry
    if not isinstance(entry, (int, SymInt)):  # operator.index would pin a symbolic size to one value
        try:
            parsed = operator.index(entry)
        except (TypeError, RuntimeError):
            parsed = None
    if parsed is None or isinstance(entry, bool):
        raise TypeError(f"{name} must be made of ints, but got {whole!r}")
    if _is_static(parsed) and abs(parsed) >= 2**bits:
        # The message omits the value, since Python refuses to print a very long int.
        raise ArgumentError(f"{name} must be smaller than 2**{bits}, but has {parsed.bit_length()} bits")
    if minimum is not None and parsed < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}, but got {whole!r}")
    return parsed  # type: ignore[no-any-return]


def _is_static(size: Any) -> bool:
    """Limits skip symbolic sizes: they would add guards, which `torch.export` rejects on unbounded sizes."""
    if torch.compiler.is_dynamo_compiling():  # Dynamo reports a symbolic size as an int
        return torch.fx.experimental.symbolic_shapes.has_static_value(size)
    return isinstance(size, int)
