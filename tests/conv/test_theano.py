"""Theano's conventions, against results of Theano itself."""

import functools
import itertools

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import voxkern
from tests.harness import DEVICE, conv_vectors, kernels, torch_path
from voxkern.compat import theano
from voxkern.workloads.conv import all_passes

both_back_ends = pytest.mark.parametrize("back_end", [kernels, torch_path])
assert_exact = functools.partial(assert_close, rtol=0, atol=1e-12)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, device=DEVICE)


def assert_reproduces(op, arrays, *names):
    results = all_passes(op, [arrays[name] for name in (*names, "grad_output")])
    assert_exact(results, [arrays["output"], *(arrays[f"grad_{name}"] for name in names)])


@both_back_ends
@pytest.mark.parametrize(("keywords", "arrays"), conv_vectors("conv3d2d"))
def test_conv3d_vectors(keywords, arrays, back_end):
    with back_end():
        assert_reproduces(functools.partial(theano.conv3d, **keywords), arrays, "signals", "filters")


@both_back_ends
@pytest.mark.parametrize(("keywords", "arrays"), conv_vectors("theano_conv2d"))
def test_conv2d_vectors(keywords, arrays, back_end):
    with back_end():
        assert_reproduces(functools.partial(theano.conv2d, **keywords), arrays, "input", "filters")


@pytest.mark.parametrize(("keywords", "arrays"), conv_vectors("diagonal_subtensor"))
def test_diagonal_subtensor_vectors(keywords, arrays):
    assert_reproduces(functools.partial(theano.diagonal_subtensor, **keywords), arrays, "x")


@pytest.mark.parametrize(("keywords", "arrays"), conv_vectors("inc_diagonal_subtensor"))
def test_inc_diagonal_subtensor_vectors(keywords, arrays):
    x = arrays["x"].clone()
    assert_exact(theano.inc_diagonal_subtensor(x, amt=arrays["amt"], **keywords), arrays["output"])
    assert torch.equal(x, arrays["x"])


@pytest.mark.parametrize(("keywords", "arrays"), conv_vectors("conv_output_shape"))
def test_output_shape_vectors(keywords, arrays):
    keywords = dict(keywords)
    expected = keywords.pop("expected")
    assert theano.get_conv_output_shape(**keywords) == tuple(expected)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("valid", [1, 2, 3]),
        ("full", [0, 0, 1, 2, 3, 0, 0]),
        ("same", [0, 1, 2, 3, 0]),
        ("half", [0, 1, 2, 3, 0]),
    ],
)
def test_time_modes_on_an_impulse(mode, expected):
    signals, filters = torch.tensor([0.0, 0, 1, 0, 0]).view(1, 5, 1, 1, 1), torch.tensor([1.0, 2, 3])
    output = theano.conv3d(signals, filters.view(1, 3, 1, 1, 1), border_mode=(mode, "valid", "valid"))
    assert output.flatten().tolist() == expected


def test_each_axis_has_its_own_mode_and_the_declared_shapes_are_checked():
    signals, filters = randn(2, 5, 3, 6, 7), randn(4, 2, 3, 2, 4)
    output = theano.conv3d(signals, filters, (None, 5, 3, 6, 7), filters.shape, ("same", "half", "full"))
    assert output.shape == (2, 5, 4, 7, 10)
    with pytest.raises(ValueError, match=r"signals_shape is \(2, 3, 5, 6, 7\)"):
        theano.conv3d(signals, filters, (2, 3, 5, 6, 7))


def test_conv2d_plus_the_diagonal_sum_equals_the_fused_kernel():
    def decomposed(signals, filters):
        frames = theano.conv2d(signals.flatten(0, 1), filters.flatten(0, 1), border_mode="half")
        table = frames.unflatten(1, filters.shape[:2]).unflatten(0, signals.shape[:2])
        return theano.diagonal_subtensor(table, 1, 3).sum(3)

    operands = [randn(2, 5, 3, 4, 5), randn(4, 3, 3, 3, 3), randn(2, 3, 4, 4, 5)]
    with kernels():
        fused = all_passes(functools.partial(theano.conv3d, border_mode=("valid", "half", "half")), operands)
    assert_exact(all_passes(decomposed, operands), fused)


def test_conv2d_has_theanos_signature():
    input, filters = randn(2, 4, 7, 6), randn(6, 2, 2, 3)
    expected = torch.conv2d(input, filters, None, (2, 1), 1, (1, 2), 2)
    hints = (None, 4, 7, 6), filters.shape
    assert_exact(theano.conv2d(input, filters, *hints, 1, (2, 1), False, None, (1, 2), 2, False), expected)
    flipped = theano.conv2d(input, filters, image_shape=hints[0], filter_shape=hints[1], num_groups=2)
    assert_exact(flipped, torch.conv2d(input, filters.flip(2, 3), groups=2))


def test_conv2d_takes_any_axes():
    input, filters, standard = randn(2, 3, 5, 6), randn(4, 3, 2, 3), ["b", "c", 0, 1]
    window = {"border_mode": ((1, 0), "half"), "subsample": (1, 2), "filter_dilation": (2, 1)}
    expected = voxkern.conv2d(input, filters.flip(2, 3), None, (1, 2), ((1, 0), 1), (2, 1))
    orders = list(itertools.permutations(range(4)))
    for ins, outs in zip(orders, orders[7:] + orders[:7], strict=True):
        axes = {"input_axes": [standard[at] for at in ins], "output_axes": [standard[at] for at in outs]}
        assert_exact(theano.conv2d(input.permute(ins), filters, **window, **axes), expected.permute(outs))


@pytest.mark.parametrize(("i0", "i1"), [(0, 2), (-2, 2), (1, 0), (-1, 0)])
def test_the_band_is_differentiable_to_any_order(i0, i1):
    x = randn(2, 3, 4, 3)[1, :, :, : 2 if i1 else 3].requires_grad_()
    amount = randn(theano.diagonal_subtensor(x, i0, i1).shape[-1]).requires_grad_()
    for op, leaves in (
        (lambda x: theano.diagonal_subtensor(x, i0, i1).sin(), [x]),
        (lambda x, amount: theano.inc_diagonal_subtensor(x, i0, i1, amount).sin(), [x, amount]),
    ):
        assert gradcheck(op, leaves, check_forward_ad=True)
        assert gradgradcheck(op, leaves)


@pytest.mark.parametrize("shape", [(1, 3), (4, 1)], ids=str)
def test_the_gradient_of_an_expanded_table(shape):
    expanded = randn(*shape).requires_grad_().expand(4, 3)
    found, expected = (
        torch.autograd.grad(theano.diagonal_subtensor(x, 0, 1).sum(), x)
        for x in (expanded, expanded.contiguous())
    )
    assert torch.equal(*found, *expected)


def test_the_band_is_a_view_wherever_torch_has_the_strides():
    x = torch.arange(12.0).view(4, 3)
    assert theano.diagonal_subtensor(x, 0, 1).tolist() == [[6, 4, 2], [9, 7, 5]]
    columns = x.T.contiguous().T
    theano.diagonal_subtensor(columns, 0, 1).add_(100)
    assert torch.equal(columns, theano.inc_diagonal_subtensor(x, 0, 1, 100))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (((None, 3, None, 9), (5, None, 3, 4), 2, "same"), (None, 5, None, 5)),
        (((3, 8), (4, 3, 3), 1, [(2, 0)], 2), (4, 6)),
        (((1, "x", 5, 5, 5), (None, 1, 2, None, 2), (1, 1, None), "full"), (1, None, 6, None, None)),
    ],
)
def test_conv_output_shape(arguments, expected):
    assert voxkern.conv_output_shape(*arguments) == expected


IMAGES, FILTERS = torch.zeros(1, 2, 4, 4), torch.zeros(3, 2, 2, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theano.conv2d(IMAGES, FILTERS, border_mode="wide"), "border_mode must be numbers or one of"),
        (lambda: theano.conv2d(IMAGES, FILTERS, border_mode=-1), "border_mode must be at least 0"),
        (lambda: theano.conv2d(IMAGES, FILTERS, subsample=(0, 1)), "subsample must be at least 1"),
        (lambda: theano.conv2d(IMAGES, FILTERS, input_axes="bc01"), "input_axes must be 'b', 'c', 0 and 1"),
        (lambda: theano.conv2d(IMAGES, FILTERS, (1, 2, 4, 5)), r"input_shape is \(1, 2, 4, 5\)"),
        (lambda: theano.conv2d(IMAGES, FILTERS, None, (3, 2, 2)), r"filter_shape is \(3, 2, 2\)"),
        (lambda: theano.conv2d(IMAGES, FILTERS, image_shape=(2, None, 4, 4)), "image_shape is"),
        (lambda: theano.conv2d(IMAGES, FILTERS, num_groups=2), "with num_groups=2 dividing"),
        (lambda: theano.conv2d(IMAGES, FILTERS, unshared=True), "unshared=True"),
        (lambda: theano.conv3d(IMAGES, FILTERS), r"signals must be \(N, T, C, H, W\)"),
        (lambda: theano.diagonal_subtensor(IMAGES, 1, 2), "nor longer than axis i0=1"),
        (lambda: theano.diagonal_subtensor(IMAGES, 3, -1), "two different axes"),
        (lambda: theano.inc_diagonal_subtensor(IMAGES, 2, 1, torch.ones(3)), "amt must broadcast"),
        (lambda: theano.conv3d(torch.ones(1, 3, 2, 4, 4), torch.ones(1, 3, 1, 1, 1)), r"\(1, 3, 1, 1, 1\)"),
        (lambda: theano.get_conv_output_shape((1, 1, 2, 2), (1, 1, 5, 1), "valid", (1, 1)), "must fit"),
        (lambda: voxkern.conv_output_shape((1, 1, 2, 2, 2), (1, 1, 1)), "with as many"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
