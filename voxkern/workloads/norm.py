"""The workload of a norm, activation and residual, with its voxkern, torch and reference implementations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from voxkern.geometry.activation import Activation
from voxkern.geometry.norm import NormGeometry
from voxkern.ops import norm as ops
from voxkern.portable.activation import activate
from voxkern.portable.formats import accumulator_dtype
from voxkern.portable.norm.formulas import NormOperands
from voxkern.reference import norm as reference
from voxkern.workloads.layer import BaseLayer

_KINDS = {"instance_norm": "group", "group_norm": "group", "batch_norm": "batch", "channel_rms_norm": "rms"}
_EPS, _SLOPE = 1e-5, 0.01
_TANH_GELU = torch.nn.GELU("tanh")
_WIDEST_VECTOR, _SMALL_ELEMENTS = 8, 2**13
_RUNNING: dict[tuple[int, torch.dtype, torch.device], Tensor] = {}


def _running(input: Tensor, dtype: torch.dtype) -> Tensor:
    """Return means and variances that every dtype holds exactly, cached so that no timed call makes them."""
    if (key := (input.shape[1], dtype, input.device)) not in _RUNNING:
        values = torch.arange(2 * key[0], device=input.device) % 7 / 16 + 0.5625
        _RUNNING[key] = values.view(2, -1).to(dtype)
    return _RUNNING[key]


@dataclass(frozen=True)
class NormLayer(BaseLayer):
    """A norm whose operands are the input, the weight, the bias, and any PReLU slopes and residual."""

    op: str
    input: tuple[int, ...]
    activation: str = "none"  # an `Activation`'s name
    residual: bool = False
    num_groups: int = 1  # for a group norm
    training: bool = True  # If false, a batch norm uses running statistics.
    num_slopes: int = 1  # for a PReLU

    @property
    def geometry(self) -> NormGeometry:
        groups = self.num_groups if self.op == "group_norm" else self.input[1]
        activation = Activation(self.activation, _SLOPE * (self.activation == "leaky_relu"))
        kind = _KINDS[self.op] if self.training else "fixed"
        return NormGeometry(self.input, kind, groups, _EPS, activation)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes of the operands and the output gradient."""
        slopes = [(self.num_slopes,)] * (self.activation == "prelu")
        return self.input, self.input[1:2], self.input[1:2], *slopes, *[self.input] * (1 + self.residual)

    @property
    def results(self) -> list[str]:
        leaves = ["input", "weight", "bias", *["slopes"] * (self.activation == "prelu")]
        return ["output", *(f"{leaf} gradient" for leaf in leaves + ["residual"] * self.residual)]

    def reduced(self) -> Self:
        """Return a layer of a few tiles with the same channel alignment, and so the same algorithm."""
        batch, channels, positions = *self.input[:2], self.geometry.positions
        vectors = max(_SMALL_ELEMENTS // channels // _WIDEST_VECTOR, 1) + 1
        positions = min(positions, vectors * _WIDEST_VECTOR + positions % _WIDEST_VECTOR)
        return replace(self, input=(min(batch, 2), channels, 1, 1, positions))

    def named(self, operands: Sequence[Tensor]) -> NormOperands:
        input, weight, bias, *rest = operands
        moments = None if self.training else _running(input, accumulator_dtype(input.dtype)).T[None]
        slopes = rest[0] if self.activation == "prelu" else None
        return NormOperands(input, moments, weight, bias, slopes, rest[-1] if self.residual else None)

    def in_voxkern(self, *operands: Tensor) -> Tensor:
        named = self.named(operands)
        activation: Any = {"none": None, "gelu_tanh": _TANH_GELU}.get(self.activation, self.activation)
        if named.slopes is not None:
            # Skip `__init__`, since making its weight would cost a timed call more than a launch does.
            activation = object.__new__(torch.nn.PReLU)
            vars(activation)["weight"] = named.slopes
        return self._norm(ops, named, activation=activation, residual=named.residual)

    def in_torch(self, *operands: Tensor) -> Tensor:
        """Compute the layer as a model's code would, with the residual and the activation in place."""
        named = self.named(operands)
        if self.op == "channel_rms_norm":
            last = named.input.movedim(1, -1)
            output = functional.rms_norm(last, last.shape[-1:], named.weight, _EPS) + operands[2]
            output = output.movedim(-1, 1)
        else:
            output = self._norm(functional, named)
        # Mutating a view costs autograd a copy, and torch's instance norm returns a view.
        inplace = self.op in ("batch_norm", "group_norm") or not output.requires_grad
        if named.residual is not None:
            output, inplace = output.add_(named.residual) if inplace else output + named.residual, True
        inplace &= self.geometry.activation.keeps_sign or not output.requires_grad
        return activate(output, self.geometry.activation, named.slopes, inplace)

    def in_reference(self, *operands: Tensor) -> Tensor:
        return reference.norm(*self.named(operands), self.geometry)

    def in_magnitudes(self, *operands: Tensor) -> Tensor:
        """Given the operands' absolute values, sum the magnitudes of each result's terms."""
        input, moments, _, _, slopes, residual = self.named(operands)
        mean, variance = reference.statistics(input.detach(), moments, self.geometry)
        sets = (input.reshape(len(input), self.geometry.groups, -1) + mean) / (variance + _EPS).sqrt()
        output = (sets.view_as(input).movedim(1, -1) * operands[1] + operands[2]).movedim(-1, 1)
        output = output if residual is None else output + residual
        return output if slopes is None else output * (1 + slopes.view(-1, *[1] * (input.dim() - 2)))

    def in_peer(self, *operands: Tensor) -> Tensor:
        """Compute torch's result in float32 and round it once. The bound takes torch's error from this."""
        dtype = operands[0].dtype
        return self.in_torch(*(operand.to(accumulator_dtype(dtype)) for operand in operands)).to(dtype)

    def _norm(self, module: Any, named: NormOperands, **keywords: Any) -> Tensor:
        positional: Any = [self.num_groups] if self.op == "group_norm" else []
        if self.op == "batch_norm":
            keywords["training"] = self.training
            positional = [None, None] if self.training else _running(named.input, named.input.dtype).unbind()
        affine = {"weight": named.weight, "bias": named.bias, "eps": _EPS}
        output: Tensor = getattr(module, self.op)(named.input, *positional, **affine, **keywords)
        return output


@dataclass(frozen=True)
class FlooredRmsLayer(NormLayer):
    """`F.normalize`, as the compile back end runs it. Half of its random vectors are below the floor."""

    @property
    def geometry(self) -> NormGeometry:
        return super().geometry._replace(eps=1.0, eps_is_floor=True)

    def in_voxkern(self, *operands: Tensor) -> Tensor:
        input, weight, bias = operands
        return ops.norm("rms", input, weight, bias, self.geometry.eps, None, None, eps_is_floor=True)

    def in_torch(self, *operands: Tensor) -> Tensor:
        input, weight, bias = operands
        root = self.input[1] ** 0.5
        output: Tensor = functional.normalize(input.movedim(1, -1), dim=-1, eps=root) * root * weight + bias
        return output.movedim(-1, 1)
