"""The benchmark suite, its report, and a rehearsal of the one command for a GPU."""

import argparse
import contextlib
import json
import multiprocessing
import os
import time
from random import Random
from unittest import mock

import pytest

from bench import cpu_path, on_gpu, report, suite_run
from bench.journal import Journal
from bench.random_layers import draw
from tests.harness import DEVICE, python
from voxkern.workloads.checks import standard_checks

ROW = {"name": "tiny", "input": [1, 8, 2, 4, 4], "out_channels": 8, "kernel": 1}
MACHINE = {
    "kind": "gpu",
    "name": "A GPU",
    "cuda": "13",
    "cudnn": 9,
    "voxkern": "0",
    "torch": "2",
    "triton": "3",
    "python": "3",
}


@pytest.fixture
def shapes(tmp_path):
    (tmp_path / "shapes.json").write_text(json.dumps([ROW]))
    return tmp_path / "shapes.json"


def made_up_run(path, machine, **rows):
    """Each row has the seconds of the four variants. A negative time marks a wrong result."""
    rates = dict.fromkeys(
        ["tflops", "gbps", "ceiling_tflops", "ceiling_gbps", "share_of_ceiling", "peak_bytes"], 1
    )
    facts = {
        "group": "g",
        "layout": "contiguous",
        "input": [1],
        "dtype": "float16",
        "train": True,
        "bound_by": "compute",
    }
    benchmarks = [
        {
            "stats": {"median": abs(seconds)},
            "extra_info": {
                **rates,
                **facts,
                "workload": name,
                "variant": variant,
                "agrees": seconds > 0,
                "graph_seconds": None,
            },
        }
        for name, times in rows.items()
        for variant, seconds in zip(
            ["torch", "torch-compiled", "voxkern", "voxkern-triton"], times, strict=True
        )
    ]
    path.write_text(json.dumps({"machine_info": machine, "benchmarks": benchmarks}))
    return suite_run.load(path)


def test_the_report_shows_losses_and_wrong_results_and_compares_runs(tmp_path):
    run = made_up_run(
        tmp_path / "now.json", MACHINE, win=[8, 4, 1, 1], loss=[1, 3, 1, 4], wrong=[1, -0.1, 1, -0.5]
    )
    earlier = made_up_run(
        tmp_path / "old.json", MACHINE | {"name": "Another"}, win=[8, 4, 2, 0.5], gone=[1, 1, 1, 1]
    )
    text = report.write_report(run, tmp_path, earlier).read_text()
    sections = {section.split("\n")[0]: section for section in text.split("\n## ")}
    assert "| g | contiguous | 3 | 1.00x (2 of 3 rows) | 1.59x |" in sections["Geometric means"]
    assert sections["Losses and wrong results"].splitlines()[4:] == [
        "| wrong contiguous | torch-compiled | **WRONG** |",
        "| wrong contiguous | voxkern-triton | **WRONG** |",
        "| loss contiguous | voxkern-triton | **0.25x, slower** |",
    ]
    for line in (
        "The machines differ",
        "1,000,000.0 | 2.00x |",
        "**0.50x, slower**",
        "| gone contiguous | torch |",
    ):
        assert line in sections["Against the earlier run"]
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("text", ["", "{}", '{"benchmarks": [], "machine_info": {}}'])
def test_the_report_refuses_other_files(text, tmp_path):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(ValueError, match=r"run\.json is not a saved run"):
        suite_run.load(tmp_path / "run.json")


def test_the_random_layers_are_seeded_and_cover_every_rank_pass_and_format():
    rows = [draw(Random(seed)) for seed in range(299)]
    assert rows == [draw(Random(seed)) for seed in range(299)]
    kinds = {(type(row.layer), len(row.layer.input), row.channels_last, bool(row.gradients)) for row in rows}
    assert len(kinds) == (3 * 3 + 1) * 2 * 2  # causal layers have one rank


@pytest.mark.parametrize("full_size", [0.024, 0.026])
def test_the_sweep_fails_a_slow_layer_at_full_size_and_only_reports_smaller_ones(
    full_size, monkeypatch, capsys
):
    times = [[0.03, 0.03], [0.0005, 0.001], [0.02, 0.09], [0.02, full_size]]  # the third is a busy spell
    monkeypatch.setattr(cpu_path, "best_seconds", mock.Mock(side_effect=times))
    monkeypatch.setattr(cpu_path.Row, "steps", lambda _: [])
    with pytest.raises(SystemExit, match="1 of 2 layers") if full_size > 0.025 else contextlib.nullcontext():
        cpu_path.sweep(2)
    assert "| 0 to 1 | 1 | 0.50x | 0.50x | 1 | 0.50 |" in capsys.readouterr().out


def test_resuming_overwrites_nothing_and_keeps_to_one_gpu(tmp_path):
    last, new = tmp_path / "last", tmp_path / "new"
    on_gpu._open_folder(last, None, "a.json", retry=False)
    with pytest.raises(ValueError, match="start a new folder"):
        on_gpu._open_folder(new, last, "b.json", retry=False)
    new.mkdir()
    (new / "a.json").write_text("measurements")
    with pytest.raises(ValueError, match="would overwrite"):
        on_gpu._open_folder(new, last, "a.json", retry=False)


def test_interrupted_tries_count_towards_a_steps_limit(tmp_path):
    Journal(tmp_path).note("step", "interrupted", spent=100)
    Journal(tmp_path).note("step", "running", started=1000)
    with mock.patch.object(time, "time", return_value=1050):
        assert Journal(tmp_path).seconds_spent("step") == 150


def test_a_step_that_outlasts_the_budget_is_killed_and_left_for_the_next_call(tmp_path, monkeypatch):
    worker = mock.Mock(pid=2**30, **{"is_alive.return_value": True})
    worker.start.side_effect = lambda: Journal(tmp_path).note("step", "running", started=time.time())
    monkeypatch.setattr(multiprocessing.get_context("spawn"), "Process", lambda **_: worker)
    monkeypatch.setattr(os, "killpg", kill := mock.Mock())
    on_gpu._supervise(argparse.Namespace(folder=tmp_path, step_limit=240), deadline=0)
    assert kill.called
    assert Journal(tmp_path).with_status("interrupted") == ["step"]
    assert Journal(tmp_path).is_pending("step")


def run_suite(tmp_path, shapes, before=""):
    options = [
        "bench",
        f"--shapes={shapes}",
        "--layout=contiguous",
        "-k",
        "not compiled",
        f"--benchmark-json={tmp_path}/run.json",
    ]
    options.append(f"--benchmark-storage={tmp_path}")
    return python("-c", f"import sys, pytest, voxkern\n{before}\nsys.exit(pytest.main({options}))")


def test_the_suite_measures_this_machine_and_fails_a_row_that_disagrees(tmp_path, shapes):
    fault = """
from voxkern.workloads.conv import ConvLayer
right = ConvLayer.in_voxkern
ConvLayer.in_voxkern = lambda *arguments: right(*arguments) + 1
"""
    finished = run_suite(tmp_path, shapes, fault)
    assert finished.returncode == 1, finished.stdout
    assert ("No GPU" in finished.stdout) == (DEVICE == "cpu")
    (row,) = suite_run.load(tmp_path / "run.json").rows
    assert (row.variants["torch"]["agrees"], row.variants["voxkern"]["agrees"]) == (True, False)
    assert row.variants["torch"]["peak_bytes"] >= 2 * 256 * 2  # the output and the input gradient
    assert python("-m", "bench.report", tmp_path / "run.json").returncode == 0
    assert "WRONG" in (tmp_path / "report.md").read_text()


@pytest.mark.sweep
def test_the_interpreter_is_never_timed(tmp_path, shapes):
    finished = run_suite(tmp_path, shapes, "block = voxkern.testing.interpret(); block.__enter__()")
    assert finished.returncode != 0
    assert "the interpreter is never timed" in finished.stdout + finished.stderr


@pytest.mark.sweep
@pytest.mark.skipif(DEVICE == "cuda", reason="needs a machine without a GPU")
def test_the_gpu_command_without_a_gpu(tmp_path):
    finished = python("-m", "bench.on_gpu", tmp_path / "out")
    assert (finished.returncode, "no GPU" in finished.stderr) == (3, True)
    assert not (tmp_path / "out").exists()


@pytest.mark.sweep
def test_a_rehearsal_of_the_gpu_command(tmp_path, shapes, monkeypatch):
    monkeypatch.setenv("CLOCK_MARKS", str(tmp_path))

    def call(folder, *options, clock="constant_clock"):
        common = [
            "--shapes",
            shapes,
            "--layout",
            "channels_last",
            "--rehearse",
            f"tests.tuning.harness:{clock}",
        ]
        finished = python("-m", "bench.on_gpu", tmp_path / folder, *common, *options)
        assert len(list((tmp_path / folder).iterdir())) <= 8, finished.stderr
        steps = json.loads((tmp_path / folder / "journal.json").read_text())["steps"]
        return finished.returncode, steps

    assert call("first", "--budget", 1) == (4, {})
    code, first = call("first", "--budget", 1500, "--step-limit", 1000, clock="faulty_clock")
    assert code == 1
    failures = [step["found"].split()[0] for step in first.values() if step["status"] != "done"]
    assert failures == ["crashed", "hung"], (tmp_path / "first/log.txt").read_text()
    assert "crashed its process" in (tmp_path / "first/report.md").read_text()
    later = sum(check.layout == "channels_last" for check in standard_checks()) - 1  # with the trials
    assert [name.split()[0] for name in first] == ["check"] * 2 + ["tune"] * 4 + ["bench"] + ["check"] * later
    assert first["check trials"]["found"] == "torch won 0 of 6"

    for file in (tmp_path / "first").iterdir():
        file.chmod(0o444)
    code, second = call("second", "--resume", tmp_path / "first", "--retry", "--budget", 1500)
    assert (code, {step["status"] for step in second.values()}) == (0, {"done"})
    assert all(second[name] == step for name, step in first.items() if step["status"] == "done")
    assert sorted(path.name for path in (tmp_path / "second").iterdir()) == [
        "benchmarks.json",
        "journal.json",
        "log.txt",
        "rehearsal.sm_90.132sm.json",
        "report.md",
        "report.png",
    ]
    (row,) = suite_run.load(tmp_path / "second/benchmarks.json").rows
    assert {
        name: (found["agrees"], round(found["seconds"] * 1e6)) for name, found in row.variants.items()
    } == dict.fromkeys([*suite_run.PEERS, *suite_run.OURS], (True, 50))
    assert "no time here was measured" in (tmp_path / "second/report.md").read_text()
