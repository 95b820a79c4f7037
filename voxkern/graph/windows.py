"""A convolution's padding in the model's own rank. Its settings always describe a volume."""

from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import Node

from voxkern.graph.nodes import options, value
from voxkern.ops.conv import UNIT_AXES
from voxkern.ops.library.conv import ConvSettings


class Window(NamedTuple):
    axes: list[int]  # where each spatial axis lies in the volume
    sides: list[tuple[int, int]]  # the padding before and after each
    modes: list[str]

    @classmethod
    def of(cls, layer: Node) -> "Window":
        settings, units = options(layer)["settings"], UNIT_AXES[value(options(layer)["weight"]).dim() - 2]
        axes = [axis for axis in range(3) if axis not in units]
        modes = settings.time_padding_mode, settings.height_padding_mode, None
        sides = [(settings.padding[2 * axis], settings.padding[2 * axis + 1]) for axis in axes]
        return cls(axes, sides, [modes[axis] or settings.padding_mode for axis in axes])

    def after(self, sides: Sequence[tuple[int, int]], mode: str) -> "Window | None":
        """Return the window that first pads by `sides`, or None if no one padding does both."""
        totals, modes = [], []
        for inner, outer, own_mode in zip(sides, self.sides, self.modes, strict=True):
            if any(inner) and any(outer) and (own_mode != mode or mode not in ("zeros", "replicate")):
                return None
            totals.append((inner[0] + outer[0], inner[1] + outer[1]))
            modes.append(mode if any(inner) else own_mode)
        return Window(self.axes, totals, modes) if min(map(min, totals)) >= 0 else None

    def applied_to(self, settings: ConvSettings) -> ConvSettings:
        sides, last = dict(zip(self.axes, self.sides, strict=True)), self.modes[-1]
        modes = {axis: mode for axis, mode in zip(self.axes, self.modes, strict=True) if mode != last}
        return settings._replace(
            padding=[side for axis in range(3) for side in sides.get(axis, (0, 0))],
            padding_mode=last,
            time_padding_mode=modes.get(0),
            height_padding_mode=modes.get(1),
        )
