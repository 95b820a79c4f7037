"""Running one variant, and handing its measurements to pytest-benchmark."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

import voxkern
from bench import diagonal_sum
from bench.machine import Cpu, Step, ceilings
from bench.suite_run import DIAGONAL_SUM
from voxkern.runtime.settings import fastest_cudnn
from voxkern.workloads.catalogue import Layer, Workload
from voxkern.workloads.conv import ConvLayer

# Rows under 100 us are mostly launch time, and launch time can make such a row take several times that.
_GRAPH_BELOW_SECONDS = 1e-3


class _Stopwatch:
    """pytest-benchmark reads a host clock around each round. This one moves by times taken on the device."""

    def __init__(self) -> None:
        self._now = 0.0

    def read(self) -> float:
        return self._now

    def advance(self, seconds: float) -> None:
        self._now += seconds


STOPWATCH = _Stopwatch()


@contextlib.contextmanager
def running(layer: Layer, variant: str) -> Iterator[Callable[..., Tensor]]:
    op: Callable[..., Tensor] = layer.in_torch if variant.startswith("torch") else layer.in_voxkern
    if variant == DIAGONAL_SUM:
        assert isinstance(layer, ConvLayer)
        op = functools.partial(diagonal_sum.in_torch, layer)
    elif variant == "torch-compiled":
        torch.compiler.reset()  # or the limit on recompiles would quietly make later rows eager
        op = torch.compile(op, fullgraph=True, dynamic=False)
    with fastest_cudnn(), voxkern.backend("triton" if variant == "voxkern-triton" else "auto"):
        yield op


def record(
    benchmark: BenchmarkFixture,
    machine: Cpu,
    workload: Workload,
    step: Step,
    flops: int,
    bytes_moved: int,
    facts: dict[str, Any],
) -> None:
    samples = machine.seconds(step)
    seconds = statistics.median(samples)
    most_flops, most_bytes = ceilings(machine, workload.dtype)
    compute_bound = flops / most_flops >= bytes_moved / most_bytes
    benchmark.group = f"{workload.name} {facts['layout']}"
    benchmark.extra_info.update(
        facts,
        workload=workload.name,
        group=workload.group,
        dtype=str(workload.dtype).removeprefix("torch."),
        train=workload.train,
        peak_bytes=machine.peak_bytes(step),
        graph_seconds=None,
        tflops=flops / seconds / 1e12,
        gbps=bytes_moved / seconds / 1e9,
        ceiling_tflops=most_flops / 1e12,
        ceiling_gbps=most_bytes / 1e9,
        bound_by="compute" if compute_bound else "memory",
        share_of_ceiling=max(flops / most_flops, bytes_moved / most_bytes) / seconds,
    )
    remaining = iter(samples)
    benchmark.pedantic(lambda: STOPWATCH.advance(next(remaining)), rounds=len(samples))
    if seconds < _GRAPH_BELOW_SECONDS:  # last, so that a failed capture loses nothing above
        benchmark.extra_info["graph_seconds"] = machine.graph_seconds(step)
