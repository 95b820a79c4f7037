"""The statement of a convolution problem. It holds no tensors."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch

from voxkern.geometry.activation import NO_ACTIVATION, Activation
from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.coords import Coords
from voxkern.geometry.window import Axis, ceil_div

_MAX_DEPTHWISE_PAIRS = 16  # Pairs of an input and an output channel, in a group.
_MIN_SMALL_GROUPS = 4


class Fusion(NamedTuple):
    """The work that joins a convolution, in the order in which it is applied."""

    parts: tuple[int, ...] = ()  # The channels of each concatenated input. Only the fused ops give them.
    cache: int = 0  # The number of cached frames before the input. The geometry counts them too.
    normed: Activation | None = None  # If set, the input is normalised and then given this activation.
    coords: Coords | None = None  # CoordConv's channels. The geometry does not count them.
    bias: bool = False
    affine: bool = False  # Each output channel is scaled and offset.
    residual: bool = False
    keeps_sums: bool = False  # The activation's input is the second result.
    activation: Activation = NO_ACTIVATION
    gives_moments: bool = False  # The output's moments, [N, C, 2], are the last result.


@dataclass(frozen=True)
class ConvProblem:
    name: str  # "forward", "input_gradient", "weight_gradient" or "bias_gradient"
    geometry: ConvGeometry
    dtype: torch.dtype
    tf32: bool
    input_channels_last: bool
    channels_last: bool  # The layout of every other tensor.
    fusion: Fusion = Fusion()  # noqa: RUF009

    @property
    def direction(self) -> str:
        return direction_of(self.name, self.geometry.transposed)

    def fused(self, **changes: Any) -> Self:
        return replace(self, fusion=self.fusion._replace(**changes))


def direction_of(pass_name: str, transposed: bool) -> str:
    """Return "fprop", "dgrad", "wgrad" or "bias". A transposed convolution swaps the first two."""
    forward, backward = ("dgrad", "fprop") if transposed else ("fprop", "dgrad")
    return {"forward": forward, "input_gradient": backward, "weight_gradient": "wgrad"}.get(pass_name, "bias")


def is_depthwise(geometry: ConvGeometry) -> bool:
    """Return whether the groups are too small for a tensor-core tile."""
    inputs, outputs = geometry.in_channels, geometry.out_channels
    min_groups = 2 if min(inputs, outputs) == 1 else _MIN_SMALL_GROUPS
    return geometry.groups >= min_groups and inputs * outputs <= _MAX_DEPTHWISE_PAIRS


def can_sum_diagonally(axis: Axis) -> bool:
    """Return whether neighbouring outputs read the same inputs, one tap apart."""
    return axis.taps > 1 and axis.stride == 1 and axis.dilation == 1


def diagonal_accumulators(time: Axis, depthwise: bool) -> int:
    """Return the accumulators in flight in a depth loop. Only a depthwise one may have a stride of 2."""
    can_loop = can_sum_diagonally(time) or (depthwise and time.stride == 2 and time.dilation == 1)
    return ceil_div(time.taps, time.stride) if can_loop else 1
