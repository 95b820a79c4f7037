"""The launcher of the narrow and wide kernels, which compute fprop and dgrad."""

from voxkern.kernels.conv.interface import ConvTensors
from voxkern.kernels.conv.problem import ConvProblem
from voxkern.kernels.conv.sm90 import narrow, wide
from voxkern.kernels.conv.sm90.config import TileConfig, WideConfig
from voxkern.kernels.conv.sm90.filters import pack_filters
from voxkern.kernels.conv.sm90.halo import sources_of
from voxkern.kernels.conv.sm90.layer import layer_of
from voxkern.kernels.conv.sm90.output import output_of
from voxkern.kernels.conv.sm90.tile import tile_of, work_of
from voxkern.kernels.conv.statistics import fill_moments
from voxkern.kernels.indexing import encode
from voxkern.runtime.plan import Plan


def build(plan: Plan, problem: ConvProblem, config: TileConfig, tensors: ConvTensors) -> None:
    layer, is_dgrad = layer_of(problem), problem.direction == "dgrad"
    tile, work = tile_of(layer, config), work_of(layer, config)
    # The loads count whole elements of padding. What a strided dgrad has left over is its tile's skew.
    pairs = zip(layer.axes, layer.phases, strict=True)
    axes = [axis._replace(before=axis.before // phases) for axis, phases in pairs]
    x, volume = sources_of(plan, [tensors.dy] if is_dgrad else tensors.x, layer, axes, layer.padding_modes)
    filters = pack_filters(plan, tensors.weight, layer, tile, is_dgrad)
    if isinstance(config, WideConfig):
        kernel, slots, constants = wide.wide_kernel, wide.workers_per_sample(work), [config.resident]
    else:
        kernel, slots, constants = narrow.narrow_kernel, narrow.workers_per_sample(work), []
    y, epilogues = output_of(plan, tensors, layer, tile, slots)
    programs = work.workers * (layer.filters // config.filters)
    arguments = x, filters, y, epilogues, encode(work), volume, tile, *constants
    plan.launch(kernel, programs, *arguments, num_warps=8)
    fill_moments(plan, tensors, y.partials)
