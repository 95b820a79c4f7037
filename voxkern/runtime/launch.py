"""The one way that a kernel is launched, so that a whole pass can be recorded, or only compiled."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from voxkern import _torch
from voxkern.runtime.failures import BuildError

_MOST_WARPS = 2**25  # in a grid: AMD's must have fewer than 2**32 threads, at 64 a warp


class Launch(NamedTuple):
    kernel: Any  # a CompiledKernel, or a FutureKernel under triton.AsyncCompileMode
    programs: int
    constants: dict[str, Any]


class _ThreadState(threading.local):
    compiled: list[Launch] | None = None
    observer: Callable[..., None] | None = None


_state = _ThreadState()


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """The grid has one axis, since the other two end at 65,535. Every kernel takes a `first_program`."""
    constants["enable_fp_fusion"] = True  # Triton 3.9 warns that the default will change
    most = _MOST_WARPS // constants.get("num_warps", 4)
    for first in range(0, programs, most):
        part = kernel, min(programs - first, most), arguments, constants | {"first_program": first or None}
        if _state.compiled is not None:
            _state.compiled.append(_compile(*part))
        elif _state.observer is None:
            start(*part)
        else:
            with _torch.without_torch_function():  # the observer watches the launcher, and not Triton
                _state.observer(*part)
                start(*part)


def _compile(kernel: Any, programs: int, arguments: Sequence[Any], constants: dict[str, Any]) -> Launch:
    try:
        return Launch(kernel.warmup(*arguments, grid=(programs,), **constants), programs, constants)
    except Exception as error:
        raise BuildError(error) from error


def start(kernel: Any, programs: int, arguments: Sequence[Any], constants: dict[str, Any]) -> None:
    """Raises BuildError if the kernel cannot be built or loaded. Any other error is Triton's own."""
    try:
        kernel[(programs,)](*arguments, **constants)
    except Exception as error:
        from triton import OutOfResources

        if isinstance(error, OutOfResources) or not _loads(kernel, arguments, constants):
            raise BuildError(error) from error
        raise


def _loads(kernel: Any, arguments: Sequence[Any], constants: dict[str, Any]) -> bool:
    """Repeat all of a launch but its last step. An error's type does not tell which step raised it."""
    try:
        if compiled := kernel.warmup(*arguments, grid=(1,), **constants):
            compiled[1, 1, 1]  # loads the binary
    except Exception:
        return False
    return True


@contextlib.contextmanager
def observed(observer: Callable[..., None]) -> Iterator[None]:
    """Tell `observer` of this thread's launches, with the arguments of `start`."""
    _state.observer = observer
    try:
        yield
    finally:
        _state.observer = None


@contextlib.contextmanager
def compile_only() -> Iterator[list[Launch]]:
    """Compile and list this thread's launches, and run none."""
    _state.compiled = []
    try:
        yield _state.compiled
    finally:
        _state.compiled = None
