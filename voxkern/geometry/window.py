"""A window that slides along one axis."""

import math
from typing import NamedTuple


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class Axis(NamedTuple):
    """Output `o` reads input `o * stride + tap * dilation - before`, for each tap.

    A negative `after` excludes that many trailing elements from every window.
    """

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def padded_size(self) -> int:
        return self.before + self.size + self.after

    @property
    def output_size(self) -> int:
        return (self.padded_size - self.span) // self.stride + 1

    def with_padding(self, before: int, after: int) -> "Axis":
        return Axis(self.size, self.taps, self.stride, self.dilation, before, after)

    def with_outputs(self, count: int) -> "Axis":
        """Return this axis with the smallest input size that gives `count` outputs."""
        size = (count - 1) * self.stride + self.span - self.before - self.after
        return Axis(size, self.taps, self.stride, self.dilation, self.before, self.after)

    def section(self, start: int, size: int) -> "Axis":
        """Return the same windows over an input that is `size` elements of the padded axis, from `start`."""
        return self._replace(size=size, before=start, after=self.padded_size - start - size)


UNIT_AXIS = Axis(1, 1, 1, 1, 0, 0)


class Phase(NamedTuple):
    """A strided slice of the input gradient, which is a stride-1 convolution of the output gradient."""

    entries: slice  # indexes the input gradient
    taps: slice  # indexes the filter; these taps are applied in reverse
    axis: Axis  # that convolution's axis, whose padding is negative where it skips elements


def gradient_phases(axis: Axis) -> list[Phase]:
    """Split the input gradient by position modulo the stride. Phases that no tap reaches are left out."""
    common = math.gcd(axis.stride, axis.dilation)
    tap_step, dilation = axis.stride // common, axis.dilation // common
    phases = []
    for first_tap in range(min(tap_step, axis.taps)):
        # Through `first_tap`, output o feeds input (o + lead) * stride + start.
        lead, start = divmod(first_tap * axis.dilation - axis.before, axis.stride)
        if start >= axis.size:
            continue
        taps = ceil_div(axis.taps - first_tap, tap_step)
        length = ceil_div(axis.size - start, axis.stride)
        before, after = (taps - 1) * dilation + lead, length - axis.output_size - lead
        phases.append(
            Phase(
                entries=slice(start, None, axis.stride),
                taps=slice(first_tap, None, tap_step),
                axis=Axis(axis.output_size, taps, 1, dilation, before, after),
            )
        )
    return phases
