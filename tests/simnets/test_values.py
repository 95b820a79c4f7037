"""MEX and similarity against the float64 reference: every dtype, hard values, and random layers."""

import math
from dataclasses import replace
from unittest import mock

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import voxkern
from tests.harness import DEVICE, DTYPES, kernels, short_id, torch_path
from tests.simnets.harness import (
    L1,
    L2,
    MARGINAL,
    MEX,
    POOL,
    assert_accurate,
    both_back_ends,
    check,
    in_form,
    operands_of,
)
from voxkern._errors import ArgumentError
from voxkern.kernels import indexing
from voxkern.kernels.simnets import forward, input_gradient, parameter_gradient
from voxkern.portable.formats import format_of
from voxkern.portable.simnets import chunks, passes
from voxkern.runtime.settings import tf32_allowed
from voxkern.workloads.conv import LAYOUTS, all_passes
from voxkern.workloads.simnets import MexLayer, SimilarityLayer

LAYERS = {
    "mex": MEX,
    "pool": POOL,
    "min": replace(MEX, epsilon=-math.inf),
    "mean": replace(POOL, epsilon=0.0),
    "l2": L2,
    "l1": L1,
    "marginal": MARGINAL,
    "volume": MexLayer(
        (2, 3, 3, 2, 3), 5, (3, 2, 1, 2), (1,) * 4, (0, 1, 0, 0), unshared_offset_region=(1, 2, 1, 1)
    ),
    "marginal volume": replace(
        MARGINAL, input=(1, 2, 3, 2, 3), blocks=(2, 1, 2), strides=(2, 1, 1), padding=(1, 0, 0)
    ),
}
slow_kernels = pytest.mark.parametrize(
    "back_end", [pytest.param(kernels, marks=pytest.mark.sweep), torch_path]
)


def dtype_runs():
    for index, name in enumerate(LAYERS):
        for dtype in DTYPES:
            for layout in LAYOUTS:
                is_quick = dtype == DTYPES[index % 4] and layout == list(LAYOUTS)[index // 2 % 2]
                yield name, dtype, layout, torch_path
                yield pytest.param(
                    name,
                    dtype,
                    layout,
                    kernels,
                    marks=pytest.mark.versions if is_quick else pytest.mark.sweep,
                )


@pytest.mark.parametrize(("name", "dtype", "layout", "back_end"), list(dtype_runs()), ids=short_id)
def test_every_dtype_and_layout(name, dtype, layout, back_end):
    output, grad_input, *_ = check(LAYERS[name], operands_of(LAYERS[name], dtype, layout), back_end)
    memory_format = format_of(output.dim(), layout == "channels_last")
    assert output.is_contiguous(memory_format=memory_format)
    assert grad_input.is_contiguous(memory_format=memory_format)


@both_back_ends
@pytest.mark.parametrize(
    "layer",
    [
        MexLayer((3, 32, 5, 6), 70, (32, 1, 2), padding=(0, 0, 1), use_unshared_regions=False),
        MexLayer((2, 70, 2, 2), 20, (70, 1, 1), softmax_mode=True, unshared_offset_region=(1, 2, 1)),
        MexLayer((9, 2, 5, 4), 4, (2, 2, 1), use_unshared_regions=False, shared_offset_region=(1, 3, 4)),
        MexLayer((33, 1, 3, 1), 17, (1, 2, 1), epsilon=math.inf),
        SimilarityLayer((3, 34, 5, 6), 70, (1, 1), (1, 1)),
    ],
    ids=["channel blocks", "periods", "across regions", "direct regions", "l2"],
)
def test_several_ragged_tiles_on_every_axis(layer, back_end, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_ELEMENTS", 500)
    check(layer, operands_of(layer), back_end)


def spread(operands):
    for operand in operands[:2]:
        operand.copy_(torch.randint_like(operand, -1000 * 1024, 1000 * 1024) / 1024)
    return operands


def with_holes(operands, value):
    for operand in operands[:2]:
        operand.masked_fill_(torch.rand_like(operand) < 0.2, value)
    return operands


def hard_values(layer, kind, learnt):
    operands = operands_of(layer, epsilon=layer.epsilon if learnt else None)
    if "wide" in kind:
        spread(operands)
    if "shifted" in kind:
        operands[0] -= 1000
    return with_holes(operands, -math.copysign(math.inf, layer.epsilon)) if "holes" in kind else operands


@slow_kernels
@pytest.mark.parametrize("form", ["matrix", "direct"])
@pytest.mark.parametrize("softmax_mode", [False, True], ids=["mean", "sum"])
@pytest.mark.parametrize("kind", ["normal", "wide", "shifted", "holes", "wide holes"])
@pytest.mark.parametrize("epsilon", [1e-6, -1e-4, 1e-2, 0.3, -1.0, 30.0, -1e4])
def test_float32_stays_accurate(epsilon, kind, softmax_mode, form, back_end):
    layer = replace(MEX, epsilon=epsilon, softmax_mode=softmax_mode)
    with in_form(form):
        check(layer, hard_values(layer, kind, learnt=True), back_end)


@pytest.mark.parametrize(
    ("epsilon", "kind", "learnt"),
    [(1e-6, "normal", False), (-1e-6, "wide", True), (1.0, "holes", True), (1e4, "wide holes", False)],
)
def test_float32_stays_accurate_through_the_kernels(epsilon, kind, learnt):
    layer = replace(MEX, epsilon=epsilon)
    check(layer, hard_values(layer, kind, learnt))


@both_back_ends
def test_one_untrusted_row_among_trusted_tiles(back_end):
    layer = MexLayer((3, 4, 8, 8), 4, (4, 1, 1), use_unshared_regions=False)
    operands = operands_of(layer)
    operands[0][1, 0, 3, 3], operands[1][0, 2, 0] = 300, -400
    check(layer, operands, back_end)


@both_back_ends
@pytest.mark.parametrize("layer", [L2, MARGINAL], ids=["l2", "marginal"])
def test_near_matches_far_from_the_centre_do_not_cancel(layer, back_end):
    input, templates, weights, grad_output = operands_of(layer)
    input[1] += 1000
    templates[:2] += 1000
    is_near = (torch.arange(5) < 2) == torch.arange(2).bool()[:, None]
    operands = [input, templates, weights, grad_output * is_near[..., None, None].to(DEVICE)]
    output, *_ = check(layer, operands, back_end)
    torch.testing.assert_close(output, layer.in_reference(*operands[:3]).float(), rtol=1e-5, atol=1e-5)


@both_back_ends
def test_one_lightly_weighted_tap_does_not_cancel_in_the_weights_gradient(back_end):
    layer = SimilarityLayer((4, 4, 1, 1), 4, (1, 1))
    input, templates, weights, _ = operands_of(layer)
    templates[:, 0, 0, 0], weights[:, 0] = torch.tensor([-1000, -400, 300, 1000]), 1e-6
    input[:, 0] = templates[:, 0] + 0.1
    check(layer, [input, templates, weights, torch.eye(4, device=DEVICE)[..., None, None]], back_end)


@both_back_ends
def test_negative_weights_and_missing_pixels(back_end):
    operands = operands_of(L2)
    operands[2][1] *= -1
    check(L2, operands, back_end)
    operands = operands_of(MARGINAL)
    operands[0].masked_fill_(torch.rand_like(operands[0]) < 0.5, math.nan)[0, :, :3, :3] = math.nan
    output, *gradients = check(MARGINAL, operands, back_end)
    assert not output[0, :, :2, :2].any()
    assert all(gradient.isfinite().all() for gradient in gradients)


@both_back_ends
@pytest.mark.parametrize("layer", [MEX, L2, L1], ids=["mex", "l2", "l1"])
def test_a_nan_reaches_only_what_it_touches(layer, back_end):
    operands = operands_of(layer)
    operands[0][1, 0, 0, 0] = math.nan
    output, grad_input, *_ = check(layer, operands, back_end)
    assert output[1, :, 0, 0].isnan().all()
    assert output[0].isfinite().all()
    assert grad_input[0].isfinite().all()


@pytest.mark.parametrize(
    "layer",
    [
        MEX,
        replace(MEX, epsilon=1e-5),
        replace(MEX, padding=(0, 1, 1), blocks_out_of_bounds_value=-math.inf),
        L2,
        MARGINAL,
    ],
    ids=["mex", "flat", "padded", "l2", "marginal"],
)
@pytest.mark.skipif(DEVICE == "cuda", reason="only the interpreter lets a kernel's helper be replaced")
def test_ordinary_values_never_take_the_exact_route(layer, monkeypatch):
    exact = mock.Mock(side_effect=AssertionError("the exact route ran"))
    for module, name in (
        (forward, "mex_exactly"),
        (forward, "similarity_exactly"),
        (input_gradient, "_exactly"),
        (parameter_gradient, "_exactly"),
        (passes.Mex, "exact"),
        (passes.Similarity, "exact"),
    ):
        monkeypatch.setattr(module, name, exact)
    operands = operands_of(layer)
    if not any(layer.padding):
        for operand in operands[:2]:
            operand += 300
    for back_end in kernels, torch_path:
        check(layer, operands, back_end)


@pytest.mark.parametrize("layer", [MEX, L2], ids=["mex", "l2"])
def test_tf32_follows_the_matmul_setting(layer, tf32):
    operands = operands_of(layer)
    operands[0] *= 1.37
    precise = check(layer, operands)
    with tf32_allowed(matmul=True), kernels():
        rough = all_passes(layer.in_voxkern, operands)
    for a, b in zip(precise, rough, strict=True):
        assert 1e-5 < (a - b).abs().max() / a.abs().max() < 3e-3


@both_back_ends
@pytest.mark.parametrize("layer", [MEX, L1], ids=["mex", "l1"])
def test_any_strides(layer, back_end):
    *leaves, grad_output = operands_of(layer)
    strided = [leaf.mT.repeat_interleave(2, -1)[..., ::2].mT for leaf in leaves]
    check(
        layer,
        [strided[0][:1].expand_as(leaves[0]), *strided[1:], grad_output[:, :1].expand_as(grad_output)],
        back_end,
    )


@pytest.mark.xdist_group("much memory")
@pytest.mark.parametrize("reach", [2**30 + 8, 2**31 + 8], ids=["bytes", "elements"])
@pytest.mark.parametrize("layer", [MEX, L1], ids=["mex", "l1"])
def test_offsets_past_2_31(layer, reach, monkeypatch):
    operands = operands_of(layer, torch.float16)

    def far(tensor):
        strides = (reach, *tensor.stride()[1:])
        return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=DEVICE).copy_(tensor)

    with kernels():
        results = all_passes(layer.in_voxkern, [far(operands[0]), *operands[1:-1], far(operands[-1])])
    assert_accurate(layer, operands, results)


def test_64_bit_offsets_in_every_result(monkeypatch):
    monkeypatch.setattr(indexing, "_INT32_LIMIT", 0)
    check(MEX, spread(operands_of(MEX)))


@st.composite
def layers(draw):
    axes = draw(st.sampled_from([3, 4]))
    input = (draw(st.integers(1, 3)), *(draw(st.integers(1, 8 - axes)) for _ in range(axes)))
    instances = draw(st.sampled_from([1, 2, 5, 17]))
    blocks, strides = (tuple(draw(st.integers(1, 3)) for _ in range(axes)) for _ in range(2))
    padding = tuple(draw(st.sampled_from([0, 0, 1, 2])) for _ in range(axes))
    if draw(st.integers(0, 3)):
        region = tuple(draw(st.sampled_from([-1, 1, 2, 3, 9])) for _ in range(axes))
        epsilon = draw(st.sampled_from([1.0, -0.5, 3.0, 1e-3, math.inf, -math.inf, 0.0]))
        flags = draw(st.booleans()) and epsilon != 0, draw(st.sampled_from([0.0, 1.5])), draw(st.booleans())
        layer = MexLayer(
            input, instances, blocks, strides, padding, epsilon, *flags, draw(st.booleans()), region, region
        )
    else:
        kind = draw(st.sampled_from([("L1",), ("L2",), ("L2", True), ("L2", True, 0.5, True, math.nan)]))
        layer = SimilarityLayer(input, instances, blocks[1:], strides[1:], padding[1:], *kind)
    try:
        hypothesis.assume(layer.geometry.region_count <= 12)
    except ArgumentError:
        hypothesis.reject()
    return layer


@pytest.mark.parametrize(
    ("back_end", "examples"),
    [(torch_path, 300), (kernels, 4), pytest.param(kernels, 80, marks=pytest.mark.sweep)],
)
def test_random_layers(back_end, examples):
    @hypothesis.settings(max_examples=examples)
    @hypothesis.given(layers(), st.sampled_from(list(LAYOUTS)), st.sampled_from([1, 40, 2**19]))
    def run(layer, layout, chunk):
        with mock.patch.object(chunks, "_CHUNK_ELEMENTS", chunk):
            check(layer, operands_of(layer, torch.float64, layout), back_end)

    run()


def test_the_torch_path_holds_neither_all_terms_nor_all_patches():
    from bench.machine import Cpu

    for layer in (
        MexLayer((1, 16, 200, 200), 16, (16, 5, 5), use_unshared_regions=False),
        SimilarityLayer((1, 8, 200, 200), 4, (5, 5), (1, 1), similarity_function="L1"),
    ):
        operands = layer.random_operands(torch.float32, "contiguous", torch.Generator())
        patch_bytes = 4 * layer.terms // layer.num_instances
        with voxkern.backend("torch"):
            assert Cpu().peak_bytes(lambda: all_passes(layer.in_voxkern, operands)) < patch_bytes / 2  # noqa: B023
