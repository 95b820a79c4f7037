"""torch's disk caches, over new processes that share them."""

import shutil

import pytest

from tests.harness import ROOT, python

# Prints whether each graph was found in the cache, and its gradient beside an eager call's.
SCRIPT = """
import sys
sys.path.insert(0, sys.argv[1])
import torch, voxkern
from torch._dynamo.utils import counters
from voxkern.graph.backend import compile_graph

x, w = torch.ones(1, 2, 4, 4, 4), torch.ones(2, 2, 3, 3, 3, requires_grad=True)
conv3d = torch.nn.functional.conv3d
torch.compile(lambda x: x.view(-1))(x)  # torch has read its settings before it meets an op of ours
with voxkern.backend(sys.argv[2]):
    for conv, backend in (voxkern.conv3d, "inductor"), (conv3d, compile_graph):
        counters.clear()
        runs = voxkern.conv3d, torch.compile(lambda x, w: conv(x, w), backend=backend)
        eager, compiled = (torch.autograd.grad(run(x, w).sum(), w)[0] for run in runs)
        found = "hit" if counters["aot_autograd"]["autograd_cache_hit"] else "miss"
        print(found, compiled.max().item(), eager.max().item())
"""


@pytest.mark.sweep
def test_a_second_process_finds_its_graphs_until_the_source_or_the_back_end_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "graphs"))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    package = shutil.copytree(ROOT / "voxkern", tmp_path / "site/voxkern")

    def run(choice="auto"):
        return python("-c", SCRIPT, package.parent, choice, check=True).stdout.splitlines()

    assert run() == ["miss 8.0 8.0"] * 2
    assert run() == ["hit 8.0 8.0"] * 2
    assert run("torch") == ["miss 8.0 8.0"] * 2
    source, derivative = package / "ops/library/conv.py", "found = conv3d_backward(grad_output,"
    source.write_text(source.read_text().replace(derivative, derivative.replace("grad_", "2 * grad_")))
    assert run() == ["miss 16.0 16.0"] * 2
