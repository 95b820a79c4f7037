"""Runs a model's method under a recorder, unless something else must see its calls as they come."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import nn

from voxkern import _torch
from voxkern.deferred import thread
from voxkern.deferred.placeholders import realise_within
from voxkern.deferred.recorder import Recorder
from voxkern.deferred.state import is_observed


@_torch.hidden_from_dynamo
def call_fused(module: nn.Module, is_recorded: bool, call: Callable[[], Any]) -> Any:
    """Return `call()`, which is a method of the module. A call within another shares that one's recorder."""
    with contextlib.ExitStack() as stack:
        if thread.recorder is None:
            is_watched = is_observed() or _torch.has_function_modes() or _torch.has_global_hooks()
            if is_watched or (hooked := _torch.hooked_modules(module)) is None:
                return call()
            for handle in (handle for part in hooked for handle in _torch.hook_first(part, _realise)):
                stack.enter_context(handle)
            stack.enter_context(Recorder().running())
        with thread.recorder.section(is_recorded):
            return call()


def _realise(module: nn.Module, *seen: Any) -> None:
    """This hook runs before the user's own, so that those see eager's classes."""
    realise_within(seen)
