"""The tunable choices that several convolution algorithms share. Any values that compile are correct."""

from dataclasses import dataclass, field

from voxkern.geometry.window import ceil_div, next_power_of_two
from voxkern.runtime.config import Config

REVISION = 2  # Raise it when a change to these kernels makes stored timings misleading.


@dataclass(frozen=True)
class MatrixConfig(Config):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    diagonal: bool  # Use a depth loop, with an accumulator per time tap, if the time axis allows it.
    frames: int  # The most frames that one depth loop covers.
    slices: int = field(default=1, kw_only=True)  # N sub-tiles a program, if they divide the filters.


@dataclass(frozen=True)
class ConvConfig(MatrixConfig):
    """The config of fprop and dgrad: M is output blocks, N output channels, and K (tap, channel) pairs."""

    splits: int = 1  # The largest split-K count. A depth loop ignores it.
    lines: int = field(default=1, kw_only=True)  # The output rows of a multi-accumulator tile.
    phases: bool = field(default=False, kw_only=True)  # One tile holds every stride phase of a dgrad.


@dataclass(frozen=True)
class WeightGradientConfig(MatrixConfig):
    """The config of wgrad: M is (tap, channel) pairs, N output channels, and K positions."""

    splits: int  # The largest split-K count.
    shifts_lines: bool = field(default=False, kw_only=True)  # Taps along h have an accumulator each too.
    step_frames: int = field(default=1, kw_only=True)  # The frames that one step of the main loop takes.


@dataclass(frozen=True)
class BiasGradientConfig(Config):
    programs: int  # About this many programs share the sum.


def block_for(size: int, largest: int) -> int:
    """Return the power of two that covers `size`; or else `largest`, or its half if that pads much less."""
    if size <= largest:
        return next_power_of_two(size)
    halved = ceil_div(size, largest // 2) * (largest // 2)
    return largest // 2 if halved < 0.85 * ceil_div(size, largest) * largest else largest
