"""Sums and activations after a convolution or a norm."""

import pytest
import torch
import torch.nn.functional as F

from tests.graph.harness import assert_like_eager, leaves
from voxkern.graph import calls

SHAPES = (2, 2, 3, 3), (2, 2, 1, 1), (2,)


def test_each_activation_folds_after_a_sum():
    def run(x, w, slopes):
        for activation in torch.relu, F.leaky_relu, F.silu, F.gelu, lambda y: F.gelu(y, approximate="tanh"):
            x = activation(x + F.conv2d(x, w))
        return F.prelu(F.group_norm(x, 1).add(x), slopes)

    backend = assert_like_eager(run, *leaves(*SHAPES))
    assert backend.names == {"convolution": 5, "normalisation": 1, "copied": 1}
    assert backend.keywords(calls.normalisation)[0]["activation"] == "prelu"


LEFT = {
    "another reader": ("relu", lambda x, w, v: (y := F.conv2d(x, w)).relu() * y),
    "twice": ("silu", lambda x, w, v: F.silu(F.conv2d(x, w).relu())),
    "prelu of a convolution": ("prelu", lambda x, w, v: F.prelu(F.conv2d(x, w), v)),
    "after the activation": ("add", lambda x, w, v: F.conv2d(x, w).relu() + x),
    "a second sum": ("add", lambda x, w, v: F.conv2d(x, w) + x + x),
    "of itself": ("add", lambda x, w, v: (y := F.conv2d(x, w)) + y),
    "broadcast": ("add", lambda x, w, v: F.conv2d(x, w) + w),
    "a number": ("add", lambda x, w, v: F.conv2d(x, w) + 1),
    "scaled": ("add", lambda x, w, v: torch.add(F.conv2d(x, w), x, alpha=2)),
    "another dtype": ("add", lambda x, w, v: (x > 0) + F.conv2d(x, w)),
}


@pytest.mark.parametrize("case", LEFT)
def test_others_stay(case):
    name, run = LEFT[case]
    assert assert_like_eager(run, *leaves(*SHAPES)).names[name] == 1
