"""`patch` and `unpatch`: what they reroute, what they leave, and what survives."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

import voxkern
from tests.harness import DEVICE, called_ops, kernels


def network():
    return nn.Sequential(
        nn.Conv3d(2, 4, 3, padding="same", padding_mode="reflect"),
        nn.MaxPool3d(2, ceil_mode=True),
        nn.ConvTranspose3d(4, 2, 2, 2),
        nn.AvgPool3d(2, 1, 1, count_include_pad=False),
    ).to(DEVICE, torch.float64)


def volume():
    return torch.randn(2, 2, 3, 4, 5, dtype=torch.float64, device=DEVICE)


def results_of(model, input):
    output = model(input)
    return output, *torch.autograd.grad(output.square().sum(), list(model.parameters()))


def ours_in(model, input):
    return [name for name in called_ops(lambda: model(input)) if name.startswith("voxkern::")]


def test_a_patched_model_runs_the_kernels_and_unpatch_restores_it():
    model, input = network(), volume()
    expected, attributes = results_of(model, input), [set(vars(layer)) for layer in model]
    voxkern.patch(model)
    report = voxkern.patch(model)  # twice is once
    with kernels():
        assert_close(results_of(model, input), expected)
    assert (list(report.patched), report.left) == (["0", "1", "2", "3"], {})
    assert len(ours_in(model, input)) == 4
    voxkern.unpatch(model)
    assert ([set(vars(layer)) for layer in model], ours_in(model, input)) == (attributes, [])


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose", "MaxPool", "AvgPool"])
def test_lower_ranks(kind, rank):
    layer, input = (
        getattr(nn, f"{kind}{rank}d")(*(2, 3) * ("Conv" in kind), 3, 2, 1),
        torch.randn(2, 2, *[5] * rank),
    )
    extra = [[10] * rank] * (kind == "ConvTranspose")
    expected = layer(input, *extra)
    assert str(voxkern.patch(layer)).endswith(f"{rank}d (the model itself)")
    assert_close(layer(input, *extra), expected)
    assert len(ours_in(layer, input)) == 1
    with torch.no_grad():
        frozen = layer(input)
    assert frozen.add_(torch.ones((), requires_grad=True)).requires_grad  # refused of a view


@pytest.mark.parametrize(
    "layer", [nn.ConvTranspose1d(2, 2, 2), nn.MaxPool1d(2)], ids=["transposed", "pooling"]
)
def test_a_patched_layer_exports_as_the_whole_model(layer):
    voxkern.patch(layer)
    sizes, input = {"input": {0: torch.export.Dim.DYNAMIC}}, torch.randn(3, 2, 4)
    exported = torch.export.export(layer, (torch.randn(2, 2, 4),), dynamic_shapes=sizes).module()
    assert_close(exported(input), layer(input))


def test_classes_parameters_optimiser_state_and_hooks_survive():
    model, input, seen = network(), volume(), []
    model[0].to(memory_format=torch.channels_last_3d)
    model[0].register_forward_hook(lambda *_: seen.append("forward"))
    model[2].register_full_backward_hook(lambda *_: seen.append("backward"))
    twin = copy.deepcopy(model)
    optimisers = [torch.optim.Adam(one.parameters()) for one in (model, twin)]

    def step():
        for one, optimiser in zip((model, twin), optimisers, strict=True):
            optimiser.zero_grad()
            one(input).square().sum().backward()
            optimiser.step()

    def identity():
        parameters = [(id(one), one.data_ptr(), one.stride()) for one in model.parameters()]
        return parameters, [(id(one), type(one)) for one in model.modules()], repr(model)

    step()
    before = identity()
    voxkern.patch(model)
    step()
    assert identity() == before
    assert_close(model.state_dict(), twin.state_dict())
    assert seen == ["forward", "backward"] * 4


@pytest.mark.parametrize("patch_first", [False, True])
def test_parametrisations_survive_and_run_once(patch_first):
    models, input = [], volume()
    for is_patched in False, True:
        torch.manual_seed(0)
        models.append(model := network())
        if is_patched and patch_first:
            voxkern.patch(model)
        parametrizations.weight_norm(model[0])
        parametrizations.spectral_norm(model[2])  # each read of its weight changes its state
        if is_patched:
            assert "Conv3d runs conv3d" in voxkern.patch(model).patched.values()
    assert_close(*(results_of(model, input) for model in models))
    assert_close(*(model.state_dict() for model in models))
    for model in models:
        parametrize.remove_parametrizations(model[0], "weight")
    assert_close(models[0](input), copy.deepcopy(models[1])(input))
    assert len(ours_in(models[1], input)) == 4


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_patched_and_uses_its_own_parameters(duplicate):
    model, input = network(), volume()
    expected = model(input)
    voxkern.patch(model)
    twin = duplicate(model)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    del model
    assert_close(twin(input), expected)
    assert len(ours_in(twin, input)) == 4


def test_the_names_that_pickles_hold():
    voxkern.patch(model := network())
    stored = pickle.dumps(model.cpu())
    assert all(name in stored for name in (b"voxkern.nn._routes", b"Mark", b"_voxkern_mark"))


def test_a_data_parallel_replica_uses_its_own_parameters():
    voxkern.patch(layer := nn.ConvTranspose1d(1, 1, 1))
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.full((1, 1, 1), 3.0), None
    assert replica(torch.ones(1, 1, 1)).item() == 3


def test_a_deleted_model_is_freed_without_the_collector():
    voxkern.patch(model := network())
    weight = weakref.ref(model[0].weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


class Doubled(nn.Conv1d):
    def forward(self, input):
        return 2 * super().forward(input)


class Standardised(nn.Conv1d):
    def _conv_forward(self, input, weight, bias):
        return super()._conv_forward(input, weight - weight.mean(), bias)


class Cropped(nn.ConvTranspose1d):
    def forward(self, input):
        return super().forward(input)[..., 1:]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_subclasses_keep_their_behaviour_and_the_report_gives_reasons():
    wrapped = nn.MaxPool1d(1)
    wrapped.forward = lambda input: input + 1
    layers = {
        "lazy": nn.LazyConv1d(2, 1),
        "doubled": Doubled(2, 2, 2),
        "standardised": Standardised(2, 2, 2),
        "cropped": Cropped(2, 2, 2),
        "wrapped": wrapped,
        "ours": voxkern.nn.Conv1d(2, 2, 1),
        "scripted": torch.jit.trace(nn.Conv1d(2, 2, 1), torch.ones(1, 2, 3)),
        "adaptive": nn.AdaptiveAvgPool1d(2),
        "other": nn.ReLU(),
    }
    model, input = nn.Sequential(), torch.randn(1, 2, 9)
    for name, layer in layers.items():
        model.add_module(name, layer)
    report = voxkern.patch(model)
    output = model(input)
    assert len(ours_in(model, input)) == 4
    voxkern.unpatch(model)
    assert_close(output, model(input))
    assert str(report).splitlines() == [
        "voxkern patched 3 layers and left 5.",
        "Patched:",
        "    1  LazyConv1d runs conv1d (lazy)",
        "    1  Doubled runs conv1d, wherever its own forward calls torch's (doubled)",
        "    1  Standardised runs conv1d, wherever its own _conv_forward calls torch's (standardised)",
        "Left:",
        "    1  Cropped: its class has a forward of its own (cropped)",
        "    1  MaxPool1d: something else has replaced its forward; patch the model before that (wrapped)",
        "    1  Conv1d: it is voxkern's already (ours)",
        "    1  TopLevelTracedModule: it is TorchScript, of a Conv1d (scripted)",
        "    1  AdaptiveAvgPool1d: voxkern has no kernel for it (adaptive)",
    ]


def test_unpatch_reaches_a_method_that_was_wrapped_since():
    voxkern.patch(pool := nn.MaxPool1d(2))
    inner, input = pool.forward, torch.arange(4.0).view(1, 1, 4)
    pool.forward = lambda input: inner(input) + 1
    assert "it was patched before" in voxkern.patch(pool).left[""]
    assert len(ours_in(pool, input)) == 1
    voxkern.unpatch(pool)
    assert (ours_in(pool, input), pool(input).tolist()) == ([], [[[2, 4]]])


def test_later_changes_to_a_layer_and_inputs_that_only_torch_takes():
    layer, plain, pool = nn.Conv2d(1, 1, 3), nn.Conv2d(1, 1, 3), nn.MaxPool2d(2)
    plain.load_state_dict(layer.state_dict())
    voxkern.patch(nn.Sequential(layer, pool))
    for one in layer, plain:
        one.padding_mode, one._reversed_padding_repeated_twice = "circular", (2, 1, 0, 1)
    assert_close(layer(image := torch.randn(1, 1, 4, 4)), plain(image))
    assert pool(torch.arange(4).view(1, 2, 2)).item() == 3


@pytest.mark.versions
def test_a_patched_model_compiles_exports_and_traces():
    torch.compiler.reset()
    model, input = network(), volume()
    expected = results_of(model, input)
    voxkern.patch(model)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(results_of(compiled, input), expected)
    assert len(ours_in(compiled, input)) == 4
    assert_close(results_of(torch.export.export(model, (input,)).module(), input), expected)
    assert_close(torch.fx.symbolic_trace(model)(input), expected[0])


def test_repeated_blocks_share_their_compiled_code():
    torch.compiler.reset()
    blocks, input, graphs = nn.ModuleList(network() for _ in range(3)), volume(), []
    expected = [block(input) for block in blocks]
    voxkern.patch(blocks)

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    def run(block):
        return block(input)

    assert_close([run(block) for block in blocks], expected)
    assert len(graphs) == 1


def test_only_a_module_can_be_patched():
    for function in voxkern.patch, voxkern.unpatch:
        with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, but got OrderedDict"):
            function(network().state_dict())
