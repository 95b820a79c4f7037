"""The variants in which a model is run, and their measurements."""

import contextlib
import copy
import enum
import functools
import gc
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

import voxkern
from voxkern import _inductor
from voxkern.cli import output
from voxkern.cli.bench import breakdown
from voxkern.cli.bench.model import Task, error_line
from voxkern.runtime import memory
from voxkern.runtime.settings import fastest_cudnn
from voxkern.runtime.timing import profiled, wall_seconds

Step = Callable[[], tuple[list[Tensor], list[Tensor]]]

RECOMPILE_LIMIT = 256  # all variants count towards torch's one limit
_TURN_SECONDS = 0.05  # a short step repeats for this long, so that a GPU's queue fills as in a real loop


class Variant(enum.StrEnum):
    eager = "eager"
    compiled = "compiled"
    compiled_channels_last = "compiled-channels-last"
    patched = "patched"
    fused = "fused"
    voxkern = "voxkern"


def variants_for(train: bool) -> list[Variant]:
    """With gradients, `fused` would only repeat `patched`."""
    return [variant for variant in Variant if not (train and variant is Variant.fused)]


@dataclass
class Result:
    """One variant's measurements. Those taken before a failure are kept."""

    seconds: list[float] = field(default_factory=list)  # the step time in each round
    first_step_seconds: float | None = None
    peak_bytes: int | None = None
    differences: dict[str, float] = field(default_factory=dict)
    ms_by_kind: dict[str, float] = field(default_factory=dict)
    kernels: list[dict[str, Any]] = field(default_factory=list)
    convolution_share: float | None = None  # of the forward convolutions that voxkern ran
    error: str | None = None


class Comparison:
    def __init__(self, task: Task, variants: list[Variant], tune: bool) -> None:
        self.results = {variant: Result() for variant in variants}
        self.is_random = False
        self._task, self._tune = task, tune
        self._steps: dict[Variant, Step] = {}
        self._calls: dict[Variant, int] = {}
        self._expected: list[list[Tensor]] | None = None

    def run(self, model: nn.Module, rounds: int) -> None:
        # Prepare all variants first: `patch` swaps methods of torch's classes, which forces a recompilation.
        for variant in self.results:
            with self._reporting(variant):
                self._steps[variant] = prepare(variant, model, self._task)
        stages = [
            ("Tuning and compiling" if self._tune else "Warming up", self._warm_up),
            *((f"Round {number} of {rounds}", self._time) for number in range(1, rounds + 1)),
        ]
        self._take_turns(stages, list(self._steps))

    def profile(self, variants: Sequence[Variant]) -> None:
        """Call this after `run`, and time nothing afterwards: a GPU's profiler slows later launches."""
        self._take_turns([("Profiling", self._profile)], variants)

    def _take_turns(
        self, stages: Sequence[tuple[str, Callable[[Variant], None]]], variants: Sequence[Variant]
    ) -> None:
        jobs = [(f"{title}: {variant}", variant, job) for title, job in stages for variant in variants]
        with fastest_cudnn(), _inductor.recompile_limit(RECOMPILE_LIMIT):
            for _, variant, job in output.with_progress(jobs, lambda job: job[0]):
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
        gc.collect()  # A failed variant's traceback holds its tensors.
        step, result, device = self._steps[variant], self.results[variant], self._task.device
        actual: list[list[Tensor]] = []
        torch.manual_seed(0)
        before = _random_state(device)
        with voxkern.autotune() if self._tune else contextlib.nullcontext():
            result.first_step_seconds = wall_seconds(lambda: actual.extend(step()), device)
        actual = [[tensor.to("cpu", copy=True) for tensor in part] for part in actual]
        if variant is Variant.eager:
            self._expected, self.is_random = actual, not torch.equal(before, _random_state(device))
        elif self._expected is not None:
            parts = zip(("outputs", "gradients"), actual, self._expected, strict=True)
            result.differences = {name: difference(ours, eagers) for name, ours, eagers in parts if eagers}
        # torch.compile records CUDA graphs in the second step. Their replays allocate nothing.
        result.peak_bytes = memory.peak_bytes(step, device)
        self._calls[variant] = math.ceil(_TURN_SECONDS / wall_seconds(step, device))

    def _time(self, variant: Variant) -> None:
        seconds = wall_seconds(self._steps[variant], self._task.device, self._calls[variant])
        self.results[variant].seconds.append(seconds)

    def _profile(self, variant: Variant) -> None:
        result, device = self.results[variant], self._task.device
        events = profiled(self._steps[variant], device).events()
        result.ms_by_kind = breakdown.milliseconds_by_kind(events, device.type == "cuda")
        result.convolution_share = breakdown.convolution_share(events)
        result.kernels = breakdown.by_kernel(events, device.type == "cuda")


def difference(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Return the largest error, relative to the largest element of all the tensors.

    One scale serves them all, since some gradients, such as that of a bias before a norm, are only noise.
    """
    pairs = [(ours, eagers) for ours, eagers in zip(actual, expected, strict=True) if eagers.numel()]
    errors = torch.stack([(ours.double() - eagers.double()).abs().max() for ours, eagers in pairs])
    largest = max(float(eagers.double().abs().max()) for _, eagers in pairs)
    return float(errors.max()) / (largest or 1)


def prepare(variant: Variant, model: nn.Module, task: Task) -> Step:
    """Return a step of this variant, on its own copy of the model. The first call compiles."""
    # Pass the back end as a function, since a checkout that is not installed has no entry point.
    from voxkern.graph.backend import compile_graph

    clone: Any = copy.deepcopy(model)
    if variant is Variant.compiled_channels_last:
        task = replace(task, channels_last=True)
        task.lay_out_weights(clone)
    if variant in (Variant.patched, Variant.fused):
        voxkern.patch(clone, channels_last=task.channels_last, fuse=variant is Variant.fused)
    elif variant is not Variant.eager:
        # Compile statically, or the second back end would inherit the sizes that the first saw change.
        back_end = compile_graph if variant is Variant.voxkern else "inductor"
        if task.compiled_part:
            clone.get_submodule(task.compiled_part).compile(backend=back_end, dynamic=False)
        else:
            clone = torch.compile(clone, backend=back_end, dynamic=False)
    return functools.partial(task.step, clone, task.inputs())


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
