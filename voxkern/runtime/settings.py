"""torch's settings for convolutions and matrix products, which our ops follow."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from voxkern.runtime.device import Gpu

_cudnn: Any = torch.backends.cudnn
_PRECISION_PARENTS = torch.backends, _cudnn  # a setting that has no value of its own takes theirs


def uses_tf32(dtype: torch.dtype, gpu: Gpu) -> bool:
    # `fp32_precision` reflects `allow_tf32` too, whereas reading `allow_tf32` raises once both were set.
    return dtype == torch.float32 and gpu.is_nvidia and _is_tf32(_cudnn.conv)


def matmul_uses_tf32() -> bool:
    return _is_tf32(torch.backends.cuda.matmul)


@contextlib.contextmanager
def tf32_allowed(conv: bool | None = None, matmul: bool | None = None) -> Iterator[None]:
    """None keeps a setting. Afterwards, one that followed its parent still does."""
    conv = _is_tf32(_cudnn.conv) if conv is None else conv
    matmul = matmul_uses_tf32() if matmul is None else matmul
    with contextlib.ExitStack() as stack:
        # The parent goes first, since the state that convolutions start in cannot be written back.
        if _is_tf32(_cudnn.conv) != conv:
            stack.enter_context(_precision(conv, *_PRECISION_PARENTS))
        for setting, allowed in (_cudnn.conv, conv), (torch.backends.cuda.matmul, matmul):
            if _is_tf32(setting) != allowed:
                stack.enter_context(_precision(allowed, *_PRECISION_PARENTS, setting))
        yield


def _is_tf32(setting: Any) -> bool:
    return bool(setting.fp32_precision == "tf32")


@contextlib.contextmanager
def _precision(tf32: bool, *settings: Any) -> Iterator[None]:
    """Set the last. torch hides whether its value is inherited, so its parent is flipped to find out."""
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
    """A kernel has to beat torch at its best, whatever the user's setting."""
    return cudnn_search(True)


@contextlib.contextmanager
def cudnn_search(enabled: bool) -> Iterator[None]:
    """Set `cudnn.benchmark`. torch keeps a problem's first plan, so one that is timed needs it on."""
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
