"""The backward pass. With g the gradient of the pre-activation z, and n the normalised input:

    dx = (weight * g - mean(weight * g) - n * mean(weight * g * n)) * rstd, with means over a set
    dweight = sum(g * n), dbias = sum(g), dslopes = sum(dy * min(z, 0)), dresidual = g

One kernel runs twice: first for the sums, then for dx. It runs once if dx needs no sum over positions. Fixed
statistics have neither mean term, and an RMS norm has only the second, which it reduces within the tile.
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
    Parameters,
    constants_of,
    inverse_rms,
    load_affine,
    mean_square,
    parameters_of,
    pre_activation,
    set_of,
)
from voxkern.kernels.norm.config import NormConfig
from voxkern.kernels.norm.moments import merge_partials
from voxkern.kernels.norm.sets import sum_sets
from voxkern.kernels.norm.tiles import (
    FlatVolume,
    NormLauncher,
    Split,
    flatten,
    load,
    program_split,
    rows_at,
    store,
    store_partials,
    zero_tile,
)
from voxkern.portable.norm.formulas import NormOperands
from voxkern.runtime.plan import Plan


class Sources(NamedTuple):
    grad_output: FlatVolume | None
    input: FlatVolume | None
    residual: FlatVolume | None


@triton.jit
def norm_gradient_kernel(
    sources: Sources,
    parameters: Parameters,
    set_sums: tl.tuple | None,
    grad_input: FlatVolume | None,
    grad_residual: FlatVolume | None,
    partials: tl.tensor | None,
    NORM: tl.constexpr,
    sizes: tl.tuple,
    TILE: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Compute the results that are not None. `set_sums` are each set's sums of weight * (g, g * n)."""
    split, channel = program_split(sizes, TILE, first_program)
    affine = load_affine(parameters, split, channel, NORM, TILE)
    if set_sums is not None:
        factor = affine.rstd / (split.rows * (TILE.channels // NORM.groups)).to(TILE.accumulator)
        c1 = tl.load(set_sums[0] + set_of(split, channel, NORM, TILE)) * factor
        c2 = tl.load(set_sums[1] + set_of(split, channel, NORM, TILE)) * factor * affine.rstd
    dbias = zero_tile(TILE)
    dweight, dslopes = dbias, dbias
    for step in range(split.steps):
        row = rows_at(split, step, TILE)
        x = load(sources.input, split, row, channel, TILE)
        if NORM.is_rms:
            mean_sq = mean_square(x, sources.input, split, row, TILE)
            rstd = inverse_rms(mean_sq, split, row, NORM)
            centred = x * rstd
        else:
            centred = x - affine.mean
        gradient, slope_term = _z_gradient(centred, affine, sources, split, row, channel, NORM, TILE)
        dbias += gradient
        dweight += gradient * centred
        dslopes += slope_term
        if grad_residual is not None:
            store(grad_residual, gradient, split, row, channel, TILE)
        if grad_input is not None:
            dx = gradient * affine.scale
            if set_sums is not None:
                dx -= c1 + centred * c2
            if NORM.is_rms:
                projection = _channel_mean(dx * centred, rstd, sources, parameters, split, row, NORM, TILE)
                if NORM.eps_is_floor:  # Below the floor the divisor is a constant.
                    projection = tl.where((mean_sq < NORM.eps)[:, None], 0, projection)
                dx = (dx - centred * projection) * rstd
            store(grad_input, dx, split, row, channel, TILE)
    if partials is not None:
        sums = tl.sum(dbias, 0), tl.sum(dweight * affine.rstd, 0)
        if parameters.slopes is None:
            store_partials(partials, sums, split, channel, TILE)
        else:
            store_partials(partials, (sums[0], sums[1], tl.sum(dslopes, 0)), split, channel, TILE)


@triton.jit
def _z_gradient(
    centred: tl.tensor,
    affine: Affine,
    sources: Sources,
    split: Split,
    row: tl.tensor,
    channel: tl.tensor,
    NORM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Return g, and each element's term in the gradient of its PReLU slope."""
    ACTIVATION: tl.constexpr = NORM.activation
    gradient = load(sources.grad_output, split, row, channel, TILE)
    z = pre_activation(centred, affine, sources.residual, split, row, channel, TILE)
    slope_term = tl.where(z > 0, 0, gradient * z)
    return activation_gradient(gradient, z, ACTIVATION, affine.slope), slope_term


@triton.jit
def _channel_mean(
    products: tl.tensor,
    rstd: tl.tensor,
    sources: Sources,
    parameters: Parameters,
    split: Split,
    row: tl.tensor,
    NORM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Return an RMS norm's mean(weight * g * n). If `products` lacks some channels, recompute them all."""
    if TILE.columns < TILE.channels:
        products = tl.zeros_like(products)
        for first in range(0, TILE.channels, TILE.columns):
            channel = first + tl.arange(0, TILE.columns)
            affine = load_affine(parameters, split, channel, NORM, TILE)
            centred = load(sources.input, split, row, channel, TILE) * rstd
            gradient = _z_gradient(centred, affine, sources, split, row, channel, NORM, TILE)[0]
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
    """Compute the `gradients` that are not None, in the order input, weight, bias, slopes, residual."""
    _, grad_weight, grad_bias, grad_slopes, _ = gradients
    sources = Sources(*(flatten(plan, x) for x in (grad_output, operands.input, operands.residual)))
    grad_input, grad_residual = (flatten(plan, gradient) for gradient in gradients[::4])
    launcher = NormLauncher(plan, geometry, config, sources.input, *sources, grad_input, grad_residual)
    constants = constants_of(geometry, operands.slopes)
    pooled = None if constants.is_rms else operands.moments
    if pooled is not None and pooled.shape != geometry.moments_shape:
        merge_partials(plan, pooled, pooled := plan.empty(*geometry.moments_shape, dtype=pooled.dtype))
    parameters = parameters_of(plan, operands, pooled)

    runs_twice = grad_input is not None and geometry.kind in ("group", "batch")
    needs_sums = runs_twice or any(gradient is not None for gradient in gradients[1:4])
    partials = launcher.new_partials(2 if operands.slopes is None else 3) if needs_sums else None
    results = None if runs_twice else grad_input, grad_residual, partials
    launcher.launch(norm_gradient_kernel, sources, parameters, None, *results, constants)
    if partials is None:
        return
    by_channel = [grad_bias, grad_weight, None if constants.shares_slope else grad_slopes]
    sum_sets(plan, partials, by_channel[: partials.shape[3]], 1, geometry.channels)
    sum_sets(plan, partials, [None, None, grad_slopes if constants.shares_slope else None], 1, 1)
    if runs_twice:
        sets = geometry.moments_shape[:2]
        set_sums = plan.empty(*sets, dtype=partials.dtype), plan.empty(*sets, dtype=partials.dtype)
        sum_sets(plan, partials, set_sums, sets[0], sets[1], parameters.weight)
        if grad_residual is not None:  # That is g, so the residual need not be read again.
            sources = Sources(grad_residual, sources.input, None)
            constants = replace(constants, activation="none")
        launcher.launch(
            norm_gradient_kernel, sources, parameters, set_sums, grad_input, None, None, constants
        )
