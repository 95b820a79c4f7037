"""Forward-mode and second derivatives, taken by autograd of an op's composition from torch's ops.

`function` is that composition, and `names` are its operands, which `saved` holds. A backward op also saves
its `grad_output`, and which gradients are `wanted`. Only the operands that vary are differentiated, so that
an infinite derivative of another cannot spread.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

_Function: TypeAlias = Callable[..., Any]


def tangent(function: _Function, names: Sequence[str], saved: Any, tangents: Any) -> Any:
    """Compute a JVP by applying reverse mode twice, since forward mode cannot be nested."""
    varied = [name for name in names if getattr(tangents, name) is not None]
    results, pull_back = _linearised(function, names, vars(saved), varied)
    _, push_forward, *_ = torch.func.vjp(pull_back, results)
    return push_forward(tuple(getattr(tangents, name) for name in varied))[0]


def gradient_tangents(function: _Function, names: Sequence[str], saved: Any, tangents: Any) -> Any:
    backward = _backward(function, names, saved.wanted)
    results = iter(tangent(backward, ["grad_output", *names], saved, tangents))
    return tuple(next(results) if wanted else saved.grad_output.new_empty(0) for wanted in saved.wanted)


def second_gradients(
    function: _Function, names: Sequence[str], saved: Any, needs: Collection[str], gradients: Sequence[Any]
) -> dict[str, Any]:
    used = [wanted and grad is not None for wanted, grad in zip(saved.wanted, gradients, strict=True)]
    operands = ["grad_output", *names]
    varied = [name for name in operands if name in needs]
    _, pull_back = _linearised(_backward(function, names, used), operands, vars(saved), varied)
    return dict(zip(varied, pull_back(tuple(itertools.compress(gradients, used))), strict=True))


def _backward(function: _Function, names: Sequence[str], wanted: Sequence[bool]) -> _Function:
    def run(grad_output: Tensor, *operands: Tensor) -> Any:
        values, varied = dict(zip(names, operands, strict=True)), list(itertools.compress(names, wanted))
        return _linearised(function, names, values, varied)[1](grad_output)

    return run


def _linearised(
    function: _Function, names: Sequence[str], values: dict[str, Any], varied: Sequence[str]
) -> Any:
    def of_varied(*operands: Tensor) -> Any:
        given = values | dict(zip(varied, operands, strict=True))
        return function(*[given[name] for name in names])

    return torch.func.vjp(of_varied, *[values[name] for name in varied])
