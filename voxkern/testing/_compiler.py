"""A stand-in for Triton's driver: the real launch path and the real compiler, with nothing executed.

Compiling by hand would skip the launch's specialisation, and give a different kernel.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.language import target_info
from triton.runtime._async_compile import active_mode
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from voxkern.runtime.device import Gpu
from voxkern.testing._launches import real_run, redirected

_MAX_THREADS = 1024
_state = threading.local()


class _Driver:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.utils = self

    def get_current_target(self) -> GPUTarget:
        if self._gpu.is_nvidia:
            return GPUTarget("cuda", int(self._gpu.arch.removeprefix("sm_")), 32)
        return GPUTarget("hip", self._gpu.arch, 64)

    def get_current_device(self) -> str:
        return f"stand-in {self._gpu.arch}"  # keys each kernel's cache, so no real device may share it

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_device_properties(self, device: str) -> dict[str, int]:
        return {"max_shared_mem": self._gpu.shared_memory}

    def load_binary(self, name: str, binary: bytes, shared: int, device: str) -> tuple[Any, ...]:
        return None, binary, 0, 0, _MAX_THREADS  # With no module, Triton has nothing to unload.

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        # HIP limits a grid's threads, whereas CUDA limits its programs.
        max_x = 2**31 - 1 if self._gpu.is_nvidia else (2**32 - 1) // (metadata.num_warps * 64)

        def check_grid(*arguments: Any) -> None:
            for axis, limit in enumerate((max_x, 65535, 65535)):
                if arguments[axis] > limit:
                    raise OutOfResources(arguments[axis], limit, f"programs on grid axis {axis}")

        return check_grid


class _ThreadLocalDriver:
    """A per-thread driver. A kernel asks for its target as it compiles, maybe later, in a pool's thread."""

    @property
    def active(self) -> Any:
        return getattr(_state, "driver", None) or triton.runtime.driver.active


vars(target_info)["driver"] = _ThreadLocalDriver()


def _with_driver(driver: _Driver, job: Callable[[], Any]) -> Any:
    _state.driver = driver
    try:
        return job()
    finally:
        del _state.driver


def _compile(gpu: Gpu, kernel: JITFunction, *args: Any, **kwargs: Any) -> CompiledKernel:
    driver = _Driver(gpu)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        if (mode := active_mode.get()) is not None:
            submit = functools.partial(mode.executor.submit, _with_driver, driver)
            stack.enter_context(mock.patch.object(mode.executor, "submit", submit))
        compiled = real_run(kernel, *args, **kwargs)
    if active_mode.get() is None:  # Otherwise this only compiles ahead, and the real launch follows.
        getattr(_state, "kernels", []).append(compiled)
    return compiled


def compiling(gpu: Gpu) -> AbstractContextManager[None]:
    return redirected(functools.partial(_compile, gpu))


@contextlib.contextmanager
def collecting() -> Iterator[list[CompiledKernel]]:
    """Collect what this thread compiles."""
    outer = vars(_state).copy()
    _state.kernels = []
    try:
        yield _state.kernels
    finally:
        del _state.kernels
        vars(_state).update(outer)
