"""The step of a model row, which times every variant in one process, as `voxkern bench` does."""

import functools
import math
import os
import statistics
from collections.abc import Callable, Hashable, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from bench.on_gpu import precompile, results
from bench.on_gpu.precompile import sharing_gpu
from bench.on_gpu.rows import ModelRow
from bench.on_gpu.step import Job, Run, Step, StepFailedError
from voxkern import _inductor
from voxkern.cli.bench.model import Task
from voxkern.cli.bench.variants import RECOMPILE_LIMIT, Comparison, Result, Variant, prepare, variants_for
from voxkern.runtime import dispatch
from voxkern.runtime.device import Target
from voxkern.runtime.plan_cache import forget_plans
from voxkern.tuning import lookup, tables
from voxkern.workloads.listing import ListedPass, listing_passes

_PEERS = Variant.compiled, Variant.compiled_channels_last
# Half precision's rounding moves a whole model's results by up to this share of eager's largest entry.
_ROUNDING = {"outputs": 0.05, "gradients": 0.25}
_TIMES_A_PEERS_DIFFERENCE = 3  # is allowed too, since some models amplify rounding more than others
_MOST_KERNELS, _MOST_NAME_CHARACTERS = 25, 160


def model_step(row: ModelRow) -> Step:
    jobs = [
        Job(f"{row.name} {variant}", functools.partial(_compile, row, variant))
        for variant in (Variant.voxkern, *_PEERS, Variant.patched, Variant.fused)
        if variant in variants_for(row.train)
    ]
    # The profiler slows every later launch of its process.
    work = functools.partial(_measure, row)
    return Step(f"model {row.name}", work, jobs, row.packages, needs_own_process=True)


def _build(row: ModelRow, target: Target) -> tuple[nn.Module, Task]:
    torch.manual_seed(0)
    task = Task(
        [list(row.shape)], target.device, row.dtype, row.autocast, row.train, False, row.compiled_part
    )
    return row.make().to(target.device, row.dtype).train(row.train), task


def _use_shipped_configs(run: Run) -> None:
    """A model's figures are those of a new install, whatever earlier steps have tuned."""
    os.environ["VOXKERN_CACHE_DIR"] = str(run.scratch)
    tables.reload()


def list_passes(row: ModelRow, variant: Variant, target: Target) -> list[ListedPass]:
    """Compile and run one step of the variant, but list voxkern's passes instead of running them."""
    model, task = _build(row, target)
    # A comparison patches a model first, which changes what Dynamo traces.
    prepare(Variant.patched if row.train else Variant.fused, model, task)
    step, resolve = prepare(variant, model, task), dispatch.resolve
    with listing_passes(target.gpu) as listed:
        lister = dispatch.current_target()
    forget_plans()  # A cached plan would run without being listed.
    # Inside that block the graphs would name its stand-in, and the step would miss them in the caches.
    with (
        mock.patch.object(dispatch, "resolve", lambda *args, **kwargs: resolve(*args, **kwargs) and lister),
        _inductor.recompile_limit(RECOMPILE_LIMIT),
    ):
        step()
    return listed


def _layout(operand: Tensor | None) -> Hashable:
    return None if operand is None else (operand.dtype, operand.shape, operand.stride())


def _compile(row: ModelRow, variant: Variant, run: Run, target: Target) -> str:
    _use_shipped_configs(run)
    with sharing_gpu(run, target):
        listed = list_passes(row, variant, target)
    # Wan's decoder repeats each pass for every frame.
    distinct = {(pass_.key, *map(_layout, operands)): (pass_, operands) for pass_, operands in listed}
    calls = [
        functools.partial(pass_.run, lookup.config_for(pass_, target.gpu), operands)
        for pass_, operands in distinct.values()
    ]
    return precompile.compile_kernels(calls, target)


def _measure(row: ModelRow, run: Run, target: Target) -> str:
    from torch._dynamo.utils import counters

    def save() -> dict[str, Any]:
        with results.editing_row(run, target.gpu, "models", row.name) as saved:
            saved |= figures(comparison.results, row.rounds)
            saved["graph_cache_misses"] = counters["inductor"]["fxgraph_cache_miss"]
            return saved

    _use_shipped_configs(run)
    model, task = _build(row, target)
    comparison = Comparison(task, variants_for(row.train), tune=False)
    comparison.run(model, row.rounds)
    for variant, result in comparison.results.items():
        print(variant, result)  # only the log has the times of a wrong result
    ms = save()["ms"]  # before the profiler can crash
    best_peer = sorted((peer for peer in _PEERS if peer in ms), key=ms.get)[:1]
    comparison.profile([Variant.voxkern, Variant.fused, *best_peer])
    saved = save()

    found = ", ".join(f"{variant} {one:.1f} ms" for variant, one in saved["ms"].items())
    if errors := saved["errors"]:
        raise StepFailedError(
            "; ".join([found, *(f"{variant}: {error}" for variant, error in errors.items())])
        )
    return found


def figures(measured: Mapping[Variant, Result], rounds: int) -> dict[str, Any]:
    """The row's fields in the results file. A variant has figures only if its result matched eager's."""
    wrong = {variant: why for variant in measured if (why := _why_wrong(variant, measured))}
    right = {
        variant: result
        for variant, result in measured.items()
        if variant not in wrong and len(result.seconds) == rounds
    }

    profiled = {variant: result for variant, result in right.items() if result.kernels}

    def by_variant(
        figure: Callable[[Any], object], chosen: Mapping[Variant, Result] = right
    ) -> dict[str, Any]:
        return {variant: figure(result) for variant, result in chosen.items()}

    return {
        "ms": by_variant(lambda result: round(1e3 * statistics.median(result.seconds), 3)),
        "rounds_ms": by_variant(lambda result: [round(1e3 * seconds, 3) for seconds in result.seconds]),
        "peak_gb": by_variant(lambda result: round(result.peak_bytes / 1e9, 3)),
        "first_step_s": by_variant(lambda result: round(result.first_step_seconds, 2)),
        "differences": by_variant(lambda result: result.differences),
        "ms_by_kind": by_variant(
            lambda result: {kind: round(ms, 3) for kind, ms in result.ms_by_kind.items()}, profiled
        ),
        "convolution_share": by_variant(lambda result: result.convolution_share, profiled),
        "launches": by_variant(lambda result: sum(kernel["launches"] for kernel in result.kernels), profiled),
        "kernels": by_variant(lambda result: list(map(_shortened, result.kernels[:_MOST_KERNELS])), profiled),
        "errors": wrong | {variant: result.error for variant, result in measured.items() if result.error},
    }


def _shortened(kernel: dict[str, Any]) -> dict[str, Any]:
    return kernel | {"name": kernel["name"][:_MOST_NAME_CHARACTERS], "ms": round(kernel["ms"], 4)}


def _why_wrong(variant: Variant, measured: Mapping[Variant, Result]) -> str | None:
    differences = measured[variant].differences
    if variant is not Variant.eager and not differences:
        return "it could not be compared with eager"
    for part, difference in differences.items():
        # The least of the peers' differences, so that a wrong peer excuses neither itself nor another.
        peers = (measured[peer].differences.get(part, math.nan) for peer in _PEERS)
        least = min((found for found in peers if found < 1 / _TIMES_A_PEERS_DIFFERENCE), default=0)
        if not difference <= max(_ROUNDING[part], _TIMES_A_PEERS_DIFFERENCE * least):
            return f"its {part} differ from eager's by {difference:.2g} of the largest entry"
    return None
