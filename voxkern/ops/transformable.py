"""The ops as `autograd.Function`s, for `torch.func` and forward-mode AD.

Import this only when it is needed: `allow_in_graph` loads the compiler, and with it Triton.
"""

from typing import Any

import torch

from voxkern import _torch
from voxkern.ops.op import OPS, Op


class _Rest:
    """An op and its non-tensor arguments. `torch.func` would flatten them if they were a tuple."""

    def __init__(self, op: Op, arguments: tuple[Any, ...]) -> None:
        self.op, self.arguments = op, arguments


class _Function(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Any:
        *operands, rest = inputs
        return rest.op.overload(*operands, *rest.arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        *operands, rest = inputs
        ctx.op = rest.op
        rest.op.save(ctx, (*operands, *rest.arguments), output)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return ctx.op.vjp(ctx, *gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return ctx.op.jvp(ctx, *tangents)


# Left to trace this itself, torch.compile inlines `forward` alone, and every tangent becomes zero.
@torch.compiler.allow_in_graph
def call_transformed(name: str, *arguments: Any) -> Any:
    # torch calls a Function's `jvp` with forward-mode AD off, so the outer tangents would all be zero.
    if _torch.forward_mode_depth() > 1:
        raise NotImplementedError(
            "voxkern cannot nest forward-mode derivatives: use reverse mode (jacrev, grad) for all but one"
        )
    op = OPS[name]
    tensors = len(op.operands)
    return _Function.apply(*arguments[:tensors], _Rest(op, arguments[tensors:]))
