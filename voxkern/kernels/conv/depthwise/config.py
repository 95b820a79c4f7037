"""The tunable choices of the depthwise kernels. M is row segments, and N is groups."""

from dataclasses import dataclass

from voxkern.runtime.config import Config


@dataclass(frozen=True)
class DepthwiseConfig(Config):
    """The config of fprop and dgrad."""

    min_block = 1

    block_m: int
    block_n: int
    num_warps: int
    diagonal: bool
    frames: int
    unroll: bool  # A step of the main loop takes a whole row of taps.
    block_w: int = 1  # The outputs in a segment.


@dataclass(frozen=True)
class DepthwiseGradientConfig(Config):
    """The config of wgrad."""

    min_block = 1

    block_m: int
    block_n: int
    num_warps: int
    diagonal: bool
    frames: int
    taps: int  # The most taps that a program takes, of those that feed one accumulator.
    splits: int
    block_w: int = 1  # The outputs in a segment.
