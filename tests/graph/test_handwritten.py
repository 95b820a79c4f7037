"""RMS and pixel norms that are written out in arithmetic."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.graph.harness import assert_like_eager, leaves, on_hidden_tensors
from tests.harness import DEVICE, SLOWEST, emulated, kernels
from tests.norm.harness import in_blocks, native_kernels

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
    assert assert_like_eager(on_hidden_tensors(run), *operands, rtol=0, atol=2e-2).names == {
        "normalisation": 1,
        "copied": 1,
    }


@pytest.mark.parametrize(
    "back_end", [kernels, in_blocks, native_kernels, pytest.param(emulated, marks=SLOWEST[0])]
)
@pytest.mark.parametrize(
    ("eps", "dtype"), [(1e-12, torch.float32), (1e-12, torch.float64), (0.5, torch.float32)]
)
def test_normalize_divides_by_eps_exactly_where_a_vector_is_shorter(back_end, eps, dtype):
    lengths = eps * torch.tensor(
        [0, 1e-9, 0.5, 0.9, 1.1, 2, 1e3, 1 / eps, math.nan], dtype=dtype, device=DEVICE
    )
    x = (F.normalize(torch.randn(2, 5, 3, 9, dtype=dtype, device=DEVICE)) * lengths).requires_grad_()
    # The factor brings every gradient to about 1, so that the tolerance means the same for each.
    factor = lengths.clamp(min=eps)
    with back_end():
        backend = assert_like_eager(lambda x: F.normalize(x * factor, eps=eps), x / factor, equal_nan=True)
    assert backend.names["normalisation"] == 1


def test_a_cast_to_float64_is_kept():
    def run(x):
        return F.group_norm(x.double(), 1, eps=0.0).float()

    x = torch.randn(SHAPES[0], device=DEVICE) * 1e-30  # its squares underflow in float32
    assert assert_like_eager(run, x).names["normalisation"] == 1
    weight = torch.randn(3, dtype=torch.float64, device=DEVICE)
    assert_like_eager(lambda x: F.group_norm(x.to(torch.float64), 1, weight, eps=0.0).to(x.dtype), x)


LEFT = {
    "another axis": ("normalize", lambda x, g: F.normalize(x, dim=2)),
    "another power": ("normalize", lambda x, g: F.normalize(x, p=1)),
    "a floor whose square underflows": ("normalize", lambda x, g: F.normalize(x, eps=1e-38)),
    "a negative eps": ("rsqrt", lambda x, g: x * torch.rsqrt(x.pow(2).mean(1, True) + -1e-9)),
    "two axes": ("rsqrt", lambda x, g: x * torch.rsqrt(x.pow(2).mean((1, 2), keepdim=True) + 0.1)),
    "another's length": ("rsqrt", lambda x, g: x * torch.rsqrt((x + g).pow(2).mean(1, True) + 0.1)),
    "a gain along w": ("mul", lambda x, g: F.normalize(x) * g.flatten()),
    "a gain after a bias": ("mul", lambda x, g: (F.normalize(x) + g) * g),
}


@pytest.mark.parametrize("case", LEFT)
def test_others_stay(case):
    name, run = LEFT[case]
    assert assert_like_eager(run, *leaves(*SHAPES)).names[name] == 1
