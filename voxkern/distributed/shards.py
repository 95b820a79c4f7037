"""How a `DTensor` is laid over its mesh, and the way to its local tensor and back."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from voxkern import _torch
from voxkern.distributed.strips import chunk
from voxkern.portable.formats import new_tensor


def is_sharded(value: Any) -> bool:
    """Whether it is a `DTensor`, which nobody holds without importing that slow module."""
    if type(value) in _torch.PLAIN_TENSORS:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def has_whole_channels(input: Any) -> bool:
    return all(one.is_replicate() or (one.is_shard() and one.dim != 1) for one in input.placements)


def whole(tensor: Any) -> Any:
    """Of a replicated one, its own memory."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def refuse(what: str) -> None:
    """It depends on no rank's data, so every rank raises it. A patched layer does not leave it to torch."""
    raise NotImplementedError(f"voxkern cannot shard {what}")


class Shards:
    """Of (N, C, *size). If no spatial axis is sharded, the last one counts as having one shard."""

    def __init__(self, input: Any, *alike: Any) -> None:
        """`alike` must be sharded as the input is, or be None."""
        self._mesh, self._placements = input.device_mesh, input.placements
        self._split = [(at, one.dim) for at, one in enumerate(self._placements) if one.is_shard()]
        spatial = [(at, dim) for at, dim in self._split if dim > 1]
        if not has_whole_channels(input) or len(spatial) > 1:
            refuse(f"as {self._placements}: shard one spatial axis, and the batch if you wish")
        for other in alike:
            own = (other.device_mesh, other.placements) if is_sharded(other) else None
            if other is not None and own != (self._mesh, self._placements):
                refuse(
                    f"an input as {self._placements}, beside another volume as {own[1] if own else 'whole'}"
                )
        self.group: Any = self._mesh.get_group(spatial[0][0]) if spatial else None
        self.dim: int = spatial[0][1] if spatial else input.dim() - 1
        self.rank: int = dist.get_rank(self.group) if spatial else 0
        self.ranks: int = dist.get_world_size(self.group) if spatial else 1
        self._batch = input.shape[0]

    def local(self, volume: Any) -> Any:
        if volume is None:
            return None
        found, length = volume.to_local(), len(chunk(volume.shape[self.dim], self.rank, self.ranks))
        if found.shape[self.dim] != length:
            refuse(f"unlike torch.chunk, which gives this rank {length} entries, not {found.shape[self.dim]}")
        return found

    def samples(self, tensor: Tensor) -> Tensor:
        """This rank's, of a whole tensor that has an entry for each."""
        for at, dim in self._split:
            own = chunk(len(tensor), self._mesh.get_local_rank(at), self._mesh.size(at))
            tensor = tensor[own.start : own.stop] if dim == 0 else tensor
        return tensor

    def parameters(self, *given: Any) -> list[Any]:
        """As plain tensors, whose gradients are summed over the ranks."""
        for one in given:
            if is_sharded(one) and not all(placement.is_replicate() for placement in one.placements):
                refuse(f"a parameter, as in {one.placements}: it must be a plain tensor, or be replicated")
        plain = [one.to_local() if is_sharded(one) else one for one in given]
        return [_Replicated.apply(one, self) if _torch.needs_gradient(one) else one for one in plain]

    def summed(self, tensor: Tensor, over_batch: bool = True) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        for at, dim in self._split:
            if over_batch or dim > 0:
                dist.all_reduce(total, group=self._mesh.get_group(at))
        return total

    def joined(self, local: Tensor, length: int, channels_last: bool) -> Tensor:
        """The `DTensor` of which it is this rank's part. `length` is that of the sharded axis."""
        shape = [self._batch, *local.shape[1:]]
        shape[self.dim] = length
        return self._from_local(
            local, self._placements, new_tensor(shape, local.dtype, "meta", channels_last)
        )

    def by_sample(self, local: Tensor) -> Tensor:
        """Likewise, of what has an entry for each sample, and is the same along the sharded axis."""
        from torch.distributed.tensor import Replicate

        placements = [one if one.is_shard(0) else Replicate() for one in self._placements]
        return self._from_local(local, placements, torch.empty(self._batch, *local.shape[1:], device="meta"))

    def _from_local(self, local: Tensor, placements: Sequence[Any], like: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(local, self._mesh, placements, shape=like.shape, stride=like.stride())


class _Replicated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, shards: Shards) -> Tensor:
        ctx.shards = shards
        return parameter.view_as(parameter)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.shards.summed(gradient), None
