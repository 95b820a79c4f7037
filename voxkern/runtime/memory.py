"""How much memory a device has, and how much some work takes."""

import itertools
import os
import sys
from collections.abc import Callable

import torch

from voxkern.runtime.timing import profiled


def capacity_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if sys.platform == "win32":  # Windows has no sysconf.
        return 2**40
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """Return the peak memory of `run`, results included, above what was allocated before.

    A CUDA graph allocates its memory when it is recorded, and none when it is replayed.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    raw = profiled(run, device, with_memory=True).profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in raw if event.name() == "[memory]")
    return int(max(itertools.accumulate(size for _, size in changes), default=0))


def ran_out(error: BaseException) -> bool:
    """Whether the error means out of memory. The CPU's allocator raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)
