"""The tunable choices of the interpolation kernel. Any values give the right result."""

from dataclasses import dataclass

from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu

REVISION = 1  # Raise it when a change to this kernel makes stored timings misleading.


@dataclass(frozen=True)
class InterpolationConfig(Config):
    block_items: int
    num_warps: int
    half_item: bool  # halves a work item: fewer registers, more arithmetic per result


def candidates(gpu: Gpu, may_shuffle: bool) -> list[InterpolationConfig]:
    """Return the configs to tune, with the default first. Only a one-warp program can use shuffles."""
    warp_size, counts = 32 if gpu.is_nvidia else 64, (1, 4) if may_shuffle else (4, 8)
    return [InterpolationConfig(warps * warp_size, warps, half) for half in (False, True) for warps in counts]
