"""The tunable choices of the convolution kernels. Any values give the right result, if they compile."""

from dataclasses import dataclass, field

from voxkern.runtime.config import Config

REVISION = 2  # raise it when a change to these kernels makes stored timings misleading


@dataclass(frozen=True)
class MatrixConfig(Config):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    diagonal: bool  # keep an accumulator per time tap, where the time axis allows it
    frames: int  # the most frames that one walk along time covers
    slices: int = field(default=1, kw_only=True)  # tiles of N in a program, if they divide the filters


@dataclass(frozen=True)
class ConvConfig(MatrixConfig):
    """The forward pass and the input gradient: M is cells, N output channels, K (tap, channel) pairs."""

    splits: int = 1  # the most programs that share one tile's sum, outside the diagonal form
    lines: int = field(default=1, kw_only=True)  # of a cell
    phases: bool = field(default=False, kw_only=True)  # a cell holds all of a strided input gradient's


@dataclass(frozen=True)
class WeightGradientConfig(MatrixConfig):
    """M is (tap, channel) pairs, N output channels, K positions."""

    splits: int  # the most programs that share one tile's sum
    shifts_lines: bool = field(default=False, kw_only=True)  # an accumulator per tap along h too
    step_frames: int = field(default=1, kw_only=True)  # that a step of the main loop takes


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


@dataclass(frozen=True)
class BiasGradientConfig(Config):
    programs: int  # about that many share the sum
