"""Runs the steps one at a time, each after its compile jobs, and notes every outcome in the journal."""

import contextlib
import functools
import importlib.util
import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

from bench.on_gpu.journal import Journal
from bench.on_gpu.pool import CompilePool
from bench.on_gpu.step import LOG_NAME, Run, Step
from bench.on_gpu.worker import Outcome, Worker, import_packages


class Limits(NamedTuple):
    started: float  # this and the deadline are readings of `time.time()`
    deadline: float
    step_seconds: float
    processes: int  # how many compile jobs run at once


class WorkerError(Exception):
    pass


def supervise(steps: Sequence[Step], run: Run, limits: Limits) -> None:
    """Run the pending steps until the deadline. Raises WorkerError if a worker cannot even start."""
    pending = _runnable(steps, run, limits)
    starting: list[Worker] = []

    def start(group: Sequence[Step]) -> Worker:
        worker = stack.enter_context(contextlib.closing(Worker(run)))
        worker.send(functools.partial(import_packages, group[0].packages))
        starting.append(worker)
        return worker

    def have_started() -> bool:
        while starting and (outcome := starting[-1].outcome()):
            if outcome.status != "done":
                raise WorkerError(f"A worker could not start: see {run.folder / LOG_NAME}")
            starting.pop()
        return not starting

    with contextlib.ExitStack() as stack:
        jobs = [job for step in pending for job in step.jobs]
        pool = stack.enter_context(
            contextlib.closing(CompilePool(run, jobs, limits.processes, limits.step_seconds))
        )
        # Every worker starts now and then waits, so that its imports overlap the first compile jobs.
        for group, worker in [(group, start(group)) for group in _by_process(pending)]:
            for step in group:
                if not pool.compile_for(step.jobs, have_started, limits.deadline):
                    return
                outcome = _run(step, worker, run, limits)
                _note(step, outcome, run, limits)
                if outcome.status != "done" and step is not group[-1]:
                    worker.close()  # its CUDA context may be unusable
                    worker = start(group)
            worker.close()


def _by_process(steps: Sequence[Step]) -> list[list[Step]]:
    runs = itertools.groupby(steps, lambda step: step.needs_own_process and step.name)
    return [list(group) for _, group in runs]


def missing_packages(step: Step) -> list[str]:
    packages = (name.partition(".")[0] for name in step.packages)
    return [name for name in packages if not importlib.util.find_spec(name)]


def _runnable(steps: Sequence[Step], run: Run, limits: Limits) -> list[Step]:
    journal, runnable = Journal(run.folder), []
    for step in (step for step in steps if journal.is_pending(step.name)):
        if missing := missing_packages(step):
            _note(step, Outcome("skipped", f"it needs {' and '.join(missing)}"), run, limits)
        else:
            runnable.append(step)
    return runnable


def _run(step: Step, worker: Worker, run: Run, limits: Limits) -> Outcome:
    with (run.folder / LOG_NAME).open("a") as log:
        print(f"=== {step.name}", file=log)
    Journal(run.folder).note(step.name, "running", started=time.time())
    worker.send(step.work)
    while not (outcome := worker.outcome(wait_seconds=1)):
        if Journal(run.folder).seconds_spent(step.name) > limits.step_seconds:
            return Outcome("failed", f"hung for over {limits.step_seconds:g} s")
        if time.time() > limits.deadline:
            return Outcome("interrupted", "the budget ran out")
    return outcome


def _note(step: Step, outcome: Outcome, run: Run, limits: Limits) -> None:
    journal = Journal(run.folder)
    spent = 0 if outcome.status == "skipped" else round(journal.seconds_spent(step.name), 1)
    journal.note(step.name, outcome.status, found=outcome.found, spent=spent)
    print(f"[{time.time() - limits.started:4.0f} s] {step.name}: {': '.join(outcome)}", flush=True)
