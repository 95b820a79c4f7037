"""Segment the demo's whole MRI with each process holding a slab of it, and compare with one process.

torchrun --nproc-per-node 2 -m examples.segment_sharded
"""

import argparse
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import voxkern
from examples.segment_brain import TISSUES, UNet, dice, load_brain, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="training steps (default: %(default)s)")
    steps = parser.parse_args().steps
    if steps < 1 or "RANK" not in os.environ:
        parser.error("run it under torchrun, with --steps at least 1")
    count = int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= count else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (count,))

    torch.manual_seed(0)
    t1, labels = (volume.to(device) for volume in load_brain())
    model = UNet(torch.nn.Conv3d, voxkern.interpolate).to(device)  # `patch` does not see functional calls
    voxkern.patch(model, channels_last=True)
    if mesh.get_rank() == 0:
        train(model, t1, labels, steps)
    with torch.no_grad():
        for parameter in model.parameters():
            dist.broadcast(parameter, 0)
        logits: Any = model(distribute_tensor(t1[None, None], mesh, [Shard(2)]))
        predicted = logits.argmax(1).full_tensor()[0]
        if mesh.get_rank() == 0:
            differing = int((predicted != model(t1[None, None])[0].argmax(0)).sum())
            print(f"Each of {count} processes held up to {logits.to_local().shape[2]} of {len(t1)} slices.")
            print(f"{differing} of {predicted.numel():,} labels differ from those of one process.")
            print("Dice:", ", ".join(f"{TISSUES[at]} {dice(predicted, labels, at):.3f}" for at in (1, 2)))
    dist.destroy_process_group()
    # The mesh keeps gloo's threads alive, and one that frees a tensor while Python shuts down aborts.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
