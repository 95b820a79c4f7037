"""Coordinates in a whole model: converting its convolutions, and giving it a crop's extent."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close

import voxkern
from tests.harness import DEVICE
from tests.simnets.harness import both_back_ends
from voxkern.nn import AddCoords, CoordConv1d, CoordConv2d, CoordConv3d


def changed(layer, **attributes):
    vars(layer).update(attributes)
    return layer


def patched(layer):
    assert voxkern.patch(layer).patched
    return layer


@both_back_ends
@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (CoordConv1d, lambda: nn.Conv1d(2, 3, 4, padding="same", padding_mode="reflect", bias=False)),
        (CoordConv2d, lambda: nn.Conv2d(2, 3, (2, 3), (2, 1), (0, 2), (1, 2), padding_mode="circular")),
        (CoordConv2d, lambda: changed(nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), padding=(0, 0))),
        (CoordConv2d, lambda: patched(nn.Conv2d(2, 3, 3))),
        (
            CoordConv2d,
            lambda: voxkern.nn.Conv2d(2, 3, (1, 2), 2, ("same", 1), layout="NCHW", spatial="WH"),
        ),
        (CoordConv3d, lambda: nn.Conv3d(2, 3, 2, padding=1)),
    ],
    ids=["1d", "2d", "padding set later", "patched", "named", "3d"],
)
def test_from_conv_gives_the_same_outputs(kind, make, back_end):
    conv = make().to(DEVICE, torch.float64)
    input = torch.randn(2, 2, *(5, 4, 3)[: len(conv.kernel_size)], dtype=torch.float64, device=DEVICE)
    attributes, expected = dict(vars(conv)), conv(input)
    with back_end():
        assert_close(kind.from_conv(conv)(input), expected, rtol=0, atol=1e-12)
    assert vars(conv) == attributes


def test_from_conv_keeps_the_layers_state_and_draws_nothing():
    conv = nn.Conv2d(2, 3, 2).to(dtype=torch.bfloat16, memory_format=torch.channels_last).eval()
    conv.bias.requires_grad_(False)
    generator = torch.get_rng_state()
    layer = CoordConv2d.from_conv(conv)
    assert torch.equal(torch.get_rng_state(), generator)
    assert (layer.training, layer.weight.requires_grad, layer.bias.requires_grad) == (False, True, False)
    assert layer.weight.dtype == layer.bias.dtype == torch.bfloat16
    assert layer.weight.is_contiguous(memory_format=torch.channels_last)
    assert layer.bias.data_ptr() != conv.bias.data_ptr()
    assert CoordConv2d.from_conv(conv.to("meta")).weight.is_meta


def hooked(layer):
    layer.register_forward_hook(lambda layer, input, output: -output)
    return layer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Conv3d(2, 2, 1, groups=2), "groups must be 1"),
        (lambda: nn.Conv2d(2, 2, 1), "conv must be a torch.nn.Conv3d, but got Conv2d"),
        (lambda: nn.ConvTranspose3d(2, 2, 1), "but got ConvTranspose3d"),
        (lambda: nn.LazyConv3d(2, 1), "is lazy"),
        (lambda: voxkern.nn.CausalConv3d(2, 2, 1), "has a forward of its own"),
        (lambda: changed(nn.Conv3d(2, 2, 1), forward=torch.neg), "has a forward of its own"),
        (lambda: changed(nn.Conv3d(2, 2, 1), _conv_forward=torch.conv3d), "has a _conv_forward of its own"),
        (lambda: weight_norm(nn.Conv3d(2, 2, 1)), "is parametrised"),
        (lambda: hooked(nn.Conv3d(2, 2, 1)), "has hooks"),
        (lambda: nn.Conv3d(2, 2, 1, dtype=torch.cfloat), "dtype must be floating-point"),
    ],
)
def test_from_conv_refuses_what_it_cannot_reproduce(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CoordConv3d.from_conv(make())


EXTENT, OTHER = [[0.1, 0.5], [-1.0, 0.0]], [[2.0, 3.0], [0.0, 1.0]]


@pytest.fixture
def model():
    return nn.Sequential(AddCoords(spatial="HW"), CoordConv2d(3, 2, 2, spatial="HW"))


@pytest.fixture
def input():
    return torch.randn(2, 1, 4, 5)


def explicitly(model, input, first, second):
    return model[1](model[0](input, first), second)


@pytest.mark.parametrize(
    "extent",
    [EXTENT, {"W": EXTENT[1], "H": EXTENT[0]}, [EXTENT, OTHER], nn.Parameter(torch.tensor(EXTENT), False)],
    ids=["list", "dict", "per sample", "parameter"],
)
def test_a_block_gives_every_layer_its_extent(model, input, extent):
    model, input = model.double(), input.double()
    plain, expected, keys = model(input), explicitly(model, input, extent, extent), model.state_dict().keys()
    with voxkern.crop_extent(model, extent):
        assert torch.equal(model(input), expected)
        assert model.state_dict().keys() == keys
    assert torch.equal(model(input), plain)


def test_the_innermost_block_wins_and_an_argument_beats_it(model, input):
    pairs = (EXTENT, OTHER), (None, None), (OTHER, EXTENT), (EXTENT, EXTENT)
    expected = [explicitly(model, input, *pair) for pair in pairs]
    with voxkern.crop_extent(model, EXTENT):
        with voxkern.crop_extent(model[1], OTHER):
            found = [model(input)]
        with voxkern.crop_extent(model, None):
            found.append(model(input))
        found.append(explicitly(model, input, OTHER, None))
        with pytest.raises(ValueError, match="extent must be real"), voxkern.crop_extent(model, [[0, 1]]):
            model(input)
        found.append(model(input))
    assert_close(found, expected, rtol=0, atol=0)


def test_no_copy_keeps_the_extent(model, input):
    with voxkern.crop_extent(model, EXTENT):
        stored, deep, shallow = pickle.dumps(model), copy.deepcopy(model), map(copy.copy, model)
        copies = [pickle.loads(stored), deep, nn.Sequential(*shallow)]
    assert b"voxkern.nn._" not in stored
    assert_close([one(input) for one in copies], [model(input)] * 3, rtol=0, atol=0)


@pytest.mark.versions
def test_one_compiled_graph_serves_every_window(model, input):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    plain = compiled(input)
    for extent in EXTENT, OTHER, EXTENT[::-1]:
        expected = explicitly(model, input, extent, extent)
        with voxkern.crop_extent(compiled, extent):
            assert_close(compiled(input), expected)
    assert torch.equal(compiled(input), plain)
    assert counter.frame_count == 2  # with an extent and without


@pytest.mark.versions
def test_a_block_inside_a_compiled_function(model, input):
    def predict(input, extent):
        with voxkern.crop_extent(model, extent):
            return model(input)

    torch.compiler.reset()
    counter, plain = CompileCounterWithBackend("aot_eager"), model(input)
    compiled = torch.compile(predict, backend=counter, fullgraph=True)
    for extent in torch.tensor([EXTENT, OTHER, EXTENT[::-1]]):
        assert_close(compiled(input, extent), explicitly(model, input, extent, extent))
    assert counter.frame_count == 1
    assert torch.equal(model(input), plain)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": torch.neg}, "model must be a torch.nn.Module"),
        ({"model": nn.Conv2d(1, 1, 1)}, "model must hold an AddCoords or a CoordConv"),
        ({"extent": "all"}, "extent must be numbers"),
        ({"extent": [[0, torch.nan]] * 2}, "extent must be finite"),
        ({"extent": torch.ones(2, 2, requires_grad=True)}, "extent has no gradient"),
    ],
)
def test_a_bad_block_is_refused_on_entry(model, changes, message):
    block = voxkern.crop_extent(**{"model": model, "extent": EXTENT, **changes})
    with pytest.raises((TypeError, ValueError), match=message):
        block.__enter__()


@pytest.mark.parametrize("windows_at_once", [1, 5])
def test_monais_sliding_windows_get_the_volumes_coordinates(windows_at_once):
    infer = pytest.importorskip("monai.inferers").sliding_window_inference
    model = nn.Sequential(CoordConv3d(1, 4, 1, radius=True), nn.Tanh(), AddCoords(), nn.Conv3d(7, 2, 1))
    volume = torch.randn(2, 1, 6, 9, 7)

    def predict(windows, places):
        corners = torch.tensor([[(axis.start, axis.stop - 1) for axis in place[2:]] for place in places])
        with voxkern.crop_extent(model, corners / (torch.tensor(volume.shape[2:])[:, None] - 1) * 2 - 1):
            return model(windows)

    assert_close(infer(volume, (4, 6, 4), windows_at_once, predict, with_coord=True), model(volume))
    assert not torch.allclose(infer(volume, (4, 6, 4), windows_at_once, model), model(volume), atol=0.01)
