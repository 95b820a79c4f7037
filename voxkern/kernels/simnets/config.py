"""The tunable choices of the SimNets kernels. Any values give the right result, if they compile."""

from dataclasses import dataclass
from typing import ClassVar

from voxkern.runtime.config import Config

REVISION = 2  # raise it when a change to these kernels makes stored timings misleading


@dataclass(frozen=True)
class PatchConfig(Config):
    """A tile spans two of the three blocks, and a step of its loop the third. Direct forms step by one."""

    least_block: ClassVar[int] = 1

    block_rows: int
    block_instances: int
    block_taps: int
    num_warps: int
    num_stages: int


@dataclass(frozen=True)
class ParameterGradientConfig(PatchConfig):
    programs: int  # about that many share the sum


@dataclass(frozen=True)
class MixtureConfig(PatchConfig):
    """The blocks above are the similarity's."""

    block_outputs: int  # the MEX's instances
