"""Every pass against the float64 reference, through the kernels and through the torch fallback."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness import (
    DEVICE,
    DTYPES,
    FORMATS,
    Case,
    assert_accurate,
    check,
    compile_passes,
    emulated,
    examples,
    kernels,
    poisoned,
    sampled,
    short_id,
    torch_path,
)
from voxkern.runtime.settings import tf32_allowed
from voxkern.workloads.accuracy import shares_of_bound
from voxkern.workloads.conv import all_passes

both_back_ends = pytest.mark.parametrize("back_end", [kernels, torch_path])
NO_PADDING = ((0, 0),) * 3
CASES = {
    "ragged tiles": Case((1, 24, 3, 7, 9), 70, (2, 3, 1)),
    "one channel": Case((2, 1, 4, 5, 6), 1),
    "three channels": Case((1, 3, 3, 9, 9), 5, (3, 5, 5), (1, 2, 2), ((1, 1), (2, 2), (2, 2))),
    "strided": Case((2, 8, 5, 6, 7), 8, stride=(2, 2, 2)),
    "stride beyond the kernel": Case((1, 8, 7, 7, 8), 4, (1, 2, 2), (2, 3, 4), NO_PADDING),
    "stride and dilation share a factor": Case((1, 4, 9, 9, 14), 4, (3, 2, 3), (2, 2, 4), dilation=(2, 3, 6)),
    "dilated": Case((1, 8, 6, 7, 8), 8, padding=((2, 2),) * 3, dilation=(2, 2, 3)),
    "grouped": Case((2, 10, 3, 4, 5), 12, groups=2),
    "depthwise": Case((1, 3, 3, 4, 5), 6, groups=3),
    "pointwise": Case((2, 32, 2, 4, 4), 3, (1, 1, 1), padding=NO_PADDING),
    "one output": Case((1, 8, 3, 3, 3), 8, padding=NO_PADDING),
    "padding beyond the kernel": Case((1, 4, 1, 2, 2), 4, padding=((4, 3), (0, 5), (3, 0))),
    **{
        mode: Case((2, 4, 4, 5, 6), 6, (3, 2, 3), (1, 1, 2), ((2, 1), (0, 3), (2, 2)), padding_mode=mode)
        for mode in ("reflect", "replicate", "circular")
    },
    "a mode for each axis": Case((2, 4, 3, 4, 5), 6, padding_mode=("replicate", "circular", "zeros")),
    "a mode for each axis of an image": Case(
        (2, 4, 4, 5), 6, (3, 3), (1, 2), ((2, 1), (1, 2)), (1, 1), padding_mode=("zeros", "reflect")
    ),
    "widest reflection": Case((1, 2, 3, 2, 3), 2, padding=((2, 2), (1, 1), (2, 2)), padding_mode="reflect"),
    "widest wrap": Case((1, 2, 2, 1, 3), 2, padding=((2, 2), (1, 1), (3, 3)), padding_mode="circular"),
}


@pytest.mark.versions
@both_back_ends
@pytest.mark.parametrize("memory_format", FORMATS, ids=short_id)
@pytest.mark.parametrize("dtype", DTYPES, ids=short_id)
def test_every_dtype_and_format(dtype, memory_format, back_end):
    case = Case((2, 16, 3, 4, 6), 16)
    check(case, case.operands(dtype, memory_format), back_end)


@both_back_ends
@pytest.mark.parametrize("name", CASES)
def test_arguments(name, back_end):
    check(CASES[name], CASES[name].operands(torch.float64), back_end)


@pytest.mark.parametrize(
    ("name", "dtype", "memory_format"), sampled(CASES, DTYPES[:3], FORMATS), ids=short_id
)
def test_arguments_in_every_dtype(name, dtype, memory_format):
    check(CASES[name], CASES[name].operands(dtype, memory_format))


@pytest.mark.parametrize(
    ("name", "dtype", "memory_format"), sampled(CASES, DTYPES[:3], FORMATS, every=3), ids=short_id
)
def test_arguments_compile(name, dtype, memory_format):
    assert compile_passes(CASES[name], dtype, "sm_90", memory_format)


def nearest_tf32(tensor):
    mantissa, exponent = torch.frexp(tensor.double())
    return torch.ldexp(mantissa.sign() * (mantissa.abs() * 2**11 + 0.5).floor(), exponent - 11).float()


@pytest.mark.versions
@pytest.mark.skipif(torch.version.hip is not None, reason="TF32 is used on NVIDIA GPUs only")
@pytest.mark.parametrize("memory_format", FORMATS, ids=short_id)
def test_tf32_rounds_operands_to_nearest_and_leaves_the_bias_alone(memory_format, monkeypatch):
    case = Case((2, 16, 3, 4, 6), 16)
    input, weight, bias, grad_output = operands = case.operands(torch.float32, memory_format)
    with monkeypatch.context() as patch, kernels(), poisoned():
        patch.setattr(torch.backends.cudnn, "allow_tf32", True)
        results = all_passes(case.in_voxkern, operands)
    rounded = [nearest_tf32(input), nearest_tf32(weight), bias, nearest_tf32(grad_output)]
    assert_accurate(case, rounded, [*results[:3], None])
    assert_accurate(case, operands, [None, None, None, results[3]])


@both_back_ends
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=short_id)
def test_sums_are_kept_in_float32(dtype, back_end):
    # 4096 ones: a half-precision running sum stops at 2048 or 256.
    case = Case((16, 1, 4, 8, 8), 1, (1, 1, 1), padding=NO_PADDING)
    with back_end():
        _, _, grad_weight, grad_bias = all_passes(case.in_voxkern, case.operands(dtype, make=torch.ones))
    assert grad_weight.item() == grad_bias.item() == 4096


@pytest.mark.usefixtures("tf32")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=short_id)
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_non_finite_entry_reaches_only_the_windows_that_hold_it(value, dtype):
    case = Case((1, 5, 4, 5, 5), 3)
    operands = case.operands(dtype)
    operands[0][0, 4, 0, 0, 4] = operands[3][0, 1, 3, 2, 2] = value
    with kernels():
        results = all_passes(case.in_voxkern, operands)
    expected = all_passes(case.in_reference, operands)
    for index in 0, 1, 3:
        assert torch.equal(results[index].isfinite(), expected[index].isfinite())
    # GradScaler looks for these. The last time tap of the last frame meets only padding.
    assert not results[2][1, :, :2].isfinite().any()


@both_back_ends
def test_broadcast_operands(back_end):
    case = Case((2, 8, 3, 4, 4), 8)
    input, weight, bias, grad_output = case.operands(torch.float32)
    operands = [input[:1, :, :1], weight[:, :1], bias[:1], grad_output.flatten()[0]]
    check(
        case, [operand.expand(shape) for operand, shape in zip(operands, case.shapes, strict=True)], back_end
    )


def test_results_are_bitwise_repeatable():
    case = Case((2, 8, 3, 12, 12), 8, padding_mode="replicate")
    operands = case.operands(torch.float16)
    with kernels():
        first, second = (all_passes(case.in_voxkern, operands) for _ in range(2))
    assert all(map(torch.equal, first, second))


@st.composite
def cases(draw):
    mode = draw(st.sampled_from(["zeros", "zeros", "reflect", "replicate", "circular"]))
    axes = []
    for _ in range(3):
        size, stride, dilation = draw(st.integers(1, 8)), draw(st.integers(1, 3)), draw(st.integers(1, 3))
        side = st.integers(0, min(3, {"reflect": size - 1, "circular": size}.get(mode, 3)))
        padding = draw(side), draw(side)
        taps = draw(st.integers(1, min(3, (size + sum(padding) - 1) // dilation + 1)))
        axes.append((size, taps, stride, padding, dilation))
    size, *window = zip(*axes, strict=True)
    groups = draw(st.sampled_from([1, 1, 2, 3, 5]))
    channels, filters = (groups * draw(st.sampled_from([1, 2, 3, 5, 8, 12, 16, 32])) for _ in range(2))
    return Case((draw(st.integers(1, 2)), channels, *size), filters, *window, groups, mode)


@st.composite
def views(draw, shape, dtype):
    """Random values in any axis order, with gaps and an offset. The gaps hold NaN."""
    rank = len(shape)
    usual = [list(range(rank)), [0, *range(2, rank), 1][:rank]]
    order = draw(st.sampled_from(usual) | st.permutations(range(rank)))
    cut, start, step = (
        draw(st.integers(0, rank - 1)),
        draw(st.sampled_from([0, 1, 8])),
        draw(st.integers(1, 2)),
    )
    whole = list(shape)
    whole[cut] = start + shape[cut] * step
    tensor = torch.empty_permuted(whole, order, dtype=dtype, device=DEVICE).fill_(float("nan"))
    return tensor[(slice(None),) * cut + (slice(start, None, step),)].copy_(torch.randn(shape))


@st.composite
def problems(draw):
    case, dtype = draw(cases()), draw(st.sampled_from(DTYPES))
    torch.manual_seed(draw(st.integers(0, 99)))
    return case, [draw(views(shape, dtype)) for shape in case.shapes]


@settings(max_examples=200)
@given(problems())
def test_random_problems_on_the_torch_path(problem):
    check(*problem, torch_path)


@examples(15, 105)
def test_random_problems_through_the_kernels(count):
    @settings(max_examples=count)
    @given(problems())
    def run(problem):
        check(*problem)

    run()


@examples(6, 30)
def test_random_problems_compile(count):
    @settings(max_examples=count)
    @given(cases(), st.sampled_from(DTYPES), st.sampled_from(FORMATS), st.integers(1, 512))
    def run(case, dtype, memory_format, batch):
        assert compile_passes(replace(case, input=(batch, *case.input[1:])), dtype, "sm_90", memory_format)

    run()


@pytest.mark.parametrize("arch", [pytest.param("sm_80", marks=pytest.mark.sweep), "sm_90"])
def test_a_long_tf32_sum_needs_the_bounds_term_for_truncation_and_meets_it(arch):
    """1,728 positive products to an output, in one accumulator."""
    case = Case((1, 64, 3, 3, 4), 16, padding=NO_PADDING)
    operands = [
        operand.half().float() for operand in case.operands(torch.float32, device="cpu", make=torch.rand)
    ]
    with tf32_allowed(True), emulated(arch) as target:
        forward = case.passes(torch.float32, "contiguous", target.gpu)[0]
        config = replace(forward.default_config(target.gpu), splits=1)
        results = [*forward.run(config, case.forward_operands(*operands[:3]).flatten()), None, None, None]
    assert shares_of_bound(case, operands, results)["output"] > 1
    assert 0.02 < shares_of_bound(case, operands, results, tf32=True)["output"] <= 1
