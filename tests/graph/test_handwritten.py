"""RMS and pixel norms that are written out in arithmetic."""

import pytest
import torch
import torch.nn.functional as F

from tests.graph.harness import assert_like_eager, leaves
from tests.harness import kernels

SHAPES = (2, 3, 2, 2, 3), (3, 1, 1, 1)


def last(function, x):
    return function(x.movedim(1, -1)).movedim(-1, 1)


TAKEN = {
    "normalize": lambda x, g: F.normalize(x, dim=1) * 3**0.5 * g + 0.0,
    "a bias": lambda x, g: g * F.normalize(x) + g,
    "rsqrt": lambda x, g: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.1) * g,
    "rsqrt first": lambda x, g: (x.square().mean(1, True) + 0.1).rsqrt() * x * g,
    "a pixel norm": lambda x, g: x / torch.sqrt(torch.mean(x**2, dim=1, keepdim=True) + 1e-8) * g,
    "rms_norm": lambda x, g: last(lambda y: F.rms_norm(y, (3,), g.flatten(), 0.1), x),
}


@pytest.mark.parametrize("name", TAKEN)
def test_it_is_one_call_with_its_activation(name):
    with kernels():
        names = assert_like_eager(lambda x, g: F.silu(TAKEN[name](x, g)), *leaves(*SHAPES)).names
    assert set(names) - {"movedim", "flatten", "copied", "laid_out"} == {"normalisation"}


def test_the_casts_around_it_go():
    def run(x, gain):
        return F.silu(F.normalize(x.float()).to(x.dtype) * gain)

    operands = leaves(*SHAPES, dtype=torch.float16)
    assert assert_like_eager(run, *operands, rtol=0, atol=2e-2).names == {"normalisation": 1, "copied": 1}


def test_a_voxel_of_zeros_stays_zero():
    x = torch.zeros(SHAPES[0])
    assert assert_like_eager(lambda x: F.normalize(x), x).names["normalisation"] == 1


LEFT = {
    "another axis": ("normalize", lambda x, g: F.normalize(x, dim=2)),
    "another power": ("normalize", lambda x, g: F.normalize(x, p=1)),
    "a floor that shows": ("normalize", lambda x, g: F.normalize(x, eps=1.0)),
    "two axes": ("rsqrt", lambda x, g: x * torch.rsqrt(x.pow(2).mean((1, 2), keepdim=True) + 0.1)),
    "another's length": ("rsqrt", lambda x, g: x * torch.rsqrt((x + g).pow(2).mean(1, True) + 0.1)),
    "a gain along w": ("mul", lambda x, g: F.normalize(x) * g.flatten()),
    "a gain after a bias": ("mul", lambda x, g: (F.normalize(x) + g) * g),
}


@pytest.mark.parametrize("case", LEFT)
def test_others_stay(case):
    name, run = LEFT[case]
    assert assert_like_eager(run, *leaves(*SHAPES)).names[name] == 1
