"""A norm's sizes, and which entries share their statistics."""

import math
from typing import NamedTuple

from voxkern.geometry.activation import NO_ACTIVATION, Activation

KINDS = ("group", "batch", "fixed", "rms")


class NormGeometry(NamedTuple):
    """A set is the entries that share their statistics. By `kind`, it is:

    group   some neighbouring channels of one sample. An instance norm has a group for each channel
    batch   one channel of every sample
    fixed   the same, but the statistics are constants, such as running ones
    rms     every channel at one position. The mean is not taken off
    """

    shape: tuple[int, ...]  # (N, C, *size)
    kind: str
    groups: int  # C, unless the kind is "group"
    eps: float
    activation: Activation = NO_ACTIVATION
    eps_is_floor: bool = False  # an RMS norm then takes max(mean square, eps), as `F.normalize` does

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def positions(self) -> int:
        return math.prod(self.shape[2:])

    @property
    def moments_shape(self) -> tuple[int, ...]:
        """A mean and a variance for each set. An RMS norm keeps none: its backward pass has them to hand."""
        if self.kind == "rms":
            return (0,)
        return self.shape[0] if self.kind == "group" else 1, self.groups, 2

    @property
    def set_size(self) -> int:
        if self.kind == "rms":
            return self.channels
        return self.positions * (self.channels // self.groups if self.kind == "group" else self.shape[0])
