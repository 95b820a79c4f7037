"""Autocast casts a weight once, and lets go of the cast when torch does."""

import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import voxkern
from tests.contract.catalogue import LAYERS, layer_and_input, results_of
from tests.harness import DEVICE, called_ops
from voxkern.ops.autocast import autocast


def halved(**settings):
    return torch.autocast(DEVICE, torch.bfloat16, **settings)


def weight():
    return torch.randn(3, device=DEVICE, requires_grad=True)


@pytest.mark.parametrize("name", [name for name in LAYERS if "conv" in name and "theano" not in name])
def test_a_second_call_casts_no_weight(name):
    layer, input = layer_and_input(name, torch.float32)
    input = input.bfloat16()
    with halved():
        first, second = (called_ops(lambda: layer(input)).count("aten::_to_copy") for _ in "12")
    assert first - second >= len([one for one in layer.parameters() if one.dim() > 0])


def test_a_patched_recurrent_cell_saves_one_weight():
    voxkern.patch(cell := torch.nn.Conv3d(8, 8, 3, padding=1, device=DEVICE))
    state, saved = torch.randn(1, 8, 2, 2, 2, device=DEVICE, requires_grad=True), []
    with (
        halved(),
        torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one),
    ):
        for _ in range(3):
            state = cell(state)
    assert len({one.data_ptr() for one in saved if one.shape == cell.weight.shape}) == 1


@pytest.mark.versions
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_cast_lasts_as_long_as_torchs(mode):
    one = weight()
    with halved(), mode():
        cast = weakref.ref(autocast(one))
        with halved():
            assert autocast(one) is cast()
        assert autocast(one) is cast()
        torch.clear_autocast_cache()
        assert cast() is None
        cast = weakref.ref(autocast(one))
    assert cast() is None
    with halved(cache_enabled=False):
        assert autocast(one) is not autocast(one)


def test_a_cast_is_never_stale():
    one = weight()
    with halved():
        with torch.no_grad():
            assert not autocast(one).requires_grad
        assert autocast(one).requires_grad
        with torch.no_grad():
            one.fill_(2)
        assert autocast(one).tolist() == [2] * 3
        one.data = torch.ones_like(one)
        assert autocast(one).tolist() == [1] * 3
        with torch.autocast(DEVICE, torch.float16):
            assert autocast(one).dtype == torch.float16


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(reentrant):
    layer, input = layer_and_input("conv3d", torch.float32)
    with halved():
        expected = results_of(layer, layer, input)[2]
        output = checkpoint(layer, input.requires_grad_(), use_reentrant=reentrant)
    output.sin().sum().backward()
    assert_close(layer.weight.grad, expected)
