"""Pooling's values and gradients, against the reference and against torch."""

import math
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import voxkern
from tests.conv.test_offsets import spread
from tests.harness import DEVICE, DTYPES, assert_accurate, kernels, poisoned, run_launcher, torch_path
from tests.pool.harness import (
    HALVING,
    STEM,
    UNEVEN,
    VARIANTS,
    both_back_ends,
    check,
    compile_passes,
    operands_of,
)
from voxkern._errors import ArgumentError
from voxkern.geometry.pool import pool_geometry
from voxkern.kernels.pool.config import PoolConfig
from voxkern.kernels.pool.forward import forward
from voxkern.kernels.pool.input_gradient import input_gradient
from voxkern.portable import pool as portable
from voxkern.portable.argmax import as_indices, from_indices, tap_dtype
from voxkern.reference import pool as reference
from voxkern.workloads.conv import all_passes
from voxkern.workloads.pool import PoolLayer


def random_layer(seed):
    draw = random.Random(seed)
    while True:
        is_max = draw.random() < 0.6
        kernel = (draw.randint(1, 3), draw.randint(1, 3), draw.choice([1, 2, 3, 4, 5, 9, 16]))
        stride = tuple(draw.choice([1, 2, 2, 3, 4, 5]) for _ in kernel)
        dilation = tuple(draw.choice([1, 1, 2, 3]) if is_max else 1 for _ in kernel)
        padding = tuple((draw.randrange(taps), draw.randrange(taps)) for taps in kernel)
        if draw.random() < 0.5:
            padding = tuple((draw.randint(0, taps // 2),) * 2 for taps in kernel)
        shape = (draw.randint(1, 2), draw.choice([1, 3, 4, 8]), draw.randint(1, 5), draw.randint(1, 6))
        shape += (draw.choice([1, 5, 6, 12, 16, 24]),)
        options = (draw.random() < 0.5, draw.random() < 0.5, draw.choice([None, None, 5]))
        try:
            pool_geometry(shape, kernel, stride, padding, dilation, *options)
        except ArgumentError:
            continue
        layer = PoolLayer(is_max, shape, kernel, stride, padding, dilation, *options)
        return layer, draw.choice(DTYPES), draw.choice(["contiguous", "channels_last"])


def test_the_reference_agrees_with_torch():
    for seed in range(60):
        layer = random_layer(seed)[0]
        operands = operands_of(layer, device="cpu")
        assert_close(all_passes(layer.in_reference, operands), all_passes(layer.in_torch, operands))


@both_back_ends
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.versions] * ("stem" in name)) for name in VARIANTS]
)
def test_every_variant(name, back_end):
    layer, dtype, layout = VARIANTS[name]
    operands = operands_of(layer, dtype, layout)
    output, gradient = check(layer, operands, back_end)
    assert (output.stride(), gradient.stride()) == (operands[1].stride(), operands[0].stride())


@pytest.mark.parametrize("torch_backward", [True, False], ids=["plain", "as deterministic on a GPU"])
def test_random_layers_on_the_torch_path(torch_backward, monkeypatch):
    if not torch_backward:
        monkeypatch.setattr(portable, "_may_use_torch_backward", lambda *_: False)
    for seed in range(40):
        layer, _, layout = random_layer(seed)
        check(layer, operands_of(layer, torch.float32, layout), torch_path)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(40))
def test_random_layers_through_the_kernels(seed):
    layer, dtype, layout = random_layer(seed)
    check(layer, operands_of(layer, dtype, layout))
    if seed < 12:
        compile_passes(layer, dtype, layout)


@both_back_ends
@pytest.mark.parametrize("name", ["stem", "stem-last", "uneven", "dilated"])
def test_ties_nan_and_infinities_pick_the_winners_that_torch_picks(name, back_end):
    layer, dtype, layout = VARIANTS[name]
    input, grad_output = operands_of(layer, dtype, layout)
    values = torch.tensor([-math.inf] * 8 + [0.0, -0.0, 1.0, 1.0, math.inf, math.nan])
    input.copy_(values[torch.randint(len(values), input.shape)])[:, 0] = -math.inf
    grad_output.random_(-2, 3)
    expected, winners = reference.max_pool(input.cpu(), *layer.window)
    if name == "stem":
        assert torch.equal(winners, F.max_pool3d(input.cpu().float(), 3, 2, 1, return_indices=True)[1])
    gradient = all_passes(layer.in_reference, [input.cpu(), grad_output.cpu()])[1]
    with back_end():
        output, indices = voxkern.max_pool3d(input.requires_grad_(), *layer.window, return_indices=True)
        through_indices = torch.autograd.grad(output, input, grad_output)[0]
        through_taps = all_passes(layer.in_voxkern, [input, grad_output])[1]
    found = [one.cpu() for one in (output.double(), indices, through_indices, through_taps)]
    assert_close(found, [expected, winners, gradient, gradient], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found[0].signbit() & (found[0] == 0), expected.signbit() & (expected == 0))


@pytest.mark.parametrize("name", ["uneven", "dilated"])
def test_either_back_end_can_take_over_the_other_s_winners(name):
    layer, dtype, layout = VARIANTS[name]
    input, output = operands_of(layer, dtype, layout)
    taps = torch.empty_like(output, dtype=torch.uint8)
    with kernels():
        run_launcher(forward, input, output, taps, layer.geometry, True, PoolConfig(256, 4, False))
    indices = reference.max_pool(input.cpu(), *layer.window)[1].to(DEVICE)
    assert torch.equal(as_indices(taps, layer.geometry), indices)
    assert torch.equal(from_indices(indices, layer.geometry, torch.uint8), taps)


VIEWS = {
    "shifted": lambda x: F.pad(x, (1, 7))[..., 1:-7],
    "stepped": lambda x: x.repeat_interleave(2, 4)[..., ::2],
    "transposed": lambda x: x.transpose(2, 4).contiguous().transpose(2, 4),
    "channel slice": lambda x: torch.cat([x, x], 1).to(memory_format=torch.channels_last_3d)[:, 4:],
    "expanded": lambda x: x[:1, :1, :1, :1, :1].expand_as(x),
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(view):
    layer = replace(HALVING, is_max=True, kernel=(1, 2, 3))
    input, grad_output = operands_of(layer, torch.float32)
    check(layer, [VIEWS[view](input), grad_output])
    last = input.contiguous(memory_format=torch.channels_last_3d)
    check(layer, [last, VIEWS[view](grad_output)])


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_double_runs_over_several_programs(layout):
    layer = replace(STEM, input=(1, 4, 1, 4, 20), kernel=(1, 2, 3), padding=((0, 0), (0, 0), (1, 1)))
    input, grad_output = operands = operands_of(layer, torch.float32, layout)
    output, gradient = grad_output * math.nan, input * math.nan
    winners, config = torch.empty_like(output, dtype=torch.uint8), PoolConfig(8, 1, True)
    with kernels():
        run_launcher(forward, input, output, winners, layer.geometry, True, config)
        run_launcher(input_gradient, grad_output, winners, gradient, layer.geometry, config)
    assert_accurate(layer, operands, [output, gradient])


def test_a_window_of_more_taps_than_a_byte_numbers():
    layer = PoolLayer(True, (1, 2, 1, 17, 16), (1, 17, 16), (1, 17, 16))
    input, grad_output = operands_of(layer, torch.float32)
    input[:, 0, :, -1, -1] = 100
    check(layer, [input, grad_output])
    assert [tap_dtype(taps) for taps in (256, 257, 2**15 + 1)] == [torch.uint8, torch.int16, torch.int32]


@pytest.mark.xdist_group("much memory")
@pytest.mark.parametrize(("is_max", "along"), [(True, 0), (False, 1), (True, 2), (False, "positions")])
def test_offsets_past_2_31_elements(is_max, along):
    if DEVICE == "cuda" and torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB of free GPU memory")
    layer = replace(HALVING, is_max=is_max, input=(2, 8, 4, 2, 4))
    operands, config = operands_of(layer, torch.float16), PoolConfig(128, 4, False)

    def far(tensor):
        return spread(tensor, 2**31 + 2**10, along)

    with kernels():
        winners = far(torch.empty_like(operands[1], dtype=torch.uint8)) if is_max else None
        output, gradient = far(operands[1] * math.nan), far(operands[0] * math.nan)
        run_launcher(forward, far(operands[0]), output, winners, layer.geometry, is_max, config)
        run_launcher(input_gradient, far(operands[1]), winners, gradient, layer.geometry, config)
    assert_accurate(layer, operands, [output, gradient])


def test_the_torch_path_avoids_torch_s_backward_ops_where_they_are_not_deterministic():
    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            ran.add(op.__name__)
            return op(*args, **(kwargs or {}))

    def backward_ops():
        ran.clear()
        grad_output = torch.empty(HALVING.shapes[1], device="meta")  # stands for any device but a CPU
        with Recorder():
            portable.max_backward(grad_output, grad_output.long(), HALVING.geometry, False)
            portable.avg_backward(grad_output, HALVING.geometry, False)
        return {name for name in ran if "pool" in name}

    ran = set()
    assert len(backward_ops()) == 2
    with poisoned():
        assert backward_ops() == set()


@both_back_ends
def test_a_gradient_that_is_not_finite_reaches_only_its_own_window(back_end):
    for layer in UNEVEN, replace(UNEVEN, is_max=False):
        input, grad_output = operands_of(layer)
        grad_output[0, 0, 1, 1, 1] = math.nan
        with back_end():
            found = all_passes(layer.in_voxkern, [input, grad_output])[1]
        assert int(found.isnan().sum()) == (1 if layer.is_max else layer.geometry.taps)
