"""Autocast, as torch does it for its convolutions. `register_autocast` would allow only one dtype."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from voxkern import _torch
from voxkern.runtime.settings import autocasts


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.holder: Callable[[], Any] = lambda: None


_state = _ThreadState()


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    is_cast = autocasts(tensor.device.type) and tensor.is_floating_point() and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(tensor.device.type) if is_cast else tensor.dtype


def autocast(tensor: Tensor) -> Tensor:
    if (dtype := autocast_dtype(tensor)) == tensor.dtype:
        return tensor
    if not _is_cacheable(tensor):
        return tensor.to(dtype)
    casts, key = (
        _cast_cache(),
        (id(tensor), dtype, torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
    )
    version = _torch.version(tensor), tensor.data_ptr()
    if key not in casts or casts[key][0] != version:
        casts[key] = version, tensor, tensor.to(dtype)  # Holding the tensor keeps its id from being reused.
    return casts[key][2]


def autocast_all(input: Any, *others: Any) -> tuple[Any, ...]:
    """Autocast every tensor. Other values pass through, for the argument checks to report."""
    if not (isinstance(input, Tensor) and autocasts("cuda" if input.is_cuda else input.device.type)):
        return input, *others
    return tuple(autocast(arg) if isinstance(arg, Tensor) else arg for arg in (input, *others))


def widened_for(op_name: str, input: Tensor) -> Tensor:
    """Cast to float32 where autocast would for torch's op, since later code may rely on that dtype."""
    device_type = input.device.type
    widens = autocasts(device_type) and (op_name, device_type) in _torch.AUTOCAST_TO_FLOAT32
    return input.float() if widens and input.element_size() < 4 else input


def _is_cacheable(tensor: Tensor) -> bool:
    """Return whether torch's autocast would cache this tensor's cast. Nothing is cached while tracing."""
    if torch.compiler.is_compiling() or type(tensor) not in (Tensor, torch.nn.Parameter):
        return False
    is_weight = tensor.requires_grad and tensor.is_leaf and tensor.dtype == torch.float32
    if not is_weight or _torch.is_view(tensor) or tensor.is_inference() or _torch.is_transformed():
        return False
    return torch.is_autocast_cache_enabled()


def _cast_cache() -> dict[Any, tuple[Any, Tensor, Tensor]]:
    """Return this thread's cache of casts, which is dropped whenever torch drops its own.

    Python cannot watch torch's cache, so ours is the `__dict__` of an empty weight that only it keeps alive.
    """
    holder: Tensor | None = _state.holder()
    if holder is None:
        with _torch.unobserved(), torch.inference_mode(False), torch.enable_grad():
            holder = torch.empty(0, 0, dtype=torch.float32, device="cpu", requires_grad=True)
            with torch.autocast("cpu", torch.bfloat16):
                torch.addmm(holder, holder.detach(), holder.detach())  # It saves nothing for hooks to see.
        _state.holder = weakref.ref(holder)
    return vars(holder)
