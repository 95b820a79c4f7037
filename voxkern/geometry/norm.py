"""Normalisation geometry: the sizes, and which elements share statistics."""

import math
from typing import NamedTuple

from voxkern.geometry.activation import NO_ACTIVATION, Activation

KINDS = ("group", "batch", "fixed", "rms")


class NormGeometry(NamedTuple):
    """The sizes of a norm. A "set" is the elements that share statistics, and depends on `kind`:

    group   adjacent channels of one sample. An instance norm has one group per channel
    batch   one channel of every sample
    fixed   the same as batch, but the statistics are constants, such as running statistics
    rms     every channel at one position. The mean is not subtracted
    """

    shape: tuple[int, ...]  # (N, C, *size)
    kind: str
    groups: int  # C, unless the kind is "group"
    eps: float
    activation: Activation = NO_ACTIVATION
    eps_is_floor: bool = False  # If set, an RMS norm uses max(mean square, eps), as `F.normalize` does.

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def positions(self) -> int:
        return math.prod(self.shape[2:])

    @property
    def moments_shape(self) -> tuple[int, ...]:
        """The shape of the sets' means and variances. An RMS norm saves none: backward recomputes them."""
        if self.kind == "rms":
            return (0,)
        return self.shape[0] if self.kind == "group" else 1, self.groups, 2

    @property
    def set_size(self) -> int:
        if self.kind == "rms":
            return self.channels
        return self.positions * (self.channels // self.groups if self.kind == "group" else self.shape[0])
