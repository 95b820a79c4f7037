"""Changing an output in place either leaves the gradient right, or makes the backward pass raise."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore

import voxkern
from tests.contract.catalogue import every_op, layer_and_input
from tests.harness import DEVICE

CONVOLUTIONS = [(voxkern.conv1d, 1), (voxkern.conv2d, 2), (voxkern.conv3d, 3), (voxkern.causal_conv3d, 3)]


def assert_a_change_raises(output):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.add_(100).sum().backward()


@every_op
def test_an_output_that_is_not_saved_may_be_changed(name):
    layer, input = layer_and_input(name)
    input.requires_grad_()
    outputs = layer(input).add_(100), layer(input)
    assert_close(*(torch.autograd.grad(output.sum(), input) for output in outputs))


@pytest.mark.parametrize("batch", [(), (2,)], ids=["unbatched", "batched"])
@pytest.mark.parametrize("activation", ["relu", "leaky_relu"])
@pytest.mark.parametrize(("convolve", "rank"), CONVOLUTIONS)
def test_a_change_to_a_fused_relus_output_raises(convolve, rank, activation, batch):
    input = torch.randn(*batch, 3, *[4] * rank, device=DEVICE, requires_grad=True)
    assert_a_change_raises(
        convolve(input, torch.randn(3, 3, *[1] * rank, device=DEVICE), activation=activation)
    )


def test_a_change_to_a_sharded_fused_relus_output_raises():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        shard = torch.randn(2, 3, 4, 4, 4, requires_grad=True)
        input = DTensor.from_local(shard, dist.init_device_mesh("cpu", (1,)), [Shard(2)])
        assert_a_change_raises(voxkern.conv3d(input, torch.randn(3, 3, 1, 1, 1), activation="relu"))
    finally:
        dist.destroy_process_group()
