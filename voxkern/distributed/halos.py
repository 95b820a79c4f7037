"""The exchange of halos, in two halves, so that the interior is computed between them in both passes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from voxkern import _torch
from voxkern.distributed.shards import Shards
from voxkern.distributed.strips import Run


class Exchange:
    """Starts when it is made. Use its `shard` in the place of the given one, whose gradient it completes."""

    def __init__(self, shard: Tensor, shards: Shards, runs: Sequence[Run]) -> None:
        self._transfer = _Transfer(shard, shards, runs)
        self.shard, self._ticket = _Start.apply(shard, self._transfer)

    def strips(self) -> tuple[Tensor, ...]:
        """The entries that each one reads. It waits for them."""
        found: tuple[Tensor, ...] = _Finish.apply(self._ticket, self._transfer)
        return found


class _Transfer:
    """Moves runs from their owners to their readers, or back. It holds no tensor between the two passes."""

    def __init__(self, shard: Tensor, shards: Shards, runs: Sequence[Run]) -> None:
        self.dim, self._rank, self._group = shards.dim, shards.rank, shards.group
        self._shape, self._like = list(shard.shape), shard.new_empty(0)
        self.owned = [run for run in runs if run.owner == self._rank]
        self.read = [run for run in runs if run.reader == self._rank]
        self._in_flight: tuple[list[Any], list[Tensor], list[Any]] | None = None

    def start(self, pieces: Sequence[Tensor], is_backward: bool = False) -> None:
        """`pieces` are the owned runs, or else the gradients of those that it read."""
        sent, received = [(run.reader, run) for run in self.owned], [(run.owner, run) for run in self.read]
        if is_backward:
            sent, received = received, sent
        own, messages, arrivals = [], [], []
        for (peer, _), piece in zip(sent, pieces, strict=True):
            if peer == self._rank:
                own.append(piece)
            elif piece.numel():
                messages.append(
                    dist.P2POp(dist.isend, piece.contiguous(), group=self._group, group_peer=peer)
                )
        for peer, run in received:
            shape = [*self._shape[: self.dim], run.length, *self._shape[self.dim + 1 :]]
            arrivals.append(own.pop(0) if peer == self._rank else self._like.new_empty(shape))
            if peer != self._rank and arrivals[-1].numel():
                messages.append(dist.P2POp(dist.irecv, arrivals[-1], group=self._group, group_peer=peer))
        self._in_flight = dist.batch_isend_irecv(messages) if messages else [], arrivals, messages

    def finish(self) -> list[Tensor]:
        assert self._in_flight is not None
        (requests, arrivals, _), self._in_flight = self._in_flight, None
        for request in requests:
            request.wait()
        return arrivals


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, transfer: _Transfer) -> tuple[Tensor, Tensor]:
        ctx.transfer = transfer
        transfer.start([shard.narrow(transfer.dim, run.first, run.length) for run in transfer.owned])
        return shard.detach(), shard.new_empty(0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None]:
        """Only the interior's op reads the shard, so the gradient that it made may be changed in place."""
        transfer = ctx.transfer
        if not transfer.read:  # so the other half had no results, and was not run
            transfer.start([], is_backward=True)
        if transfer.owned and _torch.is_view(gradient):  # `add_coords` passes on a slice of the caller's
            gradient = gradient.clone()
        for run, piece in zip(transfer.owned, transfer.finish(), strict=True):
            gradient.narrow(transfer.dim, run.first, run.length).add_(piece)
        return gradient, None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, transfer: _Transfer) -> tuple[Tensor, ...]:
        ctx.transfer, pieces = transfer, list(zip(transfer.read, transfer.finish(), strict=True))
        strips = dict.fromkeys(run.strip for run in transfer.read)
        return tuple(
            torch.cat([one for run, one in pieces if run.strip == at], transfer.dim) for at in strips
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        transfer, pieces = ctx.transfer, []
        for at, gradient in enumerate(gradients):
            pieces += gradient.split([run.length for run in transfer.read if run.strip == at], transfer.dim)
        transfer.start(pieces, is_backward=True)
        return gradients[0].new_empty(0), None
