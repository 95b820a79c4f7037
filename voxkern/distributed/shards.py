"""The placement of a `DTensor` on its mesh, and conversion to and from its local tensor."""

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

# The DTensors that passed `check_shards` or came from an op. All ranks run one program, so their sets match.
_checked = WeakIdKeyDictionary()


def is_sharded(value: Any) -> bool:
    """Whether `value` is a `DTensor`. It cannot be one unless that slow module is already imported."""
    if type(value) in _torch.PLAIN_TENSORS:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def has_whole_channels(input: Any) -> bool:
    return all(p.is_replicate() or (p.is_shard() and p.dim != 1) for p in _placements_of(input))


def _placements_of(volume: Any) -> tuple[Any, ...]:
    """Return the placements after pending sums are reduced, such as a mean's over the sharded axis."""
    from torch.distributed.tensor import Replicate

    return tuple(Replicate() if placement.is_partial() else placement for placement in volume.placements)


def whole(tensor: Any) -> Any:
    """Gather a `DTensor` into a plain tensor. A replicated one is not copied."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def refuse(what: str) -> None:
    """Raise for an unsupported case. Every rank must do so, and a patched layer does not retry in torch."""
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
    # CUDA graph capture cannot wait for the result, and the warm-up run has already been checked.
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
        flags = torch.tensor(own_view, device=local.device if groups else "cpu")
        for group in groups:
            dist.all_reduce(flags, op=dist.ReduceOp.MAX, group=group)
        is_misshapen, greatest, negated_least = flags.tolist()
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
    """The sharding of an (N, C, *size) input. If no spatial axis is sharded, the last one has one shard."""

    def __init__(self, input: Any, *alike: Any) -> None:
        """Each of `alike` must be None, or be sharded like `input`."""
        self._mesh, self._placements = input.device_mesh, _placements_of(input)
        self._split = [(at, p.dim) for at, p in enumerate(self._placements) if p.is_shard()]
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
        """Return this rank's samples from an unsharded tensor that has a batch axis."""
        for at, dim in self._split:
            own = chunk(len(tensor), self._mesh.get_local_rank(at), self._mesh.size(at))
            tensor = tensor[own.start : own.stop] if dim == 0 else tensor
        return tensor

    def parameters(self, *given: Any) -> list[Any]:
        """Return the parameters as plain tensors whose gradients are summed over the ranks."""
        for param in given:
            if is_sharded(param) and not all(placement.is_replicate() for placement in param.placements):
                refuse(f"a parameter, as in {param.placements}: it must be a plain tensor, or be replicated")
        plain = [param.to_local() if is_sharded(param) else param for param in given]
        return [_Replicated.apply(param, self) if _torch.needs_gradient(param) else param for param in plain]

    def summed(self, tensor: Tensor, over_batch: bool = True) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        for at, dim in self._split:
            if over_batch or dim > 0:
                dist.all_reduce(total, group=self._mesh.get_group(at))
        return total

    def joined(
        self, local: Tensor, length: int, channels_last: bool, saved: Sequence[Tensor | None] = ()
    ) -> Tensor:
        """Return the `DTensor` whose part on this rank is `local`.

        `length` is that of the sharded axis, and `saved` holds the volumes that the op's backward pass reads.
        """
        shape = [self._batch, *local.shape[1:]]
        shape[self.dim] = length
        like = new_tensor(shape, local.dtype, "meta", channels_last)
        volume = self._from_local(_CheckedBackward.apply(local, saved), self._placements, like)
        _checked[volume] = True
        return volume

    def by_sample(self, local: Tensor) -> Tensor:
        """Return the `DTensor` of a per-sample result that is replicated along the sharded spatial axis."""
        from torch.distributed.tensor import Replicate

        placements = [p if p.is_shard(0) else Replicate() for p in self._placements]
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
    """Runs first in an op's backward pass, so that every rank raises before any has sent a message."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, saved: Sequence[Tensor | None]) -> Tensor:
        # Autograd tracks in-place changes on the DTensor, not on the shard that the op saved. Under saved
        # tensor hooks it checks nothing, so saving would only store the shard twice.
        ctx.save_for_backward(*(() if _torch.has_saved_tensor_hooks() else saved))
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # `once_differentiable` would not do: it lets `autograd.grad` return the terms that remain.
        if torch.is_grad_enabled():
            refuse("a backward pass with create_graph=True: a sharded op has first derivatives only")
        _ = ctx.saved_tensors  # This raises if one was modified in place.
        return gradient, None
