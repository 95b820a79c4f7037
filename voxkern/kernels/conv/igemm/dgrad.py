"""dgrad, on the fprop kernels. Its stride phases take a launch each, or share one multi-accumulator tile."""

import functools
from dataclasses import replace

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import gradient_phases
from voxkern.kernels.conv.config import ConvConfig
from voxkern.kernels.conv.dgrad import ZERO_PADDING, add_borders, write_phases
from voxkern.kernels.conv.igemm import variants
from voxkern.kernels.conv.igemm.fprop import convolve
from voxkern.kernels.conv.igemm.multi_tile import phases_of
from voxkern.kernels.conv.interface import ConvTensors
from voxkern.kernels.pack import pack
from voxkern.runtime.plan import Plan


def dgrad(plan: Plan, tensors: ConvTensors, geometry: ConvGeometry, config: ConvConfig) -> None:
    dx, axes, epilogues = tensors.result, geometry.axes, tensors.epilogues
    filters = pack(plan, tensors.weight.transpose(0, 1), geometry.groups, tensors.dy.tf32).data.movedim(4, 0)
    convolve_dy = functools.partial(convolve, plan, [tensors.dy.packed(plan, geometry.groups)])
    if config.phases and variants.phases_fit_a_tile(geometry):
        tile_axes = [phases_of(axis) if axis.stride > 1 else None for axis in axes]
        others = [axis if axis.stride > 1 else gradient_phases(axis)[0].axis for axis in axes]
        convolve_dy(config, filters, dx, others, ZERO_PADDING, epilogues, [slice(0, None, 1)] * 3, tile_axes)
    else:
        write_phases(plan, functools.partial(convolve_dy, config), filters, dx, axes, epilogues)
    # A border is too thin for several output rows.
    add_borders(plan, functools.partial(convolve_dy, replace(config, lines=1)), filters, dx, geometry)
