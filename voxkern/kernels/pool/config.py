"""The tunable choices of the pooling kernels. Any values give the right result."""

from dataclasses import dataclass

from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu

REVISION = 1  # Raise it when a change to these kernels makes stored timings misleading.


@dataclass(frozen=True)
class PoolConfig(Config):
    block_items: int
    num_warps: int
    double_run: bool  # doubles an item's results along W: less arithmetic, more registers


def candidates(gpu: Gpu) -> list[PoolConfig]:
    """Return the configs to tune, with the default first. Each thread has one work item, or two."""
    warp_size = 32 if gpu.is_nvidia else 64
    return [
        PoolConfig(warps * warp_size * items, warps, double_run)
        for double_run in (False, True)
        for warps, items in ((4, 1), (8, 1), (2, 1), (4, 2))
    ]
