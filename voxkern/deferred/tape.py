"""The list of calls that have not run yet, and the values that they will give.

No value shares memory with a real tensor until it is handed out, and `snapshots.py` copies real operands.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern import _torch
from voxkern.deferred.functions import CHUNKED, CONCATENATIONS, CONVOLUTIONS, STARTERS
from voxkern.deferred.programs import Entry, Input, program_for
from voxkern.deferred.snapshots import SharedSnapshots, take_snapshot
from voxkern.deferred.state import State, current_stream, restored
from voxkern.deferred.steps import Layout, Step

_MAX_ENTRIES, _MAX_VIEW_DEPTH = 4096, 32
# A tape ends after the convolution at which its snapshots exceed this share of the largest result so far.
_SHARE_FOR_SNAPSHOTS = 0.25
_SHARE_AFTER_OTHER_CALLS = 2  # This limit is higher, since ending a tape elsewhere may split a norm.
_MIN_LARGEST = 2**22  # bytes


class Value:
    """A tensor that is pending, then computed with any strides, and at last real, with eager's strides.

    A view has no state of its own. It is taken again of its parent, whenever it is read.
    """

    __slots__ = "__weakref__", "base", "depth", "is_real", "layout", "slot", "tape", "tensor", "view"

    def __init__(self, tape: "Tape", layout: Layout, view: "tuple[Step, Value, int] | None" = None) -> None:
        self.tape, self.layout, self.view = tape, layout, view  # A view is its parent's step's nth result.
        self.base: Value | None = view and (view[1].base or view[1])
        self.depth: int = view[1].depth + 1 if view else 0
        self.slot: int | None = None  # where it is on the tape
        self.tensor: Tensor | None = None
        self.is_real = False

    @property
    def is_lost(self) -> bool:
        """Whether the program that was to compute it failed."""
        base = self.base or self
        return base.slot is None and base.tensor is None


class Tape:
    """The calls of one thread, under one state and on one stream. Another thread may ask for their values."""

    def __init__(self, state: State) -> None:
        self.state, self.lock = state, threading.RLock()
        self.stream, self.read_stream_id = current_stream(state.device), _torch.stream_reader(state.device)
        self.stream_id = self.read_stream_id()
        self._largest = _MIN_LARGEST
        self.real_count = 0  # how many values have been handed out
        self.shared = SharedSnapshots()
        self._clear()

    def _clear(self) -> None:
        self._entries: list[Entry] = []
        self._inputs: dict[int, Tensor] = {}
        self._values: list[weakref.ref[Value]] = []  # Only those that the model still holds are computed.
        self._views: dict[Entry, int] = {}
        self.shared.forget()
        self._slot_count = self._snapshot_bytes = 0
        self._is_full = False

    def record(self, function: Any, step: Step, operands: Sequence[Any]) -> list[Value]:
        """Return the step's results, or none if it cannot be deferred. The caller holds the lock."""
        first = operands[0]
        if step.views:
            is_pending = type(first) is Value and first.depth < _MAX_VIEW_DEPTH
            layouts = step.results if is_pending else ()
            return [Value(self, layout, (step, first, index)) for index, layout in enumerate(layouts)]
        if step.writes and not _may_overwrite(first, operands[1:]):
            return []
        is_chunked = function in CHUNKED
        # A full tape still takes a layer's remaining chunks and their concatenation, so that those can merge.
        if self._is_full and not (
            function in CONCATENATIONS or (is_chunked and self.shared.has_any(operands))
        ):
            self.flush()
        sources = []
        for at, dtype in step.reads.items():
            if type(operand := operands[at]) is Value:
                sources.append(self._place(operand))
            elif is_chunked and at:
                sources.append(self._place_shared(at, operand, dtype))
            else:
                sources.append(self._place_snapshot(operand, dtype, function in STARTERS))
        self._entries.append((step, tuple(sources)))
        results = [first] if step.writes else [Value(self, layout) for layout in step.results]
        for result in results:
            self._assign_slot(result)
            result.tensor = None
        if step.nbytes > self._largest:
            self._largest = step.nbytes
        share = _SHARE_FOR_SNAPSHOTS if function in CONVOLUTIONS else _SHARE_AFTER_OTHER_CALLS
        self._is_full |= self._snapshot_bytes > self._largest * share
        if len(self._entries) > _MAX_ENTRIES:
            self.flush()
        return results

    def _assign_slot(self, value: Value) -> None:
        if value.slot is None:
            self._values.append(weakref.ref(value))
        value.slot = self._slot_count
        self._slot_count += 1

    def _place(self, value: Value) -> int:
        """Return the value's slot. A view, or the result of an earlier flush, is added when first read."""
        if value.view:
            step, parent, index = value.view
            if (entry := (step, (self._place(parent),))) not in self._views:
                self._entries.append(entry)
                self._views[entry] = self._slot_count
                self._slot_count += len(step.results)
            return self._views[entry] + index
        if value.slot is None:
            self._add_input(_computed(value), value.layout)
            self._assign_slot(value)
        return value.slot  # type: ignore[return-value]

    def _add_input(self, tensor: Tensor, eagers: Any) -> None:
        self._entries.append(Input(layout_of(tensor), eagers))
        self._inputs[self._slot_count] = tensor

    def _place_snapshot(self, tensor: Tensor, dtype: torch.dtype, is_for_layer: bool) -> int:
        snapshot = take_snapshot(tensor, dtype, is_for_layer)
        # A model's input is not counted, or a large one would end the tape at once.
        self._snapshot_bytes += snapshot.nbytes if self._entries else 0
        self._add_input(snapshot, layout_of(tensor))
        self._slot_count += 1
        return self._slot_count - 1

    def _place_shared(self, at: int, tensor: Tensor, dtype: torch.dtype) -> int:
        if (slot := self.shared.slot_of(at, tensor, dtype)) is None:
            slot = self._place_snapshot(tensor, dtype, True)
            if not self.state.is_capturing:  # A capture could not wait for the comparisons.
                self.shared.keep(at, tensor, self._inputs[slot], slot)
        return slot

    def flush(self) -> None:
        """Compute the values that the model still holds."""
        with self.lock:
            entries, inputs = tuple(self._entries), self._inputs
            held = [value for reference in self._values if (value := reference())]
            pending = {value.slot: value for value in held if value.tensor is None}
            for value in held:
                value.slot = None
            self._clear()
            if pending:
                with restored(self.state, self.stream):
                    tensors = program_for(entries, tuple(pending), self.state)(inputs)
                for value, tensor in zip(pending.values(), tensors, strict=True):
                    value.tensor = tensor

    def make_real(self, value: Value) -> None:
        """Give the value's memory eager's strides. From then on, the model may write to it unseen."""
        base = value.base or value
        with self.lock:
            if base.slot is not None:
                self.flush()
            if not base.is_real:
                with restored(self.state, self.stream):
                    base.tensor, base.is_real = _laid_out(_computed(base), base.layout), True
                self.real_count += 1

    def real(self, value: Value) -> Tensor:
        """Return a new tensor object for the value, which shares its memory as eager's does."""
        self.make_real(value)
        owner = _computed(value.base or value)
        with restored(self.state, self.stream):
            return owner.as_strided(*value.layout[:3]) if value.view else owner.detach()


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    """Return a `Layout`'s fields, in a tuple that is faster to make. A step reads a copy, so at offset 0."""
    return tensor.shape, tensor.stride(), 0, tensor.dtype, tensor.device


def _may_overwrite(target: Value | Tensor, others: Sequence[Any]) -> bool:
    """Whether a new value can stand in for the target. Eager torch must check any overlap with its views."""
    if type(target) is not Value or target.view:
        return False
    return not any(type(other) is Value and other.base is target for other in others)


def _computed(value: Value) -> Tensor:
    if value.tensor is None:
        raise RuntimeError("this tensor has no value, since an error stopped the fused calls that give it")
    return value.tensor


def _laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    axes = zip(layout.shape, layout.strides, tensor.stride(), strict=True)
    if tensor.storage_offset() == layout.offset and all(size == 1 or old == new for size, old, new in axes):
        return tensor.as_strided(*layout[:3]).detach()
    return layout.empty().copy_(tensor)
