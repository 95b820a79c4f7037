"""`patch` on other people's models, small and randomly initialised, beside their unpatched twins."""

import copy
import importlib
import inspect
import itertools

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.testing import assert_close

import voxkern
from bench.autoencoders import AUTOENCODERS
from tests.harness import DEVICE, called_ops, kernels, without_float32_casts
from tests.nn.test_drop_in import strides_of

pytestmark = pytest.mark.xdist_group("models")  # their libraries are slow to import


def monai(name, **settings):
    return getattr(pytest.importorskip("monai.networks.nets"), name)(**settings)


def diffusers(name, **settings):
    return getattr(pytest.importorskip("diffusers"), name)(**settings)


def nnunet():
    unet = pytest.importorskip("dynamic_network_architectures.architectures.unet")
    norm = {
        "norm_op": torch.nn.InstanceNorm3d,
        "norm_op_kwargs": {"affine": True},
        "nonlin": torch.nn.LeakyReLU,
    }
    kernel_sizes, strides = [(1, 3, 3), 3], [1, (1, 2, 2)]
    return unet.PlainConvUNet(1, 2, (4, 8), torch.nn.Conv3d, kernel_sizes, strides, 2, 3, 1, True, **norm)


ENDS = {"in_channels": 1, "out_channels": 3}
VIDEO = {
    "latent_channels": 4,
    "block_out_channels": (8, 8, 8, 8),
    "layers_per_block": 1,
    "norm_num_groups": 2,
}
# Each with the shape of an input.
MODELS = {
    "UNet": (
        lambda: monai("UNet", spatial_dims=3, **ENDS, channels=(4, 8, 8), strides=(2, 2), num_res_units=1),
        (2, 1, 8, 8, 8),
    ),
    "SegResNet": (
        lambda: monai("SegResNet", **ENDS, blocks_down=(1, 1), blocks_up=(1,), upsample_mode="deconv"),
        (2, 1, 8, 8, 8),
    ),
    "UNETR": (
        lambda: monai(
            "UNETR", **ENDS, img_size=(16, 16, 32), feature_size=2, hidden_size=8, mlp_dim=8, num_heads=2
        ),
        (1, 1, 16, 16, 32),
    ),
    "MedNeXt": (
        lambda: monai(
            "MedNeXt",
            **ENDS,
            init_filters=4,
            kernel_size=3,
            blocks_down=(1,),
            blocks_bottleneck=1,
            blocks_up=(1,),
            use_residual_connection=True,
        ),
        (2, 1, 8, 8, 8),
    ),
    "PlainConvUNet": (nnunet, (2, 1, 3, 8, 8)),
    "Wan": (
        lambda: diffusers(
            "AutoencoderKLWan",
            base_dim=4,
            z_dim=4,
            dim_mult=[1, 1, 2],
            num_res_blocks=1,
            temperal_downsample=[True, True],
        ),
        (1, 3, 9, 8, 8),
    ),
    "HunyuanVideo": (lambda: diffusers("AutoencoderKLHunyuanVideo", **VIDEO), (1, 3, 5, 16, 16)),
    "CogVideoX": (lambda: diffusers("AutoencoderKLCogVideoX", **VIDEO), (1, 3, 17, 16, 16)),
}
CAUSAL = ["Wan", "HunyuanVideo", "CogVideoX"]


def twins(name, **options):
    build, shape = MODELS[name]
    plain = build().to(DEVICE, torch.float64)
    report = voxkern.patch(patched := copy.deepcopy(plain), **options)
    return plain, patched, report, torch.randn(shape, dtype=torch.float64, device=DEVICE)


def run(model, input):
    output = model(input)
    return getattr(output, "sample", output)


def results_of(forward, model, input):
    output = forward(model, input := input.detach().requires_grad_())
    weights = torch.arange(output.numel(), device=DEVICE).cos().view(output.shape)
    leaves = [input, *model.parameters()]
    return output, *torch.autograd.grad((output * weights).sum(), leaves, materialize_grads=True)


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_match_and_no_convolution_is_left(name):
    plain, patched, report, input = twins(name)
    assert_close(results_of(run, patched, input), results_of(run, plain, input))
    assert patched.state_dict().keys() == plain.state_dict().keys()
    assert not report.left
    called = called_ops(lambda: run(patched, input))
    assert "voxkern::conv3d" in called
    assert not {"aten::convolution", "aten::instance_norm", "aten::group_norm"} & set(called)
    assert any("causal_conv3d" in text for text in report.patched.values()) == (name in CAUSAL)
    assert ("voxkern::continued_conv3d" in called) == (name in ("Wan", "CogVideoX"))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sweep] * (name != "UNet")) for name in MODELS]
)
def test_training_in_channels_last_follows_the_same_loss_curve(name):
    *models, _, input = twins(name, channels_last=True)
    target, curves = torch.randn_like(run(models[0], input)), []
    for model in models:
        optimiser = torch.optim.SGD(model.parameters(), 1e-2, momentum=0.5)
        curves.append(losses := [])
        for _ in range(5):
            optimiser.zero_grad()
            loss = (run(model, input) - target).square().mean()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    assert_close(*curves, rtol=1e-7, atol=0)
    assert curves[0][-1] < curves[0][0]


def test_a_u_net_through_the_kernels():
    plain, patched, _, input = twins("PlainConvUNet")
    with kernels():
        found = results_of(run, patched, input[:1, :, :, :4])
    assert_close(found, results_of(run, plain, input[:1, :, :, :4]))


@pytest.mark.sweep
@without_float32_casts()
def test_the_wan_decoder_through_the_kernels():
    plain, patched, _, _ = twins("Wan")
    latents = torch.randn(1, 4, 3, 1, 2, dtype=torch.float64, device=DEVICE)
    with kernels():
        found = results_of(lambda model, z: model.decode(z).sample, patched, latents)
    assert_close(found, results_of(lambda model, z: model.decode(z).sample, plain, latents))


def test_monais_tensors_keep_their_metadata():
    plain, patched, _, input = twins("UNet")
    input = pytest.importorskip("monai.data").MetaTensor(input, meta={"patient": 7})
    output = patched(input)
    assert output.meta["patient"] == 7
    assert_close(output, plain(input))


def video_class(name):
    pytest.importorskip("diffusers")
    file = {"Wan": "wan", "HunyuanVideo": "hunyuan_video", "CogVideoX": "cogvideox"}[name]
    return getattr(
        importlib.import_module(f"diffusers.models.autoencoders.autoencoder_kl_{file}"), f"{name}CausalConv3d"
    )


@pytest.mark.parametrize(
    ("name", "settings", "cached", "is_causal"),
    [
        ("Wan", {"kernel_size": 3, "padding": 1}, None, True),
        ("Wan", {"kernel_size": 3, "padding": (1, 0, 1)}, 1, True),
        ("Wan", {"kernel_size": 3, "padding": 1, "stride": 2}, 3, True),
        ("Wan", {"kernel_size": 1}, 2, True),
        ("Wan", {"kernel_size": (3, 1, 1), "stride": (2, 1, 1)}, 1, False),
        ("HunyuanVideo", {"stride": 2}, None, True),
        ("HunyuanVideo", {"pad_mode": "constant"}, None, True),
        ("HunyuanVideo", {"pad_mode": "reflect"}, None, False),
        ("HunyuanVideo", {"kernel_size": (3, 3, 1)}, None, False),
        ("HunyuanVideo", {"padding": 1}, None, False),
        ("CogVideoX", {"kernel_size": (3, 1, 3)}, None, True),
        ("CogVideoX", {"kernel_size": (5, 3, 3)}, None, True),
        ("CogVideoX", {"kernel_size": (5, 3, 3), "stride": 2}, 4, True),
        ("CogVideoX", {"kernel_size": 3, "pad_mode": "replicate"}, 2, True),
        ("CogVideoX", {"kernel_size": 3}, 1, False),
        ("CogVideoX", {"kernel_size": 3, "dilation": 2}, None, False),
        ("CogVideoX", {"kernel_size": 1}, None, False),
    ],
    ids=str,
)
def test_each_causal_layer_in_each_of_its_uses(name, settings, cached, is_causal, monkeypatch):
    layer = video_class(name)(2, 3, **settings).double()
    inputs = [torch.randn(2, 2, frames, 4, 5).double() for frames in (3, cached) if frames]
    expected, calls = layer(*inputs), []
    voxkern.patch(layer)
    monkeypatch.setattr(
        "voxkern.nn._video_layers.causal_conv3d",
        lambda *a, **k: calls.append(1) or voxkern.causal_conv3d(*a, **k),
    )
    assert_close(layer(*inputs), expected)
    assert bool(calls) == is_causal


@pytest.mark.parametrize("name", CAUSAL)
def test_a_version_that_is_not_recognised_gets_the_plain_rerouting(name):
    known = video_class(name)

    def forward(self, input):
        return known.forward(self, input.flip(2))

    layer, input = type(known.__name__, (known,), {"forward": forward})(2, 2, 3), torch.randn(1, 2, 3, 4, 4)
    expected = layer(input)
    assert "causal_conv3d" not in str(voxkern.patch(layer))
    assert_close(layer(input), expected)
    assert "voxkern::conv3d" in called_ops(lambda: layer(input))


def test_a_copy_of_a_known_layer_is_recognised_under_another_name():
    pytest.importorskip("diffusers")
    plain, clip = AUTOENCODERS["Qwen-Image"].make(is_small=True).double(), torch.randn(1, 3, 5, 8, 8).double()
    report = voxkern.patch(patched := copy.deepcopy(plain))
    assert "QwenImageCausalConv3d runs causal_conv3d" in report.patched.values()
    assert_close(run(patched, clip), run(plain, clip))
    assert "voxkern::continued_conv3d" in called_ops(lambda: run(patched, clip))


@pytest.mark.parametrize("name", ["LTX", "Cosmos"])
def test_the_report_lists_each_layer_that_still_copies(name):
    pytest.importorskip("diffusers")
    model = AUTOENCODERS[name].make(is_small=True)
    causal = {path for path, layer in model.named_modules() if "CausalConv" in type(layer).__name__}
    assert (
        {path for path, why in voxkern.patch(model).left.items() if "still copies" in why} == causal != set()
    )


@pytest.mark.parametrize("name", CAUSAL[1:])
@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_on_the_inner_layer_still_sees_its_padded_input(name, is_global):
    layer, frames = video_class(name)(2, 2, 3), []
    voxkern.patch(layer)
    register = register_module_forward_pre_hook if is_global else layer.conv.register_forward_pre_hook
    with register(lambda _, inputs: frames.append(inputs[0].shape[2])):
        layer(torch.randn(1, 2, 3, 4, 4))
    assert frames == [3] * is_global + [5]


@pytest.mark.parametrize("name", CAUSAL)
@pytest.mark.parametrize("patch_first", [False, True])
def test_a_replaced_conv_forward_still_runs(name, patch_first):
    layer = video_class(name)(2, 2, 3, **{"padding": 1} if name == "Wan" else {})
    if patch_first:
        voxkern.patch(layer)
    getattr(layer, "conv", layer)._conv_forward = lambda input, *_: torch.full_like(input, 7)
    if not patch_first:
        voxkern.patch(layer)
    assert layer(torch.randn(1, 2, 3, 4, 4))[0].eq(7).all()


@pytest.mark.parametrize("name", CAUSAL[1:])
def test_patching_again_notices_a_new_inner_layer(name):
    class Constant(torch.nn.Conv3d):
        def forward(self, input):
            return torch.full_like(input, 7)

    voxkern.patch(layer := video_class(name)(2, 2, 3))
    layer.conv = Constant(2, 2, 3)
    assert "causal_conv3d" not in str(voxkern.patch(layer))
    assert layer(torch.randn(1, 2, 3, 4, 4))[0].eq(7).all()


@pytest.mark.parametrize("name", CAUSAL)
def test_a_patched_causal_layer_keeps_its_parameters_names(name):
    layer = video_class(name)(2, 2, 3)
    expected = list(inspect.signature(layer.forward).parameters)
    assert "causal_conv3d" in voxkern.patch(layer).patched[""]
    assert list(inspect.signature(layer.forward).parameters) == expected


@pytest.mark.parametrize("name", CAUSAL)
def test_a_patched_causal_layer_compiles_and_follows_autocast(name):
    torch.compiler.reset()
    layer, input = (
        video_class(name)(2, 2, 3, **{"padding": 1} if name == "Wan" else {}),
        torch.randn(1, 2, 3, 4, 4),
    )
    inputs = [input] if name == "HunyuanVideo" else [input, torch.randn(1, 2, 2, 4, 4)]
    with torch.autocast("cpu", torch.bfloat16):
        expected = layer(*inputs)
        voxkern.patch(layer)
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        assert_close(compiled(*inputs), expected)
        called = called_ops(lambda: compiled(*inputs))
    assert ("voxkern::conv3d" if name == "HunyuanVideo" else "voxkern::continued_conv3d") in called
    assert not any("pad" in op for op in called)


def test_a_causal_layer_that_is_not_recognised_is_reported():
    pytest.importorskip("diffusers")
    from diffusers.models.autoencoders.autoencoder_kl_ltx import LTXVideoCausalConv3d

    report = voxkern.patch(LTXVideoCausalConv3d(4, 4, 3))
    assert (list(report.patched), list(report.left)) == (["conv"], [""])


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *((name, "_conv_forward") for name in CAUSAL),
        ("Wan", "forward"),
        ("CogVideoX", "fake_context_parallel_forward"),
    ],
)
def test_a_later_change_to_a_method_that_a_causal_layer_skips_is_obeyed(name, method, monkeypatch):
    layer = video_class(name)(2, 2, 3, **{"padding": 1} if name == "Wan" else {})
    voxkern.patch(layer)
    owner = type(layer) if method.startswith("fake") else torch.nn.Conv3d
    monkeypatch.setattr(owner, method, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        layer(torch.randn(1, 2, 3, 4, 4))


@pytest.mark.parametrize("name", CAUSAL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_causal_layer_has_torchs_strides(name, dtype):
    formats = torch.contiguous_format, torch.channels_last_3d
    for weights, inputs, trains in itertools.product(formats, formats, [False, True]):
        layer = video_class(name)(4, 6, 3, **{"padding": 1} if name == "Wan" else {})
        voxkern.patch(ours := copy.deepcopy(layer.to(dtype, memory_format=weights)))
        input = torch.randn(2, 4, 3, 4, 5).to(dtype, memory_format=inputs)
        found, expected = (
            strides_of(lambda x, one=one: one(x)[0] if name == "CogVideoX" else one(x), one, input, trains)
            for one in (ours, layer)
        )
        assert found == expected, (weights, inputs, trains)
