"""Runs compile jobs on every core while a step waits for its own, and suspends them while a step runs."""

import fcntl
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from torch._inductor.runtime.cache_dir_utils import cache_dir

from bench.on_gpu.step import LOG_NAME, Job, Run
from bench.on_gpu.worker import Outcome, Worker

_POLL_SECONDS = 0.1
_INDUCTOR_PROCESSES = "4"  # for each job, so that a long one can use the cores that others have left
_MOST_NICENESS = 19


class CompilePool:
    """Starts the jobs in order, so cores that the next step cannot use compile for later steps."""

    def __init__(self, run: Run, jobs: Sequence[Job], slots: int, limit_seconds: float) -> None:
        self._run, self._slots, self._limit_seconds = run, slots, limit_seconds
        self._waiting = {job.name: job for job in jobs}
        self._running: dict[str, tuple[Worker, float]] = {}  # with the time on `_clock` when each began
        self._finished: set[str] = set()
        self._clock = 0.0  # stands still while the jobs are suspended

    def compile_for(self, jobs: Sequence[Job], is_ready: Callable[[], object], deadline: float) -> bool:
        """Run until these jobs have ended and `is_ready()`, then suspend the rest. False if time ran out."""

        def can_begin() -> bool:
            return all(job.name in self._finished for job in jobs) and bool(is_ready())

        if can_begin():
            return time.time() < deadline
        self._signal(signal.SIGCONT)
        while time.time() < deadline:
            self._collect()
            if not can_begin():
                self._fill_slots()
            elif self._suspend():
                return True
            time.sleep(_POLL_SECONDS)
            self._clock += _POLL_SECONDS
        return False

    def close(self) -> None:
        for worker, _ in self._running.values():
            worker.close()

    def _fill_slots(self) -> None:
        while self._waiting and len(self._running) < self._slots:
            job = self._waiting.pop(next(iter(self._waiting)))
            worker = Worker(self._run, TORCHINDUCTOR_COMPILE_THREADS=_INDUCTOR_PROCESSES)
            worker.send(job.work)
            self._running[job.name] = worker, self._clock
        # Jobs have threads, so they compete for cores. The earlier ones are needed sooner.
        for rank, (worker, _) in enumerate(self._running.values()):
            worker.set_niceness(min(2 * rank, _MOST_NICENESS))

    def _collect(self) -> None:
        for name, (worker, began) in list(self._running.items()):
            outcome, seconds = worker.outcome(), self._clock - began
            if outcome is None and seconds > self._limit_seconds:
                outcome = Outcome("failed", "it ran out of time")
            if outcome:
                worker.close()
                del self._running[name]
                self._finished.add(name)
                with (self._run.folder / LOG_NAME).open("a") as log:
                    print(
                        f"--- compile {name}: {outcome.status} in {seconds:.0f} s: {outcome.found}", file=log
                    )

    def _suspend(self) -> bool:
        """Stop the jobs, unless one of them is using the GPU or holds a lock that the step might need."""
        if self._running and self._holds_lock():
            return False
        self._signal(signal.SIGSTOP)
        time.sleep(_POLL_SECONDS)  # a signal takes a moment, in which a job may take a lock
        if self._running and self._holds_lock():
            self._signal(signal.SIGCONT)
            return False
        return True

    def _holds_lock(self) -> bool:
        return any(map(is_locked, [self._run.gpu_lock, *Path(cache_dir(), "locks").glob("*.lock")]))

    def _signal(self, number: int) -> None:
        for worker, _ in self._running.values():
            worker.signal(number)


def is_locked(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
