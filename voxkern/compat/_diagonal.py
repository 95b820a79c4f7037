"""The band that Theano summed to turn a conv2d into a conv3d: band[r, k] = x[r + K - 1 - k, k]."""

import torch
from torch import Tensor

from voxkern._errors import ArgumentError
from voxkern.geometry import arguments
from voxkern.ops import tensors


def diagonal_subtensor(x: Tensor, i0: int, i1: int) -> Tensor:
    """Return the band whose element (r, k) on axes (`i0`, `i1`) is x[r + K - 1 - k, k], where K = x.size(i1).

    Axis `i0` shrinks by K - 1. The result is a view if `x.stride(i1) >= x.stride(i0)`. Otherwise it is a
    copy, since torch has no negative strides. The band of an expanded tensor is also a copy.
    """
    i0, i1, shape = _checked(x, i0, i1)
    if torch.compiler.is_compiling() or x.stride(i1) < x.stride(i0) or _may_overlap(x):
        return x.gather(i0, _rows(shape, i0, i1, x.device))
    strides = list(x.stride())
    strides[i1] -= strides[i0]
    return x.as_strided(shape, strides, x.storage_offset() + (shape[i1] - 1) * strides[i0])


def inc_diagonal_subtensor(x: Tensor, i0: int, i1: int, amt: Tensor | float) -> Tensor:
    """Return a copy of `x` with `amt`, which may broadcast, added to its `diagonal_subtensor`."""
    i0, i1, shape = _checked(x, i0, i1)
    if not isinstance(amt, (Tensor, int, float, complex)):
        raise TypeError(f"amt must be a Tensor or a number, but got {type(amt).__name__}")
    if type(amt) is int:
        arguments.integer("amt", amt)
    dtype = torch.result_type(x, amt)
    amount = torch.as_tensor(amt, dtype=dtype, device=x.device)
    if amount.dim() > x.dim() or any(
        size not in (1, wanted) for size, wanted in zip(amount.shape[::-1], shape[::-1], strict=False)
    ):
        raise ArgumentError(f"amt must broadcast to {tuple(shape)}, but has shape {tuple(amount.shape)}")
    return x.to(dtype).scatter_add(i0, _rows(shape, i0, i1, x.device), amount.expand(shape))


def _checked(x: Tensor, i0: int, i1: int) -> tuple[int, int, list[int]]:
    """Validate the arguments, and return the two axes as non-negative numbers and the band's shape."""
    tensors.check_is_dense("x", x)
    dims = arguments.integers("i0 and i1", (i0, i1))
    if any(not -x.dim() <= dim < x.dim() for dim in dims) or dims[0] % x.dim() == dims[1] % x.dim():
        raise ArgumentError(f"i0 and i1 must be two different axes of the {x.dim()} of x, but got {dims}")
    (i0, i1), shape = (dim % x.dim() for dim in dims), list(x.shape)
    if not 1 <= shape[i1] <= shape[i0]:
        raise ArgumentError(
            f"axis i1={i1} must be neither empty nor longer than axis i0={i0}, but x has shape {tuple(shape)}"
        )
    shape[i0] -= shape[i1] - 1
    return i0, i1, shape


def _may_overlap(x: Tensor) -> bool:
    """Whether elements may share an address. `as_strided` would split the gradient among those."""
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _rows(shape: list[int], i0: int, i1: int, device: torch.device) -> Tensor:
    """Return the index along `i0` of each element of the band."""
    r, k = (
        torch.arange(shape[dim], device=device).view(-1, *[1] * (len(shape) - 1 - dim)) for dim in (i0, i1)
    )
    return (r + (shape[i1] - 1) - k).expand(shape)
