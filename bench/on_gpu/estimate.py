"""Count what `bench.on_gpu` compiles from a cold cache, and estimate how long it takes. It needs no GPU.

Other options are those of `bench.on_gpu`, such as `--only`. The default is the key rows.
"""

import argparse
import heapq
import statistics
from collections.abc import Sequence

from bench.on_gpu.command import chosen_steps, make_parser
from bench.on_gpu.counting import Count, counter
from bench.on_gpu.step import Step
from bench.on_gpu.supervisor import missing_packages
from bench.report import table
from voxkern._errors import ArgumentError
from voxkern.testing import _GPUS

# These are assumptions, in seconds. A real run's log and journal have the times to replace them with.
_PROCESS = 8  # imports, and starting CUDA
_LAYER_GRAPH = 10  # Inductor, for one layer
_CHECK = 1
_TUNED_PASS, _CANDIDATE = 1.5, 0.05  # the reference and cuDNN's search; a check and a timing
_BENCHMARK = 6  # of a layer row
_MODEL_ROUNDS, _VIDEO_ROUNDS = 10, 70  # every variant's steps, and two profiles
_MODEL_PASS = 0.1  # a trial, or cuDNN's search in one memory format
# As multiples of a model's tracing time: a cold compilation, and a cached one with Inductor's autotuning.
_COLD_TRAINING, _COLD_INFERENCE, _CACHED_TRAINING, _CACHED_INFERENCE = 30, 12, 6, 3


def _job_seconds(step: Step, count: Count, kernel_seconds: float) -> float:
    factor = _COLD_TRAINING if "-train" in step.name else _COLD_INFERENCE
    graphs = factor * count.tracing_seconds or _LAYER_GRAPH * count.graphs
    return _PROCESS + graphs + count.kernels * kernel_seconds


def _step_seconds(step: Step, counts: Sequence[Count], screening_seconds: float) -> float:
    """The time that a step has the machine to itself. A row's candidates count towards its benchmark."""
    calls, tracing = sum(count.calls for count in counts), sum(count.tracing_seconds for count in counts)
    loading = tracing * (_CACHED_TRAINING if "-train" in step.name else _CACHED_INFERENCE)
    candidates = calls * (_CANDIDATE + screening_seconds)
    rounds = _VIDEO_ROUNDS if "decode" in step.name else _MODEL_ROUNDS
    return {
        "check": _CHECK,
        "tune": loading + candidates if tracing else _TUNED_PASS,
        "bench": _BENCHMARK + candidates,
        "model": loading + 2 * calls * _MODEL_PASS + rounds,  # torch has as many passes as we do
    }[step.name.split()[0]]


def estimate(steps: Sequence[Step], counts: dict[str, Count], cores: int) -> str:
    """A table with a line for each run of steps that share their jobs. Each job gets one core."""
    compiles = [seconds for count in counts.values() for seconds in count.compile_seconds]
    screenings = [seconds for count in counts.values() for seconds in count.screening_seconds]
    kernel_seconds, screening_seconds = (statistics.fmean(sample or [0]) for sample in (compiles, screenings))
    free_at, compiled_at, alone = [float(_PROCESS)] * cores, 0.0, 0.0  # the steps' workers start first
    lines: dict[str, list[float]] = {}
    unstarted, title = dict(counts), ""
    for step in steps:
        new = [unstarted.pop(job.name) for job in step.jobs if job.name in unstarted]
        job_seconds = [_job_seconds(step, count, kernel_seconds) for count in new]
        for seconds in job_seconds:
            compiled_at = max(compiled_at, free_at[0] + seconds)
            heapq.heapreplace(free_at, free_at[0] + seconds)
        if new or not title:
            title = step.jobs[0].name if len(step.jobs) == 1 else step.name
            sums = sum(count.kernels for count in new), sum(count.graphs for count in new), sum(job_seconds)
            lines[title] = [*sums, 0, 0]
        own = _step_seconds(step, [counts[job.name] for job in step.jobs], screening_seconds / cores)
        alone += own
        lines[title][-2:] = lines[title][-2] + own, compiled_at + alone
    lines["All"] = [*map(sum, list(zip(*lines.values(), strict=True))[:-1]), compiled_at + alone]
    headings = ["Steps", "Kernels", "Graphs", "Compiling, est. core s", "Alone, est. s", "Done at, est. s"]
    return (
        table(headings, ([name, *(f"{figure:,.0f}" for figure in line)] for name, line in lines.items()))
        + f"\n\n{len(compiles)} sampled kernels took a mean of {kernel_seconds:.2f} processor seconds to "
        f"compile, and {screening_seconds:.2f} to screen. The estimates are for {cores} cores."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.on_gpu.estimate", description=__doc__)
    parser.add_argument("--cores", type=int, default=16, help="(default: %(default)s)")
    parser.add_argument("--sample-every", type=int, default=25, metavar="N", help="(default: %(default)s)")
    arguments, others = parser.parse_known_args()
    if min(arguments.cores, arguments.sample_every) < 1:
        parser.error("--cores and --sample-every must be at least 1")
    selection = make_parser().parse_args(["unused", *others])
    selection.only = selection.only or ["key"]
    try:
        chosen = chosen_steps(selection, _GPUS["sm_90"])
    except ArgumentError as error:
        parser.error(str(error))
    if skipped := [step.name for step in chosen if missing_packages(step)]:
        print(f"Left out, for want of a package: {', '.join(skipped)}")
    steps, counts = [step for step in chosen if step.name not in skipped], {}
    with counter(arguments.sample_every) as count_job:
        for job in {job.name: job for step in steps for job in step.jobs}.values():
            count = counts[job.name] = count_job(job)
            tracing = f", traced in {count.tracing_seconds:.1f} s" * bool(count.tracing_seconds)
            print(f"{job.name}: {count.kernels} kernels, {count.graphs} graphs{tracing}", flush=True)
    print(f"\n{estimate(steps, counts, arguments.cores)}")


if __name__ == "__main__":
    main()
