"""The ComfyUI node, with a VAE and layers that behave as ComfyUI's do."""

import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.deferred.harness import volume, watching
from tests.deferred.test_models import Trimming
from tests.harness import DEVICE, ROOT, called_ops


class CastingNorm(nn.GroupNorm):
    def forward(self, input):
        return F.group_norm(input, self.num_groups, self.weight.to(input), self.bias.to(input), self.eps)


class Autoencoder(nn.Module):
    """It has no `forward`, and stores its weights in another dtype than it computes in."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = (
            nn.Sequential(Trimming(2, 2, 3, padding=1), CastingNorm(1, 2), nn.SiLU()) for _ in range(2)
        )

    def encode(self, pixels):
        return self.encoder(pixels)

    def decode(self, latents):
        return self.decoder(latents)


class VAE:
    """It is not a module. It loads its model for each call, and tiles outside the model."""

    def __init__(self):
        self.first_stage_model = Autoencoder()

    def encode(self, pixels):
        return self.first_stage_model.to(DEVICE).encode(pixels)

    def decode(self, latents):
        return self.first_stage_model.to(DEVICE).decode(latents)

    def decode_tiled(self, latents, tile_x=3):
        model = self.first_stage_model.to(DEVICE)
        return torch.cat([model.decode(tile) for tile in latents.split(tile_x, -1)], -1)


def through_node(vae):
    """Load the file by its path and call the node by its declarations, as ComfyUI does."""
    module = runpy.run_path(ROOT / "examples/comfyui_voxkern.py")
    ((name, node),) = module["NODE_CLASS_MAPPINGS"].items()
    ((argument, kind),) = node.INPUT_TYPES()["required"].items()
    assert kind == node.RETURN_TYPES == ("VAE",)
    assert name in module["NODE_DISPLAY_NAME_MAPPINGS"]
    (result,) = getattr(node(), node.FUNCTION)(**{argument: vae})
    return result


def runs_voxkern(call):
    return any(name.startswith("voxkern::") for name in called_ops(call))


@pytest.mark.parametrize("method", ["encode", "decode", "decode_tiled"])
@torch.inference_mode()
def test_the_nodes_vae_is_fused_and_the_loaders_is_not(method):
    stock, x = VAE(), volume(1, 2, 3, 4, 6)
    fused = through_node(stock)
    assert isinstance(fused, VAE)
    with watching() as graphs:
        assert_close(getattr(fused, method)(x), getattr(stock, method)(x))
    assert graphs.names["convolution"] == graphs.names["normalisation"] == 1
    assert "silu" not in graphs.names
    assert not runs_voxkern(lambda: getattr(stock, method)(x))


@torch.inference_mode()
def test_weights_that_comfyui_replaces_are_used_without_tracing_again():
    stock, x = VAE(), volume(1, 2, 3, 4, 6)
    fused = through_node(through_node(stock))
    with watching() as graphs:
        before = fused.decode(x)
        layer = stock.first_stage_model.decoder[0]
        layer.weight = nn.Parameter(torch.randn_like(layer.weight), requires_grad=False)
        assert_close(after := fused.decode(x), stock.decode(x))
    assert not torch.allclose(before, after)
    assert graphs.graphs == 1


@torch.inference_mode()
def test_a_call_that_raises_leaves_the_loaders_vae_unpatched():
    with pytest.raises(RuntimeError, match="channels"):
        through_node(stock := VAE()).decode(volume(1, 5, 3, 4, 6))
    assert not runs_voxkern(lambda: stock.decode(volume(1, 2, 3, 4, 6)))


def test_a_checkpoint_without_a_vae_is_refused():
    (empty := VAE()).first_stage_model = None
    for vae in None, empty:
        with pytest.raises(ValueError, match="this VAE has no model"):
            through_node(vae)
