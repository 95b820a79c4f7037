"""Reads a JSON file that a user may have edited, or named by mistake, in bounded time and memory."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

_MAX_DEPTH = 16
_TOO_DEEP = f"it is nested more than {_MAX_DEPTH} deep"
_KINDS = {float: "a number", str: "a string", list: "a list", dict: "an object"}


def read(path: Path, max_bytes: int) -> Any:
    """Return the parsed file, or raise OSError or a ValueError that gives the reason."""
    with path.open("rb") as file:
        data = file.read(max_bytes + 1)  # A pipe or a device has no size to ask for.
    if len(data) > max_bytes:
        raise ValueError(f"it is larger than {max_bytes >> 20} MiB")
    try:
        # Given bytes, `loads` detects byte-order marks and UTF-16.
        whole = json.loads(data, object_pairs_hook=_object)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except UnicodeError as error:
        raise ValueError(f"it must be JSON in UTF-8 or UTF-16, but {error}") from error
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos : error.pos + 20]
        found = f"at {rest!r}" if rest else "where it ends"
        raise ValueError(f"it must be JSON, with no comments or trailing commas. {error}, {found}") from error
    # Nesting that is just shallow enough to parse would still overflow the stack when printed or saved.
    level = [whole]
    for _ in range(_MAX_DEPTH + 1):
        nested = [value for value in level if isinstance(value, (list, dict))]
        level = [value for item in nested for value in (item.values() if isinstance(item, dict) else item)]
    if nested:
        raise ValueError(_TOO_DEEP)
    return whole


def member(holder: Any, name: str, kind: type) -> Any:
    """Return `holder[name]`, or raise ValueError unless it is a `kind`. `float` means any number."""
    if not isinstance(holder, dict) or name not in holder:
        raise ValueError(f"it has no {name!r}")
    if not isinstance(value := holder[name], int | float if kind is float else kind):
        raise ValueError(f"{name} must be {_KINDS[kind]}, but is {json.dumps(value):.60}")
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"an object has {name!r:.60} more than once")
    return fields
