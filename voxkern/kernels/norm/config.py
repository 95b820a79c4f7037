"""The tunable choices of the norm kernels. Any values give the right result."""

from dataclasses import dataclass
from typing import ClassVar

from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu

REVISION = 1  # Raise it when a change to these kernels makes stored timings misleading.


@dataclass(frozen=True)
class NormConfig(Config):
    min_block: ClassVar[int] = 8

    block_entries: int  # tile elements per thread
    num_warps: int
    programs: int  # the target grid size, which is reached by splitting each sample's positions


def candidates(gpu: Gpu) -> list[NormConfig]:
    """Return the configs to tune, with the default first. Each launches 32 or 128 warps per SM."""
    return [
        NormConfig(elements, warps, gpu.sm_count * warps_per_sm // warps)
        for warps_per_sm in (32, 128)
        for elements, warps in ((16, 4), (16, 8), (8, 8), (32, 4))
    ]
