"""The file in which a program's processes tell `voxkern run` what they compiled, one JSON object a line.

Each entry is written at once, since a process may end by `os._exit` or by a signal. The start-up hook,
`cli/run/startup/sitecustomize.py`, has a writer of its own, since it cannot rely on importing voxkern.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

VARIABLE = "VOXKERN_RUN_JOURNALS"  # It lists a path for each enclosing `voxkern run`.


def paths() -> list[str]:
    return list(filter(None, os.environ.get(VARIABLE, "").split(os.pathsep)))


def record(**entry: Any) -> None:
    for path in paths():
        # A process may outlive the command and its folder, or run on another machine.
        with contextlib.suppress(OSError), open(path, "a") as journal:
            journal.write(json.dumps(entry) + "\n")


def read(path: Path) -> list[dict[str, Any]]:
    entries = []
    with contextlib.suppress(OSError):
        for line in path.read_text().splitlines():
            with contextlib.suppress(ValueError):  # A full disk may have cut a line short.
                entries.append(json.loads(line))
    return entries
