"""Work that is fused into a convolution: a prologue on what it loads, and epilogues on what it stores.

Each is a `triton.jit` function with its arguments. It gets tiles in the accumulator's dtype, and indices that
broadcast against them and are always in range, so its loads need no mask. `add_bias` is an example. The
functions that make epilogues return none or one, so that a caller can splice them into a list.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.geometry.activation import Activation
from voxkern.kernels.activation import activate
from voxkern.kernels.indexing import Position, Spatial, decode, encode
from voxkern.kernels.strided import load_tile, store_tile


class Prologue(NamedTuple):
    """`function(tile, sample, channel, *arguments, *constants)` returns the input elements to multiply.

    It sees the cached frames too, and may see an element many times. Zero padding stays zero.
    """

    function: Any
    arguments: tuple[Any, ...] = ()  # Tensors, numbers and tuples. After a None, Triton 3.6 loses a constant.
    constants: tuple[Any, ...] = ()  # Numbers, strings and `Constant`s.


class Epilogue(NamedTuple):
    """`function(tile, place, *arguments, *constants)` returns the tile to store, or to hand to the next.

    `place` is a `Place`. Each element of the output is in exactly one tile in which it `exists`.
    """

    function: Any
    arguments: tuple[Any, ...] = ()  # These may also be None.
    constants: tuple[Any, ...] = ()


class Place(NamedTuple):
    """Where the elements of a tile are in the whole output."""

    sample: tl.tensor
    t: tl.tensor
    h: tl.tensor
    w: tl.tensor
    channel: tl.tensor
    exists: tl.tensor  # The other elements are not stored, and may hold anything.
    # The offset in fprop's output, and in any tensor with its layout. It is None in a pointwise scatter.
    offset: tl.tensor | None
    access: tl.constexpr


class FusedCall(NamedTuple):
    """A prologue or an epilogue, as a kernel takes it."""

    arguments: tuple[Any, ...] = ()
    function: Any = None  # It comes last, or Triton 3.6 loses the constants in `arguments`.


class Chain(NamedTuple):
    """A launch's epilogues. Along each axis, its element i is element `first + i * step` of the output."""

    calls: tuple[FusedCall, ...]
    length: tl.constexpr  # Triton 3.6 cannot take the `len` of a tuple that holds None, at any depth
    first: tl.tuple  # (t, h, w), encoded
    step: tl.tuple


def call_of(fused: Prologue | Epilogue) -> FusedCall:
    return FusedCall((*fused.arguments, *map(tl.constexpr, fused.constants)), fused.function)


def chain_of(epilogues: Sequence[Epilogue], phase: Sequence[slice] = ()) -> Chain:
    """Return the epilogues as a kernel argument, for a launch that writes the slices `phase`, or all."""
    first, step = zip(*[(axis.start, axis.step) for axis in phase] or [(0, 1)] * 3, strict=True)
    return Chain(tuple(map(call_of, epilogues)), tl.constexpr(len(epilogues)), encode(first), encode(step))


@triton.jit
def apply_epilogues(
    chain: Chain,
    tile: tl.tensor,
    at: Position,
    channel: tl.tensor,
    exists: tl.tensor,
    offset: tl.tensor | None,
    ACCESS: tl.constexpr,
) -> tl.tensor:
    first, step = Spatial(*decode(chain.first, channel.dtype)), Spatial(*decode(chain.step, channel.dtype))
    t, h, w = first.t + at.t * step.t, first.h + at.h * step.h, first.w + at.w * step.w
    for i in tl.static_range(chain.length):
        tile = chain.calls[i].function(
            tile, Place(at.sample, t, h, w, channel, exists, offset, ACCESS), *chain.calls[i].arguments
        )
    return tile


@triton.jit
def _normalise(
    tile: tl.tensor,
    sample: tl.tensor,
    channel: tl.tensor,
    coefficients: tl.tuple,
    CHANNELS: tl.constexpr,
    IS_HALF: tl.constexpr,
    NAME: tl.constexpr,
    SLOPE: tl.constexpr,
) -> tl.tensor:
    mean, scale, shift = [tl.load(vector + (sample * CHANNELS + channel)) for vector in coefficients]
    # Folding the mean into the shift saves an instruction, and loses only digits that half precision lacks.
    normed = tile * scale + (shift - mean * scale) if IS_HALF else (tile - mean) * scale + shift
    return activate(normed, NAME, SLOPE)


def normalise(coefficients: torch.Tensor, activation: Activation, dtype: torch.dtype) -> Prologue:
    """Return a norm's prologue for a `dtype` input, from contiguous means, scales and shifts [3, N, C]."""
    constants = coefficients.shape[2], dtype.itemsize == 2, *activation
    return Prologue(_normalise, (coefficients.unbind(),), constants)


@triton.jit
def _add_bias(tile: tl.tensor, place: Place, bias: tl.tensor) -> tl.tensor:
    return tile + tl.load(bias + place.channel).to(tile.dtype)


def add_bias(bias: torch.Tensor | None) -> tuple[Epilogue, ...]:
    """Add a contiguous bias."""
    return () if bias is None else (Epilogue(_add_bias, (bias,)),)


@triton.jit
def _scale_and_offset(tile: tl.tensor, place: Place, scale: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return tile * tl.load(scale + place.channel) + tl.load(offset + place.channel)


def scale_and_offset(affine: torch.Tensor | None) -> tuple[Epilogue, ...]:
    """Scale and offset each channel. `affine` is a contiguous [2, C], in the accumulator's dtype."""
    return () if affine is None else (Epilogue(_scale_and_offset, affine.unbind()),)


@triton.jit
def _add_residual(tile: tl.tensor, place: Place, residual: tl.tensor) -> tl.tensor:
    return tile + load_tile(residual, place.offset, place.exists, place.access).to(tile.dtype)


def add_residual(residual: torch.Tensor | None) -> tuple[Epilogue, ...]:
    """Add a residual, which must have the output's strides and alignment."""
    return () if residual is None else (Epilogue(_add_residual, (residual,)),)


@triton.jit
def _keep_sums(tile: tl.tensor, place: Place, sums: tl.tensor) -> tl.tensor:
    store_tile(sums, place.offset, tile, place.exists, place.access)
    return tile


def keep_sums(sums: torch.Tensor | None) -> tuple[Epilogue, ...]:
    """Store the sums so far, in a tensor with the output's strides and alignment."""
    return () if sums is None else (Epilogue(_keep_sums, (sums,)),)


@triton.jit
def _activate(tile: tl.tensor, place: Place, NAME: tl.constexpr, SLOPE: tl.constexpr) -> tl.tensor:
    return activate(tile, NAME, SLOPE)


def apply_activation(activation: Activation) -> tuple[Epilogue, ...]:
    return () if activation.name == "none" else (Epilogue(_activate, constants=tuple(activation)),)
