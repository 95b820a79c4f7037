"""The steps that tune the passes of a model as the back end runs it, fused ones included."""

import functools
import json

import torch

from bench.on_gpu.models import list_passes
from bench.on_gpu.precompile import compile_candidates, sharing_gpu
from bench.on_gpu.rows import ModelRow
from bench.on_gpu.step import Job, Run, Step
from bench.on_gpu.tuning import tune
from voxkern.cli.bench.variants import Variant
from voxkern.runtime.device import Target
from voxkern.runtime.settings import fastest_cudnn
from voxkern.tuning.interface import Pass

# A model has about a hundred passes, which only a worker can list. Each step takes every eighth.
_PARTS = 8
_listed: dict[str, list[Pass]] = {}


def tuning_steps(row: ModelRow) -> list[Step]:
    steps = []
    for part in range(_PARTS):
        name = f"tune {row.name} part {part + 1}"
        job = Job(name, functools.partial(_compile, row, part))
        steps.append(Step(name, functools.partial(_tune, row, part), [job], row.packages))
    return steps


def _passes(row: ModelRow, part: int, target: Target) -> list[Pass]:
    if row.name not in _listed:
        listed = list_passes(row, Variant.voxkern, target)
        _listed[row.name] = list({pass_.key: pass_ for pass_, _ in listed if pass_.is_tunable}.values())
    return _listed[row.name][part::_PARTS]


def _compile(row: ModelRow, part: int, run: Run, target: Target) -> str:
    with sharing_gpu(run, target):
        passes = _passes(row, part, target)
    return compile_candidates(passes, target)


def _tune(row: ModelRow, part: int, run: Run, target: Target) -> str:
    torch.compiler.reset()  # or graphs of earlier models would count towards the limit on recompiles
    with fastest_cudnn():  # a layer that is left to torch would otherwise keep an unsearched algorithm
        passes = _passes(row, part, target)
    for pass_ in passes:
        key = pass_.key
        name = f"{key.pass_name} {json.dumps([dict(key.layer), key.batch, key.volume])}".replace('"', "")
        tune("model_passes", row.name, name, pass_, run, target)
    return f"{len(passes)} passes"
