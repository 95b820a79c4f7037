"""All of voxkern's device queries. A machine without a GPU cannot test them, so this module stays small."""

import contextlib
import functools
import importlib.util
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from voxkern import _torch
from voxkern.runtime.timing import time_us


@dataclass(frozen=True)
class Gpu:
    """The properties of a GPU that configs must fit, and that identify its measurements."""

    name: str
    arch: str  # Such as "sm_90" or "gfx942".
    sm_count: int
    shared_memory: int  # The limit for one program, in bytes.

    is_interpreted: ClassVar[bool] = False

    @property
    def is_nvidia(self) -> bool:
        return self.arch.startswith("sm_")

    @property
    def holds_operands_in_registers(self) -> bool:
        """Whether dots read registers. On Hopper and data-centre Blackwell they read shared memory."""
        return not self.arch.startswith(("sm_9", "sm_10"))

    @property
    def has_kernels(self) -> bool:
        """Older NVIDIA GPUs lack bfloat16 and `cp.async`, and other AMD ones are never compiled for."""
        return int(self.arch.removeprefix("sm_")) >= 80 if self.is_nvidia else self.arch == "gfx942"


class InterpretedGpu(Gpu):
    """A GPU that Triton's interpreter stands in for. It cannot run Gluon."""

    is_interpreted = True


class Target(NamedTuple):
    """Where kernels run: a GPU, or a stand-in of `voxkern.testing`."""

    gpu: Gpu
    device: torch.device  # The operands are here.
    launching: Callable[[], AbstractContextManager[object]]  # It is entered around launches.
    compiling: Callable[[], AbstractContextManager[object]]  # It is entered around compilation alone.
    time_us: Callable[[Callable[[], object]], float] | None  # It is None where nothing can be timed.
    list_passes: Callable[..., None] | None = None  # If set, it is given each call's passes, and none runs.
    can_bind: bool = False  # Whether plans may call its compiled kernels directly.


@functools.cache
def describe(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch, shared_memory = properties.gcnArchName.split(":")[0], properties.shared_memory_per_block
    else:
        arch = f"sm_{properties.major}{properties.minor}"
        shared_memory = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Gpu(properties.name, arch, properties.multi_processor_count, shared_memory)


def why_no_triton() -> str | None:
    return None if importlib.util.find_spec("triton") else "Triton is not installed"


@functools.cache
def why_no_kernels(device: torch.device) -> str | None:
    """Return the reason that Triton kernels cannot run on this device, if there is one."""
    if reason := why_no_triton():
        return reason
    if device.type != "cuda":
        return (
            f"the tensors are on {device}, not on a GPU (voxkern.testing.interpret() runs kernels on a CPU)"
        )
    if not describe(device).has_kernels:
        return f"{device} is {describe(device).arch}, and the kernels need sm_80 or later, or gfx942"
    try:
        importlib.import_module("triton")
    except Exception as error:
        reason = f"Triton cannot be imported ({error!r})"
        warnings.warn(f"voxkern: {reason}, so torch runs every op. Reinstall Triton.", stacklevel=2)
        return reason
    return None


@_torch.constant_to_dynamo
def is_gpu_without_kernels(device: torch.device) -> bool:
    """Whether it is a GPU that torch must serve: a V100, Apple's, or any where Triton is not installed."""
    if device.type in ("cpu", "meta") or (device.type == "cuda" and not torch.cuda.is_available()):
        return False  # Fake tensors may name a GPU that this machine does not have.
    return why_no_kernels(device) is not None


@functools.cache
def target_of(device: torch.device) -> Target:
    index, unchanged = device.index, contextlib.nullcontext()

    def make_current() -> AbstractContextManager[object]:
        """Triton launches on the current device, wherever its operands are."""
        return unchanged if torch.cuda.current_device() == index else torch.cuda.device(device)

    return Target(describe(device), device, make_current, make_current, time_us, can_bind=True)


def visible_gpus() -> list[torch.device]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.device("cuda", index) for index in range(count)]


def current_gpu() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def raise_pending_fault(device: torch.device) -> None:
    """Raise an earlier kernel's fault. It makes every later module load fail, which would hide it."""
    if device.type == "cuda" and not is_capturing(device):
        torch.cuda.synchronize(device)
