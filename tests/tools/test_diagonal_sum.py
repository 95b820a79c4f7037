"""The benchmarks' diagonal sum is conv3d, and a fair peer."""

import functools
import json

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from bench import diagonal_sum, report, suite_run
from bench.recording import running
from tests.harness import python
from voxkern.tuning.exactness import fill_exact, largest_error
from voxkern.workloads import catalogue
from voxkern.workloads.conv import LAYOUTS, all_passes

PLAIN = {"input": [2, 4, 7, 6, 5], "out_channels": 3, "kernel": 3, "padding": 1}
ROWS = {
    "plain": {},
    "one channel": {"input": [2, 1, 7, 6, 5]},
    "one frame": {"input": [1, 4, 1, 6, 5]},
    "one time tap": {"kernel": [1, 3, 3], "padding": [0, 1, 1]},
    "even kernel": {"kernel": [2, 3, 1], "padding": 0},
    "strided": {"stride": [2, 1, 2]},
    "patches": {"kernel": 3, "stride": 3, "padding": 0},
    "dilated": {"dilation": [3, 2, 1], "stride": [2, 1, 1], "padding": [2, 1, 0]},
    "causal": {"op": "causal_conv3d", "padding": [1, 1], "time_padding_mode": "replicate"},
    "cached": {"op": "causal_conv3d", "padding": [1, 1], "cache": True},
    "fused": {"parts": [1, 3], "upsample": [1, 2, 2], "residual": True, "activation": "relu"},
    "coordinates": {"op": "coord_conv3d", "radius": True},
}


class Calls(TorchDispatchMode):
    """Lists the ATen ops that are no views, each with its first argument."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self.calls.append((func.overloadpacket.__name__, args[0]))
        return func(*args, **(kwargs or {}))


def layer_and_operands(changes, layout, dtype=torch.float64):
    layer = catalogue.from_row(PLAIN | changes).layer
    return layer, [operand.normal_() for operand in layer.new_operands(dtype, LAYOUTS[layout], "cpu")]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ROWS)
def test_it_gives_the_output_and_the_gradients_of_conv3d_from_one_conv2d(name, layout, bias):
    layer, operands = layer_and_operands(ROWS[name], layout)
    if not bias:
        del operands[2]
    assert diagonal_sum.applies_to(layer)
    with running(layer, suite_run.DIAGONAL_SUM) as op, Calls() as seen:
        results = all_passes(op, operands)
    assert [first.dim() for name, first in seen.calls if name == "convolution"] == [4]
    assert_close(results, all_passes(layer.in_torch, operands), rtol=0, atol=1e-12)
    assert results[0].is_contiguous(memory_format=LAYOUTS[layout])


@pytest.mark.parametrize(("time_padding", "copies"), [(0, []), (1, ["constant_pad_nd"])])
def test_a_channels_last_volume_is_copied_only_to_pad_it(time_padding, copies):
    _, (input, weight, bias, _) = layer_and_operands({}, "channels_last")
    with Calls() as seen:
        diagonal_sum.conv3d(input, weight, bias, padding=(time_padding, 1, 1))
    # The clone is the weight's.
    assert [name for name, _ in seen.calls] == [*copies, "clone", "convolution", "add", "add_", "add_"]


@pytest.mark.parametrize("changes", [{"groups": 2, "out_channels": 4}, {"op": "conv_transpose3d"}])
def test_it_does_not_apply_to_grouped_or_transposed_layers(changes):
    assert not diagonal_sum.applies_to(catalogue.from_row(PLAIN | changes).layer)


def test_the_allowance_covers_its_rounding_but_not_a_lost_tap():
    changes = {"input": [1, 4096, 8, 4, 4], "out_channels": 16, "kernel": [7, 3, 3]}
    layer, (*operands, _) = layer_and_operands(changes, "channels_last", torch.bfloat16)
    fill_exact(operands, torch.Generator().manual_seed(0))
    expected = layer.in_torch(*(operand.float() for operand in operands))
    run = functools.partial(diagonal_sum.in_torch, layer, *operands)
    allowed = diagonal_sum.output_allowance(layer, expected, torch.bfloat16)
    assert largest_error(expected.bfloat16(), expected) < largest_error(run(), expected) < allowed
    operands[1][:, :, 3] = 0
    assert largest_error(run(), expected) > allowed


def test_the_suite_times_it_and_the_report_counts_it_as_a_peer(tmp_path):
    (tmp_path / "shapes.json").write_text(json.dumps([PLAIN]))
    options = f"--shapes={tmp_path}/shapes.json", "--layout=channels_last", "-k", "not compiled"
    saving = f"--benchmark-json={tmp_path}/run.json", f"--benchmark-storage={tmp_path}"
    finished = python("-m", "pytest", "bench", *options, *saving)
    assert finished.returncode == 0, finished.stdout
    run = suite_run.load(tmp_path / "run.json")
    (row,) = run.rows
    for variant, seconds in {"torch": 9.0, "torch-diagonal": 3.0, "voxkern": 2.0}.items():
        row.variants[variant] |= {"seconds": seconds, "graph_seconds": None}
    assert (row.peer, row.speed_up("voxkern")) == ("torch-diagonal", 1.5)
    assert "| 9,000,000.0 | - | 3,000,000.0 |" in report.write_report(run, tmp_path).read_text()
