"""The docs' GPU tables and chart say what the results files say."""

import json
import shutil

import pytest

from bench.publish import chart, rows
from bench.publish.pages import publish
from tests.harness import ROOT

PAGES = ["README.md", "docs/benchmarks.md", "docs/speed-ups.png"]
VERSIONS = {"commit": "aaaaaaa", "torch": "2.13", "triton": "3.7"}
MODEL_MS = {"eager": 60, "compiled": 48, "compiled-channels-last": 40, "patched": 50, "voxkern": 20}
PASSES = {
    "forward": {"voxkern_us": 1, "torch_us": None, "config": {}, "candidates": [{"config": {}, "us": 1}]},
    "input_gradient": {"voxkern_us": 3, "torch_us": 2},
}
FULL_RUN = {
    "gpu": "Another GPU",
    "models": {
        "nnunet-train": VERSIONS
        | {
            "ms": MODEL_MS | {"fused": 15, "compiled-cuda-graphs": 30, "voxkern-cuda-graphs": 10},
            "peak_gb": {"eager": 4.0, "voxkern": 3.0},
            "first_step_s": {"voxkern": 12.5},
            "kernels": {"voxkern": [{"name": "diagonal_kernel", "ms": 9.0, "launches": 4}]},
        },
        "mednext-train": {"skipped": "monai is not installed"},
    },
    "layers": {
        "nnunet-32 train": VERSIONS
        | {"commit": "bbbbbbb", "ms": {"eager": 4, "compiled": 5, "diagonal-sum": 3, "voxkern": 2}},
        "unlisted-win train": VERSIONS | {"ms": {"eager": 4, "compiled": None, "voxkern": 1}},
        "unlisted-loss train": VERSIONS | {"ms": {"compiled": 1, "voxkern": 2}, "passes": PASSES},
        "mex-1x1 train": VERSIONS | {"ms": {"eager": 7}},
    },
}


@pytest.fixture
def checkout(tmp_path):
    """A copy of the pages, with made-up results."""
    for folder in "docs", "bench/results":
        (tmp_path / folder).mkdir(parents=True)
    for page in PAGES:
        shutil.copy(ROOT / page, tmp_path / page)
    save(tmp_path, FULL_RUN)
    return tmp_path


def save(checkout, results, name="another.json"):
    (checkout / "bench/results" / name).write_text(json.dumps(results))


def test_the_docs_and_the_chart_are_those_of_the_results_files():
    assert not publish(ROOT, write=False), "run `python -m bench.publish`"


def test_a_changed_figure_makes_each_page_stale_until_it_is_published(checkout):
    publish(checkout)
    save(checkout, FULL_RUN | {"models": {"nnunet-train": {"ms": MODEL_MS | {"voxkern": 21}}}})
    pages = [checkout / page for page in PAGES]
    assert publish(checkout, write=False) == pages
    assert publish(checkout) == pages
    assert publish(checkout) == []


def test_a_full_run_with_gaps_and_several_commits(checkout):
    publish(checkout)
    page, readme = ((checkout / name).read_text() for name in ("docs/benchmarks.md", "README.md"))
    for line in (
        "| Model, ms | eager | compiled | compiled-channels-last | patched | voxkern | fused |",
        "| `nnunet-train` | 60 | 48 | 40 | 50 | 20 | 15 | 2.00x over compiled-channels-last | 1 |",
        "| `nnunet-train`, CUDA graphs |  | 30 |  |  | 10 |  | 3.00x over compiled-cuda-graphs | 1 |",
        "| `nnunet-train` | 4 | 3 | 12.5 |",
        "| `nnunet-32 train` | 4 | 5 | 3 | 2 | 1.50x over diagonal-sum |  | 3 |",
        "| `unlisted-loss train` |  | 1 |  | 2 | 0.50x over compiled | input gradient | 1 |",
        "| `mex-1x1 train` | 7 |  |  |  |  |  | 1 |",
        "The file has 4 layers, 3 of them beside torch. voxkern loses 1",
        "1. Commit aaaaaaa, torch 2.13, Triton 3.7.\n2. Commit unknown",
        "3. Commit bbbbbbb",
        "## Method",
    ):
        assert line in page
    assert "unlisted-win" not in page
    assert "training step, with the back end | 60 | 40 | 20 | 2.00x over compiled-channels-last |" in readme
    assert "CUDA graphs | 60 | 30 | 10 | 3.00x over compiled-cuda-graphs |" in readme


def test_the_chart_has_every_ratio_of_every_gpu_and_says_what_it_is_over(checkout):
    summed = {"method": "A sum of passes.", "ms": {"eager": 3, "voxkern": 2}}
    save(checkout, {"gpu": "Third GPU", "layers": {"wan-96 forward": summed}}, "third.json")
    save(checkout, {"gpu": "Untimed GPU"}, "untimed.json")
    publish(checkout)
    panels = {
        "Another GPU: models": [("nnunet-train", 2.0, "2.00x over compiled-channels-last")],
        "Another GPU: layers": [
            ("unlisted-win train", 4.0, "4.00x over eager (compiled not timed)"),
            ("nnunet-32 train", 1.5, "1.50x over diagonal-sum"),
            ("unlisted-loss train", 0.5, "0.50x over compiled"),
        ],
        "Third GPU: layers": [("wan-96 forward *", 1.5, "1.50x over eager (compiled not timed)")],
    }
    assert chart.is_current(checkout / "docs/speed-ups.png", panels)
    assert "Triton unknown. A sum of passes." in (checkout / "docs/benchmarks.md").read_text()


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"gpu": "A", "models": {"row": 1}}'])
def test_another_kind_of_file_is_refused_by_name(text, tmp_path):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match=r"other\.json is not a results file"):
        rows.load(tmp_path)


def test_a_page_without_its_markers_is_refused_and_kept(checkout):
    (checkout / "README.md").write_text("# No markers\n")
    with pytest.raises(ValueError, match=r"README\.md must hold the lines"):
        publish(checkout)
    assert (checkout / "README.md").read_text() == "# No markers\n"
