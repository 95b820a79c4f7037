"""An H100 that does nothing. All of the host's work up to libcuda is real, and libcuda returns at once.

No volume is ever touched, so a step can have its real size, and with it its real launches.
"""

import contextlib
import ctypes
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch._inductor import async_compile, config
from triton.backends.nvidia.driver import CudaDriver

from bench.alternating import best_seconds
from tests.emulator import libcuda, native
from voxkern.runtime import dispatch
from voxkern.runtime.device import Gpu, Target

_GPU = Gpu("Null", "sm_90", 132, 227 * 1024)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # These are glibc's numbers for `mallopt`.
_CALLS_IN_A_ROW = 3  # A training loop finds the processor's caches warm.


@contextlib.contextmanager
def null_gpu() -> Iterator[ctypes.c_long]:
    """Send the block's kernels to the null GPU, and give its count of launches. Inductor's are stubs."""
    cuda = libcuda.stand_in()
    cuda.emulator_set_device(None, _GPU.shared_memory, None)
    with triton.knobs.nvidia.scope():
        triton.knobs.nvidia.libcuda_path = native.FOLDER.name
        driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = int, int  # Both give 0, at a C function's cost.
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    # Like CUDA's caching allocator, malloc should not go to the kernel for each large tensor.
    for setting, value in (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1):
        ctypes.CDLL(None).mallopt(setting, value)
    nothing = contextlib.nullcontext
    with (
        dispatch.stand_in("null", Target(_GPU, torch.device("cpu"), nothing, nothing, None, can_bind=True)),
        config.patch({"cpp.vec_isa_ok": True}),
        mock.patch.object(async_compile.AsyncCompile, "cpp_pybinding", return_value=lambda *_: None),
    ):
        yield ctypes.c_long.in_dll(cuda, "emulator_launches")


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    is_channels_last = len(shape) == 5 and parts[0].stride(1) == 1
    memory_format = torch.channels_last_3d if is_channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=parts[0].dtype, memory_format=memory_format)


def _attention(query: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(query), torch.empty(query.shape[:-1])


@contextlib.contextmanager
def without_data() -> Iterator[None]:
    """Stub the torch ops that would pass over a volume or a weight, which a GPU would only launch."""
    stubs: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(["copy_", "zero_", "add_.Tensor", "leaky_relu_"], lambda self, *_, **__: self),
        **dict.fromkeys(
            ["add.Tensor", "mul.Tensor", "clamp", "leaky_relu_backward"],
            lambda self, *_, **__: torch.empty_like(self),
        ),
        "cat": _cat,
        "_scaled_dot_product_flash_attention_for_cpu": _attention,
    }
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # torch warns that its kernels are overridden.
            for name, stub in stubs.items():
                library.impl(name, stub, "CPU")
        yield


@triton.jit
def _copy_kernel(source: tl.tensor, result: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.arange(0, BLOCK)
    tl.store(result + index, tl.load(source + index, index < count), index < count)


def in_bare_launches(steps: Sequence[Callable[[], object]], rounds: int) -> tuple[list[float], float]:
    """Return each step's least time in bare Triton launches of a trivial kernel, and one launch's seconds."""
    vector, count = torch.empty(100), 300

    def bare_launches() -> None:
        for _ in range(count):
            _copy_kernel[(1,)](vector, vector, 100, BLOCK=128)

    timed = [*steps, bare_launches]
    with without_data():
        turns = best_seconds(*(step for step in timed for _ in range(_CALLS_IN_A_ROW)), rounds=rounds)
    *best, bare = (min(turns[at : at + _CALLS_IN_A_ROW]) for at in range(0, len(turns), _CALLS_IN_A_ROW))
    unit = bare / count
    return [seconds / unit for seconds in best], unit
