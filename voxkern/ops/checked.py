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

_Found = TypeVar("_Found")

_MOST_ENTRIES = 4096
_found: dict[tuple[Any, ...], Any] = {}


def checked_once(
    check: Callable[..., _Found], operands: tuple[Tensor | None, ...], arguments: tuple[Any, ...]
) -> _Found:
    """`check(*operands, *arguments)`, which may depend on the back end but not on the operands' values."""
    if torch.compiler.is_dynamo_compiling() and any(map(is_sharded, operands)):
        eager: _Found = _checked_eagerly(check, operands, arguments)
        return eager
    check_shards(*operands)
    if torch.compiler.is_compiling():
        return check(*operands, *arguments)
    if is_tracing():
        if operands:  # otherwise the arguments include the input's shape, which may vary
            tracing.pin_arguments(arguments)
        with _torch.as_numbers():
            return check(*operands, *arguments)
    key: Any
    try:
        # marshal takes lists and dicts, and tells 1 from 1.0 and True.
        key = (
            check,
            marshal.dumps(arguments, 2),
            dispatch.current_choice(),
            *[
                one is not None and (one.shape, one.stride(), one.dtype, one.device, one.layout)
                for one in operands
            ],
        )
        found: _Found | None = _found.get(key)
    except (ValueError, TypeError, AttributeError, RuntimeError):  # such as symbolic sizes, or no tensor
        key = found = None
    if found is None:
        found = check(*operands, *arguments)
        if len(_found) >= _MOST_ENTRIES:
            _found.clear()
        if key is not None and _is_plain(arguments):
            _found[key] = found
    return found


# `check_shards` breaks the graph, and torch 2.11 cannot compile the rest of the function.
_checked_eagerly = _torch.never_compiled(checked_once)


def _is_plain(value: Any) -> bool:
    """marshal writes an array's bytes without its dtype or its shape."""
    if isinstance(value, (tuple, list, dict)):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, (int, str))
