"""The steps of a layer row: tune each of its passes, then run the benchmark suite on it."""

import functools
import json
from pathlib import Path
from typing import Any

import pytest
import torch

from bench import suite_run
from bench.on_gpu import results
from bench.on_gpu.journal import BENCHMARKS_NAME, write_json
from bench.on_gpu.precompile import compile_candidates, sharing_gpu
from bench.on_gpu.step import CHECKOUT, Job, Run, Step, StepFailedError
from bench.on_gpu.tuning import tune
from bench.recording import running
from voxkern.runtime.device import Gpu, Target
from voxkern.workloads.catalogue import Workload
from voxkern.workloads.conv import LAYOUTS, ConvLayer, all_passes

_SECTIONS = {"channels_last": "layers", "contiguous": "contiguous_layers"}
_NAMES_IN_RESULTS = {
    "torch": "eager",
    "torch-compiled": "compiled",
    suite_run.DIAGONAL_SUM: "diagonal-sum",
    "voxkern": "voxkern",
}


def layer_steps(workload: Workload, layout: str, shapes: Path | None, gpu: Gpu) -> list[Step]:
    title = f"{workload.name} {layout}"
    jobs = [Job(title, functools.partial(_compile, workload, layout))]
    steps = []
    for name, pass_ in workload.named_passes(layout, gpu).items():
        work = functools.partial(tune, _SECTIONS[layout], _row_name(workload), name, pass_)
        steps.append(Step(f"tune {title} {name}", work, jobs))
    return [*steps, Step(f"bench {title}", functools.partial(_benchmark, workload, layout, shapes), jobs)]


def _row_name(workload: Workload) -> str:
    return f"{workload.name} {'train' if workload.train else 'forward'}"


def _compile(workload: Workload, layout: str, run: Run, target: Target) -> str:
    found = compile_candidates(workload.passes(layout, target.gpu), target)
    with running(workload.layer, "torch-compiled") as op, sharing_gpu(run, target):
        run_once(op, workload, layout, target.device)
    return found


def run_once(op: Any, workload: Workload, layout: str, device: torch.device) -> None:
    """Call `op` on operands like the suite's, so that it compiles the graph that the suite will look up."""
    layer = workload.layer
    if isinstance(layer, ConvLayer):
        operands = layer.new_operands(workload.dtype, LAYOUTS[layout], device)
        if not workload.bias:
            del operands[2]
    else:
        operands = layer.random_operands(workload.dtype, layout, torch.Generator(device))
    if workload.train:
        all_passes(op, operands)
    else:
        op(*operands[:-1])


def _benchmark(workload: Workload, layout: str, shapes: Path | None, run: Run, target: Target) -> str:
    saved = run.scratch / "run.json"
    saved.write_text("")  # pytest may end before it writes one
    options = [f"--workload={workload.name}", f"--layout={layout}", *[f"--shapes={shapes}"] * bool(shapes)]
    # In this process, which has the row's kernels loaded. The checkout may be read-only.
    quiet = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--benchmark-storage={run.scratch}"]
    code = pytest.main([str(CHECKOUT / "bench"), *quiet, *options, f"--benchmark-json={saved}"])
    found, suite = "", json.loads(saved.read_bytes() or "{}")
    if suite.get("benchmarks"):
        _add_to_saved_run(suite, run.folder / BENCHMARKS_NAME)
        with results.editing_row(run, target.gpu, _SECTIONS[layout], _row_name(workload)) as row:
            row |= figures(suite_run.load(saved).rows[0])
            found = ", ".join(f"{name} {1e3 * ms:.1f} us" for name, ms in row["ms"].items())
    if code != pytest.ExitCode.OK:
        raise StepFailedError(f"a variant failed or disagreed (pytest exited {int(code)}); {found}")
    return found


def figures(row: suite_run.Row) -> dict[str, Any]:
    """The row's fields in the results file. A variant with a wrong result has no figures."""
    named = {_NAMES_IN_RESULTS.get(name, name): variant for name, variant in row.variants.items()}
    right = {name: variant for name, variant in named.items() if variant["agrees"]}
    ms = {name: round(1e3 * variant["seconds"], 5) for name, variant in right.items()}
    compared = {name: ms.pop(name) for name in _NAMES_IN_RESULTS.values() if name in ms}
    return {
        "ms": compared,
        "other_ms": ms,  # with the kernels forced, and a SimNets layer's yardstick
        "cuda_graph_ms": {
            name: round(1e3 * seconds, 5)
            for name, variant in right.items()
            if (seconds := variant["graph_seconds"])
        },
        "peak_gb": {name: round(variant["peak_bytes"] / 1e9, 3) for name, variant in right.items()},
        "errors": {name: "its result is wrong" for name in named if name not in right},
    }


def _add_to_saved_run(suite: dict[str, Any], path: Path) -> None:
    earlier = json.loads(path.read_bytes())["benchmarks"] if path.exists() else []
    for benchmark in suite["benchmarks"]:
        benchmark["stats"].pop("data", None)  # every sample, which would fill the file
        benchmark["params"] = None
    by_name = {benchmark["name"]: benchmark for benchmark in [*earlier, *suite["benchmarks"]]}
    write_json(path, {**suite, "benchmarks": list(by_name.values())})
