"""`interpolate` beside the reference and beside torch, through the kernel and on the torch fallback."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import voxkern
from tests.conv.test_offsets import spread
from tests.harness import DEVICE, DTYPES, assert_accurate, check, kernels, poisoned, short_id, torch_path
from voxkern.geometry.interpolate import LINEAR_MODES
from voxkern.portable import interpolate as portable
from voxkern.workloads.conv import LAYOUTS, all_passes
from voxkern.workloads.interpolate import InterpolationLayer

DOUBLED = InterpolationLayer((2, 2, 2, 3, 16), scale_factor=2, mode="trilinear")
LAYERS = {
    "doubled": DOUBLED,
    "aligned": replace(DOUBLED, align_corners=True),
    "tripled-odd": replace(DOUBLED, input=(1, 3, 2, 2, 7), scale_factor=(1, 2, 3)),
    "frames": replace(DOUBLED, scale_factor=(2, 1, 1)),
    "fractions": replace(DOUBLED, input=(1, 4, 4, 3, 9), scale_factor=(0.6, 1.7, 2.3)),
    "to-a-point": InterpolationLayer((1, 2, 3, 1, 5), (1, 4, 1), None, "trilinear", True),
    "nearest": InterpolationLayer((2, 8, 2, 3, 8), scale_factor=(1, 2, 2)),
    "nearest-sizes": InterpolationLayer((1, 6, 5, 2, 3), (2, 5, 31)),
}
back_ends = pytest.mark.parametrize("back_end", [kernels, torch_path])


def operands_of(layer, dtype, layout):
    return layer.random_operands(dtype, layout, torch.Generator(DEVICE).manual_seed(0))


@back_ends
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", LAYERS)
def test_both_passes_are_accurate_and_keep_the_memory_format(name, layout, back_end):
    dtype = DTYPES[(list(LAYERS).index(name) + (layout == "contiguous")) % len(DTYPES)]
    for result in check(LAYERS[name], operands_of(LAYERS[name], dtype, layout), back_end):
        assert result.is_contiguous(memory_format=LAYOUTS[layout])


@pytest.mark.parametrize("name", [name for name, layer in LAYERS.items() if layer.mode != "nearest"])
def test_the_deterministic_gradient_of_a_gpus_torch_path_is_accurate(name):
    for dtype, layout in zip(DTYPES, [*LAYOUTS] * 2, strict=True):
        operands = operands_of(LAYERS[name], dtype, layout)
        gradient = portable._deterministic_backward(operands[1], LAYERS[name].geometry)
        assert_accurate(LAYERS[name], operands, [None, gradient.to(dtype)])


@st.composite
def calls(draw):
    rank = draw(st.integers(1, 3))

    def each(strategy):
        return draw(st.tuples(*[strategy] * rank))

    shape = (draw(st.integers(1, 2)), draw(st.sampled_from([1, 3, 4])), *each(st.integers(2, 6)))
    if draw(st.booleans()):
        options = {"size": each(st.integers(1, 19))}
    else:
        options = {"scale_factor": each(st.sampled_from([0.5, 0.7, 1, 1.5, 2, 2.6, 3, 4]))}
    if draw(st.booleans()):
        options |= {"mode": LINEAR_MODES[rank - 1], "align_corners": draw(st.booleans())}
    return shape, options, draw(st.booleans())


@pytest.mark.parametrize("back_end", [pytest.param(kernels, marks=pytest.mark.sweep), torch_path])
@settings(max_examples=30)
@given(calls())
def test_every_rank_agrees_with_torch(back_end, call):
    shape, options, channels_last = call
    input = torch.randn(shape, device=DEVICE)
    input = input.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else input
    operands = [input, torch.randn_like(F.interpolate(input, **options))]
    expected = all_passes(lambda x: F.interpolate(x, **options), operands)
    with back_end(), poisoned():
        assert_close(all_passes(lambda x: voxkern.interpolate(x, **options), operands), expected)


@back_ends
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=short_id)
def test_nearest_copies_every_bit(back_end, dtype):
    input = torch.tensor([[[-0.0, torch.inf, 1e-40, -torch.inf, torch.nan, 0.1]]], dtype=dtype, device=DEVICE)
    for size in 12, 7:
        with back_end():
            output = voxkern.interpolate(input, size)
        expected = F.interpolate(input, size)
        assert_close(output, expected, rtol=0, atol=0, equal_nan=True)
        assert output[0, 0, 0].signbit()


def test_a_nan_reaches_only_the_outputs_that_take_from_it():
    input, _ = operands_of(DOUBLED, torch.float32, "contiguous")
    input[1, 1, 0, 2, 15] = input[0, 0, 1, 2, 8] = torch.nan
    with kernels():
        assert torch.equal(DOUBLED.in_voxkern(input).isnan().cpu(), DOUBLED.in_reference(input.cpu()).isnan())


@pytest.mark.parametrize("along", [0, 1, "positions"])
def test_views_may_reach_past_2_31_elements(along):
    layer = replace(DOUBLED, input=(2, 2, 2, 2, 4))
    operands = operands_of(layer, torch.float16, "contiguous")
    with kernels():
        results = all_passes(layer.in_voxkern, [spread(one, 2**31 + 2**10, along) for one in operands])
    assert_accurate(layer, operands, results)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 2, 3), {}, "exactly one of size and scale_factor"),
        ((1, 2, 3), {"size": 2, "scale_factor": 2}, "exactly one of size and scale_factor"),
        ((1, 2, 3), {"size": (2, 2)}, "size must"),
        ((1, 2, 3), {"size": 0}, "size must"),
        ((1, 2, 3), {"scale_factor": 0.1}, "scale_factor must leave an output"),
        ((1, 2, 3), {"size": 2, "mode": "bilinear"}, "mode must"),
        ((1, 2, 3), {"size": 2, "align_corners": False}, "align_corners must be None"),
        ((1, 2, 0), {"size": 2}, "input may be empty only in its batch"),
        ((1, 2), {"size": 2}, "input must|size must"),
    ],
)
def test_a_bad_call_is_caught_as_torchs_is(shape, options, message):
    with pytest.raises((ValueError, RuntimeError)) as theirs:
        F.interpolate(torch.ones(shape), **options)
    with pytest.raises(theirs.type, match=message):
        voxkern.interpolate(torch.ones(shape), **options)
