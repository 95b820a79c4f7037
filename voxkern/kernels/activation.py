"""Activations and their derivatives, on tiles in the accumulator dtype. NaNs propagate as in torch.

`NAME` is an `Activation`'s name. `slope` is a constant, or PReLU slopes that broadcast against the tile.
"""

import math

import triton
import triton.language as tl

_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_INV_SQRT_2PI = tl.constexpr(1 / math.sqrt(2 * math.pi))
# GELU's (1 + tanh(u)) / 2 is sigmoid(2u), and 2u is x * (_LINEAR + _CUBIC * x^2).
_LINEAR = tl.constexpr(math.sqrt(8 / math.pi))
_CUBIC = tl.constexpr(0.044715 * math.sqrt(8 / math.pi))


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr, slope: tl.tensor) -> tl.tensor:
    if NAME == "relu":
        x = tl.where(x < 0, 0, x)
    elif NAME == "leaky_relu" or NAME == "prelu":
        x = tl.where(x > 0, x, x * slope)
    elif NAME != "none":
        x *= _gate(x, NAME)
    return x


@triton.jit
def activation_gradient(gradient: tl.tensor, x: tl.tensor, NAME: tl.constexpr, slope: tl.tensor) -> tl.tensor:
    """Return `gradient` times the activation's derivative at `x`."""
    if NAME == "relu":
        gradient = tl.where(x <= 0, 0, gradient)
    elif NAME == "leaky_relu" or NAME == "prelu":
        gradient = tl.where(x > 0, gradient, gradient * slope)
    elif NAME != "none":
        gate = _gate(x, NAME)
        if NAME == "gelu":
            d_gate = _INV_SQRT_2PI * tl.exp(-0.5 * x * x)
        elif NAME == "gelu_tanh":
            # gate(-x) equals 1 - gate(x), but avoids cancellation that the cubic would magnify.
            d_gate = gate * _gate(-x, NAME) * (_LINEAR + 3 * _CUBIC * x * x)
        else:
            d_gate = gate * (1 - gate)
        gradient *= gate + x * d_gate
    return gradient


@triton.jit
def _gate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """Return the factor by which a smooth activation (GELU or SiLU) multiplies `x`."""
    if NAME == "gelu":
        gate = 0.5 + 0.5 * tl.erf(x * _SQRT_HALF)
    elif NAME == "gelu_tanh":
        gate = tl.sigmoid(x * (_LINEAR + _CUBIC * x * x))
    else:
        gate = tl.sigmoid(x)
    return gate
