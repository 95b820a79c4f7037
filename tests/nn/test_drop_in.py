"""Whatever works on a model works on it once it is patched."""

import copy
import io
import itertools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import voxkern
from tests.harness import DEVICE, called_ops, kernels
from tests.nn.test_patch import network, ours_in, results_of, volume


def patched(model):
    voxkern.patch(model := copy.deepcopy(model))
    return model


class Watched(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        cls.seen.append(function)
        return super().__torch_function__(function, types, arguments, keywords)


def test_a_subclass_sees_torchs_functions_and_runs_the_kernels():
    model, input, seen, results = network(), volume().as_subclass(Watched), [], []
    for one in model, patched(model):
        Watched.seen = []
        with kernels():
            output = one(input) if seen else model(input)
            seen.append(list(Watched.seen))
            results.append((output, *torch.autograd.grad(output.sum(), list(one.parameters()))))
    assert seen[0] == seen[1]
    assert [type(one) for one in results[0]] == [type(one) for one in results[1]]
    assert_close(*results)
    assert len(ours_in(one, input)) == 4


@pytest.mark.versions
def test_a_subclass_compiles_to_our_ops():
    class Tagged(torch.Tensor):
        pass

    torch.compiler.reset()
    model, input = network(), volume().as_subclass(Tagged)
    compiled = torch.compile(patched(model), backend="eager", fullgraph=True)
    assert type(compiled(input)) is Tagged
    assert_close(compiled(input), model(input))
    assert len(ours_in(compiled, input)) == 4


@pytest.mark.xdist_group("models")
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_a_batch_from_monais_loader_trains_and_keeps_its_metadata(compiled):
    data = pytest.importorskip("monai.data")
    scans = [data.MetaTensor(scan, meta={"scan": at}) for at, scan in enumerate(volume())]
    model, batch = network(), next(iter(data.DataLoader(scans, batch_size=2)))
    # torch's other back ends refuse a MetaTensor, in its own ops too.
    ours = torch.compile(patched(model), backend="eager") if compiled else patched(model)
    found, expected = results_of(ours, batch), results_of(model, batch)
    assert_close(found, expected)
    assert (found[0].is_batch, found[0][1].meta["scan"]) == (True, 1)
    assert len(ours_in(ours, batch)) == 4


def test_per_sample_gradients():
    models, input = (
        (model := nn.Sequential(nn.Conv3d(2, 3, 2), nn.MaxPool3d(2)), patched(model)),
        torch.randn(4, 2, 3, 3, 3),
    )
    for one in models:
        call_for_per_sample_grads(one)(input).sum().backward()
    assert_close(*([parameter.grad_sample for parameter in one.parameters()] for one in models))


def test_a_wrapper_gets_torchs_ops():
    model, input = network(), TwoTensor(volume(), volume())
    assert_close(patched(model)(input).b, model(input.b))


@pytest.mark.parametrize("at", range(4))
@pytest.mark.parametrize("clone", [copy.copy, nn.Module._replicate_for_data_parallel])
def test_a_shallow_clone_uses_its_own_weights_and_attributes(at, clone):
    layer = network()[at]
    clones = [clone(layer), clone(patched(layer))]  # the patched original is gone by the call
    for one in clones:
        one.stride = (1, 2, 1)
        one._parameters = {name: 2 * value for name, value in layer.named_parameters()}
        one.padding = 0 if at % 2 else (0, 0, 0)
    input = volume().repeat(1, 1 + (at == 2), 1, 1, 1)
    assert_close(clones[1](input), clones[0](input))
    assert len(ours_in(clones[1], input)) == 1


@pytest.mark.parametrize("at", range(4))
@pytest.mark.parametrize("patch_first", [False, True])
def test_a_change_to_torchs_class_is_obeyed(at, patch_first, monkeypatch):
    layer = patched(network()[at]) if patch_first else network()[at]
    monkeypatch.setattr(type(layer), "forward" if at else "_conv_forward", lambda *_: "changed")
    assert "replaced" in voxkern.patch(layer).left[""]
    assert layer(volume()) == "changed"


def test_a_change_of_class_is_obeyed():
    layer = patched(nn.MaxPool1d(2))
    layer.__class__ = type("Negated", (nn.MaxPool1d,), {"forward": lambda _, input: -input})
    assert layer(torch.ones(1, 1, 2)).tolist() == [[[-1, -1]]]


def test_other_models_stay_on_torch():
    patched(model := network())
    assert ours_in(model, volume()) == []


def test_a_pickle_is_patched_in_a_new_process(tmp_path):
    torch.save(patched(nn.Conv3d(1, 1, 1)), tmp_path / "model.pt")
    code = "import torch; print(torch.load('model.pt', weights_only=False)(torch.ones([1] * 5)).grad_fn)"
    assert "voxkern" in subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)


@pytest.mark.versions
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "convert", [torch.jit.trace, lambda model, _: torch.jit.script(model)], ids=["trace", "script"]
)
def test_torchscript_can_be_saved(convert):
    model, input = network(), volume()
    torch.jit.save(convert(patched(model), input), file := io.BytesIO())
    assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(input), model(input))


@pytest.mark.versions
@pytest.mark.parametrize("strict", [False, True])
def test_export_shows_torchs_own_ops_under_its_back_end_alone(strict):
    def ops(model):
        graph = torch.export.export(model, (volume(),), strict=strict).graph
        return [str(node.target) for node in graph.nodes if node.op == "call_function"]

    model = network().to(memory_format=torch.channels_last_3d)
    with voxkern.backend("torch"):
        assert ops(patched(model)) == ops(model)
    assert not any("aten.conv" in op for op in ops(patched(model)))


def strided_layers(rank):
    conv, transposed, max_pool, avg_pool = (
        getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose", "MaxPool", "AvgPool")
    )
    yield from (
        conv(4, 6, 3, padding=1, padding_mode=mode) for mode in ("zeros", "reflect", "replicate", "circular")
    )
    yield from (
        conv(4, 4, 3, groups=4),
        conv(4, 1, 1),
        conv(4, 6, 2, dilation=2),
        conv(4, 6, 3, padding="same"),
    )
    yield from (
        transposed(4, 6, 2, 2),
        transposed(4, 4, 3, groups=2),
        max_pool(2),
        avg_pool(2),
        avg_pool(3, 1, 1),
    )


def strided_inputs(rank, dtype):
    for batch, size in (2, 5), (1, 5), (1, 9):
        input = torch.randn(batch, 4, *[size] * rank, dtype=dtype, device=DEVICE)
        last = input.movedim(1, -1).contiguous().movedim(-1, 1)
        yield from (input, last, last[..., 1:], last[0], input.transpose(-1, -2 if rank > 1 else -1))


def strides_of(run, layer, input, trains):
    """A size of 1 has no stride that a view could tell."""
    results = [run(input := input.detach().requires_grad_(trains))]
    if trains:
        results += torch.autograd.grad(results[0], [input, *layer.parameters()], torch.ones_like(results[0]))
    return [[step for step, size in zip(one.stride(), one.shape, strict=True) if size > 1] for one in results]


@pytest.mark.versions
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_outputs_and_gradients_have_torchs_strides(rank, dtype):
    formats = [
        torch.contiguous_format,
        *{2: [torch.channels_last], 3: [torch.channels_last_3d]}.get(rank, []),
    ]
    wrong = []
    for layer, weights in itertools.product(strided_layers(rank), formats):
        ours = patched(layer.to(DEVICE, dtype, memory_format=weights))
        for input, trains in itertools.product(strided_inputs(rank, dtype), [False, True]):
            found, expected = (strides_of(one, one, input, trains) for one in (ours, layer))
            wrong += [(layer, weights, input.shape, input.stride(), found, expected)] * (found != expected)
    assert wrong == []


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_torch_runs_a_convolution_where_cudnn_would_drop_the_weight_gradients_format(kind):
    layer = patched(kind(4, 6, 3).to(DEVICE, memory_format=torch.channels_last))
    last = torch.randn(5, 5, 4, device=DEVICE).movedim(-1, 0)
    inputs = last, last[None], last.contiguous(), torch.stack([last, last], 1).transpose(0, 1)
    assert [len(ours_in(layer, input)) for input in inputs] == [0, 0, 1, 1]
    with torch.no_grad():
        assert len(ours_in(layer, last)) == 1


@pytest.mark.versions
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_compiled_model_has_torchs_strides_and_no_convolution_of_torchs(dtype):
    torch.compiler.reset()
    layer, input = (
        nn.Conv3d(2, 3, 2).to(DEVICE, dtype, memory_format=torch.channels_last_3d),
        volume().to(dtype),
    )
    ours, theirs = (
        torch.compile(one, backend="aot_eager", fullgraph=True) for one in (patched(layer), layer)
    )
    assert ours(input).stride() == theirs(input).stride()
    assert "aten::convolution" not in called_ops(lambda: ours(input))


@pytest.mark.versions
@pytest.mark.parametrize("order", [(False, True), (True, False)])
def test_a_patched_and_an_unpatched_model_never_share_compiled_code(order):
    torch.compiler.reset()
    patched(model := network())
    for is_patched in order * 2:
        compiled = torch.compile(patched(model) if is_patched else model, backend="eager")
        compiled(volume())
        assert len(ours_in(compiled, volume())) == 4 * is_patched


def test_a_mode_sees_torchs_functions_above_ours():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            return 2 * result if function in (F.conv3d, F.max_pool3d) else result

    ours, input = patched(model := network()), volume()
    with torch.device(DEVICE), Doubling(), Doubling():
        assert_close(ours(input), model(input))
        assert len(ours_in(ours, input)) == 4


def test_a_borrowed_method_still_works():
    patched(pool := nn.MaxPool1d(2))
    other, input = nn.MaxPool1d(3), torch.randn(1, 1, 6)
    other.forward = pool.forward
    assert list(voxkern.patch(other).left) == [""]
    assert_close(other(input), pool(input))
    vars(plain := nn.Module()).update(vars(pool))
    assert_close(nn.MaxPool1d.forward(plain, input), pool(input))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "run",
    [
        lambda layer, input: torch.func.functionalize(layer)(input),
        lambda layer, input: torch.func.jacfwd(torch.func.jacfwd(lambda x: layer(x).sin().sum()))(input),
        lambda layer, input: torch.tensor(layer(input.to("meta")).shape),
        lambda layer, input: layer(input[:0, :, :0]),
    ],
    ids=["functionalize", "nested forward mode", "meta", "empty"],
)
def test_calls_that_only_torch_takes(run):
    layer, input = nn.Conv2d(1, 2, 2, padding=1), torch.randn(1, 1, 2, 2)
    assert_close(run(patched(layer), input), run(layer, input))


def test_a_checkpoint_may_be_recomputed_outside_the_back_ends_block():
    ours, input = patched(model := network().cpu()), volume().cpu()
    with voxkern.backend("torch"):
        output = torch.utils.checkpoint.checkpoint(ours, input, use_reentrant=False)
    assert_close(
        torch.autograd.grad(output.square().sum(), list(ours.parameters())), results_of(model, input)[1:]
    )


def test_a_checkpoint_is_repeated_with_our_ops_though_the_backward_pass_asks_for_torchs():
    """torch's pooling saves its input and ours does not, so each tanh would get the wrong saved tensor."""
    model, input = nn.Sequential(nn.AvgPool3d(3, 1, 1), nn.Tanh(), nn.Tanh()), volume().requires_grad_()
    output = torch.utils.checkpoint.checkpoint(patched(model), input, use_reentrant=False)
    with voxkern.backend("torch"), FlopCounterMode(display=False):
        output.sum().backward()
    assert_close(input.grad, torch.autograd.grad(model(input).sum(), input)[0])


def test_onnx_export_needs_no_block(monkeypatch):
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    graph = torch.export.export(patched(network()), (volume(),)).graph
    assert not any("voxkern" in str(node.target) for node in graph.nodes)
