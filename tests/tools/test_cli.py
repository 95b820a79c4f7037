"""The command line: its results, its JSON and its exit codes."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from tests.harness import DEVICE, python
from tests.tuning.harness import LAYER, record
from voxkern.cli import app, tune
from voxkern.kernels.conv.bias import column_sum
from voxkern.passes.conv import ConvPass
from voxkern.runtime import dispatch
from voxkern.testing._rehearsal import GPU, rehearse
from voxkern.tuning import store, tables, trials
from voxkern.workloads import catalogue
from voxkern.workloads.checks import standard_checks

pytestmark = pytest.mark.usefixtures("shipped_folder")
ROW = {
    "name": "tiny",
    "input": [2, 8, 2, 4, 4],
    "out_channels": 8,
    "kernel": [2, 1, 1],
    "padding": [[1, 0], 0, 0],
}
MEX_ROW = {"op": "mex", "input": [1, 8, 2, 2], "num_instances": 4, "blocks": [1, 1]}
FLAGS = ["--input", "2,8,2,4,4", "--out-channels", "8", "--kernel", "2x1x1", "--layout", "contiguous"]


def voxkern(*arguments, code=0, **options):
    tables.reload()
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


@pytest.fixture
def shapes(tmp_path):
    (tmp_path / "shapes.json").write_text(json.dumps([ROW]))
    return tmp_path / "shapes.json"


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(ConvPass, "candidates", lambda pass_, gpu: [pass_.default_config(gpu)])
    with rehearse(clock := mock.Mock(return_value=50.0)):
        yield clock


def statuses(printed):
    return [row["status"] for row in printed["passes"]]


def test_the_module_runs_as_a_command():
    printed = json.loads(python("-m", "voxkern", "info", "--json", check=True).stdout)
    assert printed["torch"] == torch.__version__
    assert len(printed["gpus"]) == torch.cuda.device_count()
    assert torch.__version__ in voxkern("info")


@pytest.mark.skipif(DEVICE == "cuda", reason="needs a machine without a GPU")
def test_tune_without_a_gpu_says_so(user_folder):
    assert "there is no GPU" in voxkern("tune", "narrow", code=3)
    assert "there is no GPU" in voxkern("tune", "narrow", "--json", code=3)["error"]
    assert not user_folder.exists()


def test_tune_keeps_its_budget_saves_as_it_goes_and_resumes(clock, monkeypatch):
    monkeypatch.setattr(tune, "time", mock.Mock(monotonic=lambda: clock.call_count))  # 2 s a pass
    assert statuses(voxkern("tune", *FLAGS, "--budget", 3, "--json", code=4)) == [
        "tuned",
        "tuned",
        "left",
        "left",
    ]
    assert statuses(voxkern("tune", *FLAGS, "--json")) == ["stored", "stored", "tuned", "tuned"]
    assert "4 stored" in voxkern("tune", *FLAGS, "--budget", 0)
    assert statuses(voxkern("tune", *FLAGS, "--retune", "--forward-only", "--json")) == ["tuned"]


def test_what_tune_stores_is_what_the_op_looks_up(clock, shapes, user_folder, caplog):
    voxkern("tune", "--shapes", shapes)
    caplog.set_level("DEBUG", "voxkern")
    for memory_format in torch.contiguous_format, torch.channels_last_3d:
        *leaves, grad_output = LAYER.operands(torch.float16, memory_format, "cpu")
        LAYER.in_voxkern(*(leaf.requires_grad_() for leaf in leaves)).backward(grad_output)
    assert [str(user_folder) in message for message in caplog.messages] == [True] * 8


def test_tune_reports_a_pass_that_fails_and_goes_on(clock):
    clock.side_effect = [torch.OutOfMemoryError("full"), *[50.0] * 4]
    assert statuses(voxkern("tune", *FLAGS, "--no-bias", "--json", code=1)) == ["failed", "tuned", "tuned"]


def test_tune_measures_nothing_that_it_could_not_save(clock, user_folder):
    user_folder.touch()
    assert "cannot be written" in voxkern("tune", *FLAGS, code=1)
    clock.assert_not_called()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune"], "say what to tune"),
        (["tune", "narow"], "no workload or group 'narow'. Groups: all, narrow"),
        (["tune", "--input", "2,8,4,4,4"], "out_channels is missing"),
        (["tune", *FLAGS, "--stride", "two"], "stride must be made of ints"),
        (["tune", *FLAGS, "--dtype", "int8"], "dtype must be one of"),
        (["tune", *FLAGS, "--groups", "3"], "groups=3 must divide"),
        (["tune", *FLAGS, "--dilation", "9"], "kernel must fit"),
        (["check", "--shapes", "missing.json"], "cannot read missing.json"),
        (["inspect"], "say what to inspect"),
        (["inspect", "narrow", "--arch", "h100"], "--arch must be one of"),
    ],
)
def test_bad_input_exits_2(arguments, message):
    assert message in voxkern(*arguments, "--json", code=2)["error"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("input,kernel", "must be JSON"),
        ("[]", "one or more layers"),
        ("[3]", "layer 1: a layer must be an object"),
        (json.dumps([ROW, ROW | {"strides": 2}]), "layer 2: 'strides' is not one of the fields"),
        (json.dumps(ROW | {"input": [8, 2, 4, 4]}), "five sizes"),
        (json.dumps([ROW, ROW]), "layer 2: the name 'tiny' is already taken"),
        (json.dumps(ROW | {"train": "no"}), "train must be one of"),
        (json.dumps(ROW | {"op": "conv4d"}), "op must be one of"),
        (json.dumps(ROW | {"op": "mex"}), "'out_channels' is not one of the fields: input, num_instances"),
        (json.dumps(MEX_ROW | {"blocks": [9, 1, 1]}), "blocks must fit"),
        (json.dumps(MEX_ROW | {"epsilon": "one"}), "epsilon must be a number"),
        (json.dumps(MEX_ROW | {"softmax_mode": 2}), "softmax_mode must be one of"),
    ],
)
def test_a_bad_shapes_file_is_named_with_its_layer(text, message, shapes):
    shapes.write_text(text)
    error = voxkern("tune", "--shapes", shapes, "--json", code=2)["error"]
    assert message in error
    assert str(shapes) in error


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_shapes_file_from_windows(encoding, shapes):
    shapes.write_bytes(json.dumps([ROW], indent=1).replace("\n", "\r\n").encode(encoding))
    assert vars(catalogue.from_file(shapes)[0].layer) == vars(LAYER)


def test_check_passes_and_catches_a_broken_kernel(shapes, monkeypatch):
    printed = voxkern("check", "--shapes", shapes, "--json")
    assert [(row["passed"], len(row["share_of_bound"])) for row in printed["checks"]] == [(True, 4)] * 2
    assert (printed["ran_on"] == "the interpreter") == (DEVICE == "cpu")
    monkeypatch.setattr(column_sum, "bias_gradient", mock.Mock())
    assert "bias gradient not finite" in voxkern("check", "--shapes", shapes, code=1)
    monkeypatch.setattr(column_sum, "bias_gradient", mock.Mock(side_effect=IndexError("out of bounds")))
    assert "IndexError: out of bounds" in voxkern("check", "--shapes", shapes, code=1)


@pytest.mark.sweep
def test_the_standard_checks_pass():
    assert "{0} of {0} checks passed".format(len(standard_checks())) in voxkern("check")


@pytest.mark.versions
def test_inspect_reads_the_machine_code():
    passes = voxkern("inspect", "nnunet-32", "--json")["passes"]
    assert [row["name"].split()[-1] for row in passes] == [
        "forward",
        "input_gradient",
        "weight_gradient",
        "bias_gradient",
    ]
    kernel = passes[0]["kernels"][-1]
    assert kernel["loads"][-1] == {"bytes": 16, "asynchronous": True}
    assert all(load["asynchronous"] for load in kernel["loads"])
    assert (kernel["spilled_bytes"], kernel["serialised_wgmma"]) == (0, False)
    assert 96 < kernel["registers"] <= 255
    assert kernel["shared_memory"] > 16 * 1024
    assert 0.3 < kernel["loop_cost"] < 1.2
    assert passes[0]["ideal_us"] == pytest.approx(2 * 2 * 128**3 * 32 * 32 * 27 / 989.4e6, rel=1e-3)
    assert set(passes[0]) == {"name", "config", "ideal_us", "kernels"}


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["sm_80", "gfx942"])
def test_inspect_other_architectures(arch):
    printed = voxkern("inspect", "r3d-64", "--arch", arch)
    assert ("weight_gradient" in printed, "H100" in printed) == (True, False)


def test_configs_list_show_export_and_clear(user_folder, shipped_folder, tmp_path):
    assert "no tuning files" in voxkern("configs", "list")
    other = replace(GPU, name="NVIDIA H100")
    for folder, gpu in (user_folder, GPU), (user_folder, other), (shipped_folder, GPU):
        store.save(folder / store.file_name(gpu), gpu, [record()])
    (user_folder / "notes.json").write_text("{}")

    listed = voxkern("configs", "list", "--json")["files"]
    assert [(row["source"], row["usable"]) for row in listed] == [("user", 1), ("user", 1), ("shipped", 1)]
    (shown,) = voxkern("configs", "show", "H100", "--json")["files"]
    assert shown["entries"] == [json.loads(json.dumps(record().to_json()))]
    assert "block_m=64" in voxkern("configs", "show")
    assert "no tuning file with 'b200'" in voxkern("configs", "show", "b200", code=1)

    copy = tmp_path / "export" / store.file_name(other)
    store.save(copy, other, [record(replace(LAYER, filters=4))])
    voxkern("configs", "export", copy.parent, "h100")
    assert len(store.read(copy).records()[0]) == 2
    assert list(copy.parent.iterdir()) == [copy]

    voxkern("configs", "clear", input="n\n", code=1)
    assert voxkern("configs", "clear", "h100", "--yes", "--json") == {
        "deleted": [str(user_folder / copy.name)]
    }
    trials.save(record(), GPU)
    assert len(voxkern("configs", "list", "--json")["files"]) == 2
    voxkern("configs", "clear", input="y\n")
    assert not trials.path_for(GPU).exists()
    assert [path.name for path in user_folder.glob("*.json")] == ["notes.json"]
    assert store.files_in(shipped_folder)


def test_configs_names_a_damaged_file(user_folder):
    user_folder.mkdir()
    (user_folder / store.file_name(GPU)).write_text("{")
    assert "is damaged" in voxkern("configs", "list", code=1)
    assert store.file_name(GPU) in voxkern("configs", "show", code=1)


def test_configs_list_names_a_file_that_its_gpu_never_reads(user_folder):
    store.save(user_folder / "backup.sm_90.132sm.json", GPU, [record()])
    assert f"reads only {store.file_name(GPU)!r}" in voxkern("configs", "list")


def test_export_says_where_a_damaged_file_went(user_folder, tmp_path):
    store.save(user_folder / store.file_name(GPU), GPU, [record()])
    copy = tmp_path / store.file_name(GPU)
    copy.write_text("{")
    assert str(copy.with_suffix(".damaged-1")) in voxkern("configs", "export", tmp_path)
    copy.write_text("{")
    assert voxkern("configs", "export", tmp_path, "--json") == {
        "exported": [str(copy)],
        "set_aside": [str(copy.with_suffix(".damaged-2"))],
    }


def test_tune_says_where_a_damaged_file_went(clock, user_folder):
    user_folder.mkdir()
    (path := user_folder / store.file_name(GPU)).write_text("{")
    with pytest.warns(UserWarning, match="damaged") as caught:
        printed = voxkern("tune", *FLAGS, "--forward-only", "--json")
    assert printed["set_aside"] == [str(path.with_suffix(".damaged-1"))]
    assert printed["set_aside"][0] in str(caught[-1].message)


def test_a_bad_back_end_in_the_environment_exits_2(monkeypatch):
    monkeypatch.setattr(dispatch._state, "backend", "cudnn")
    assert "VOXKERN_BACKEND must be one of" in voxkern("info", code=2)
