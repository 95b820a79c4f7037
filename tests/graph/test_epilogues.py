"""Sums and activations after a convolution or a norm."""

import pytest
import torch
import torch.nn.functional as F

from tests.graph.harness import assert_like_eager, leaves
from tests.harness import DEVICE
from voxkern.graph import calls

SHAPES = (2, 2, 3, 3), (2, 2, 1, 1), (2,)


def test_each_activation_folds_after_a_sum():
    def run(x, w, slopes):
        for activation in torch.relu, F.leaky_relu, F.silu, F.gelu, lambda y: F.gelu(y, approximate="tanh"):
            x = activation(x + F.conv2d(x, w))
        return F.prelu(F.group_norm(x, 1).add(x), slopes)

    backend = assert_like_eager(run, *leaves(*SHAPES))
    assert backend.names == {"convolution": 5, "normalisation": 1}
    assert backend.keywords(calls.normalisation)[0]["settings"].activation == "prelu"
    assert backend.keywords(calls.normalisation_backward)[0]["results"] == {"input", "slopes", "residual"}
    # Only an activation that can change the sign makes the convolution keep its sums.
    assert [bool(conv["results"] & {"sums"}) for conv in backend.keywords()] == [False] * 2 + [True] * 3


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("activation", [F.relu, F.leaky_relu, F.silu])
def test_a_norms_backward_pass_takes_the_activations_derivative(activation, in_place):
    def run(x, w, v):
        return activation(F.instance_norm(x, weight=v, bias=v) + x.sin(), inplace=in_place)

    backend = assert_like_eager(run, *leaves(*SHAPES))
    assert set(backend.names) == {"normalisation", "sin"}
    assert not [name for name in backend.backward_names if name.endswith("_backward") and "norm" not in name]


@pytest.mark.parametrize("count", [1, 2])
def test_under_autocast_a_prelus_weight_is_read_and_differentiated_in_float32(count):
    def run(x, slopes):
        with torch.autocast(DEVICE, torch.bfloat16):
            return F.prelu(F.instance_norm(x), slopes)

    operands = *leaves(SHAPES[0], dtype=torch.bfloat16), *leaves((count,), dtype=torch.float32)
    backend = assert_like_eager(run, *operands, rtol=5e-2, atol=5e-2)
    assert (backend.names, backend.backward_names) == ({"normalisation": 1}, {"normalisation_backward": 1})


class _OtherDerivative(torch.autograd.Function):
    """A ReLU whose derivative is a leaky one's."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.relu()

    @staticmethod
    def backward(ctx, gradient):
        return torch.ops.aten.leaky_relu_backward(gradient, *ctx.saved_tensors, 0.3, False)


@pytest.mark.parametrize("layer", [F.conv2d, lambda x, w: F.group_norm(x, 1)], ids=["convolution", "norm"])
def test_an_activation_with_a_derivative_of_its_own_keeps_it(layer):
    backend = assert_like_eager(lambda x, w: _OtherDerivative.apply(layer(x, w)) * 2, *leaves(*SHAPES[:2]))
    assert backend.backward_names["leaky_relu_backward"] == 1


LEFT = {
    "another reader": ("relu", lambda x, w, v: (y := F.conv2d(x, w)).relu() * y),
    "twice": ("silu", lambda x, w, v: F.silu(F.conv2d(x, w).relu())),
    "prelu of a convolution": ("_prelu_kernel", lambda x, w, v: F.prelu(F.conv2d(x, w), v)),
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
