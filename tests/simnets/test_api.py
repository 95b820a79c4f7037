"""The arguments of `mex` and `similarity`, and each place where they differ from the original."""

import inspect
import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import voxkern
from tests.harness import DEVICE
from tests.simnets.harness import L2, MEX, both_back_ends, check, in_form, operands_of
from voxkern.workloads.conv import all_passes
from voxkern.workloads.simnets import MexLayer

INF = math.inf
SHARED = {"use_unshared_regions": False}


def row_mex(values, epsilon, back_end, form="direct", **options):
    """The MEX of one block with zero offsets, and its two gradients, as lists."""
    input = torch.tensor(values, device=DEVICE).view(1, 1, 1, -1)
    operands = [input, torch.zeros_like(input)[None], torch.ones(1, 1, 1, 1, device=DEVICE)]
    with in_form(form), back_end():
        results = all_passes(lambda *leaves: voxkern.mex(*leaves, epsilon=epsilon, **options), operands)
    return [result.flatten().tolist() for result in results]


@both_back_ends
@pytest.mark.parametrize("sign", [1, -1])
def test_ties_share_the_gradient(sign, back_end):
    values = [sign * value for value in (2.0, 1.0, 2.0)]
    assert row_mex(values, sign * INF, back_end) == [[2.0 * sign], [0.5, 0, 0.5], [0.5, 0, 0.5]]


@both_back_ends
@pytest.mark.parametrize("form", ["matrix", "direct"])
@pytest.mark.parametrize(
    ("values", "epsilon", "limit", "gradient"),
    [
        ([-INF, -INF], 1.0, -INF, [0.5, 0.5]),
        ([1.0, -INF], -2.0, -INF, [0, 1]),
        ([INF, 1.0], 0.5, INF, [1, 0]),
        ([-INF, -INF], INF, -INF, [0.5, 0.5]),
    ],
)
def test_an_infinite_extreme_term_gives_the_limit(values, epsilon, limit, gradient, form, back_end):
    assert row_mex(values, epsilon, back_end, form) == [[limit], gradient, gradient]


@both_back_ends
@pytest.mark.parametrize("epsilon", [INF, -INF, 1.0])
@pytest.mark.parametrize("values", [[math.nan, 1.0], [1.0, math.nan]], ids=["first", "last"])
def test_nan_propagates(values, epsilon, back_end):
    assert all(math.isnan(value) for result in row_mex(values, epsilon, back_end) for value in result)


@both_back_ends
def test_epsilon_zero_is_the_mean(back_end):
    assert row_mex([1.0, 4.0], 0, back_end) == [[2.5], [0.5, 0.5], [0.5, 0.5]]
    assert row_mex([1.0, 4.0], 1e-40, back_end)[0] == [2.5]
    assert row_mex([1.0, -INF], 0.0, back_end)[0] == [-INF]
    with pytest.raises(ValueError, match="softmax_mode=True, which has no limit"):
        row_mex([1.0, 4.0], 0, back_end, softmax_mode=True)


@both_back_ends
@pytest.mark.parametrize("form", ["matrix", "direct"])
def test_a_learnt_epsilon_may_be_zero(form, back_end):
    input = torch.tensor([1.0, 4.0], device=DEVICE).view(1, 1, 1, 2)
    epsilon = torch.zeros(1, device=DEVICE, requires_grad=True)
    with in_form(form), back_end():
        output = voxkern.mex(input, torch.zeros_like(input)[None], epsilon=epsilon)
        output.backward()
    assert (output.item(), epsilon.grad.item()) == pytest.approx((2.5, 2.25 / 2))  # half the variance


@both_back_ends
@pytest.mark.parametrize("softmax_mode", [False, True])
@pytest.mark.parametrize("form", ["matrix", "direct"])
@pytest.mark.parametrize(
    ("value", "dtype"), [(INF, torch.float16), (-INF, torch.float32), (1e300, torch.float64)]
)
def test_an_infinite_tensor_epsilon_gives_the_limit(value, dtype, form, softmax_mode, back_end):
    sign = math.copysign(1, value)
    values = [sign * term for term in (2.0, 1.0, 2.0, -INF)]
    epsilon = torch.tensor(value, dtype=dtype, device=DEVICE)
    found = row_mex(values, epsilon, back_end, form, softmax_mode=softmax_mode)
    assert found == [[2 * sign], [0.5, 0, 0.5, 0], [0.5, 0, 0.5, 0]]
    input = torch.tensor(values, device=DEVICE).view(1, 1, 1, 4)

    def run(epsilon):
        return voxkern.mex(input, torch.zeros_like(input)[None], softmax_mode=softmax_mode, epsilon=epsilon)

    with in_form(form), back_end():
        assert torch.func.jvp(run, (epsilon,), (torch.ones_like(epsilon),))[1].item() == 0
        assert torch.autograd.grad(run(epsilon.requires_grad_()), epsilon)[0].item() == 0


@both_back_ends
@pytest.mark.parametrize("form", ["matrix", "direct"])
@pytest.mark.parametrize(("value", "softmax_mode"), [(math.nan, False), (math.nan, True), (0.0, True)])
def test_a_tensor_epsilon_with_no_limit_gives_nan(value, softmax_mode, form, back_end):
    found = row_mex([1.0, 4.0], torch.tensor(value, device=DEVICE), back_end, form, softmax_mode=softmax_mode)
    assert all(math.isnan(number) for result in found for number in result)


def test_short_lists_and_minus_one_are_expanded():
    input, offsets = torch.randn(2, 3, 5, 6), torch.randn(1, 2, 3, 2, 6)
    expected = voxkern.mex(input, offsets, 2, False, (0, 1, 0), (3, 2, 6), (3, 2, 6), **SHARED)
    assert expected.shape == (2, 2, 3, 1)
    for options in (
        {"padding": [1, 0], "strides": [2, -1], "blocks": [2, -1]},
        {"padding": [0, 1, 0], "strides": [-1, 2, 6], "blocks": [-1, 2, -1]},
        {"padding": (1, 0), "strides": (2, 6)},
    ):
        assert torch.equal(voxkern.mex(input, offsets, **options, **SHARED), expected)


def test_a_list_of_one_is_that_value_on_every_axis():
    input, offsets = torch.randn(2, 3, 5, 6), torch.randn(1, 2, 2, 2, 2)
    expected = voxkern.mex(input, offsets, padding=(1, 1, 1), strides=(2, 2, 2), **SHARED)
    assert torch.equal(voxkern.mex(input, offsets, padding=[1], strides=[2], blocks=[2], **SHARED), expected)
    assert voxkern.mex_offsets_shape(input.shape, 2, [3, 2, 2], [0], [1]) == (4 * 5, 2, 3, 2, 2)
    templates = torch.randn(4, 3, 2, 2)
    assert voxkern.similarity(input, templates, templates, strides=[1], padding=[1]).shape == (2, 4, 6, 7)


IMAGES, ONES = torch.linspace(-1, 1, 98).view(1, 2, 7, 7), torch.ones(3, 2, 2, 2)
OVERHANGING = {"blocks": (1, 2, 2), "strides": (1, 2, 2), "padding": (0, 1, 1)}
OPTIONS = {*inspect.signature(voxkern.mex).parameters, *inspect.signature(voxkern.similarity).parameters}


@pytest.mark.parametrize(
    ("function", "given"),
    [
        (voxkern.mex, {"input": IMAGES, "offsets": torch.ones(1, 3, 1, 2, 2), **OVERHANGING, **SHARED}),
        (voxkern.mex_offsets_shape, {"input_shape": IMAGES.shape, "num_instances": 3, **OVERHANGING}),
        (voxkern.similarity, {"input": IMAGES, "templates": ONES, "weights": ONES, "padding": 1}),
        (voxkern.similarity, {"input": IMAGES, "templates": ONES, "weights": ONES, "normalization_term": 1}),
        (voxkern.nn.Mex, {"num_instances": 3, **OVERHANGING}),
        (voxkern.nn.Similarity, {"num_instances": 3, "normalization_term": True}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_none_is_each_options_default(function, given):
    def outcome(**options):
        torch.manual_seed(0)
        try:
            found = function(**given | options)
        except ValueError as error:  # the offsets may not suit the default
            return str(error)
        return found if isinstance(found, tuple) else (found(IMAGES) if callable(found) else found).tolist()

    assert not isinstance(outcome(), str)
    for name, option in inspect.signature(function).parameters.items():
        if name in OPTIONS and option.default is not option.empty:
            assert outcome(**{name: None}) == outcome(**{name: option.default}), name


def test_none_in_a_released_pickle_still_means_false():
    layer = voxkern.nn.Mex(3, **OVERHANGING)
    vars(layer).update(blocks_round_down=None, use_unshared_regions=None)
    assert (layer(IMAGES).shape, len(layer.offsets)) == ((1, 6, 5, 5), 1)


def test_similarity_takes_its_blocks_from_the_templates():
    input, templates = torch.randn(1, 2, 9, 9), torch.randn(3, 2, 5, 5)
    output = voxkern.similarity(input, templates, torch.ones_like(templates))
    assert output.shape == (1, 3, 3, 3)
    assert_close(output[0, 1, 1, 2], -(input[0, :, 2:7, 4:] - templates[1]).square().sum())


@both_back_ends
def test_the_normalisation_constant_is_added_once_to_each_sample(back_end):
    input, templates = torch.randn(3, 2, 1, 2, device=DEVICE), torch.randn(4, 2, 1, 2, device=DEVICE)
    weights = torch.rand_like(templates) + 0.5
    with back_end():
        output = voxkern.similarity(
            input, templates, weights, normalization_term=True, normalization_term_fudge=0
        )
    density = torch.distributions.Normal(templates, weights.rsqrt())
    assert_close(output.flatten(1), density.log_prob(input[:, None]).sum((2, 3, 4)))


@both_back_ends
@pytest.mark.parametrize("instances", [1, 4])
@pytest.mark.parametrize("unshared", [False, True])
def test_large_offsets_in_regions_that_do_not_divide(unshared, instances, back_end):
    regions = {"shared_offset_region": (1, 2, 9), "unshared_offset_region": (1, 2, 1)}
    layer = MexLayer((2, 4, 3, 2), instances, (4, 1, 1), use_unshared_regions=unshared, **regions)
    operands = operands_of(layer)
    operands[1] += 800
    assert check(layer, operands, back_end)[2].isfinite().all()


@pytest.mark.parametrize(
    ("options", "regions"),
    [
        ({}, 3 * 5 * 6),
        ({"unshared_offset_region": [2]}, 4 * 3),
        ({"unshared_offset_region": 1}, 3),
        ({"unshared_offset_region": [1, 1, 1]}, 1),
        ({"shared_offset_region": [2]}, 3 * 5 * 6),
        ({"shared_offset_region": [2], **SHARED}, 3 * 3),
        ({"strides": (2, 2), "blocks_round_down": False}, 2 * 3 * 4),
        (SHARED, 1),
    ],
)
def test_mex_offsets_shape(options, regions):
    for input_shape in (None, 4, 5, 6), (4, 5, 6):
        assert voxkern.mex_offsets_shape(input_shape, 7, (2, 1, 1), **options) == (regions, 7, 2, 1, 1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"use_unshared_regions": True},
            ValueError,
            r"offsets must have shape \(6, 5, 3, 2, 2\).*\(1, 5, 3, 2, 2\)",
        ),
        ({"num_instances": 4}, ValueError, r"offsets must have shape \(1, 4, 3, 2, 2\)"),
        ({"blocks": (1, 2)}, ValueError, r"offsets must have shape \(1, 5, 3, 1, 2\)"),
        ({"offsets": torch.ones(5, 3, 2, 2)}, ValueError, r"offsets must be \(regions, instances"),
        ({"offsets": torch.ones(1, 0, 3, 2, 2)}, ValueError, "not empty"),
        ({"offsets": torch.ones(1, 5, 3, 2, 2).double()}, ValueError, "offsets must have the input's dtype"),
        ({"offsets": None}, TypeError, "offsets must be a Tensor"),
        ({"input": torch.ones(3, 3, 4)}, ValueError, r"input must be \(N, C, H, W\)"),
        ({"input": torch.ones(2, 3, 3, 4).long()}, ValueError, "input must be one of"),
        ({"input": torch.ones(2, 3, 0, 4), "padding": (2, 2)}, ValueError, "the height has size 0"),
        ({"input": torch.ones(2, 3, 3, 1)}, ValueError, "on the width a block spans 2 and input has 1"),
        ({"input": torch.ones(2, 2, 3, 4), "padding": (1, 0, 0)}, ValueError, "channel axis a block spans 3"),
        ({"shared_offset_region": [0]}, ValueError, r"shared_offset_region must be .* but got \[0\]"),
        ({"shared_offset_region": [2, 2]}, ValueError, "shared_offset_region must be"),
        ({"padding": (0, -1)}, ValueError, "padding must be at least 0"),
        ({"padding": 1}, ValueError, r"padding must be \(c, h, w\) or \(h, w\)"),
        ({"strides": (1, 0, 1)}, ValueError, "strides must be positive or -1"),
        ({"strides": (1, 1.5)}, TypeError, "strides must be made of ints"),
        ({"epsilon": math.nan}, ValueError, "epsilon must be a number or infinite"),
        ({"epsilon": "inf"}, TypeError, "epsilon must be a number"),
        ({"epsilon": torch.ones(2)}, ValueError, "tensor of one element"),
        ({"epsilon": torch.ones((), device="meta")}, ValueError, "is on meta"),
    ],
)
def test_bad_mex_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        voxkern.mex(
            **{"input": torch.ones(2, 3, 3, 4), "offsets": torch.ones(1, 5, 3, 2, 2), **SHARED, **changes}
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocks": (3, 3)}, r"blocks must be the templates' size, \(2, 2\)"),
        ({"weights": torch.ones(5, 3, 2, 1)}, "weights must have the templates' shape"),
        ({"input": torch.ones(2, 4, 3, 4)}, "input must have 3 channels"),
        ({"input": torch.ones(2, 3, 1, 4)}, "blocks must fit"),
        ({"strides": (1, 1, 1)}, r"strides must be an int or \(h, w\)"),
        ({"strides": -1}, "strides must be at least 1"),
        ({"padding": (0, -1)}, "padding must be at least 0"),
        ({"similarity_function": "l2"}, "similarity_function must be 'L1' or 'L2'"),
        ({"similarity_function": "L1", "normalization_term": True}, "needs similarity_function='L2'"),
        ({"ignore_nan_input": True}, "needs normalization_term=True"),
    ],
)
def test_bad_similarity_arguments(changes, message):
    tables = {"templates": torch.ones(5, 3, 2, 2), "weights": torch.ones(5, 3, 2, 2)}
    with pytest.raises(ValueError, match=message):
        voxkern.similarity(**{"input": torch.ones(2, 3, 3, 4), **tables, **changes})


@both_back_ends
@pytest.mark.parametrize("layer", [MEX, L2], ids=["mex", "l2"])
def test_an_empty_batch(layer, back_end):
    layer = replace(layer, input=(0, *layer.input[1:]))
    with back_end():
        output, *gradients = all_passes(layer.in_voxkern, operands_of(layer))
    assert output.shape == layer.geometry.output_shape
    assert not any(gradient.any() for gradient in gradients)


@both_back_ends
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layer", [MEX, L2], ids=["mex", "l2"])
def test_autocast(layer, dtype, back_end):
    leaves = operands_of(layer)[:-1]
    with back_end():
        expected = layer.in_voxkern(*(leaf.to(dtype) for leaf in leaves))
        with torch.autocast(DEVICE, dtype):
            assert_close(layer.in_voxkern(*leaves), expected, rtol=0, atol=0)


def test_channels_last_templates_give_a_channels_last_output():
    input, templates, weights, _ = operands_of(L2)
    output = L2.in_voxkern(input, templates.to(memory_format=torch.channels_last), weights)
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert_close(output, L2.in_voxkern(input, templates, weights))
