"""The folder that a run's results go to: how it is opened or resumed, and its report."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from bench.on_gpu import results
from bench.on_gpu.journal import BENCHMARKS_NAME, FILE_NAME, Journal
from bench.on_gpu.step import LOG_NAME
from bench.report import table, write_report
from bench.suite_run import load
from voxkern._errors import ArgumentError
from voxkern.runtime.device import Gpu
from voxkern.tuning import store


def _carried(gpu: Gpu) -> list[str]:
    return [FILE_NAME, BENCHMARKS_NAME, LOG_NAME, store.file_name(gpu), results.file_name(gpu)]


def open_folder(folder: Path, resume: Path | None, gpu: Gpu, retry: bool, is_publishable: bool) -> None:
    """A folder is publishable while all its calls have run built-in rows on a real GPU."""
    source, tuning_name = folder if resume is None else resume.resolve(), store.file_name(gpu)
    if resume is not None and not (source / FILE_NAME).exists():
        raise ArgumentError(f"{resume} has no {FILE_NAME}, so there is nothing to resume")
    if source != folder and any((folder / name).exists() for name in _carried(gpu)):
        raise ArgumentError(f"{folder} has results of its own, which --resume would overwrite")
    try:
        machine = Journal(source).machine
    except (ValueError, KeyError, TypeError) as error:
        raise ArgumentError(f"{source / FILE_NAME} is damaged ({error!r})") from error
    if machine not in (None, tuning_name):
        raise ArgumentError(f"{source} holds {machine}, and this GPU's is {tuning_name}: start a new folder")

    folder.mkdir(parents=True, exist_ok=True)
    for name in _carried(gpu):
        if source != folder and (source / name).exists():
            shutil.copyfile(source / name, folder / name)  # not its mode, which may be read-only
    journal = Journal(folder)
    stays_publishable = is_publishable and (machine is None or journal.results_name)
    journal.machine, journal.results_name = tuning_name, results.file_name(gpu) if stays_publishable else None
    for name in journal.with_status("failed") if retry else []:
        del journal.steps[name]
    journal.save()


def remove_leftovers(folder: Path, gpu: Gpu) -> None:
    """Leave only the results, since a remote machine may return few files."""
    shutil.rmtree(folder / "trials", ignore_errors=True)
    for name in _carried(gpu):
        for suffix in ".lock", ".tmp":
            (folder / name).with_suffix(suffix).unlink(missing_ok=True)


def report(folder: Path, left: Sequence[str]) -> str:
    """Write report.md, and return its summary line."""
    journal, path = Journal(folder), folder / "report.md"
    failed, skipped, done = map(journal.with_status, ("failed", "skipped", "done"))
    summary = f"{len(done)} steps done, {len(failed)} failed, {len(skipped)} skipped, {len(left)} left."
    if (folder / BENCHMARKS_NAME).exists():
        text = write_report(load(folder / BENCHMARKS_NAME), folder).read_text(encoding="utf-8")
    else:
        text = "# voxkern benchmarks\n\nNo layer has been benchmarked yet.\n"
    shown = [*failed, *skipped, *(name for name in done if not name.startswith("bench"))]
    steps = table(
        ["Step", "Status", "Found"],
        ([name, journal.steps[name]["status"], journal.steps[name]["found"]] for name in shown),
    )
    path.write_text(f"{text}\n## Models, checks and tuning\n\n{summary}\n\n{steps}\n", encoding="utf-8")
    return f"{summary} See {path}"
