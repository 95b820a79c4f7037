"""The mechanism that makes a patched layer run voxkern.

The class's method is wrapped once in a "switch", which looks for a mark on the layer. A method stored on the
layer itself would stay bound to that layer in every shallow copy, whereas a class's method gets each `self`.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from voxkern import _torch
from voxkern.deferred import thread
from voxkern.distributed.shards import is_sharded
from voxkern.ops.tensors import wants_torchs_ops
from voxkern.runtime import device, dispatch

MARK = "_voxkern_mark"  # Pickled models hold this name.
_switches: list[Callable[..., Any]] = []


def unswitched(method: Any) -> Any:
    return method.__wrapped__ if method in _switches else method


def wants_channels_last(layer: Any) -> bool:
    """Whether a patched layer was patched with `channels_last=True`. A fused call gives eager's strides."""
    wanted: bool = getattr(layer, MARK).channels_last
    return wanted and (torch.compiler.is_compiling() or thread.recorder is None)


def runs_own_method(layer: Any, *arguments: Any) -> bool:
    """Whether a marked layer should leave this call to its class's method."""
    if _is_on_gpu_without_kernels(arguments) and not dispatch.requires_triton(dispatch.current_choice()):
        return True  # our ops could only call torch's, with more work around them
    wanted = wants_torchs_ops()
    if torch.compiler.is_compiling():
        return wanted
    # torch's ops save different tensors from ours. If checkpointing recomputed one of our calls with them, it
    # would take the first few that have the right shapes, and silently give wrong gradients.
    mark = getattr(layer, MARK)
    if _torch.running_node() is None:
        mark.ran_our_ops = not wanted
    return wanted and not mark.ran_our_ops


def _is_on_gpu_without_kernels(arguments: tuple[Any, ...]) -> bool:
    """Check the first tensor argument. A sharded one never counts, since torch's layers cannot take it."""
    for input in arguments:
        if isinstance(input, torch.Tensor):
            with _torch.without_torch_function():
                return not is_sharded(input) and device.is_gpu_without_kernels(input.device)
    return False


def install(owner: type, name: str, run: Callable[..., Any], mark: str = MARK) -> None:
    """Wrap `owner`'s method in a switch, so that marked layers call `run(original, layer, *arguments)`."""
    original = vars(owner)[name]
    if original in _switches:
        return

    def switch(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if getattr(self, mark, None) is not None:
            return run(original, self, *arguments, **keywords)
        return original(self, *arguments, **keywords)

    # TorchScript reads the original's source, and looks its names up in the switch's globals.
    # torch.compile limits its recompilations by code object, so each switch has its own.
    code = switch.__code__.replace(co_qualname=original.__qualname__)
    method: Any = FunctionType(code, original.__globals__, closure=switch.__closure__)
    functools.update_wrapper(method, original).__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    _switches.append(method)
    setattr(owner, mark, None)  # torch.compile only guards an attribute that exists
    setattr(owner, name, method)
