"""Compiles the kernels of several runs side by side. Triton's own launch would compile them in turn."""

import concurrent.futures
import contextlib
import contextvars
import gc
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence

from voxkern.runtime.launch import Launch, compile_only

logger = logging.getLogger("voxkern")

_patience: float | None = 5.0  # the seconds that this process may still wait in silence; None once it is told


def compile_together(runs: Sequence[Callable[[], object]]) -> list[list[Launch]]:
    """Each run's launches, of which none is made. A kernel that failed raises when it is used."""
    # If it is interrupted, Triton leaves its mode set in the context.
    return contextvars.copy_context().run(_compile_together, runs)


def _compile_together(runs: Sequence[Callable[[], object]]) -> list[list[Launch]]:
    import triton

    found = []
    with (
        _without_collection(),
        concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True) as mode,
    ):
        for run in runs:
            with compile_only() as launches:
                run()
            found.append(launches)
        _tell_if_slow(mode.raw_futures)
    return found


def _tell_if_slow(compiles: Sequence[concurrent.futures.Future[object]]) -> None:
    global _patience
    if (patience := _patience) is None or not compiles:
        return
    started = time.monotonic()
    is_slow = concurrent.futures.wait(compiles, max(patience, 0)).not_done
    if _patience is None:  # another thread has told
        return
    _patience = None if is_slow else patience - (time.monotonic() - started)
    if is_slow:
        logger.warning("voxkern: compiling kernels for new layers. Triton keeps them on disk for later runs.")


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Python 3.11's `ast.parse` fails if a finaliser, run by the collector, lets another thread into it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
