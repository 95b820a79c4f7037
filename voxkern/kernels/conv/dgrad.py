"""The parts of dgrad that do not depend on the algorithm.

    dx[n, c, o * stride + k * dilation - before] += dy[n, f, o] * w[f, c, k]

Each stride phase of dx is a stride-1 fprop of dy, with the filters reversed and transposed, so no zeros are
inserted. The forward pass of a transposed convolution is a dgrad too.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from torch import Tensor

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.pool import PoolGeometry
from voxkern.geometry.window import Axis, ceil_div, gradient_phases
from voxkern.kernels.conv.fusion import Epilogue, chain_of
from voxkern.kernels.conv.interface import Algorithm, ConvTensors
from voxkern.kernels.conv.problem import ConvProblem
from voxkern.kernels.conv.split_k import ReachedPhases, fill_unreached, new_partial_outputs, sum_outputs
from voxkern.kernels.pool.config import PoolConfig
from voxkern.kernels.pool.forward import forward as pool
from voxkern.portable.formats import accumulator_dtype
from voxkern.portable.padding import add_border, fold_padding
from voxkern.runtime.config import Config
from voxkern.runtime.plan import Plan

# An algorithm's fprop of the packed dy. It takes (filters, dx, axes, padding modes, epilogues, phase).
Convolve: TypeAlias = Callable[..., object]

ZERO_PADDING = ("zeros",) * 3
_SUM_POOL = PoolConfig(block_items=128, num_warps=4, double_run=False)


def build_dgrad(
    algorithm: Algorithm, plan: Plan, problem: ConvProblem, config: Config, tensors: ConvTensors
) -> None:
    """Run the algorithm, and spare it two cases: upsampling, and epilogues under padding that copies."""
    geometry, dx = problem.geometry, tensors.result
    if factors := geometry.upsample:  # Sum the upsampled volume's gradient over the repeats.
        problem = replace(problem, geometry=geometry._replace(upsample=None))
        repeated = plan.empty(*problem.geometry.input_shape, dtype=dx.dtype, channels_last=dx.stride(1) == 1)
        build_dgrad(algorithm, plan, problem, config, tensors._replace(result=repeated))
        axes = tuple(Axis(size, n, n, 1, 0, 0) for size, n in zip(repeated.shape[2:], factors, strict=True))
        pooling = PoolGeometry(len(dx), dx.shape[1], axes, divisor_override=1)
        pool(plan, repeated, dx, None, pooling, False, _SUM_POOL)
    elif tensors.epilogues and geometry.padding_modes != ZERO_PADDING:  # The borders must be added first.
        sums = new_partial_outputs(plan, dx, 1)
        algorithm.build(plan, problem, config, tensors._replace(result=sums[0], epilogues=()))
        sum_outputs(plan, sums, dx, chain_of(tensors.epilogues))
    else:
        algorithm.build(plan, problem, config, tensors)


def write_phases(
    plan: Plan,
    convolve: Convolve,
    filters: Tensor,
    dx: Tensor,
    axes: Sequence[Axis],
    epilogues: Sequence[Epilogue] = (),
) -> None:
    """Fill `dx` with one launch for each stride phase. The taps are axes 2 to 4 of `filters`."""
    phases = [gradient_phases(axis) for axis in axes]
    if any(len(found) < min(axis.stride, axis.size) for found, axis in zip(phases, axes, strict=True)):
        starts = tuple(tuple(phase.entries.start for phase in found) for found in phases)
        fill_unreached(
            plan, dx, epilogues, ReachedPhases(tuple(axis.stride for axis in axes), starts), dx.shape[2:]
        )
    for phase in itertools.product(*phases):
        elements, taps, phase_axes = zip(*phase, strict=True)
        convolve(filters[:, :, *taps], dx, phase_axes, ZERO_PADDING, epilogues, elements)


def add_borders(plan: Plan, convolve: Convolve, filters: Tensor, dx: Tensor, geometry: ConvGeometry) -> None:
    """Add the gradient of padding that copies the input, from six thin slabs and no padded volume."""
    axes, modes = geometry.axes, geometry.padding_modes
    for index, axis in enumerate(axes):
        if modes[index] == "zeros":
            continue
        # A slab spans the padding of the later axes, so each edge and corner is in exactly one.
        copied = [other for other in range(index + 1, 3) if modes[other] != "zeros"]
        around = [side.section(0, side.padded_size) if at in copied else side for at, side in enumerate(axes)]
        for leading, start, width in (True, 0, axis.before), (False, axis.before + axis.size, axis.after):
            taps = _taps_that_reach(axis, start, width)
            if width == 0 or not taps:
                continue
            section = axis.section(start, width)._replace(taps=len(taps))
            section = section._replace(
                before=start - taps.start * axis.dilation,
                after=section.after - (axis.taps - taps.stop) * axis.dilation,
            )
            box = [*around[:index], section, *around[index + 1 :]]
            slab = plan.empty(*dx.shape[:2], *(side.size for side in box), dtype=accumulator_dtype(dx.dtype))
            write_phases(plan, convolve, filters.narrow(index + 2, taps.start, len(taps)), slab, box)
            for other in copied:
                plan.call(fold_padding, slab, other + 2, axes[other], modes[other])
                slab = slab.narrow(other + 2, axes[other].before, axes[other].size)
            plan.call(functools.partial(add_border, leading=leading), dx, slab, index + 2, modes[index])


def _taps_that_reach(axis: Axis, start: int, width: int) -> range:
    """Return the taps that read any of `width` elements of the padded axis, from `start` on."""
    first = ceil_div(start - (axis.output_size - 1) * axis.stride, axis.dilation)
    return range(max(first, 0), min(ceil_div(start + width, axis.dilation), axis.taps))
