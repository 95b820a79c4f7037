"""The norms' results on both back ends, against the float64 reference."""

import functools
import itertools
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import voxkern
from tests.conv.test_offsets import spread
from tests.harness import DEVICE, DTYPES, assert_accurate, check, kernels, poisoned, run_launcher, short_id
from tests.norm.harness import (
    EVEN,
    ODD,
    VARIANTS,
    both_back_ends,
    every_back_end,
    in_blocks,
    native_kernels,
    operands_of,
    small_blocks,
    small_tiles,
)
from voxkern.kernels.norm.moments import merge_partials
from voxkern.ops.library import norm as library
from voxkern.portable.norm.moments import coefficients
from voxkern.reference import norm as reference
from voxkern.runtime import dispatch
from voxkern.workloads.conv import LAYOUTS, all_passes
from voxkern.workloads.norm import NormLayer

layouts = pytest.mark.parametrize("layout", LAYOUTS)
CENTRED = [
    NormLayer("instance_norm", ODD),
    NormLayer("group_norm", EVEN, num_groups=2),
    NormLayer("batch_norm", ODD),
]
centred = pytest.mark.parametrize("layer", CENTRED, ids=lambda layer: layer.op)


@pytest.mark.parametrize("name", VARIANTS)
def test_the_kernels_are_accurate_and_keep_the_format(name):
    layer, dtype, layout = VARIANTS[name]
    output, grad_input, *_ = check(layer, operands_of(layer, dtype, layout), small_tiles)
    assert all(one.is_contiguous(memory_format=LAYOUTS[layout]) for one in (output, grad_input))


@pytest.mark.parametrize("name", VARIANTS)
def test_the_torch_path_is_accurate_and_keeps_the_format(name):
    layer = VARIANTS[name][0]
    for dtype, layout, back_end in itertools.product(DTYPES, LAYOUTS, [in_blocks, small_blocks]):
        output, grad_input, *_ = check(layer, operands_of(layer, dtype, layout), back_end)
        assert all(one.is_contiguous(memory_format=LAYOUTS[layout]) for one in (output, grad_input))


@pytest.mark.versions
@pytest.mark.parametrize("name", VARIANTS)
def test_the_torch_path_of_a_gpu_is_as_accurate_as_torchs_ops_and_keeps_the_format(name):
    layer = VARIANTS[name][0]
    for layout, min_sample_elements in itertools.product(LAYOUTS, [1, 2**30]):
        back_end = functools.partial(native_kernels, min_sample_elements)
        for dtype in torch.float32, torch.float64:
            output, grad_input, *_ = check(layer, operands_of(layer, dtype, layout), back_end)
            assert all(one.is_contiguous(memory_format=LAYOUTS[layout]) for one in (output, grad_input))
        # In half precision a residual is added to a rounded norm, as in torch, and can then cross a kink.
        smooth = replace(layer, activation="silu") if layer.residual else layer
        for dtype in torch.float16, torch.bfloat16:
            operands = operands_of(smooth, dtype, layout)
            with back_end(), poisoned():
                found = all_passes(smooth.in_voxkern, operands)
            exact = all_passes(smooth.in_reference, [one.double() for one in operands])
            for actual, peer, expected in zip(
                found, all_passes(smooth.in_torch, operands), exact, strict=True
            ):
                limit = 2 * (peer - expected).norm() + torch.finfo(dtype).eps * expected.norm()
                assert (actual - expected).norm() <= limit


@pytest.mark.parametrize("op", ["instance_norm", "group_norm", "batch_norm", "channel_rms_norm"])
def test_on_a_gpus_torch_path_float32_parameters_get_gradients_too_large_for_float16(op):
    layer = NormLayer(op, EVEN, num_groups=2)
    input, weight, bias, _ = operands_of(layer, torch.float32, "channels_last")
    operands = [input.half(), weight / 8, bias, (2000 * (input + 1)).half()]
    with native_kernels():
        found = all_passes(layer.in_voxkern, operands)
    exact = all_passes(layer.in_reference, [one.double() for one in operands])
    assert min(one.max() for one in exact[2:]) > torch.finfo(torch.float16).max
    assert_close(found[2:], [one.float() for one in exact[2:]], rtol=1e-5, atol=0)


@pytest.mark.parametrize("shape", [(5, 4), (2, 4, 3), (2, 4, 3, 5), (2, 4, 2, 1, 2, 3)], ids=str)
def test_a_gpus_torch_path_takes_any_rank_and_no_parameters(shape):
    input = torch.randn(shape, dtype=torch.float64, device=DEVICE).movedim(1, -1).contiguous().movedim(-1, 1)
    norms = [
        functools.partial(voxkern.group_norm, num_groups=2),
        functools.partial(voxkern.batch_norm, running_mean=None, running_var=None, training=True),
        voxkern.channel_rms_norm,
    ]
    found = []
    for back_end in native_kernels, in_blocks:
        with back_end():
            found.append([all_passes(norm, [input, input.cos()]) for norm in norms])
    assert_close(*found, check_stride=True)


@pytest.mark.parametrize("name", VARIANTS)
def test_the_reference_is_torchs(name):
    layer = VARIANTS[name][0]
    assert_close(*(all_passes(op, operands_of(layer)) for op in (layer.in_reference, layer.in_torch)))


@both_back_ends
@centred
def test_data_far_from_zero_keeps_its_digits(layer, back_end):
    """Sums of squares would leave nothing of a variance of 1 about 3,000.

    Partial means are rounded to float32, and so is their mean, which is thus off by up to an ulp, 2^-12. That
    shifts a set's normalised values by 2^-12 / deviation. The weight's gradient, sum(dy * normalised), moves
    by that times sum(dy), however small the gradient itself is, so its limit has that term.
    """
    input, *_, grad_output = operands = operands_of(layer, torch.float32, "channels_last")
    input += 3000
    with back_end():
        found = all_passes(layer.in_voxkern, operands)
    exact = all_passes(layer.in_reference, [one.double() for one in operands])
    limits = [2e-4 * expected.abs().max() for expected in exact]
    deviation = reference.statistics(input.double(), None, layer.geometry)[1].sqrt().min()
    sums = grad_output.sum((0, 2, 3, 4) if layer.op == "batch_norm" else (2, 3, 4), keepdim=True)
    limits[2] = limits[2] + 2**-12 / deviation * sums.abs().sum(0).flatten()
    for actual, expected, limit in zip(found, exact, limits, strict=True):
        assert ((actual - expected).abs() <= limit).all()


@both_back_ends
@centred
def test_data_far_from_zero_loses_nothing_if_float32_holds_its_mean(layer, back_end):
    """Each line is symmetric about 3,000, which leaves out the rounding that the test above must allow."""
    operands = operands_of(layer, torch.float32, "channels_last")
    steps = (operands[0] * 512).round() / 1024
    operands[0] = 3000 + (steps - steps.flip(4))
    with back_end():
        found = all_passes(layer.in_voxkern, operands)
    exact = all_passes(layer.in_reference, [one.double() for one in operands])
    for actual, expected in zip(found, exact, strict=True):
        assert (actual - expected).abs().max() <= 5e-5 * expected.abs().max()


@both_back_ends
@pytest.mark.parametrize("value", [-1024.3, 1e18])
def test_a_constant_gives_exactly_the_bias(value, back_end):
    input, bias = torch.full(ODD, value, device=DEVICE), torch.randn(6, device=DEVICE)
    with back_end():
        output = voxkern.group_norm(input, 2, bias=bias)
    assert torch.equal(output, bias.view(6, 1, 1, 1).expand(ODD))


@both_back_ends
def test_half_precision_squares_do_not_overflow(back_end):
    for layer in CENTRED[0], NormLayer("channel_rms_norm", ODD):
        operands = operands_of(layer, torch.float16)
        operands[0] *= 1e4
        check(layer, operands, back_end)


@every_back_end
def test_a_nan_spoils_only_its_own_set(back_end):
    input = torch.randn(ODD, device=DEVICE)
    input[1, 2, 0, 0, 0] = torch.nan
    with back_end():
        found = voxkern.group_norm(input, 3, activation="relu")
    assert_close(found, torch.group_norm(input, 3).relu(), equal_nan=True)


@layouts
def test_the_torch_path_sums_a_huge_volume_accurately(layout):
    input = torch.randn(1, 2, 64, 128, 128, device=DEVICE).add_(1000).to(memory_format=LAYOUTS[layout])
    with in_blocks():
        found = voxkern.instance_norm(input)
    assert_close(found.double(), torch.nn.functional.instance_norm(input.double()), rtol=0, atol=4e-5)


@every_back_end
def test_operands_may_differ_in_format_and_be_crops_or_expanded(back_end):
    layer = NormLayer("group_norm", EVEN, "silu", True, num_groups=4)
    input, weight, bias, residual, grad_output = operands_of(layer, torch.float32, "channels_last")
    crop = torch.nn.functional.pad(input, [1, 0])[..., 1:]
    strided = torch.stack([weight, bias], 1).unbind(1)
    check(
        layer, [crop, *strided, residual.contiguous(), grad_output[:1, :, :1, :1, :1].expand(EVEN)], back_end
    )
    check(layer, [input, weight, bias, residual[:, :1].expand(EVEN), grad_output.contiguous()], back_end)


@every_back_end
@pytest.mark.parametrize(
    "name", ["instance-odd", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("fixed", "rms"))]
)
def test_any_one_gradient_can_be_asked_for_alone(name, back_end):
    layer = replace(VARIANTS[name][0], input=(2, 3, 1, 1, 5))
    *leaves, grad_output = operands = operands_of(layer)
    for at, expected in enumerate(all_passes(layer.in_reference, operands)[1:]):
        own = [one.detach().requires_grad_(place == at) for place, one in enumerate(leaves)]
        with back_end(), poisoned():
            assert_close(torch.autograd.grad(layer.in_voxkern(*own), own[at], grad_output)[0], expected)


@pytest.mark.xdist_group("much memory")
@pytest.mark.parametrize("along", [0, 1, "positions"])
def test_offsets_past_2_31_elements(along):
    layer = NormLayer("batch_norm", (2, 8, 1, 2, 4), "relu", True)
    operands = operands_of(layer, torch.float16)
    far = [spread(one, 2**31 + 2**10, along) if one.dim() > 1 else one for one in operands]
    with kernels():
        assert_accurate(layer, operands, all_passes(layer.in_voxkern, far))


@every_back_end
@centred
def test_given_each_channels_moments_the_results_are_the_same(layer, back_end):
    layer = replace(layer, activation="silu")
    input, weight, bias, grad_output = operands = operands_of(layer)
    moments = torch.stack(torch.var_mean(input, (2, 3, 4), correction=0)[::-1], 2)
    named, geometry = layer.named(operands[:-1])._replace(moments=moments), layer.geometry
    with back_end(), torch.no_grad():
        settings = library.NormSettings(*geometry[1:4], "silu", 0.0, False, dispatch.current_choice())
        gradients = library.norm_gradients(grad_output, named, settings, {"input", "weight", "bias"})
        found = [library.norm(named, settings)[0], *gradients.values()]
    assert_close(found, all_passes(layer.in_reference, operands))
    mean, scale, shift = (one[..., None, None, None] for one in coefficients(moments, weight, bias, geometry))
    assert_close(torch.nn.functional.silu((input - mean) * scale + shift), found[0])


@pytest.mark.parametrize("sets", [(2, 4), (2, 2), (1, 4)], ids=short_id)
def test_uneven_and_empty_partials_merge_into_moments(sets):
    values = torch.randn(2, 4, 450, dtype=torch.float64, device=DEVICE) + 1e4
    parts = [
        torch.stack(
            [part.new_full((2, 4), part.shape[2]), part.mean(2), part.var(2, correction=0) * part.shape[2]], 2
        )
        for part in values.split([1, 2] * 150, 2)
    ]
    partials, moments = torch.stack([*parts, torch.zeros_like(parts[0])], 2), values.new_empty(*sets, 2)
    with kernels(), dispatch.current_target().launching():
        run_launcher(merge_partials, partials, moments)
    whole = values.transpose(0, 1).reshape(1, 4, -1) if sets[0] == 1 else values.view(*sets, -1)
    assert_close(moments, torch.stack(torch.var_mean(whole, 2, correction=0)[::-1], 2), rtol=1e-11, atol=0)
