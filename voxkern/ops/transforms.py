"""What derivative formulas need in order to serve both `register_autograd` and `transformable`."""

from typing import Any

import torch
from torch.autograd import forward_ad


def is_transformed() -> bool:
    """Under forward-mode AD, or one of `torch.func`'s transforms, which `register_autograd` cannot serve."""
    return bool(forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())


def keep(ctx: Any, *tensors: torch.Tensor | None) -> None:
    """For both modes. Under vmap they must be the same tensors."""
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def register_derivative(library: torch.library.Library, op: Any, save: Any, vjp: Any) -> None:
    """`vjp` gives the gradients of the op's first arguments, and the rest have none."""

    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        found = vjp(ctx, *cotangents)
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

    torch.library.register_autograd(op, backward, setup_context=save, lib=library)
