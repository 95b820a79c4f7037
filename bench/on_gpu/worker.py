"""A process that runs jobs or steps, since a bad kernel can crash or hang the process that launches it."""

import contextlib
import importlib
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

import triton

from bench.on_gpu.step import CHECKOUT, LOG_NAME, Run, Work, chosen_target
from voxkern.runtime import compile_cache
from voxkern.runtime.device import Target


class Outcome(NamedTuple):
    status: str  # as in the journal
    found: str


class Worker:
    """The parent's handle on the process. Signals reach its compilers too, since they share its group."""

    def __init__(self, run: Run, **environment: str) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        environment |= {"VOXKERN_CACHE_DIR": str(run.folder), "PYTHONFAULTHANDLER": "1"}
        # Unless this is set, Inductor moves Triton's cache, and a step would miss what the jobs compiled.
        environment["TRITON_CACHE_DIR"] = triton.knobs.cache.dir
        with theirs, (run.folder / LOG_NAME).open("a") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", f"import {__name__} as worker; worker.serve({theirs.fileno()})"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=CHECKOUT,
                env=os.environ | environment,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self.send(run)

    def send(self, message: Run | Work) -> None:
        with contextlib.suppress(OSError):  # `outcome` reports a dead process
            self._connection.send(message)

    def outcome(self, wait_seconds: float = 0) -> Outcome | None:
        """The result of the work that was sent last, or None while it runs."""
        if not self._connection.poll(wait_seconds) and self._process.poll() is None:
            return None
        with contextlib.suppress(EOFError, OSError):
            if self._connection.poll():
                return Outcome(*self._connection.recv())
        return Outcome("failed", f"crashed its process (exit code {self._process.wait()})")

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def set_niceness(self, niceness: int) -> None:
        with contextlib.suppress(OSError):  # only root may lower it again
            os.setpriority(os.PRIO_PGRP, self._process.pid, niceness)

    def close(self) -> None:
        if not self._connection.closed:  # after that, another process may have its number
            self.signal(signal.SIGKILL)
        self._process.wait()
        self._connection.close()


def import_packages(names: Sequence[str], run: Run, target: Target) -> str:
    for name in names:
        with contextlib.suppress(Exception):  # the step imports it again, and reports the error
            importlib.import_module(name)
    return "ready"


def serve(descriptor: int) -> None:
    """The worker process: do each piece of work that arrives, and send its outcome back."""
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    run: Run = connection.recv()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("voxkern.tuning").setLevel(logging.DEBUG)  # names a config that crashes the process
    _share_graph_caches()
    with chosen_target(run.clock) as target, contextlib.suppress(EOFError):
        while work := connection.recv():
            try:
                outcome = Outcome("done", work(run, target))
            except Exception as error:
                traceback.print_exc()
                outcome = Outcome("failed", f"{type(error).__name__}: {error}".splitlines()[0][:300])
            connection.send(outcome)


def _share_graph_caches() -> None:
    """Give jobs and steps the same settings, since these are in the keys of torch.compile's disk caches."""
    import torch._functorch.config
    import torch._inductor.compile_fx

    # Otherwise a job would hold a model's activations on the GPU while it compiles the backward graph.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    # Otherwise stock torch's keys would change as soon as a process had traced one of voxkern's ops.
    compile_cache.add_source_to_keys()
