"""The forward pass: the statistics, unless they are given, and then activation(sum). See `affine`."""

import torch
import triton
import triton.language as tl

from voxkern.geometry.norm import NormGeometry
from voxkern.kernels.activation import activate
from voxkern.kernels.norm.affine import (
    Vectors,
    constants_of,
    inverse_rms,
    load_affine,
    mean_square,
    summed,
    vectors_of,
)
from voxkern.kernels.norm.config import NormConfig
from voxkern.kernels.norm.moments import merge_partials, norm_moments_kernel
from voxkern.kernels.norm.tiles import Volume, Walk, as_volume, load, rows_at, store, take_span
from voxkern.portable.norm.formulas import NormOperands
from voxkern.runtime.plan import Plan


@triton.jit
def norm_kernel(
    input: Volume,
    residual: Volume | None,
    vectors: Vectors,
    output: Volume,
    NORM: tl.constexpr,
    sizes: tl.tuple,
    TILE: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    ACTIVATION: tl.constexpr = NORM.activation  # Triton 3.6 cannot pass on a bare string
    span, channel = take_span(sizes, TILE, first_program)
    affine = load_affine(vectors, span, channel, NORM, TILE)
    for step in range(span.steps):
        row = rows_at(span, step, TILE)
        x = load(input, span, row, channel, TILE)
        if NORM.is_rms:
            centred = x * inverse_rms(mean_square(x, input, span, row, TILE), span, row, NORM)
        else:
            centred = x - affine.mean
        found = summed(centred, affine, residual, span, row, channel, TILE)
        store(output, activate(found, ACTIVATION, affine.slope), span, row, channel, TILE)


def forward(
    plan: Plan,
    operands: NormOperands,
    output: torch.Tensor,
    pooled: torch.Tensor,
    geometry: NormGeometry,
    config: NormConfig,
) -> None:
    """Fill the output, and the pooled moments."""
    input, residual, result = (
        as_volume(plan, tensor) for tensor in (operands.input, operands.residual, output)
    )
    walk, constants = (
        Walk(plan, geometry, config, input, residual, result),
        constants_of(geometry, operands.slopes),
    )
    if not constants.is_rms:
        partials = operands.moments
        if partials is None:
            partials = walk.new_partials(3)
            walk.launch(norm_moments_kernel, input, partials)
        merge_partials(plan, partials, pooled)
    vectors = vectors_of(plan, operands, None if constants.is_rms else pooled)
    walk.launch(norm_kernel, input, residual, vectors, result, constants)


def measure(
    plan: Plan, input: torch.Tensor, moments: torch.Tensor, geometry: NormGeometry, config: NormConfig
) -> None:
    """The statistics pass alone."""
    volume = as_volume(plan, input)
    walk = Walk(plan, geometry, config, volume)
    partials = walk.new_partials(3)
    walk.launch(norm_moments_kernel, volume, partials)
    merge_partials(plan, partials, moments)
