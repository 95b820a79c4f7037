"""`patch` on other people's models, small and randomly initialised, beside their unpatched twins."""

import copy

import pytest
import torch
from torch.testing import assert_close

import voxkern
from tests.harness import DEVICE, called_ops, kernels, without_float32_casts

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
