"""The tunable choices of the depthwise kernels. M is row segments, and N is groups."""

from dataclasses import dataclass

from voxkern.runtime.config import Config


@dataclass(frozen=True)
class DepthwiseConfig(Config):
    """The forward pass and the input gradient: M is runs of outputs along w, N groups."""

    least_block = 1

    block_m: int
    block_n: int
    num_warps: int
    diagonal: bool
    frames: int
    unroll: bool  # a step of the main loop takes a whole line of taps
    block_w: int = 1  # the outputs in a run


@dataclass(frozen=True)
class DepthwiseGradientConfig(Config):
    """The weight gradient: M is runs of outputs along w, N groups."""

    least_block = 1

    block_m: int
    block_n: int
    num_warps: int
    diagonal: bool
    frames: int
    taps: int  # the most that a program takes, of those that feed one accumulator
    splits: int
    block_w: int = 1  # the outputs in a run
