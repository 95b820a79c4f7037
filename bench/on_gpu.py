"""Check, tune, benchmark and report on this GPU, within a time budget. Run it again to continue.

It needs no install and no network. Exit codes: 0 all done, 1 a step failed, 2 bad input, 3 no GPU,
4 out of time with steps left.
"""

import time

_STARTED = time.time()  # the budget covers the imports too

import argparse
import contextlib
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path

from bench import journal as files
from bench.journal import Journal
from bench.report import table, write_report
from bench.suite_run import load
from bench.worker import chosen_steps, chosen_target, work
from voxkern._errors import ArgumentError
from voxkern.cli.output import Exit
from voxkern.tuning import store
from voxkern.workloads.conv import LAYOUTS

_LOG_NAME = "log.txt"
_REPORT_SECONDS = 15.0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.on_gpu", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="for the results: six files at most")
    add(
        "--budget",
        type=float,
        default=480,
        metavar="SECONDS",
        help="for this whole call (default: %(default)s)",
    )
    add(
        "--resume", type=Path, metavar="FOLDER", help="the last call's results, if they are not in the folder"
    )
    add("--retry", action="store_true", help="run the steps that failed again")
    add(
        "--workload",
        action="append",
        help="a workload or a group; may be repeated (default: all, and a whole U-Net)",
    )
    add("--shapes", type=Path, help="a JSON file of layers, in place of the built-in ones")
    add("--layout", action="append", choices=list(LAYOUTS), help="(default: both)")
    add(
        "--step-limit",
        type=float,
        default=240,
        metavar="SECONDS",
        help="a step that takes longer has hung (default: %(default)s)",
    )
    add(
        "--rehearse",
        metavar="MODULE:CLOCK",
        help="use the interpreter, and this function for every time in us",
    )
    return parser


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    folder = arguments.folder = arguments.folder.resolve()
    with chosen_target(arguments) as target:
        if target is None:
            print(
                "There is no GPU that the kernels run on. `make bench` times the CPU path.", file=sys.stderr
            )
            return Exit.UNAVAILABLE
        try:
            names = list(chosen_steps(arguments, target))
            tuning_name = store.file_name(target.gpu)
            _open_folder(folder, arguments.resume, tuning_name, arguments.retry)
        except (ArgumentError, OSError) as error:
            parser.error(str(error))

    deadline = _STARTED + arguments.budget - min(_REPORT_SECONDS, arguments.budget / 4)
    while time.time() < deadline and any(map(Journal(folder).is_pending, names)):
        before = Journal(folder).steps
        _supervise(arguments, deadline)
        if Journal(folder).steps == before and time.time() < deadline:
            print(f"The worker could not start: see {folder / _LOG_NAME}", file=sys.stderr)
            return Exit.FAILED
    for name in (tuning_name, files.FILE_NAME, files.BENCHMARKS_NAME):
        for suffix in ".lock", ".tmp":
            (folder / name).with_suffix(suffix).unlink(missing_ok=True)
    return _finish(folder, names)


def _open_folder(folder: Path, resume: Path | None, tuning_name: str, retry: bool) -> None:
    source = folder if resume is None else resume.resolve()
    if resume is not None and not (source / files.FILE_NAME).exists():
        raise ArgumentError(f"{resume} has no {files.FILE_NAME}, so there is nothing to resume")
    carried = files.FILE_NAME, files.BENCHMARKS_NAME, _LOG_NAME, tuning_name
    if source != folder and any((folder / name).exists() for name in carried):
        raise ArgumentError(f"{folder} has results of its own, which --resume would overwrite")
    try:
        machine = Journal(source).machine
    except (ValueError, KeyError, TypeError) as error:
        raise ArgumentError(f"{source / files.FILE_NAME} is damaged ({error!r})") from error
    if machine not in (None, tuning_name):
        raise ArgumentError(f"{source} holds {machine}, and this GPU's is {tuning_name}: start a new folder")

    folder.mkdir(parents=True, exist_ok=True)
    for name in carried:
        if source != folder and (source / name).exists():
            shutil.copyfile(source / name, folder / name)  # not its mode, which may be read-only
    journal = Journal(folder)
    journal.machine = tuning_name
    for name in journal.with_status("failed") if retry else []:
        del journal.steps[name]
    journal.save()


def _supervise(arguments: argparse.Namespace, deadline: float) -> None:
    """Run one worker until it ends, hangs or runs out of time, and account for the step that it was in."""
    folder = arguments.folder
    for name in (journal := Journal(folder)).with_status("running"):  # an earlier call was killed
        journal.note(name, "interrupted")
    shown = {name for name in journal.steps if not journal.is_pending(name)}
    worker = multiprocessing.get_context("spawn").Process(
        target=work, args=(arguments, folder / _LOG_NAME, deadline)
    )
    worker.start()
    hung = False
    try:
        while worker.is_alive() and time.time() < deadline and not hung:
            worker.join(0.25)
            journal = Journal(folder)
            _show_finished(journal, shown)
            hung = any(
                journal.seconds_spent(name) > arguments.step_limit for name in journal.with_status("running")
            )
        crashed = not worker.is_alive()
    finally:
        assert worker.pid is not None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.kill()  # in case it had no group yet
        worker.join()

    journal = Journal(folder)
    for name in journal.with_status("running"):
        if crashed:
            journal.note(name, "failed", found=f"crashed its process (exit code {worker.exitcode})")
        elif hung:
            journal.note(name, "failed", found=f"hung for over {arguments.step_limit:g} s")
        else:
            journal.note(name, "interrupted", spent=journal.seconds_spent(name))
    _show_finished(journal, shown)


def _show_finished(journal: Journal, shown: set[str]) -> None:
    for name, step in journal.steps.items():
        if name not in shown and not journal.is_pending(name):
            shown.add(name)
            print(f"[{time.time() - _STARTED:4.0f} s] {name}: {step['status']}: {step['found']}", flush=True)


def _finish(folder: Path, names: list[str]) -> int:
    journal, report = Journal(folder), folder / "report.md"
    failed, left = journal.with_status("failed"), list(filter(journal.is_pending, names))
    summary = f"{len(journal.with_status('done'))} steps done, {len(failed)} failed, {len(left)} left."
    if (folder / files.BENCHMARKS_NAME).exists():
        text = write_report(load(folder / files.BENCHMARKS_NAME), folder).read_text(encoding="utf-8")
    else:
        text = "# voxkern benchmarks\n\nNo row has been benchmarked yet.\n"
    finished = [
        name
        for name in failed + journal.with_status("done")
        if name in failed or not name.startswith("bench")
    ]
    steps = table(
        ["Step", "Status", "Found"],
        ([name, journal.steps[name]["status"], journal.steps[name]["found"]] for name in finished),
    )
    report.write_text(f"{text}\n## Checks and tuning\n\n{summary}\n\n{steps}\n", encoding="utf-8")
    print(f"{summary} See {report}")
    return Exit.FAILED if failed else Exit.OUT_OF_TIME if left else 0


if __name__ == "__main__":
    sys.exit(main())
