"""A saved benchmark run, as rows that each hold their variants."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

OURS = ("voxkern-triton", "voxkern")
DIAGONAL_SUM = "torch-diagonal"
PEERS = ("torch", "torch-compiled", DIAGONAL_SUM)
CONV2D = "conv2d"  # a yardstick for a SimNets layer, and no peer, since it computes something else


@dataclass
class Row:
    workload: str
    group: str
    layout: str
    variants: dict[str, dict[str, Any]]  # each has its `extra_info`, and its median in `seconds`

    @property
    def title(self) -> str:
        return f"{self.workload} {self.layout}"

    @property
    def peer(self) -> str | None:
        """The fastest torch variant that was right."""
        right = [name for name in PEERS if name in self.variants and self.variants[name]["agrees"]]
        return min(right, key=lambda name: self.variants[name]["seconds"], default=None)

    def speed_up(self, variant: str) -> float | None:
        """Over the peer. A wrong result has none."""
        ours = self.variants.get(variant)
        if ours is None or not ours["agrees"] or self.peer is None:
            return None
        return round(float(self.variants[self.peer]["seconds"] / ours["seconds"]), 6)


@dataclass
class Run:
    machine: dict[str, Any]
    rows: list[Row]

    @property
    def ours(self) -> list[str]:
        return [name for name in OURS if any(name in row.variants for row in self.rows)]

    @property
    def caption(self) -> str:
        machine = self.machine
        if machine["kind"] == "rehearsal":
            return "A rehearsal with an injected clock: no time here was measured"
        if machine["kind"] == "cpu":
            threads = f"{machine['name']} ({machine['processor']})"
            return f"No GPU: the CPU path in float32 at reduced sizes, on {threads}"
        return f"{machine['name']}, CUDA {machine['cuda'] or machine['rocm']}, cuDNN {machine['cudnn']}"


def load(path: Path) -> Run:
    """Raises ValueError, which names the file, if it is not a run of this suite."""
    try:
        saved = json.loads(path.read_bytes())
        rows: dict[tuple[str, str], Row] = {}
        for benchmark in saved["benchmarks"]:
            info = benchmark["extra_info"]
            new = Row(info["workload"], info["group"], info["layout"], {})
            row = rows.setdefault((new.workload, new.layout), new)
            row.variants[info["variant"]] = {**info, "seconds": benchmark["stats"]["median"]}
        if not rows or "kind" not in saved["machine_info"]:
            raise ValueError("it has no rows, or no description of its machine")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a saved run of voxkern's benchmarks ({error!r})") from error
    return Run(saved["machine_info"], list(rows.values()))
