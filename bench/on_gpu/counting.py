"""Runs compile jobs with no GPU and no compiler, and counts what each would compile for sm_90."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._inductor.compile_fx
import triton
from torch._dynamo.callback import callback_handler

import voxkern
from bench import traffic
from bench.on_gpu import layers, precompile
from bench.on_gpu.step import Job, Run
from bench.uncompiled import run_rewritten
from voxkern.cli.bench.model import Task
from voxkern.runtime import compiling, dispatch
from voxkern.runtime.device import Target
from voxkern.runtime.launch import Launch
from voxkern.tuning import tables
from voxkern.tuning.hazards import wgmma_hazards


@dataclass
class Count:
    """What one job compiles. Seconds are the processor's, on this machine."""

    kernels: int = 0  # of voxkern's, that no earlier job compiled
    calls: int = 0  # tuning candidates, checks, or a model's distinct passes
    graphs: int = 0  # a training graph counts once, with its backward graph
    tracing_seconds: float = 0  # in Dynamo, for a model
    compile_seconds: list[float] = field(default_factory=list)  # of each sampled kernel
    screening_seconds: list[float] = field(default_factory=list)  # of the tuner's look at its machine code


def _processor_seconds() -> float:
    """With those of child processes, such as ptxas."""
    return time.process_time() + sum(os.times()[2:4])


@contextlib.contextmanager
def counter(sample_every: int) -> Iterator[Callable[[Job], Count]]:
    """Give a function that counts a job. One in `sample_every` kernels is compiled, from a cold cache."""
    real_compile, real_step, seen, count = triton.JITFunction._do_compile, Task.step, set(), Count()
    real_compile_kernels = precompile.compile_kernels

    def compile_kernel(kernel: Any, key: str, *rest: Any) -> None:
        if (kernel, key) in seen:
            return
        seen.add((kernel, key))
        count.kernels += 1
        if len(seen) % sample_every == 0:
            start = _processor_seconds()
            compiled = real_compile(kernel, key, *rest)
            middle = _processor_seconds()
            wgmma_hazards(compiled)
            count.compile_seconds.append(middle - start)
            count.screening_seconds.append(_processor_seconds() - middle)

    def compile_in_turn(launches: Sequence[Launch]) -> None:
        for launch in launches:
            launch.compile()

    def count_calls(calls: Sequence[Callable[[], object]], target: Target) -> str:
        count.calls += len(calls)
        return real_compile_kernels(calls, target)

    def compile_graph(graph: Any, examples: Any = (), *_: Any, decompositions: Any = None, **__: Any) -> Any:
        count.graphs += 1
        if not decompositions:  # Only voxkern's back end brings its own.
            return graph
        start, compiled = time.process_time(), run_rewritten(graph, examples)
        count.tracing_seconds -= time.process_time() - start  # The estimate's factors cover AOTAutograd.
        return compiled

    def step_without_memory(*arguments: Any) -> None:
        clock: list[float] = []  # at the start and the end of each compilation
        for callbacks in callback_handler.start_callbacks, callback_handler.end_callbacks:
            callbacks.append(lambda _: clock.append(time.process_time()))
        traffic.count(lambda: real_step(*arguments))
        count.tracing_seconds += sum(clock[1::2]) - sum(clock[::2])

    def count_job(job: Job) -> Count:
        nonlocal count
        count = Count()
        torch.compiler.reset()
        assert target is not None
        job.work(Run(Path(scratch), Path(scratch), "", None), target)
        return count

    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=scratch, VOXKERN_CACHE_DIR=scratch),
        mock.patch.object(triton.JITFunction, "_do_compile", compile_kernel),
        mock.patch.object(precompile, "compile_together", compile_in_turn),
        mock.patch.object(compiling, "compile_ahead"),
        mock.patch.object(precompile, "compile_kernels", count_calls),
        mock.patch.object(torch._inductor.compile_fx, "compile_fx", compile_graph),
        mock.patch.object(layers, "run_once", compile_graph),
        mock.patch.object(Task, "step", step_without_memory),
        voxkern.testing.compile_for("sm_90"),
    ):
        tables.reload()
        target = dispatch.current_target()
        yield count_job
