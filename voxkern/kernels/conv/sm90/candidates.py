"""Which configs the Hopper kernels can run, and which of those the tuner tries.

They are ranked by a count of tensor-core and shared-memory clocks on the busiest SM. That is an estimate, and
no GPU has confirmed it.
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
# The most registers that accumulators may take. A depth loop's stay live through its epilogues.
_MAX_ACCUMULATORS, _MAX_NARROW_ACCUMULATORS = 192, 144
_SPARE_BYTES = 1024  # See `ptx.keep_alive`.
# These are assumptions, for one SM. Shared memory's peak is 128 bytes.
_SHARED_BYTES_PER_CLOCK, _L2_BYTES_PER_CLOCK = 108, 20
_BARRIER_CLOCKS = 200


def fits(layer: Layer, config: Config, gpu: Gpu) -> bool:
    """Return whether the config computes the layer, within an SM's registers and shared memory."""
    assert isinstance(config, TileConfig | WgradConfig)
    if config.filters % 16 or layer.filters % config.filters:
        return False
    if isinstance(config, WgradConfig):
        wgrad = wgrad_tile_of(layer, config)
        registers = (wgrad.frames + (wgrad.slices > 8)) * 3 * config.filters // 2
        divides = config.channels % 16 == layer.channels % config.channels == config.rows % 2 == 0
        has_tile = divides and wgrad.slices <= 12 and config.filters <= 64 and registers <= _MAX_ACCUMULATORS
        shared = (wgrad.frames + 1) * wgrad.stage_bytes
        return (
            has_tile
            and (layer.has_diagonal or not config.diagonal)
            and shared + _SPARE_BYTES <= gpu.shared_memory
        )
    tile, is_wide = tile_of(layer, config), isinstance(config, WideConfig)
    shared = (2 if _streams_filters(config) else tile.steps) * tile.filter_bytes + 4 * tile.halo.bytes
    limit = _MAX_ACCUMULATORS if is_wide else _MAX_NARROW_ACCUMULATORS
    has_registers = tile.n <= 256 and tile.accumulators * tile.n // 2 <= limit
    return has_registers and shared + _SPARE_BYTES <= gpu.shared_memory


def ranked(layer: Layer, kind: type[Config], gpu: Gpu) -> list[Config]:
    configs = [config for config in _every_config(layer, kind, gpu) if fits(layer, config, gpu)]
    return sorted(configs, key=lambda config: _clocks(layer, config))[:_MAX_CANDIDATES]


def _streams_filters(config: TileConfig) -> bool:
    return isinstance(config, WideConfig) and not config.resident


def _every_config(layer: Layer, kind: type[Config], gpu: Gpu) -> Iterator[Config]:
    # Blocks of 16 leave the tensor cores waiting for shared memory, so they serve only if no other divides.
    filters, channels = (
        [block for block in (32, 48, 64, 80, 96, 128) if count % block == 0] or [16]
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
        wgrad = wgrad_tile_of(layer, config)
        steps = steps_of(layer, wgrad, config.programs)
        waves = ceil_div(ceil_div(steps.count, steps.per_split) * math.prod(wgrad.blocks), config.programs)
        fragments = config.rows * (1.5 if wgrad.slices > 8 else 1)
        products = fragments + config.rows * config.diagonal
        return (
            waves * steps.per_split * _step_clocks(products, 3 * config.filters, fragments, wgrad.stage_bytes)
        )
    assert isinstance(config, TileConfig)
    tile, work = tile_of(layer, config), work_of(layer, config)
    products, fragments = sum(len(b.products) for b in tile.batches), sum(b.rows for b in tile.batches)
    copied = 2 * tile.halo.bytes + tile.filter_bytes * _streams_filters(config)
    return ceil_div(work.items, work.workers) * tile.steps * _step_clocks(products, tile.n, fragments, copied)


def _step_clocks(products: float, n: int, fragments: float, copied_bytes: int) -> float:
    """Return the clocks of a step in which each warp group makes these products, each of N / 2 clocks."""
    shared_bytes = 2 * (products * n * 32 + fragments * 64 * 32) + copied_bytes
    transfers = shared_bytes / _SHARED_BYTES_PER_CLOCK, copied_bytes / _L2_BYTES_PER_CLOCK
    return max(products * n, *transfers) + _BARRIER_CLOCKS
