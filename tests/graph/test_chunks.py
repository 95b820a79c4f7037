"""Layers that a model runs in chunks."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.graph.harness import assert_like_eager, leaves


@pytest.mark.parametrize(("order", "calls"), [([0, 1, 2], 1), ([1, 0, 2], 3), ([0, 1], 2)])
@torch.no_grad()
def test_a_norm_is_joined_if_its_chunks_are_the_whole(order, calls):
    def run(x):
        chunks = x.split(2)
        return torch.cat([F.group_norm(chunks[at], 2) for at in order])

    assert assert_like_eager(run, *leaves((5, 4, 2, 3))).names["normalisation"] == calls


@torch.no_grad()
def test_a_batch_norm_is_not():
    def run(x):
        return torch.cat([F.batch_norm(chunk, None, None, training=True) for chunk in x.chunk(2)])

    assert assert_like_eager(run, *leaves((4, 2, 2, 3))).names["normalisation"] == 2


@pytest.mark.parametrize(
    ("taps", "overlap", "window", "calls"),
    [
        (3, 2, {}, 1),
        (1, 0, {"padding": (0, 1, 1)}, 1),
        (3, 1, {}, 3),
        (3, 0, {}, 3),
        (3, 2, {"stride": (2, 1, 1)}, 3),
        (3, 2, {"padding": 1}, 3),
    ],
)
@torch.no_grad()
def test_a_convolution_is_joined_if_no_window_is_lost_or_added(taps, overlap, window, calls):
    def run(x, w):
        first, *rest = chunks = x.chunk(3, dim=2)
        if overlap:
            rest = [torch.cat((a[:, :, -overlap:], b), dim=2) for a, b in itertools.pairwise(chunks)]
        return torch.cat([F.conv3d(chunk, w, **window) for chunk in (first, *rest)], 2)

    assert assert_like_eager(run, *leaves((1, 2, 9, 2, 2), (2, 2, taps, 1, 2))).names["convolution"] == calls


def test_in_training_each_chunk_keeps_its_own_call():
    def run(x, w):
        x = torch.cat([F.group_norm(chunk, 1) for chunk in x.split(1)])
        return torch.cat([F.conv3d(chunk, w) for chunk in x.chunk(2, 2)], 2)

    names = assert_like_eager(run, *leaves((2, 2, 4, 2, 2), (2, 2, 1, 1, 2))).names
    assert (names["normalisation"], names["convolution"]) == (2, 2)
