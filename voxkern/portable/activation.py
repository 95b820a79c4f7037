"""Activations and their derivatives in torch. `slopes` are a PReLU's: one, or one for each channel."""

import torch
from torch import Tensor
from torch.nn import functional

from voxkern.geometry.activation import Activation


def activate(
    x: Tensor, activation: Activation, slopes: Tensor | None = None, inplace: bool = False
) -> Tensor:
    """`inplace` allows it to overwrite `x`."""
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
    gradient: Tensor, x: Tensor, activation: Activation, slopes: Tensor | None = None
) -> Tensor:
    """`gradient` times the derivative at `x`. It can be differentiated in turn."""
    name, aten = activation.name, torch.ops.aten
    found: Tensor = gradient
    if slopes is not None:
        found = torch.where(x > 0, gradient, gradient * slopes.to(x.dtype).view(-1, *[1] * (x.dim() - 2)))
    elif name == "relu":
        found = aten.threshold_backward(gradient, x, 0)
    elif name == "leaky_relu":
        found = aten.leaky_relu_backward(gradient, x, activation.slope, False)
    elif name == "silu" and torch.is_grad_enabled():  # silu_backward has no derivative
        gate = x.sigmoid()
        found = gradient * gate * (1 + x * (1 - gate))
    elif name == "silu":
        found = aten.silu_backward(gradient, x)
    elif name != "none":
        found = aten.gelu_backward(gradient, x, approximate=_approximation(name))
    return found


def _approximation(name: str) -> str:
    return "tanh" if name == "gelu_tanh" else "none"
