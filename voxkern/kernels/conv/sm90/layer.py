"""A problem, restated as the forward convolution that the Hopper kernels compute.

dgrad is a forward convolution of dy with the filters reversed and transposed. Where the layer has a stride of
2, dy is upsampled with zeros between its elements. The kernels multiply none of those zeros.
"""

import math
from typing import NamedTuple

import torch

from voxkern.geometry.window import UNIT_AXIS, Axis
from voxkern.kernels.conv.problem import ConvProblem

_MAX_POSITIONS = 2**31 - 2**20  # Positions are int32. Their offsets, in elements, are int64.


class Layer(NamedTuple):
    batch: int
    parts: tuple[int, ...]  # The channels of each concatenated input.
    filters: int
    axes: tuple[Axis, ...]  # For dgrad, the padding counts elements of dy with its zeros.
    padding_modes: tuple[str, ...]
    output_size: tuple[int, ...]
    phases: tuple[int, ...]  # A dgrad's strides: each input position gives this many outputs on each axis.
    is_2d: bool  # t and h have changed places, since other algorithms take a conv2d's H for time.
    has_coords: bool

    @property
    def channels(self) -> int:
        return sum(self.parts)

    @property
    def time(self) -> Axis:
        return self.axes[0]

    @property
    def has_diagonal(self) -> bool:
        """Whether each input frame feeds three neighbouring output frames, of its own size."""
        return self.time.taps == 3 and self.time.stride == 1 and self.phases == (1, 1, 1)


def layer_of(problem: ConvProblem) -> Layer:
    geometry, fusion = problem.geometry, problem.fusion
    is_2d = geometry.axes[1] == UNIT_AXIS
    order = (1, 0, 2) if is_2d else (0, 1, 2)
    axes, modes = tuple(geometry.axes[i] for i in order), tuple(geometry.padding_modes[i] for i in order)
    parts, filters = fusion.parts or (geometry.in_channels,), geometry.out_channels
    size, phases = tuple(axis.output_size for axis in axes), (1,) * len(axes)
    if problem.direction == "dgrad":
        parts, filters = (geometry.out_channels,), geometry.in_channels
        size, phases = tuple(axis.size for axis in axes), tuple(axis.stride for axis in axes)
        axes = tuple(Axis(a.output_size, a.taps, 1, a.dilation, a.taps - 1 - a.before, 0) for a in axes)
    return Layer(geometry.batch, parts, filters, axes, modes, size, phases, is_2d, fusion.coords is not None)


def is_supported(problem: ConvProblem) -> bool:
    """Return whether halo tiles can compute the problem. Each kernel adds conditions of its own."""
    geometry, layer = problem.geometry, layer_of(problem)
    time, *plane = layer.axes
    has_window = all(axis.taps == 3 and axis.stride == 1 for axis in plane) and time.taps <= 3
    # Every output must meet a tap, and dgrad of padding that copies needs borders, which only igemm adds.
    has_phases = all(count <= min(axis.taps, 2) for count, axis in zip(layer.phases, layer.axes, strict=True))
    has_borders = problem.direction == "dgrad" and set(layer.padding_modes) != {"zeros"}
    return (
        problem.dtype in (torch.float16, torch.bfloat16)
        and geometry.groups == 1
        and all(count % 16 == 0 for count in (*layer.parts, layer.filters))
        and (has_window and all(axis.span == axis.taps for axis in layer.axes))
        and (has_phases and not has_borders)
        and problem.fusion.normed is None
        and (problem.channels_last or problem.direction == "wgrad")
        and geometry.batch * math.prod(axis.padded_size for axis in geometry.axes) < _MAX_POSITIONS
    )
