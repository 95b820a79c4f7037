"""Padding, upsampling and concatenation before a convolution."""

import pytest
import torch
import torch.nn.functional as F

from tests.graph.harness import assert_like_eager, leaves, on_hidden_tensors
from tests.harness import DEVICE

SHAPES = (2, 1, 2, 3), (2, 2, 2, 3), (2, 3, 2, 2)


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize(
    ("mode", "own"), [("constant", (0, 1)), ("reflect", 0), ("replicate", 0), ("circular", 0)]
)
def test_all_three_fold(mode, own, is_trained):
    def run(a, b, w):
        whole = F.interpolate(torch.cat([a, b], 1), **{"scale_factor": (2, 1)} if own else {"size": (6, 6)})
        return F.conv2d(F.pad(whole, (1, 2, 0, 1), mode), w, padding=own)

    with torch.set_grad_enabled(is_trained):
        backend = assert_like_eager(on_hidden_tensors(run), *leaves(*SHAPES))
    if not (is_trained and mode == "circular"):  # Its gradient is no single op.
        assert backend.names == {"convolution": 1}
        assert backend.backward_names == ({"convolution_backward": 1} if is_trained else {})


def test_under_autocast_the_parts_are_cast_and_their_gradients_cast_back():
    def run(a, b, w):
        whole = F.pad(torch.cat([a, b], 1), (1, 1))
        with torch.autocast(DEVICE, torch.bfloat16):
            return F.conv2d(whole, w) * F.conv2d(whole, w * 2)

    operands = [one.detach().sign().float().requires_grad_() for one in leaves(*SHAPES)]
    backend = assert_like_eager(on_hidden_tensors(run), *operands, rtol=2e-2, atol=0.5)
    assert not {"cat", "constant_pad_nd"} & {*backend.names, *backend.backward_names}


def test_a_part_needs_no_gradient_and_may_come_twice():
    def run(a, b, w):
        return F.conv2d(torch.cat([a, b[:, :1].detach(), a], 1), w)

    assert "cat" not in assert_like_eager(on_hidden_tensors(run), *leaves(*SHAPES)).names


def test_a_concatenation_folds_into_each_of_its_convolutions():
    def run(a, b, w):
        whole = torch.cat((a, b), dim=-3)
        return F.conv2d(whole, w) * F.conv2d(whole, w, padding="valid")

    assert "cat" not in assert_like_eager(on_hidden_tensors(run), *leaves(*SHAPES)).names


def cat(a, b):
    return torch.cat([a, b], 1)


LEFT = {
    "another reader": ("cat", lambda a, b, w: (F.conv2d(whole := cat(a, b), w), whole.sum())),
    "another axis": ("cat", lambda a, b, w: F.conv2d(torch.cat([b, b], 2), w[:, :2])),
    "groups": ("cat", lambda a, b, w: F.conv2d(cat(a, a), w[:, :1], groups=2)),
    "ones": ("constant_pad_nd", lambda a, b, w: F.conv2d(F.pad(cat(a, b), (1, 1), value=1), w)),
    "a cut": ("constant_pad_nd", lambda a, b, w: F.conv2d(F.pad(cat(a, b), (1, -1)), w)),
    "of channels": ("constant_pad_nd", lambda a, b, w: F.conv2d(F.pad(b, (0, 0, 0, 0, 1, 0)), w)),
    "two modes": (
        "reflection_pad2d",
        lambda a, b, w: F.conv2d(F.pad(cat(a, b), (1, 1, 0, 0), "reflect"), w, padding=1),
    ),
    "a fraction": ("resampling", lambda a, b, w: F.conv2d(F.interpolate(cat(a, b), scale_factor=2.6), w)),
}


@pytest.mark.parametrize("case", LEFT)
def test_others_stay(case):
    name, run = LEFT[case]
    assert assert_like_eager(on_hidden_tensors(run), *leaves(*SHAPES)).names[name] == 1
