"""diffusers' video autoencoders, small and randomly initialised, beside eager torch."""

import copy
import re

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from bench import autoencoders
from tests.graph.harness import Rewritten, leaves, observed
from tests.harness import DEVICE, SLOWEST, kernels
from voxkern.graph import calls

pytestmark = [pytest.mark.sweep, pytest.mark.xdist_group("graph-models")]

# HunyuanVideo 1.5's flags are NumPy's, at which Dynamo breaks the graph. `patch(fuse=True)` is tested on it.
AUTOENCODERS = {name: one for name, one in autoencoders.AUTOENCODERS.items() if name != "HunyuanVideo 1.5"}
ALIKE = ("Wan 2.2", "Qwen-Image", "Mochi", "MagVit")  # their kinds of layer are among the others'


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
    torch.compiler.reset()
    twin = copy.deepcopy(eager)
    for part in twin.model.encoder, twin.model.decoder:
        part.compile(backend=backend, fullgraph=True)
    return twin


@pytest.mark.parametrize("name", AUTOENCODERS)
def test_outputs_and_gradients_match_and_no_convolution_or_group_norm_is_left(name):
    eager, clip = RoundTrip(name), leaves((1, 3, *AUTOENCODERS[name].clip))
    twin = compiled_twin(eager, backend := Rewritten())
    assert_same(name, observed(twin, twin, clip), observed(eager, eager, clip))
    assert not {"aten.convolution", "native_group_norm", "_unsafe_index"} & set(backend.names)


@pytest.mark.parametrize("name", AUTOENCODERS)
@torch.no_grad()
def test_without_gradients_no_padding_or_cache_is_built(name):
    eager, clip = RoundTrip(name), leaves((1, 3, *AUTOENCODERS[name].clip))
    twin = compiled_twin(eager, backend := Rewritten())
    assert_same(name, twin(*clip), eager(*clip))
    assert not {"silu", "rsqrt"} & set(backend.names)
    # Mochi normalises its attention's queries and keys, which are no volumes.
    assert ("linalg_vector_norm" in backend.names) == (name == "Mochi")
    dense = [conv["parts"][0] for conv in backend.keywords() if conv["settings"].groups == 1]
    built = [part for part in dense if re.search("aten.cat|pad", str(part.target))]
    assert all(backend.readers[part] - {calls.convolution} for part in built)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=SLOWEST * (name in ALIKE)) for name in AUTOENCODERS]
)
def test_a_decoder_runs_through_the_kernels(name):
    eager = RoundTrip(name)
    with torch.no_grad():
        latent, _ = eager(*leaves((1, 3, *AUTOENCODERS[name].clip)))
        latent = latent[:, :, :2, :1, :2]
        with kernels():
            actual = compiled_twin(eager, Rewritten()).model.decode(latent).sample
        assert_same(name, actual, eager.model.decode(latent).sample)


def test_a_longer_video_compiles_no_more_graphs():
    eager, graphs, counts = RoundTrip("Wan 2.1"), [], []
    twin = compiled_twin(eager, lambda *all: graphs.append(None) or Rewritten()(*all))
    with torch.no_grad():
        for frames in 4, 6, 15:
            (latent,) = leaves((1, 4, frames, 2, 3))
            assert_close(twin.model.decode(latent).sample, eager.model.decode(latent).sample)
            counts.append(len(graphs))
    assert counts[0] == 3
    assert counts[1] == counts[2] <= 6  # a second length makes the latent's strides dynamic


def test_no_chunk_falls_back_to_eager_at_many_sizes_or_in_tiles():
    eager, backend, chunks, compiled_chunks = RoundTrip("Wan 2.1"), Rewritten(), [], []

    def counted(*arguments):
        run = backend(*arguments)
        return lambda *inputs: compiled_chunks.append(None) or run(*inputs)

    torch.compiler.reset()
    twin = copy.deepcopy(eager).model
    twin.decoder.compile(backend=counted)
    eager.model.decoder.register_forward_hook(lambda *_: chunks.append(None))
    with torch.no_grad():
        for shape in (4, 2, 3), (5, 2, 3), (5, 3, 4), (4, 5, 8):
            for model in (eager.model, twin) if shape[1] == 5 else ():
                model.enable_tiling(16, 16, 12, 12)
            (latent,) = leaves((1, 4, *shape))
            assert_close(twin.decode(latent).sample, eager.model.decode(latent).sample)
    assert backend.graphs > 8  # Dynamo's own limit
    assert len(compiled_chunks) == len(chunks)


def test_slicing_and_tiling_keep_working():
    eager = RoundTrip("HunyuanVideo")
    eager.model.enable_slicing()
    eager.model.enable_tiling(32, 32, 16, 24, 24, 12)
    (latent,) = leaves((2, 4, 2, 5, 5))
    with torch.no_grad():
        actual = compiled_twin(eager, Rewritten()).model.decode(latent).sample
        assert_close(actual, eager.model.decode(latent).sample)
