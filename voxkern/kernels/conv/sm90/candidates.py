"""Which configs the Hopper kernels can run, and which of those the tuner tries.

They are ranked by an estimate of the busiest SM's clocks, which no GPU has confirmed.
"""

import itertools
import math
from collections.abc import Iterator

from voxkern.geometry.window import ceil_div
from voxkern.kernels.conv.sm90.config import NarrowConfig, TileConfig, WgradConfig, WideConfig
from voxkern.kernels.conv.sm90.layer import Layer
from voxkern.kernels.conv.sm90.tile import tile_of, work_of
from voxkern.kernels.conv.sm90.wgrad import steps_of, wgrad_tile_of
from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu

_MAX_CANDIDATES = 3  # Each takes seconds to compile.
# With more accumulator registers than these, a main loop spills. A depth loop includes its epilogues.
_MAX_REGISTERS, _MAX_COORDS_REGISTERS, _MAX_WGRAD_REGISTERS = 144, 96, 192
_SPARE_BYTES = 1024  # `ptx.keep_alive` takes these.
# These are assumptions, for one SM. Shared memory's peak is 128 bytes.
_SHARED_BYTES_PER_CLOCK, _L2_BYTES_PER_CLOCK, _BARRIER_CLOCKS = 108, 20, 200


def fits(layer: Layer, config: Config, gpu: Gpu) -> bool:
    """Return whether the config computes the layer, within an SM's registers and shared memory."""
    assert isinstance(config, TileConfig | WgradConfig)
    if config.filters % 16 or layer.filters % config.filters:
        return False
    if isinstance(config, WgradConfig):
        return _wgrad_fits(layer, config, gpu.shared_memory - _SPARE_BYTES)
    return _tile_fits(layer, config, gpu.shared_memory - _SPARE_BYTES)


def _tile_fits(layer: Layer, config: TileConfig, shared_bytes: int) -> bool:
    tile = tile_of(layer, config)
    registers = (
        _MAX_COORDS_REGISTERS if layer.has_coords and isinstance(config, NarrowConfig) else _MAX_REGISTERS
    )
    filter_bytes = (2 if _streams_filters(config) else tile.steps) * tile.filter_bytes
    has_registers = tile.n <= 256 and tile.accumulators * tile.n // 2 <= registers
    return has_registers and filter_bytes + 4 * tile.halo.bytes <= shared_bytes


def _wgrad_fits(layer: Layer, config: WgradConfig, shared_bytes: int) -> bool:
    tile = wgrad_tile_of(layer, config)
    return (
        config.channels % 16 == layer.channels % config.channels == config.rows % 2 == 0
        and (layer.has_diagonal or not config.diagonal)
        and (tile.slices <= 12 and config.filters <= 64)
        and (tile.frames + (tile.slices > 8)) * 3 * config.filters // 2 <= _MAX_WGRAD_REGISTERS
        and (tile.frames + 1) * tile.stage_bytes <= shared_bytes
    )


def ranked(layer: Layer, kind: type[Config], gpu: Gpu) -> list[Config]:
    configs = [config for config in _every_config(layer, kind, gpu) if fits(layer, config, gpu)]
    return sorted(configs, key=lambda config: _clocks(layer, config))[:_MAX_CANDIDATES]


def _streams_filters(config: TileConfig) -> bool:
    return isinstance(config, WideConfig) and not config.resident


def _every_config(layer: Layer, kind: type[Config], gpu: Gpu) -> Iterator[Config]:
    # Blocks of 16 leave the tensor cores waiting for shared memory, so they serve only if no other divides.
    filters, channels = (
        [block for block in (32, 48, 64, 96, 128) if count % block == 0] or [16]
        for count in (layer.filters, layer.channels)
    )
    if kind is WgradConfig:
        for blocks in itertools.product(channels, filters, (8, 16, 24, 32)):
            yield from (WgradConfig(*blocks, gpu.sm_count, diagonal) for diagonal in (True, False))
    elif kind is NarrowConfig:
        yield from (NarrowConfig(block, rows, gpu.sm_count) for block in filters for rows in (2, 3, 4))
    else:
        for block, rows in itertools.product(filters, (1, 2, 3, 4)):
            resident = WideConfig(block, rows, gpu.sm_count, True)
            yield resident if fits(layer, resident, gpu) else WideConfig(block, rows, gpu.sm_count, False)


def _clocks(layer: Layer, config: Config) -> float:
    if isinstance(config, WgradConfig):
        return _wgrad_clocks(layer, config)
    assert isinstance(config, TileConfig)
    tile, work = tile_of(layer, config), work_of(layer, config)
    products = sum(len(batch.products) for batch in tile.batches)
    fragments = sum(batch.rows for batch in tile.batches)
    copied = 2 * tile.halo.bytes + tile.filter_bytes * _streams_filters(config)
    return ceil_div(work.items, work.workers) * tile.steps * _step_clocks(products, tile.n, fragments, copied)


def _wgrad_clocks(layer: Layer, config: WgradConfig) -> float:
    tile = wgrad_tile_of(layer, config)
    steps = steps_of(layer, tile, config.programs)
    waves = ceil_div(ceil_div(steps.total, steps.per_split) * math.prod(tile.blocks), config.programs)
    fragments = config.rows + config.rows // 2 * (tile.slices > 8)
    products = fragments + config.rows * config.diagonal
    return waves * steps.per_split * _step_clocks(products, 3 * config.filters, fragments, tile.stage_bytes)


def _step_clocks(products: int, n: int, fragments: int, copied_bytes: int) -> float:
    """Return the clocks of a step in which each warp group makes these products, of N / 2 clocks each."""
    shared_bytes = 2 * (products * n * 32 + fragments * 64 * 32) + copied_bytes
    transfers = shared_bytes / _SHARED_BYTES_PER_CLOCK, copied_bytes / _L2_BYTES_PER_CLOCK
    return max(products * n, *transfers) + _BARRIER_CLOCKS
