"""`activation=`: the argument, and its three implementations beside torch's modules."""

import math

import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch.testing import assert_close

from tests.harness import DEVICE, kernels
from voxkern.kernels import activation as in_triton
from voxkern.ops.activation import checked_activation
from voxkern.portable.activation import activate, activation_gradient
from voxkern.reference import norm as reference
from voxkern.runtime import dispatch

MODULES = [
    nn.ReLU(),
    nn.LeakyReLU(0.2),
    nn.LeakyReLU(-3.0),
    nn.SiLU(),
    nn.GELU(),
    nn.GELU("tanh"),
    nn.PReLU(),
]
every_module = pytest.mark.parametrize("module", MODULES, ids=repr)


def points_and_torchs_results(module):
    """The kink, tails where an exponential overflows, and a NaN."""
    special = torch.tensor([0.0, -0.0, 1e-30, -1e-30, 200, -200, 6e4, -6e4, math.nan])
    x = torch.cat([special, torch.linspace(-9, 9, 128 - len(special))]).to(DEVICE).view(1, 1, -1)
    gradient = torch.rand_like(x) + 0.5
    y, pull = torch.func.vjp(module.to(DEVICE), x)
    return x, gradient, [y.detach(), pull(gradient)[0].detach()]


def assert_same(found, expected):
    """But for the gradient at the NaN, on which torch's own devices differ."""
    assert_close(found[0], expected[0], equal_nan=True, rtol=1e-5, atol=2e-6)
    is_number = ~expected[0].isnan()
    assert_close(found[1][is_number], expected[1][is_number], rtol=1e-5, atol=2e-6)


@triton.jit
def apply(xs, gradients, results, NAME: tl.constexpr, SLOPE: tl.constexpr):
    at = tl.arange(0, 128)
    x, gradient = tl.load(xs + at), tl.load(gradients + at)
    tl.store(results + at, in_triton.activate(x, NAME, SLOPE))
    tl.store(results + 128 + at, in_triton.activation_gradient(gradient, x, NAME, SLOPE))


@every_module
def test_the_kernels_functions_are_torchs(module):
    (x, gradient, expected), (name, slope) = (
        points_and_torchs_results(module),
        checked_activation(module, True),
    )
    found = x.new_empty(2, *x.shape)
    with kernels(), dispatch.current_target().launching():
        apply[(1,)](x, gradient, found, name, 0.25 if name == "prelu" else slope)
    assert_same(found, expected)


@every_module
def test_the_torch_paths_functions_and_the_reference_are_torchs(module):
    (x, gradient, expected), activation = points_and_torchs_results(module), checked_activation(module, True)
    slopes, before = module.weight.detach() if activation.name == "prelu" else None, x.clone()
    for out in None, torch.empty_like(x):
        found = activate(x, activation, slopes), activation_gradient(gradient, x, activation, slopes, out)
        assert_same(found, expected)
    assert_close(x, before, equal_nan=True, rtol=0, atol=0)
    assert_close(reference.activate(x.double(), activation, slopes).float(), expected[0], equal_nan=True)


@pytest.mark.parametrize(
    ("name", "module"),
    [("relu", nn.ReLU), ("leaky_relu", nn.LeakyReLU), ("silu", nn.SiLU), ("gelu", nn.GELU)],
)
def test_a_name_is_its_module_with_torchs_defaults(name, module):
    class Renamed(module):
        pass

    assert checked_activation(name) == checked_activation(module()) == checked_activation(Renamed())


class Capped(nn.ReLU):
    def forward(self, input):
        return input.clamp(0, 1)


@pytest.mark.parametrize(
    "bad", ["tanh", "prelu", nn.Tanh(), nn.ReLU, torch.relu, Capped(), nn.PReLU(), nn.LeakyReLU(math.nan)]
)
def test_anything_else_is_refused(bad):
    with pytest.raises((TypeError, ValueError), match="activation"):
        checked_activation(bad)
