"""A norm with fixed statistics after a convolution."""

import pytest
import torch
from torch import nn

from tests.graph.harness import assert_like_eager, leaves
from tests.harness import DEVICE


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
