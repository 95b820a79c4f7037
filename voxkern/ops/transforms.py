"""How an op gets its derivatives: from its own autograd kernel, or through `transformable`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_transformed() -> bool:
    """Under forward-mode AD, or one of `torch.func`'s transforms, which an autograd kernel cannot serve."""
    return bool(forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())


def is_eager_inference(*operands: Tensor | None) -> bool:
    return not (
        torch.compiler.is_compiling() or (torch.is_grad_enabled() and torch._C._any_requires_grad(*operands))
    )


def below_autograd(op: Any, *arguments: Any) -> Any:
    """Skips the op's autograd kernel, which saves a trip through Python."""
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


def keep(ctx: Any, *tensors: Tensor | None) -> None:
    """For both modes. Under vmap they must be the same tensors."""
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def register_derivative(library: torch.library.Library, op: Any, save: Any, vjp: Any) -> None:
    """The op's tensors come first, and `vjp` gives their gradients.

    `torch.library.register_autograd` would do, but it drops tangents silently, and it is slower.
    """
    tensors = sum("Tensor" in str(argument.type) for argument in op._schema.arguments)

    def redispatch(keyset: Any, arguments: tuple[Any, ...]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keyset & torch._C._after_autograd_keyset, *arguments)

    def forward(ctx: Any, *inputs: Any) -> Any:
        keyset, arguments = inputs[-1]
        output = redispatch(keyset, arguments)
        if save is not None:
            save(ctx, arguments, output)
        return output

    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        return *vjp(ctx, *cotangents), None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"voxkern_{op._opname}_", (torch.autograd.Function,), methods)

    def kernel(keyset: Any, *arguments: Any) -> Any:
        operands = arguments[:tensors]
        if forward_ad._current_level >= 0 and any(map(has_tangent, operands)):
            raise NotImplementedError(
                f"{op} has no forward-mode derivative where it is called directly, as an exported program "
                "does: differentiate the module itself, or use reverse mode"
            )
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*operands):
            return function.apply(*operands, (keyset, arguments))
        return redispatch(keyset, arguments)

    library.impl(op, kernel, "Autograd", with_keyset=True)


def has_tangent(tensor: Tensor | None) -> bool:
    return tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
