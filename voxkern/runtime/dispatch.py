"""The choice between the Triton kernels and the torch fallback.

An op reads the choice once, when it is called, and carries it as a string argument. So its backward
pass makes the same choice, in whichever thread and however much later it runs.
"""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from typing import Literal

import torch

from voxkern._errors import ArgumentError
from voxkern.runtime import device
from voxkern.runtime.device import Target

logger = logging.getLogger("voxkern")

_BACKENDS = ("auto", "triton", "torch")
_DEFAULT = os.environ.get("VOXKERN_BACKEND", "").strip().lower() or "auto"


class _ThreadState(threading.local):
    # This is not a ContextVar, since torch.compile cannot trace one.
    def __init__(self) -> None:
        self.backend = _DEFAULT
        self.stand_in = ""


_state = _ThreadState()
_stand_ins: dict[str, Target] = {}


@contextlib.contextmanager
def backend(name: Literal["auto", "triton", "torch"]) -> Iterator[None]:
    """Choose what runs the ops that this thread calls inside the block, and their backward passes.

    - "auto": the Triton kernels on a GPU that they support, and torch elsewhere. torch also runs a pass
      that it was measured to be faster at, or whose kernel Triton cannot build.
    - "triton": the kernels, or an error that says why they cannot run.
    - "torch": never the kernels.

    Outside any block it is the value that VOXKERN_BACKEND had when voxkern was imported, or else "auto".
    """
    if name not in _BACKENDS:
        raise ArgumentError(f"backend must be one of {_BACKENDS}, but got {name!r}")
    previous, _state.backend = _state.backend, name
    try:
        yield
    finally:
        _state.backend = previous


@contextlib.contextmanager
def stand_in(name: str, target: Target) -> Iterator[None]:
    """Send this thread's kernels to `target`. It stays registered, for backward passes after the block."""
    _stand_ins[name] = target
    previous, _state.stand_in = _state.stand_in, name
    try:
        with backend("triton"), target.launching():
            yield
    finally:
        _state.stand_in = previous


@contextlib.contextmanager
def choosing(choice: str) -> Iterator[None]:
    """Go back to what `current_choice` once gave, perhaps in another thread."""
    previous = _state.backend, _state.stand_in
    _state.backend, _, _state.stand_in = choice.partition("@")
    try:
        yield
    finally:
        _state.backend, _state.stand_in = previous


def current_choice() -> str:
    """Return the back end's name, followed by "@" and a stand-in's if there is one."""
    if _state.backend not in _BACKENDS:
        raise ArgumentError(f"VOXKERN_BACKEND must be one of {_BACKENDS}, but is {_state.backend!r}")
    return f"{_state.backend}@{_state.stand_in}" if _state.stand_in else _state.backend


def requires_triton(choice: str) -> bool:
    return choice.startswith("triton")


def is_surely_torch(choice: str, operands_device: torch.device) -> bool:
    """Whether torch runs the call on any machine. It queries no GPU, so traced shapes may depend on it."""
    return choice.startswith("torch") or (choice == "auto" and operands_device.type != "cuda")


def never_runs_kernels(choice: str, operand: torch.Tensor) -> bool:
    """Whether torch runs the call here: `is_surely_torch`, or float64, or a GPU without kernels."""
    if choice == "auto" and (operand.dtype == torch.float64 or device.is_gpu_without_kernels(operand.device)):
        return True
    return is_surely_torch(choice, operand.device)


def current_target() -> Target | None:
    """Return this thread's stand-in, or else the current GPU if the kernels run on it."""
    if _state.stand_in:
        return _stand_ins[_state.stand_in]
    gpu = device.current_gpu()
    return None if gpu is None or device.why_no_kernels(gpu) else device.target_of(gpu)


def triton_required(reason: str) -> RuntimeError:
    return RuntimeError(f"the Triton back end was required, but {reason}")


def torch_choice(choice: str, reason: str) -> str:
    """Return the choice for a call that no kernel can serve, or raise if Triton is required."""
    if requires_triton(choice):
        raise triton_required(reason)
    return "torch"


def resolve(
    choice: str, operand: torch.Tensor, op_name: str, *, float64_kernels: bool = False
) -> Target | None:
    """Return where the kernels run, or None for the torch fallback."""
    name, _, stand_in = choice.partition("@")
    reason: str | None
    if name == "torch":
        reason = "it was asked for"
    elif name == "auto" and operand.dtype == torch.float64 and not float64_kernels:
        reason = "float64 runs kernels only on request"
    elif stand_in:
        return _stand_ins[stand_in]
    else:
        reason = device.why_no_kernels(operand.device)
    if reason is None:
        return device.target_of(operand.device)
    choice = torch_choice(choice, reason)
    logger.debug("%s: %s, since %s", op_name, choice, reason)
    return None
