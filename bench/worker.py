"""Runs the pending steps, in a process of its own, since a bad kernel can take one down."""

import argparse
import contextlib
import logging
import os
import pkgutil
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from bench.journal import Journal
from bench.steps import plan
from voxkern.runtime import dispatch
from voxkern.runtime.device import Target
from voxkern.workloads import catalogue
from voxkern.workloads.conv import LAYOUTS


@contextlib.contextmanager
def chosen_target(arguments: argparse.Namespace) -> Iterator[Target | None]:
    if arguments.rehearse:
        from voxkern.testing._rehearsal import rehearse

        with rehearse(pkgutil.resolve_name(arguments.rehearse)) as target:
            yield target
    else:
        yield dispatch.current_target()


def chosen_steps(arguments: argparse.Namespace, target: Target) -> dict[str, Callable[[], str]]:
    known = catalogue.from_file(arguments.shapes) if arguments.shapes else catalogue.built_in()
    workloads = catalogue.select(known, arguments.workload or ["all"])
    # A rehearsal's stand-in would not reach the model's process, and could not run that size.
    whole_model = not (arguments.workload or arguments.shapes or arguments.rehearse)
    layouts = arguments.layout or list(LAYOUTS)
    return plan(workloads, layouts, arguments.shapes, target, arguments.folder, whole_model)


def work(arguments: argparse.Namespace, log: Path, deadline: float) -> None:
    """Ends at the first failure, which may have left the CUDA context unusable."""
    os.setpgid(0, 0)  # so that one kill also ends its compilers
    with log.open("a") as file:
        for stream in 1, 2:
            os.dup2(file.fileno(), stream)
    os.environ["VOXKERN_CACHE_DIR"] = str(arguments.folder)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("voxkern.tuning").setLevel(logging.DEBUG)  # every candidate's time

    journal = Journal(arguments.folder)
    with chosen_target(arguments) as target:
        assert target is not None
        for name, step in chosen_steps(arguments, target).items():
            if not journal.is_pending(name) or time.time() > deadline:
                continue
            print(f"=== {name}", flush=True)
            journal.note(name, "running", started=time.time())
            try:
                journal.note(name, "done", found=step())
            except Exception as error:
                traceback.print_exc()
                journal.note(name, "failed", found=f"{type(error).__name__}: {error}".splitlines()[0][:300])
                return
