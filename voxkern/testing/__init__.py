"""Run and compile Triton kernels without a GPU. Both need Triton."""

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from voxkern._errors import ArgumentError
from voxkern.runtime import device, dispatch
from voxkern.runtime.device import Gpu, InterpretedGpu, Target

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel

__all__ = ["compile_for", "interpret"]

# SM counts are those of the A100, RTX 3090, RTX 4090, H100 SXM, B200, RTX 5090 and MI300X.
_GPUS = {
    gpu.arch: gpu
    for gpu in (
        Gpu("stand-in", "sm_80", 108, 163 * 1024),
        Gpu("stand-in", "sm_86", 82, 99 * 1024),
        Gpu("stand-in", "sm_89", 128, 99 * 1024),
        Gpu("stand-in", "sm_90", 132, 227 * 1024),
        Gpu("stand-in", "sm_100", 148, 227 * 1024),
        Gpu("stand-in", "sm_120", 170, 99 * 1024),
        Gpu("stand-in", "gfx942", 304, 64 * 1024),
    )
}


@contextlib.contextmanager
def interpret(arch: str = "sm_90") -> Iterator[None]:
    """Run Triton kernels on CPU tensors, in Triton's interpreter, with the configs that `arch` would get.

    It applies to voxkern's ops, which never fall back to torch inside it, and to any `triton.jit` kernel
    that this thread launches. An access outside the tensor that its pointer came from raises IndexError.
    A race between programs raises RuntimeError.
    """
    gpu = InterpretedGpu(**vars(_stand_in_for(arch)))
    from voxkern.testing import _interpreter

    target = Target(gpu, torch.device("cpu"), _interpreter.interpreting, _interpreter.interpreting, None)
    with dispatch.stand_in(f"interpret:{arch}", target):
        yield


@contextlib.contextmanager
def compile_for(arch: str) -> Iterator[list["CompiledKernel"]]:
    """Compile the kernels that the block launches for `arch`, run none, and list them, one per launch.

    Pass CPU tensors from `torch.empty`, which cost no memory. The results of ops hold no values.
    A launch beyond the shared memory or the grid limits of `arch` raises Triton's OutOfResources.
    """
    gpu = _stand_in_for(arch)
    from voxkern.testing import _compiler

    compiling = functools.partial(_compiler.compiling, gpu)
    target = Target(gpu, torch.device("cpu"), compiling, compiling, None)
    with _compiler.collecting() as kernels, dispatch.stand_in(f"compile:{arch}", target):
        yield kernels


def _stand_in_for(arch: str) -> Gpu:
    if arch not in _GPUS:
        raise ArgumentError(f"arch must be one of {tuple(_GPUS)}, but got {arch!r}")
    if reason := device.why_no_triton():
        raise dispatch.triton_required(reason)
    return _GPUS[arch]
