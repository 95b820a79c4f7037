"""The initialisers that the SimNets modules take."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.parameter import UninitializedParameter

from voxkern._errors import ArgumentError
from voxkern.geometry import arguments
from voxkern.portable.formats import accumulator_dtype

Initializer: TypeAlias = str | float | Callable[[Tensor], object]

_NAMES = ("dirichlet", "random_normal", "ones", "zeros")
_NORMAL_DEVIATION = 0.05  # Keras's


def check_initializer(name: str, initializer: Initializer) -> Initializer:
    if isinstance(initializer, int | float):
        if math.isnan(arguments.number(name, initializer)):
            raise ArgumentError(f"{name} must not be nan")
    elif not (callable(initializer) or (isinstance(initializer, str) and initializer in _NAMES)):
        raise ArgumentError(
            f"{name} must be one of {_NAMES}, a number, or a function that fills a tensor, "
            f"but got {initializer!r}"
        )
    return initializer


@torch.no_grad()
def fill(
    parameter: Tensor, initializer: Initializer, shape: Sequence[int] = (), alpha: float = 1.0, first: int = 1
) -> None:
    """Initialise a parameter. A lazy one gets `shape` once its values exist. Blocks start at axis `first`."""
    is_lazy = isinstance(parameter, UninitializedParameter)
    shape = shape if is_lazy else parameter.shape
    values = torch.zeros(shape, dtype=parameter.dtype, device=parameter.device)
    if callable(initializer):
        returned = initializer(values)
        if returned is not None and returned is not values:
            values.copy_(torch.as_tensor(returned))
    elif initializer == "dirichlet":
        if not values.is_meta:  # torch 2.11 has no meta Gamma.
            values = _log_dirichlet(values, alpha, first)
    elif initializer == "random_normal":
        values.normal_(std=_NORMAL_DEVIATION)
    else:
        value = float(initializer == "ones" if isinstance(initializer, str) else initializer)
        arguments.check_fits("the initializer", value, values.dtype)
        values.fill_(value)
    if isinstance(parameter, UninitializedParameter):
        parameter.materialize(values.shape)
    parameter.copy_(values)


def _log_dirichlet(like: Tensor, alpha: float, first: int) -> Tensor:
    dtype = accumulator_dtype(like.dtype)
    arguments.check_fits("dirichlet_alpha or its inverse", max(alpha, 1 / alpha), dtype)
    # Gamma(a) is Gamma(a + 1) * U^(1 / a). In log space that cannot underflow, however small a is.
    shapes = torch.full(like.shape, alpha + 1.0, dtype=dtype, device=like.device)
    logs = torch.distributions.Gamma(shapes, 1.0, validate_args=False).sample().log()
    logs -= torch.empty_like(logs).exponential_() / alpha
    return logs.flatten(first).log_softmax(-1).view(like.shape)
