"""Layers with a kernel or a repack of their own: that they take it, its values, and that it compiles."""

from dataclasses import replace

import pytest
import torch

from tests.harness import (
    DTYPES,
    FORMATS,
    Case,
    Transposed,
    assert_accurate,
    check,
    compile_passes,
    kernels,
    poisoned,
    sampled,
    short_id,
)
from voxkern.kernels.conv.depthwise import heuristic
from voxkern.kernels.conv.depthwise.config import DepthwiseConfig, DepthwiseGradientConfig
from voxkern.testing._machine_code import global_loads, main_loop
from voxkern.workloads.conv import all_passes

NO_PADDING = ((0, 0),) * 3
LINE = ((0, 0), (0, 0), (1, 1))
DEPTHWISE = {
    "3x3x3": Case((2, 8, 3, 4, 6), 8, groups=8),
    "5x1x1": Case((1, 5, 6, 3, 4), 5, (5, 1, 1), padding=((2, 2), (0, 0), (0, 0)), groups=5),
    "7x2x4": Case((1, 3, 4, 3, 5), 3, (7, 2, 4), padding=((3, 3), (1, 0), (2, 1)), groups=3),
    "strided": Case((1, 4, 5, 3, 7), 4, (3, 1, 3), (2, 1, 2), ((1, 1), (0, 0), (1, 1)), groups=4),
    "dilated": Case((1, 4, 5, 3, 7), 4, (2, 2, 2), dilation=(2, 1, 3), groups=4),
    "54 channels": Case((1, 54, 2, 3, 8), 54, (2, 1, 3), padding=LINE, groups=54),
    "multiplier": Case((2, 5, 3, 2, 8), 15, (2, 1, 3), padding=LINE, groups=5),
    "divider": Case((2, 15, 3, 2, 4), 5, (2, 1, 3), padding=LINE, groups=5),
    "fine groups": Case((1, 8, 3, 2, 4), 12, (2, 1, 2), padding=LINE, groups=4),
    "reflected": Case((1, 4, 3, 2, 4), 4, (3, 1, 2), padding_mode="reflect", groups=4),
    "a long line": Case((1, 2, 1, 1, 40), 2, (1, 1, 33), padding=((0, 0), (0, 0), (16, 16)), groups=2),
    "transposed": Transposed((1, 6, 3, 2, 3), 6, (5, 1, 3), (2, 1, 2), ((2, 2), (0, 0), (1, 1)), groups=6),
}
THIN = {
    "one channel": Case((2, 1, 3, 4, 8), 8),
    "three channels": Case((1, 3, 3, 5, 9), 24, (2, 3, 7), (1, 2, 2), ((1, 1), (1, 1), (3, 3))),
    "folded": Case((2, 3, 2, 3, 10), 32, (1, 3, 5), (1, 2, 2), ((0, 0), (1, 1), (2, 0))),
    "folded, transposed": Transposed(
        (2, 16, 2, 1, 4), 2, (2, 1, 4), (1, 1, 3), LINE, output_padding=(0, 0, 2)
    ),
    "folded forward": Case((2, 24, 2, 3, 5), 2, (2, 1, 3), (1, 2, 1), ((1, 0), (0, 0), (3, 1))),
    "wrapped": Case((1, 1, 2, 3, 6), 8, (1, 2, 3), dilation=(1, 1, 2), padding_mode="circular"),
    "patches": Case((2, 1, 4, 4, 16), 20, (2, 2, 8), (2, 2, 8), NO_PADDING),
    "colour patches": Case((2, 3, 2, 5, 9), 20, (2, 2, 4), (2, 2, 4), NO_PADDING),
    "odd patches": Case((1, 3, 2, 7, 7), 5, (1, 3, 3), (1, 3, 3), NO_PADDING),
}
ONE_GEMM = {
    "head": Case((2, 40, 2, 3, 8), 3, (1, 1, 1), padding=NO_PADDING),
    "widening": Case((2, 3, 2, 3, 8), 70, (1, 1, 1), padding=NO_PADDING),
    "unaligned": Case((2, 12, 2, 3, 5), 10, (1, 1, 1), padding=NO_PADDING),
    "up": Transposed((2, 16, 2, 3, 4), 24, (2, 2, 2), (2, 2, 2), NO_PADDING),
    "up, unaligned": Transposed((1, 5, 2, 3, 3), 3, (1, 2, 2), (1, 2, 2), NO_PADDING),
    "up by three": Transposed((1, 8, 2, 2, 3), 8, (1, 2, 3), (1, 2, 3), NO_PADDING),
    "up, with gaps": Transposed((1, 8, 2, 2, 4), 8, (2, 1, 2), (3, 2, 3), NO_PADDING, output_padding=1),
    "up in time": Transposed((1, 8, 2, 2, 4), 8, (2, 1, 1), (2, 1, 1), NO_PADDING),
}
OTHERS = {
    "split": Case((1, 256, 2, 2, 4), 20, (2, 2, 2)),
    "split phases": Transposed((1, 256, 2, 2, 2), 6, (2, 2, 4), (1, 1, 2)),
    "one frame": Case((3, 16, 1, 9, 9), 8, (1, 3, 3), padding=((0, 0), (1, 1), (1, 1))),
}
CASES = {
    f"{form}: {name}": case
    for form, cases in {"depthwise": DEPTHWISE, "thin": THIN, "GEMM": ONE_GEMM, "matrix": OTHERS}.items()
    for name, case in cases.items()
}
# One of each kernel, in each of its ways to load and to store.
SAMPLE = ["depthwise: multiplier", "thin: colour patches", "GEMM: head", "GEMM: up", "matrix: split"]


def names(compiled):
    return [kernel.name for kernel in compiled]


@pytest.mark.parametrize("memory_format", FORMATS, ids=short_id)
@pytest.mark.parametrize("name", CASES)
def test_values(name, memory_format):
    dtype = torch.float16 if memory_format == FORMATS[0] else torch.bfloat16
    check(CASES[name], CASES[name].operands(dtype, memory_format))


@pytest.mark.versions
@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_in_float64(name):
    check(CASES[name], CASES[name].operands(torch.float64))


@pytest.mark.parametrize(("name", "memory_format"), sampled(CASES, FORMATS, every=2), ids=short_id)
def test_every_case_in_float32_and_through_the_compiler(name, memory_format):
    check(CASES[name], CASES[name].operands(torch.float32, memory_format))
    assert compile_passes(CASES[name], torch.float16, "sm_90", memory_format)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "arch"), list(zip(DTYPES, ["gfx942", "sm_100", "sm_80", "sm_90"], strict=True))
)
@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_compiles_in_every_dtype(name, dtype, arch, tf32):
    assert compile_passes(CASES[name], dtype, arch)


@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_under_tf32(name, monkeypatch):
    """Operands that TF32 holds exactly keep the bound as tight as without it."""
    operands = [operand.half().float() for operand in CASES[name].operands(torch.float32)]
    with monkeypatch.context() as patch, kernels(), poisoned():
        patch.setattr(torch.backends.cudnn, "allow_tf32", True)
        results = all_passes(CASES[name].in_voxkern, operands)
    assert_accurate(CASES[name], operands, results)


def test_depthwise_float32_is_never_rounded_to_tf32(tf32):
    check(DEPTHWISE["5x1x1"], DEPTHWISE["5x1x1"].operands(torch.float32))


@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize("diagonal", [False, True])
def test_depthwise_depth_loops_and_splits_of_any_length(diagonal, frames, monkeypatch):
    forward = DepthwiseConfig(16, 4, 1, diagonal, frames, unroll=frames == 2)
    gradient = DepthwiseGradientConfig(16, 4, 1, diagonal, frames, taps=3, splits=5)
    monkeypatch.setattr(heuristic, "fprop_config", lambda *_: forward)
    monkeypatch.setattr(heuristic, "wgrad_config", lambda *_: gradient)
    case = Case((1, 5, 3, 3, 5), 5, (3, 2, 2), padding=((2, 0), (0, 1), (0, 0)), groups=5)
    check(case, case.operands(torch.float64))


def test_a_depthwise_layer_has_no_matrix_product():
    compiled = compile_passes(DEPTHWISE["5x1x1"], torch.float16, "sm_90")
    assert "depthwise_gradient_kernel" in names(compiled)
    assert not any("tt.dot" in kernel.asm["ttir"] for kernel in compiled)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (ONE_GEMM["head"], ["pointwise_kernel", "pointwise_kernel", "pointwise_gradient_kernel"]),
        (THIN["patches"], ["implicit_gemm_kernel", "pointwise_kernel", "weight_gradient_kernel"]),
        (ONE_GEMM["up"], ["pointwise_kernel", "implicit_gemm_kernel", "weight_gradient_kernel"]),
    ],
    ids=["1x1x1", "patches", "up"],
)
def test_each_pass_is_one_gemm(case, expected):
    compiled = compile_passes(case, torch.float16, "sm_90")
    assert [kernel.name for kernel in compiled if "tt.dot" in kernel.asm["ttir"]] == expected
    assert "unfold_kernel" not in names(compiled)  # one channel's patches are a view


@pytest.mark.parametrize("name", ["folded", "folded forward"])
def test_a_result_of_few_channels_takes_col2im(name):
    assert "fold_kernel" in names(compile_passes(THIN[name], torch.float16, "sm_90"))


def test_the_weight_gradient_of_one_frame_is_pipelined():
    case = replace(OTHERS["one frame"], input=(8, 64, 1, 56, 56), filters=64)
    (kernel,) = (
        k for k in compile_passes(case, torch.float16, "sm_90") if k.name == "weight_gradient_kernel"
    )
    assert global_loads(main_loop(kernel)) == {(16, True)}


def test_a_small_wide_layer_is_split():
    assert "finish_kernel" in names(compile_passes(OTHERS["split"], torch.float16, "sm_90"))
