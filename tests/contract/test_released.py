"""What release 0.1.0 wrote opens whole. Its files, in `vectors/release-0.1.0`, must never be regenerated."""

import json
import pickle

import pytest
import torch
import triton
from torch.testing import assert_close

from tests.contract.catalogue import layer_and_input, results_of
from tests.contract.test_every_op import calls_of
from tests.harness import ROOT, called_ops, torch_path
from voxkern.testing._rehearsal import GPU
from voxkern.tuning import records, store, tables
from voxkern.workloads import catalogue

FOLDER = ROOT / "tests/vectors/release-0.1.0"
both_models = pytest.mark.parametrize("name", ["patched", "modules"])


@pytest.fixture
def stored():
    """An input, the results that it gave, a state dict and a causal cache."""
    return torch.load(FOLDER / "tensors.pt")


@pytest.mark.versions
@both_models
def test_a_pickled_model_runs_on_our_ops(name, stored):
    model = torch.load(FOLDER / "models.pt", weights_only=False)[name]
    assert_close(list(results_of(model, model, stored["input"])), stored[name], rtol=1e-4, atol=1e-4)
    called = called_ops(lambda: model(stored["input"]))
    assert "voxkern::conv3d" in called
    assert "aten::convolution" not in called


def test_a_state_dict_loads(stored):
    model = torch.load(FOLDER / "models.pt", weights_only=False)["modules"].requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    model.load_state_dict(stored["state"])
    assert_close(model(stored["input"]), stored["modules"][0], rtol=1e-4, atol=1e-4)


@pytest.mark.versions
@both_models
def test_an_exported_program_trains(name, stored):
    program = torch.export.load(FOLDER / f"{name}.pt2").module()
    assert_close(list(results_of(program, program, stored["input"])), stored[name], rtol=1e-4, atol=1e-4)


def test_a_causal_cache_continues_its_clip_in_an_exported_program(stored):
    program = torch.export.load(FOLDER / "streamed.pt2").module()
    assert_close(program(stored["input"], stored["cache"])[0], stored["continued"])


@pytest.mark.parametrize(
    "text", (FOLDER / "schemas.txt").read_text().splitlines(), ids=lambda text: text.split("(")[0]
)
def test_each_op_takes_the_arguments_that_it_took(text):
    released = torch._C.parse_schema(text)
    schema = getattr(torch.ops.voxkern, released.name.removeprefix("voxkern::")).default._schema
    known = len(released.arguments)
    ours, theirs = (
        [(one.name, str(one.real_type), one.default_value) for one in each.arguments]
        for each in (schema, released)
    )
    assert (ours[:known], len(schema.returns)) == (theirs, len(released.returns))
    assert all(argument.has_default_value() for argument in schema.arguments[known:])


def test_a_graph_from_before_the_simnets_ops_last_argument_keeps_its_shapes_and_gradients():
    layer, input = layer_and_input("similarity")
    with torch_path():
        (op, (_, *rest, _)), _ = calls_of(layer, input)
        _, expected, *_ = results_of(layer, layer, input)
    output, scale, *_ = op(input.requires_grad_(), *rest)
    assert scale.shape == (output.numel(),)
    assert_close(torch.autograd.grad(output.sin().sum(), input)[0], expected)


def test_a_tuning_file_serves_every_pass_that_it_did():
    found, reasons = store.read(FOLDER / "tuning.json").records()
    rows = ["nnunet-up", "mednext-k3", "wan-96", "coord-32", "pool", "mex-1x1", "similarity-l2"]
    passes = [
        one
        for row in catalogue.select(catalogue.built_in(), rows)
        for one in row.passes("channels_last", GPU)
    ]
    assert not reasons
    assert {record.key for record in found} == {one.key for one in passes}


def test_a_cloudpickled_model_runs_on_our_ops():
    """cloudpickle stores a bound method by its function's name, where pickle looks it up on the object."""
    model, input, expected = pickle.loads((FOLDER / "cloudpickled.pkl").read_bytes())
    assert_close(model(input), expected)
    assert sum(name.startswith("voxkern::") for name in called_ops(lambda: model(input))) == 4


def test_a_verdict_for_torch_against_earlier_kernels_is_kept_and_said_to_be_stale(tmp_path):
    stored = json.loads((FOLDER / "tuning.json").read_text())
    entry = next(one for one in stored["entries"] if one["pass"] == "conv3d.forward")
    path = tmp_path / "tuning.json"
    path.write_text(
        json.dumps(
            stored | {"entries": [entry | {"triton_us": 2, "torch_us": 1, "triton": triton.__version__}]}
        )
    )
    with pytest.warns(UserWarning, match="1 stale entries in which torch beat"):
        table = tables.Table(path, shipped=False)
    record = table.nearest(records.key_of(entry))
    assert (record.torch_is_faster, record.to_json()["revision"], record.config.lines) == (True, 1, 1)
