"""The norms and their activations, by their definitions."""

import math

import torch
from torch import Tensor

from voxkern.geometry.activation import Activation
from voxkern.geometry.norm import NormGeometry


def norm(
    input: Tensor,
    moments: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    slopes: Tensor | None,
    residual: Tensor | None,
    geometry: NormGeometry,
) -> Tensor:
    x = input.reshape(len(input), geometry.groups, -1)
    mean, variance = statistics(input, moments, geometry)
    variance = variance.clamp(min=geometry.eps) if geometry.eps_is_floor else variance + geometry.eps
    y = ((x - mean) / variance.sqrt()).reshape(input.shape).movedim(1, -1)
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    y = y if residual is None else y + residual.movedim(1, -1)
    return activate(y, geometry.activation, slopes).movedim(-1, 1)


def statistics(input: Tensor, moments: Tensor | None, geometry: NormGeometry) -> tuple[Tensor, Tensor]:
    """Return the mean and variance, which broadcast to (N, groups, rest). Only fixed `moments` are read."""
    x = input.reshape(len(input), geometry.groups, -1)
    if geometry.kind == "rms":
        return torch.zeros_like(x), x.square().mean(1, keepdim=True)
    if geometry.kind == "fixed" and moments is not None:
        return moments[..., :1], moments[..., 1:]
    axes = (0, 2) if geometry.kind == "batch" else (2,)
    mean = x.mean(axes, keepdim=True)
    return mean, (x - mean).square().mean(axes, keepdim=True)


def activate(x: Tensor, activation: Activation, slopes: Tensor | None = None) -> Tensor:
    if activation.name == "silu":
        return x / (1 + (-x).exp())
    if activation.name == "gelu":
        return x * (1 + (x / math.sqrt(2)).erf()) / 2
    if activation.name == "gelu_tanh":
        return x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2
    if activation.name == "none":
        return x
    return torch.where(x > 0, x, x * (activation.slope if slopes is None else slopes))
