"""Copies of real operands, taken when a call is recorded, so that no later write can reach the call.

Nothing else would do: a write through `.data`, to an inference tensor or by NumPy leaves no trace. For a
layer's operands the copy is also the cast and the conversion to channels-last that its kernels need.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern import _torch
from voxkern.portable.formats import format_of

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def take_snapshot(tensor: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
    if 0 in (strides := tensor.stride()):  # A broadcast axis is copied once.
        compact = tensor[tuple(slice(None if stride else 1) for stride in strides)]
        return Tensor.to(compact, dtype, copy=True).expand(tensor.shape)
    is_converted = channels_last and len(strides) in (4, 5)
    memory_format = format_of(len(strides), True) if is_converted else torch.preserve_format
    return Tensor.to(tensor, dtype, copy=True, memory_format=memory_format)  # A subclass may override `to`.


class _Snapshot(NamedTuple):
    original: Tensor
    version: int | None
    copy: Tensor
    slot: int


class SharedSnapshots:
    """The snapshots of the last layer's parameters. Its calls on chunks merge only if they share them."""

    def __init__(self) -> None:
        self._latest: dict[int, _Snapshot] = {}  # by their positions among the layer's operands
        self._has_changed: Tensor | None = None

    def forget(self) -> None:
        self._latest.clear()

    def keep(self, at: int, original: Tensor, copy: Tensor, slot: int) -> None:
        self._latest[at] = _Snapshot(original, _version(original), copy, slot)

    def has_any(self, operands: Sequence[Any]) -> bool:
        return any(kept.original is operand for kept in self._latest.values() for operand in operands)

    def slot_of(self, at: int, tensor: Tensor, dtype: torch.dtype) -> int | None:
        """Return the slot of the tensor's snapshot, if it has one that is still right."""
        kept = self._latest.get(at)
        if (
            not kept
            or kept.original is not tensor
            or (kept.version, kept.copy.dtype) != (_version(tensor), dtype)
        ):
            return None
        now, then = (values.to(dtype).view(_INTEGERS[dtype.itemsize]) for values in (tensor, kept.copy))
        if _answers_at_once(tensor):
            return kept.slot if torch.equal(now, then) else None
        differs = (now != then).any()
        self._has_changed = differs if self._has_changed is None else self._has_changed | differs
        return kept.slot

    def check(self) -> None:
        """Wait for a GPU's comparisons, and raise if a write has gone unseen."""
        if self._has_changed is not None and self._has_changed.item():
            raise RuntimeError(
                "a layer's weight changed between two of its calls, unseen by torch, so the fused results "
                "are wrong: change it without `.data`, or patch the model without `fuse`"
            )


def _answers_at_once(tensor: Tensor) -> bool:
    """Asking a GPU would leave it idle while the rest of the tape is recorded."""
    return tensor.is_cpu


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else _torch.version(tensor)
