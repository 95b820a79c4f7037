"""The steps of the GPU command, the most informative first."""

import functools
import itertools
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch

import voxkern
from bench.journal import BENCHMARKS_NAME, write_json
from voxkern.runtime.device import Gpu, Target
from voxkern.runtime.settings import fastest_cudnn
from voxkern.tuning import lookup, tables
from voxkern.tuning.interface import Pass
from voxkern.workloads.catalogue import Workload
from voxkern.workloads.checks import Check, standard_checks

_FIRST_CHECKS = 2
_WHOLE_MODEL = "bench.unet:PlainConvUNet --input 2,1,128,128,128 --train --autocast float16"


class StepFailedError(Exception):
    pass


def plan(
    workloads: list[Workload],
    layouts: list[str],
    shapes: Path | None,
    target: Target,
    folder: Path,
    whole_model: bool,
) -> dict[str, Callable[[], str]]:
    """By name. Each returns a line about what it found, or raises.

    Whether the kernels work at all comes first; then one whole row, so that even a short call ends with
    a figure; then nnU-Net's whole step; then the other checks; then a row of each group in turn.
    """

    def checks(some: list[Check]) -> dict[str, Callable[[], str]]:
        return {f"check {check.name}": functools.partial(_check, check, target) for check in some}

    def row(workload: Workload, layout: str) -> dict[str, Callable[[], str]]:
        title = f"{workload.name} {layout}"
        return {
            **{
                f"tune {title} {one.name}": functools.partial(_tune, one, target)
                for one in workload.passes(layout, target.gpu)
            },
            f"bench {title}": functools.partial(_benchmark, workload, layout, shapes, folder, target.gpu),
        }

    groups: dict[str, list[Workload]] = {}
    for workload in workloads:
        groups.setdefault(workload.group, []).append(workload)
    in_turn = [workload for turn in itertools.zip_longest(*groups.values()) for workload in turn if workload]
    first, *rest = (row(workload, layout) for workload in in_turn for layout in layouts)
    standard = [check for check in standard_checks() if check.layout in layouts]
    trials: dict[str, Callable[[], str]] = {"check trials": functools.partial(_trials, target)}
    # Each compiles one more variant and finds the others in the caches, so that none looks like a hang.
    model: dict[str, Callable[[], str]] = {
        f"model PlainConvUNet {' '.join(variants)}": functools.partial(_whole_model, variants)
        for variants in (["voxkern"], ["compiled", "voxkern"], ["patched"])
        if whole_model
    }
    parts = [checks(standard[:_FIRST_CHECKS]), first, model, checks(standard[_FIRST_CHECKS:]), trials, *rest]
    return {name: step for part in parts for name, step in part.items()}


def _check(check: Check, target: Target) -> str:
    shares = check.run(target)
    found = ", ".join(f"{name} {share:.2f}" for name, share in shares.items()) + " of the bound"
    if max(shares.values()) > 1:
        raise StepFailedError(found)
    return found


def _trials(target: Target) -> str:
    """An untuned model's first step under `cudnn.benchmark`, where a wrong result or a fallback warns."""
    model = torch.nn.Sequential(voxkern.nn.Conv3d(8, 8, (1, 1, 3)), voxkern.nn.MaxPool3d(2))
    volume = torch.randn(1, 8, 2, 4, 10, dtype=torch.float16, device=target.device, requires_grad=True)
    tables.reload()  # forgets the trials of earlier steps
    verdicts = tables.verdicts_for(target.gpu)
    with fastest_cudnn(), voxkern.backend("auto"):
        model.to(target.device, volume.dtype)(volume).sum().backward()
    if verdicts.unusable or not verdicts.torch_won:
        raise StepFailedError("a pass fell back to torch, or none was tried; see log.txt")
    return f"torch won {sum(verdicts.torch_won.values())} of {len(verdicts.torch_won)}"


def _whole_model(variants: list[str]) -> str:
    """As a user would run it."""
    options = [*_WHOLE_MODEL.split(), *(f"--variant={name}" for name in variants), "--json"]
    command = [sys.executable, "-m", "voxkern", "bench", *options]
    finished = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True)
    print(finished.stdout, flush=True)  # the log keeps where the time goes
    rows = json.loads(finished.stdout or "{}").get("variants", {})
    found = "; ".join(f"{name} {_variant_text(row)}" for name, row in rows.items())
    if finished.returncode:
        raise StepFailedError(found or f"voxkern bench exited {finished.returncode}; see log.txt")
    return found


def _variant_text(row: dict[str, Any]) -> str:
    if row["error"]:
        return f"failed ({row['error'][:60]})"
    differences = (
        f"{name} differ by {math.nan if one is None else one:.1e}" for name, one in row["differences"].items()
    )
    return ", ".join([f"{row['ms']:.1f} ms", f"{row['peak_bytes'] / 1e9:.2f} GB", *differences])


def _tune(pass_: Pass, target: Target) -> str:
    record = lookup.tuned_record(pass_.key, target.gpu, any_batch=False) or lookup.tune(pass_, target)
    stored = record.to_json()
    return f"Triton {stored['triton_us']} us, torch {stored['torch_us']} us"


def _benchmark(workload: Workload, layout: str, shapes: Path | None, folder: Path, gpu: Gpu) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch, "run.json")
        # In this process, which has the row's kernels loaded. The checkout may be read-only.
        options = [
            f"--workload={workload.name}",
            f"--layout={layout}",
            *([f"--shapes={shapes}"] if shapes else []),
        ]
        quiet = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--benchmark-storage={scratch}"]
        code = pytest.main([str(Path(__file__).parent), *quiet, *options, f"--benchmark-json={saved}"])
        run = json.loads(saved.read_bytes() or "{}") if saved.exists() else {}
    if benchmarks := run.get("benchmarks", []):
        _merge(run, folder / BENCHMARKS_NAME)
    if code != pytest.ExitCode.OK:
        raise StepFailedError(f"a variant failed or disagreed (pytest exited {int(code)}); see log.txt")
    times = {one["extra_info"]["variant"]: one["stats"]["median"] * 1e6 for one in benchmarks}
    return ", ".join(f"{variant} {us:.1f} us" for variant, us in times.items())


def _merge(run: dict[str, Any], path: Path) -> None:
    earlier = json.loads(path.read_bytes())["benchmarks"] if path.exists() else []
    for benchmark in run["benchmarks"]:
        benchmark["stats"].pop("data", None)  # every sample, which would fill the file
        benchmark["params"] = None
    by_name = {benchmark["name"]: benchmark for benchmark in [*earlier, *run["benchmarks"]]}
    write_json(path, {**run, "benchmarks": list(by_name.values())})
