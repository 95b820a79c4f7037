"""Which of torch's calls become ours."""

import logging
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import voxkern
from tests.graph.harness import Rewritten, assert_like_eager, leaves, on_hidden_tensors
from tests.harness import DEVICE
from voxkern.graph import composites


def test_every_kind_of_layer_in_every_rank():
    class Ranks(nn.ModuleList):
        def forward(self, *inputs):
            return [layers(input) for layers, input in zip(self, inputs, strict=True)]

    def layers(rank):
        conv, up, batch, instance, most, mean = (
            getattr(nn, f"{name}{rank}d")
            for name in ("Conv", "ConvTranspose", "BatchNorm", "InstanceNorm", "MaxPool", "AvgPool")
        )
        return nn.Sequential(
            *(conv(2, 4, 2, padding="same"), batch(4), most(2, 1), instance(4, track_running_stats=True)),
            *(up(4, 4, 2, 2, 1), nn.GroupNorm(2, 4), mean(2, 1, 1)),
            nn.Upsample(scale_factor=1.5, mode=("linear", "bilinear", "trilinear")[rank - 1]),
        )

    model = Ranks(map(layers, (1, 2, 3))).to(DEVICE, torch.float64)
    names = assert_like_eager(model, *leaves(*[(2, 2, *[3] * rank) for rank in (1, 2, 3)])).names
    assert [names[name] for name in ("convolution", "normalisation", "resampling")] == [6, 9, 9]


LEFT = {
    "not one batch": lambda x, w: F.max_pool2d(x[0], 2),
    "empty": lambda x, w: F.conv2d(x[:0], w),
    "mode must be": lambda x, w: F.interpolate(x, 2, mode="nearest-exact"),
    "kernels disagree": lambda x, w: F.interpolate(x.detach()[:1, :, 0], scale_factor=2.3),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_left_is_logged_once_with_its_reason(reason, caplog):
    with caplog.at_level(logging.INFO, "voxkern"):
        names = assert_like_eager(LEFT[reason], *leaves((2, 2, 3, 3), (2, 2, 2, 2))).names
    assert not {"convolution", "normalisation", "resampling"} & set(names)
    assert caplog.text.count(reason) == 1


SPELLINGS = {
    "no batch": lambda x, w: F.conv2d(x[0], w),
    "complex": lambda x, w: F.conv2d(x * 1j, w * 1j).abs(),
    "a shape changed in place": lambda x, w: F.conv2d(x, w).unsqueeze_(0),
    "vmap": lambda x, w: torch.vmap(lambda one: F.conv2d(one, w))(x[None]),
    "torch.func.grad": lambda x, w: torch.func.grad(lambda w: F.group_norm(F.conv2d(x, w), 1).sin().sum())(w),
    "torch.convolution": lambda x, w: torch.convolution(x, w, None, [1], [0], [1], False, [0], 1),
    "aten": lambda x, w: torch.ops.aten.conv2d.default(x, w),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_convolution_is_taken_however_it_is_called(name):
    backend = assert_like_eager(SPELLINGS[name], *leaves((2, 2, 3, 3), (2, 2, 2, 2)))
    assert backend.names["convolution"]
    assert not [name for name in (*backend.names, *backend.backward_names) if name.startswith("aten.conv")]


@pytest.mark.versions
@torch.inference_mode()
def test_layers_are_taken_in_inference_mode():
    def run(x):
        return F.interpolate(F.avg_pool2d(F.max_pool2d(F.instance_norm(x), 2, 1), 2, 1), scale_factor=2)

    assert assert_like_eager(run, *leaves((2, 2, 4, 4))).names == {"normalisation": 1, "resampling": 3}


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_direct_calls_fuse_with_their_neighbours(rank):
    conv = getattr(voxkern, f"conv{rank}d")

    def run(x, w):
        y = conv(F.pad(voxkern.interpolate(x, scale_factor=3), (1, 0)), w)
        y = F.leaky_relu(voxkern.instance_norm(y))
        return F.silu(conv(torch.cat([y[:, :1], y[:, 1:].sin()], 1), w[..., :1]) + y)

    backend = assert_like_eager(
        on_hidden_tensors(run), *leaves((2, 2, *[2] * rank), (2, 2, *[1] * (rank - 1), 2))
    )
    assert backend.names == {"convolution": 2, "normalisation": 1, "sin": 1}
    assert all(layer["settings"].backend == "auto" for layer in backend.keywords())


@torch.no_grad()
def test_a_unit_axis_that_is_padded_is_not_taken_for_an_images():
    def run(x, w):
        return voxkern.conv3d(F.pad(x, (1, 1))[:, :, :, None], w[:, :, :, None], None, (1, 3, 1), (0, 1, 0))

    assert_like_eager(run, *leaves((2, 2, 3, 3), (2, 2, 2, 2)))


def test_a_direct_calls_own_fusions_are_kept():
    def run(a, b, cache, w):
        y = voxkern.causal_conv3d([a, b], w, cache=cache, activation="silu", residual=a.repeat(1, 2, 1, 1, 1))
        return voxkern.group_norm(y, 2, activation="gelu", residual=y)

    backend = assert_like_eager(run, *leaves(*[(2, 1, 3, 2, 2)] * 2, (2, 2, 1, 2, 2), (2, 2, 2, 1, 1)))
    assert backend.names == {"convolution": 1, "normalisation": 1, "repeat": 1}


def test_a_coordinate_convolution_stays_channels_last():
    model = nn.Sequential(nn.Conv3d(2, 2, 1), voxkern.nn.CoordConv3d(2, 2, 2), nn.Conv3d(2, 2, 1))
    backend = assert_like_eager(model.to(DEVICE, torch.float64), *leaves((2, 2, 3, 3, 3)))
    assert backend.copies["of volumes for layers"] == 2  # the input, and the output's gradient


@pytest.mark.parametrize(
    ("choice", "lack", "reason"),
    [
        ("auto", "cuda:0 is sm_70", "cuda:0 is sm_70"),
        ("torch", None, "the torch back end was asked for"),
        ("auto", None, None),
    ],
)
def test_an_accelerator_gets_our_ops_only_if_their_kernels_will_run(choice, lack, reason, caplog):
    def run(x, w):
        y = F.interpolate(F.group_norm(F.conv2d(x, w), 1), scale_factor=2, mode="bilinear")
        return F.normalize(y)

    torch.compiler.reset()
    backend, operands = (
        Rewritten(),
        [one.detach().to("meta") for one in leaves((2, 2, 3, 3), (2, 2, 2, 2))],
    )
    with (
        caplog.at_level(logging.INFO, "voxkern"),
        mock.patch.object(composites, "why_no_kernels", return_value=lack),
        voxkern.backend(choice),
    ):
        torch.compile(run, backend=backend)(*operands)
    assert bool({"convolution", "normalisation", "resampling"} & set(backend.names)) == (not reason)
    assert caplog.text.count(f"to torch, since {reason}") == (4 if reason else 0)


def test_the_log_names_each_layer_and_ends_with_a_summary(caplog):
    model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.ReLU(), nn.GroupNorm(1, 2)).to(DEVICE, torch.float64)
    with caplog.at_level(logging.INFO, "voxkern"), torch.no_grad():
        assert_like_eager(model, *leaves((1, 2, 3, 3)))
    conv, norm, summary = caplog.messages
    assert conv.endswith(".0: took a convolution, and fused activations (1)")
    assert norm.endswith(".2: took a norm")
    assert summary == (
        "voxkern: rewrote a graph. Convolutions taken: 1 of 1. Norms: 1. Poolings and interpolations: 0. "
        "Fused: activations (1). Copies added: of volumes for layers (1), of weights (1), "
        "with eager's strides for outputs (1)."
    )
