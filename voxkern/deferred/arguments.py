"""Splits a call's arguments into its tensors and a template of constants, and joins them again."""

import enum
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.node import map_aggregate

_CONSTANTS = {int, float, bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format}
_SEQUENCES = {tuple, list, torch.Size}
_OPERAND = b"operand"  # This stands for a tensor in a template. No deferred function takes bytes.


def template_of(arguments: Any, operands: list[Any]) -> Any:
    """Return the arguments with a mark for each that is no constant, and append those to `operands`."""
    members = []
    for argument in arguments:
        kind = type(argument)
        if kind in _CONSTANTS:
            members.append(argument)
        elif kind in _SEQUENCES:
            members.append(template_of(argument, operands))
        elif kind is slice:
            members.append(slice(*template_of((argument.start, argument.stop, argument.step), operands)))
        elif issubclass(kind, (np.generic, enum.Enum)):
            members.append(argument.item() if isinstance(argument, np.generic) else argument)
        else:
            operands.append(argument)
            members.append(_OPERAND)
    return members if type(arguments) is list else tuple(members)


def call_with(function: Any, template: Any, keywords: Any, *operands: Tensor) -> Any:
    """`template` is a pair, of the positional arguments and of the values of `keywords`."""
    remaining = iter(operands)
    args, values = map_aggregate(template, lambda member: next(remaining) if member is _OPERAND else member)
    return function(*args, **dict(zip(keywords, values, strict=True)))
