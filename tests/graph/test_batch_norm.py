"""A norm with fixed statistics after a convolution."""

from unittest import mock

import pytest
import torch
from torch import nn

from tests.graph.harness import assert_like_eager, leaves
from tests.harness import DEVICE
from voxkern.portable import conv as portable


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("affine", [False, True])
def test_it_folds_into_the_weights_unless_they_are_trained(affine, is_trained):
    model = nn.Sequential(
        nn.Conv2d(2, 3, 2, bias=not affine), nn.BatchNorm2d(3, affine=affine), nn.ReLU(True)
    )
    for value in model[1].state_dict().values():
        value.random_(1, 5)
    with torch.set_grad_enabled(is_trained):
        names = assert_like_eager(model.to(DEVICE, torch.float64).eval(), *leaves((2, 2, 3, 3))).names
    assert (names["normalisation"], names["relu"]) == (is_trained, 0)


@pytest.mark.skipif(DEVICE == "cuda", reason="a rule of the CPU path")
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_weight_that_outweighs_its_volumes_is_neither_folded_nor_copied(is_trained):
    model = nn.Sequential(nn.Conv3d(100, 100, 3, padding=1), nn.BatchNorm3d(100), nn.ReLU()).double().eval()
    with (
        torch.set_grad_enabled(is_trained),
        mock.patch.object(portable, "forward", wraps=portable.forward) as forward,
    ):
        assert assert_like_eager(model, *leaves((2, 100, 2, 2, 3))).names["normalisation"] == 1
    input, weight, *_ = forward.call_args.args
    assert input.is_contiguous()
    assert weight.is_contiguous()
