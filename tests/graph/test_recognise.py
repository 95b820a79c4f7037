"""Which of torch's calls become ours."""

import logging
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import voxkern
from tests.graph.harness import Rewritten, assert_like_eager, leaves
from tests.harness import DEVICE
from voxkern.graph import recognise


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
    assert names == {
        **{
            "convolution": 3,
            "transposed_convolution": 3,
            "normalisation": 9,
            "pooling": 6,
            "interpolation": 3,
        },
        **{"add_": 3, "copied": 3},
        **({"getitem": 6} if DEVICE == "cuda" else {}),  # there a convolution gives its moments too
    }


LEFT = {
    "not one batch": lambda x, w: F.conv2d(x[0], w),
    "plain, dense and real": lambda x, w: F.conv2d(x * 1j, w * 1j).abs(),
    "empty": lambda x, w: F.conv2d(x[:0], w),
    "lacks one of its options": lambda x, w: F.interpolate(x, 2, mode="bilinear", antialias=True),
    "mode must be": lambda x, w: F.interpolate(x, 2, mode="bicubic"),
    "since it calls unsqueeze_": lambda x, w: F.conv2d(x, w).unsqueeze_(0),
    "since it calls _vmap": lambda x, w: torch.vmap(lambda one: F.conv2d(one, w))(x[None]),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_left_is_logged_with_its_reason(reason, caplog):
    with caplog.at_level(logging.INFO, "voxkern"):
        names = assert_like_eager(LEFT[reason], *leaves((2, 2, 3, 3), (2, 2, 2, 2))).names
    assert not {"convolution", "interpolation"} & set(names)
    assert reason in caplog.text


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
        y = F.interpolate(F.instance_norm(F.conv2d(x, w)), scale_factor=2, mode="bilinear")
        return F.normalize(y)

    torch.compiler.reset()
    backend, operands = (
        Rewritten(traces=False),
        [one.to("meta") for one in leaves((2, 2, 3, 3), (2, 2, 2, 2))],
    )
    with (
        caplog.at_level(logging.INFO, "voxkern"),
        mock.patch.object(recognise, "why_no_kernels", return_value=lack),
        voxkern.backend(choice),
    ):
        torch.compile(run, backend=backend)(*operands)
    torchs = {"conv2d", "instance_norm", "interpolate", "normalize"}
    assert set(backend.names) == torchs if reason else not set(backend.names) & torchs
    assert caplog.text.count(f"to Inductor, since {reason}") == (3 if reason else 0)


def test_the_log_names_the_layer(caplog):
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.ReLU()).to(DEVICE, torch.float64)
    with caplog.at_level(logging.INFO, "voxkern"):
        assert_like_eager(model, *leaves((1, 2, 3)))
    assert [message.partition("0")[2].partition(": ")[2] for message in caplog.messages] == [
        "took conv1d",
        "folded relu",
    ]


def test_a_fraction_that_doubles_a_length_keeps_torchs_own_kernel():
    names = assert_like_eager(
        lambda x: F.interpolate(x, scale_factor=2.3), leaves((1, 2, 3))[0].detach()
    ).names
    assert names == {"interpolate": 1}
