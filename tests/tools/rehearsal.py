"""Small models, planted faults and stand-in jobs, which the GPU command's workers import by name."""

import os
import time
from pathlib import Path

from torch import nn

from bench.on_gpu.journal import Journal
from bench.on_gpu.rows import ModelRow


def tiny():
    return nn.Sequential(nn.Conv3d(8, 8, 1, bias=False), nn.Softplus())


MODELS = [
    ModelRow("tiny-train", tiny, (1, 8, 2, 2, 4), autocast=None, rounds=1),
    ModelRow("absent-train", tiny, (1, 8, 2, 2, 4), ["a_missing_package.nets"], autocast=None, rounds=1),
]


def _hang():
    """As if it had for an hour already, so that no test has to wait."""
    journal = Journal(Path(os.environ["VOXKERN_CACHE_DIR"]))
    (name,) = journal.with_status("running")
    journal.note(name, "running", started=time.time() - 3600)
    time.sleep(3600)


def faulty_clock(run):
    """Crashes its process the first time that it is read, and hangs the second."""
    marks = Path(os.environ["CLOCK_MARKS"])
    for mark, fault in ("crashed", os.abort), ("hung", _hang):
        if not (marks / mark).exists():
            (marks / mark).touch()
            fault()
    return 50.0


def endless_job(run, target):
    (run.scratch / "pid.tmp").write_text(str(os.getpid()))
    (run.scratch / "pid.tmp").rename(run.scratch / "pid")
    time.sleep(3600)


def crashing_job(run, target):
    while not (run.scratch / "pid").exists():
        time.sleep(0.05)
    os.abort()


def state_of_endless_job(run, target):
    pid = (run.scratch / "pid").read_text()
    return f"{pid} {Path('/proc', pid, 'stat').read_text().rpartition(') ')[2][0]}"
