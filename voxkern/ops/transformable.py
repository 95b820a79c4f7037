"""The ops as `autograd.Function`s, for `torch.func` and forward-mode AD.

Import this only when it is needed: `allow_in_graph` loads the compiler, and with it Triton.
"""

from collections.abc import Callable
from typing import Any

import torch

from voxkern.ops import (
    causal_autograd,
    conv_autograd,
    conv_library,
    coords_autograd,
    coords_library,
    pool_autograd,
    pool_library,
    simnets_autograd,
    simnets_library,
)

_Formula = Callable[..., Any]


class _Opaque:
    """Arguments that `torch.func` must not flatten, as it would a list."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.arguments = arguments


def _transformable(op: _Formula, tensors: int, save: _Formula | None, vjp: _Formula, jvp: _Formula) -> Any:
    """The op's first arguments are its `tensors`. The formulas take and give derivatives of those alone."""

    class Function(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*inputs: Any) -> Any:
            return op(*inputs[:-1], *inputs[-1].arguments)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            if save is not None:
                save(ctx, (*inputs[:-1], *inputs[-1].arguments), output)
            # A jvp returns a tensor for every output, so it takes one for every input.
            ctx.set_materialize_grads(True)

        @staticmethod
        def backward(ctx: Any, *cotangents: Any) -> Any:
            return *vjp(ctx, *cotangents), None

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> Any:
            return jvp(ctx, *tangents[:-1])

    # Left to trace this itself, torch.compile inlines `forward` alone, and every tangent becomes zero.
    @torch.compiler.allow_in_graph
    def call(*arguments: Any) -> Any:
        _refuse_nested_jvp()
        return Function.apply(*arguments[:tensors], _Opaque(arguments[tensors:]))

    return call


def _refuse_nested_jvp() -> None:
    # torch calls a Function's `jvp` with forward-mode AD off, so the outer tangents would all be zero.
    functorch = torch._C._functorch
    levels = functorch.get_interpreter_stack() or []
    if sum(level.key() == functorch.TransformType.Jvp for level in levels) > 1:
        raise NotImplementedError(
            "voxkern cannot nest forward-mode derivatives: use reverse mode (jacrev, grad) for all but one"
        )


conv = _transformable(
    conv_library.forward_op, 3, conv_autograd.save_conv, conv_autograd.conv_vjp, conv_autograd.conv_jvp
)
conv_backward = _transformable(
    conv_library.backward_op,
    3,
    conv_autograd.save_backward,
    conv_autograd.backward_vjp,
    conv_autograd.backward_jvp,
)
continued_conv = _transformable(
    conv_library.continued_op, 4, causal_autograd.save, causal_autograd.vjp, causal_autograd.jvp
)
add_coords = _transformable(
    coords_library.add_op, 2, coords_autograd.save_add, coords_autograd.add_vjp, coords_autograd.add_jvp
)
coord_conv = _transformable(
    coords_library.conv_op, 4, coords_autograd.save_conv, coords_autograd.conv_vjp, coords_autograd.conv_jvp
)
coordinate_gradient = _transformable(
    coords_library.gradient_op,
    2,
    coords_autograd.save_gradient,
    coords_autograd.gradient_vjp,
    coords_autograd.gradient_jvp,
)
max_pool = _transformable(
    pool_library.max_op, 1, pool_autograd.save_max, pool_autograd.max_vjp, pool_autograd.max_jvp
)
max_pool_backward = _transformable(
    pool_library.max_backward_op,
    2,
    pool_autograd.save_max_backward,
    pool_autograd.max_backward_vjp,
    pool_autograd.max_backward_jvp,
)
avg_pool = _transformable(
    pool_library.avg_op, 1, pool_autograd.save_avg, pool_autograd.avg_vjp, pool_autograd.avg_jvp
)
avg_pool_backward = _transformable(
    pool_library.avg_backward_op,
    1,
    pool_autograd.save_avg_backward,
    pool_autograd.avg_backward_vjp,
    pool_autograd.avg_backward_jvp,
)
simnet = _transformable(
    simnets_library.forward_op, 3, simnets_autograd.save, simnets_autograd.vjp, simnets_autograd.refuse
)
simnet_backward = _transformable(
    simnets_library.backward_op, 9, None, simnets_autograd.refuse, simnets_autograd.refuse
)
