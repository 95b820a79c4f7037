"""Reading a JSON file that a user may have edited, or named by mistake, in bounded time and memory."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

_MOST_DEPTH = 16
_TOO_DEEP = f"it is nested more than {_MOST_DEPTH} deep"
_KINDS = {float: "a number", str: "a string", list: "a list", dict: "an object"}


def read(path: Path, most_bytes: int) -> Any:
    """Raises OSError, or ValueError with the reason."""
    with path.open("rb") as file:
        data = file.read(most_bytes + 1)  # a pipe or a device has no size to ask for
    if len(data) > most_bytes:
        raise ValueError(f"it is larger than {most_bytes >> 20} MiB")
    try:
        # From bytes, it detects byte-order marks and UTF-16.
        whole = json.loads(data, object_pairs_hook=_object)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except UnicodeError as error:
        raise ValueError(f"it must be JSON in UTF-8 or UTF-16, but {error}") from error
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos : error.pos + 20]
        found = f"at {rest!r}" if rest else "where it ends"
        raise ValueError(f"it must be JSON, with no comments or trailing commas. {error}, {found}") from error
    # What only just parses would still overflow the stack when it is printed or saved.
    level = [whole]
    for _ in range(_MOST_DEPTH + 1):
        holders = [value for value in level if isinstance(value, (list, dict))]
        level = [value for one in holders for value in (one.values() if isinstance(one, dict) else one)]
    if holders:
        raise ValueError(_TOO_DEEP)
    return whole


def member(holder: Any, name: str, kind: type) -> Any:
    """Raises ValueError, by name, if it is missing or of another kind. `float` stands for any number."""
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
