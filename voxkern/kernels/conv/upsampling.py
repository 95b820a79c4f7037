"""The input gradient of a layer that upsamples: that of the upsampled volume, summed over the repeats."""

import torch

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.pool import PoolGeometry
from voxkern.geometry.window import Axis
from voxkern.kernels.conv.config import ConvConfig, DepthwiseConfig
from voxkern.kernels.conv.input_gradient import input_gradient
from voxkern.kernels.conv.operand import Operand
from voxkern.kernels.pool.config import PoolConfig
from voxkern.kernels.pool.forward import forward as pool
from voxkern.runtime.plan import Plan

_SUM = PoolConfig(block_items=128, num_warps=4, double_run=False)


def upsampled_gradient(
    plan: Plan,
    dy: Operand,
    weight: torch.Tensor,
    dx: torch.Tensor,
    geometry: ConvGeometry,
    config: ConvConfig | DepthwiseConfig,
) -> None:
    whole = geometry._replace(upsample=None)
    repeated = plan.empty(*whole.input_shape, dtype=dx.dtype, channels_last=dx.stride(1) == 1)
    input_gradient(plan, dy, weight, repeated, whole, config)
    sizes = zip(repeated.shape[2:], geometry.upsample or (), strict=True)
    axes = tuple(Axis(size, factor, factor, 1, 0, 0) for size, factor in sizes)
    pool(plan, repeated, dx, None, PoolGeometry(len(dx), dx.shape[1], axes, divisor_override=1), False, _SUM)
