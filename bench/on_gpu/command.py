"""The options and exit codes of the GPU command."""

import argparse
import pkgutil
import sys
import tempfile
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import bench.on_gpu
from bench.on_gpu import results, rows
from bench.on_gpu.folder import open_folder, remove_leftovers, report
from bench.on_gpu.journal import Journal
from bench.on_gpu.merge import merge_folder
from bench.on_gpu.plan import KEY_STAGES, plan
from bench.on_gpu.step import Run, Step, chosen_target
from bench.on_gpu.supervisor import Limits, WorkerError, supervise
from voxkern._errors import ArgumentError
from voxkern.cli.output import Exit
from voxkern.runtime.compiling import usable_cores
from voxkern.runtime.device import Gpu
from voxkern.workloads import catalogue
from voxkern.workloads.conv import LAYOUTS

_REPORT_SECONDS = 15.0


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.on_gpu", description=bench.on_gpu.__doc__)
    add, default = parser.add_argument, "(default: %(default)s)"
    add("folder", type=Path, help="for the results: seven files at most")
    add("--budget", type=float, default=560, metavar="SECONDS", help=f"for this whole call {default}")
    add("--resume", type=Path, metavar="FOLDER", help="the last call's results, if they are elsewhere")
    add("--retry", action="store_true", help="run the steps that failed again")
    add("--only", action="append", metavar="PATTERN", help="'key', a stage, or steps, as in 'model wan*'")
    add("--workload", action="append", help="a workload or a group (default: all, and the models)")
    add("--shapes", type=Path, help="a JSON file of layers, in place of the built-in rows")
    add("--models", metavar="MODULE:ROWS", help="a list of ModelRow, in place of the built-in models")
    add("--layout", action="append", choices=list(LAYOUTS), help="(default: both)")
    add("--step-limit", type=float, default=400, metavar="SECONDS", help=f"a longer step has hung {default}")
    add("--jobs", type=int, default=usable_cores(), help=f"compile jobs at once {default}")
    add("--commit", help="the name of this source in the results (default: git's, or else a digest)")
    add("--rehearse", metavar="MODULE:CLOCK", help="use the interpreter, and this function for times in us")
    return parser


def chosen_steps(arguments: argparse.Namespace, gpu: Gpu) -> list[Step]:
    shapes = arguments.shapes and arguments.shapes.resolve()
    known = catalogue.from_file(shapes) if shapes else catalogue.built_in()
    workloads = catalogue.select(known, arguments.workload or ["all"])
    # The interpreter could not run the built-in models at their size.
    models = (
        [] if arguments.workload or shapes or arguments.rehearse else [*rows.HEADLINE, *rows.OTHER_MODELS]
    )
    if arguments.models:
        try:
            models = [rows.ModelRow(*row) for row in pkgutil.resolve_name(arguments.models)]
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            raise ArgumentError(f"--models must name a list of ModelRow, but {error}") from error
    stages = plan(models, workloads, arguments.layout or list(LAYOUTS), shapes, gpu)

    def matching(pattern: str) -> set[str]:
        whole = KEY_STAGES if pattern == "key" else [pattern]
        named = ((stage, step.name) for stage, steps in stages.items() for step in steps)
        if found := {name for stage, name in named if stage in whole or fnmatchcase(name, pattern)}:
            return found
        raise ArgumentError(f"--only {pattern!r} matches no step. The stages are {', '.join(stages)}")

    names = set().union(*map(matching, arguments.only or ["*"]))
    return list(
        {step.name: step for steps in stages.values() for step in steps if step.name in names}.values()
    )


def main(command_line: Sequence[str], started: float) -> int:
    parser = make_parser()
    arguments = parser.parse_args(command_line)
    folder = arguments.folder.resolve()
    if arguments.jobs < 1:
        parser.error(f"--jobs must be at least 1, but is {arguments.jobs}")
    with chosen_target(arguments.rehearse) as target:
        if target is None:
            print("There is no GPU that the kernels run on. `make bench` times a CPU.", file=sys.stderr)
            return Exit.UNAVAILABLE
        try:
            steps = chosen_steps(arguments, target.gpu)
            is_publishable = not (arguments.rehearse or arguments.shapes or arguments.models)
            open_folder(folder, arguments.resume, target.gpu, arguments.retry, is_publishable)
        except (ArgumentError, OSError) as error:
            parser.error(str(error))

    deadline = started + arguments.budget - min(_REPORT_SECONDS, arguments.budget / 4)
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            run = Run(folder, Path(scratch), arguments.commit or results.current_commit(), arguments.rehearse)
            supervise(steps, run, Limits(started, deadline, arguments.step_limit, arguments.jobs))
    except WorkerError as error:
        print(error, file=sys.stderr)
        return Exit.FAILED
    finally:
        remove_leftovers(folder, target.gpu)
    return _finish(folder, steps)


def _finish(folder: Path, steps: Sequence[Step]) -> int:
    journal = Journal(folder)
    skipped = journal.with_status("skipped")
    left = [step.name for step in steps if journal.is_pending(step.name) and step.name not in skipped]
    print(report(folder, left))
    try:
        print(merge_folder(folder))
    except (ValueError, OSError) as error:  # the checkout may be read-only
        print(f"bench/results is unchanged: {error}")
    return Exit.FAILED if journal.with_status("failed") else Exit.OUT_OF_TIME if left else 0
