"""Casts to float32 around a layer, as autocast makes them for a group norm on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.graph.harness import Rewritten, assert_like_eager, leaves, on_hidden_tensors
from tests.harness import DEVICE
from voxkern import _torch
from voxkern.graph import calls
from voxkern.graph.nodes import value

SHAPES = (2, 4, 3, 4, 4), (4, 4, 1, 1, 1), (4,)
BLOCKS = {
    "an activation": lambda y, v: F.silu(F.group_norm(y.float(), 2, v, v)),
    "cast back": lambda y, v: F.silu(F.group_norm(y.float(), 2, v, v).half()),
    "padded": lambda y, v: F.pad(F.silu(F.group_norm(y.float(), 2, v, v)), (1, 1)),
    "interpolation": lambda y, v: F.interpolate(y.float(), scale_factor=2, mode="trilinear"),
}


def between_convolutions(block):
    def run(x, w, v):
        with torch.autocast(DEVICE, torch.float16):
            y = F.conv3d(x, w)
        y = block(y, v)
        with torch.autocast(DEVICE, torch.float16):
            return F.conv3d(y, w).float() / 16

    return run


def input_dtypes(backend):
    functions = calls.normalisation, calls.normalisation_backward, calls.resampling
    return [value(layer["input"]).dtype for function in functions for layer in backend.keywords(function)]


@pytest.mark.parametrize("name", BLOCKS)
def test_between_convolutions_both_passes_run_in_half_precision(name):
    operands = leaves(*SHAPES, dtype=torch.float32)
    backend = assert_like_eager(between_convolutions(BLOCKS[name]), *operands, rtol=1e-2, atol=2e-2)
    assert input_dtypes(backend) == [torch.float16] * 2
    assert not {"silu", "silu_backward", "constant_pad_nd"} & {*backend.names, *backend.backward_names}


def test_a_result_that_is_read_in_float32_is_not_rounded():
    run = on_hidden_tensors(lambda x: F.group_norm(x.float(), 2).sin())
    with torch.no_grad():
        assert input_dtypes(assert_like_eager(run, *leaves(SHAPES[0], dtype=torch.half))) == [torch.float32]


def test_a_backward_pass_does_not_come_to_read_the_graphs_input():
    backend = assert_like_eager(
        lambda x: F.group_norm(x.float(), 2).half(), *leaves(SHAPES[0], dtype=torch.half), rtol=0, atol=1e-2
    )
    assert input_dtypes(backend) == [torch.float16, torch.float32]


@pytest.mark.parametrize("mode", ["nearest", "trilinear"])
def test_an_interpolation_is_float32_where_autocast_widens_torchs(mode, monkeypatch):
    def run(x, weight):
        with torch.autocast(DEVICE, torch.bfloat16):
            return F.interpolate(x, scale_factor=2, mode=mode), F.conv3d(
                F.interpolate(-x, scale_factor=2), weight
            )

    operands = leaves((1, 2, 2, 3, 4), (2, 2, 1, 3, 3), dtype=torch.bfloat16)
    if DEVICE == "cuda":
        assert run(*operands)[0].dtype == torch.float32
    else:  # A CPU's autocast leaves it alone, so this takes a GPU's rule.
        monkeypatch.setattr(_torch, "AUTOCAST_TO_FLOAT32", {("upsample_trilinear3d", "cpu")})
    torch.compiler.reset()
    resized, _ = torch.compile(run, backend=(backend := Rewritten()))(*operands)
    assert_close(resized, F.interpolate(operands[0].float(), scale_factor=2, mode=mode))
    assert backend.names["resampling"] == 1  # The convolution still does its own upsampling.
