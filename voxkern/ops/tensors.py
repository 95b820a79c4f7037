"""What every op does with its tensors: checks, subclasses and memory formats."""

from typing import Any

import torch
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]

from voxkern import _torch
from voxkern._errors import ArgumentError
from voxkern.distributed.shards import check_shards, has_whole_channels, is_sharded
from voxkern.runtime import dispatch

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_COMPLEX_DTYPES = (torch.complex32, torch.complex64, torch.complex128)


def check_is_dense(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, but got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else value.layout
        raise ArgumentError(f"{name} must be a dense tensor, but is {kind}")


def check_dtype(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in _DTYPES and tensor.dtype not in _COMPLEX_DTYPES:
        raise ArgumentError(f"{name} must be complex or one of {_DTYPES}, but is {tensor.dtype}")


def check_is_real(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in _DTYPES:
        raise ArgumentError(f"{name} must be one of {_DTYPES}, but is {tensor.dtype}")


def check_matches_input(name: str, tensor: Tensor, input: Tensor) -> None:
    if tensor.device != input.device:
        raise ArgumentError(
            f"{name} must be on the input's device, {input.device}, but is on {tensor.device}"
        )
    if tensor.dtype != input.dtype:
        raise ArgumentError(f"{name} must have the input's dtype, {input.dtype}, but has {tensor.dtype}")


def kernels_could_take(*operands: Tensor | None) -> bool:
    """torch's layers also take integers, other layouts and wrappers such as DTensor, which our ops do not."""
    for one in operands:
        if one is None:
            continue
        if type(one) not in _torch.PLAIN_TENSORS and _torch.is_wrapper(one):
            return False
        if one.dtype not in _DTYPES or one.layout != torch.strided or one.is_nested:
            return False
    return True


def are_plain(*operands: Any) -> bool:
    """Whether the kernels could take them, and no subclass or mode is to be asked first.

    `torch.compile` cannot follow a subclass's own call of torch's function, so there it is handed our ops.
    """
    for one in operands:
        if one is None or type(one) in _torch.PLAIN_TENSORS:
            continue
        if is_sharded(operands[0]):  # torch's own rules refuse most windows, or gather the volume
            check_shards(*operands)  # before a layer chooses its route by their shapes and strides
            return has_whole_channels(operands[0]) and operands[0].dtype in _DTYPES
        if not (torch.compiler.is_dynamo_compiling() and isinstance(one, Tensor)):
            return False
    return kernels_could_take(*operands) and not _torch.has_function_modes()


def need_torchs_ops(*operands: Any) -> bool:
    """Whether the call must be made of torch's own functions, since what takes it would not know our op."""
    for one in operands:
        if type(one) not in _torch.PLAIN_TENSORS and isinstance(one, Tensor) and _torch.is_wrapper(one):
            return True
    if _torch.is_exporting():
        return torch.onnx.is_in_onnx_export() or dispatch.current_choice().startswith("torch")
    return bool(is_tracing())


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    with _torch.as_numbers():
        return tuple(tensor.shape)


def wants_torchs_ops() -> bool:
    """Whether a patched layer should run its own method, since a tool would not know our ops."""
    is_watched = torch.compiler.is_compiling() or _torch.has_dispatch_modes()
    is_asked = is_watched and dispatch.current_choice().startswith("torch")
    return is_asked or need_torchs_ops() or _torch.is_beyond_functions()


def is_channels_last(tensor: Tensor) -> bool:
    """torch's own rule, by which slices keep their format and ambiguous tensors are contiguous."""
    least = tensor.stride(1)
    if least == 0:
        return False
    for dim in (1, *range(tensor.dim() - 1, 1, -1), 0):
        if tensor.shape[dim] == 0 or tensor.stride(dim) < least or (dim == 0 and least == tensor.stride(1)):
            return False
        least = tensor.stride(dim) * tensor.shape[dim]
    return True
