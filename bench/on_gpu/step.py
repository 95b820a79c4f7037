"""The units of the GPU command's work, and the settings that its processes share."""

import contextlib
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from voxkern.runtime import dispatch
from voxkern.runtime.device import Target

CHECKOUT = Path(__file__).parents[2]
LOG_NAME = "log.txt"


class Run(NamedTuple):
    """One call of the command."""

    folder: Path  # for the results
    scratch: Path  # is deleted when the call ends
    commit: str
    clock: str | None  # a rehearsal's, as MODULE:FUNCTION

    @property
    def gpu_lock(self) -> Path:
        return self.scratch / "gpu.lock"


# It is pickled and called in a worker process. It returns a line about what it found, or raises.
Work: TypeAlias = Callable[[Run, Target], str]


class Job(NamedTuple):
    """Fills the compilers' disk caches, beside other jobs. If it fails, its step compiles what is missing."""

    name: str
    work: Work


class Step(NamedTuple):
    """Measures or checks something, with the GPU and the cores to itself."""

    name: str
    work: Work
    jobs: Sequence[Job] = ()
    packages: Sequence[str] = ()  # optional ones, without which it is skipped
    needs_own_process: bool = False


class StepFailedError(Exception):
    pass


@contextlib.contextmanager
def chosen_target(clock: str | None) -> Iterator[Target | None]:
    if clock:
        from voxkern.testing._rehearsal import rehearse

        with rehearse(pkgutil.resolve_name(clock)) as target:
            yield target
    else:
        yield dispatch.current_target()
