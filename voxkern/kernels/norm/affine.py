"""The value before the activation, which the forward pass computes and the backward pass recomputes.

z = centred * scale + shift + residual
centred = x - mean and scale = weight * rstd. In an RMS norm, centred = x / rms and scale = weight.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.geometry.norm import NormGeometry
from voxkern.kernels.constant import Constant
from voxkern.kernels.indexing import clamped
from voxkern.kernels.norm.tiles import FlatVolume, Split, load
from voxkern.portable.norm.formulas import NormOperands
from voxkern.runtime.plan import Plan


class NormConstants(Constant):
    is_rms: bool
    groups: int
    eps: float
    eps_is_floor: bool
    activation: str
    slope: float
    shares_slope: bool  # a PReLU with one slope for all channels


class Parameters(NamedTuple):
    """Per-set and per-channel vectors. Each is contiguous, or None."""

    moments: tl.tensor  # pooled
    weight: tl.tensor
    bias: tl.tensor
    slopes: tl.tensor


class Affine(NamedTuple):
    """The coefficients of a tile's channels, each [1, channels]."""

    mean: tl.tensor
    rstd: tl.tensor  # 1 / sqrt(variance + eps)
    scale: tl.tensor
    shift: tl.tensor
    slope: tl.tensor


def constants_of(geometry: NormGeometry, slopes: torch.Tensor | None) -> NormConstants:
    is_shared = slopes is not None and len(slopes) == 1
    eps = geometry.eps, geometry.eps_is_floor
    return NormConstants(geometry.kind == "rms", geometry.groups, *eps, *geometry.activation, is_shared)


def parameters_of(plan: Plan, operands: NormOperands, pooled: torch.Tensor | None) -> Parameters:
    return Parameters(*map(plan.contiguous, (pooled, operands.weight, operands.bias, operands.slopes)))


@triton.jit
def set_of(split: Split, channel: tl.tensor, NORM: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    group = clamped(channel, TILE.channels) // (TILE.channels // NORM.groups)
    return (split.sample * NORM.groups + group)[None, :]


@triton.jit
def load_affine(
    parameters: Parameters, split: Split, channel: tl.tensor, NORM: tl.constexpr, TILE: tl.constexpr
) -> Affine:
    column = clamped(channel, TILE.channels)[None, :]
    zeros = tl.zeros(column.shape, TILE.accumulator)
    mean, rstd, shift, slope = zeros, zeros + 1, zeros, zeros + NORM.slope
    if not NORM.is_rms:
        moments = parameters.moments + 2 * set_of(split, channel, NORM, TILE)
        mean, rstd = tl.load(moments), _rsqrt(tl.load(moments + 1) + NORM.eps)
    scale = rstd
    if parameters.weight is not None:
        scale *= tl.load(parameters.weight + column).to(TILE.accumulator)
    if parameters.bias is not None:
        shift = tl.load(parameters.bias + column).to(TILE.accumulator)
    if parameters.slopes is not None:
        slope = tl.load(parameters.slopes + (column * 0 if NORM.shares_slope else column)).to(
            TILE.accumulator
        )
    return Affine(mean, rstd, scale, shift, slope)


@triton.jit
def mean_square(
    x: tl.tensor, input: FlatVolume, split: Split, row: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Return each row's mean square. If the tile `x` does not hold every channel, load them all."""
    if TILE.columns >= TILE.channels:
        squares = x * x
    else:
        squares = tl.zeros_like(x)
        for first in range(0, TILE.channels, TILE.columns):
            other = load(input, split, row, first + tl.arange(0, TILE.columns), TILE)
            squares += other * other
    return tl.sum(squares, 1) * (1 / TILE.channels)


@triton.jit
def inverse_rms(mean_sq: tl.tensor, split: Split, row: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    """Return 1 / rms as [rows, 1], from each row's mean square."""
    if NORM.eps_is_floor:
        rstd = _rsqrt(tl.where(mean_sq < NORM.eps, NORM.eps, mean_sq))  # `maximum` would drop a NaN
    else:
        rstd = _rsqrt(mean_sq + NORM.eps)
    return tl.where(row < split.rows, rstd, 0)[:, None]  # If eps is 0, masked rows would be NaN.


@triton.jit
def pre_activation(
    centred: tl.tensor,
    affine: Affine,
    residual: FlatVolume | None,
    split: Split,
    row: tl.tensor,
    channel: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    z = centred * affine.scale + affine.shift
    if residual is not None:
        z += load(residual, split, row, channel, TILE)
    return z


@triton.jit
def _rsqrt(x: tl.tensor) -> tl.tensor:
    return 1 / tl.sqrt(x) if x.dtype == tl.float64 else tl.rsqrt(x)
