"""`similarity_mex` against the float64 reference of the two ops."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import voxkern
from bench.machine import Cpu
from tests.harness import DEVICE, DTYPES, kernels, short_id, torch_path
from tests.simnets.harness import both_back_ends, check, operands_of
from voxkern.kernels.simnets import mixture
from voxkern.ops.runner import Runner
from voxkern.portable.simnets import mixture as portable
from voxkern.runtime import launch
from voxkern.runtime.resources import resources
from voxkern.testing._machine_code import ptxas_report
from voxkern.workloads import catalogue
from voxkern.workloads.conv import all_passes
from voxkern.workloads.simnets import MixtureLayer

PLAIN = MixtureLayer((2, 2, 3, 4), 19, (2, 2), (1, 1), normalization_term=True, outputs=5)
VOLUME = replace(PLAIN, input=(1, 1, 4, 3, 5), blocks=(2, 1, 2), strides=(2, 1, 1), padding=(1, 0, 0))
(ROW,) = (one.layer for one in catalogue.select(catalogue.built_in(), ["mixture"]))
LAYERS = {
    "plain": PLAIN,
    "a marginal volume": replace(VOLUME, ignore_nan_input=True, out_of_bounds_value=math.nan),
    "wide": replace(PLAIN, num_instances=5, outputs=35),
    "one output of L1": replace(PLAIN, normalization_term=False, similarity_function="L1", outputs=1),
    "a mean": replace(PLAIN, softmax_mode=False, epsilon=-0.5),
    "nearly flat": replace(PLAIN, softmax_mode=False, epsilon=1e-5),
    "flat": replace(PLAIN, softmax_mode=False, epsilon=0.0),
    "a maximum": replace(PLAIN, epsilon=math.inf),
    "tiles": replace(PLAIN, shared_offset_region=(1, 1, 2)),
    "periods": replace(PLAIN, use_unshared_regions=True, unshared_offset_region=(1, 1, 2)),
}


@pytest.mark.parametrize("back_end", [pytest.param(kernels, marks=pytest.mark.sweep), torch_path])
@pytest.mark.parametrize("name", LAYERS)
def test_every_result(name, back_end):
    check(LAYERS[name], operands_of(LAYERS[name]), back_end)


@both_back_ends
@pytest.mark.parametrize(
    "dtype", [pytest.param(DTYPES[0], marks=pytest.mark.versions), *DTYPES[1:]], ids=short_id
)
def test_every_dtype_in_channels_last_with_a_learnt_epsilon(dtype, back_end):
    output, grad_input, *_ = check(VOLUME, operands_of(VOLUME, dtype, "channels_last", 0.7), back_end)
    assert output.stride(1) == grad_input.stride(-1) == 1


def limit_pieces_to(rows, monkeypatch):
    for limit in "_CPU_ELEMENTS", "_GPU_ELEMENTS":
        monkeypatch.setattr(portable, limit, rows * PLAIN.num_instances)


@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.parametrize("name", ["a marginal volume", "tiles", "periods"])
def test_pieces_of_any_size(name, rows, monkeypatch):
    limit_pieces_to(rows, monkeypatch)
    check(LAYERS[name], operands_of(LAYERS[name], torch.float64), torch_path)


@both_back_ends
def test_pieces_in_half_precision_and_channels_last(back_end, monkeypatch):
    limit_pieces_to(6, monkeypatch)
    check(PLAIN, operands_of(PLAIN, torch.float16, "channels_last", 0.7), back_end)


@pytest.mark.parametrize("rows", [6, 12], ids=["two pieces", "whole"])
@pytest.mark.parametrize("operand", range(4))
def test_one_gradient_alone(operand, rows, monkeypatch):
    limit_pieces_to(rows, monkeypatch)
    operands = [tensor.detach() for tensor in operands_of(PLAIN, torch.float64)[:4]]
    wanted = operands[operand].requires_grad_()
    with kernels():
        gradient = torch.autograd.grad(PLAIN.in_voxkern(*operands).sum(), wanted)
    assert_close(gradient, torch.autograd.grad(PLAIN.in_reference(*operands).sum(), wanted))


@pytest.mark.parametrize(("rows", "calls"), [(12, 1), (6, 3)], ids=["whole", "two pieces"])
def test_the_backward_pass_is_one_plan_for_each_piece(rows, calls, monkeypatch):
    limit_pieces_to(rows, monkeypatch)
    input, *tables = (tensor.detach() for tensor in operands_of(PLAIN)[:4])
    with kernels():
        total = PLAIN.in_voxkern(input.requires_grad_(), *tables).sum()
        with mock.patch.object(Runner, "run", autospec=True, side_effect=Runner.run) as run:
            total.backward()
    assert run.call_count == calls


@both_back_ends
@pytest.mark.parametrize("fault", ["underflow", "cancellation", "no weight", "nan"])
def test_the_guards_hold(fault, back_end):
    input, templates, weights, offsets, _ = operands = operands_of(PLAIN, torch.float64)
    if fault == "underflow":  # each template that matches well has next to no weight
        for operand in templates, offsets:
            operand *= 2000 if operand is offsets else 20
    elif fault == "cancellation":
        templates[0] += 1e6
        input[0] += 1e6
    elif fault == "no weight":
        offsets[:, :, :17] = -math.inf
    else:
        input[1, 0, 0, 0] = math.nan
    with back_end():
        output = PLAIN.in_voxkern(input, templates, weights, offsets)
    assert_close(output, PLAIN.in_reference(*operands[:-1]), rtol=1e-12, atol=1e-10, equal_nan=True)


@pytest.mark.skipif(DEVICE == "cuda", reason="only the interpreter lets a kernel's helper be replaced")
def test_the_forward_pass_is_one_kernel_of_matrix_products(monkeypatch):
    monkeypatch.setattr(mixture, "similarity_exactly", mock.Mock(side_effect=AssertionError))
    with kernels(), mock.patch.object(launch, "start", wraps=launch.start) as start:
        PLAIN.in_voxkern(*operands_of(PLAIN)[:-1])
    assert [call.args[0] for call in start.call_args_list] == [mixture.mixture_kernel]


def test_memory_does_not_grow_with_the_templates():
    peaks = []
    for templates in 16, 256:
        layer = MixtureLayer((1, 1, 40, 40, 40), templates, (2, 2, 2), (1, 1, 1), (0, 0, 0), outputs=4)
        operands = layer.random_operands(torch.float32, "contiguous", torch.Generator())
        with voxkern.backend("torch"):
            peaks.append(Cpu().peak_bytes(lambda: all_passes(layer.in_voxkern, operands)))  # noqa: B023
    assert peaks[1] <= peaks[0] < 4 * math.prod(layer.geometry.output_shape) / 2


@pytest.mark.parametrize(
    "mex", [{"padding": (0, 1, 0)}, {"strides": (1, 2, 1)}, {"blocks": (4, 1, 1)}], ids=str
)
def test_other_blocks_compose_the_two_ops(mex):
    input, templates, weights, offsets, _ = operands_of(PLAIN)
    offsets, mex = offsets[:, :, : mex.get("blocks", (19,))[0]], mex | {"use_unshared_regions": False}
    expected = voxkern.mex(voxkern.similarity(input, templates, weights), offsets, **mex)
    assert_close(voxkern.similarity_mex(input, templates, weights, offsets, mex=mex), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mex": {"stride": 1}}, ValueError, "mex may hold blocks, strides, .* but holds 'stride'"),
        ({"similarity": "L1"}, TypeError, "similarity must be a dict"),
        ({"similarity": {"strides": (1, 1, 1)}}, ValueError, r"strides must be an int or \(h, w\)"),
        ({}, ValueError, r"offsets must have shape \(2, 5, 19, 1, 1\)"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        voxkern.similarity_mex(*operands_of(PLAIN)[:-1], **options)


@pytest.mark.parametrize(
    ("layer", "dtype", "arch"),
    [
        pytest.param(ROW, torch.float32, "sm_90", marks=pytest.mark.versions),
        pytest.param(LAYERS["a mean"], torch.bfloat16, "gfx942", marks=pytest.mark.sweep),
        pytest.param(LAYERS["a maximum"], torch.float64, "sm_80", marks=pytest.mark.sweep),
    ],
)
def test_it_compiles_without_spilling(layer, dtype, arch):
    with voxkern.testing.compile_for(arch) as compiled:
        layer.in_voxkern(*(torch.empty(shape, dtype=dtype) for shape in layer.shapes[:-1]))
    read = ptxas_report if arch.startswith("sm") else resources  # a stack may be reserved and never used
    assert [(kernel.name, read(kernel).spilled_bytes) for kernel in compiled] == [("mixture_kernel", 0)]
