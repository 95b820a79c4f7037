"""The benchmark suite and its report."""

import contextlib
import json
from random import Random
from unittest import mock

import pytest

from bench import cpu_path, report, suite_run
from bench.random_layers import draw
from tests.harness import DEVICE, python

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
