"""Each rank's peak memory and traffic in a sharded training step, on CPUs: `python -m bench.sharding`."""

import math
import os
import tempfile
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import voxkern
from bench import traffic
from bench.models import Model, nnunet
from voxkern.runtime.memory import peak_bytes

_MODEL = Model(partial(nnunet, (32, 64, 128, 256)), (1, 1, 256, 48, 48))
_SCAN = 2048, 512, 512  # for the estimate
# Bytes a second out of one H100, by the data sheets: NVLink within a node of 8, and NDR InfiniBand beyond.
_LINKS = {8: 450e9, 64: 50e9}


def _measure(rank: int, ranks: int, folder: str, results: Any) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    voxkern.patch(model := _MODEL.make(), channels_last=True)
    volume: Any = torch.randn(_MODEL.shape)
    if ranks > 1:
        volume = distribute_tensor(volume, init_device_mesh("cpu", (ranks,)), [Shard(2)])
    halos: list[int] = []
    sums: list[int] = []
    send, reduce = dist.batch_isend_irecv, dist.all_reduce

    def sending(messages: Any) -> Any:
        halos.extend(one.tensor.nbytes for one in messages if one.op is dist.isend)
        return send(messages)

    def reducing(tensor: torch.Tensor, **options: Any) -> None:
        sums.append(tensor.nbytes)
        reduce(tensor, **options)

    def step() -> None:
        torch.stack([one.square().sum() for one in model(volume)]).sum().backward()

    with mock.patch.multiple(dist, batch_isend_irecv=sending, all_reduce=reducing):
        results.put((peak_bytes(step, torch.device("cpu")), sum(halos), sum(sums)))
    dist.barrier()
    dist.destroy_process_group()
    # The mesh keeps gloo's threads alive, and one that frees a tensor while Python shuts down aborts.
    os._exit(0)


def measure(ranks: int) -> list[int]:
    """The most of any rank: the bytes at its peak, those that it sends as halos, and those that it sums."""
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_measure, (ranks, folder, results), ranks)  # type: ignore[attr-defined]
    return list(map(max, zip(*(results.get() for _ in range(ranks)), strict=True)))


def main() -> None:
    print("| Processes | Peak MB | Times 1/n of one process's | Halos sent, MB | Summed, MB |")
    alone = measure(1)[0]
    print(f"| 1 | {alone / 1e6:.0f} | | | |", flush=True)
    for ranks in 2, 3, 4:
        peak, halos, sums = measure(ranks)
        memory = f"{peak / 1e6:.0f} | {peak / alone * ranks:.2f}"
        print(f"| {ranks} | {memory} | {halos / 1e6:.1f} | {sums / 1e6:.1f} |", flush=True)
    milliseconds = traffic.totals(
        traffic.training_step(_MODEL._replace(shape=(1, 1, 128, 128, 128)), channels_last=True)
    )[1]
    whole = milliseconds / 1e3 * math.prod(_SCAN) / 128**3
    sent = (
        halos / 2 * math.prod(_SCAN[1:]) / math.prod(_MODEL.shape[3:]) + 2 * sums
    )  # halos in half precision
    for gpus, rate in _LINKS.items():
        share = whole / gpus
        print(
            f"Estimate for {gpus} H100s: {share * 1e3:.0f} ms of work, and {sent / rate * 1e3:.1f} ms "
            f"to send {sent / 1e6:.0f} MB, so {share / (share + sent / rate):.0%} efficient"
        )


if __name__ == "__main__":
    main()
