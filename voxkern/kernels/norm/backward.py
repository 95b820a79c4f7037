"""The backward pass. With g the gradient before the activation, and n the normalised input:

    dx = (weight * g - mean(weight * g) - n * mean(weight * g * n)) / deviation, with means over a set
    dweight = sum(g * n), dbias = sum(g), dslopes = sum(dy * min(sum, 0)), dresidual = g

One kernel runs twice: for the sums, and then for dx. It runs once where dx needs no sum over positions: fixed
statistics have neither mean, and an RMS norm has only the second, across its tile.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.geometry.norm import NormGeometry
from voxkern.kernels.activation import activation_gradient
from voxkern.kernels.norm.affine import (
    Affine,
    Vectors,
    constants_of,
    inverse_rms,
    load_affine,
    mean_square,
    set_of,
    summed,
    vectors_of,
)
from voxkern.kernels.norm.config import NormConfig
from voxkern.kernels.norm.moments import merge_partials
from voxkern.kernels.norm.sets import add_up
from voxkern.kernels.norm.tiles import (
    Span,
    Volume,
    Walk,
    as_volume,
    load,
    rows_at,
    store,
    store_partials,
    take_span,
    zero_tile,
)
from voxkern.portable.norm.formulas import NormOperands
from voxkern.runtime.plan import Plan


class Sources(NamedTuple):
    grad_output: Volume | None
    input: Volume | None
    residual: Volume | None


@triton.jit
def norm_gradient_kernel(
    sources: Sources,
    vectors: Vectors,
    totals: tl.tuple | None,
    grad_input: Volume | None,
    grad_residual: Volume | None,
    partials: tl.tensor | None,
    NORM: tl.constexpr,
    sizes: tl.tuple,
    TILE: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """`totals` are each set's sums of weight * g and weight * g * n. Of the results, it fills those given."""
    span, channel = take_span(sizes, TILE, first_program)
    affine = load_affine(vectors, span, channel, NORM, TILE)
    if totals is not None:
        share = affine.inverse / (span.rows * (TILE.channels // NORM.groups)).to(TILE.accumulator)
        level = tl.load(totals[0] + set_of(span, channel, NORM, TILE)) * share
        tilt = tl.load(totals[1] + set_of(span, channel, NORM, TILE)) * share * affine.inverse
    of_bias = zero_tile(TILE)
    of_weight, of_slopes = of_bias, of_bias
    for step in range(span.steps):
        row = rows_at(span, step, TILE)
        x = load(sources.input, span, row, channel, TILE)
        if NORM.is_rms:
            square = mean_square(x, sources.input, span, row, TILE)
            inverse = inverse_rms(square, span, row, NORM)
            centred = x * inverse
        else:
            centred = x - affine.mean
        gradient, by_slope = _before_activation(centred, affine, sources, span, row, channel, NORM, TILE)
        of_bias += gradient
        of_weight += gradient * centred
        of_slopes += by_slope
        if grad_residual is not None:
            store(grad_residual, gradient, span, row, channel, TILE)
        if grad_input is not None:
            found = gradient * affine.scale
            if totals is not None:
                found -= level + centred * tilt
            if NORM.is_rms:
                along = _mean_across(found * centred, inverse, sources, vectors, span, row, NORM, TILE)
                if NORM.eps_is_floor:  # below the floor the divisor is a constant
                    along = tl.where((square < NORM.eps)[:, None], 0, along)
                found = (found - centred * along) * inverse
            store(grad_input, found, span, row, channel, TILE)
    if partials is not None:
        sums = tl.sum(of_bias, 0), tl.sum(of_weight * affine.inverse, 0)
        if vectors.slopes is None:
            store_partials(partials, sums, span, channel, TILE)
        else:
            store_partials(partials, (sums[0], sums[1], tl.sum(of_slopes, 0)), span, channel, TILE)


@triton.jit
def _before_activation(
    centred: tl.tensor,
    affine: Affine,
    sources: Sources,
    span: Span,
    row: tl.tensor,
    channel: tl.tensor,
    NORM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """g, and each entry's share of a slope's gradient."""
    ACTIVATION: tl.constexpr = NORM.activation
    gradient = load(sources.grad_output, span, row, channel, TILE)
    found = summed(centred, affine, sources.residual, span, row, channel, TILE)
    by_slope = tl.where(found > 0, 0, gradient * found)
    return activation_gradient(gradient, found, ACTIVATION, affine.slope), by_slope


@triton.jit
def _mean_across(
    products: tl.tensor,
    inverse: tl.tensor,
    sources: Sources,
    vectors: Vectors,
    span: Span,
    row: tl.tensor,
    NORM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Of an RMS norm's weight * g * n. Where the tile of `products` lacks some channels, it reads all."""
    if TILE.columns < TILE.channels:
        products = tl.zeros_like(products)
        for first in range(0, TILE.channels, TILE.columns):
            channel = first + tl.arange(0, TILE.columns)
            affine = load_affine(vectors, span, channel, NORM, TILE)
            centred = load(sources.input, span, row, channel, TILE) * inverse
            gradient = _before_activation(centred, affine, sources, span, row, channel, NORM, TILE)[0]
            products += gradient * affine.scale * centred
    return tl.sum(products, 1)[:, None] * (1 / TILE.channels)


def backward(
    plan: Plan,
    grad_output: torch.Tensor,
    operands: NormOperands,
    gradients: Sequence[torch.Tensor | None],
    geometry: NormGeometry,
    config: NormConfig,
) -> None:
    """Fill the `gradients` that are not None: of the input, weight, bias, slopes and residual."""
    _, grad_weight, grad_bias, grad_slopes, _ = gradients
    sources = Sources(
        *(as_volume(plan, source) for source in (grad_output, operands.input, operands.residual))
    )
    grad_input, grad_residual = (as_volume(plan, gradient) for gradient in gradients[::4])
    walk = Walk(plan, geometry, config, sources.input, *sources, grad_input, grad_residual)
    constants = constants_of(geometry, operands.slopes)
    pooled = None if constants.is_rms else operands.moments
    if pooled is not None and pooled.shape != geometry.moments_shape:
        merge_partials(plan, pooled, pooled := plan.empty(*geometry.moments_shape, dtype=pooled.dtype))
    vectors = vectors_of(plan, operands, pooled)

    runs_twice = grad_input is not None and geometry.kind in ("group", "batch")
    needs_sums = runs_twice or any(one is not None for one in gradients[1:4])
    partials = walk.new_partials(2 if operands.slopes is None else 3) if needs_sums else None
    results = None if runs_twice else grad_input, grad_residual, partials
    walk.launch(norm_gradient_kernel, sources, vectors, None, *results, constants)
    if partials is None:
        return
    by_channel = [grad_bias, grad_weight, None if constants.shares_slope else grad_slopes]
    add_up(plan, partials, by_channel[: partials.shape[3]], 1, geometry.channels)
    add_up(plan, partials, [None, None, grad_slopes if constants.shares_slope else None], 1, 1)
    if runs_twice:
        sets = geometry.moments_shape[:2]
        totals = plan.empty(*sets, dtype=partials.dtype), plan.empty(*sets, dtype=partials.dtype)
        add_up(plan, partials, totals, sets[0], sets[1], vectors.weight)
        if grad_residual is not None:  # it is g, which spares reading the residual again
            sources = Sources(grad_residual, sources.input, None)
            constants = replace(constants, activation="none")
        walk.launch(norm_gradient_kernel, sources, vectors, totals, grad_input, None, None, constants)
