"""The tunable choices of the Hopper kernels. Their channel counts are multiples of 16, such as 48 or 96."""

from dataclasses import dataclass

from voxkern.runtime.config import Config


@dataclass(frozen=True)
class TileConfig(Config):
    filters: int  # The output channels of one program. It divides the layer's.
    rows: int  # Each of a warp group's four warps has this many rows of 16 positions.
    programs: int  # The most programs, which are persistent. An SM holds one.


@dataclass(frozen=True)
class NarrowConfig(TileConfig):
    pass


@dataclass(frozen=True)
class WideConfig(TileConfig):
    resident: bool  # All of a program's filters stay in shared memory. Otherwise each step copies its own.


@dataclass(frozen=True)
class WgradConfig(Config):
    channels: int  # The input channels of one program. It divides the layer's.
    filters: int
    rows: int  # One step takes this many rows of 16 positions.
    programs: int  # About this many programs run at once.
    diagonal: bool  # A program has all three time taps. Otherwise it has one.
