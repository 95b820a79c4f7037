"""What comes before the activation, which the forward pass computes and the backward pass repeats.

sum = centred * scale + shift + residual
centred = x - mean, and scale = weight / sqrt(variance + eps); in an RMS norm, x / rms and the weight
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.geometry.norm import NormGeometry
from voxkern.kernels.constant import Constant
from voxkern.kernels.indexing import clamped
from voxkern.kernels.norm.tiles import Span, Volume, load
from voxkern.portable.norm.formulas import NormOperands
from voxkern.runtime.plan import Plan


class Norm(Constant):
    is_rms: bool
    groups: int
    eps: float
    eps_is_floor: bool
    activation: str
    slope: float
    shares_slope: bool  # a PReLU has one for all channels


class Vectors(NamedTuple):
    """Contiguous, or None."""

    moments: tl.tensor  # pooled
    weight: tl.tensor
    bias: tl.tensor
    slopes: tl.tensor


class Affine(NamedTuple):
    """For a tile's channels, as [1, channels]."""

    mean: tl.tensor
    inverse: tl.tensor  # of the standard deviation
    scale: tl.tensor
    shift: tl.tensor
    slope: tl.tensor


def constants_of(geometry: NormGeometry, slopes: torch.Tensor | None) -> Norm:
    is_shared = slopes is not None and len(slopes) == 1
    eps = geometry.eps, geometry.eps_is_floor
    return Norm(geometry.kind == "rms", geometry.groups, *eps, *geometry.activation, is_shared)


def vectors_of(plan: Plan, operands: NormOperands, pooled: torch.Tensor | None) -> Vectors:
    given = pooled, operands.weight, operands.bias, operands.slopes
    return Vectors(*map(plan.contiguous, given))


@triton.jit
def set_of(span: Span, channel: tl.tensor, NORM: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    group = clamped(channel, TILE.channels) // (TILE.channels // NORM.groups)
    return (span.sample * NORM.groups + group)[None, :]


@triton.jit
def load_affine(
    vectors: Vectors, span: Span, channel: tl.tensor, NORM: tl.constexpr, TILE: tl.constexpr
) -> Affine:
    column = clamped(channel, TILE.channels)[None, :]
    zeros = tl.zeros(column.shape, TILE.accumulator)
    mean, inverse, shift, slope = zeros, zeros + 1, zeros, zeros + NORM.slope
    if not NORM.is_rms:
        moments = vectors.moments + 2 * set_of(span, channel, NORM, TILE)
        mean, inverse = tl.load(moments), _inverse_root(tl.load(moments + 1) + NORM.eps)
    scale = inverse
    if vectors.weight is not None:
        scale *= tl.load(vectors.weight + column).to(TILE.accumulator)
    if vectors.bias is not None:
        shift = tl.load(vectors.bias + column).to(TILE.accumulator)
    if vectors.slopes is not None:
        slope = tl.load(vectors.slopes + (column * 0 if NORM.shares_slope else column)).to(TILE.accumulator)
    return Affine(mean, inverse, scale, shift, slope)


@triton.jit
def mean_square(x: tl.tensor, input: Volume, span: Span, row: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """[rows]. Where the tile `x` lacks some channels, it reads them all."""
    if TILE.columns >= TILE.channels:
        squares = x * x
    else:
        squares = tl.zeros_like(x)
        for first in range(0, TILE.channels, TILE.columns):
            other = load(input, span, row, first + tl.arange(0, TILE.columns), TILE)
            squares += other * other
    return tl.sum(squares, 1) * (1 / TILE.channels)


@triton.jit
def inverse_rms(square: tl.tensor, span: Span, row: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    """[rows, 1], from each row's mean square."""
    if NORM.eps_is_floor:
        found = _inverse_root(tl.where(square < NORM.eps, NORM.eps, square))  # `maximum` would drop a NaN
    else:
        found = _inverse_root(square + NORM.eps)
    return tl.where(row < span.rows, found, 0)[:, None]  # with no eps, missing rows would be NaN


@triton.jit
def summed(
    centred: tl.tensor,
    affine: Affine,
    residual: Volume | None,
    span: Span,
    row: tl.tensor,
    channel: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    found = centred * affine.scale + affine.shift
    if residual is not None:
        found += load(residual, span, row, channel, TILE)
    return found


@triton.jit
def _inverse_root(x: tl.tensor) -> tl.tensor:
    return 1 / tl.sqrt(x) if x.dtype == tl.float64 else tl.rsqrt(x)
