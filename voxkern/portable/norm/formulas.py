"""A norm and its first derivatives in differentiable torch ops, so that autograd gives every higher order."""

from typing import NamedTuple

import torch
from torch import Tensor

from voxkern.geometry.norm import NormGeometry
from voxkern.portable.activation import activate, activation_gradient
from voxkern.portable.formats import accumulator_dtype


class NormOperands(NamedTuple):
    input: Tensor
    moments: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    slopes: Tensor | None  # a PReLU's weight: one value, or one per channel
    residual: Tensor | None


def inverse_deviation(variance: Tensor, geometry: NormGeometry) -> Tensor:
    return (variance.clamp(min=geometry.eps) if geometry.eps_is_floor else variance + geometry.eps).rsqrt()


def zero_below_floor(term: Tensor, variance: Tensor, geometry: NormGeometry) -> Tensor:
    """Drop a derivative's term that goes through the variance, where a floor makes the divisor constant."""
    return term.masked_fill(variance < geometry.eps, 0) if geometry.eps_is_floor else term


class Formulas:
    """A differentiable norm. Moments are recomputed unless they are fixed, so that autograd tracks them."""

    def __init__(self, operands: NormOperands, geometry: NormGeometry) -> None:
        self._operands, self._geometry = operands, geometry
        input, moments, weight, bias, _, residual = operands
        x = self._in_sets(input)
        if geometry.kind == "fixed" and moments is not None:
            self._mean, self._variance = moments.view(1, -1, 1, 2, *[1] * (input.dim() - 2)).unbind(3)
            x = x - self._mean
        else:
            if geometry.kind != "rms":
                self._mean = self._mean_of(x)
                x = x - self._mean
            self._variance = self._mean_of(x * x)
        self._scale = inverse_deviation(self._variance, geometry)
        self._normalised = (x * self._scale).flatten(1, 2)
        self._sum = self._plus(self._times(self._normalised, weight), bias)
        if residual is not None:
            self._sum = self._sum + residual

    def output(self) -> Tensor:
        input, slopes = self._operands.input, self._operands.slopes
        return activate(self._sum, self._geometry.activation, slopes).to(input.dtype)

    def moments(self) -> Tensor:
        if self._geometry.kind == "rms":
            return self._scale.detach().new_empty(0)
        return torch.stack([self._mean, self._variance], 2).flatten(2).detach()

    def gradients(self, grad_output: Tensor) -> list[Tensor | None]:
        """Return the gradients of the input, the weight, the bias, the slopes and the residual."""
        input, _, weight, bias, slopes, residual = self._operands
        grad_output, others = grad_output.to(self._sum.dtype), [0, *range(2, input.dim())]
        gradient = activation_gradient(grad_output, self._sum, self._geometry.activation, slopes)
        gradients: list[Tensor | None] = [None] * 5
        gradients[0] = self._through_statistics(self._times(gradient, weight)).to(input.dtype)
        if weight is not None:
            gradients[1] = (gradient * self._normalised).sum(others).to(weight.dtype)
        if bias is not None:
            gradients[2] = gradient.sum(others).to(bias.dtype)
        if slopes is not None:
            by_channel = (grad_output * self._negative_part()).sum(others)
            gradients[3] = by_channel.sum_to_size(slopes.shape).to(slopes.dtype)
        if residual is not None:
            gradients[4] = gradient.to(residual.dtype)
        return gradients

    def tangent(self, tangents: NormOperands) -> Tensor:
        input, _, weight, _, slopes, _ = self._operands
        tangent = torch.zeros_like(self._sum)
        if tangents.input is not None:
            tangent = self._times(self._through_statistics(tangents.input), weight)
        if tangents.weight is not None:
            tangent = tangent + self._times(self._normalised, tangents.weight)
        if tangents.residual is not None:
            tangent = tangent + tangents.residual
        tangent = self._plus(tangent, tangents.bias)
        tangent = activation_gradient(tangent, self._sum, self._geometry.activation, slopes)
        if tangents.slopes is not None:
            tangent = tangent + self._times(self._negative_part(), tangents.slopes)
        return tangent.to(input.dtype)

    def _through_statistics(self, change: Tensor) -> Tensor:
        """Multiply by the normalised input's Jacobian, which is symmetric and so serves both VJP and JVP."""
        change, normalised = self._in_sets(change), self._in_sets(self._normalised)
        if self._geometry.kind in ("group", "batch"):
            change = change - self._mean_of(change)
        if self._geometry.kind != "fixed":
            along = self._mean_of(change * normalised)
            change = change - normalised * zero_below_floor(along, self._variance, self._geometry)
        return (change * self._scale).reshape(self._sum.shape)

    def _negative_part(self) -> Tensor:
        return torch.where(self._sum > 0, 0, self._sum)

    def _in_sets(self, tensor: Tensor) -> Tensor:
        """Widen and reshape to (N, groups, channels per group, *size)."""
        groups, channels = self._geometry.groups, self._geometry.channels
        shape = [tensor.shape[0], groups, channels // groups, *tensor.shape[2:]]
        return tensor.to(accumulator_dtype(tensor.dtype)).reshape(shape)

    def _mean_of(self, sets: Tensor) -> Tensor:
        within = list(range(2, sets.dim()))
        return sets.mean({"group": within, "batch": [0, *within], "rms": [1]}[self._geometry.kind], True)

    def _times(self, tensor: Tensor, factors: Tensor | None) -> Tensor:
        return tensor if factors is None else tensor * factors.view(-1, *[1] * (tensor.dim() - 2))

    def _plus(self, tensor: Tensor, terms: Tensor | None) -> Tensor:
        return tensor if terms is None else tensor + terms.view(-1, *[1] * (tensor.dim() - 2))
