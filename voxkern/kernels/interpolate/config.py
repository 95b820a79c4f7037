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


def candidates(gpu: Gpu, may_borrow: bool) -> list[InterpolationConfig]:
    """The default first. Every thread has one item, and only a lone warp's threads borrow entries."""
    lanes, counts = 32 if gpu.is_nvidia else 64, (1, 4) if may_borrow else (4, 8)
    return [InterpolationConfig(warps * lanes, warps, half) for half in (False, True) for warps in counts]
