"""How a patched layer comes to run voxkern.

Only a method of the class is told which layer it runs for: one kept on a layer would go on using that layer
in every shallow copy. So the class's method is wrapped in a switch, once, and a patched layer holds a mark.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

MARK = "_voxkern_mark"  # pickled models hold this name
_switches: list[Callable[..., Any]] = []


def unswitched(method: Any) -> Any:
    return method.__wrapped__ if method in _switches else method


def wants_channels_last(layer: Any) -> bool:
    """Of a marked layer."""
    wanted: bool = getattr(layer, MARK).channels_last
    return wanted


def install(owner: type, name: str, run: Callable[..., Any]) -> None:
    """A marked layer's method becomes `run(original, layer, *arguments)`."""
    original, mark = vars(owner)[name], MARK
    if original in _switches:
        return

    def switch(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if getattr(self, mark, None) is not None:
            return run(original, self, *arguments, **keywords)
        return original(self, *arguments, **keywords)

    # TorchScript reads the original's source, and looks its names up in the switch's globals.
    # torch.compile limits its recompilations by code object, so each switch has its own.
    code = switch.__code__.replace(co_qualname=original.__qualname__)
    method: Any = FunctionType(code, original.__globals__, closure=switch.__closure__)
    functools.update_wrapper(method, original).__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    _switches.append(method)
    setattr(owner, MARK, None)  # torch.compile guards an attribute that exists
    setattr(owner, name, method)
