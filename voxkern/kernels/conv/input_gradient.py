"""The input gradient: the forward kernel on the output gradient, with the filters reversed and transposed.

    dx[n, c, o * stride + k * dilation - before] += dy[n, f, o] * w[f, c, k]

Each stride phase of dx is one stride-1 convolution, so no zeros are inserted. The phases are the outputs of a
cell, in one launch, or else take a launch each. Where windows do not overlap, they are the columns of one
GEMM. This pass is also a transposed convolution.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import torch

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import Axis, ceil_div, gradient_phases
from voxkern.kernels.conv import depthwise, forms, pointwise
from voxkern.kernels.conv.cells import phases_of
from voxkern.kernels.conv.config import ConvConfig, DepthwiseConfig
from voxkern.kernels.conv.finish import Reach, fill_unreached, new_partial_outputs, sum_outputs
from voxkern.kernels.conv.fold import fold, new_lines
from voxkern.kernels.conv.forward import convolve
from voxkern.kernels.conv.fusion import Epilogue, chain_of
from voxkern.kernels.conv.operand import Operand
from voxkern.kernels.pack import Packed, pack
from voxkern.portable.formats import accumulator_dtype
from voxkern.portable.padding import add_border, fold_padding
from voxkern.runtime.plan import Plan

_Config: TypeAlias = ConvConfig | DepthwiseConfig


def input_gradient(
    plan: Plan,
    dy: Operand,
    weight: torch.Tensor,
    dx: torch.Tensor,
    geometry: ConvGeometry,
    config: _Config,
    *,
    epilogues: Sequence[Epilogue] = (),
) -> None:
    """Fill `dx`, of any strides."""
    groups, axes, form = geometry.groups, geometry.axes, forms.gradient_form(geometry)
    if form == "folded":
        line = axes[2]
        lines = new_lines(plan, dx, line.taps, line.output_size)
        by_tap = plan.reshape(weight.movedim(4, 1), len(weight), -1, *weight.shape[2:4], 1)
        input_gradient(plan, dy, by_tap, lines, forms.unfolded(geometry), config)
        fold(plan, lines, dx, line.stride, line.before, epilogues)
        return
    if epilogues and set(geometry.padding_modes) != {"zeros"}:  # no sum is whole until its border is added
        sums = new_partial_outputs(plan, dx, 1)
        input_gradient(plan, dy, weight, sums[0], geometry, config)
        sum_outputs(plan, sums, dx, chain_of(epilogues))
        return
    if form == "depthwise":
        packed = depthwise.pack_filters(plan, weight, groups).movedim(0, 4)
    else:
        packed = pack(plan, weight.transpose(0, 1), groups, dy.tf32).data
    if form == "pointwise" and isinstance(config, ConvConfig):
        if any(axis.output_size * axis.taps < axis.size for axis in axes):
            reach = Reach(
                tuple(axis.stride for axis in axes), tuple(tuple(range(axis.taps)) for axis in axes)
            )
            fill_unreached(plan, dx, epilogues, reach, [axis.output_size * axis.stride for axis in axes])
        pointwise.scatter(plan, dy, packed.flatten(0, 4), dx, axes, config, epilogues)
        return
    filters = packed.movedim(4, 1 if form == "depthwise" else 0)
    source = dy.packed(plan, groups, across_groups=form == "depthwise")
    if isinstance(config, ConvConfig) and config.phases and forms.phases_fit_a_cell(geometry):
        _write_cells(plan, source, filters, dx, axes, config, epilogues)
    else:
        _write_phases(plan, source, filters, dx, axes, config, epilogues)
    _add_borders(plan, source, filters, dx, geometry, config)


def _write_cells(
    plan: Plan,
    dy: Packed,
    filters: torch.Tensor,
    dx: torch.Tensor,
    axes: Sequence[Axis],
    config: ConvConfig,
    epilogues: Sequence[Epilogue],
) -> None:
    sides = [phases_of(axis) if axis.stride > 1 else None for axis in axes]
    plain = [axis if axis.stride > 1 else gradient_phases(axis)[0].axis for axis in axes]
    convolve(
        plan,
        [dy],
        filters,
        dx,
        plain,
        ["zeros"] * 3,
        config,
        epilogues,
        phase=[slice(0, None, 1)] * 3,
        sides=sides,
    )


def _write_phases(
    plan: Plan,
    dy: Packed,
    filters: torch.Tensor,
    dx: torch.Tensor,
    axes: Sequence[Axis],
    config: _Config,
    epilogues: Sequence[Epilogue] = (),
) -> None:
    phases = [gradient_phases(axis) for axis in axes]
    if any(len(found) < min(axis.stride, axis.size) for found, axis in zip(phases, axes, strict=True)):
        starts = tuple(tuple(phase.entries.start for phase in found) for found in phases)
        fill_unreached(plan, dx, epilogues, Reach(tuple(axis.stride for axis in axes), starts), dx.shape[2:])
    for phase in itertools.product(*phases):
        entries, taps, its_axes = zip(*phase, strict=True)
        convolve(
            plan, [dy], filters[:, :, *taps], dx, its_axes, ["zeros"] * 3, config, epilogues, phase=entries
        )


def _add_borders(
    plan: Plan, dy: Packed, filters: torch.Tensor, dx: torch.Tensor, geometry: ConvGeometry, config: _Config
) -> None:
    """Add the gradient of padding that copies the input, from six thin slabs and no padded volume."""
    axes, modes = geometry.axes, geometry.padding_modes
    if isinstance(config, ConvConfig):
        config = replace(config, lines=1)  # a slab is too thin for them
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
            _write_phases(plan, dy, filters.narrow(index + 2, taps.start, len(taps)), slab, box, config)
            for other in copied:
                plan.call(fold_padding, slab, other + 2, axes[other], modes[other])
                slab = slab.narrow(other + 2, axes[other].before, axes[other].size)
            plan.call(functools.partial(add_border, leading=leading), dx, slab, index + 2, modes[index])


def _taps_that_reach(axis: Axis, start: int, width: int) -> range:
    """So many entries of the padded axis, from `start`."""
    first = ceil_div(start - (axis.output_size - 1) * axis.stride, axis.dilation)
    return range(max(first, 0), min(ceil_div(start + width, axis.dilation), axis.taps))
