"""The pooling functions and modules, as a torch user meets them."""

import contextlib
import inspect
import itertools
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import voxkern
from tests.harness import DEVICE, kernels, torch_path
from tests.pool.harness import both_back_ends
from voxkern.geometry.pool import pool_geometry
from voxkern.portable import pool as torch_pool
from voxkern.workloads.conv import all_passes

every_op = pytest.mark.parametrize(("kind", "rank"), [(k, r) for k in ("max", "avg") for r in (1, 2, 3)])


def sample(rank, dtype=torch.float32):
    return torch.randn(2, 4, *(3, 4, 6)[-rank:], device=DEVICE).to(dtype)


@every_op
@pytest.mark.parametrize("form", ["batched", "unbatched", "empty", "channels-last"])
def test_the_functions_match_torch(kind, rank, form):
    input = sample(rank)
    last = input.movedim(1, -1).contiguous().movedim(-1, 1)
    input = {"batched": input, "unbatched": input[0], "empty": input[:0], "channels-last": last}[form]
    ours, theirs = (
        lambda x, module=module: getattr(module, f"{kind}_pool{rank}d")(x, 3, 2, 1, ceil_mode=True)
        for module in (voxkern, F)
    )
    operands = [input, torch.randn_like(theirs(input))]
    found = all_passes(ours, operands)
    # On a GPU, torch's own gradient of a padded channels-last average is wrong.
    assert_close(found, all_passes(theirs, [one.cpu() for one in operands]), check_device=False)
    with torch_path():
        assert_close(all_passes(ours, operands), found)
    assert_close(ours(input), theirs(input))
    if form == "channels-last":
        assert all(result.stride(1) == 1 for result in found)


@every_op
def test_modules_are_torch_s_with_more_padding(kind, rank):
    name = f"{kind.title()}Pool{rank}d"
    ours, theirs = getattr(voxkern.nn, name), getattr(torch.nn, name)
    assert issubclass(ours, theirs)
    assert ours.__module__ == "voxkern.nn"
    their_defaults, our_defaults = (
        [(one.name, one.default) for one in inspect.signature(module).parameters.values()]
        for module in (theirs, ours)
    )
    assert our_defaults[: len(their_defaults)] == their_defaults
    options = {"dilation": 2, "return_indices": True} if kind == "max" else {"count_include_pad": False}
    module, peer = (made(2, padding=1, ceil_mode=True, **options) for made in (ours, theirs))
    input = sample(rank)
    assert repr(module) == repr(peer)
    assert_close(pickle.loads(pickle.dumps(module))(input), peer(input))
    function = getattr(voxkern, f"{kind}_pool{rank}d")
    for padding in "same", [(2, 0)] * rank:
        assert_close(ours(3, 2, padding)(input), function(input, 3, 2, padding))


@both_back_ends
def test_named_and_uneven_padding(back_end):
    line = torch.arange(1.0, 7.0, device=DEVICE)[None]
    with back_end():
        assert voxkern.avg_pool1d(line, 4, 2, "same", count_include_pad=False).tolist() == [[2, 3.5, 5]]
        assert voxkern.avg_pool1d(line, 2, 1, "same")[0, -1] == 3
        assert voxkern.max_pool1d(line, 3, 2, "same", ceil_mode=True).tolist() == [[3, 5, 6]]
        assert voxkern.max_pool1d(-line, 3, 2, [(2, 0)]).tolist() == [[-1, -1, -3]]
        assert voxkern.max_pool1d(line, 3, 2, "full").tolist() == [[1, 3, 5, 6]]


@both_back_ends
def test_torch_unpools_with_the_indices(back_end):
    input = sample(2)
    with back_end():
        found = voxkern.max_pool2d(input, 2, return_indices=True)
    assert_close(F.max_unpool2d(*found, 2), F.max_unpool2d(*F.max_pool2d(input, 2, return_indices=True), 2))


@pytest.mark.parametrize("flag", [None, 0, 1])
def test_return_indices_is_any_truth_value_as_in_torch(flag):
    input = sample(2)
    assert_close(*(at.max_pool2d(input, 2, return_indices=flag) for at in (voxkern, F)))


def test_what_is_saved_for_the_backward_pass():
    saved, input = [], sample(2).requires_grad_()
    with kernels(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: nothing):
        voxkern.avg_pool2d(input, 2)
        output = voxkern.max_pool2d(input, 2)
    assert [(tensor.dtype, tensor.numel()) for tensor in saved] == [(torch.uint8, output.numel())]
    with voxkern.testing.compile_for("sm_90") as compiled, torch.no_grad():
        voxkern.max_pool2d(input.cpu(), 2)
    assert "i8" not in compiled[0].asm["ttir"]


@every_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_autocast_gives_torch_s_dtype(kind, rank, dtype):
    input, name = sample(rank, dtype), f"{kind}_pool{rank}d"
    for options in [{}, {"return_indices": True}][: 2 if kind == "max" else 1]:
        with torch.autocast(DEVICE, torch.bfloat16):
            assert_close(getattr(voxkern, name)(input, 2, **options), getattr(F, name)(input, 2, **options))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"input": [1.0]}, TypeError, "input must be a Tensor"),
        ({"input": torch.ones(4, 4)}, ValueError, r"\(N, C, H, W\) or \(C, H, W\)"),
        ({"input": torch.ones(1, 0, 4, 4)}, RuntimeError, "empty only in its batch"),
        ({"input": torch.ones(1, 4, 4, dtype=torch.int32)}, RuntimeError, "is torch.int32"),
        ({"kernel_size": (2, 2, 2)}, RuntimeError, "kernel_size must be one int or have 2"),
        ({"kernel_size": 2.0}, TypeError, "kernel_size must be made of ints"),
        ({"kernel_size": 5}, RuntimeError, "window must fit"),
        ({"stride": 0}, RuntimeError, "stride must be at least 1"),
        ({"padding": 2}, RuntimeError, r"it is \(2, 2\) and the window spans 2"),
        ({"padding": ((2, 0), 0)}, RuntimeError, "less than the window on each side"),
        ({"padding": "half"}, ValueError, "padding must be numbers or one of"),
        ({"ceil_mode": "no"}, TypeError, "ceil_mode must be a bool"),
        ({"dilation": 5, "padding": 1}, RuntimeError, "steps over all 4"),
        ({"divisor_override": 0}, RuntimeError, "divisor_override must not be 0"),
        ({"divisor_override": 1.5}, TypeError, "divisor_override must be made of ints"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(options, error, message):
    function = voxkern.avg_pool2d if "divisor_override" in options else voxkern.max_pool2d
    with voxkern.testing.compile_for("sm_90") as compiled, pytest.raises(error, match=message):
        function(**{"input": torch.ones(1, 4, 4), "kernel_size": 2, **options})
    assert compiled == []


def test_a_dilation_is_refused_exactly_if_some_window_misses_the_input():
    for size, taps, stride, dilation in itertools.product(range(1, 5), (2, 3), range(1, 8), range(2, 8)):
        reach = (taps - 1) * dilation
        windows = [range(start, start + reach + 1, dilation) for start in range(-reach, size, stride)]
        misses = any(not set(window) & set(range(size)) for window in windows)
        with pytest.raises(ValueError, match="steps over") if misses else contextlib.nullcontext():
            pool_geometry((1, 1, size), taps, stride, "full", dilation, False, True, None)


def test_the_check_of_windows_does_not_visit_each():
    """There are 2**48 of them."""
    with pytest.raises(ValueError, match="steps over all 4"):
        voxkern.max_pool1d(torch.ones(1, 4), 2**24, 1, "full", 2**24)


@pytest.mark.parametrize("scatters", [False, True])
@pytest.mark.parametrize("shape", [(1, 2, 8), (1, 2, 8, 8), (2, 1, 8, 8), (1, 2, 4, 8, 8)], ids=str)
def test_a_window_of_minus_infinity_is_won_by_its_first_entry_whatever_torch_says(
    shape, scatters, monkeypatch
):
    """torch's channels-last CUDA kernels give it index 0, which is planted here."""
    real, rank = torch_pool._in_torch, len(shape) - 2

    def as_on_cuda(name, operands, *rest):
        results = real(name, operands, *rest)
        if name == "max_pool{}d_with_indices" and operands[0].stride(1) == 1:
            results[1].masked_fill_(results[0] == -math.inf, 0)
        return results

    def results_of(pool, input):
        output, indices = pool(input.requires_grad_(), 3, 2, 1, return_indices=True)
        return indices, torch.autograd.grad(output.sum(), input)

    expected = results_of(getattr(torch.nn.functional, f"max_pool{rank}d"), torch.full(shape, -math.inf))
    monkeypatch.setattr(torch_pool, "_in_torch", as_on_cuda)
    monkeypatch.setattr(torch_pool, "_may_use_torch_backward", lambda *_: not scatters)
    input = torch.full((shape[0], *shape[2:], shape[1]), -math.inf).movedim(-1, 1)
    torch.testing.assert_close(results_of(getattr(voxkern, f"max_pool{rank}d"), input), expected)
