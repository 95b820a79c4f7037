"""One of two processes that train a model on loopback, and check it against training alone.

python -m tests.contract.train_distributed RANK STORE_FILE
"""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import voxkern
from tests.harness import called_ops


def new_model():
    model = torch.nn.Sequential(
        voxkern.nn.CoordConv3d(2, 4, 3, padding=1),
        torch.nn.Conv3d(4, 4, 3, padding=1, groups=4),
        torch.nn.MaxPool3d(2),
        voxkern.nn.CausalConv3d(4, 6, 2, padding="same"),
        torch.nn.ConvTranspose3d(6, 2, 2, 2),
        voxkern.nn.AvgPool3d(2),
        torch.nn.Flatten(1, 2),
        voxkern.nn.Similarity(4, blocks=(1, 1), strides=(1, 1)),
        voxkern.nn.Mex(2, blocks=(4, 1, 1), strides=(4, 1, 1)),
    ).double()
    model(torch.randn(1, 2, 4, 4, 4).double())  # the SimNets layers take their shapes from it
    return model


def trained(model, inputs):
    optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for input in inputs:
        optimiser.zero_grad()
        model(input).square().mean().backward()
        optimiser.step()
    return [one.full_tensor() if hasattr(one, "full_tensor") else one for one in model.parameters()]


def with_fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for part in model[1], model[4], model:
        fully_shard(part, mesh=mesh)
    return model


def main(rank, store_file):
    dist.init_process_group("gloo", store=dist.FileStore(store_file, 2), rank=rank, world_size=2)
    torch.manual_seed(0)
    model, inputs = new_model(), torch.randn(3, 4, 2, 4, 4, 4).double()
    expected = trained(copy.deepcopy(model), inputs)
    assert not any(map(torch.equal, expected, model.parameters()))
    voxkern.patch(model)
    for engine in DistributedDataParallel, with_fsdp2:
        wrapped = engine(copy.deepcopy(model))
        torch.testing.assert_close(trained(wrapped, inputs[:, rank::2]), expected, rtol=1e-10, atol=1e-12)
        with torch.no_grad():
            assert called_ops(lambda wrapped=wrapped: wrapped(inputs[0])).count("voxkern::conv3d") == 3
        print(engine.__name__, "agrees", flush=True)
    dist.destroy_process_group()
    # The mesh keeps gloo's threads alive, and one that frees a tensor while Python shuts down aborts.
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
