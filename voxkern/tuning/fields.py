"""The allowed values of a key's fields, which expose a stored entry that no pass would ever look up."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

# `int` allows any positive int, a tuple lists the choices, and a list holds one `Allowed` per axis.
Allowed: TypeAlias = type[int] | tuple[Any, ...] | list["Allowed"]
Fields: TypeAlias = Mapping[str, Allowed]

ABSENT = object()  # as a choice, this lets the field be left out
FLAG = (False, True)
SIZES: Allowed = [int, int, int]
DTYPES = ("float16", "bfloat16", "float32", "float64")
LAYOUTS = ("contiguous", "channels_last", "mixed")


def check(values: dict[str, Any], fields: Fields) -> None:
    """Raise KeyError for a missing field, and ValueError for any other fault."""
    if unknown := [name for name in values if name not in fields]:
        raise ValueError(f"{unknown[0]!r:.60} is not one of the fields: {', '.join(fields)}")
    for name, allowed in fields.items():
        if not _fits(values.get(name, ABSENT), allowed):
            raise ValueError(f"{name} must be {_describe(allowed)}, but is {json.dumps(values[name]):.60}")


def _fits(value: Any, allowed: Allowed) -> bool:
    """Compare by equality, as a look-up does, so that 32.0 passes for 32."""
    if isinstance(allowed, list):
        return isinstance(value, tuple) and len(value) == len(allowed) and all(map(_fits, value, allowed))
    if isinstance(allowed, tuple):
        return value in allowed
    return isinstance(value, int | float) and 1 <= value < 2**63 and value % 1 == 0


def _describe(allowed: Allowed) -> str:
    if isinstance(allowed, list):
        return f"a list of {len(allowed)}, each {_describe(allowed[0])}"
    if isinstance(allowed, tuple):
        return " or ".join("left out" if choice is ABSENT else json.dumps(choice) for choice in allowed)
    return "a positive int"
