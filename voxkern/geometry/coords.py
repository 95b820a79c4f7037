"""Coordinate channels, and the zones of a convolution over them.

A zone is a range of outputs whose windows have the same taps in the padding. Within a zone, each tap's input
index is affine in the output index in every padding mode, so a weighted sum of coordinates is affine too.
"""

from typing import NamedTuple

from voxkern.geometry.window import Axis, ceil_div


class Coords(NamedTuple):
    """One coordinate channel for each of a volume's last `rank` axes, then an optional radius channel."""

    rank: int
    radius: bool
    radius_center: float

    @property
    def channels(self) -> int:
        return self.rank + self.radius


def zone_of(axis: Axis, output: int) -> int:
    """Return an output's zone number: the taps that have reached the input plus those that have passed it."""
    start = output * axis.stride - axis.before
    return sum(
        axis.taps - min(ceil_div(max(edge - start, 0), axis.dilation), axis.taps) for edge in (0, axis.size)
    )


def zones(axis: Axis) -> range:
    """Return the zone numbers along an axis. A stride can leave some zones empty."""
    return range(zone_of(axis, 0), zone_of(axis, axis.output_size - 1) + 1)
