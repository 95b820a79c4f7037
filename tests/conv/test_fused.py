"""Sequences of inputs, upsampling, residuals and activations."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import voxkern
from tests.harness import (
    DEVICE,
    FORMATS,
    Case,
    assert_accurate,
    called_ops,
    check,
    emulated,
    kernels,
    poisoned,
    sampled,
    short_id,
    torch_path,
)
from voxkern.kernels.conv.config import ConvConfig
from voxkern.runtime import dispatch, launch
from voxkern.workloads.fused import FusedLayer


class Fused(FusedLayer):
    operands = Case.operands


NONE, SOME = ((0, 0),) * 3, ((1, 1), (0, 0), (1, 0))
SMALL = Fused((2, 16, 3, 2, 4), 8, (3, 1, 2), padding=SOME)
EVERYTHING = replace(SMALL, parts=(8, 8), upsample=(1, 2, 1), residual=True, activation="silu")
TANH = torch.nn.GELU("tanh")
LAYERS = {
    "everything": EVERYTHING,
    "ragged parts": replace(SMALL, input=(2, 14, 3, 2, 3), parts=(1, 10, 3), activation="relu"),
    "thin parts": replace(SMALL, input=(1, 2, 2, 2, 5), parts=(1, 1), activation=TANH),
    "thin": replace(SMALL, input=(2, 1, 2, 2, 5), residual=True, activation="leaky_relu"),
    "thin upsampled": replace(SMALL, input=(1, 1, 2, 2, 3), upsample=(2, 1, 3)),
    "pointwise": Fused((2, 8, 2, 2, 4), 5, (1, 1, 1), padding=NONE, residual=True, activation="gelu"),
    "pointwise parts": Fused((2, 9, 1, 2, 2), 8, (1, 1, 1), padding=NONE, parts=(8, 1), upsample=(2, 1, 2)),
    "depthwise": replace(SMALL, groups=8, upsample=(2, 1, 2), residual=True, activation="silu"),
    "grouped parts": replace(SMALL, groups=2, parts=(3, 13), activation=torch.nn.LeakyReLU(-0.5)),
    "strided": replace(SMALL, stride=(2, 1, 3), dilation=(1, 1, 2), upsample=(3, 1, 2)),
    **{
        mode: Fused((1, 8, 2, 2, 2), 4, (2, 2, 2), padding_mode=mode, upsample=(2, 2, 2))
        for mode in ("reflect", "replicate", "circular")
    },
}


@pytest.mark.parametrize("back_end", [kernels, torch_path])
@pytest.mark.parametrize("memory_format", FORMATS, ids=short_id)
@pytest.mark.parametrize("name", LAYERS)
def test_the_output_and_the_gradients_are_within_the_bound(name, memory_format, back_end):
    dtype = torch.float64 if memory_format == FORMATS[len(name) % 2] else torch.float16
    check(LAYERS[name], LAYERS[name].operands(dtype, memory_format), back_end)


@pytest.mark.parametrize(
    ("name", "arch", "memory_format"), sampled(LAYERS, ["sm_90", "sm_80"], FORMATS), ids=short_id
)
def test_so_are_those_of_the_compiled_kernels(name, arch, memory_format):
    check(LAYERS[name], LAYERS[name].operands(torch.float16, memory_format, "cpu"), lambda: emulated(arch))


GEMM = ConvConfig(64, 16, 16, 4, 2, False, 1)
CONFIGS = {
    "split": replace(GEMM, splits=4),
    "lines": replace(GEMM, lines=2, slices=2),
    "walk": replace(GEMM, diagonal=True, frames=2),
    "walk of lines": replace(GEMM, diagonal=True, frames=2, lines=3),
}


@pytest.mark.parametrize(
    "back_end", [kernels, pytest.param(emulated, marks=pytest.mark.sweep)], ids=["interpreted", "emulated"]
)
@pytest.mark.parametrize("name", CONFIGS)
def test_every_kind_of_config_fuses_everything(name, back_end):
    layer = replace(
        EVERYTHING, input=(2, 24, 3, 2, 4), filters=32, kernel=(2, 2, 2), parts=(16, 8), upsample=(1, 2, 2)
    )
    memory_format = FORMATS[len(name) % 2]
    operands = layer.operands(torch.float16, memory_format, DEVICE if back_end is kernels else "cpu")
    with back_end(), poisoned(), (target := dispatch.current_target()).launching():
        one = layer.passes(torch.float16, "channels_last" if len(name) % 2 else "contiguous", target.gpu)[0]
        output, sums = one.fused(keeps_sums=True).run(
            CONFIGS[name], layer.forward_operands(*operands[:3]).flatten()
        )
    assert_accurate(layer, operands, [output, None, None, None])
    assert_accurate(replace(layer, activation=None), operands, [sums, None, None, None])


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True) for shape in shapes]


def assert_same_with_gradients(actual, expected, operands):
    gradient = torch.randn_like(expected)
    assert_close(*([one, *torch.autograd.grad(one, operands, gradient)] for one in (actual, expected)))


def test_one_launch_reads_channels_last_parts_in_place_and_finishes_the_output():
    a, b, weight, residual = (
        torch.randn(shape, device=DEVICE).half().contiguous(memory_format=torch.channels_last_3d)
        for shape in [(1, 8, 2, 2, 2), (1, 16, 2, 2, 2), (8, 24, 1, 1, 2), (1, 8, 4, 4, 3)]
    )
    with kernels(), mock.patch.object(launch, "start", wraps=launch.start) as start:
        called = called_ops(
            lambda: voxkern.conv3d([a, b], weight, activation="silu", residual=residual, upsample=2)
        )
    start.assert_called_once()
    sources = start.call_args.args[2][0]
    assert [source.data.data_ptr() for source in sources] == [a.data_ptr(), b.data_ptr()]
    assert not {"aten::cat", "aten::add", "aten::silu", "aten::repeat_interleave"} & set(called)


@pytest.mark.parametrize("back_end", [kernels, torch_path])
@pytest.mark.parametrize("rank", [1, 2])
def test_lower_ranks_without_a_batch_and_a_residual_of_any_strides(rank, back_end):
    a, b, weight, residual = operands = leaves(
        (2, *[3] * rank), (1, *[3] * rank), (4, 3, *[2] * rank), (4, *[1] * rank)
    )
    residual = residual.expand(4, *[5] * rank)
    with back_end():
        actual = getattr(voxkern, f"conv{rank}d")(
            (a, b), weight, residual=residual, upsample=2, activation="gelu"
        )
        whole = F.interpolate(torch.cat([a, b])[None], scale_factor=2)[0]
        assert_same_with_gradients(
            actual, F.gelu(getattr(F, f"conv{rank}d")(whole, weight) + residual), operands
        )


def test_named_axes_name_the_parts_the_residual_and_the_factors():
    a, b, weight, residual = operands = leaves(
        (2, 3, 4, 5, 2), (2, 3, 4, 5, 1), (4, 3, 1, 2), (2, 3, 7, 5, 4)
    )
    names = {"layout": "NTHWC", "spatial": "WH", "upsample": {"H": 2, "W": 1}}
    actual = voxkern.conv2d([a, b], weight, residual=residual, **names)
    names.pop("upsample")
    expected = voxkern.conv2d(torch.cat([a, b], -1).repeat_interleave(2, 2), weight, **names) + residual
    assert_same_with_gradients(actual, expected, operands)


@pytest.mark.parametrize("counts", [(1,) * 9, (2, 0, 1), (3,)], ids=str)
def test_any_number_of_parts_of_any_width(counts):
    *parts, weight = operands = leaves(*[(1, count, 4) for count in counts], (2, sum(counts), 2))
    with kernels():
        assert_same_with_gradients(
            voxkern.conv1d(parts, weight), F.conv1d(torch.cat(parts, 1), weight), operands
        )


@pytest.mark.parametrize("back_end", [kernels, torch_path])
def test_a_factor_whose_reciprocal_rounds_down_repeats_every_entry_equally(back_end):
    x, weight = operands = leaves((1, 1, 3), (1, 1, 1))
    with back_end():
        assert_same_with_gradients(
            voxkern.conv1d(x, weight, upsample=41), x.repeat_interleave(41, 2) * weight, operands
        )


def test_complex_parts():
    a, b, weight, residual = operands = leaves(
        (1, 2, 3), (1, 1, 3), (2, 3, 2), (1, 2, 5), dtype=torch.complex128
    )
    expected = F.conv1d(torch.cat([a, b], 1).repeat_interleave(2, 2), weight) + residual
    assert_same_with_gradients(
        voxkern.conv1d([a, b], weight, residual=residual, upsample=2), expected, operands
    )


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu", "silu", "gelu", TANH], ids=str)
def test_derivatives_of_both_modes_and_of_the_second_order(activation):
    def run(a, b, weight, bias, residual):
        return voxkern.conv1d((a, b), weight, bias, activation=activation, residual=residual, upsample=2)

    operands = leaves((1, 2, 2), (1, 1, 2), (2, 3, 2), (2,), (1, 2, 3))
    assert torch.autograd.gradcheck(run, operands, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run, operands)


def test_only_the_parts_that_need_a_gradient_take_its_pass():
    a, b, weight = leaves((1, 2, 3), (1, 1, 3), (2, 3, 2))
    output = voxkern.conv1d([a.detach(), b], weight.detach())
    assert called_ops(output.sum().backward).count("voxkern::conv3d_backward") == 1
    assert_close(b.grad, torch.autograd.grad(F.conv1d(b, weight[:, 2:]).sum(), b)[0])


def test_a_program_that_was_exported_can_be_trained():
    class Block(torch.nn.Conv1d):
        def forward(self, a, b):
            return voxkern.conv1d((a, b), self.weight, self.bias, residual=a, activation="silu")

    block, operands = Block(3, 2, 1, device=DEVICE, dtype=torch.float64), leaves((1, 2, 3), (1, 1, 3))
    program = torch.export.export(block, tuple(operands))
    assert "fused_conv3d" in program.graph_module.code
    assert_same_with_gradients(program.module()(*operands), block(*operands), operands)


def test_autocast_keeps_half_precision_with_a_float32_residual():
    a, b, weight, residual = leaves((1, 2, 3), (1, 1, 3), (2, 3, 1), (1, 2, 3), dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        output = voxkern.conv1d([a, b.bfloat16()], weight, residual=residual, activation="relu")
    a, b, weight, residual = (one.bfloat16() for one in (a, b, weight, residual))
    assert_close(output, voxkern.conv1d([a, b], weight, residual=residual, activation="relu"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("upsample", "stride", "mode", "back_end"),
    [
        ((1, 2, 2), 1, "zeros", kernels),
        ((2, 1, 2), 1, "replicate", kernels),
        ((3, 2, 1), 2, "zeros", torch_path),
        (None, 4, "replicate", torch_path),
    ],
)
def test_a_clip_in_chunks_is_the_whole_clip_is_the_plain_convolution(upsample, stride, mode, back_end):
    a, b, weight, bias = operands = leaves((1, 2, 5, 2, 2), (1, 3, 5, 2, 2), (2, 5, 3, 1, 2), (2,))
    options = {"stride": (stride, 1, 1), "time_padding_mode": mode}
    sums = voxkern.causal_conv3d(
        F.interpolate(torch.cat([a, b], 1), scale_factor=upsample or 1), weight, bias, **options
    )
    residual = torch.randn_like(sums, requires_grad=True)
    expected, operands = F.silu(sums + residual), [*operands, residual]
    gradient = torch.randn_like(expected)
    options |= {"upsample": upsample, "activation": "silu"}
    outputs, cache, frames = [], None, (upsample or [1])[0]
    with back_end():
        whole = voxkern.causal_conv3d((a, b), weight, bias, residual=residual, **options)
        for start, end in (0, 1), (1, 1), (1, 2), (2, 5):
            share = residual[:, :, -(-start * frames // stride) : -(-end * frames // stride)]
            chunk = a[:, :, start:end], b[:, :, start:end]
            output, cache = voxkern.causal_conv3d(
                chunk, weight, bias, cache=cache, return_cache=True, residual=share, **options
            )
            outputs.append(output)
        found = [
            [one, *torch.autograd.grad(one, operands, gradient)] for one in (whole, torch.cat(outputs, 2))
        ]
    assert_close(found, [[expected, *torch.autograd.grad(expected, operands, gradient)]] * 2)
    assert cache.frames.shape == (1, 5, 2, 2, 2)


X = torch.zeros(1, 2, 3, 4, 5)
BAD = {
    "input must be a Tensor or a sequence": {"input": []},
    r"input\[1\] must be a Tensor, but got NoneType": {"input": [X, None]},
    r"input\[1\] must have the shape of input\[0\], \(1, 2, 3, 4, 5\).* \(1, 2, 3, 4, 4\)": {
        "input": [X, X[..., 1:]]
    },
    r"input\[1\] must have the shape .* has \(2, 3, 4, 5\)": {"input": [X, X[0]]},
    r"input\[1\] must have the input's dtype": {"input": [X, X.double()]},
    r"input\[1\] must be on the input's device": {"input": [X, X.to("meta")]},
    "input must have 4 channels .* but has 6": {"input": [X, X, X]},
    r"residual must have the output's shape, \(1, 2, 3, 4, 5\), but has \(1, 2, 1, 4, 5\)": {
        "residual": X[:, :, :1]
    },
    r"residual must have the output's shape, \(1, 2, 6, 8, 10\)": {"residual": X, "upsample": 2},
    "residual must have the input's dtype": {"residual": X.double()},
    "residual must be a Tensor": {"residual": 1.0},
    "activation must be one of .* but got 'tanh'": {"activation": "tanh"},
    "activation must be one of .* but got PReLU": {"activation": torch.nn.PReLU()},
    "activation must be one of .* but got <function relu": {"activation": F.relu},
    "upsample must be at least 1": {"upsample": 0},
    "upsample must be made of ints": {"upsample": 1.5},
    "upsample must be one int or have 3 entries": {"upsample": (2, 2)},
    "upsample would give": {"upsample": 2**20},
}


@pytest.mark.parametrize("function", [voxkern.conv3d, voxkern.causal_conv3d])
@pytest.mark.parametrize("message", BAD, ids=range(len(BAD)))
def test_bad_arguments_are_named_before_any_work(message, function):
    def call():
        with pytest.raises((ValueError, TypeError), match=message):
            function(**{"input": [X, X], "weight": torch.zeros(2, 4, 1, 1, 1)} | BAD[message])

    assert not [name for name in called_ops(call) if name.startswith("voxkern::") or name == "aten::cat"]
