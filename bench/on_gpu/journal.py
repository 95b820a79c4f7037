"""What the GPU command has done so far. It is saved after every change, so that any kill can be resumed."""

import json
import time
from pathlib import Path
from typing import Any

FILE_NAME = "journal.json"
BENCHMARKS_NAME = "benchmarks.json"


def write_json(path: Path, value: Any) -> None:
    draft = path.with_suffix(".tmp")
    draft.write_text(_json_text(value) + "\n")
    draft.replace(path)


def _json_text(value: Any, indent: str = "\n") -> str:
    """Each object in a list, such as a tuning candidate, takes one line, so that diffs are easy to read."""
    inner = indent + " "
    if value and isinstance(value, dict):
        members = (f"{inner}{json.dumps(name)}: {_json_text(one, inner)}" for name, one in value.items())
        return "{" + ",".join(members) + indent + "}"
    if value and isinstance(value, list) and isinstance(value[0], dict):
        return "[" + ",".join(inner + json.dumps(one) for one in value) + indent + "]"
    return json.dumps(value)


class Journal:
    """Steps by name. "done" and "failed" are final. "running", "interrupted" and "skipped" are not."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        saved = json.loads(self._path.read_bytes()) if self._path.exists() else {"machine": None, "steps": {}}
        self.machine: str | None = saved["machine"]
        self.results_name: str | None = saved.get("results")  # None if they must stay out of bench/results
        self.steps: dict[str, dict[str, Any]] = saved["steps"]

    def save(self) -> None:
        write_json(self._path, {"machine": self.machine, "results": self.results_name, "steps": self.steps})

    def note(self, name: str, status: str, **facts: Any) -> None:
        self.steps[name] = {**self.steps.get(name, {}), "status": status, **facts}
        self.save()

    def with_status(self, status: str) -> list[str]:
        return [name for name, step in self.steps.items() if step["status"] == status]

    def is_pending(self, name: str) -> bool:
        return self.steps.get(name, {}).get("status") not in ("done", "failed")

    def seconds_spent(self, name: str) -> float:
        """By a running step, its interrupted tries included, so that a hang cannot take every call."""
        return float(self.steps[name].get("spent", 0) + time.time() - self.steps[name]["started"])
