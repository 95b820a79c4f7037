"""The tunable choices of the interpolation kernel. Any values give the right result."""

from dataclasses import dataclass

from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu

REVISION = 1  # raise it when a change to this kernel makes stored timings misleading


@dataclass(frozen=True)
class InterpolationConfig(Config):
    block_items: int
    num_warps: int
    half_item: bool  # fewer registers, and more arithmetic for each result


def candidates(gpu: Gpu) -> list[InterpolationConfig]:
    """The default first. Every thread has one item."""
    lanes = 32 if gpu.is_nvidia else 64
    return [InterpolationConfig(warps * lanes, warps, half) for half in (False, True) for warps in (4, 8)]
