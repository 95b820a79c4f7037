"""Redirect the Triton launches of one thread."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from triton.runtime.jit import JITFunction

real_run = JITFunction.run

_state = threading.local()
# Held for the whole of a redirected launch, since handlers swap Triton's globals.
_lock = threading.RLock()
_users = 0


def _run(kernel: JITFunction, *args: Any, **kwargs: Any) -> Any:
    with _lock:
        return (getattr(_state, "handler", None) or real_run)(kernel, *args, **kwargs)


@contextlib.contextmanager
def redirected(handler: Callable[..., Any]) -> Iterator[None]:
    """Call `handler` in place of `JITFunction.run`."""
    global _users
    previous, _state.handler = getattr(_state, "handler", None), handler
    with _lock:
        _users += 1
        JITFunction.run = _run
    try:
        yield
    finally:
        _state.handler = previous
        with _lock:
            _users -= 1
            if _users == 0:
                JITFunction.run = real_run
