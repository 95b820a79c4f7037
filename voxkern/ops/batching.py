"""`torch.vmap` rules. Each makes one call where the mapped dim can join an axis of the op, and else loops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern.ops import conv_library, coords_library, pool_library, simnets_library

_Dims = Sequence[int | None]


def _leading(tensor: Tensor, dim: int | None, count: int) -> Tensor:
    return tensor.expand(count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _joined(tensor: Tensor | None, dim: int | None, count: int, axis: int) -> Tensor | None:
    """With the mapped dim as the outer part of `axis`."""
    return None if tensor is None else _leading(tensor, dim, count).movedim(0, axis).flatten(axis, axis + 1)


def _parted(tensor: Tensor, count: int, axis: int, size: int | None = None) -> tuple[Tensor, int | None]:
    """Undo `_joined`. A result that was not wanted has one dim and no elements, and is not mapped."""
    if tensor.dim() == 1 and tensor.shape[0] == 0:
        return tensor, None
    return tensor.unflatten(axis, (count, tensor.shape[axis] // count if size is None else size)), axis


def _by_sample(found: Tensor | Sequence[Tensor], count: int, batch: int) -> Any:
    """The results of a call in which the mapped dim joined the batch."""
    if isinstance(found, Tensor):
        return _parted(found, count, 0, batch)
    return tuple(zip(*(_parted(result, count, 0, batch) for result in found), strict=True))


def _batch_of(tensor: Tensor, dim: int | None) -> int:
    return tensor.shape[1 if dim == 0 else 0]


def _with_groups_times(count: int, rest: Sequence[Any]) -> conv_library.Settings:
    if count == 0:
        raise NotImplementedError("vmap over convolutions' weights or their gradients must not be empty")
    settings = conv_library.Settings(*rest)
    return settings._replace(groups=settings.groups * count)


def _convolve(op: Any, tensors: int, info: Any, dims: _Dims, *arguments: Any) -> tuple[Tensor, int | None]:
    """Inputs alone join the batch. With weights of their own, each becomes a group."""
    count, operands, rest = info.batch_size, list(arguments[:tensors]), arguments[tensors:]
    shares_weights = dims[1] is None and dims[2] is None
    for index, operand in enumerate(operands):
        is_data = index in (0, 3)
        if is_data or not shares_weights:
            operands[index] = _joined(operand, dims[index], count, int(is_data and not shares_weights))
    if shares_weights:
        return _parted(op(*operands, *rest), count, 0, _batch_of(arguments[0], dims[0]))
    return _parted(op(*operands, *_with_groups_times(count, rest)), count, 1)


def _conv_gradients(info: Any, dims: _Dims, *arguments: Any) -> Any:
    grad_output, input, weight, wanted, *rest = arguments
    count, size = info.batch_size, None
    if dims[2] is None and not (wanted[1] or wanted[2]):
        axis, size = 0, _batch_of(input, dims[1])
    else:
        axis, weight, rest = 1, _joined(weight, dims[2], count, 0), list(_with_groups_times(count, rest))
    data = _joined(grad_output, dims[0], count, axis), _joined(input, dims[1], count, axis)
    d_input, d_weight, d_bias = conv_library.backward_op(*data, weight, wanted, *rest)
    parted = _parted(d_input, count, axis, size), _parted(d_weight, count, 0), _parted(d_bias, count, 0)
    return tuple(zip(*parted, strict=True))


def _pool(op: Any, tensors: int, info: Any, dims: _Dims, *arguments: Any) -> Any:
    count, batch, rest = info.batch_size, _batch_of(arguments[0], dims[0]), list(arguments[tensors:])
    if op in (pool_library.max_backward_op, pool_library.avg_backward_op):
        rest[0] = [count * batch, *rest[0][1:]]  # the input's shape
    found = op(*(_joined(arguments[index], dims[index], count, 0) for index in range(tensors)), *rest)
    return _by_sample(found, count, batch)


def _coords(op: Any, tensors: int, info: Any, dims: _Dims, *arguments: Any) -> Any:
    """The input comes first and the extent last, with any parameters between them."""
    input, *parameters, extent = arguments[:tensors]
    if any(dim is not None for dim in dims[1 : tensors - 1]):
        return _looped(op, tensors, info, dims, *arguments)
    count, batch, extent_dim = info.batch_size, _batch_of(input, dims[0]), dims[tensors - 1]
    if extent is not None and (extent_dim is not None or extent.shape[0] != 1):
        extent = _leading(extent, extent_dim, count).expand(count, batch, -1, -1).flatten(0, 1)
    found = op(_joined(input, dims[0], count, 0), *parameters, extent, *arguments[tensors:])
    return _by_sample(found, count, batch)


def _coordinate_gradient(op: Any, tensors: int, info: Any, dims: _Dims, *arguments: Any) -> Any:
    """Each filter's is apart from the others'."""
    if dims[1] is not None or info.batch_size == 0:
        return _looped(op, tensors, info, dims, *arguments)
    return _parted(op(_joined(arguments[0], dims[0], info.batch_size, 1), *arguments[1:]), info.batch_size, 0)


def _simnet(op: Any, tensors: int, info: Any, dims: _Dims, *arguments: Any) -> Any:
    """Statistics are in a back end's own order, so a call that keeps any cannot be parted by sample."""
    if dims[1] is not None or dims[2] is not None or simnets_library.Settings(*arguments[3:]).planes:
        return _looped(op, tensors, info, dims, *arguments)
    count, batch = info.batch_size, _batch_of(arguments[0], dims[0])
    return _by_sample(op(_joined(arguments[0], dims[0], count, 0), *arguments[1:]), count, batch)


def _looped(op: Any, tensors: int, info: Any, dims: _Dims, *arguments: Any) -> Any:
    """As torch would, but for its warning that a rule is missing."""
    if info.batch_size == 0:
        raise NotImplementedError(f"vmap must not be empty where it calls {op} in a loop")
    operands = list(zip(arguments[:tensors], dims, strict=False))
    found = [
        op(*(one if dim is None else one.select(dim, at) for one, dim in operands), *arguments[tensors:])
        for at in range(info.batch_size)
    ]
    if isinstance(found[0], Tensor):
        return torch.stack(found), 0
    return tuple(map(torch.stack, zip(*found, strict=True))), (0,) * len(found[0])


def _register(op: Any, rule: Any, tensors: int) -> None:
    torch.library.register_vmap(
        op, lambda *arguments: rule(op, tensors, *arguments), lib=conv_library.library
    )


_register(conv_library.forward_op, _convolve, 3)
_register(conv_library.continued_op, _convolve, 4)
_register(pool_library.max_op, _pool, 1)
_register(pool_library.max_backward_op, _pool, 2)
_register(pool_library.avg_op, _pool, 1)
_register(pool_library.avg_backward_op, _pool, 1)
_register(coords_library.add_op, _coords, 2)
_register(coords_library.conv_op, _coords, 4)
_register(coords_library.gradient_op, _coordinate_gradient, 2)
_register(simnets_library.forward_op, _simnet, 3)
_register(simnets_library.backward_op, _looped, 9)
torch.library.register_vmap(conv_library.backward_op, _conv_gradients, lib=conv_library.library)
