"""The function mode that sees a fused model's torch calls, and either defers each or runs it at once."""

import contextlib
import enum
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxkern import _torch
from voxkern.deferred import thread
from voxkern.deferred.functions import COMPARISONS, CONVOLUTIONS, DEFERRED, QUERIES, STARTERS
from voxkern.deferred.placeholders import (
    Placeholder,
    final_class,
    new_placeholder,
    realise_all,
    realise_within,
    realised,
    references,
)
from voxkern.deferred.state import State, current_stream, is_observed, read_state
from voxkern.deferred.steps import new_step, steps, twin
from voxkern.deferred.tape import Tape, Value, layout_of
from voxkern.ops.tensors import kernels_could_take

_CONSTANTS = {int, float, bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format}
_SEQUENCES = {tuple, list, torch.Size}
_USUAL_CLASSES = {Tensor, Placeholder, torch.nn.Parameter}
_OPERAND = b"operand"  # This stands for a tensor in a call's template. No deferred function takes bytes.
_MAX_VIEW_DEPTH = 32
_UNKNOWN: Any = object()


class Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        self.is_recording = False
        self._tape: Tape | None = None
        self._streams: list[Any] = []  # on which calls may have been launched late
        self._stream_id: Any = None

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
                realise_all(self._tape)
                self._order_streams(self._tape)

    @contextlib.contextmanager
    def section(self, is_recorded: bool) -> Iterator[None]:
        """Record the block's calls, or do not. A graph ends where recording does."""
        outer, self.is_recording = self.is_recording, is_recorded
        try:
            if outer and not is_recorded and self._tape:
                self._tape.flush()
            yield
        finally:
            self.is_recording = outer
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
        if self.is_recording and function in DEFERRED and not is_observed():
            if _USUAL_CLASSES.issuperset(types) or not _torch.calls_subclasses():
                found = self._defer(function, args, kwargs)
            else:
                found = self._call_subclass(function, types, args, kwargs)
            if found is not NotImplemented:
                return found
        if tape:
            tape.shared = {}  # The call may write to a weight.
        realise_within((args, kwargs))
        return function(*args, **kwargs)

    def _order_streams(self, tape: Tape) -> None:
        """Make a new current stream wait for deferred calls. The model's own wait came before they ran."""
        current, self._stream_id = current_stream(tape.state.device), tape.read_stream_id()
        for stream in self._streams:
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
        template = _template(args, tensors), _template(tuple(kwargs.values()), tensors) if kwargs else ()
        operands: list[Any] = []
        layouts: list[Any] = []
        tape, has_values = self._tape, False
        real_count = tape and tape.real_count
        for tensor in tensors:
            reference = references.get(id(tensor))
            if reference and (value := reference.value).tape is tape and not (value.base or value).is_real:
                operands.append(value)
                layouts.append(value.layout)
                has_values = True
            elif isinstance(tensor, Tensor) and kernels_could_take(realised(tensor)):
                operands.append(tensor)
                layouts.append(layout_of(tensor))
            else:
                return NotImplemented
        is_convolution = function in CONVOLUTIONS
        if not (
            has_values or (function in STARTERS and layouts and (is_convolution or len(layouts[0][0]) > 3))
        ):
            return NotImplemented
        state = read_state(layouts[0][4])
        key = function, repr(template), *kwargs, state, _torch.layout_settings(), *layouts
        if (step := steps.get(key, _UNKNOWN)) is _UNKNOWN:
            step = new_step(key, function, layouts, functools.partial(_call_with, function, template, kwargs))
        if step is None:
            return NotImplemented
        if step.returns is not None:
            return tensors[step.returns]
        if not tape or state != tape.state or self._stream_id != tape.stream_id:
            if tape and not is_convolution:
                return NotImplemented
            self._start_tape(State(*state))
            return self._defer(function, args, kwargs)
        first = operands[0]
        if step.views:
            if type(first) is not Value or first.depth == _MAX_VIEW_DEPTH:
                return NotImplemented
            results = [Value(tape, layout, (step, first, index)) for index, layout in enumerate(step.results)]
        elif step.writes and not _may_overwrite(first, operands[1:]):
            return NotImplemented
        else:
            with tape.lock:
                # Another thread may have asked for an operand meanwhile.
                if tape.real_count != real_count:
                    return NotImplemented
                results = tape.record(function, step, operands)
        if step.writes:
            return tensors[0]
        return tuple(map(new_placeholder, results)) if step.is_tuple else new_placeholder(results[0])

    def _start_tape(self, state: State) -> None:
        if self._tape:
            realise_all(self._tape)
            self._streams = self._streams if state.device == self._tape.state.device else []
        self._tape = Tape(state)
        self._stream_id = self._tape.stream_id
        self._streams += [self._tape.stream] * (self._tape.stream not in self._streams)


def _template(arguments: Any, tensors: list[Any]) -> Any:
    """Return the arguments with a mark for each that is no constant, and append those to `tensors`."""
    members = []
    for argument in arguments:
        kind = type(argument)
        if kind in _CONSTANTS:
            members.append(argument)
        elif kind in _SEQUENCES:
            members.append(_template(argument, tensors))
        elif kind is slice:
            members.append(slice(*_template((argument.start, argument.stop, argument.step), tensors)))
        elif kind not in _USUAL_CLASSES and isinstance(argument, np.generic | enum.Enum):
            members.append(argument.item() if isinstance(argument, np.generic) else argument)
        else:
            tensors.append(argument)
            members.append(_OPERAND)
    return members if type(arguments) is list else tuple(members)


def _call_with(function: Any, template: Any, keywords: Any, *operands: Tensor) -> Any:
    remaining = iter(operands)
    args, values = torch.fx.node.map_aggregate(template, lambda x: next(remaining) if x is _OPERAND else x)
    return function(*args, **dict(zip(keywords, values, strict=True)))


def _may_overwrite(target: Value | Tensor, others: list[Any]) -> bool:
    """Whether a new value can stand in for the target. torch checks any overlap with a view of it."""
    if type(target) is not Value or target.view:
        return False
    return not any(type(other) is Value and other.base is target for other in others)
