"""How a `DTensor` is laid over its mesh, and the way to its local tensor and back."""

import sys
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from voxkern import _torch
from voxkern.distributed import torch_convolution
from voxkern.distributed.strips import chunk
from voxkern.portable.formats import new_tensor

# The DTensors that passed `check_shards`, or that an op made. All ranks run one program, so their sets match.
_checked = WeakIdKeyDictionary()


def is_sharded(value: Any) -> bool:
    """Whether it is a `DTensor`, which nobody holds without importing that slow module."""
    if type(value) in _torch.PLAIN_TENSORS:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def has_whole_channels(input: Any) -> bool:
    return all(one.is_replicate() or (one.is_shard() and one.dim != 1) for one in _placements_of(input))


def _placements_of(volume: Any) -> tuple[Any, ...]:
    """Return its placements once pending sums are done, such as those of a mean over the sharded axis."""
    from torch.distributed.tensor import Replicate

    return tuple(Replicate() if placement.is_partial() else placement for placement in volume.placements)


def whole(tensor: Any) -> Any:
    """Of a replicated one, its own memory."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def refuse(what: str) -> None:
    """It depends on no rank's data, so every rank raises it. A patched layer does not leave it to torch."""
    raise NotImplementedError(f"voxkern cannot shard {what}")


def check_shards(*values: Any) -> None:
    """Raise on every rank if any rank's part of a `DTensor` among `values` does not fit the others'.

    Each rank plans its messages from the global shape alone, and only the owner of a shard knows its real
    size. Ops call this before their other checks, which could otherwise fail on some ranks only.

    It also makes a collective the first call on each group. NCCL needs that before a `batch_isend_irecv`
    that leaves out the ranks with no halo.
    """
    for value in values:
        if value is not None and is_sharded(value):
            _check_with_other_ranks(value)


@_torch.never_compiled
def _check_with_other_ranks(volume: Any) -> None:
    # A CUDA graph's capture cannot wait for the answer. The warm-up before it has been checked.
    if volume in _checked or (volume.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    mesh, expected, groups = volume.device_mesh, list(volume.shape), []
    for at, placement in enumerate(volume.placements):
        if placement.is_shard():
            own = chunk(expected[placement.dim], mesh.get_local_rank(at), mesh.size(at))
            expected[placement.dim] = len(own)
            groups.append(mesh.get_group(at))
    description = f"shape {tuple(volume.shape)}, {volume.dtype} and requires_grad={volume.requires_grad}"
    digest = zlib.crc32(description.encode())
    with torch.no_grad():
        local = volume.to_local()
    with _torch.unobserved():
        # The maximum of the negated digests gives their minimum.
        own_view = [list(local.shape) != expected, digest, -digest]
        found = torch.tensor(own_view, device=local.device if groups else "cpu")
        for group in groups:
            dist.all_reduce(found, op=dist.ReduceOp.MAX, group=group)
        is_misshapen, greatest, negated_least = found.tolist()
    if greatest != -negated_least:
        refuse(
            f"a DTensor that the ranks disagree about: here it has {description}. "
            "For uneven shards, DTensor.from_local needs the global shape and stride"
        )
    if is_misshapen:
        refuse(
            f"unlike torch.chunk, and some rank's shard has another shape. This rank's is "
            f"{tuple(local.shape)}, and should be {tuple(expected)}: use distribute_tensor"
        )
    _checked[volume] = True


class Shards:
    """Of (N, C, *size). If no spatial axis is sharded, the last one counts as having one shard."""

    def __init__(self, input: Any, *alike: Any) -> None:
        """`alike` must be sharded as the input is, or be None."""
        self._mesh, self._placements = input.device_mesh, _placements_of(input)
        self._split = [(at, one.dim) for at, one in enumerate(self._placements) if one.is_shard()]
        spatial = [(at, dim) for at, dim in self._split if dim > 1]
        if not has_whole_channels(input) or len(spatial) > 1:
            refuse(f"as {self._placements}: shard one spatial axis, and the batch if you wish")
        for other in alike:
            own = (other.device_mesh, _placements_of(other)) if is_sharded(other) else None
            if other is not None and own != (self._mesh, self._placements):
                refuse(
                    f"an input as {self._placements}, beside another volume as {own[1] if own else 'whole'}"
                )
        check_shards(input, *alike)
        torch_convolution.refuse_spatial_shards()
        self.group: Any = self._mesh.get_group(spatial[0][0]) if spatial else None
        self.dim: int = spatial[0][1] if spatial else input.dim() - 1
        self.rank: int = dist.get_rank(self.group) if spatial else 0
        self.ranks: int = dist.get_world_size(self.group) if spatial else 1
        self._batch = input.shape[0]

    def local(self, volume: Any) -> Any:
        if volume is None:
            return None
        if volume.placements != self._placements:
            volume = volume.redistribute(placements=self._placements)
        return volume.to_local()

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

    def joined(
        self, local: Tensor, length: int, channels_last: bool, saved: Sequence[Tensor | None] = ()
    ) -> Tensor:
        """The `DTensor` of which it is this rank's part.

        `length` is that of the sharded axis, and `saved` holds the volumes that the op's backward pass reads.
        """
        shape = [self._batch, *local.shape[1:]]
        shape[self.dim] = length
        like = new_tensor(shape, local.dtype, "meta", channels_last)
        volume = self._from_local(_CheckedBackward.apply(local, saved), self._placements, like)
        _checked[volume] = True
        return volume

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
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.shards.summed(gradient), None


class _CheckedBackward(torch.autograd.Function):
    """Comes first in an op's backward pass, so that every rank raises before any has sent a message."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, saved: Sequence[Tensor | None]) -> Tensor:
        # Autograd counts changes in place on a DTensor, and not on the shard that the op saved. It checks
        # nothing under hooks, which would only store the shard twice.
        ctx.save_for_backward(*(() if _torch.has_saved_tensor_hooks() else saved))
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # `once_differentiable` would not do: it lets `autograd.grad` return the terms that remain.
        if torch.is_grad_enabled():
            refuse("a backward pass with create_graph=True: a sharded op has first derivatives only")
        _ = ctx.saved_tensors  # This raises if one was changed.
        return gradient, None
