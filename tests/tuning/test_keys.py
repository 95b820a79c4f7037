"""An entry is usable if, and only if, some pass could look it up."""

import json
from dataclasses import replace

import pytest
import torch

from tests.tuning.harness import record
from voxkern.runtime.settings import tf32_allowed
from voxkern.testing import _GPUS
from voxkern.testing._rehearsal import GPU
from voxkern.tuning import store
from voxkern.tuning.records import PASSES, Record
from voxkern.workloads import catalogue
from voxkern.workloads.checks import standard_checks
from voxkern.workloads.conv import LAYOUTS


def entry_of(one, gpu=GPU):
    return json.loads(json.dumps(Record(one.key, one.default_config(gpu), 1, 2, "3.7.1", "2.13.0").to_json()))


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("gpu", [GPU, _GPUS["gfx942"]], ids=lambda gpu: gpu.arch)
def test_every_workloads_keys_are_accepted(gpu, tf32):
    causal = {"op": "causal_conv3d", "input": [1, 8, 4, 8, 8], "out_channels": 8, "kernel": 3}
    rows = [
        causal | {"padding_mode": "reflect"},
        causal | {"time_padding_mode": "replicate", "groups": 8, "bias": False},
        {"op": "max_pool3d", "input": [1, 8, 40, 40, 40], "kernel": 2, "train": False},
        {"op": "max_pool3d", "input": [1, 8, 40, 40, 40], "kernel": 7},
        {"op": "max_pool3d", "input": [1, 8, 40, 40, 40], "kernel": 40},
        {"op": "mex", "input": [1, 8, 4, 4], "num_instances": 4, "blocks": [1, 1], "epsilon": 0},
        {"op": "similarity", "input": [1, 2, 4, 4, 4], "num_instances": 4, "blocks": [2, 2, 2]},
        {"op": "similarity_mex", "input": [1, 2, 4, 4], "num_instances": 4, "blocks": [2, 2]},
    ]
    workloads = [*catalogue.built_in(), *map(catalogue.from_row, rows)]
    with tf32_allowed(tf32, tf32):
        passes = [
            one
            for workload in workloads + [check.workload for check in standard_checks()]
            for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
            for layout in LAYOUTS
            for one in replace(workload, dtype=dtype).passes(layout, gpu)
        ]
    passes += [
        replace(one, input_channels_last=False) for one in passes if "input_channels_last" in vars(one)
    ]
    assert {one.key.pass_name for one in passes} == set(PASSES)
    for one in passes:
        assert Record.from_json(entry_of(one, gpu)).key == one.key


def edited(workload, index=0, **changes):
    """A change to `...` removes a field."""
    (found,) = catalogue.select(catalogue.built_in(), [workload])
    entry = entry_of(found.passes("contiguous", GPU)[index])
    for name, value in changes.items():
        (entry if name in entry else entry["layer"])[name] = value
    entry["layer"] = {name: value for name, value in entry["layer"].items() if value is not ...}
    return entry


@pytest.mark.parametrize(
    ("workload", "changes", "reason"),
    [
        ("r3d-64", {"dtype": "Float16"}, 'dtype must be "float16" or "bfloat16"'),
        ("r3d-64", {"dtype": "fp16"}, 'but is "fp16"'),
        ("r3d-64", {"kernel": 3}, "kernel must be a list of 3, each a positive int, but is 3"),
        ("r3d-64", {"kernel": [3, 3]}, "kernel must be a list of 3"),
        ("r3d-64", {"stride": [1, 1, 0]}, "stride must be a list of 3"),
        ("r3d-64", {"groups": "1"}, "groups must be a positive int"),
        ("r3d-64", {"in_channels": 64.5}, "in_channels must be a positive int"),
        ("r3d-64", {"layout": ..., "Layout": "contiguous"}, "'Layout' is not one of the fields"),
        ("r3d-64", {"bias": ...}, "it has no 'bias'"),
        ("r3d-64", {"index": 1, "bias": True}, "'bias' is not one of the fields"),
        ("r3d-64", {"transposed": False}, "transposed must be true or left out, but is false"),
        ("r3d-64", {"volume": [64, 64]}, "volume must have 3 sizes, but has 2"),
        ("r3d-64", {"volume": 64}, "volume must be a list, but is 64"),
        ("r3d-64", {"volume": ["16", 64, 64]}, "batch and volume must be sizes"),
        ("r3d-64", {"batch": "2"}, 'batch must be a number, but is "2"'),
        ("r3d-64", {"revision": "1"}, 'revision must be a number, but is "1"'),
        ("r3d-64", {"config": None}, "config must be an object, but is null"),
        ("r3d-64", {"torch_us": 10**400}, "torch_us cannot be"),
        ("r3d-64", {"groups": 10**400, "in_channels": 64.0}, "groups must be a positive int"),
        ("r3d-64", {"groups": 3}, "groups must divide"),
        ("r3d-64", {"groups": 64}, "this layer's pass is depthwise.forward"),
        ("r3d-64", {"precision": "tf32"}, 'precision must be "ieee"'),
        ("r3d-64", {"time_padding_mode": "zeros"}, "time_padding_mode must be left out"),
        ("r3d-64", {"dtype": "\n" * 10**5}, "dtype must be"),
        ("r3d-64", {"pass": "\n" * 10**5}, "which this release lacks"),
        ("x3d-54", {"groups": 1}, "this layer's pass is conv3d.forward"),
        ("coord-32", {"rank": 4}, "rank must be 1 or 2 or 3"),
        ("avg-pool", {"winners": "none"}, "'winners' is not one of the fields"),
        ("max-pool", {"layout": "mixed"}, "layout must be"),
        ("mex-1x1", {"formula": "L2"}, "formula must be"),
        ("similarity-l2", {"volume": [4, 32, 32]}, "volume must have 2 sizes"),
    ],
)
def test_an_entry_that_cannot_match_is_reported(workload, changes, reason):
    records, (found,) = store.TuningFile(GPU, [edited(workload, **changes)]).records()
    assert not records
    assert reason in found
    assert found.isprintable()
    assert len(found) < 400


def test_what_matches_anyway_is_understood():
    loose = edited("r3d-64", in_channels=64.0, bias=1, volume=[16, 56, 56])
    assert Record.from_json(loose) == Record.from_json(edited("r3d-64"))


def test_an_entry_that_a_later_one_hides_is_reported():
    stored = store.TuningFile(GPU, [record(frames=1).to_json(), record(frames=2).to_json()])
    assert stored.records() == ([record(frames=2)], ["entry 1: entry 2 has the same key"])
