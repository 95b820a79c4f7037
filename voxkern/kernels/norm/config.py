"""The tunable choices of the norm kernels. Any values give the right result."""

from dataclasses import dataclass
from typing import ClassVar

from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu

REVISION = 1  # raise it when a change to these kernels makes stored timings misleading


@dataclass(frozen=True)
class NormConfig(Config):
    least_block: ClassVar[int] = 8

    block_entries: int  # of a tile, for each thread
    num_warps: int
    programs: int  # that a launch aims for, by cutting each sample's positions into spans


def candidates(gpu: Gpu) -> list[NormConfig]:
    """The default first. Each gives an SM 32 warps, or 128."""
    return [
        NormConfig(entries, warps, gpu.sm_count * load // warps)
        for load in (32, 128)
        for entries, warps in ((16, 4), (16, 8), (8, 8), (32, 4))
    ]
