"""Copies of real operands, taken when a call is recorded, so that no later write can reach the call.

Nothing else would do: a write through `.data`, to an inference tensor or by NumPy leaves no trace. For a
layer's operands the copy is also the cast and the conversion to channels-last that its kernels need.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from voxkern import _torch
from voxkern.portable.formats import format_of

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def take_snapshot(tensor: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
    is_converted = channels_last and tensor.dim() in (4, 5)
    memory_format = format_of(tensor.dim(), True) if is_converted else torch.preserve_format
    return Tensor.to(tensor, dtype, copy=True, memory_format=memory_format)  # A subclass may override `to`.


class SharedSnapshot(NamedTuple):
    """A layer's weight or bias. Its calls on chunks can be merged only if they read one snapshot."""

    original: Tensor
    version: int | None
    snapshot: Tensor
    slot: int

    def is_current(self, tensor: Tensor, dtype: torch.dtype) -> bool:
        if tensor is not self.original or version_of(tensor) != self.version or dtype != self.snapshot.dtype:
            return False
        now, then = (values.to(dtype).view(_INTEGERS[dtype.itemsize]) for values in (tensor, self.snapshot))
        if tensor.is_cpu:
            return torch.equal(now, then)
        # Asking a GPU would stall it, so it checks for itself that no write has gone unseen.
        _torch.assert_async((now == then).all(), "voxkern: a weight changed between two fused calls of it")
        return True


def version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else _torch.version(tensor)
