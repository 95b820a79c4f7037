"""How long some work takes: on the GPU alone, by the wall clock, or in torch's profiler."""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

_FLUSH_BYTES = 2**28  # This is several times the size of any L2 cache.
_MAX_FLUSHES = 256  # Work that synchronises can never be launched ahead of the GPU, so there is a limit.
_MIN_SAMPLES, _MAX_SAMPLES = 5, 50
_ENOUGH_US = 20_000


def time_us(run: Callable[[], object]) -> float:
    """Return the median GPU time, by CUDA events, without the host's launch time. L2 is flushed first.

    The flush also keeps the GPU busy while the host launches. A sample counts only if the GPU had not yet
    reached it when the last launch was made; otherwise the next gets a flush that is twice as long.
    """
    run()
    scratch, flushes = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda"), 1
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    samples: list[float] = []
    while len(samples) < (_MAX_SAMPLES if sum(samples) < _ENOUGH_US else _MIN_SAMPLES):
        for _ in range(flushes):
            scratch.zero_()
        start.record()
        run()
        end.record()
        had_to_wait = start.query()
        end.synchronize()
        if had_to_wait and flushes < _MAX_FLUSHES:
            flushes *= 2
        else:
            samples.append(1000 * start.elapsed_time(end))
    return statistics.median(samples)


def wall_seconds(run: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """Return the wall time per call of some calls in a row. The host's time counts where the GPU waits."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def profiled(run: Callable[[], object], device: torch.device, with_memory: bool = False) -> Any:
    """Call `run` once in torch's profiler, and return the profiler."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise the profiler logs each start and stop.
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    # Without acc_events, torch 2.11 warns.
    with profile(activities=activities, profile_memory=with_memory, acc_events=True) as recorded:
        wall_seconds(run, device)  # This waits for the last kernel.
    return recorded
