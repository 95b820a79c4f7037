"""The tunable choices of the SimNets kernels. Any values give the right result, if they compile."""

from dataclasses import dataclass
from typing import ClassVar

from voxkern.runtime.config import Config

REVISION = 2  # Raise it when a change to these kernels makes stored timings misleading.


@dataclass(frozen=True)
class PatchConfig(Config):
    """Two blocks make the tile, and the third is the loop's step. The exact algorithm steps by one."""

    min_block: ClassVar[int] = 1

    block_rows: int
    block_instances: int
    block_taps: int
    num_warps: int
    num_stages: int


@dataclass(frozen=True)
class ParameterGradientConfig(PatchConfig):
    programs: int  # the target grid size, which sets the split-K count


@dataclass(frozen=True)
class MixtureConfig(PatchConfig):
    """The inherited blocks apply to the similarity, whose instances are the templates."""

    block_outputs: int  # the MEX's instances
