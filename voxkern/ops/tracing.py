"""Checks that make a `torch.jit.trace` raise at the sizes where it would be wrong.

A trace keeps the numbers and the branches that Python worked out from its example. While it is recorded,
sizes are tensors, so a function of them can be recorded too, and compared with the example's on every run.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern import _torch
from voxkern.geometry.window import Axis


def _check(value: Tensor, expected: int, message: str) -> Tensor:
    if int(value) != expected:
        raise RuntimeError(message)
    return value


@functools.cache
def _scripted_check() -> Any:
    """A tracer drops ops whose results are unused, but keeps a call of TorchScript."""
    return torch.jit.script(_check)


def pin(what: str, values: Iterable[Any]) -> None:
    """Make the trace raise unless each traced integer equals the example's. `what` goes in the message."""
    message = f"voxkern: this trace holds {what} for its example's size, so trace again at this size"
    for value in values:
        if isinstance(value, Tensor):
            with _torch.as_numbers():
                expected = int(value)
            _scripted_check()(value, expected, message)


def pin_arguments(arguments: Any) -> None:
    """Pin the arguments that were computed from a shape, such as a global pooling's `kernel_size`."""
    if isinstance(arguments, (tuple, list, dict)):
        for argument in arguments.values() if isinstance(arguments, dict) else arguments:
            pin_arguments(argument)
    elif isinstance(arguments, Tensor) and arguments.dim() == 0 and arguments.dtype == torch.int64:
        pin("an argument that was computed from a shape", [arguments])


def pin_same_padding(padding: Any, sizes: Sequence[Any], axes: Sequence[Axis]) -> None:
    """Pin each size's remainder, on which strided "same" padding depends. `padding` is the user's value."""
    if "'same'" in repr(padding):
        for size, axis in zip(sizes, axes, strict=True):
            if axis.stride > 1 and axis.span > 1:
                pin("'same' padding", [((size - 1) % axis.stride).clamp(max=axis.span - 1)])
