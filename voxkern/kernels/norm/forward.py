"""The forward pass: compute the statistics unless they are given, then activation(z). `affine` defines z."""

import torch
import triton
import triton.language as tl

from voxkern.geometry.norm import NormGeometry
from voxkern.kernels.activation import activate
from voxkern.kernels.norm.affine import (
    Parameters,
    constants_of,
    inverse_rms,
    load_affine,
    mean_square,
    parameters_of,
    pre_activation,
)
from voxkern.kernels.norm.config import NormConfig
from voxkern.kernels.norm.moments import merge_partials, norm_moments_kernel
from voxkern.kernels.norm.tiles import FlatVolume, NormLauncher, flatten, load, program_split, rows_at, store
from voxkern.portable.norm.formulas import NormOperands
from voxkern.runtime.plan import Plan


@triton.jit
def norm_kernel(
    input: FlatVolume,
    residual: FlatVolume | None,
    parameters: Parameters,
    output: FlatVolume,
    NORM: tl.constexpr,
    sizes: tl.tuple,
    TILE: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    ACTIVATION: tl.constexpr = NORM.activation  # Triton 3.6 cannot pass on a bare string
    split, channel = program_split(sizes, TILE, first_program)
    affine = load_affine(parameters, split, channel, NORM, TILE)
    for step in range(split.steps):
        row = rows_at(split, step, TILE)
        x = load(input, split, row, channel, TILE)
        if NORM.is_rms:
            centred = x * inverse_rms(mean_square(x, input, split, row, TILE), split, row, NORM)
        else:
            centred = x - affine.mean
        z = pre_activation(centred, affine, residual, split, row, channel, TILE)
        store(output, activate(z, ACTIVATION, affine.slope), split, row, channel, TILE)


def forward(
    plan: Plan,
    operands: NormOperands,
    output: torch.Tensor,
    pooled: torch.Tensor,
    geometry: NormGeometry,
    config: NormConfig,
) -> None:
    """Compute the output and the pooled moments."""
    input, residual, result = (flatten(plan, x) for x in (operands.input, operands.residual, output))
    launcher = NormLauncher(plan, geometry, config, input, residual, result)
    constants = constants_of(geometry, operands.slopes)
    if not constants.is_rms:
        partials = operands.moments
        if partials is None:
            partials = launcher.new_partials(3)
            launcher.launch(norm_moments_kernel, input, partials)
        merge_partials(plan, partials, pooled)
    parameters = parameters_of(plan, operands, None if constants.is_rms else pooled)
    launcher.launch(norm_kernel, input, residual, parameters, result, constants)


def compute_moments(
    plan: Plan, input: torch.Tensor, moments: torch.Tensor, geometry: NormGeometry, config: NormConfig
) -> None:
    """Compute the moments alone."""
    volume = flatten(plan, input)
    launcher = NormLauncher(plan, geometry, config, volume)
    partials = launcher.new_partials(3)
    launcher.launch(norm_moments_kernel, volume, partials)
    merge_partials(plan, partials, moments)
