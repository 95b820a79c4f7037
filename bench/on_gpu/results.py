"""A GPU's results file. A run's folder has the rows that it measured, and bench/results has them all."""

import contextlib
import hashlib
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from bench.on_gpu.journal import write_json
from bench.on_gpu.step import CHECKOUT, Run
from voxkern.runtime.device import Gpu
from voxkern.tuning import store
from voxkern.tuning.records import triton_version

COMMITTED = CHECKOUT / "bench" / "results"


def file_name(gpu: Gpu) -> str:
    return store.file_name(gpu).partition(".")[0] + ".json"


@contextlib.contextmanager
def editing_row(run: Run, gpu: Gpu, section: str, name: str) -> Iterator[dict[str, Any]]:
    """A row of the file in the run's folder, which is saved when the block ends."""
    path = run.folder / file_name(gpu)
    saved = _read(path, gpu.name)
    row = saved.setdefault(section, {}).setdefault(name, {})
    row |= {"commit": run.commit, "torch": str(torch.__version__), "triton": triton_version()}
    yield row
    write_json(path, saved)


def merge(path: Path) -> Path:
    """Put the rows of a run's file in the checkout's file of that name, and keep its other rows."""
    measured, committed = json.loads(path.read_bytes()), COMMITTED / path.name
    gpu_name = measured.pop("gpu")
    merged, digest, commit = _read(committed, gpu_name), _source_digest(), current_commit()
    for section, rows in measured.items():
        kept = merged.setdefault(section, {})
        for name, row in rows.items():
            # A row that has been tuned but not yet benchmarked would erase the only times there are.
            if "ms" in row or "ms" not in kept.get(name, {}):
                kept[name] = row | {"commit": commit if row["commit"] == digest else row["commit"]}
    COMMITTED.mkdir(exist_ok=True)
    write_json(committed, merged)
    return committed


def current_commit() -> str:
    """git's name for it. A copy without git gets a digest of its source, which `merge` can recognise."""
    command = ["git", f"--git-dir={CHECKOUT / '.git'}", "describe", "--always", "--exclude=*"]
    changes = [*command[:2], "status", "--porcelain", "--", "voxkern"]
    try:
        commit, changed = (
            subprocess.run(one, cwd=CHECKOUT, capture_output=True, text=True, check=True).stdout.strip()
            for one in (command, changes)
        )
    except (OSError, subprocess.CalledProcessError):
        return _source_digest()
    return _source_digest() if changed else commit


def _source_digest() -> str:
    paths = sorted(path for path in (CHECKOUT / "voxkern").rglob("*") if path.suffix in (".py", ".json"))
    return "source-" + hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def _read(path: Path, gpu_name: str) -> dict[str, Any]:
    empty = {"gpu": gpu_name, "models": {}, "layers": {}}
    return empty | (json.loads(path.read_bytes()) if path.exists() else {})
