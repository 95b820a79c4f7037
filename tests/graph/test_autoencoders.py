"""diffusers' video autoencoders, small and randomly initialised, beside eager torch."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from bench.autoencoders import AUTOENCODERS
from tests.graph.harness import Rewritten, leaves, observed
from tests.harness import DEVICE, SLOWEST, kernels
from voxkern.graph.nodes import name_of

pytestmark = [pytest.mark.sweep, pytest.mark.xdist_group("graph-models")]

ALIKE = ("Wan 2.2", "Qwen-Image", "Mochi")  # their kinds of layer are among the others'


def assert_same(name, actual, expected):
    """LTX takes its norms' variances in float32, whatever the dtype."""
    for own, eagers in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert_close(
            own, eagers, **{"rtol": 0, "atol": 1e-5 * eagers.abs().max().item()} if name == "LTX" else {}
        )


class RoundTrip(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        pytest.importorskip("diffusers")
        self.model = AUTOENCODERS[name].make(is_small=True).to(DEVICE, torch.float64)

    def forward(self, clip):
        latent = self.model.encode(clip).latent_dist.mode()
        return latent, self.model.decode(latent).sample


def compiled_twin(eager, backend):
    if torch.__version__ < "2.12" and type(eager.model).__name__.endswith(("Wan", "QwenImage")):
        pytest.skip("Dynamo breaks the graph where these compare a cache with a string")
    torch.compiler.reset()
    twin = copy.deepcopy(eager)
    for part in twin.model.encoder, twin.model.decoder:
        part.compile(backend=backend, fullgraph=True)
    return twin


@pytest.mark.parametrize("name", AUTOENCODERS)
def test_outputs_and_gradients_match_and_no_layer_is_left(name):
    eager, clip = RoundTrip(name), leaves((1, 3, *AUTOENCODERS[name].clip))
    twin = compiled_twin(eager, backend := Rewritten(traces=False))
    assert_same(name, observed(twin, twin, clip), observed(eager, eager, clip))
    assert not {"conv3d", "conv2d", "group_norm", "silu", "rsqrt", "interpolate"} & set(backend.names)


@pytest.mark.parametrize("name", AUTOENCODERS)
@torch.no_grad()
def test_without_gradients_no_padding_or_cache_is_built(name):
    eager, clip = RoundTrip(name), leaves((1, 3, *AUTOENCODERS[name].clip))
    twin = compiled_twin(eager, backend := Rewritten(traces=False))
    assert_same(name, twin(*clip), eager(*clip))
    dense = [own["parts"] for own in backend.keywords() if own["window"]["groups"] == 1]
    built = [part for (part, *_) in dense if name_of(part) in ("pad", "cat", "concatenate")]
    assert all(any("parts" not in reader.kwargs for reader in part.users) for part in built)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=SLOWEST * (name in ALIKE)) for name in AUTOENCODERS]
)
def test_a_decoder_runs_through_the_kernels(name):
    eager = RoundTrip(name)
    with torch.no_grad():
        latent, _ = eager(*leaves((1, 3, *AUTOENCODERS[name].clip)))
        latent = latent[:, :, :2, :1, :2]
        with kernels():
            actual = compiled_twin(eager, Rewritten(traces=False)).model.decode(latent).sample
        assert_same(name, actual, eager.model.decode(latent).sample)


def test_a_longer_video_compiles_no_more_graphs():
    eager, graphs, counts = RoundTrip("Wan 2.1"), [], []
    twin = compiled_twin(eager, lambda *all: graphs.append(None) or Rewritten(traces=False)(*all))
    with torch.no_grad():
        for frames in 4, 6, 15:
            (latent,) = leaves((1, 4, frames, 2, 3))
            assert_close(twin.model.decode(latent).sample, eager.model.decode(latent).sample)
            counts.append(len(graphs))
    assert counts[0] == 3
    assert counts[1] == counts[2] <= 6  # a second length makes the latent's strides dynamic


def test_slicing_and_tiling_keep_working():
    eager = RoundTrip("HunyuanVideo")
    eager.model.enable_slicing()
    eager.model.enable_tiling(32, 32, 16, 24, 24, 12)
    (latent,) = leaves((2, 4, 2, 5, 5))
    with torch.no_grad():
        actual = compiled_twin(eager, Rewritten(traces=False)).model.decode(latent).sample
        assert_close(actual, eager.model.decode(latent).sample)
