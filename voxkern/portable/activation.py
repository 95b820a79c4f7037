"""Activations and their derivatives in torch. `slopes` is a PReLU's weight: one value, or one per channel."""

import torch
from torch import Tensor
from torch.nn import functional

from voxkern.geometry.activation import Activation


def activate(
    x: Tensor, activation: Activation, slopes: Tensor | None = None, inplace: bool = False
) -> Tensor:
    """Apply the activation. With `inplace`, it may overwrite `x`."""
    name = activation.name
    if slopes is not None:
        return functional.prelu(x, slopes.to(x.dtype))
    if name == "relu":
        return functional.relu(x, inplace)
    if name == "leaky_relu":
        return functional.leaky_relu(x, activation.slope, inplace)
    if name == "silu":
        return functional.silu(x, inplace)
    return x if name == "none" else functional.gelu(x, approximate=_approximation(name))


def activation_gradient(
    gradient: Tensor,
    x: Tensor,
    activation: Activation,
    slopes: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Multiply `gradient` by the derivative at `x`. The result is differentiable unless `out` is given."""
    name, aten = activation.name, torch.ops.aten
    into = {} if out is None else {"grad_input": out}
    result: Tensor = gradient
    if slopes is not None:
        above = aten.threshold_backward(gradient, x, 0)  # `where` takes ten times as long on a CPU
        factors = slopes.to(x.dtype).view(-1, *[1] * (x.dim() - 2))
        result = torch.addcmul(above, torch.sub(gradient, above, out=out), factors, out=out)
    elif name == "relu":
        result = aten.threshold_backward(gradient, x, 0, **into)
    elif name == "leaky_relu":
        result = aten.leaky_relu_backward(gradient, x, activation.slope, False, **into)
    elif name == "silu" and out is None and torch.is_grad_enabled():  # silu_backward has no derivative
        gate = x.sigmoid()
        result = gradient * gate * (1 + x * (1 - gate))
    elif name == "silu":
        result = aten.silu_backward(gradient, x, **into)
    elif name != "none":
        result = aten.gelu_backward(gradient, x, approximate=_approximation(name), **into)
    return result


def _approximation(name: str) -> str:
    return "tanh" if name == "gelu_tanh" else "none"
