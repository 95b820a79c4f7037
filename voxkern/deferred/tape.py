"""The list of calls that have not run yet, and the values that they will give.

No value shares memory with a real tensor until it is handed out. A real operand is copied when its call is
recorded, so no later write can reach the call, whatever makes it. For a convolution's operands, that copy is
the conversion to channels-last which the kernels need anyway.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern import _torch
from voxkern.deferred.programs import Entry, Input, program_for
from voxkern.deferred.state import State, current_stream, restored
from voxkern.deferred.steps import Layout, Step
from voxkern.portable.formats import format_of
from voxkern.runtime import dispatch

_MAX_ENTRIES = 4096
# Copies of real operands may take this share of the largest result so far, or else these bytes.
_SHARE_FOR_COPIES, _MIN_BYTES_FOR_COPIES = 0.25, 2**20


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
        self.stream, self.stream_id = current_stream(state.device), _torch.stream_id(state.device)
        self._runs_kernels = not dispatch.is_surely_torch(state.backend, state.device)
        self._largest = 0
        self._clear()

    def _clear(self) -> None:
        self._entries: list[Entry] = []
        self._inputs: dict[int, Tensor] = {}
        self._values: list[weakref.ref[Value]] = []  # Only those that the model still holds are computed.
        self._views: dict[Entry, int] = {}
        self._filters: dict[Any, int] = {}  # the slots of the last convolution's real operands
        self._slot_count = self._copied_bytes = 0

    def record(self, step: Step, operands: Sequence[Value | Tensor], is_layer: bool) -> list[Value]:
        """Add a step that is no view, and return its results. The caller holds the lock."""
        limit = max(self._largest * _SHARE_FOR_COPIES, _MIN_BYTES_FOR_COPIES)
        if self._copied_bytes > limit or len(self._entries) > _MAX_ENTRIES:
            self.flush()
        sources = tuple(
            [
                self._place(operand) if type(operand := operands[at]) is Value else self._copy(operand, dtype, is_layer)
                for at, dtype in step.reads.items()
            ]
        )
        self._entries.append((step, sources))
        self._largest = max(self._largest, step.nbytes)
        results: Any = operands[:1] if step.writes else [Value(self, layout) for layout in step.results]
        for result in results:
            self._assign_slot(result)
            result.tensor = None
        return results

    def _assign_slot(self, value: Value) -> None:
        if value.slot is None:
            self._values.append(weakref.ref(value))
        value.slot = self._slot_count
        self._slot_count += 1

    def _place(self, value: Value) -> int:
        """Return the value's slot. A view, or a value from an earlier flush, is added when it is first read."""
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

    def _copy(self, tensor: Any, dtype: torch.dtype, is_layer: bool) -> int:
        eagers = layout_of(tensor)
        converts = is_layer and self._runs_kernels and len(eagers[0]) in (4, 5)
        memory_format = format_of(len(eagers[0]), True) if converts else torch.preserve_format
        copy = tensor.to(dtype, False, True, memory_format=memory_format)
        # A model's input is not counted, or a large one would end the tape at once.
        self._copied_bytes += copy.nbytes if self._entries else 0
        self._add_input(copy, eagers)
        self._slot_count += 1
        return self._slot_count - 1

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

    def real(self, value: Value) -> Tensor:
        """Return a new tensor object for the value, with eager's strides and eager's aliases."""
        base = value.base or value
        with self.lock:
            if base.slot is not None:
                self.flush()
            with restored(self.state, self.stream):
                if not base.is_real:
                    base.tensor, base.is_real = _laid_out(_computed(base), base.layout), True
                owner = _computed(base)
                return owner.as_strided(*value.layout[:3]) if value.view else owner.detach()


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    """Return the fields of a real tensor's `Layout`. Its offset does not count, since no view is taken."""
    return tensor.shape, tensor.stride(), 0, tensor.dtype, tensor.device


def _computed(value: Value) -> Tensor:
    if value.tensor is None:
        raise RuntimeError("this tensor has no value, since an error stopped the fused calls that give it")
    return value.tensor


def _laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    axes = zip(layout.shape, layout.strides, tensor.stride(), strict=True)
    if tensor.storage_offset() == layout.offset and all(size == 1 or old == new for size, old, new in axes):
        return tensor.as_strided(*layout[:3]).detach()
    return layout.empty().copy_(tensor)
