"""`define`, which makes a `torch.library` op of one declaration.

A declaration is a NamedTuple of the op's arguments, tensors first. Their annotations give the schema, and a
field that is itself a NamedTuple stands for its own fields. Its methods are:

    fake()                       uninitialised results, with the strides of the real ones
    build(call)                  the results, as buffers of `call.plan`; the operands are that plan's too
    save(results)                by name, what the derivatives need
    vjp(saved, needs, *grads)    by name, the gradients; `needs` names the operands that want one
    jvp(saved, tangents)         the results' tangents, from the operands'
    vmap(mapped)                 optional: one call for all that is mapped, or None to loop
    flops(results)               optional
    composed()                   the results from torch's own functions; a backward op needs none

An op whose results are integers has no `save`, `vjp` or `jvp`.

The first field may be a list of tensors, whose gradients are named "field[0]" and so on. Such an op has only
reverse mode, so its caller composes the result from other ops under `torch.func` and for tracers.
"""

from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeAlias, TypeVar

import torch
from torch import Tensor

from voxkern import _torch
from voxkern.ops.composed import check_is_allowed
from voxkern.ops.op import OPS, Op, flattened
from voxkern.ops.runner import spread
from voxkern.ops.tensors import need_torchs_ops

_Fields = ParamSpec("_Fields")
_Results = TypeVar("_Results", covariant=True)

Saved: TypeAlias = dict[str, Any]
Gradients: TypeAlias = dict[str, Tensor | None]


class _Declaration(Protocol[_Results]):
    def fake(self) -> _Results: ...


def define(
    name: str,
    declaration: Callable[_Fields, _Declaration[_Results]],
    *,
    results: int = 1,
    extras: int = 0,
    float64_kernels: bool = False,
) -> Callable[_Fields, _Results]:
    """Register the op, and return a function that calls it with the declaration's fields, by position.

    After its `results` come `extras`, which have no derivative. Without `float64_kernels`, the "auto" back
    end leaves float64 to torch.
    """
    op = OPS[name] = Op(name, declaration, results, extras, float64_kernels)
    overload, are_groups, tensors = op.overload, op.are_groups, len(op.operands)
    composed, has_derivatives = getattr(declaration, "composed", None), op.has_derivatives

    def call(*fields: Any) -> Any:
        arguments = flattened(fields, are_groups)
        if composed and need_torchs_ops(*arguments[:tensors]):
            check_is_allowed()
            return composed(declaration(*fields))  # type: ignore[call-arg]
        if has_derivatives and _torch.is_transformed():
            from voxkern.ops.transformable import call_transformed

            return call_transformed(name, *arguments)
        if torch.compiler.is_compiling() or _torch.needs_gradient(*spread(arguments[:tensors])):
            return overload(*arguments)
        return _torch.below_autograd(overload, arguments)  # This skips the Python autograd kernel.

    return call  # type: ignore[return-value]
