"""The one command for a GPU: its parts, and rehearsals of the whole."""

import json
import math
import os
import re
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from bench import suite_run
from bench.on_gpu import command, layers, models, pool, results, rows, supervisor
from bench.on_gpu.folder import open_folder
from bench.on_gpu.journal import Journal
from bench.on_gpu.merge import merge_folder
from bench.on_gpu.precompile import sharing_gpu
from bench.on_gpu.step import Job, Run, Step
from bench.on_gpu.worker import Outcome
from tests.harness import DEVICE, python
from tests.tools import rehearsal
from voxkern.cli.bench.variants import Result, Variant, variants_for
from voxkern.runtime.device import Gpu
from voxkern.testing._rehearsal import GPU, rehearse
from voxkern.workloads.checks import standard_checks

H100 = Gpu("NVIDIA H100 80GB HBM3", "sm_90", 132, GPU.shared_memory)
CLOCK = "tests.tuning.harness:constant_clock"


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path, tmp_path, "abc1234", CLOCK)


@pytest.fixture(autouse=True)
def committed(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "COMMITTED", tmp_path / "committed")
    return tmp_path / "committed" / "nvidia-h100-80gb-hbm3.json"


def step_names(*options):
    return [
        step.name for step in command.chosen_steps(command.make_parser().parse_args([".", *options]), GPU)
    ]


def test_the_key_rows_come_first_and_every_check_follows():
    names = step_names()
    key = names[: names.index("model resnet18-train") + 1]
    measured = [name.split()[1] for name in key if name.startswith(("model", "bench"))]
    assert measured == ["nnunet-train", "wan-decode", *rows.LAYERS, *(row.name for row in rows.OTHER_MODELS)]
    assert (len(measured), key[0].split()[0]) == (21, "check")
    assert key.index("tune wan-96 channels_last forward") + 1 == key.index("bench wan-96 channels_last")
    later = {"tune wan-decode part 1", "bench nnunet-32 contiguous", "bench max-pool channels_last"}
    assert later | {f"check {check.name}" for check in standard_checks()} <= set(names)


def test_options_choose_the_steps():
    names = step_names("--workload=max-pool", "--layout=contiguous", "--only=key")
    assert [name.split()[0] for name in names] == [*["check"] * 4, "tune", "tune", "bench"]
    assert step_names("--workload=wan-96", "--only=bench*last") == ["bench wan-96 channels_last"]
    with pytest.raises(ValueError, match="The stages are first-checks, headline"):
        step_names("--workload=wan-96", "--only=model*")
    with pytest.raises(ValueError, match="--models must name a list of ModelRow"):
        step_names("--models=math:pi")


def test_resuming_overwrites_nothing_and_keeps_to_one_gpu(tmp_path):
    last, new = tmp_path / "last", tmp_path / "new"
    open_folder(last, None, GPU, False, True)
    with pytest.raises(ValueError, match="start a new folder"):
        open_folder(new, last, H100, False, True)
    new.mkdir()
    (new / "rehearsal.json").write_text("measurements")
    with pytest.raises(ValueError, match="would overwrite"):
        open_folder(new, last, GPU, False, True)


def test_interrupted_tries_count_towards_a_steps_limit(tmp_path):
    Journal(tmp_path).note("step", "interrupted", spent=100)
    Journal(tmp_path).note("step", "running", started=1000)
    with mock.patch.object(time, "time", return_value=1050):
        assert Journal(tmp_path).seconds_spent("step") == 150


@pytest.fixture
def workers(monkeypatch):
    """Stand-ins for the steps' processes. A step's work is its outcome, or None if it never ends."""
    made = []

    def make(run):
        worker = mock.Mock()

        def outcome(wait_seconds=0):
            (work,) = worker.send.call_args.args
            return Outcome("done", "ready") if callable(work) else work

        worker.outcome = outcome
        made.append(worker)
        return worker

    monkeypatch.setattr(supervisor, "Worker", make)
    monkeypatch.setattr(pool, "_POLL_SECONDS", 0)
    return made


def test_a_model_and_a_failure_each_end_their_process(run, workers):
    done, failed = Outcome("done", ""), Outcome("failed", "")
    steps = [Step("a", done), Step("b", done), Step("model", done, needs_own_process=True)]
    steps += [Step("c", failed), Step("absent", done, packages=["a_missing_package.nets"]), Step("d", done)]
    supervisor.supervise(steps, run, supervisor.Limits(0, math.inf, 400, 1))
    assert [worker.send.call_count - 1 for worker in workers] == [2, 1, 1, 1]  # the first is its imports
    assert all(worker.close.called for worker in workers)
    journal = Journal(run.folder)
    assert (journal.steps["absent"]["found"], journal.is_pending("absent")) == (
        "it needs a_missing_package",
        True,
    )


def test_a_step_that_outlasts_the_budget_is_killed_and_left_for_the_next_call(run, workers):
    def clock():
        return 20 if "step" in Journal(run.folder).steps else 0

    with mock.patch.object(time, "time", clock):
        supervisor.supervise([Step("step", None), Step("next", None)], run, supervisor.Limits(0, 10, 400, 1))
    assert all(worker.close.called for worker in workers)
    assert Journal(run.folder).with_status("interrupted") == list(Journal(run.folder).steps) == ["step"]


def test_a_worker_that_cannot_start_fails_no_step(run, monkeypatch):
    worker = mock.Mock(**{"outcome.return_value": Outcome("failed", "crashed its process")})
    monkeypatch.setattr(supervisor, "Worker", lambda _: worker)
    with pytest.raises(supervisor.WorkerError, match="could not start"):
        supervisor.supervise([Step("step", None)], run, supervisor.Limits(0, math.inf, 400, 1))
    assert Journal(run.folder).steps == {}


@pytest.mark.sweep
def test_later_jobs_are_suspended_during_a_step_and_a_crashed_job_is_harmless(run):
    steps = [Step("first", rehearsal.state_of_endless_job, [Job("crashing", rehearsal.crashing_job)])]
    jobs = pool.CompilePool(run, [*steps[0].jobs, Job("endless", rehearsal.endless_job)], 2, 900)
    with mock.patch.object(supervisor, "CompilePool", return_value=jobs):
        supervisor.supervise(steps, run, supervisor.Limits(0, math.inf, 900, 2))
    pid, state = Journal(run.folder).steps["first"]["found"].split()
    assert (state, Path("/proc", pid).exists()) == ("T", False)
    log = (run.folder / "log.txt").read_text()
    assert "Fatal Python error: Aborted" in log
    assert "compile crashing: failed" in log


@pytest.mark.versions
def test_a_job_locks_the_gpu_except_while_it_compiles_and_times_no_config(run, monkeypatch):
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def backend(graph, _):
        seen.append(("compiling", pool.is_locked(run.gpu_lock)))
        seen.append(("benchmarking", benchmarker.benchmark_gpu()))
        return lambda *inputs: seen.append(("running", pool.is_locked(run.gpu_lock))) or graph(*inputs)

    monkeypatch.setattr(benchmarker, "benchmark_gpu", lambda: pool.is_locked(run.gpu_lock))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    seen, autotuner = [], mock.Mock(launchers=["first", "second"])
    with rehearse(lambda _: 50.0) as target, sharing_gpu(run, target):
        torch.compile(lambda volume: volume + 1, backend=backend)(torch.ones(2))
        CachingAutotuner.autotune_to_one_config(autotuner)
        assert not torch.backends.cudnn.benchmark
    assert seen == [("compiling", False), ("benchmarking", True), ("running", True)]
    assert (autotuner.launchers, autotuner.mock_calls, pool.is_locked(run.gpu_lock)) == (["first"], [], False)


@pytest.mark.parametrize(
    ("peers", "ours", "timed"),
    [
        ((0.01, 0.01), 0.04, 5),
        ((0.01, 0.01), 0.1, 4),
        ((0.06, 0.07), 0.1, 5),
        ((0.9, 0.01), 0.1, 3),
        ((0.9, 0.9), 0.9, 2),
        ((math.nan, 0.01), math.nan, 3),
    ],
)
def test_a_models_wrong_variant_has_no_time(peers, ours, timed):
    differences = [{}, *({"outputs": difference} for difference in (*peers, 0, ours))]
    measured = {
        variant: Result([0.002], 1.0, 10**9, found)
        for variant, found in zip(variants_for(train=True), differences, strict=True)
    }
    row = models.figures(measured, rounds=1)
    assert list(row["ms"].values()) == [2] * timed
    assert set(row["errors"]) == set(measured) - set(row["ms"])


@pytest.mark.sweep
def test_wans_row_compiles_only_the_decoder_and_lists_its_passes(monkeypatch):
    pytest.importorskip("diffusers")
    monkeypatch.setattr(torch, "compile", compiler := mock.Mock(side_effect=lambda function, **_: function))
    row = rows.HEADLINE[1]._replace(make=lambda: rows.WanDecode(is_small=True), shape=(1, 4, 2, 2, 3))
    with rehearse(lambda _: 50.0) as target:
        assert not models.list_passes(row._replace(dtype=torch.float32), Variant.compiled, target)
        assert models.list_passes(row._replace(dtype=torch.float32), Variant.patched, target)
        assert models.list_passes(row._replace(dtype=torch.float32), Variant.fused, target)
    (call,) = compiler.call_args_list
    assert type(call.args[0].__self__).__name__ == "WanDecoder3d"


def test_a_layers_wrong_variant_has_no_time():
    right = {"agrees": True, "seconds": 0.002, "graph_seconds": None, "peak_bytes": 0}
    variants = {"torch": right, "torch-diagonal": right, "voxkern": right | {"agrees": False}}
    row = layers.figures(suite_run.Row("a", "b", "channels_last", variants))
    assert (row["ms"], list(row["errors"])) == ({"eager": 2, "diagonal-sum": 2}, ["voxkern"])


def test_a_merge_replaces_the_measured_rows_and_keeps_the_rest(run, committed, monkeypatch):
    old = {"commit": "old", "ms": {"eager": 1, "gone": 1}}
    committed.parent.mkdir()
    committed.write_text(
        json.dumps({"gpu": H100.name, "layers": dict.fromkeys(["new", "tuned", "kept"], old)})
    )
    open_folder(run.folder, None, H100, False, True)
    with mock.patch.object(results.subprocess, "run", side_effect=FileNotFoundError):
        run = run._replace(commit=results.current_commit())
    for name, figures in ("new", {"ms": {"eager": 2}}), ("tuned", {"passes": {}}):
        with results.editing_row(run, H100, "layers", name) as row:
            row |= figures
    monkeypatch.setattr(results, "current_commit", lambda: "abc1234")
    assert "bench.publish" in merge_folder(run.folder)
    new, *kept = json.loads(committed.read_text())["layers"].values()
    assert (new["ms"], new["commit"], kept) == ({"eager": 2}, "abc1234", [old, old])


def test_a_folder_that_ever_had_other_rows_is_not_merged(tmp_path, committed):
    for is_publishable in True, False, True:
        open_folder(tmp_path, None, H100, False, is_publishable)
    with pytest.raises(ValueError, match="not from a run of the built-in rows"):
        merge_folder(tmp_path)
    assert not committed.exists()


@pytest.mark.sweep
@pytest.mark.skipif(DEVICE == "cuda", reason="needs a machine without a GPU")
def test_without_a_gpu(tmp_path):
    finished = python("-m", "bench.on_gpu", tmp_path / "out")
    assert (finished.returncode, "no GPU" in finished.stderr) == (3, True)
    assert not (tmp_path / "out").exists()


def rehearse_command(folder, *options, clock=CLOCK):
    limits = "--budget=1500", "--step-limit=1000", "--jobs=2"
    finished = python(
        "-m", "bench.on_gpu", folder, "--layout=channels_last", f"--rehearse={clock}", *limits, *options
    )
    assert "bench/results is unchanged" in finished.stdout, finished.stderr
    return finished.returncode, Journal(folder).steps


@pytest.mark.sweep
def test_a_rehearsal_of_a_layer_with_a_crash_and_a_hang(tmp_path, monkeypatch):
    row = {"name": "tiny", "input": [1, 8, 2, 4, 4], "out_channels": 8, "kernel": 1}
    (tmp_path / "shapes.json").write_text(json.dumps([row]))
    first, second = tmp_path / "first", tmp_path / "second"
    options = f"--shapes={tmp_path}/shapes.json", "--only=key", "--only=check trials"
    monkeypatch.setenv("CLOCK_MARKS", str(tmp_path))

    assert rehearse_command(first, *options, "--budget=0") == (4, {})
    code, earlier = rehearse_command(first, *options, clock="tests.tools.rehearsal:faulty_clock")
    failures = [step["found"].split()[0] for step in earlier.values() if step["status"] != "done"]
    assert (code, failures) == (1, ["crashed", "hung"]), (first / "log.txt").read_text()
    assert "crashed its process" in (first / "report.md").read_text()
    assert [name.split()[0] for name in earlier] == ["check"] * 4 + ["tune"] * 4 + ["bench", "check"]

    for file in first.iterdir():
        file.chmod(0o444)
    code, later = rehearse_command(second, *options, "--resume", first, "--retry")
    assert (code, {step["status"] for step in later.values()}) == (0, {"done"})
    assert all(later[name] == step for name, step in earlier.items() if step["status"] == "done")
    assert sorted(os.listdir(second)) == [
        *("benchmarks.json", "journal.json", "log.txt", "rehearsal.json", "rehearsal.sm_90.132sm.json"),
        *("report.md", "report.png"),
    ]
    assert ": failed in" not in (second / "log.txt").read_text()
    assert "no time here was measured" in (second / "report.md").read_text()
    row = json.loads((second / "rehearsal.json").read_text())["layers"]["tiny train"]
    assert row["ms"] == dict.fromkeys(["eager", "compiled", "diagonal-sum", "voxkern"], 0.05)
    assert len(row["passes"]) == 4
    for tuned in row["passes"].values():
        assert {"algorithm": tuned["algorithm"], "config": tuned["config"], "us": 50} in tuned["candidates"]


@pytest.mark.sweep
def test_a_rehearsal_of_models_with_a_missing_package(tmp_path, monkeypatch):
    folder, options = tmp_path / "out", ["--models=tests.tools.rehearsal:MODELS", "--workload=wan-96"]
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    code, steps = rehearse_command(folder, *options, "--only=headline", "--only=tune tiny-train part 1")
    log = (folder / "log.txt").read_text()
    assert (code, steps["model absent-train"]["status"], ": failed in" in log) == (0, "skipped", False), log
    saved = json.loads((folder / "rehearsal.json").read_text())
    row = saved["models"]["tiny-train"]
    assert list(row["ms"]) == list(row["peak_gb"]) == list(row["first_step_s"]) == variants_for(train=True)
    assert (len(row["kernels"]), set(row["kernels"]["voxkern"][0])) == (2, {"name", "ms", "launches"})
    assert sorted(row["convolution_share"].values()) == [0, row["convolution_share"]["voxkern"]] == [0, 1]
    assert row["graph_cache_misses"] == 0  # the jobs compiled exactly what the step looks up
    (tuned,) = saved["model_passes"]["tiny-train"]["passes"].values()
    assert tuned["candidates"]

    (tmp_path / "a_missing_package.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    code, steps = rehearse_command(folder, *options, "--only=headline")
    assert (code, steps["model absent-train"]["status"]) == (0, "done")


@pytest.mark.sweep
def test_the_estimate_counts_a_models_kernels_and_graphs():
    options = "--models=tests.tools.rehearsal:MODELS", "--workload=wan-96", "--only=headline"
    finished = python("-m", "bench.on_gpu.estimate", *options, "--sample-every=4")
    assert "for want of a package: model absent-train" in finished.stdout, finished.stderr
    (kernels,) = re.findall(r"\| model tiny-train \| (\d+) \| 3 \|", finished.stdout)
    assert f"\n{int(kernels) // 4} sampled kernels" in finished.stdout
    assert int(kernels) >= 4
