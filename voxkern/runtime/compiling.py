"""Compiles many launches' kernels in parallel. Triton's own launch would compile them one at a time."""

import concurrent.futures
import contextlib
import contextvars
import gc
import logging
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from voxkern.runtime import device
from voxkern.runtime.device import Target
from voxkern.runtime.launch import Launch

logger = logging.getLogger("voxkern")

_SECONDS_BETWEEN_REPORTS = 10.0


class _Progress:
    """Reports while a user waits. It counts across batches, since an eager model compiles layer by layer."""

    def __init__(self) -> None:
        self.seconds_to_report: float | None = 5.0  # None never reports.
        self._compiled = 0

    def wait_for_any(self, pending: set[Future[Any]], fraction_done: float) -> None:
        """Wait until a compilation ends, or a report is due. Finished ones are removed from `pending`."""
        timeout, started = self.seconds_to_report, time.monotonic()
        done, _ = concurrent.futures.wait(pending, timeout, concurrent.futures.FIRST_COMPLETED)
        pending -= done
        self._compiled += len(done)
        if timeout is None:
            return
        left = timeout - (time.monotonic() - started)
        self.seconds_to_report = left if left > 0 else _SECONDS_BETWEEN_REPORTS
        if left <= 0:
            message = "voxkern: compiling kernels (%d done, %d%% of this batch). Triton keeps them on disk."
            logger.warning(message, self._compiled, 100 * fraction_done)


progress = _Progress()


def compile_ahead(launches: Sequence[Launch], target: Target) -> None:
    """Compile kernels before they are launched. A failure is left for the launch to meet and report."""
    # Another thread that touched the driver would end a CUDA graph's capture.
    if launches and not device.is_capturing(target.device):
        with contextlib.suppress(Exception), target.launching():
            compile_together(launches)


def compile_together(launches: Sequence[Launch]) -> list[Any]:
    """Return each launch's kernel, which may be a FutureKernel. One that failed raises when it is used."""
    # If it is interrupted, Triton leaves its mode set in the context.
    return contextvars.copy_context().run(_compile_together, launches)


def _compile_together(launches: Sequence[Launch]) -> list[Any]:
    import triton

    kernels, threads = [], usable_cores()
    pending: set[Future[Any]] = set()
    with (
        _without_collection(),
        concurrent.futures.ThreadPoolExecutor(threads) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True) as mode,
    ):
        for launch in launches:
            earlier = len(mode.raw_futures)
            kernels.append(launch.compile())
            for compiling in mode.raw_futures[earlier:]:
                compiling.add_done_callback(_build_launcher)
                pending.add(compiling)
            # Ctrl-C waits for the queue, so keep it short. Triton would keep a cancelled job's error.
            while len(pending) > (0 if len(kernels) == len(launches) else threads + 1):
                progress.wait_for_any(pending, (len(kernels) - len(pending)) / len(launches))
    for kernel in kernels:
        # Triton 3.7 caches a failure for good, with a traceback that holds the callers' tensors. Evict it.
        if isinstance(kernel, triton.FutureKernel) and kernel.kernel is None:
            kernel.finalize_compile(None)
    return kernels


def usable_cores() -> int:
    """Count this process's cores, which under a job scheduler may be few of the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _build_launcher(compiling: Future[Any]) -> None:
    """Triton 3.6 runs a C compiler for each kernel's launcher. Do that in the pool too, to fill its cache."""
    import triton

    with contextlib.suppress(Exception):  # The kernel's first launch meets any error again.
        kernel = compiling.result()
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the collector. Python 3.11's `ast.parse` fails if a finaliser lets another thread into it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
