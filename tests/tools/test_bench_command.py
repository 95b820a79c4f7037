"""`voxkern bench`."""

import json
import sys
import types
from unittest import mock

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import voxkern
from bench.unet import PlainConvUNet
from tests.harness import python
from voxkern.cli import app
from voxkern.cli.bench import breakdown, variants
from voxkern.cli.bench.model import Task
from voxkern.graph.backend import compile_graph
from voxkern.passes.conv import ConvPass
from voxkern.runtime import memory, timing
from voxkern.testing._rehearsal import GPU, rehearse
from voxkern.tuning import tables

HERE, SHAPE = "tests.tools.test_bench_command", "2,1,4,4,4"


def unet():
    print("a model may talk")
    return PlainConvUNet((2, 4))


def layer():
    return nn.Conv3d(8, 8, 1, bias=False)


def dropping():
    return nn.Sequential(nn.LazyConv3d(2, 1), nn.Dropout())


def shouting():
    raise ValueError("[bold]red[/x] :smile: \x1b[2J\nmore")


def wide():
    return nn.Upsample(scale_factor=2**13)


class Pair(nn.Conv3d):
    def __init__(self):
        super().__init__(1, 2, 1)
        self.unused = nn.Parameter(torch.ones(1))

    def forward(self, first, second):
        Pair.seen = first.dtype, second.is_contiguous(), self.training, torch.backends.cudnn.benchmark
        logits = super().forward(first.add_(1)) + second
        return {"logits": logits, "rest": (None, logits.argmax(1))}


class Silent(nn.Module):
    def forward(self, _):
        return None


class Detached(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, volume):
        return super().forward(volume).detach()


class Unreached(Detached):
    def forward(self, volume):
        return super().forward(volume).requires_grad_() * 2


@pytest.fixture(autouse=True)
def compiler(monkeypatch):
    """Inductor's builds take seconds, so only the sweep has them."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("KINETO_LOG_LEVEL", "6")
    monkeypatch.setattr(variants, "_TURN_SECONDS", 1e-9)
    monkeypatch.setattr(torch, "compile", compiler := mock.Mock(side_effect=lambda model, **_: model))
    return compiler


def bench(function, *options, shape=SHAPE, code=0):
    path = function if ":" in function else f"{HERE}:{function}"
    arguments = ["bench", path, f"--input={shape}", "--rounds=2", *options]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in options else result


@pytest.mark.versions
@pytest.mark.parametrize("train", [False, True])
def test_every_variant_is_measured_and_compared(train, compiler):
    report = bench("unet", "--json", *["--train"] * train)
    assert [call.kwargs["backend"] for call in compiler.call_args_list] == ["inductor", compile_graph]
    assert list(report["variants"]) == ["eager", "compiled", "patched", *["fused"] * (not train), "voxkern"]
    assert not report["is_random"]
    for name, row in report["variants"].items():
        assert len(row["rounds_ms"]) == 2
        assert row["speed_up"] == pytest.approx(report["variants"]["eager"]["ms"] / row["ms"])
        assert row["peak_bytes"] >= 2 * 3 * 4**3 * 4  # the logits
        assert {"Convolutions", "Norms"} <= set(row["ms_by_kind"])
        assert ("Activations" in row["ms_by_kind"]) == (name != "fused")
        assert (
            [one["ms"] for one in row["kernels"]] == sorted(one["ms"] for one in row["kernels"])[::-1] != []
        )
        assert row["convolution_share"] == (name in ("patched", "fused"))  # nothing is compiled here
        assert list(row["differences"]) == ([] if name == "eager" else ["outputs", "gradients"][: 1 + train])
        assert all(one < 1e-3 for one in row["differences"].values())


def test_fused_is_refused_for_training():
    assert "cannot go with --train" in bench("unet", "--variant=fused", "--train", code=2).stderr


def test_the_variants_take_turns_and_a_cpu_is_not_tuned():
    result = bench("dropping", "--variant=patched", "--train", "--tune", "--cpu")
    turns = [line.split()[-1] for line in result.stderr.splitlines() if "Round" in line]
    assert turns == ["eager", "patched"] * 2
    assert "--tune does nothing" in result.stderr
    for text in "a training step on 2x1x4x4x4", "Where the time goes", "draws random numbers":
        assert text in result.stdout
    assert "Convolutions that ran through voxkern: 100% in patched." in result.stdout


def test_the_share_counts_each_forward_convolution_once():
    x, weight = torch.ones(1, 2, 3, 3, 3), torch.ones(2, 2, 1, 1, 1, requires_grad=True)

    def step():
        y = voxkern.conv3d(voxkern.conv3d(x, weight), weight, activation="relu")
        voxkern.conv_transpose3d(torch.conv3d(y.double(), weight.double()).float(), weight).sum().backward()

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    assert breakdown.convolution_share(profile.events()) == 3 / 4
    assert breakdown.convolution_share([]) is None


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        (["--dtype=float64", "--channels-last"], (torch.float64, False, False, True)),
        (["--autocast=bfloat16", "--train"], (torch.float32, True, True, True)),
    ],
)
def test_options_reach_a_model_with_two_inputs_and_nested_outputs(options, seen):
    report = bench("Pair", "--input=2x2x4x4x4", "--variant=compiled", "--json", *options)
    assert Pair.seen == seen
    assert set(report["variants"]["compiled"]["differences"].values()) == {0}


@pytest.mark.parametrize("calls", [0, 4])
def test_a_failing_variant_loses_nothing_of_the_others(calls, compiler):
    def failing(model, backend, **_):
        if backend == "inductor":
            fates = [None] * calls + [torch.OutOfMemoryError("no [red]room\n\nadvice")]
            model.register_forward_hook(mock.Mock(side_effect=fates))
        return model

    compiler.side_effect = failing
    rows = bench("unet", "--json", code=1)["variants"]
    failed = rows.pop("compiled")
    assert (failed["error"], len(failed["rounds_ms"])) == ("OutOfMemoryError: no [red]room", calls // 4)
    assert all(len(row["rounds_ms"]) == 2 and row["peak_bytes"] for row in rows.values())
    assert "compiled FAILED: OutOfMemoryError: no [red]room" in bench("unet", code=1).stdout


def test_a_model_that_only_eager_cannot_fit_is_still_timed(monkeypatch):
    def forward(self, volume):
        return volume.new_empty(2**60, dtype=torch.uint8) if not hasattr(self, "fits") else volume + 1

    monkeypatch.setattr(Silent, "forward", forward)
    monkeypatch.setattr(Silent, "register_forward_hook", None)  # so the shapes tell nothing
    monkeypatch.setattr(voxkern, "patch", lambda model, **_: setattr(model, "fits", True))
    eager, patched = bench("Silent", "--variant=patched", "--json", code=1)["variants"].values()
    assert "allocate" in eager["error"]
    assert (len(patched["rounds_ms"]), patched["speed_up"], patched["differences"]) == (2, None, {})


@pytest.mark.parametrize(("factor", "shown"), [(1.5, 0.5), (torch.nan, None)])
def test_a_wrong_result_shows(factor, shown, compiler):
    def wrong(model, **_):
        model.register_forward_hook(lambda _, __, output: output * factor)
        return model

    compiler.side_effect = wrong
    row = bench("layer", "--variant=voxkern", "--train", "--json", shape="1,8,2,2,2")["variants"]["voxkern"]
    assert row["differences"] == pytest.approx({"outputs": shown, "gradients": shown}, abs=1e-2)


@pytest.mark.parametrize(
    ("function", "shape", "message"),
    [
        ("no_such_module:f", SHAPE, "cannot import no_such_module:f: ModuleNotFoundError"),
        ("missing", SHAPE, "has no attribute 'missing'"),
        ("models.py:f()\n", SHAPE, "name the model as package.module:function"),
        ("builtins:dict", SHAPE, "must return a torch.nn.Module, but gave dict"),
        ("torch.nn:Conv3d", SHAPE, "cannot call torch.nn:Conv3d(): TypeError"),
        ("sys:exit", SHAPE, "SystemExit"),
        ("shouting", SHAPE, "[bold]red[/x] :smile: ?[2J more"),
        ("Silent", SHAPE, "must return a tensor"),
        ("torch.nn:ReLU", SHAPE, "--train needs a model with a parameter"),
        ("Detached", SHAPE, "nothing to differentiate, since no output requires a gradient"),
        ("Unreached", SHAPE, "nothing to differentiate, since no output depends on a trained parameter"),
        ("layer", SHAPE, "fails on an input of 2x1x4x4x4: RuntimeError"),
        ("layer", "2,8,99999,99999,99999", "too large: the input takes"),
        ("layer", ",".join(["9" * 18] * 16), "too large"),
        ("wide", SHAPE, "too large: one layer takes"),
        *(("layer", shape, "--input must be") for shape in ("", "2,0", "2,-1", "2,,1", "1.5", "9" * 5000)),
    ],
    ids=lambda value: value[:20],
)
def test_bad_input_gets_one_line_before_any_work(function, shape, message, compiler):
    (line,) = bench(function, "--train", shape=shape, code=2).output.splitlines()
    assert message in line
    assert len(line) < 700
    assert not compiler.called


def test_the_input_and_the_output_gradient_are_independent():
    task, model = Task([[4096]], torch.device("cpu"), torch.float32, None, True, False), nn.PReLU(init=1)
    (input,) = task.inputs()
    task.step(model, [input.requires_grad_()])  # an identity, so the input gets the output's gradient
    assert torch.corrcoef(torch.stack([input, input.grad]))[0, 1].abs() < 0.1


def test_the_peak_includes_what_a_cuda_graph_allocates_when_it_is_recorded(compiler):
    def graphed(model, **_):
        """As torch's CUDA graphs do, it warms up, records, and then only replays."""
        sizes = iter([2**22, 2**20])
        model.register_forward_pre_hook(lambda *_: vars(model).update(pool=torch.empty(next(sizes, 0))))
        return model

    compiler.side_effect = graphed
    row = bench("layer", "--variant=compiled", "--cpu", "--json", shape="1,8,2,2,2")["variants"]["compiled"]
    assert 4 * 2**20 <= row["peak_bytes"] < 4 * 2**22


def test_no_convolution_runs_without_cudnns_search(monkeypatch):
    searches, real = [], nn.Conv3d.forward

    def forward(self, input):
        searches.append(input.is_meta or torch.backends.cudnn.benchmark)
        return real(self, input)

    monkeypatch.setattr(nn.Conv3d, "forward", forward)
    bench("layer", "--variant=eager", shape="1,8,2,2,2")
    assert set(searches) == {True}


def test_compiled_torch_can_run_channels_last_too():
    options = "--input=2x2x4x4x4", "--variant=compiled-channels-last", "--train", "--json"
    rows = bench("Pair", *options)["variants"]
    assert list(rows) == ["eager", "compiled-channels-last"]
    assert not Pair.seen[1]
    assert max(rows["compiled-channels-last"]["differences"].values()) < 1e-5


def test_a_module_in_the_current_folder_is_found(tmp_path, monkeypatch):
    (tmp_path / "a_users_models.py").write_text("from torch.nn import ReLU")
    monkeypatch.chdir(tmp_path)
    assert list(bench("a_users_models:ReLU", "--variant=eager", "--json")["variants"]) == ["eager"]


@pytest.mark.sweep
@pytest.mark.skipif(torch.cuda.is_available(), reason="the rehearsal's tensors are on the CPU")
def test_tuning_stores_the_models_layers(monkeypatch):
    monkeypatch.setattr(ConvPass, "candidates", lambda pass_, gpu: [pass_.default_config(gpu)])
    with rehearse(lambda _: 50.0):
        assert bench("layer", "--variant=patched", "--tune", "--json", shape="1,8,2,2,4")["tuned"]
    assert [one["pass"] for one in json.loads(tables.user_table(GPU).path.read_text())["entries"]] == [
        "conv3d.forward"
    ]


@pytest.mark.sweep
def test_a_missing_compiler_fails_only_what_needs_it(monkeypatch, tmp_path):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    finished = python("-m", "voxkern", "bench", f"{HERE}:unet", "--input", SHAPE, "--cpu", "--json")
    rows = json.loads(finished.stdout)["variants"]
    assert (finished.returncode, "C++ compiler" in rows["compiled"]["error"]) == (1, True), rows
    assert rows["patched"]["differences"]["outputs"] < 1e-4


def test_a_gpu_is_waited_for_and_its_allocator_gives_the_peak(monkeypatch):
    gpu, cuda = torch.device("cuda", 1), mock.Mock()
    cuda.memory_allocated.return_value, cuda.max_memory_allocated.return_value = 100, 350
    for name in "synchronize", "reset_peak_memory_stats", "memory_allocated", "max_memory_allocated":
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    timing.wall_seconds(cuda.step, gpu, calls=2)
    assert cuda.mock_calls == [
        mock.call.synchronize(gpu),
        *[mock.call.step()] * 2,
        mock.call.synchronize(gpu),
    ]
    cuda.reset_mock()
    assert memory.peak_bytes(cuda.step, gpu) == 250
    assert cuda.mock_calls[0] == mock.call.reset_peak_memory_stats(gpu)


def test_a_gpus_kernels_count_once_under_their_outermost_op():
    def event(name, us, parent=None, where=torch.autograd.DeviceType.CPU, spans=False):
        return types.SimpleNamespace(
            name=name,
            self_device_time_total=us,
            cpu_parent=parent,
            device_type=where,
            is_user_annotation=spans,
        )

    node = event("autograd::engine::evaluate_function: CompiledFunctionBackward", 0)
    conv = event("voxkern::conv3d_backward", 2000, node)
    events = [node, conv, event("aten::copy_", 1000, conv), event("aten::copy_", 500)]
    events += [event("triton_poi_fused_convolution_0", 4000, node)]
    events += [event("diagonal_kernel", 1000, where=torch.autograd.DeviceType.CUDA)] * 2
    events += [event("## Call CompiledFxGraph", 9000, where=torch.autograd.DeviceType.CUDA, spans=True)]
    expected = {"Convolutions": 3, "Copies and padding": 0.5, "Inductor's code": 4}
    assert breakdown.milliseconds_by_kind(events, on_gpu=True) == expected
    assert breakdown.by_kernel(events, on_gpu=True) == [{"name": "diagonal_kernel", "ms": 2, "launches": 2}]


@pytest.mark.sweep
def test_the_benchmarks_unet_is_nnunets():
    unets = pytest.importorskip("dynamic_network_architectures.architectures.unet")
    blocks = {"norm_op": nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}, "conv_bias": True}
    blocks |= {"nonlin": nn.LeakyReLU, "nonlin_kwargs": {"inplace": True}, "deep_supervision": True}
    theirs = unets.PlainConvUNet(1, 3, (2, 4, 6), nn.Conv3d, 3, [1, 2, 2], 2, 3, 2, **blocks)
    ours, volume = PlainConvUNet((2, 4, 6)), torch.randn(2, 1, 8, 8, 8)
    ours.load_state_dict(dict(zip(ours.state_dict(), theirs.parameters(), strict=True)))
    torch.testing.assert_close(ours(volume), theirs(volume), rtol=0, atol=0)
