"""The tensors that a model holds in place of deferred results. Each later turns into an ordinary tensor."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from voxkern import _torch
from voxkern.deferred.tape import Tape, Value


class _Reference(weakref.ref[Tensor]):
    """What a placeholder stands for. An attribute would not do, since subclasses copy their attributes."""

    __slots__ = "key", "real", "value"
    key: int
    value: Value
    real: Tensor | None  # It is set once C++ has been given the placeholder's memory.


references: dict[int, _Reference] = {}  # by the placeholder's id


def _forget(reference: _Reference) -> None:
    references.pop(reference.key, None)


def _register(tensor: Tensor, value: Value, real: Tensor | None = None) -> None:
    reference = references[id(tensor)] = _Reference(tensor, _forget)
    reference.key, reference.value, reference.real = id(tensor), value, real


def new_placeholder(value: Value, kind: type[Tensor] = Tensor) -> Tensor:
    tensor = _torch.without_memory(_class_for(kind), value.layout, reports_queries=True)
    _register(tensor, value)
    return tensor


class Placeholder(Tensor):
    """Its own thread's recorder sees its calls first. These methods serve everything that goes past that."""

    final: type[Tensor] = Tensor  # the class that it turns into
    stands_for_plain = True  # `_torch.is_wrapper` reads this.

    def as_subclass(self, kind: type[Tensor]) -> Tensor:  # type: ignore[override]
        """This is how a subclass such as MONAI's MetaTensor wraps each result."""
        reference, kind = references.get(id(self)), final_class(kind)
        if not reference or ((value := reference.value).base or value).is_real:
            alias: Tensor = realised(self).as_subclass(kind)
            return alias
        with torch.inference_mode(value.tape.state.is_inference):
            return new_placeholder(value, kind)

    @classmethod
    @_torch.hidden_from_dynamo
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Serve another thread."""
        realise_within((args, kwargs))
        return function(*args, **(kwargs or {}))

    @classmethod
    @_torch.hidden_from_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Serve TorchScript or an extension, which comes here even to read a size."""
        # torch's own argument parser asks this, to tell whether a tensor could be a number.
        if op is torch.ops.aten.dim.default and (own := references.get(id(args[0]))) and own.real is None:
            return len(own.value.layout.shape)
        args, kwargs = tree_map_only(Placeholder, _given_memory, (args, kwargs or {}))
        return op(*args, **kwargs)


def final_class(kind: Any) -> Any:
    return kind.final if issubclass(kind, Placeholder) else kind


@functools.cache
def _class_for(final: type[Tensor]) -> type[Tensor]:
    return Placeholder if final is Tensor else type(final.__name__, (Placeholder, final), {"final": final})


def _of_tape(tape: Tape) -> Iterator[tuple[Tensor, _Reference]]:
    for reference in list(references.values()):
        tensor, value = reference(), reference.value
        if tensor is not None and value.tape is tape and not value.is_lost:
            yield tensor, reference


def _given_memory(tensor: Tensor) -> Tensor:
    """Return the real tensor for a placeholder that C++ holds, and so must stay the object that it is.

    The caller may go on to take the address of any of its arguments, so all placeholders get their memory.
    """
    if not (own := references.get(id(tensor))):
        return _torch.plain_alias(tensor)
    with (tape := own.value.tape).lock, _torch.without_torch_function():
        for placeholder, reference in [(tensor, own), *_of_tape(tape)] if own.real is None else ():
            if reference.real is None:
                reference.real = tape.real(reference.value)  # It comes first, since the next line reads it.
                placeholder.data = reference.real
    return own.real  # type: ignore[return-value]


def realised(tensor: Tensor) -> Tensor:
    """Turn a placeholder, and all that share its memory, into ordinary tensors. Any other tensor stays."""
    if reference := references.get(id(tensor)):
        value = reference.value
        value.tape.make_real(value)
        for alias, own in _of_tape(value.tape):
            if (own.value.base or own.value) is (value.base or value):
                _turn(alias, own)
    elif isinstance(tensor, Placeholder):  # The model gave real memory this class, by `as_subclass(type(x))`.
        _torch.swap_contents(tensor, _torch.plain_alias(tensor))
        tensor.__class__ = final_class(type(tensor))
    return tensor


def _turn(tensor: Tensor, reference: _Reference) -> None:
    """Swap the placeholder's contents with a real tensor's. That other object, the husk, is left over."""
    value, real = reference.value, reference.real
    with value.tape.lock, _torch.without_torch_function():
        if references.get(id(tensor)) is reference:  # Otherwise another thread has just done this.
            husk, old_class = value.tape.real(value) if real is None else real.detach(), type(tensor)
            _torch.swap_contents(tensor, husk)
            tensor.__class__, husk.__class__ = old_class.final, old_class  # type: ignore[attr-defined]
            del references[id(tensor)]
            _register(husk, value, real)  # C++ may still hold what is now the husk.


def realise_within(nested: Any) -> None:
    """Realise the placeholders in nested tuples, lists and dicts."""
    if isinstance(nested, Placeholder):
        realised(nested)
    elif isinstance(nested, (tuple, list, dict)):
        for member in nested.values() if isinstance(nested, dict) else nested:
            realise_within(member)


def realise_all(tape: Tape) -> None:
    tape.flush()
    for tensor, reference in _of_tape(tape):
        _turn(tensor, reference)
