"""Triton's own CUDA driver and C launcher, over the stand-in libcuda."""

import atexit
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher

from tests.emulator import libcuda, native
from tests.emulator.kernel import Choose, Kernel
from tests.emulator.memory import GlobalMemory
from voxkern.portable.formats import last_offset
from voxkern.runtime import dispatch
from voxkern.runtime.device import Gpu, Target
from voxkern.testing import _GPUS
from voxkern.testing._launches import real_run, redirected

_SUCCESS, _LAUNCH_FAILED = 0, 719
_ptx: dict[int, str] = {}  # by the handle of its function
_numbers: dict[Hashable, int] = {}
_kernel = functools.lru_cache(maxsize=32)(Kernel)


@contextlib.contextmanager
def emulate(
    arch: str = "sm_90",
    *,
    choose: Choose = reversed,
    rewrite: Callable[[str], str] = str,
    time_us: Callable[[Callable[[], object]], float] | None = None,
    shared_memory: int | None = None,
    load_error: str | None = None,
) -> Iterator[Target]:
    """Send the block's kernels, and those of its backward passes, to an emulated GPU.

    - `choose` takes the range of a launch's programs, and gives those to run. The default is all of them, in
      an order that no kernel would rely on by accident.
    - `rewrite` changes each kernel's PTX, to plant a fault.
    - `time_us` is a clock for the tuner.
    - `shared_memory` is the most bytes that a program may use, in place of the architecture's.
    - `load_error` is a CUDA error's text, with which every kernel then fails to load.
    """
    gpu = dataclasses.replace(_GPUS[arch], name="Emulated")
    if shared_memory is not None:
        gpu = dataclasses.replace(gpu, shared_memory=shared_memory)
    libcuda.stand_in()
    driver = _Driver(gpu, choose, rewrite, load_error)
    target = Target(gpu, torch.device("cpu"), driver.active, driver.active, time_us, can_bind=True)
    # A backward pass finds its target by this name, so blocks with different options must not share one.
    with dispatch.stand_in(f"emulate:{_number(gpu, choose, rewrite, time_us, load_error)}", target):
        yield target


def _number(*key: Hashable) -> int:
    """The same for equal keys, and for no others."""
    return _numbers.setdefault(key, len(_numbers))


class _Driver(CudaDriver):  # type: ignore[misc]
    def __init__(
        self, gpu: Gpu, choose: Choose, rewrite: Callable[[str], str], load_error: str | None
    ) -> None:
        with triton.knobs.nvidia.scope():  # Triton keeps the first path that it finds
            triton.knobs.nvidia.libcuda_path = native.FOLDER.name
            super().__init__()
        self._choose, self._rewrite = choose, rewrite
        self._device = (
            libcuda.OnLaunch(self._on_launch),
            gpu.shared_memory,
            load_error and load_error.encode(),
        )
        self._error: BaseException | None = None
        self.launcher_cls = _Launcher
        # Triton remembers loaded kernels and the size of shared memory for each device number.
        self.get_current_device = functools.partial(_number, gpu, load_error)
        self.get_device_capability = lambda device: divmod(int(gpu.arch.removeprefix("sm_")), 10)
        self.get_current_stream = lambda device: 0
        triton.knobs.runtime.kernel_load_end_hook.add(_note_ptx)
        atexit.register(triton.runtime.driver.set_active, self)  # Triton 3.9 unloads kernels through a driver

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """It overrules an enclosing `interpret`, `compile_for` or `emulate`."""
        outer = triton.runtime.driver._active
        libcuda.stand_in().emulator_set_device(*self._device)
        try:
            with (
                mock.patch.object(triton.runtime.driver, "_active", self),
                mock.patch.object(torch.Tensor, "data_ptr", _address_of),
                redirected(real_run),
            ):
                yield
        finally:
            if isinstance(outer, _Driver):
                libcuda.stand_in().emulator_set_device(*outer._device)

    def launch(self, launcher: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        """The tensors give only the bounds. The kernel gets what the C launcher makes of its arguments."""
        with torch._C.DisableTorchFunction():
            self._memory, self._error = GlobalMemory(_spans(arguments)), None
        try:
            launcher(*arguments)
        except RuntimeError as error:
            raise self._error or error from None

    def _on_launch(self, function: int, config: Any, arguments: Any) -> int:
        try:
            kernel = _kernel(self._rewrite(_ptx[function]))
            kernel.launch(config.contents, arguments, self._memory, self._choose)
        except BaseException as error:  # it cannot pass through C
            self._error = error
            return _LAUNCH_FAILED
        return _SUCCESS


class _Launcher(CudaLauncher):  # type: ignore[misc]
    def __call__(self, *arguments: Any) -> None:
        # A kernel keeps its launcher for longer than any one block.
        triton.runtime.driver.active.launch(super().__call__, arguments)


def _note_ptx(module: int | None, function: int, name: str, files: dict[str, str], hash: str) -> None:
    if isinstance(triton.runtime.driver.active, _Driver):
        (path,) = (path for file, path in files.items() if file.endswith(".ptx"))
        _ptx[function] = Path(path).read_text()


class _Address(int):
    """An address that knows its tensor's bounds, since a bound plan hands the launcher no tensors."""

    span: tuple[int, int]

    def __add__(self, offset: int) -> "_Address":
        return _address(int(self) + offset, self.span)


def _address(value: int, span: tuple[int, int]) -> _Address:
    address = _Address(value)
    address.span = span
    return address


def _address_of(tensor: torch.Tensor) -> _Address:
    start = torch._C.TensorBase.data_ptr(tensor)
    return _address(
        start, (start, start + (last_offset(tensor) + 1) * tensor.element_size() if tensor.numel() else start)
    )


def _spans(value: object) -> Iterator[tuple[int, int]]:
    """From the first byte of each tensor to past its last."""
    if isinstance(value, torch.Tensor):
        value = _address_of(value)
    if isinstance(value, _Address) and value.span[0] < value.span[1]:
        yield value.span
    elif isinstance(value, tuple | list):
        for member in value:
            yield from _spans(member)
