"""A `torch.jit.trace` at another size than its example's gives the right result, or raises."""

import io
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import voxkern
from tests.contract.catalogue import LAYERS, Resized
from voxkern import nn

pytestmark = [
    pytest.mark.versions,
    pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning"),
]


class Calling(torch.nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, input):
        return self.function(input) if self.layer is None else self.function(self.layer, input)


def twice(layer, clip):
    first, cache = layer(clip, None, True)
    second, cache = layer(clip, cache, True)
    return torch.cat([first, second, cache.frames], 2)


def continued(layer, clip):
    return layer(clip[:, :, :1], clip[:, :, 1:])


def to_size(layer, input):
    return layer(input[:, :, ::2], output_size=[input.shape[2] + 2])


# name: (its input's rank, a maker), as in the catalogue.
MORE_LAYERS = {
    "causal, same": (3, lambda: nn.CausalConv3d(2, 2, 3, 2, "same")),
    "causal, streamed": (3, lambda: Calling(twice, nn.CausalConv3d(2, 2, 3, padding=1))),
    "causal, streamed with a stride": (3, lambda: Calling(twice, nn.CausalConv3d(2, 2, 3, (2, 1, 1), 1))),
    "causal, with frames": (3, lambda: Calling(continued, nn.CausalConv3d(2, 2, 3))),
    "output_size": (1, lambda: Calling(to_size, nn.ConvTranspose1d(2, 2, 3, 2))),
    "indices": (
        2,
        lambda: Calling(lambda x: voxkern.max_pool2d(x, 3, 1, ((0, 2), 1), return_indices=True)[1]),
    ),
    "divisors": (3, lambda: nn.AvgPool3d(3, 2, 1, count_include_pad=False)),
    "global pooling": (2, lambda: Calling(lambda x: voxkern.avg_pool2d(x, x.shape[2:]))),
    "fractions": (3, lambda: Resized(scale_factor=(2.2, 1.2, 0.7))),
    "linear fractions": (2, lambda: Resized(scale_factor=(1.2, 2.2), mode="bilinear")),
    "size of a tensor": (2, lambda: Calling(lambda x: voxkern.interpolate(x[:, :, ::2], x.shape[2:]))),
    "similarity, unpadded": (2, lambda: nn.Similarity(2, blocks=2, strides=1, padding=[0])),
}
CASES = LAYERS | MORE_LAYERS


def sample(name, size, batch=2):
    return torch.randn(batch, 2, *(size, size + 1, 4)[: CASES[name][0]], dtype=torch.float64)


def traced(name, size):
    """Gives the layer, and its trace after a trip through a file."""
    layer = CASES[name][1]().double()
    layer(sample(name, size))  # the SimNets modules take their shapes from it
    torch.jit.save(torch.jit.trace(layer, sample(name, size), check_trace=False), file := io.BytesIO())
    return layer, torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("example", [2, 6])
def test_a_trace_is_never_silently_wrong(name, example):
    layer, trace = traced(name, example)
    input = sample(name, example, batch=3 if name != "coord_conv2d" else 2)
    assert_close(trace(input), layer(input))
    for input in map(partial(sample, name), range(1, 9)):
        try:
            expected, found = layer(input), trace(input)
        except (ValueError, RuntimeError, torch.jit.Error):
            continue
        assert_close(found, expected)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("conv3d", [2, 7]),
        ("conv1d", [2, 10]),
        ("max_pool1d", [4, 10]),
        ("add_coords", [1, 9]),
        ("coord_conv3d", [2, 9]),
        ("causal, streamed", [2, 9]),
        ("causal, streamed with a stride", [2, 10]),
        ("output_size", [4, 10]),
        ("size of a tensor", [1, 9]),
        ("similarity", [3, 9]),
    ],
)
def test_a_trace_serves_the_sizes_that_it_is_right_for(name, sizes):
    layer, trace = traced(name, 6)
    for input in map(partial(sample, name), sizes):
        assert_close(trace(input), layer(input))


def test_a_frozen_trace_says_what_it_holds():
    frozen = torch.jit.freeze(traced("conv1d", 6)[1].eval())
    with pytest.raises(torch.jit.Error, match="this trace holds 'same' padding"):
        frozen(sample("conv1d", 7))
