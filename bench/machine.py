"""Measurements of time and memory: on a GPU, on the CPU, or from a rehearsal's clock."""

import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from voxkern.cli.info import environment
from voxkern.runtime import dispatch, memory
from voxkern.runtime.device import Target
from voxkern.runtime.settings import tf32_allowed

Step: TypeAlias = Callable[[], object]


class Cpu:
    """Times the torch fallback by the wall clock."""

    kind = "cpu"
    device = torch.device("cpu")
    matmul_size, copy_bytes = 1024, 2**27

    @property
    def name(self) -> str:
        return f"{torch.get_num_threads()} of {os.cpu_count()} CPU threads"

    def seconds(self, step: Step) -> list[float]:
        """Samples, after a warm-up."""
        step()
        samples: list[float] = []
        while len(samples) < 5 or (sum(samples) < 0.5 and len(samples) < 100):
            start = time.perf_counter()
            step()
            samples.append(time.perf_counter() - start)
        return samples

    def graph_seconds(self, step: Step) -> float | None:
        return None

    def peak_bytes(self, step: Step) -> int:
        return memory.peak_bytes(step, self.device)

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "name": self.name, **environment()}


class Rehearsal(Cpu):
    """Runs the kernels in the interpreter, and takes every time from the injected clock."""

    kind = name = "rehearsal"
    matmul_size, copy_bytes = 16, 1024

    def __init__(self, time_us: Callable[[Step], float]) -> None:
        self._time_us = time_us

    def seconds(self, step: Step) -> list[float]:
        return [self._time_us(step) / 1e6]

    def graph_seconds(self, step: Step) -> float | None:
        return self.seconds(step)[0]


class Gpu(Cpu):
    kind = "gpu"
    matmul_size, copy_bytes = 8192, 2**30

    def __init__(self, target: Target) -> None:
        self.device, self._gpu = target.device, target.gpu

    @property
    def name(self) -> str:
        return self._gpu.name

    def seconds(self, step: Step) -> list[float]:
        """By device events, with L2 flushed before each run."""
        from triton.testing import do_bench

        return [milliseconds / 1e3 for milliseconds in do_bench(step, warmup=25, rep=200, return_mode="all")]

    def graph_seconds(self, step: Step) -> float | None:
        """Without the host's launch time, and with a warm L2."""
        from triton.testing import do_bench_cudagraph

        return float(do_bench_cudagraph(step, rep=5, return_mode="median")) / 1e3


@functools.cache
def _machine_for(target: Target | None) -> Cpu:
    if target is None:
        return Cpu()
    if target.time_us is None:
        raise RuntimeError("the interpreter is never timed: run the benchmarks outside voxkern.testing")
    return Gpu(target) if target.device.type == "cuda" else Rehearsal(target.time_us)


def this_machine() -> Cpu:
    return _machine_for(dispatch.current_target())


@functools.cache
def ceilings(machine: Cpu, dtype: torch.dtype) -> tuple[float, float]:
    """FLOP/s of a large matrix product, and bytes/s, read and written, of a large copy."""
    size = machine.matmul_size
    a, b = torch.randn(2, size, size, dtype=dtype, device=machine.device)
    source, copy = torch.randn(2, machine.copy_bytes // 4, device=machine.device)
    # The product may use TF32 if the convolutions may.
    with tf32_allowed(matmul=torch.backends.cudnn.allow_tf32):
        product_seconds = statistics.median(machine.seconds(lambda: a @ b))
    copy_seconds = statistics.median(machine.seconds(lambda: copy.copy_(source)))
    return 2 * size**3 / product_seconds, 2 * machine.copy_bytes / copy_seconds
