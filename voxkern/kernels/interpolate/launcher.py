"""Launches the kernel of an interpolation's pass."""

import math

from torch import Tensor

from voxkern.geometry.interpolate import InterpolationGeometry
from voxkern.geometry.window import ceil_div
from voxkern.kernels.indexing import encode
from voxkern.kernels.interpolate.argmax import argmax_kernel
from voxkern.kernels.interpolate.config import InterpolationConfig
from voxkern.kernels.interpolate.gather import interpolate_kernel
from voxkern.kernels.interpolate.layout import thread_layout
from voxkern.kernels.interpolate.positions import encode_scales
from voxkern.kernels.strided import strided
from voxkern.runtime.plan import Plan


def build(
    plan: Plan,
    source: Tensor,
    result: Tensor,
    geometry: InterpolationGeometry,
    pass_name: str,
    config: InterpolationConfig,
) -> None:
    """The source is the input, or for the input gradient the output gradient."""
    mapping, loads, stores = thread_layout(source, result, geometry, pass_name, config)
    grid = [*result.shape[2:4], ceil_div(result.shape[4], mapping.row.results)]
    items = len(result) * mapping.groups * math.prod(grid)
    plan.launch(
        argmax_kernel if pass_name == "argmax" else interpolate_kernel,
        ceil_div(items, mapping.writers),
        strided(source, loads),
        strided(result, stores),
        encode([items, *grid]),
        tuple(map(encode_scales, geometry.axes)),
        MAP=mapping,
        num_warps=config.num_warps,
        num_stages=1,
    )
