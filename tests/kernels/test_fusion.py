"""A prologue and a chain of epilogues that only this file knows, in every convolution kernel."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

import voxkern
from tests.harness import (
    DEVICE,
    FORMATS,
    Case,
    Transposed,
    assert_accurate,
    kernels,
    poisoned,
    run_launcher,
    short_id,
)
from voxkern.geometry.activation import NO_ACTIVATION
from voxkern.kernels.constant import Constant
from voxkern.kernels.conv import algorithms
from voxkern.kernels.conv.config import ConvConfig
from voxkern.kernels.conv.depthwise.config import DepthwiseConfig
from voxkern.kernels.conv.fusion import Epilogue, Prologue, add_bias
from voxkern.kernels.conv.interface import ConvTensors
from voxkern.kernels.conv.operand import Operand
from voxkern.kernels.conv.pointwise.fprop import pointwise_kernel
from voxkern.kernels.conv.problem import ConvProblem, Fusion
from voxkern.testing import _GPUS
from voxkern.workloads.coords import CoordLayer


class Floor(Constant):
    least: float


@triton.jit
def affine(tile, sample, channel, scale, shift, CHANNELS: tl.constexpr):
    at = sample * CHANNELS + channel
    return tile * tl.load(scale + at) + tl.load(shift + at)


@triton.jit
def offset_of(place, strides):
    sample, channel, t, h, w = strides
    return place.sample * sample + place.channel * channel + place.t * t + place.h * h + place.w * w


@triton.jit
def add_residual(tile, place, residual, strides):
    return tile + tl.load(residual + offset_of(place, strides))


@triton.jit
def relu(tile, place, FLOOR: tl.constexpr):
    return tl.maximum(tile, FLOOR.least)


@triton.jit
def count_visits(tile, place, visits, strides):
    tl.atomic_add(visits + offset_of(place, strides), 1, place.exists)
    return tile


class Form(NamedTuple):
    case: Case
    config: object
    kernels: set  # that run the epilogues
    is_gradient: bool = False
    history: int = 0


GEMM, DIAGONAL = (ConvConfig(64, 16, 16, 4, 2, diagonal, 2) for diagonal in (False, True))
SPLIT = ConvConfig(64, 16, 16, 4, 2, False, 1, splits=3)
DEPTHWISE, DEPTHWISE_DIAGONAL = (DepthwiseConfig(16, 4, 1, diagonal, 2, True) for diagonal in (False, True))
NONE, SOME = ((0, 0),) * 3, ((1, 1), (0, 0), (1, 0))
DENSE = Case((2, 10, 3, 2, 3), 6, (3, 1, 2), padding=SOME, groups=2)
FINE = Case((2, 10, 3, 2, 3), 10, (2, 1, 2), padding=SOME, groups=5)
MIRRORED = Case((2, 8, 3, 2, 3), 6, (2, 1, 2), padding=SOME, padding_mode="reflect")
POINTWISE = Case((2, 5, 2, 2, 4), 6, (1, 1, 1), padding=NONE)
THIN = Case((2, 1, 2, 2, 5), 8, (1, 1, 3), padding=SOME)


def up(kernel, stride, padding=NONE, **more):
    return Transposed((2, 16, 2, 2, 4), 6, kernel, stride, padding, **more)


FORMS = {
    "gemm": Form(DENSE, GEMM, {"implicit_gemm"}),
    "diagonal": Form(DENSE, DIAGONAL, {"diagonal"}),
    "split": Form(DENSE, SPLIT, {"finish"}),
    "history": Form(Case((2, 5, 4, 2, 3), 6, (2, 1, 1), padding=NONE), DIAGONAL, {"diagonal"}, history=1),
    "lines": Form(
        Case((2, 4, 2, 3, 2), 32, (1, 3, 1), padding=SOME[:1] * 3),
        replace(GEMM, lines=2, slices=2),
        {"implicit_gemm"},
    ),
    "diagonal lines": Form(
        Case((2, 4, 3, 4, 2), 6, (2, 2, 1), padding=NONE), replace(DIAGONAL, lines=2), {"diagonal"}, history=1
    ),
    "reflected": Form(MIRRORED, GEMM, {"implicit_gemm"}),
    "depthwise": Form(FINE, DEPTHWISE, {"depthwise"}),
    "depthwise diagonal": Form(FINE, DEPTHWISE_DIAGONAL, {"depthwise"}),
    "thin": Form(THIN, GEMM, {"implicit_gemm"}),
    "pointwise": Form(POINTWISE, GEMM, {"pointwise"}),
    "scatter": Form(up((2, 1, 2), (2, 1, 2)), GEMM, {"pointwise"}, True),
    "scatter with gaps": Form(
        up((1, 2, 2), (2, 2, 2), output_padding=1), GEMM, {"pointwise", "finish"}, True
    ),
    "phases": Form(up((4, 1, 3), (2, 1, 2), SOME), DIAGONAL, {"diagonal"}, True),
    "split phases": Form(up((3, 1, 4), (1, 1, 2), SOME), SPLIT, {"finish"}, True),
    "phases with gaps": Form(up((1, 1, 3), (3, 2, 2)), GEMM, {"implicit_gemm", "finish"}, True),
    "cell of phases": Form(
        up((3, 1, 3), (2, 2, 2), SOME), replace(GEMM, phases=True), {"implicit_gemm"}, True
    ),
    "borders": Form(MIRRORED, GEMM, {"finish"}, True),
}
FORWARD = [name for name, form in FORMS.items() if not form.is_gradient]


def run_problem(name, geometry, config, tensors):
    has_prologue = any(part.prologue for part in tensors.x)  # An algorithm takes any, once it is told of one.
    fusion = Fusion(normed=NO_ACTIVATION if has_prologue else None)
    problem = ConvProblem(name, geometry, tensors.result.dtype, False, False, False, fusion)
    return run_launcher(algorithms.build, problem, config, tensors)


def fuse(form, dtype, memory_format, with_prologue, device=DEVICE):
    """Return a function that runs the case, its result, its count of visits, and the reference's result."""
    case, is_backward = form.case, form.is_gradient and not isinstance(form.case, Transposed)
    x, weight, _, dy = case.operands(dtype, memory_format, device)
    source, y = (dy, torch.full_like(x, torch.nan)) if is_backward else (x, torch.full_like(dy, torch.nan))
    bias, residual = torch.randn_like(y[0, :, 0, 0, 0]), torch.randn_like(y)
    visits = torch.zeros_like(y, dtype=torch.int32)
    scale, shift = torch.randn(2, *x.shape[:2], 1, 1, 1, dtype=dtype, device=device)
    epilogues = [
        Epilogue(add_residual, (residual, residual.stride())),
        *add_bias(bias),
        Epilogue(add_residual, (residual, residual.stride())),
        Epilogue(relu, constants=(Floor(0.0),)),
        Epilogue(count_visits, (visits, visits.stride())),
    ]

    def run():
        history = x[:, :, : form.history] if form.history else None
        prologue = Prologue(affine, (scale, shift), (x.shape[1],)) if with_prologue else None
        operand = Operand(source[:, :, form.history :], False, history, prologue=prologue)
        tensors = ConvTensors([operand], weight, operand, y, epilogues)
        return run_problem(
            "input_gradient" if is_backward else "forward", case.geometry, form.config, tensors
        )

    input = (x * scale + shift if with_prologue else x).double().requires_grad_()
    plain = case.in_reference(input, weight.double(), None)
    if is_backward:
        (plain,) = torch.autograd.grad(plain, input, dy.double())
    return run, y, visits, (plain.detach() + bias.view(-1, 1, 1, 1) + 2 * residual).relu()


def holds_epilogues(arguments):
    return any(getattr(argument, "calls", None) for argument in arguments)


@pytest.mark.parametrize("memory_format", FORMATS, ids=short_id)
@pytest.mark.parametrize("name", FORMS)
def test_epilogues_see_each_element_once_and_in_its_place(name, memory_format):
    run, y, visits, expected = fuse(FORMS[name], torch.float64, memory_format, False)
    with kernels(), poisoned():
        launches = run().launches
    ran = {
        launch.kernel.__name__.removesuffix("_kernel")
        for launch in launches
        if holds_epilogues(launch.arguments)
    }
    assert ran == FORMS[name].kernels
    assert_close(y, expected)
    assert visits.eq(1).all()


@pytest.mark.parametrize("name", FORWARD)
def test_a_prologue_knows_its_sample_and_channel_and_leaves_padding_zero(name):
    run, y, _, expected = fuse(FORMS[name], torch.float64, FORMATS[1], True)
    with kernels(), poisoned():
        run()
    assert_close(y, expected)


@pytest.mark.versions
def test_the_disk_cache_tells_apart_constants_that_are_inside_an_epilogue(monkeypatch):
    class Raised(Constant):
        least = 0.0

    def compiled_in_a_new_process():
        monkeypatch.setattr(pointwise_kernel, "device_caches", defaultdict(pointwise_kernel.create_binder))
        x, weight, _, y = POINTWISE.operands(torch.float16, device="cpu")
        epilogue = Epilogue(relu, constants=(Raised(),))
        with voxkern.testing.compile_for("sm_90") as compiled:
            run_problem(
                "forward",
                POINTWISE.geometry,
                GEMM,
                ConvTensors([Operand(x, False)], weight, None, y, [epilogue]),
            )
        return compiled[-1].asm["ptx"]

    old = compiled_in_a_new_process()
    Raised.least = 1.0
    assert compiled_in_a_new_process() != old


QUICK = ("diagonal", "scatter with gaps")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.versions if name in QUICK else pytest.mark.sweep)
        for name in FORMS
    ],
)
def test_both_go_through_the_compiler(name):
    run, *_ = fuse(FORMS[name], torch.float16, FORMATS[len(name) % 2], name in FORWARD, "cpu")
    with voxkern.testing.compile_for("sm_90") as compiled:
        run()
    assert any("tt.atomic_rmw" in kernel.asm["ttir"] for kernel in compiled)


@pytest.mark.parametrize(("taps", "last_kernel"), [(1, "pointwise_kernel"), (3, "finish_kernel")])
def test_coordinates_keep_the_pointwise_algorithm_and_a_split_sum(taps, last_kernel):
    layer = CoordLayer((1, 16, 2, 2, 4), 4, (1, 1, taps), padding=((0, 0), (0, 0), (taps // 2, taps // 2)))
    operands = Case.operands(layer, torch.float32)
    forward, flat = (
        layer.passes(torch.float32, "contiguous", _GPUS["sm_90"])[0],
        layer.forward_operands(*operands[:3]).flatten(),
    )
    with kernels(), poisoned():
        (output,) = (plan := forward.plan(SPLIT, flat)).run(flat)
    assert plan.launches[-1].kernel.__name__ == last_kernel
    assert_accurate(layer, operands, [output, None, None, None])
