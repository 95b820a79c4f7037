"""`interpolate_argmax` beside the pair that it stands for, through the kernel and on the torch fallback."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from torch.testing import assert_close

import voxkern
from tests.compiled.harness import empty_operands
from tests.conv.test_offsets import spread
from tests.harness import ARCHS, DEVICE, DTYPES, emulated, kernels, poisoned, short_id, torch_path
from tests.interpolate.test_values import back_ends, calls
from voxkern.portable import interpolate_argmax as portable
from voxkern.runtime import memory
from voxkern.runtime.resources import resources
from voxkern.workloads import catalogue
from voxkern.workloads.accuracy import labels_share_of_bound
from voxkern.workloads.conv import LAYOUTS
from voxkern.workloads.interpolate import ArgmaxLayer

LAYERS = {
    "fractions": ArgmaxLayer((2, 11, 4, 3, 9), None, (0.6, 1.7, 2.3), "trilinear"),
    "doubled": ArgmaxLayer((1, 12, 2, 3, 8), None, 2, "trilinear"),
    "aligned": ArgmaxLayer((1, 3, 2, 3, 4), (5, 3, 12), None, "trilinear", True),
    "nearest": ArgmaxLayer((1, 6, 5, 2, 3), (2, 5, 31)),
    "same size": ArgmaxLayer((3, 16, 2, 2, 16), (2, 2, 16), None, "trilinear"),
}
DOUBLING = {"scale_factor": 2, "mode": "trilinear"}


def scores_of(layer, dtype, layout="contiguous"):
    return layer.random_operands(dtype, layout, torch.Generator(DEVICE).manual_seed(0))[0]


@back_ends
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", LAYERS)
def test_each_label_has_the_best_score_and_the_input_is_unchanged(name, layout, back_end):
    layer, dtype = LAYERS[name], DTYPES[(list(LAYERS).index(name) + (layout == "contiguous")) % len(DTYPES)]
    scores = scores_of(layer, dtype, layout)
    with back_end(), poisoned():
        labels = layer.in_voxkern(scores)
    assert torch.equal(scores, scores_of(layer, dtype, layout))
    assert (labels.dtype, labels.shape) == (torch.int64, (len(scores), *layer.geometry.size))
    assert labels.is_contiguous()
    assert labels_share_of_bound(layer, scores, labels) <= 1
    assert labels_share_of_bound(layer, scores, labels.roll(1)) > 1


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", DTYPES, ids=short_id)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", LAYERS)
def test_the_compiled_kernel_gives_each_label_the_best_score(name, layout, dtype):
    layer = LAYERS[name]
    scores = scores_of(layer, dtype, layout).cpu()
    with emulated("sm_90"), poisoned():
        labels = voxkern.interpolate_argmax(scores, *layer.arguments, dtype=torch.uint8)
    assert labels_share_of_bound(layer, scores, labels) <= 1


@pytest.mark.parametrize("back_end", [pytest.param(kernels, marks=pytest.mark.sweep), torch_path])
@settings(max_examples=30)
@given(calls())
def test_every_rank_agrees_with_torch(back_end, call):
    shape, options, channels_last = call
    input = torch.randn(shape, device=DEVICE)
    input = input.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else input
    with back_end(), poisoned():
        assert_close(voxkern.interpolate_argmax(input, **options), F.interpolate(input, **options).argmax(1))


@pytest.mark.parametrize("elements", [1, 60, 700, 5000])
@pytest.mark.parametrize("name", LAYERS)
def test_the_fallbacks_blocks_may_end_on_any_axis(name, elements, monkeypatch):
    for limit in "_CPU_BLOCK_ELEMENTS", "_GPU_BLOCK_ELEMENTS":
        monkeypatch.setattr(portable, limit, elements)
    layer, scores = LAYERS[name], scores_of(LAYERS[name], torch.float32)
    with torch_path(), poisoned():
        assert_close(layer.in_voxkern(scores), layer.in_torch(scores))


@pytest.mark.parametrize("back_end", [kernels, torch_path, pytest.param(emulated, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("dtype", DTYPES, ids=short_id)
def test_the_first_of_equal_scores_wins_and_so_does_the_first_nan(back_end, dtype):
    """Doubling blends small integers exactly, so the ties are true ones. The NaNs are away from the edges."""
    scores = torch.randint(2, (2, 22, 5, 5, 6), device="cpu" if back_end is emulated else DEVICE).to(dtype)
    scores[1, [4, 17], 2, 2, 3] = scores[1, 20, 2, 2, 2] = torch.nan
    expected = F.interpolate(scores.double(), **DOUBLING).argmax(1)
    with back_end():
        assert_close(voxkern.interpolate_argmax(scores, **DOUBLING), expected)


@back_ends
def test_scores_that_round_to_the_same_number_tie(back_end):
    scores = torch.tensor([[[1, 1], [1, 1 + 2**-10]]], dtype=torch.float16, device=DEVICE)
    with back_end():
        assert voxkern.interpolate_argmax(scores, 4, mode="linear").tolist() == [[0, 0, 1, 1]]


@back_ends
def test_infinite_scores_compare_as_in_torch(back_end):
    inf = torch.inf
    scores = torch.tensor([[[-inf, inf, inf, 0], [-inf, inf, torch.nan, -inf], [-inf, 0, inf, inf]]])
    with back_end():
        assert voxkern.interpolate_argmax(scores.to(DEVICE), 8).tolist() == [[0, 0, 0, 0, 1, 1, 2, 2]]


def test_the_kernel_never_picks_a_masked_class_and_a_cpu_follows_torch():
    scores = torch.randn(1, 5, 4, 5, 6)
    scores[:, 3] = -torch.inf
    options = {"size": (9, 11, 14), "mode": "trilinear"}
    assert_close(voxkern.interpolate_argmax(scores, **options), F.interpolate(scores, **options).argmax(1))
    expected = F.interpolate(scores.clamp(min=-1e9), **options).argmax(1)
    with kernels():
        assert_close(voxkern.interpolate_argmax(scores.to(DEVICE), **options).cpu(), expected)


@back_ends
@pytest.mark.parametrize(("dtype", "classes"), [(torch.uint8, 256), (torch.int8, 128), (torch.int16, 264)])
def test_a_narrow_dtype_holds_its_last_class(back_end, dtype, classes):
    scores = torch.zeros(1, classes, 16, device=DEVICE)
    scores[0, -1, 8:] = 1
    with back_end(), poisoned():
        labels = voxkern.interpolate_argmax(scores, scale_factor=2, dtype=dtype)
    assert (labels.dtype, labels.tolist()) == (dtype, [[0] * 16 + [classes - 1] * 16])


@pytest.mark.parametrize(
    ("dtype", "classes"),
    [(torch.uint8, 257), (torch.int8, 129), (torch.int16, 2**15 + 1), (torch.float32, 2), (torch.bool, 2)],
)
def test_a_dtype_that_cannot_hold_the_labels_is_refused(dtype, classes):
    with pytest.raises(ValueError, match=f"dtype must .* {dtype}"):
        voxkern.interpolate_argmax(torch.ones(1, classes, 2), 4, dtype=dtype)


def test_labels_have_no_gradient():
    scores = torch.randn(1, 3, 4, device=DEVICE, requires_grad=True)
    assert not voxkern.interpolate_argmax(scores, 8).requires_grad


@pytest.mark.parametrize("along", [0, 1, "positions"])
def test_views_may_reach_past_2_31_elements(along):
    layer = ArgmaxLayer((2, 11, 2, 2, 4), (3, 3, 5), None, "trilinear")
    scores = scores_of(layer, torch.float16)
    with kernels():
        assert_close(layer.in_voxkern(spread(scores, 2**31 + 2**10, along)), layer.in_voxkern(scores))


@pytest.mark.parametrize(
    ("shape", "size", "mode"),
    [((1, 24, 16, 64, 64), (32, 160, 160), "trilinear"), ((1, 2, 500_000), (4_000_000,), "linear")],
)
def test_a_cpu_needs_a_few_blocks_beside_the_labels(shape, size, mode):
    scores = torch.randn(shape)  # The pair needs over 60 MB.
    peak = memory.peak_bytes(
        lambda: voxkern.interpolate_argmax(scores, size, mode=mode, dtype=torch.uint8), scores.device
    )
    assert peak < math.prod(size) + 30e6


@pytest.mark.parametrize(
    "arch",
    [
        pytest.param(arch, marks=pytest.mark.versions if arch == "sm_90" else pytest.mark.sweep)
        for arch in ARCHS
    ],
)
def test_one_kernel_does_it_all_in_registers(arch):
    (workload,) = catalogue.select(catalogue.built_in(), ["labels-105"])
    with voxkern.testing.compile_for(arch) as compiled:
        workload.layer.in_voxkern(empty_operands(workload.layer, workload.dtype, "contiguous")[0])
    assert [resources(kernel)[1:] for kernel in compiled] == [(0, 0)]  # no spills, and no shared memory
