"""Runs a function on several processes over gloo, and compares a sharded call with the whole one."""

import copy
import datetime
import os
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves


def on_ranks(count, function, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (count, folder, function, arguments), count)


def _rank(rank, count, folder, function, arguments):
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(minutes=3), rank=rank, world_size=count
    )
    function(dist.init_device_mesh("cpu", (count,)), *arguments)
    dist.barrier()
    dist.destroy_process_group()
    # The mesh keeps gloo's threads alive, and one that frees a tensor while Python shuts down aborts.
    os._exit(0)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded(tensor, mesh, dims):
    """Each rank cuts out its own part."""
    return distribute_tensor(tensor.detach(), mesh, [Shard(dim) for dim in dims], src_data_rank=None)


def observed(function, volumes, parameters):
    """The outputs, and the gradients and a module's buffers afterwards, all whole."""
    is_module = isinstance(function, torch.nn.Module)
    leaves = [one.requires_grad_() for one in (*volumes, *parameters)]
    outputs = tree_leaves(function(*leaves))
    outputs = [one for one in outputs if isinstance(one, torch.Tensor)]
    if isinstance(volumes[0], DTensor):
        assert all(one.placements == volumes[0].placements for one in outputs)
    outputs = list(map(whole, outputs))
    loss = sum((one * torch.arange(one.numel()).cos().view(one.shape)).sum() for one in outputs)
    gradients = torch.autograd.grad(
        loss, leaves + list(function.parameters() if is_module else ()), materialize_grads=True
    )
    return outputs, list(map(whole, [*gradients, *(function.buffers() if is_module else ())]))


def assert_like_one_process(function, volumes, parameters, mesh, dims, twin=None, back_end=torch.enable_grad):
    twin = twin or copy.deepcopy(function)
    expected = observed(function, [one.detach() for one in volumes], [one.detach() for one in parameters])
    with back_end():
        actual = observed(
            twin, [sharded(one, mesh, dims) for one in volumes], [one.detach() for one in parameters]
        )
    assert_close(actual, expected)
