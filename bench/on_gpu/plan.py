"""The steps of the GPU command, in stages, with the most valuable figures first."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from bench.on_gpu import rows
from bench.on_gpu.checks import BOUND_PLANS_STEP, FUSED_CALL_STEP, TRIALS_STEP, check_steps
from bench.on_gpu.layers import layer_steps
from bench.on_gpu.model_tuning import tuning_steps
from bench.on_gpu.models import model_step
from bench.on_gpu.rows import ModelRow
from bench.on_gpu.step import Step
from voxkern.runtime.device import Gpu
from voxkern.workloads.catalogue import Workload
from voxkern.workloads.checks import hopper_checks, standard_checks

KEY_STAGES = "first-checks", "headline", "key-layers", "other-models"
_FIRST_CHECKS = 2


def plan(
    models: Sequence[ModelRow],
    workloads: Sequence[Workload],
    layouts: Sequence[str],
    shapes: Path | None,
    gpu: Gpu,
) -> dict[str, list[Step]]:
    """Each stage's steps. `shapes` is the file of the workloads, unless they are built in."""

    def layers(chosen: Sequence[tuple[Workload, str]]) -> list[Step]:
        return [step for row in chosen for step in layer_steps(*row, shapes, gpu)]

    # A row of each group in turn, so that a short run samples every kind of layer.
    groups: dict[str, list[Workload]] = {}
    for workload in workloads:
        groups.setdefault(workload.group, []).append(workload)
    in_turn = [workload for turn in itertools.zip_longest(*groups.values()) for workload in turn if workload]
    every = [(workload, layout) for workload in in_turn for layout in layouts]
    key = [row for name in rows.LAYERS for row in every if (row[0].name, row[1]) == (name, "channels_last")]
    key = key or every[:1]
    checks = [check for check in standard_checks() if check.layout in layouts]
    hopper = [check for check in hopper_checks(gpu) if check.layout in layouts]
    return {
        "first-checks": [
            *check_steps(checks[:_FIRST_CHECKS]),
            BOUND_PLANS_STEP,
            FUSED_CALL_STEP,
            *check_steps(hopper),
        ],
        "headline": [model_step(row) for row in models[: len(rows.HEADLINE)]],
        "key-layers": layers(key),
        "other-models": [model_step(row) for row in models[len(rows.HEADLINE) :]],
        "other-checks": [*check_steps(checks[_FIRST_CHECKS:]), TRIALS_STEP],
        "model-tuning": [step for row in models for step in tuning_steps(row)],
        "other-layers": layers([row for row in every if row not in key]),
    }
