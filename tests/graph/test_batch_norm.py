"""A norm with fixed statistics after a convolution."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.graph.harness import Rewritten, assert_like_eager, leaves
from tests.harness import DEVICE, SLOWEST, emulated, kernels
from voxkern.passes.conv import ConvPass
from voxkern.portable import conv as portable


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("affine", [False, True])
def test_it_folds_unless_it_is_trained(affine, is_trained):
    model = nn.Sequential(
        nn.Conv2d(2, 3, 2, bias=not affine), nn.BatchNorm2d(3, affine=affine), nn.ReLU(True)
    )
    for value in model[1].state_dict().values():
        value.random_(1, 5)
    with torch.set_grad_enabled(is_trained):
        names = assert_like_eager(model.to(DEVICE, torch.float64).eval(), *leaves((2, 2, 3, 3))).names
    assert (names["normalisation"], names["relu"]) == (is_trained, 0)


def with_statistics(model):
    for name, value in model.state_dict().items():
        if "running" in name or value.dim() == 1:
            value.uniform_(1, 4)
    return model.to(DEVICE, torch.float64).eval()


@pytest.mark.parametrize("second", [nn.BatchNorm2d, nn.InstanceNorm2d])
@torch.no_grad()
def test_a_second_norm_follows_the_first(second):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), second(3), nn.ReLU(), nn.Conv2d(3, 3, 1))
    model.append(nn.BatchNorm2d(3))
    with kernels(), mock.patch.object(ConvPass, "prologue_wins", return_value=True):
        assert assert_like_eager(with_statistics(model), *leaves((2, 2, 3, 4))).names["normalisation"] == 1


@pytest.mark.parametrize("back_end", [kernels, contextlib.nullcontext])
@pytest.mark.parametrize("groups", [1, 4])
@torch.no_grad()
def test_it_comes_after_the_folded_inputs_and_before_the_residual(back_end, groups):
    def run(x, cache, w, mean, variance):
        y = F.conv3d(torch.cat([cache, x], 2), w, mean, groups=groups)
        return F.silu(F.batch_norm(y, mean, variance, mean, variance) + x)

    *operands, variance = leaves((2, 4, 2, 2, 3), (2, 4, 1, 2, 3), (4, 4 // groups, 2, 1, 1), (4,), (4,))
    with back_end():
        backend = assert_like_eager(run, *operands, variance.abs())
    (conv,) = backend.keywords()
    assert all(conv[name] for name in ("history", "affine", "residual"))
    assert not {"cat", "normalisation", "silu"} & set(backend.names)


def test_a_frozen_block_passes_gradients_to_a_trained_residual():
    def run(x, w, adapter):
        x, w, vector = x.detach(), w.detach(), w.detach()[:, 0, 0, 0].abs()
        return F.relu(x * adapter + F.batch_norm(F.conv2d(x, w), vector, vector))

    assert assert_like_eager(run, *leaves((2, 2, 3, 3), (2, 2, 1, 1), (2, 1, 1))).names["normalisation"] == 0


def loud_scan():
    """Weights with this norm's scale in them are subnormal in float16."""
    model = nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), nn.BatchNorm3d(8, momentum=1.0))
    nn.init.constant_(model[1].weight, 0.1)
    return model, torch.rand(2, 1, 6, 6, 6) * 60_000, torch.float16


def faint_scan():
    """Weights with this norm's scale in them overflow float16."""
    model = nn.Sequential(nn.Conv3d(1, 8, 3, bias=False), nn.BatchNorm3d(8, eps=1e-20, momentum=1.0))
    model[0].weight.data *= 1024
    return model, torch.randint(-16, 17, (2, 1, 6, 6, 6)) * 2.0**-24, torch.float16


def edge_filters():
    """Their taps are exact in bfloat16 and cancel, but not once they are scaled and rounded."""
    model = nn.Sequential(nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8, momentum=1.0))
    weight = model[0].weight.data = torch.randint(-4, 5, (8, 8, 3, 3)) / 32
    weight[:, 0, 1, 1] -= weight.sum((1, 2, 3))
    return model, (torch.randn(2, 8, 8, 8) + 100).bfloat16().float(), torch.bfloat16


@pytest.mark.parametrize(
    "back_end", [kernels, contextlib.nullcontext, pytest.param(emulated, marks=SLOWEST[0])]
)
@pytest.mark.parametrize("case", [loud_scan, faint_scan, edge_filters])
@torch.no_grad()
def test_in_half_precision_it_is_as_accurate_as_eager(case, back_end):
    torch.compiler.reset()
    model, x, dtype = case()
    model.to(DEVICE)(x := x.to(DEVICE))  # sets the running statistics
    exact, backend = copy.deepcopy(model.eval()).double()(x.double()), Rewritten()
    with torch.autocast(DEVICE, dtype), back_end():
        eagers, ours = (
            (run(x) - exact).abs().max() for run in (model, torch.compile(model, backend=backend))
        )
    assert backend.names["normalisation"] == 0
    assert ours <= 2 * eagers < 0.1 * exact.abs().max()


@pytest.mark.skipif(DEVICE == "cuda", reason="a rule of the CPU path")
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_weight_that_outweighs_its_volumes_is_not_copied(is_trained):
    model = nn.Sequential(nn.Conv3d(100, 100, 3, padding=1), nn.BatchNorm3d(100), nn.ReLU()).double().eval()
    with (
        torch.set_grad_enabled(is_trained),
        mock.patch.object(portable, "forward", wraps=portable.forward) as forward,
    ):
        assert assert_like_eager(model, *leaves((2, 100, 2, 2, 3))).names["normalisation"] == is_trained
    input, weight, *_ = forward.call_args.args
    assert input.is_contiguous()
    assert weight.is_contiguous()
