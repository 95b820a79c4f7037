"""torch's settings for convolutions and matrix products, which our ops follow."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from voxkern import _torch
from voxkern.runtime.device import Gpu

_logger = logging.getLogger("voxkern")
_cudnn: Any = torch.backends.cudnn
_matmul: Any = torch.backends.cuda.matmul
_PRECISION_PARENTS = torch.backends, _cudnn  # A setting with no value of its own inherits theirs.


class Settings(NamedTuple):
    """The global settings that a plan depends on. A call reads them once, since threads share them."""

    conv_precision: str
    matmul_precision: str
    deterministic_algorithms: bool
    cudnn_deterministic: bool
    cudnn_benchmark: bool
    logs_choices: bool

    def conv_uses_tf32(self, dtype: torch.dtype, gpu: Gpu) -> bool:
        return dtype == torch.float32 and gpu.is_nvidia and self.conv_precision == "tf32"


def read_settings() -> tuple[Any, ...]:
    """Return the fields of `Settings`. Every call reads them, and a plain tuple is faster to make."""
    return (
        _torch.fp32_precision("cuda", "conv"),
        _torch.fp32_precision("cuda", "matmul"),
        torch.are_deterministic_algorithms_enabled(),
        _cudnn.deterministic,
        _cudnn.benchmark,
        _logger.isEnabledFor(logging.DEBUG),
    )


def matmul_uses_tf32() -> bool:
    return _is_tf32(_matmul)


@contextlib.contextmanager
def tf32_allowed(conv: bool | None = None, matmul: bool | None = None) -> Iterator[None]:
    """Set TF32 for the block; None keeps a setting. One that inherited its value does so afterwards too."""
    conv = _is_tf32(_cudnn.conv) if conv is None else conv
    matmul = matmul_uses_tf32() if matmul is None else matmul
    with contextlib.ExitStack() as stack:
        # The parent goes first, since the state that convolutions start in cannot be written back.
        if _is_tf32(_cudnn.conv) != conv:
            stack.enter_context(_precision(conv, *_PRECISION_PARENTS))
        for setting, allowed in (_cudnn.conv, conv), (_matmul, matmul):
            if _is_tf32(setting) != allowed:
                stack.enter_context(_precision(allowed, *_PRECISION_PARENTS, setting))
        yield


def _is_tf32(setting: Any) -> bool:
    # `fp32_precision` reflects `allow_tf32` too, whereas reading `allow_tf32` raises once both were set.
    return bool(setting.fp32_precision == "tf32")


@contextlib.contextmanager
def _precision(tf32: bool, *settings: Any) -> Iterator[None]:
    """Set the last of `settings`. torch hides whether it inherits, so flip its parent to find out."""
    *parents, setting = settings
    own = setting.fp32_precision
    if parents:
        with _precision(own != "tf32", *parents):
            own = own if setting.fp32_precision == own else "none"
    setting.fp32_precision = "tf32" if tf32 else "ieee"
    try:
        yield
    finally:
        setting.fp32_precision = own


def must_be_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() or _cudnn.deterministic


def fastest_cudnn() -> contextlib.AbstractContextManager[None]:
    """Turn cuDNN's search on, since a kernel has to beat torch at its best."""
    return cudnn_search(True)


@contextlib.contextmanager
def cudnn_search(enabled: bool) -> Iterator[None]:
    """Set `cudnn.benchmark`. torch keeps a problem's first plan, so it must be on before any timing."""
    previous, _cudnn.benchmark = _cudnn.benchmark, enabled
    try:
        yield
    finally:
        _cudnn.benchmark = previous


def autocasts(device_type: str) -> bool:
    # torch 2.11 cannot compile is_autocast_available.
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if autocasts(device.type) else contextlib.nullcontext()
