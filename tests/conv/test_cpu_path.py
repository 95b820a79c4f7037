"""The routes that avoid torch's slowest CPU convolutions: when they are taken, and their accuracy."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import voxkern
from bench.random_layers import Pool, Row
from tests.harness import FORMATS, Case, Transposed, assert_accurate, short_id
from voxkern import _torch
from voxkern.geometry.window import Axis
from voxkern.portable import conv as torch_path
from voxkern.portable import cpu
from voxkern.portable.conv import _reads_only_padding
from voxkern.portable.formats import in_format
from voxkern.workloads.conv import all_passes

ONE_SAMPLE = Case((1, 8, 8, 10, 12), 8)
DEPTHWISE = Case((2, 8, 8, 12, 12), 8, (3, 2, 3), padding=((1, 1), (2, 0), (1, 2)), groups=8)
UNPADDED = ((0, 0),) * 3


def torchs_kernels(case, dtype, memory_format=FORMATS[0]):
    """Checks the results on the way."""
    operands = case.operands(dtype, memory_format, "cpu")
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        results = all_passes(case.in_voxkern, operands)
    assert_accurate(case, operands, results)
    return {call.name.removeprefix("aten::") for call in recorded.events() if "conv" in call.name}


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("memory_format", FORMATS, ids=short_id)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short_id)
@pytest.mark.parametrize(
    "case", [ONE_SAMPLE, replace(ONE_SAMPLE, stride=(1, 2, 1), filters=16, padding_mode="reflect")]
)
def test_one_sample_with_few_channels_takes_onednn(case, dtype, memory_format):
    called = torchs_kernels(case, dtype, memory_format)
    assert "mkldnn_convolution" in called
    assert not any("slow" in name for name in called)


@pytest.mark.parametrize(
    "case",
    [
        Case((1, 2, 9, 9, 9), 729, (2, 2, 2), padding=UNPADDED),
        Case((1, 16, 4, 4, 4), 512, padding=UNPADDED),
        Case((1, 16, 16, 16, 16), 32, (2, 2, 2), (2, 2, 2), UNPADDED),
    ],
    ids=["large-output", "large-weight", "no-overlap"],
)
def test_one_sample_is_left_to_torch_where_unfolding_is_the_lesser_cost(case):
    assert "slow_conv3d_forward" in torchs_kernels(case, torch.float32)


@pytest.mark.parametrize(
    "layer",
    [
        Case((2, 64, 4096), 2, (5,), (1,), ((2, 2),), (1,)),
        Case((2, 32, 16, 16), 2, (3, 3), (1, 1), ((1, 1),) * 2, (1, 1), 1, "circular"),
        Transposed((1, 4, 12, 12), 32, (4, 4), (2, 2), ((1, 2),) * 2, (1, 1)),
        Pool("avg_pool3d", (1, 8, 8, 8, 8), (2, 2, 2), (2, 2, 2), (0, 0, 0), False),
        Pool("max_pool2d", (1, 8, 16, 16), (2, 2), (2, 2), (0, 0), False),
    ],
)
def test_channels_last_data_is_copied_no_more_often_than_in_torch(layer):
    """Only copies as large as the largest operand count."""
    least = max(map(math.prod, layer.shapes))

    def copies(step):
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as recorded:
            step()
        shapes = [call.input_shapes[0] for call in recorded.events() if call.name == "aten::copy_"]
        return sum(math.prod(shape) >= least for shape in shapes)

    theirs, ours = map(copies, Row(layer, torch.float32, True, (0,)).steps())
    assert ours <= theirs


def test_uneven_zeros_take_no_copy_if_the_stride_skips_the_difference():
    case = Case((2, 4, 7, 8, 8), 4, (2, 2, 2), (2, 2, 2), ((1, 0), (0, 1), (0, 1)))
    assert not torch_path._setup(case.geometry).copied
    assert "convolution" in torchs_kernels(case, torch.float32)


def test_a_transposed_layer_that_is_cut_and_extended_rounds_once():
    case = Transposed((2, 3, 33, 4), 4, (1, 4), (2, 2), ((0, 1), (1, 0)), (1, 2), output_padding=(0, 1))
    operands = case.operands(torch.bfloat16, device="cpu")[:3]
    exact = case.in_reference(*[operand.double() for operand in operands])
    assert_close(case.in_voxkern(*operands), exact.bfloat16())


@pytest.mark.parametrize(("channels", "kernel"), [(2, "max_pool1d"), (16, "max_pool2d_with_indices")])
def test_a_channels_last_line_takes_the_vector_kernel_only_with_a_vector_of_channels(channels, kernel):
    input = torch.randn(2, 40, channels).transpose(1, 2)
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        output = voxkern.max_pool1d(input, 3, 2, 1)
    assert {call.name for call in recorded.events() if "aten::max_pool" in call.name} == {f"aten::{kernel}"}
    assert torch.equal(output, torch.nn.functional.max_pool1d(input, 3, 2, 1))


@pytest.mark.parametrize("fill", [0.0, -math.inf])
def test_max_poolings_indices_are_mended_only_if_a_window_is_all_minus_inf(fill):
    input = torch.full((1, 4, 4, 4, 4), fill)
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        _, indices = voxkern.max_pool3d(input.to(memory_format=FORMATS[1]), 2, return_indices=True)
    assert ("aten::clamp_" in {call.name for call in recorded.events()}) == (fill < 0)
    assert torch.equal(indices, torch.nn.functional.max_pool3d(input, 2, return_indices=True)[1])


def test_the_strided_pointwise_weight_gradient_that_corrupts_onednns_heap(monkeypatch):
    """The damage may not show until later, so this looks at what torch is given."""
    case = Case((2, 3, 128, 128), 64, (1, 1), (2, 2), UNPADDED[1:], (1, 1))

    class OnlyContiguous(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments, keywords=None):
            assert "convolution" not in str(op) or arguments[1].stride(1) > 1
            return op(*arguments, **keywords or {})

    monkeypatch.setattr(torch_path, "backward", inside(OnlyContiguous, torch_path.backward))
    operands = case.operands(torch.float32, FORMATS[1], "cpu")
    results = all_passes(case.in_voxkern, operands)
    # The bound comes from torch's own error, so torch must not get channels-last operands either.
    assert_accurate(case, [in_format(operand, False) for operand in operands], results)


def test_every_axis_that_reads_only_padding_is_found():
    ranges = range(1, 5), range(1, 4), range(1, 6), range(1, 5), range(8), range(-1, 8)
    for axis in itertools.starmap(Axis, itertools.product(*ranges)):
        if axis.output_size > 0:
            places = itertools.product(range(axis.output_size), range(axis.taps))
            entries = (window * axis.stride + tap * axis.dilation - axis.before for window, tap in places)
            expected, found = not any(0 <= one < axis.size for one in entries), _reads_only_padding(axis)
            assert found == expected or (found and axis.size < axis.dilation), axis


def test_absurd_windows_are_judged_without_visiting_them():
    assert not _reads_only_padding(Axis(4, 2**60, 1, 1, 2**61, 2**61))
    assert _reads_only_padding(Axis(1, 2**60, 2, 2, 2**62 + 1, 2**62))


def test_a_weight_with_one_input_channel_is_not_copied():
    weight = torch.empty(8, 1, 2, 3, 4, memory_format=torch.channels_last_3d).normal_()
    usual = cpu.unambiguous(weight)
    assert usual.stride() == (24, 24, 12, 4, 1)
    assert usual.data_ptr() == weight.data_ptr()
    assert torch.equal(usual, weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short_id)
@pytest.mark.parametrize(
    "case",
    [
        Case((1, 5, 8, 2), 10, (1, 1), (1, 3), ((1, 1), (1, 1)), (1, 3), 5),
        Case((1, 8, 5, 1), 16, (2, 2), (2, 2), ((3, 3), (3, 3)), (1, 2), 8),
        Case((1, 8, 5, 1), 16, (2, 3), (1, 3), ((0, 0), (2, 2)), (1, 1), 8),
        Case((2, 32, 5, 1), 4, (3, 3), (1, 2), ((0, 0), (2, 2)), (1, 1), 2),
        Case((2, 5, 4, 3), 10, (2, 3), (1, 2), ((0, 0), (0, 0)), (1, 1), 5),
    ],
)
def test_short_axes_that_crash_onednn_or_that_it_gets_wrong(case, dtype):
    operands = case.operands(dtype, FORMATS[1], "cpu")
    exact = all_passes(case.in_reference, [operand.double() for operand in operands])
    assert_close(list(all_passes(case.in_voxkern, operands)), [result.to(dtype) for result in exact])


def test_onednn_is_not_forced_on_a_user_who_turned_it_off(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert "mkldnn_convolution" not in torchs_kernels(ONE_SAMPLE, torch.float32)


@pytest.mark.parametrize("memory_format", FORMATS, ids=short_id)
@pytest.mark.parametrize("case", [DEPTHWISE, replace(DEPTHWISE, padding_mode="circular")])
def test_depthwise_float64_sums_over_taps(case, memory_format):
    assert not torchs_kernels(case, torch.float64, memory_format) & {"convolution", "convolution_backward"}


@pytest.mark.parametrize(
    "case",
    [
        replace(DEPTHWISE, filters=16),
        replace(DEPTHWISE, input=(4, 8, 8, 12, 12), stride=(2, 1, 1)),
        replace(DEPTHWISE, dilation=(1, 2, 1)),
        replace(DEPTHWISE, kernel=(3, 1, 1)),
        replace(DEPTHWISE, input=(2, 8, 8, 36, 4)),
        replace(DEPTHWISE, input=(1, 8, 2, 4, 12)),
        Case((2, 8, 40, 40), 8, (3, 3), (1, 1), ((1, 1),) * 2, (1, 1), 8),
        Transposed(DEPTHWISE.input, 8, groups=8),
    ],
    ids=["filters", "strided", "dilated", "few-taps", "short-lines", "small", "image", "transposed"],
)
def test_other_depthwise_float64_layers_are_left_to_torch(case):
    assert {"convolution", "convolution_backward"} <= torchs_kernels(case, torch.float64)


@pytest.mark.parametrize("case", [Case((2, 8, 4, 5, 6), 8), Transposed((2, 8, 4, 5, 6), 8)])
@pytest.mark.parametrize("is_native", [False, True])
def test_bfloat16_is_widened_unless_the_cpu_has_instructions_for_it(case, is_native, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": is_native})
    dtypes, convolution = [], torch.convolution
    monkeypatch.setattr(
        torch, "convolution", lambda x, *rest: dtypes.append(x.dtype) or convolution(x, *rest)
    )
    torchs_kernels(case, torch.bfloat16)
    stays = is_native and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    assert dtypes == [torch.bfloat16 if stays else torch.float32]


@pytest.mark.parametrize(
    ("case", "input_strides", "weight_strides"),
    [
        (
            Case((2, 4, 2, 3, 1), 2, (2, 2, 1), padding=((0, 0), (1, 1), (0, 0)), groups=2),
            (60, 1, 24, 4, 4),
            (8, 1, 4, 2, 1),
        ),
        (Case((1, 4, 2, 2), 2, (1, 2), (1, 1), ((0, 0), (0, 0)), (1, 1), 2), (16, 4, 2, 1), (4, 1, 1, 2)),
    ],
)
def test_a_weight_with_unusual_strides_on_its_unit_axes(case, input_strides, weight_strides):
    operands = case.operands(torch.float32, device="cpu")
    input, weight = (
        torch.empty_strided(operand.shape, strides).copy_(operand)
        for operand, strides in zip(operands, (input_strides, weight_strides), strict=False)
    )
    assert_accurate(case, operands, all_passes(case.in_voxkern, [input, weight, *operands[2:]]))


@pytest.mark.parametrize("memory_format", FORMATS, ids=short_id)
def test_dilated_channels_last_bfloat16_is_widened_without_amx(memory_format, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(_torch, "conv_backend_name", lambda *_: "Mkldnn")
    case = Case((2, 17, 11, 31), 8, (2, 2), (1, 1), ((1, 1), (1, 1)), (3, 1))
    input, weight, *_ = case.operands(torch.bfloat16, memory_format, "cpu")
    assert cpu.should_widen(input, weight, case.geometry, ()) == (memory_format == FORMATS[1])


@pytest.mark.parametrize("memory_format", FORMATS, ids=short_id)
@pytest.mark.parametrize(
    "case",
    [
        Case((2, 17, 8, 4, 28), 1, (3, 2, 1), (2, 2, 1), UNPADDED),
        Transposed((2, 16, 4, 69), 16, (4, 1), (1, 1), UNPADDED[1:], (2, 3), 16),
    ],
    ids=["unread-frame", "dilated-depthwise"],
)
def test_bfloat16_gradients_that_onednn_gets_wrong_with_amx(case, memory_format):
    assert "convolution_backward" in torchs_kernels(case, torch.bfloat16, memory_format)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_long_depthwise_windows_never_reach_torch_in_bfloat16(rank, monkeypatch):
    """With avx512_bf16 it would never return, so this fails first, on any CPU."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(_torch, "conv_backend_name", lambda *_: "Mkldnn")

    class OnlyWide(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments, keywords=None):
            assert "convolution" not in str(op) or arguments[0].dtype != torch.bfloat16
            return op(*arguments, **keywords or {})

    ones = (1,) * (rank - 1)
    case = Case(
        (1, 2, *ones, 40), 2, (*ones, 33), (1,) * rank, (*[(0, 0)] * (rank - 1), (16, 16)), (1,) * rank, 2
    )
    operands = case.operands(torch.bfloat16, FORMATS[1], "cpu")
    for name in "forward", "backward":  # a mode does not see inside our op, unless it is entered there
        monkeypatch.setattr(torch_path, name, inside(OnlyWide, getattr(torch_path, name)))
    results = all_passes(case.in_voxkern, operands)
    with OnlyWide():
        assert_accurate(case, operands, results)


def inside(context, function):
    def wrapped(*arguments):
        with context():
            return function(*arguments)

    return wrapped
