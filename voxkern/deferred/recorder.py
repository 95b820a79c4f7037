"""The function mode that sees a fused model's torch calls, and either defers each or runs it at once."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from voxkern import _torch
from voxkern.deferred import thread
from voxkern.deferred.arguments import call_with, template_of
from voxkern.deferred.events import watch_events
from voxkern.deferred.functions import COMPARISONS, CONCATENATIONS, CONVOLUTIONS, DEFERRED, QUERIES, STARTERS
from voxkern.deferred.placeholders import (
    Placeholder,
    final_class,
    new_placeholder,
    realise_all,
    realise_within,
    realised,
    references,
)
from voxkern.deferred.state import State, current_stream, is_capturing, is_observed, read_state, restored
from voxkern.deferred.steps import new_step, steps, twin
from voxkern.deferred.tape import Tape, Value, layout_of
from voxkern.ops.tensors import kernels_could_take

_USUAL_CLASSES = {Tensor, Placeholder, torch.nn.Parameter}
_MAX_CACHE_PER_CHUNK = 4
_UNKNOWN: Any = object()


class Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        self._is_recording = False
        self._tape: Tape | None = None
        self._streams: list[Any] = []  # on which calls may have been launched late
        self._stream_id: Any = None
        self._was_capturing = is_capturing()

    def is_deferring(self) -> bool:
        return self._is_recording and not is_observed()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Be this thread's recorder. No placeholder outlives the block."""
        thread.recorder = self
        try:
            with self:
                yield
        finally:
            thread.recorder = None
            if self._tape:
                self._finish(self._tape)
                self._order_streams(self._tape)

    @contextlib.contextmanager
    def section(self, is_recorded: bool) -> Iterator[None]:
        """Record the block's calls, or do not. A graph ends where recording does."""
        outer, self._is_recording = self._is_recording, is_recorded
        try:
            if outer and not is_recorded and self._tape:
                self._tape.flush()
            yield
        finally:
            self._is_recording = outer
            if is_recorded and not outer and self._tape:
                self._tape.flush()

    @_torch.hidden_from_dynamo
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # The model calls a compiled function.
            return function(*args, **(kwargs or {}))
        kwargs, tape = kwargs or {}, self._tape
        if function in QUERIES and args:
            if not (reference := references.get(id(args[0]))):
                return function(*args, **kwargs)
            if reference.real is None:
                return function(twin(reference.value.layout), *args[1:], **kwargs)
        elif function in COMPARISONS and type(args[-1]) is str and type(args[0]) is Placeholder:
            return function is Tensor.__ne__
        if tape and tape.read_stream_id() != self._stream_id:
            self._order_streams(tape)
        if function in DEFERRED and self.is_deferring():
            if _USUAL_CLASSES.issuperset(types) or not _torch.calls_subclasses():
                found = self._defer(function, args, kwargs)
            else:
                found = self._call_subclass(function, types, args, kwargs)
            if found is not NotImplemented:
                return found
        if tape:
            tape.shared.forget()  # The call may write to a weight.
        realise_within((args, kwargs))
        return function(*args, **kwargs)

    def launch_all(self, stream: Any) -> None:
        """Run every deferred call, and make the stream, by default the current one, wait for them."""
        if tape := self._tape:
            realise_all(tape)
            with torch.get_device_module(tape.state.device).stream(stream):
                self._order_streams(tape)

    @staticmethod
    def _finish(tape: Tape) -> None:
        """Turn the tape's placeholders into ordinary tensors, and raise if a shared weight had changed."""
        realise_all(tape)
        with restored(tape.state, tape.stream):
            tape.shared.check()

    def _order_streams(self, tape: Tape) -> None:
        """Make a new current stream wait for deferred calls. The model's own wait came before they ran."""
        current, self._stream_id = current_stream(tape.state.device), tape.read_stream_id()
        # A capture may not wait for work outside it, and `torch.cuda.graph` has done so before it began.
        for stream in self._streams if is_capturing() == self._was_capturing else ():
            if stream != current:
                current.wait_stream(stream)

    def _call_subclass(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Let a subclass go first, as in eager torch. Its own call of the function comes back here."""
        finals = tuple(dict.fromkeys(map(final_class, types)))
        subclass, *others = [kind for kind in finals if kind is not Tensor]
        if others or not issubclass(subclass, Tensor) or _torch.is_wrapper_class(subclass):
            return NotImplemented
        with self:
            return subclass.__torch_function__(function, finals, args, kwargs)

    def _defer(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Return the call's placeholders, or NotImplemented if it must run now."""
        tensors: list[Any] = []
        template = template_of(args, tensors), template_of(tuple(kwargs.values()), tensors) if kwargs else ()
        real_count = self._tape and self._tape.real_count
        operands, layouts = self._operands(tensors)
        if not (operands and _is_worth_deferring(function, operands)):
            return NotImplemented
        # In text, 1, 1.0 and True differ, and slices can be hashed.
        state, constants = read_state(layouts[0][-1]), repr(template)
        key = function, constants, *kwargs, state, _torch.layout_settings(), *layouts
        if (step := steps.get(key, _UNKNOWN)) is _UNKNOWN:
            call = functools.partial(call_with, function, template, kwargs)
            step = new_step(key, function, constants, layouts, call)
        if step is None:
            return NotImplemented
        if step.returns is not None:
            return tensors[step.returns]
        if not (tape := self._tape) or state != tape.state or self._stream_id != tape.stream_id:
            is_started = self._start_tape(function, State(*state))
            return self._defer(function, args, kwargs) if is_started else NotImplemented
        with tape.lock:
            # Another thread may have been handed an operand meanwhile.
            if tape.real_count != real_count or not (results := tape.record(function, step, operands)):
                return NotImplemented
        if step.writes:
            return tensors[0]
        return tuple(map(new_placeholder, results)) if step.is_tuple else new_placeholder(results[0])

    def _operands(self, tensors: list[Any]) -> tuple[list[Value | Tensor], list[Any]]:
        """Return the tape's values or the real tensors, with their layouts, or none if any is neither."""
        operands: list[Value | Tensor] = []
        layouts: list[Any] = []
        for tensor in tensors:
            value = (reference := references.get(id(tensor))) and reference.value
            if value and value.tape is self._tape and not (value.base or value).is_real:
                operands.append(value)
                layouts.append(value.layout)
            elif isinstance(tensor, Tensor) and kernels_could_take(realised(tensor)):
                operands.append(tensor)
                layouts.append(layout_of(tensor))
            else:
                return [], []
        return operands, layouts

    def _start_tape(self, function: Any, state: State) -> bool:
        """Start a tape for this state and the current stream, or return False if the call should run now.

        Only a convolution is worth ending the last tape for. No tape starts in a CUDA graph's capture that
        the model began, since that capture could end before the tape has run.
        """
        if (self._tape and function not in CONVOLUTIONS) or state.is_capturing != self._was_capturing:
            return False
        if self._tape:
            self._finish(self._tape)
            if state.device != self._tape.state.device:
                self._streams.clear()
        watch_events(torch.get_device_module(state.device))
        self._tape = Tape(state)
        self._stream_id = self._tape.stream_id
        if self._tape.stream not in self._streams:
            self._streams.append(self._tape.stream)
        return True


def _is_worth_deferring(function: Any, operands: list[Any]) -> bool:
    if function in CONCATENATIONS:
        # A growing output would be copied once more. A cache is at most a few times its chunk.
        pending = sum(math.prod(operand.layout.shape) for operand in operands if type(operand) is Value)
        real = sum(operand.numel() for operand in operands if type(operand) is not Value)
        return bool(pending and real <= _MAX_CACHE_PER_CHUNK * pending)
    if Value in map(type, operands):
        return True
    return function in CONVOLUTIONS or (function in STARTERS and operands[0].dim() in (4, 5))
