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
        self._earlier_kernels = 0

    def wait_for(self, compiles: Sequence[Future[Any]]) -> None:
        while (timeout := self.seconds_to_report) is not None:
            started = time.monotonic()
            done, pending = concurrent.futures.wait(compiles, timeout)
            if not pending:
                self.seconds_to_report = max(timeout - (time.monotonic() - started), 0)
                break
            self.seconds_to_report = _SECONDS_BETWEEN_REPORTS
            counts = self._earlier_kernels + len(done), len(pending)
            logger.warning(
                "voxkern: compiled %d kernels, %d to go. Triton keeps them for later runs.", *counts
            )
        self._earlier_kernels += len(compiles)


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

    with (
        _without_collection(),
        concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True) as mode,
    ):
        kernels = [launch.compile() for launch in launches]
        for compiled in mode.raw_futures:
            pool.submit(_build_launcher, compiled)
        progress.wait_for(mode.raw_futures)
    return kernels


def _build_launcher(compiled: Future[Any]) -> None:
    """Triton 3.6 runs a C compiler for each kernel's launcher. Do that in the pool too, to fill its cache."""
    import triton

    kernel = compiled.result()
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
