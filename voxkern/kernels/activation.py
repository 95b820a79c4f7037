"""Activations and their derivatives, of tiles in the accumulator's dtype. NaNs go where torch's do.

`NAME` is an `Activation`'s. `slope` is a constant, or a PReLU's slopes, which broadcast against the tile.
"""

import math

import triton
import triton.language as tl

_ROOT_HALF = tl.constexpr(math.sqrt(0.5))
_NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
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
    """`gradient` times the derivative at `x`."""
    if NAME == "relu":
        gradient = tl.where(x <= 0, 0, gradient)
    elif NAME == "leaky_relu" or NAME == "prelu":
        gradient = tl.where(x > 0, gradient, gradient * slope)
    elif NAME != "none":
        gate = _gate(x, NAME)
        if NAME == "gelu":
            rise = _NORMAL_PEAK * tl.exp(-0.5 * x * x)
        elif NAME == "gelu_tanh":
            # The gate at -x is 1 - gate without its cancellation, which the cubic would magnify.
            rise = gate * _gate(-x, NAME) * (_LINEAR + 3 * _CUBIC * x * x)
        else:
            rise = gate * (1 - gate)
        gradient *= gate + x * rise
    return gradient


@triton.jit
def _gate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """What a smooth activation multiplies `x` by."""
    if NAME == "gelu":
        gate = 0.5 + 0.5 * tl.erf(x * _ROOT_HALF)
    elif NAME == "gelu_tanh":
        gate = tl.sigmoid(x * (_LINEAR + _CUBIC * x * x))
    else:
        gate = tl.sigmoid(x)
    return gate
