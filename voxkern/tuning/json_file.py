"""Reading a JSON file that a user may have edited, or named by mistake, in bounded time and memory."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

_MOST_DEPTH = 16
_TOO_DEEP = f"it is nested more than {_MOST_DEPTH} deep"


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
    # What only just parses would still overflow the stack when it is printed or saved.
    level = [whole]
    for _ in range(_MOST_DEPTH + 1):
        holders = [value for value in level if isinstance(value, (list, dict))]
        level = [value for one in holders for value in (one.values() if isinstance(one, dict) else one)]
    if holders:
        raise ValueError(_TOO_DEEP)
    return whole


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"an object has {name!r:.60} more than once")
    return fields
