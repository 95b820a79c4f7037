"""Other people's models, small and randomly initialised, fused beside their stock twins."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import voxkern
from bench import models, traffic
from bench.autoencoders import AUTOENCODERS
from tests.deferred.harness import Body, appearance, assert_like_eager, fused, volume, watching
from tests.graph.test_autoencoders import assert_same
from tests.harness import DEVICE, SLOWEST, called_ops, kernels
from tests.nn.test_patch_models import MODELS
from voxkern.graph import calls

pytestmark = pytest.mark.xdist_group("models")  # their libraries are slow to import

TILES = {
    **dict.fromkeys(["Wan 2.1", "Qwen-Image"], (8, 8, 4, 4)),
    "Wan 2.2": (16, 16, 8, 8),
    "HunyuanVideo": (16, 16, 16, 8, 8, 12),
    "CogVideoX": (16, 16, 0.5, 0.5),
    "LTX": (32, 32, None, 16, 16),
    "Mochi": (8, 8, 8, 8),
    "HunyuanVideo 1.5": (32, 32, 2, 2, 0.5),
    "MagVit": (16, 16, None, 8, 8),
}
SETTINGS = ["plain", "tiling", "slicing", "FP8", "leaf_level", "block_level", "accelerate", "hooks"]
UNSUPPORTED = [("Cosmos", "tiling"), ("MagVit", "slicing")]  # by the stock models


def cases(settings, quick):
    """`make test` has the quick ones. The sweep has each model plain, and a third of the rest."""
    return [
        pytest.param(name, setting, marks=() if (name, setting) in quick else SLOWEST[: 1 + is_rare])
        for row, name in enumerate(AUTOENCODERS)
        for column, setting in enumerate(settings)
        for is_rare in [setting != "plain" and (row + column) % 3 != 1]
        if (name, setting) not in UNSUPPORTED
    ]


def autoencoder(name):
    pytest.importorskip("diffusers")
    torch.manual_seed(0)
    return AUTOENCODERS[name].make(is_small=True).to(DEVICE, torch.float64)


def set_up(model, name, setting, seen):
    if setting == "tiling":
        model.enable_tiling(*TILES[name])
        if name in ("Wan 2.1", "Wan 2.2"):
            model.spatial_compression_ratio = 4 * (model.config.patch_size or 1)  # the small model's
    elif setting == "slicing":
        model.enable_slicing()
    elif setting == "FP8":
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float64)
    elif setting.endswith("level"):
        pytest.importorskip("accelerate")
        from diffusers.hooks import apply_group_offloading

        apply_group_offloading(model, torch.device(DEVICE), offload_type=setting, num_blocks_per_group=1)
    elif setting == "accelerate":
        pytest.importorskip("accelerate").cpu_offload(model, torch.device(DEVICE))
    elif setting == "hooks":
        for layer in model.modules():
            layer.register_forward_hook(lambda layer, inputs, output: seen.append(output))


def round_trip(model, clip):
    latent = model.encode(clip).latent_dist.mode()
    return latent, model.decode(latent).sample


@pytest.mark.parametrize(("name", "setting"), cases(SETTINGS, [("Wan 2.1", "FP8"), ("MagVit", "plain")]))
@torch.no_grad()
def test_an_autoencoder_gives_stocks_results_and_no_convolution_is_left(name, setting):
    clip, found = volume(1 + (setting == "slicing"), 3, *AUTOENCODERS[name].clip), []
    for is_fused in False, True:
        set_up(model := autoencoder(name), name, setting, seen := [])
        if is_fused:
            voxkern.patch(model, fuse=True)
        with watching() as graphs:
            seen.extend(round_trip(model, clip))
        found.append([leaf for leaf in torch.utils._pytree.tree_leaves(seen) if torch.is_tensor(leaf)])
    assert appearance(found[1]) == appearance(found[0])
    assert_same(name, found[1], found[0])
    assert graphs.names["convolution"] > 10
    assert "aten.convolution" not in graphs.names


@pytest.mark.parametrize(("name", "setting"), cases(["plain", "FP8", "leaf_level"], [("MagVit", "plain")]))
@torch.no_grad()
def test_a_decoder_builds_no_padding_and_concatenates_no_cache(name, setting):
    model = autoencoder(name)
    latent, _ = round_trip(model, volume(1, 3, *AUTOENCODERS[name].clip))
    set_up(model, name, setting, [])
    voxkern.patch(model, fuse=True)
    with watching() as graphs:
        model.decode(latent)
    # The first layer reads the caller's latent through several views, each of which is copied by itself.
    dense = [conv for conv in graphs.keywords()[1:] if conv["settings"].groups == 1]
    parts = [conv["parts"][0] for conv in dense if conv["weight"].meta["val"].shape[2:].numel() > 1]
    built = [part for part in parts if re.search("aten.cat|pad|slice", str(part.target))]
    assert len(built) <= 2 * (name == "Cosmos")  # Its upsampling has two readers.
    # Mochi's chunked norms follow linear layers, whose results are real, so those chunks are not merged.
    assert {"silu", "rsqrt"} & set(graphs.names) == ({"silu"} if name == "Mochi" else set())
    assert graphs.keywords(calls.normalisation)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["Wan 2.1", "MagVit"])
@torch.no_grad()
def test_a_decoder_runs_through_the_kernels(name):
    model = autoencoder(name)
    latent = round_trip(model, volume(1, 3, *AUTOENCODERS[name].clip))[0][:, :, :2, :1, :2]
    with kernels():
        actual = fused(model).decode(latent).sample
    assert_same(name, actual, model.decode(latent).sample)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.sweep
@torch.inference_mode()
def test_wan_in_half_precision_is_as_accurate_as_stock(dtype, autocasts):
    model, latent = autoencoder("Wan 2.1").to(dtype).double(), volume(1, 4, 3, 4, 6).to(dtype)
    exact = model.decode(latent.double()).sample
    model, latent = (
        model.to(torch.float32 if autocasts else dtype),
        latent.to(torch.float32 if autocasts else dtype),
    )
    with torch.autocast(DEVICE, dtype, enabled=autocasts):
        stock, ours = (twin.decode(latent).sample for twin in (model, fused(model)))
    assert (ours.dtype, ours.stride()) == (stock.dtype, stock.stride())
    assert (ours - exact).norm() <= 1.5 * (stock - exact).norm()


@pytest.mark.sweep
@pytest.mark.parametrize("stores_fp8", [False, True])
@pytest.mark.parametrize("size", [(21, 60, 104), (3, 30, 52), (1, 32, 32), (2, 8, 8)], ids=str)
def test_wans_counted_peak_is_below_stocks(size, stores_fp8):
    pytest.importorskip("diffusers")
    wan = AUTOENCODERS["Wan 2.1"]._replace(latent=(1, 16, *size))
    stock, ours = (traffic.totals(traffic.decoding(wan, way, stores_fp8))[2] for way in ("torch", "fused"))
    assert ours <= stock * (0.72 if size[0] == 21 else 1)


NETWORKS = {name: MODELS[name] for name in ("UNet", "SegResNet", "UNETR", "MedNeXt")} | {
    "PlainConvUNet": (lambda: models.nnunet((4, 8, 8)), (2, 1, 8, 8, 8)),
    "ResidualEncoderUNet": (lambda: models.nnunet((4, 8, 8), residual=True), (2, 1, 8, 8, 8)),
    "DynUNet": (
        lambda: models.monai("DynUNet", 3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], [4, 8, 8]),
        (2, 1, 8, 8, 8),
    ),
    "AttentionUnet": (lambda: models.monai("AttentionUnet", 3, 1, 2, (4, 8, 8), (2, 2)), (2, 1, 8, 8, 8)),
    "2D UNet": (lambda: models.monai("BasicUNet", 2, features=(4,) * 6), (2, 1, 32, 32)),
    "SwinUNETR": (lambda: models.swin_unetr(12, spatial_dims=2), (1, 1, 64, 64)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sweep] * ("UNet" not in name[-4:])) for name in NETWORKS]
)
@torch.inference_mode()
def test_a_network_in_sliding_windows_and_on_monais_tensors(name):
    inferers, data = (pytest.importorskip(f"monai.{part}") for part in ("inferers", "data"))
    pytest.importorskip("dynamic_network_architectures")
    build, (_, channels, *window) = NETWORKS[name]
    model, found = build().to(DEVICE, torch.float64).eval(), []
    scan = data.MetaTensor(volume(1, channels, *[size + 3 for size in window]), meta={"patient": 7})
    with watching() as graphs:
        for twin in model, fused(model):
            slid = inferers.sliding_window_inference(scan, window, 3, twin, mode="gaussian")
            found.append(torch.utils._pytree.tree_leaves([slid, twin(scan[(..., *map(slice, window))])]))
    assert appearance(found[1]) == appearance(found[0])
    assert_close(found[1], found[0])
    assert found[1][-1].meta["patient"] == 7
    assert graphs.names["convolution"] > 10
    assert not {"aten.convolution", "leaky_relu", "native_group_norm", "native_batch_norm"} & set(
        graphs.names
    )


@pytest.mark.sweep
@pytest.mark.parametrize("batch", [1, 2])
def test_an_image_autoencoder_has_eagers_strides(batch):
    """At a batch of 1, they depend on that axis's stride after the attention."""
    blocks = {
        f"{way}_block_types": [f"{way.title()}{part}Block2D"] * 2
        for way, part in [("down", "Encoder"), ("up", "Decoder")]
    }
    model = pytest.importorskip("diffusers").AutoencoderKL(
        block_out_channels=(8, 8), norm_num_groups=2, **blocks
    )
    assert_like_eager(
        model.to(DEVICE).eval(), volume(batch, 3, 16, 16, dtype=torch.float32), rtol=1e-3, atol=1e-4
    )


@pytest.mark.sweep
@pytest.mark.parametrize("setting", ["FP8", "leaf_level", "block_level", "accelerate"])
@torch.no_grad()
def test_offloading_may_come_after_patch(setting):
    stock, ours, latent = autoencoder("Wan 2.1"), fused(autoencoder("Wan 2.1")), volume(1, 4, 2, 2, 3)
    for model in stock, ours:
        set_up(model, "Wan 2.1", setting, [])
    with watching() as graphs:
        assert_close(ours.decode(latent).sample, stock.decode(latent).sample)
    assert any(conv.get("history") for conv in graphs.keywords())


class Trimming(nn.Conv3d):
    """Like ComfyUI's layers, it casts its weight on each call, and trims it for a clip of one frame."""

    def forward(self, input, trims=False):
        return self._conv_forward(input, self.weight.to(input.dtype), self.bias.to(input.dtype), trims)

    def _conv_forward(self, input, weight, bias, trims=False):
        return super()._conv_forward(input, weight[:, :, -input.shape[2] :] if trims else weight, bias)


@pytest.mark.parametrize("frames", [1, 3])
def test_a_layer_that_overrides_conv_forward_and_calls_torchs(frames):
    model = Body(lambda model, x: F.silu(model.own(F.pad(model.norm(x), (1,) * 4), trims=frames == 1)))
    model.own, x = Trimming(2, 2, 3, device=DEVICE), volume(1, 2, frames, 4, 5)
    assert assert_like_eager(model, x).names.keys() <= {"convolution", "normalisation", "clone"}
    report = voxkern.patch(patched := copy.deepcopy(model))
    assert report.patched["own"].startswith("Trimming runs conv3d")
    assert_close(patched(x), model(x))
    assert "voxkern::conv3d" in called_ops(lambda: patched(x))
