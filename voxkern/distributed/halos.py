"""The halo exchange. It has a start and a finish, so that both passes compute the interior in between."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from voxkern import _torch
from voxkern.distributed.shards import Shards
from voxkern.distributed.strips import Span


class Exchange:
    """A halo exchange, started on construction. Compute with its `shard`, which adds the halos' gradients."""

    def __init__(self, shard: Tensor, shards: Shards, spans: Sequence[Span]) -> None:
        self._transfer = _Transfer(shard, shards, spans)
        self.shard, self._ticket = _Start.apply(shard, self._transfer)

    def strips(self) -> tuple[Tensor, ...]:
        """Wait for the exchange, and return the input of each strip."""
        found: tuple[Tensor, ...] = _Finish.apply(self._ticket, self._transfer)
        return found


class _Transfer:
    """Moves spans from their owners to their readers, or back. It holds no tensor between the two passes."""

    def __init__(self, shard: Tensor, shards: Shards, spans: Sequence[Span]) -> None:
        self.dim, self._rank, self._group = shards.dim, shards.rank, shards.group
        self._shape, self._like = list(shard.shape), shard.new_empty(0)
        self.owned = [span for span in spans if span.owner == self._rank]
        self.read = [span for span in spans if span.reader == self._rank]
        self._in_flight: tuple[list[Any], list[Tensor], list[Any]] | None = None

    def start(self, pieces: Sequence[Tensor], is_backward: bool = False) -> None:
        """Post the messages. `pieces` are the owned spans or, in backward, the read spans' gradients."""
        sent = [(span.reader, span) for span in self.owned]
        received = [(span.owner, span) for span in self.read]
        if is_backward:
            sent, received = received, sent
        own, messages, arrivals, group = [], [], [], self._group
        for (peer, _), piece in zip(sent, pieces, strict=True):
            if peer == self._rank:
                own.append(piece)
            elif piece.numel():
                messages.append(dist.P2POp(dist.isend, piece.contiguous(), group=group, group_peer=peer))
        for peer, span in received:
            shape = [*self._shape[: self.dim], span.length, *self._shape[self.dim + 1 :]]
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
        transfer.start([shard.narrow(transfer.dim, span.first, span.length) for span in transfer.owned])
        return shard.detach(), shard.new_empty(0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None]:
        """Add the halos' gradients in place, which is safe because only the interior's op reads the shard."""
        transfer = ctx.transfer
        if not transfer.read:  # `_Finish` had no outputs, so its backward did not run
            transfer.start([], is_backward=True)
        if transfer.owned and _torch.is_view(gradient):  # `add_coords` returns a slice of `grad_output`
            gradient = gradient.clone()
        for span, piece in zip(transfer.owned, transfer.finish(), strict=True):
            gradient.narrow(transfer.dim, span.first, span.length).add_(piece)
        return gradient, None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, transfer: _Transfer) -> tuple[Tensor, ...]:
        ctx.transfer, pieces = transfer, list(zip(transfer.read, transfer.finish(), strict=True))
        strips = dict.fromkeys(span.strip for span in transfer.read)
        return tuple(torch.cat([x for span, x in pieces if span.strip == at], transfer.dim) for at in strips)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        transfer, pieces = ctx.transfer, []
        for at, gradient in enumerate(gradients):
            lengths = [span.length for span in transfer.read if span.strip == at]
            pieces += gradient.split(lengths, transfer.dim)
        transfer.start(pieces, is_backward=True)
        return gradients[0].new_empty(0), None
