"""What compile jobs share. They run side by side, so none may store a time that another one disturbed."""

import contextlib
import fcntl
import functools
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from bench.on_gpu.step import Run
from voxkern.runtime import compiling, launch
from voxkern.runtime.compiling import compile_together
from voxkern.runtime.device import Target
from voxkern.tuning import lookup
from voxkern.tuning.interface import Pass


@contextlib.contextmanager
def sharing_gpu(run: Run, target: Target) -> Iterator[None]:
    """Let the block run compiled models for the sake of compiling them.

    It holds a shared lock except while torch.compile works. The pool suspends no job that holds the lock, so
    a step finds no other kernels on the GPU, and little memory taken.
    """
    from torch._dynamo.callback import callback_handler
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    benchmark_gpu = benchmarker.benchmark_gpu

    def take(*_: object) -> None:
        fcntl.flock(lock, fcntl.LOCK_SH)

    def release(*_: object) -> None:
        torch.get_device_module(target.device).synchronize(target.device)
        torch.cuda.empty_cache()
        fcntl.flock(lock, fcntl.LOCK_UN)

    def benchmark_alone(*arguments: Any, **keywords: Any) -> Any:
        """Inductor times some matrix products as it compiles, to decide whether the graph pads them."""
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            return benchmark_gpu(*arguments, **keywords)
        finally:
            release()

    def take_first_config(autotuner: Any, *_: object, **__: object) -> None:
        """Inductor would time a kernel's configs at its first launch, and store the winner on disk."""
        autotuner.launchers = autotuner.launchers[:1]

    with (
        run.gpu_lock.open("a") as lock,
        mock.patch.object(benchmarker, "benchmark_gpu", benchmark_alone),
        mock.patch.object(CachingAutotuner, "autotune_to_one_config", take_first_config),
        mock.patch.object(callback_handler, "start_callbacks", [release]),
        mock.patch.object(callback_handler, "end_callbacks", [take]),
    ):
        torch.backends.cudnn.benchmark = False  # for the rest of the job's process, which times nothing
        take()
        yield
        gc.collect()
        release()


def compile_kernels(calls: Sequence[Callable[[], object]], target: Target) -> str:
    """Compile the Triton kernels that these calls launch, and run none."""
    launches: list[launch.Launch] = []
    with (
        mock.patch.object(launch, "start", lambda *fields: launches.append(launch.Launch(*fields))),
        mock.patch.object(compiling, "compile_ahead"),
    ):
        for call in calls:
            call()
    with target.compiling():
        compile_together(launches)
    return f"{len(launches)} launches"


def compile_candidates(passes: Iterable[Pass], target: Target) -> str:
    """Compile what tuning these passes would, or only the winner of a pass that is already tuned."""
    calls = []
    for pass_ in passes:
        record = lookup.tuned_record(pass_.key, target.gpu, any_batch=False)
        for config in [record.config] if record else pass_.candidates(target.gpu):
            calls.append(functools.partial(pass_.run, config, pass_.new_operands("meta")))
    return compile_kernels(calls, target)
