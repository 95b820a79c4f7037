"""Tensor helpers that every op shares: argument checks, subclasses and memory formats."""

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
    """Return whether the operands are dense, real floats, and not wrappers such as DTensor."""
    for operand in operands:
        if operand is None:
            continue
        if type(operand) not in _torch.PLAIN_TENSORS and _torch.is_wrapper(operand):
            return False
        if operand.dtype not in _DTYPES or operand.layout != torch.strided or operand.is_nested:
            return False
    return True


def are_plain(*operands: Any) -> bool:
    """Return whether the kernels could take the operands, and no subclass or mode intercepts the call.

    `torch.compile` cannot trace a subclass's own call of torch's function, so there subclasses get our ops.
    """
    for operand in operands:
        if operand is None or type(operand) in _torch.PLAIN_TENSORS:
            continue
        if is_sharded(operands[0]):  # torch's own rules refuse most windows, or gather the volume
            check_shards(*operands)  # before a layer chooses its route by their shapes and strides
            return has_whole_channels(operands[0]) and operands[0].dtype in _DTYPES
        if not (torch.compiler.is_dynamo_compiling() and isinstance(operand, Tensor)):
            return False
    return kernels_could_take(*operands) and not _torch.has_function_modes()


def need_torchs_ops(*operands: Any) -> bool:
    """Return whether the call must be composed from torch's ops, for a subclass, an exporter or a tracer."""
    for x in operands:
        if type(x) not in _torch.PLAIN_TENSORS and isinstance(x, Tensor) and _torch.is_wrapper(x):
            return True
    if _torch.is_exporting():
        return torch.onnx.is_in_onnx_export() or dispatch.current_choice().startswith("torch")
    return bool(is_tracing())


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    with _torch.as_numbers():
        return tuple(tensor.shape)


def wants_torchs_ops() -> bool:
    """Return whether a patched layer should run its original method, for a tool that lacks our ops."""
    is_watched = torch.compiler.is_compiling() or _torch.has_dispatch_modes()
    is_asked = is_watched and dispatch.current_choice().startswith("torch")
    return is_asked or need_torchs_ops() or _torch.is_beyond_functions()


def is_channels_last(tensor: Tensor) -> bool:
    """Apply torch's rule, by which slices keep their format and ambiguous tensors count as contiguous."""
    bound = tensor.stride(1)
    if bound == 0:
        return False
    for dim in (1, *range(tensor.dim() - 1, 1, -1), 0):
        if tensor.shape[dim] == 0 or tensor.stride(dim) < bound or (dim == 0 and bound == tensor.stride(1)):
            return False
        bound = tensor.stride(dim) * tensor.shape[dim]
    return True
