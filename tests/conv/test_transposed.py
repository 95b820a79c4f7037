"""Transposed convolution, and ranks 1 and 2, as replacements for torch's."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import voxkern
from tests.harness import DEVICE, DTYPES, Transposed, check, examples, kernels, torch_path
from voxkern.workloads.conv import all_passes

both_back_ends = pytest.mark.parametrize("back_end", [kernels, torch_path])


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, device=DEVICE)


@both_back_ends
@pytest.mark.parametrize("batch", [(), (2,)], ids=["unbatched", "batched"])
@pytest.mark.parametrize(
    ("name", "size", "weight", "arguments"),
    [
        ("conv1d", (9,), (6, 2, 3), {"stride": 2, "padding": 2, "dilation": 2, "groups": 2}),
        ("conv2d", (5, 6), (6, 4, 3, 2), {"stride": (1, 2), "padding": (1, 0)}),
        ("conv2d", (5, 6), (4, 1, 3, 3), {"padding": "same", "groups": 4}),
        ("conv_transpose1d", (5,), (4, 3, 4), {"stride": 3, "padding": 2, "output_padding": 2, "groups": 2}),
        (
            "conv_transpose2d",
            (3, 4),
            (4, 6, 2, 3),
            {"stride": (2, 1), "output_padding": 1, "dilation": (1, 2)},
        ),
        ("conv_transpose3d", (2, 3, 2), (4, 6, 3, 1, 2), {"stride": (2, 2, 1), "padding": (1, 0, 0)}),
    ],
)
def test_torchs_arguments(name, size, weight, arguments, batch, back_end):
    ours, theirs = (lambda *leaves, at=at: getattr(at, name)(*leaves, **arguments) for at in (voxkern, F))
    operands = [randn(*batch, 4, *size), randn(*weight)]
    output = theirs(*operands)
    operands += [randn(output.shape[len(batch)]), torch.randn_like(output)]
    with back_end():
        results = all_passes(ours, operands)
    assert_close(results, all_passes(theirs, operands))
    assert results[0].is_contiguous()


@both_back_ends
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_images_keep_channels_last_and_may_be_changed_in_place(name, back_end):
    input, weight = (
        randn(2, 4, 3, 5).to(memory_format=torch.channels_last),
        randn(4, 4, 2, 2).requires_grad_(),
    )
    with back_end():
        output = getattr(voxkern, name)(input, weight).relu_()
    expected = getattr(F, name)(input, weight).relu_()
    assert output.stride() == torch.empty(output.shape, memory_format=torch.channels_last).stride()
    assert_close(*(torch.autograd.grad(result.sum(), weight) for result in (output, expected)))


@both_back_ends
@pytest.mark.parametrize(("taps", "stride"), [(1, 3), (2, 2), (3, 2), (4, 2), (5, 2), (4, 1), (2, 3)])
def test_same_padding_gives_size_times_stride(taps, stride, back_end):
    input, weight, bias = randn(1, 2, 4), randn(2, 3, taps), randn(3)
    whole = F.pad(F.conv_transpose1d(input, weight, None, stride), (0, stride))
    start = max(taps - stride, 0) // 2
    with back_end():
        output = voxkern.conv_transpose1d(input, weight, bias, stride, "same")
    assert_close(output, whole[..., start : start + 4 * stride] + bias[:, None])


@st.composite
def problems(draw):
    axes = []
    for _ in range(3):
        size, taps, stride, dilation = (draw(st.integers(1, most)) for most in (4, 3, 3, 2))
        extra, padding = (
            draw(st.integers(0, max(stride, dilation) - 1)),
            draw(st.tuples(*[st.integers(0, 2)] * 2)),
        )
        assume((size - 1) * stride + (taps - 1) * dilation + 1 + extra > sum(padding))
        axes.append((size, taps, stride, padding, dilation, extra))
    size, *window, extras = zip(*axes, strict=True)
    groups = draw(st.sampled_from([1, 1, 2, 4]))
    channels, filters = (groups * draw(st.sampled_from([1, 2, 3, 8])) for _ in range(2))
    case = Transposed((draw(st.integers(1, 2)), channels, *size), filters, *window, groups, "zeros", extras)
    memory_format = draw(st.sampled_from([torch.contiguous_format, torch.channels_last_3d]))
    return case, case.operands(draw(st.sampled_from(DTYPES)), memory_format)


@settings(max_examples=100)
@given(problems())
def test_random_problems_on_the_torch_path(problem):
    check(*problem, torch_path)


@examples(15, 60)
def test_random_problems_through_the_kernels(count):
    @settings(max_examples=count)
    @given(problems())
    def run(problem):
        check(*problem)

    run()


def test_derivatives_of_every_order_and_mode():
    case = Transposed((1, 2, 2, 2, 3), 4, (2, 1, 3), (2, 1, 2), ((0, 1), (0, 0), (1, 1)), groups=2)
    leaves = [leaf.requires_grad_() for leaf in case.operands(torch.float64)[:3]]
    assert gradcheck(case.in_voxkern, leaves, check_forward_ad=True)
    assert gradgradcheck(case.in_voxkern, leaves, check_fwd_over_rev=True)


def test_complex_and_empty_batches():
    for shape, dtype in ((2, 2, 3, 3), torch.complex128), ((0, 2, 3, 3), torch.float64):
        case = Transposed(shape, 3, (2, 3), (2, 1), ((0, 0), (1, 1)), (1, 1))
        operands = case.operands(dtype)
        assert_close(all_passes(case.in_voxkern, operands), all_passes(case.in_torch, operands))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_the_modules_are_torchs(kind, rank):
    modules = []
    for namespace in torch.nn, voxkern.nn:
        torch.manual_seed(1)
        modules.append(getattr(namespace, f"{kind}{rank}d")(4, 6, 3, 2, 1, groups=2, device=DEVICE))
    theirs, ours = modules
    assert isinstance(ours, type(theirs))
    assert (repr(ours), vars(ours).keys()) == (repr(theirs), vars(theirs).keys())
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    input = randn(2, 4, *[3] * rank).float()
    assert_close(ours(input), theirs(input))


@pytest.mark.parametrize("output_size", [(5, 8), [6, 7], torch.Size([2, 3, 6, 8])], ids=str)
def test_output_size(output_size):
    ours, theirs = (at.ConvTranspose2d(2, 3, 3, 2, 1, 1) for at in (voxkern.nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    input = torch.randn(2, 2, 3, 4)
    assert_close(ours(input, output_size), theirs(input, output_size))


def test_an_output_size_where_the_least_would_be_empty():
    ours, theirs = (at.ConvTranspose2d(4, 4, 2, 2, 1) for at in (voxkern.nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    input = torch.randn(1, 4, 1, 5)
    assert_close(ours(input, [1, 9]), theirs(input, [1, 9]))


@pytest.mark.parametrize(
    ("output_size", "message"), [((7, 8), r"from \[5, 7\] to \[6, 8\]"), ((4, 8), "from"), ((5,), "2 or 4")]
)
def test_a_bad_output_size(output_size, message):
    with pytest.raises(ValueError, match=f"output_size must .*{message}"):
        voxkern.nn.ConvTranspose2d(2, 3, 3, 2, 1)(torch.randn(2, 2, 3, 4), output_size)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output_padding": 1}, "output_padding must be smaller than either stride or dilation"),
        ({"output_padding": -1, "stride": 2}, "output_padding must be at least 0"),
        ({"padding": 4}, r"padding must leave some output.*\(4, 4\) from 6"),
        ({"input": torch.zeros(1, 3, 4)}, "input must have 4 channels"),
        ({"groups": 3}, "groups=3 must divide"),
        ({"bias": torch.zeros(4)}, r"bias must have shape \(2,\)"),
        ({"weight": torch.zeros(4, 2, 3, 3)}, r"weight must be \(C, F / groups, kL\)"),
    ],
)
def test_bad_arguments_raise_what_torch_raises(arguments, message):
    arguments = {"input": torch.zeros(1, 4, 4), "weight": torch.zeros(4, 2, 3), **arguments}
    with pytest.raises(RuntimeError):
        F.conv_transpose1d(**arguments)
    with pytest.raises(RuntimeError, match=message):
        voxkern.conv_transpose1d(**arguments)
