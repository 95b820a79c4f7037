"""wgrad of a 1x1x1 layer, which reads NCDHW operands without repacking them.

M is the input channels, N the filters, and K the positions (n, t, h, w), which several programs split.
"""

import triton
import triton.language as tl

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import ceil_div
from voxkern.kernels.conv.config import WeightGradientConfig
from voxkern.kernels.conv.igemm.wgrad import wgrad as igemm_wgrad
from voxkern.kernels.conv.interface import ConvTensors
from voxkern.kernels.indexing import decode, encode, index_dtype
from voxkern.kernels.split_sum import new_partials, sum_partials
from voxkern.kernels.strided import Strided, locate_tile, rows_of, strided
from voxkern.kernels.tiling import Blocks, count_tiles, new_accumulator, program_number, take_block
from voxkern.runtime.plan import Plan


@triton.jit
def pointwise_gradient_kernel(
    x: Strided,
    dy: Strided,
    result: tl.tensor,
    work: tl.tuple,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    volume = rows_of(x, BLOCK.index)
    channels, filters, splits = decode(work, BLOCK.index)
    channel, rest = take_block(program_number(first_program, BLOCK.index), channels, BLOCK.m)
    f, split = take_block(rest, filters, BLOCK.n)
    is_channel, is_filter = (channel < channels)[:, None], (f < filters)[None, :]

    acc = new_accumulator(x.data, BLOCK.m, BLOCK.n)
    for tile in range(split, tl.cdiv(volume.total, BLOCK.k), splits):
        row = tl.cast(tile, BLOCK.index) * BLOCK.k + tl.arange(0, BLOCK.k)
        offset, is_row = locate_tile(x, row, channel, volume)
        inputs = tl.load(x.data + tl.trans(offset), tl.trans(is_row) & is_channel, 0.0)  # [M, K]
        offset, is_row = locate_tile(dy, row, f, volume)
        gradient = tl.load(dy.data + offset, is_row & is_filter, 0.0)  # [K, N]
        acc = tl.dot(inputs, gradient, acc, input_precision="ieee", out_dtype=acc.dtype)
    place = (split * filters + f[None, :]) * channels + channel[:, None]
    tl.store(result + place, acc.to(result.dtype.element_ty), is_channel & is_filter)


def wgrad(plan: Plan, tensors: ConvTensors, geometry: ConvGeometry, config: WeightGradientConfig) -> None:
    if not (tensors.dy.is_ncdhw and tensors.x[0].is_ncdhw):
        return igemm_wgrad(plan, tensors, geometry, config)
    x, dy, (filters, channels) = tensors.x[0].tensor, tensors.dy.tensor, tensors.result.shape[:2]
    result = tensors.result.view(filters, channels, -1).mT
    partials = new_partials(plan, result, min(config.splits, ceil_div(x.numel() // channels, config.block_k)))
    block = Blocks(index_dtype(x, dy, partials), config.block_m, config.block_n, config.block_k)
    programs = count_tiles(channels, filters, block) * len(partials)
    arguments = strided(x), strided(dy), partials, encode([channels, filters, len(partials)])
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    plan.launch(pointwise_gradient_kernel, programs, *arguments, BLOCK=block, **options)
    sum_partials(plan, partials, result)
