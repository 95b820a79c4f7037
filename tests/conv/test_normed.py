"""The private ops for conv-norm blocks: moments from the epilogue, and a norm as a prologue."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import voxkern
from tests.harness import DEVICE, FORMATS, Case, emulated, kernels, poisoned, short_id, torch_path
from tests.norm.harness import native_kernels
from voxkern.geometry.activation import NO_ACTIVATION, Activation
from voxkern.kernels.conv import statistics
from voxkern.kernels.conv.config import ConvConfig, WeightGradientConfig
from voxkern.ops.library.conv import ConvSettings
from voxkern.ops.library.fused_conv import fused_conv3d
from voxkern.ops.library.normed_conv import Norm, Normed, normed_conv3d
from voxkern.passes.conv import ConvOperands
from voxkern.portable.norm.moments import channel_moments
from voxkern.runtime import dispatch

in_kernels = pytest.mark.parametrize(
    "back_end", [kernels, pytest.param(emulated, marks=pytest.mark.sweep)], ids=["interpreted", "emulated"]
)
GEMM = ConvConfig(64, 16, 16, 4, 2, False, 1)
DIAGONAL = replace(GEMM, diagonal=True, frames=2)
SOME, NONE = ((1, 0), (1, 0), (0, 0)), ((0, 0),) * 3
# Tiles of its rows hold parts of two samples, and of three.
RAGGED = Case((3, 8, 3, 5, 9), 10, (2, 2, 1), padding=SOME)
WHOLE = replace(RAGGED, input=(2, 8, 2, 8, 16))
MEASURED = {  # name: (layer, config, whether the output is read again)
    "folded": (Case((1, 16, 2, 2, 4), 2, (1, 1, 2)), GEMM, True),
    "gemm": (RAGGED, GEMM, False),
    "lines": (RAGGED, replace(GEMM, lines=2), False),
    "walk of lines": (RAGGED, replace(DIAGONAL, lines=3), False),
    "grouped walk": (replace(RAGGED, input=(2, 16, 3, 2, 3), groups=2), DIAGONAL, False),
    "thin": (replace(RAGGED, input=(2, 1, 3, 2, 9), kernel=(2, 1, 3)), DIAGONAL, False),
    "split": (RAGGED, replace(GEMM, splits=2), True),
    "pointwise": (Case((2, 8, 2, 2, 4), 5, (1, 1, 1), padding=NONE), GEMM, True),
}


def device_of(back_end):
    return "cpu" if back_end is emulated else DEVICE


@in_kernels
@pytest.mark.parametrize("name", MEASURED)
def test_the_moments_are_those_of_the_rounded_output_though_it_is_far_from_zero(name, back_end):
    (layer, config, reads_again), at = MEASURED[name], len(name) % 2
    input, weight, bias, _ = layer.operands(torch.float16, FORMATS[at], device_of(back_end))
    spy = mock.patch.object(statistics, "compute_moments", wraps=statistics.compute_moments)
    with back_end(), poisoned(), (target := dispatch.current_target()).launching(), spy as measure:
        plain = layer.passes(torch.float16, ("contiguous", "channels_last")[at], target.gpu)[0]
        one = plain.fused(parts=(layer.input[1],), gives_moments=True)
        output, moments = one.run(config, ConvOperands([input], weight, bias + 1000).flatten())
    assert measure.called == reads_again
    assert_close(output, layer.in_peer(input, weight, bias + 1000))
    assert_close(moments.double(), channel_moments(output.double()), rtol=1e-4, atol=0)


@in_kernels
@pytest.mark.parametrize("layer", [RAGGED, WHOLE], ids=["ragged", "whole"])
@pytest.mark.parametrize(
    "config",
    [
        GEMM,
        replace(DIAGONAL, lines=2),
        WeightGradientConfig(64, 16, 32, 4, 2, True, 2, 2, shifts_lines=True, step_frames=2),
    ],
    ids=range(3),
)
def test_a_prologue_normalises_each_sample_and_leaves_the_padding_zero(config, layer, back_end):
    device, at = device_of(back_end), 0 if isinstance(config, ConvConfig) else 2
    with back_end(), poisoned(), (target := dispatch.current_target()).launching():
        plain = layer.passes(torch.float16, "channels_last", target.gpu)[at]
        one = plain.fused(normed=Activation("leaky_relu", 2.0))
        operands = one.new_operands(device)
        for operand in operands:
            if operand is not None:
                operand.random_(-1, 2)
        (actual,) = one.run(config, operands)
    named = ConvOperands.unflatten([None if operand is None else operand.double() for operand in operands])
    (input,), weight = named[:2]
    mean, scale, shift = named.coefficients[..., None, None, None]
    normed = F.leaky_relu((input - mean) * scale + shift, 2.0)
    expected = layer.in_reference(normed, weight.requires_grad_(), named.bias)
    assert_close(
        actual,
        (torch.autograd.grad(expected, weight, named.grad_output)[0] if at else expected).half(),
        rtol=0,
        atol=0,
    )


@pytest.mark.versions
@pytest.mark.parametrize("at", [0, 2], ids=["forward", "weight_gradient"])
def test_the_prologue_compiles(at):
    with voxkern.testing.compile_for("sm_90") as compiled, (target := dispatch.current_target()).launching():
        plain = WHOLE.passes(torch.float16, "channels_last", target.gpu)[at]
        one = plain.fused(normed=Activation("silu", 0.0))
        one.run(one.default_config(target.gpu), one.new_operands("cpu"))
    assert any("ex2" in kernel.asm["ptx"] for kernel in compiled)


def settings(channels_last=False):
    return ConvSettings(
        [1] * 3, [0, 0, 1, 1, 0, 0], [1] * 3, 1, "zeros", channels_last, dispatch.current_choice()
    )


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, device=DEVICE, requires_grad=True) for shape in shapes]


NORMS = {
    ("group", 4): lambda x, *affine: F.instance_norm(x, None, None, *affine),
    ("group", 2): lambda x, *affine: F.group_norm(x, 2, *affine),
    ("batch", 4): lambda x, *affine: F.batch_norm(x, None, None, *affine, training=True),
}
SHAPES = (2, 2, 1, 2, 3), (4, 2, 1, 3, 1), (4,), (4,), (3, 4, 1, 3, 2), (3,)


def block(kind, chosen, x, first, scale, shift, second, bias):
    y, _, moments = fused_conv3d([x], first, None, None, None, False, True, NO_ACTIVATION, chosen)
    norm = Norm(*kind, 1e-5, "leaky_relu", 0.1)
    return normed_conv3d(Normed(y, moments, scale, shift), second, bias, norm, True, chosen)


@pytest.mark.parametrize("back_end", [kernels, torch_path, native_kernels])
@pytest.mark.parametrize("kind", NORMS, ids=short_id)
def test_a_block_has_torchs_results_and_gradients_and_saves_no_normalised_volume(kind, back_end):
    x, first, scale, shift, second, bias = operands = leaves(*SHAPES)
    saved = []
    with back_end():
        with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
            actual, moments = block(kind, settings(kind[1] == 2), *operands)
        gradient = torch.randn_like(actual)
        found = torch.autograd.grad(actual, operands, gradient)
    y = F.conv3d(x, first, padding=(0, 1, 0))
    expected = F.conv3d(F.leaky_relu(NORMS[kind](y, scale, shift), 0.1), second, bias, padding=(0, 1, 0))
    assert_close((actual, *found), (expected, *torch.autograd.grad(expected, operands, gradient)))
    assert_close(moments, channel_moments(expected))
    (volume,) = [one for one in saved if one.shape == y.shape]
    assert_close(volume, y)


def test_a_block_has_second_derivatives():
    def run(*operands):
        return block(("group", 4), settings(), *operands)[0]

    assert torch.autograd.gradgradcheck(run, leaves(*SHAPES), fast_mode=True)


def test_a_block_can_be_traced():
    def run(*operands):
        return block(("group", 2), chosen, *operands)[0].square().sum()

    operands, chosen = leaves(*SHAPES), settings()
    found = [
        torch.autograd.grad(one(*operands), operands)
        for one in (run, torch.compile(run, backend="aot_eager", fullgraph=True))
    ]
    assert_close(*found)
