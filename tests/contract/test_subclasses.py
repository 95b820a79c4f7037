"""Tensor subclasses go through every op, forward and backward."""

import pytest
import torch
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

from tests.contract.catalogue import FIRST, every_op, layer_and_input, results_of
from tests.harness import kernels
from voxkern import nn


@every_op
@pytest.mark.xdist_group("models")
def test_a_batch_from_monai_keeps_its_metadata(name):
    data = pytest.importorskip("monai.data")
    layer, input = layer_and_input(name)
    batch = data.list_data_collate([data.MetaTensor(one, meta={"scan": at}) for at, one in enumerate(input)])
    found = results_of(layer, layer, batch)
    assert (found[0].is_batch, found[0].meta["scan"].tolist()) == (True, [0, 1, 2])
    assert_close([one.as_subclass(torch.Tensor) for one in found], list(results_of(layer, layer, input)))


class Stubborn(torch.Tensor):
    new_empty = new_zeros = new_empty_strided = data_ptr = None


@pytest.mark.parametrize("name", FIRST)
def test_the_kernels_call_no_method_of_a_subclass(name):
    layer, input = layer_and_input(name)
    with kernels():
        found = results_of(layer, layer, input.as_subclass(Stubborn))
    assert type(found[0]) is Stubborn
    assert_close([one.as_subclass(torch.Tensor) for one in found], list(results_of(layer, layer, input)))


@every_op
def test_a_wrapper_gets_torchs_ops(name):
    layer, input = layer_and_input(name)
    output = layer(TwoTensor(input, input.clone()))
    assert_close(output.b, layer(input))
    with kernels(), pytest.raises(RuntimeError, match="needs torch's own ops"):
        layer(TwoTensor(input, input.clone()))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_per_sample_gradients(rank):
    layers = [
        getattr(home, f"Conv{rank}d")(2, 3, 2, padding=1, padding_mode="circular") for home in (torch.nn, nn)
    ]
    layers[1].load_state_dict(layers[0].state_dict())
    input = torch.randn(4, 2, *[3] * rank)
    for layer in layers:
        call_for_per_sample_grads(layer)(input).sin().sum().backward()
    assert_close(*([parameter.grad_sample for parameter in layer.parameters()] for layer in layers))
