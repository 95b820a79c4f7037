"""The ways to run a model, and their measurements."""

import contextlib
import copy
import enum
import functools
import gc
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import voxkern
from voxkern import _torch
from voxkern.cli import output
from voxkern.cli.bench import breakdown
from voxkern.cli.bench.model import Task, error_line
from voxkern.runtime import memory
from voxkern.runtime.settings import fastest_cudnn
from voxkern.runtime.timing import wall_seconds

_TURN_SECONDS = 0.05  # short steps run several times a turn, so that a GPU's queue fills as in a real loop


class Variant(enum.StrEnum):
    eager = "eager"
    compiled = "compiled"
    patched = "patched"
    voxkern = "voxkern"


@dataclass
class Result:
    """What was measured before a failure is kept."""

    seconds: list[float] = field(default_factory=list)  # of a step, in each round
    first_step_seconds: float | None = None
    peak_bytes: int | None = None
    differences: dict[str, float] = field(default_factory=dict)
    ms_by_kind: dict[str, float] = field(default_factory=dict)
    error: str | None = None


class Comparison:
    def __init__(self, task: Task, variants: list[Variant], tune: bool) -> None:
        self.results = {variant: Result() for variant in variants}
        self.is_random = False
        self._task, self._tune = task, tune
        self._steps: dict[Variant, Callable[[], tuple[list[Tensor], list[Tensor]]]] = {}
        self._calls: dict[Variant, int] = {}
        self._expected: list[list[Tensor]] | None = None

    def run(self, model: nn.Module, rounds: int) -> None:
        # `patch` switches methods of torch's classes, so after a compilation it would cause another.
        for variant in self.results:
            with self._reporting(variant):
                ready = _prepare(variant, copy.deepcopy(model), self._task.channels_last)
                self._steps[variant] = functools.partial(self._task.step, ready, self._task.inputs())
        stages = [
            ("Tuning and compiling" if self._tune else "Warming up", self._warm_up),
            *((f"Round {number} of {rounds}", self._time) for number in range(1, rounds + 1)),
            ("Profiling", self._profile),  # last, since a GPU's profiler slows later launches
        ]
        jobs = [(f"{title}: {variant}", variant, job) for title, job in stages for variant in self._steps]
        with fastest_cudnn(), _torch.recompile_limit(256):
            for _, variant, job in output.with_progress(jobs, lambda one: one[0]):
                if variant in self._steps:
                    with self._reporting(variant):
                        job(variant)

    @contextlib.contextmanager
    def _reporting(self, variant: Variant) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.results[variant].error = error_line(error)
            self._steps.pop(variant, None)

    def _warm_up(self, variant: Variant) -> None:
        gc.collect()  # a failed variant's traceback holds its tensors
        step, result, device = self._steps[variant], self.results[variant], self._task.device
        found: list[list[Tensor]] = []
        torch.manual_seed(0)
        before = _random_state(device)
        with voxkern.autotune() if self._tune else contextlib.nullcontext():
            result.first_step_seconds = wall_seconds(lambda: found.extend(step()), device)
        found = [[one.to("cpu", copy=True) for one in part] for part in found]
        if variant is Variant.eager:
            self._expected, self.is_random = found, not torch.equal(before, _random_state(device))
        elif self._expected is not None:
            parts = zip(("outputs", "gradients"), found, self._expected, strict=True)
            result.differences = {name: difference(ours, eagers) for name, ours, eagers in parts if eagers}
        self._calls[variant] = math.ceil(_TURN_SECONDS / wall_seconds(step, device))

    def _time(self, variant: Variant) -> None:
        seconds = wall_seconds(self._steps[variant], self._task.device, self._calls[variant])
        self.results[variant].seconds.append(seconds)

    def _profile(self, variant: Variant) -> None:
        step, result = self._steps[variant], self.results[variant]
        result.peak_bytes = memory.peak_bytes(step, self._task.device)
        result.ms_by_kind = breakdown.milliseconds_by_kind(step, self._task.device)


def difference(found: list[Tensor], expected: list[Tensor]) -> float:
    """Over the largest entry of them all, since some gradients, such as a bias's before a norm, are noise."""
    pairs = [(ours, eagers) for ours, eagers in zip(found, expected, strict=True) if eagers.numel()]
    errors = torch.stack([(ours.double() - eagers.double()).abs().max() for ours, eagers in pairs])
    largest = max(float(eagers.double().abs().max()) for _, eagers in pairs)
    return float(errors.max()) / (largest or 1)


def _prepare(variant: Variant, model: nn.Module, channels_last: bool) -> Any:
    # By its function, since a checkout that is not installed has no entry point.
    from voxkern.graph.backend import compile_graph

    if variant is Variant.patched:
        voxkern.patch(model, channels_last=channels_last)
    elif variant is not Variant.eager:
        # Static, or the second back end would inherit the sizes that the first one saw change.
        back_end = compile_graph if variant is Variant.voxkern else "inductor"
        return torch.compile(model, backend=back_end, dynamic=False)
    return model


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
