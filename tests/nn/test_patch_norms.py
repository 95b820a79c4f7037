"""`patch` on norms and upsampling, and with `channels_last=True`."""

import copy
import io
import itertools

import pytest
import torch
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.testing import assert_close

import voxkern
from tests.harness import DEVICE, called_ops, kernels
from tests.nn.test_drop_in import Watched, patched, strided_inputs, strides_of
from tests.nn.test_patch import ours_in, results_of, saved_and_loaded, volume
from voxkern import _torch

LAST = torch.channels_last_3d


def network():
    model = nn.Sequential(
        nn.Conv3d(2, 4, 2, padding=1, padding_mode="replicate"),
        nn.InstanceNorm3d(4, affine=True, track_running_stats=True),
        nn.LeakyReLU(inplace=True),
        nn.AvgPool3d(2),
        nn.GroupNorm(2, 4),
        nn.Upsample(scale_factor=(1, 2, 2), mode="trilinear"),
        nn.BatchNorm3d(4),
        nn.SiLU(),
    )
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model.to(DEVICE, torch.float64)


def patched_last(model):
    voxkern.patch(model := copy.deepcopy(model), channels_last=True)
    return model


both_ways = pytest.mark.parametrize("patched", [patched, patched_last])


@both_ways
def test_a_model_runs_the_kernels_and_unpatch_restores_it(patched):
    model, input = network().float(), volume().float()
    # The batch norm cancels the group norm's bias, whose gradient is thus rounding error alone. That error
    # is large, in torch too, if a channel is nearly constant, which these parameters prevent.
    for norm in model[1], model[4]:
        nn.init.uniform_(norm.weight, 0.5, 1.5)
        nn.init.uniform_(norm.bias, -0.25, 0.25)
    ours = patched(model)
    with kernels():
        found = results_of(ours, input)
    assert_close(found, results_of(model.double(), input.double()), rtol=1e-4, atol=1e-3, check_dtype=False)
    assert_close(ours.state_dict(), model.state_dict(), check_dtype=False)
    voxkern.unpatch(ours)
    assert ours_in(ours, input) == []
    assert [set(vars(layer)) for layer in ours] == [set(vars(layer)) for layer in model]


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("tracks", [True, False, "no longer"])
@pytest.mark.parametrize(
    "name", ["BatchNorm1d", "BatchNorm3d", "InstanceNorm2d", "LazyBatchNorm2d", "LazyInstanceNorm3d"]
)
def test_running_statistics_follow_torchs_through_training_and_evaluation(name, tracks, momentum):
    def make():
        layer = getattr(nn, name)(
            *[2] * ("Lazy" not in name), momentum=momentum, track_running_stats=bool(tracks)
        )
        return layer

    theirs, ours = make(), make()
    voxkern.patch(ours)
    for training, is_transposed in (True, False), (True, True), (True, False), (False, False):
        input = torch.randn(3, 2, *[4] * int(name[-2])) + 2
        input = input.transpose(0, -1) if is_transposed else input  # which a batch norm leaves to torch
        assert_close(ours.train(training)(input), theirs.train(training)(input))
        assert_close(ours.state_dict(), theirs.state_dict())
        ours.track_running_stats = theirs.track_running_stats = tracks is True
    assert ours_in(ours, input) == ["voxkern::norm"]


def test_a_float16_running_variance_survives_one_loud_batch():
    theirs, input = nn.BatchNorm2d(2).to(DEVICE).half(), torch.randn(4, 2, 8, 8, device=DEVICE).half()
    ours = patched(theirs)
    for batch in input * 300, input:
        theirs(batch), ours(batch)
    assert_close(ours.running_var, theirs.running_var, atol=0, rtol=1e-2)


def strided_layers(rank):
    yield getattr(nn, f"InstanceNorm{rank}d")(4, affine=True)
    yield nn.GroupNorm(1, 4)
    yield from (getattr(nn, f"BatchNorm{rank}d")(4).train(training) for training in (True, False))
    yield nn.Upsample(scale_factor=2)
    yield nn.Upsample(7, mode=("linear", "bilinear", "trilinear")[rank - 1])


@pytest.mark.versions
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_outputs_and_gradients_have_torchs_strides(rank):
    wrong = []
    for layer, input in itertools.product(strided_layers(rank), strided_inputs(rank, torch.float32)):
        if input.dim() == rank + 2 or "Instance" in str(layer):
            found, expected = (
                strides_of(one, one, input, True) for one in (patched(layer.to(DEVICE)), layer)
            )
            wrong += [(layer, input.shape, input.stride(), found, expected)] * (found != expected)
    assert wrong == []


@pytest.mark.parametrize(
    ("options", "is_ours"),
    [
        ({"scale_factor": 0.5}, True),
        ({"scale_factor": 2, "recompute_scale_factor": True}, True),
        ({"size": (3, 9), "mode": "bilinear", "align_corners": True}, True),
        ({"scale_factor": 1.7, "mode": "bilinear", "recompute_scale_factor": True}, False),
        ({"scale_factor": (2.2, 1.1)}, False),
        ({"scale_factor": 2, "mode": "bicubic"}, False),
    ],
    ids=str,
)
def test_upsampling_is_left_to_torch_where_ours_would_differ(options, is_ours):
    layer, input = nn.Upsample(**options), torch.randn(1, 2, 4, 5)
    assert_close(patched(layer)(input), layer(input))
    assert len(ours_in(patched(layer), input)) == is_ours


@pytest.mark.parametrize("at", [1, 4, 5, 6])
def test_autocast_gives_torchs_dtype(at):
    layer, input = network()[at].float(), torch.randn(2, 4, 2, 2, 2, device=DEVICE).bfloat16()
    with torch.autocast(DEVICE, torch.bfloat16):
        assert patched(layer)(input).dtype == layer(input).dtype


@pytest.mark.versions
def test_what_a_gpus_autocast_widens_is_widened(monkeypatch):
    on_a_gpu = {(name, DEVICE) for name, device in _torch.AUTOCAST_TO_FLOAT32 if device == "cuda"}
    monkeypatch.setattr(_torch, "AUTOCAST_TO_FLOAT32", on_a_gpu)
    with torch.autocast(DEVICE, torch.bfloat16):
        for layer in network().float()[4:6]:
            assert patched(layer)(torch.ones(2, 4, 2, 2, 2, device=DEVICE).bfloat16()).dtype == torch.float32


def test_the_report_and_torchs_errors():
    model = nn.ModuleList(
        [*network()[4:7], nn.SyncBatchNorm(4), nn.Upsample(2, mode="area"), nn.LayerNorm(4)]
    )
    report = voxkern.patch(model)
    assert [*report.patched.values(), *report.left.values()] == [
        "GroupNorm runs group_norm",
        "Upsample runs interpolate",
        "BatchNorm3d runs batch_norm",
        "SyncBatchNorm: its class has a forward of its own",
        "Upsample: voxkern has no kernel for mode 'area'",
    ]
    for shape, message in (
        ((2, 4, 2, 2), "expected 5D input"),
        ((1, 4, 1, 1, 1), "Expected more than 1 value"),
    ):
        with pytest.raises(ValueError, match=message):
            model[2](torch.ones(shape, dtype=torch.float64, device=DEVICE))
    with pytest.raises((TypeError, ValueError), match="channels_last"):
        voxkern.patch(model, channels_last="yes")


@both_ways
def test_a_subclass_sees_torchs_functions_and_runs_our_ops(patched):
    model, input, seen, results = network(), volume().as_subclass(Watched), [], []
    ours = patched(model)
    for one in model, ours:
        Watched.seen = []
        results.append(one(input))
        seen.append(list(Watched.seen))
    assert (seen[0], type(results[1])) == (seen[1], Watched)
    assert_close(*results)
    assert_close(ours.state_dict(), model.state_dict())
    assert len(ours_in(ours, input)) == 6
    assert results[1].is_contiguous(memory_format=LAST) == (patched is patched_last)


def test_per_sample_gradients():
    models, input = (
        (model := nn.Sequential(nn.GroupNorm(1, 2), nn.InstanceNorm3d(2, affine=True)), patched(model)),
        volume().float().cpu(),
    )
    for one in models:
        call_for_per_sample_grads(one)(input).sin().sum().backward()
    assert_close(
        *([parameter.grad_sample for parameter in one.parameters()] for one in models), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, saved_and_loaded])
def test_volumes_and_gradients_stay_channels_last_and_parameters_stay_as_they_are(duplicate):
    model, volumes = duplicate(patched_last(network())), []

    def note(layer, inputs, output):
        volumes.append(output)
        output.register_hook(volumes.append)

    for layer in model:
        layer.register_forward_hook(note)
    model(volume()).square().sum().backward()
    assert [one.is_contiguous(memory_format=LAST) for one in volumes] == [True] * 16
    assert all(one.is_contiguous() and one.grad.is_contiguous() for one in model.parameters())
    voxkern.patch(model)  # the last call decides
    assert model(volume()).is_contiguous()


@pytest.mark.parametrize(
    "layer",
    [nn.Conv3d(1, 4, 3), nn.Conv3d(1, 4, 1), nn.ConvTranspose2d(2, 4, 2), nn.Conv2d(2, 4, 1, groups=2)],
    ids=str,
)
def test_a_first_layer_makes_channels_last_of_a_contiguous_input(layer):
    input = torch.randn(2, layer.in_channels, *[4] * len(layer.stride))
    output = patched_last(layer)(input)
    assert_close(output, layer(input))
    assert output.movedim(1, -1).is_contiguous()


@pytest.mark.versions
def test_it_compiles_to_our_ops_and_each_format_has_its_own_code():
    torch.compiler.reset()
    model, input = network(), volume()
    for make in patched, patched_last:
        compiled = torch.compile(ours := make(model), backend="aot_eager", fullgraph=True)
        found = results_of(compiled, input)
        assert_close(found, results_of(model, input))
        assert_close(ours.state_dict(), model.state_dict())
        assert found[0].is_contiguous(memory_format=LAST) == (make is patched_last)
        assert not any("native" in op or "upsample" in op for op in called_ops(lambda: compiled(input)))  # noqa: B023


@pytest.mark.versions
@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_it_exports_scripts_and_traces():
    model, input = network().eval(), volume()
    ours, expected = patched(model), model(input)
    assert_close(torch.export.export(ours, (input,)).module()(input), expected)
    assert_close(torch.fx.symbolic_trace(ours)(input), expected)
    for converted in torch.jit.script(ours), torch.jit.trace(ours, input):
        torch.jit.save(converted, io.BytesIO())
        assert_close(converted(input), expected)
