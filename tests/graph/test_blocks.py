"""Convolution, norm and activation, joined in the kernels."""

from unittest import mock

import pytest
import torch
from torch import nn

from tests.graph.harness import assert_like_eager, leaves
from tests.harness import DEVICE, kernels
from voxkern.geometry.activation import Activation
from voxkern.graph import calls
from voxkern.passes.conv import ConvPass
from voxkern.testing import _GPUS
from voxkern.workloads.conv import ConvLayer

NORMS = {
    "instance": lambda: nn.InstanceNorm2d(4, affine=True),
    "group": lambda: nn.GroupNorm(2, 4),
    "batch": lambda: nn.BatchNorm2d(4),
}


@pytest.mark.parametrize(
    ("name", "wins"), [("instance", True), ("group", True), ("group", False), ("batch", True)]
)
def test_the_norm_takes_the_moments_and_is_a_prologue_where_that_wins(name, wins):
    model = nn.Sequential(nn.Conv2d(2, 4, 2), NORMS[name](), nn.LeakyReLU(0.1, True), nn.Conv2d(4, 2, 2))
    with kernels(), mock.patch.object(ConvPass, "prologue_wins", return_value=wins):
        backend = assert_like_eager(model.to(DEVICE, torch.float64), *leaves((2, 2, 3, 4)))
    first, second = backend.keywords()
    assert first["results"] == {"moments"}
    assert ("normed" in second) == (wins and name != "batch")  # running statistics keep a norm apart
    assert [bool(norm["moments"]) for norm in backend.keywords(calls.normalisation)] == [True] * (
        "normed" not in second
    )
    last, earliest = backend.keywords(calls.convolution_backward)
    assert ("normed" in last) == ("normed" in second)
    assert ("bias" in earliest["results"]) == (name == "group")  # the others take the bias off again
    assert "leaky_relu_backward" not in backend.backward_names


@pytest.mark.parametrize(
    ("channels", "activation", "wins"), [(32, "leaky_relu", True), (32, "silu", False), (128, "relu", False)]
)
def test_only_a_narrow_layer_with_a_cheap_activation_takes_the_prologue(channels, activation, wins):
    gpu, layer = _GPUS["sm_90"], ConvLayer((2, channels, 128, 128, 128), channels)
    plain = layer.passes(torch.float16, "channels_last", gpu)[0]
    assert plain.fused(normed=Activation(activation, 0.01)).prologue_wins(gpu) == wins
