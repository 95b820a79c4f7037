"""diffusers' video autoencoders, small and randomly initialised, beside eager torch."""

import copy

import pytest
import torch
from torch.testing import assert_close

from bench.autoencoders import AUTOENCODERS
from tests.graph.harness import Rewritten, leaves, observed
from tests.harness import DEVICE, kernels

pytestmark = [pytest.mark.sweep, pytest.mark.xdist_group("graph-models")]

# LTX takes its norms' variances in float32, whatever the dtype.
TOLERANCES = {"LTX": {"rtol": 1e-4, "atol": 1e-4}}


class RoundTrip(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        pytest.importorskip("diffusers")
        self.model = AUTOENCODERS[name].make(is_small=True).to(DEVICE, torch.float64)

    def forward(self, clip):
        latent = self.model.encode(clip).latent_dist.mode()
        return latent, self.model.decode(latent).sample


def compiled_twin(eager, backend):
    torch.compiler.reset()
    twin = copy.deepcopy(eager)
    for part in twin.model.encoder, twin.model.decoder:
        part.compile(backend=backend, fullgraph=True)
    return twin


@pytest.mark.parametrize("name", AUTOENCODERS)
def test_outputs_and_gradients_match_and_no_layer_is_left(name):
    eager, clip = RoundTrip(name), leaves((1, 3, *AUTOENCODERS[name].clip))
    twin = compiled_twin(eager, backend := Rewritten(traces=False))
    assert_close(observed(twin, twin, clip), observed(eager, eager, clip), **TOLERANCES.get(name, {}))
    assert not {"conv3d", "conv2d", "group_norm", "silu", "rsqrt", "interpolate"} & set(backend.names)
    for node in backend.nodes:
        for part in node.kwargs.get("parts", ()):
            is_built = getattr(part.target, "__name__", "") in ("pad", "cat", "concatenate")
            assert not is_built or any(reader.kwargs.get("parts") is None for reader in part.users)


@pytest.mark.parametrize("name", AUTOENCODERS)
def test_a_decoder_runs_through_the_kernels(name):
    eager = RoundTrip(name)
    with torch.no_grad():
        latent, _ = eager(*leaves((1, 3, *AUTOENCODERS[name].clip)))
        latent = latent[:, :, :2, :1, :2]
        with kernels():
            actual = compiled_twin(eager, Rewritten(traces=False)).model.decode(latent).sample
        assert_close(actual, eager.model.decode(latent).sample, **TOLERANCES.get(name, {}))


@pytest.mark.parametrize("name", ["Wan 2.1", "CogVideoX"])
def test_a_longer_video_compiles_no_more_graphs(name):
    eager, graphs = RoundTrip(name), []
    twin = compiled_twin(eager, lambda *all: graphs.append(None) or Rewritten(traces=False)(*all))
    counts = []
    with torch.no_grad():
        for frames in 7, 15:
            (latent,) = leaves((1, 4, frames, 2, 3))
            assert_close(twin.model.decode(latent).sample, eager.model.decode(latent).sample)
            counts.append(len(graphs))
    assert counts[0] == counts[1] <= 4


def test_slicing_and_tiling_keep_working():
    eager = RoundTrip("HunyuanVideo")
    eager.model.enable_slicing()
    eager.model.enable_tiling(16, 16, 8, 8, 8, 4)
    (latent,) = leaves((2, 4, 4, 3, 2))
    with torch.no_grad():
        actual = compiled_twin(eager, Rewritten(traces=False)).model.decode(latent).sample
        assert_close(actual, eager.model.decode(latent).sample)
