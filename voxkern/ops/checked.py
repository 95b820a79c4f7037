"""A cache of argument checks, since a network makes the same few calls again and again."""

import marshal
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]

from voxkern import _torch
from voxkern.distributed.shards import check_shards, is_sharded
from voxkern.ops import tracing
from voxkern.runtime import dispatch

_Result = TypeVar("_Result")

_MAX_CACHE_SIZE = 4096
_cache: dict[tuple[Any, ...], Any] = {}


def checked_once(
    check: Callable[..., _Result], operands: tuple[Tensor | None, ...], arguments: tuple[Any, ...]
) -> _Result:
    """Return `check(*operands, *arguments)`, cached. It may depend on the back end, but on no tensor data."""
    if torch.compiler.is_dynamo_compiling() and any(map(is_sharded, operands)):
        eager: _Result = _checked_eagerly(check, operands, arguments)
        return eager
    check_shards(*operands)
    if torch.compiler.is_compiling():
        return check(*operands, *arguments)
    if is_tracing():
        if operands:  # Otherwise the arguments include the input's shape, which may vary.
            tracing.pin_arguments(arguments)
        with _torch.as_numbers():
            return check(*operands, *arguments)
    key: Any
    try:
        layouts = [x is not None and (x.shape, x.stride(), x.dtype, x.device, x.layout) for x in operands]
        # marshal accepts lists and dicts, and distinguishes 1 from 1.0 and True.
        key = check, marshal.dumps(arguments, 2), dispatch.current_choice(), *layouts
        result: _Result | None = _cache.get(key)
    except (ValueError, TypeError, AttributeError, RuntimeError):  # symbolic sizes, or a non-tensor operand
        key = result = None
    if result is None:
        result = check(*operands, *arguments)
        if len(_cache) >= _MAX_CACHE_SIZE:
            _cache.clear()
        if key is not None and _is_plain(arguments):
            _cache[key] = result
    return result


# `check_shards` breaks the graph, and torch 2.11 cannot compile the rest of the function.
_checked_eagerly = _torch.never_compiled(checked_once)


def _is_plain(value: Any) -> bool:
    """Return whether marshal gives the value a safe key. It drops an array's dtype and shape."""
    if isinstance(value, (tuple, list, dict)):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, (int, str))
