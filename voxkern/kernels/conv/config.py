"""The tunable choices of the convolution kernels. Any values give the right result, if they compile."""

from dataclasses import dataclass, field

from voxkern.geometry.window import ceil_div, next_power_of_two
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
class BiasGradientConfig(Config):
    programs: int  # about that many share the sum


def block_for(size: int, largest: int) -> int:
    """Return the power of two that covers `size`; or else `largest`, or its half if that pads much less."""
    if size <= largest:
        return next_power_of_two(size)
    halved = ceil_div(size, largest // 2) * (largest // 2)
    return largest // 2 if halved < 0.85 * ceil_div(size, largest) * largest else largest
