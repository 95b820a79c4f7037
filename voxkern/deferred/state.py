"""The settings that deferred calls were made under, and must run under however much later that is."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.jit import is_tracing  # type: ignore[attr-defined]

from voxkern import _torch
from voxkern._torch import has_dispatch_modes, unobserved  # bench/traffic.py replaces these two.
from voxkern.runtime import dispatch
from voxkern.runtime.settings import tf32_allowed, without_autocast


class State(NamedTuple):
    device: torch.device
    is_inference: bool
    is_capturing: bool  # a CUDA graph
    backend: str
    uses_tf32: tuple[bool, bool]  # in convolutions, and in matrix products


def read_state(device: torch.device) -> tuple[Any, ...]:
    """Return the fields of `State`. Every call reads them, and a plain tuple is faster to make."""
    return device, torch.is_inference_mode_enabled(), is_capturing(), dispatch.current_choice(), _uses_tf32()


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _uses_tf32() -> tuple[bool, bool]:
    return _torch.fp32_precision("cuda", "conv") == "tf32", _torch.fp32_precision("cuda", "matmul") == "tf32"


def is_observed() -> bool:
    """Whether autograd, a transform, a tracer or a dispatch mode must see each op when it is called."""
    is_recorded = torch.is_grad_enabled() or _torch.is_in_autograd_function()
    return bool(is_recorded or _torch.is_transformed() or is_tracing() or has_dispatch_modes())


def current_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).current_stream(device)


@contextlib.contextmanager
def restored(state: State, stream: Any) -> Iterator[None]:
    """Run the block under this state and on this stream, which the current stream then waits for."""
    module, current = torch.get_device_module(state.device), current_stream(state.device)
    with (
        unobserved(),
        _torch.untransformed(),
        torch.inference_mode(state.is_inference),
        torch.no_grad(),
        without_autocast(state.device),  # The steps have autocast's casts already.
        dispatch.choosing(state.backend),
        tf32_allowed(*state.uses_tf32) if state.uses_tf32 != _uses_tf32() else contextlib.nullcontext(),
        module.stream(stream if stream != current else None),
    ):
        yield
    if stream != current:
        current.wait_stream(stream)
