"""Offsets past 2^31 bytes and 2^31 elements. Small views with huge strides need almost no CPU memory."""

import re
from dataclasses import replace

import pytest
import torch

import voxkern
from tests.harness import (
    DEVICE,
    Case,
    Causal,
    Transposed,
    assert_accurate,
    compile_passes,
    kernels,
    run_launcher,
)
from voxkern.kernels import indexing
from voxkern.kernels.conv.config import ConvConfig
from voxkern.kernels.pack import pack
from voxkern.passes.conv import ConvOperands
from voxkern.runtime import dispatch
from voxkern.workloads.conv import all_passes

pytestmark = pytest.mark.xdist_group("much memory")  # one at a time, on a GPU
CASE = Case((2, 8, 3, 2, 4), 8, (3, 2, 2), padding=((1, 1), (1, 0), (0, 1)))
reaches = pytest.mark.parametrize("reach", [2**30 + 2**10, 2**31 + 2**10], ids=["bytes", "elements"])
forms = pytest.mark.parametrize("diagonal", [False, True], ids=["gemm", "diagonal"])


@pytest.fixture(autouse=True)
def _room_on_the_gpu():
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 32 * 2**30:
            pytest.skip("needs 32 GiB of free GPU memory")


def spread(tensor, reach, along):
    """A copy whose last element is past `reach`, through the stride of one axis or the pitch of positions."""
    n, c, t, h, w = tensor.shape
    steps = n * t * h * w - 1 if along == "positions" else tensor.shape[along] - 1
    huge = (reach // steps // 8 + 1) * 8
    if along == "positions":
        strides = [t * h * w * huge, 1, h * w * huge, w * huge, huge]
    else:
        strides = [c * t * h * w, t * h * w, h * w, w, 1]
        strides[along] = huge
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=DEVICE).copy_(tensor)


@reaches
@pytest.mark.parametrize("along", [0, 1, 2, "positions"])
@pytest.mark.parametrize("which", [0, 1, 3], ids=["input", "weight", "grad_output"])
def test_reading(which, along, reach):
    operands = CASE.operands(torch.float16)
    far = [
        spread(operand, reach, along) if index == which else operand for index, operand in enumerate(operands)
    ]
    if along == "positions":  # the matrix kernels read these in place
        assert not run_launcher(pack, far[which], 1, False).steps
    with kernels():
        assert_accurate(CASE, operands, all_passes(CASE.in_voxkern, far))


NO_PADDING = ((0, 0),) * 3
FORMS = {
    "depthwise": replace(CASE, groups=8),
    "thin": replace(CASE, input=(2, 2, 3, 2, 4)),
    "pointwise": Case(CASE.input, 8, (1, 1, 1), padding=NO_PADDING),
    "scattered": Transposed(CASE.input, 8, (2, 1, 2), (2, 1, 2), NO_PADDING),
    "causal": Causal((2, 8, 4, 2, 4), 8, (3, 2, 2), padding=((1, 0), (0, 1)), cache=True),
}


@pytest.mark.parametrize("along", [0, 1, "positions"])
@pytest.mark.parametrize("name", FORMS)
def test_every_algorithm_reads_and_writes_past_2_31_elements(name, along):
    case, reach = FORMS[name], 2**31 + 2**10
    input, weight, bias, grad_output = operands = case.operands(torch.float16)
    far = [spread(input, reach, along), weight, bias, spread(grad_output, reach, along)]
    output = spread(grad_output * float("nan"), reach, along)
    with kernels():
        _, *gradients = all_passes(case.in_voxkern, far)
        gpu = dispatch.current_target().gpu
        pass_ = case.passes(torch.float16, "contiguous", gpu)[0]
        pass_.run_into(pass_.default_config(gpu), case.forward_operands(*far[:3]).flatten(), [output])
    assert_accurate(case, operands, [output, *gradients])


@reaches
@forms
@pytest.mark.parametrize("along", [0, 1, 2, "positions"])
def test_writing(along, diagonal, reach):
    input, weight, bias, grad_output = operands = CASE.operands(torch.float16)
    output, grad_input = (spread(like * float("nan"), reach, along) for like in (grad_output, input))
    config = ConvConfig(64, 16, 16, 4, 2, diagonal, 2)
    with kernels():
        forward, backward, *_ = CASE.passes(torch.float16, "contiguous", dispatch.current_target().gpu)
        far = spread(input, reach, "positions")
        forward.run_into(config, ConvOperands([far], weight, bias).flatten(), [output])
        backward.run_into(
            config, ConvOperands([input], weight, grad_output=grad_output).flatten(), [grad_input]
        )
    assert_accurate(CASE, operands, [output, grad_input, None, None])


def test_these_views_would_break_32_bit_offsets(monkeypatch):
    monkeypatch.setattr(indexing, "_INT32_LIMIT", 2**40)
    input = torch.empty_strided((3, 8, 2, 2, 2), (2**30 + 8, 8, 4, 2, 1), dtype=torch.float16)
    with voxkern.testing.interpret(), pytest.raises(IndexError, match="out-of-bounds load"):
        run_launcher(pack, input, 1, False)


@pytest.mark.parametrize("name", ["input", "output"])
def test_dense_operands_past_2_31_elements_compile_with_64_bit_offsets(name):
    channels, filters = (32, 8) if name == "input" else (8, 32)
    case = Case((1, channels, 260, 512, 512), filters)
    compiled = compile_passes(case, torch.float16, "sm_90")
    matrix_kernels = [kernel for kernel in compiled if "tt.dot" in kernel.asm["ttir"]]
    assert len(matrix_kernels) == 3
    for kernel in matrix_kernels:
        computed = re.findall(r"tt\.addptr \S+, %(?!cst|c\d).*, (?:tensor<[\dx]+)?(i\d+)", kernel.asm["ttir"])
        assert set(computed) == {"i64"}


def test_a_dense_volume_is_right_at_its_far_end():
    """Past 2^31 elements on a GPU. The interpreter would take days, so it runs the same steps on less."""
    size = (1030, 512, 512) if DEVICE == "cuda" else (6, 4, 4)
    case = Case((1, 8, *size), 8, (3, 1, 1), padding=((2, 0), (0, 0), (0, 0)))
    input, weight, bias, grad_output = case.operands(torch.float16, make=torch.zeros)
    corner = (..., slice(-4, None), slice(-2, None), slice(-2, None))
    for tensor in input[corner], weight, bias, grad_output[corner][:, :, 2:]:
        tensor.normal_()
    with kernels():
        output, grad_input, *rest = all_passes(case.in_voxkern, [input, weight, bias, grad_output])
    small = Case((1, 8, 4, 2, 2), 8, case.kernel, padding=case.padding)
    operands = [input[corner], weight, bias, grad_output[corner]]
    assert_accurate(small, operands, [output[corner], grad_input[corner], *rest])
