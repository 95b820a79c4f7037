"""Which form of a pass a layer takes. It depends on the layer alone, never on the config.

depthwise   groups too small for a matrix tile are multiplied entry by entry
pointwise   no entry is in two windows, so the pass is one GEMM with no taps in K
thin        too few channels for a vector, so the taps along w are unfolded into channels
folded      too few channels in the result for a tile, so each tap along w has its own, added up later
general     an implicit GEMM, or a diagonal walk
"""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

import torch

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import Axis, ceil_div
from voxkern.kernels.vectors import VECTOR_BYTES, padded_channels

Form: TypeAlias = Literal["depthwise", "pointwise", "thin", "folded", "general"]

_MOST_DEPTHWISE_PAIRS = 16  # of an input and an output channel, in a group
_FEWEST_FINE_GROUPS = 4
_MOST_CELL_TAPS = 27
_MOST_FOLDED_CHANNELS, _MOST_FOLDED_COLUMNS = 4, 32


def forward_form(geometry: ConvGeometry, dtype: torch.dtype) -> Form:
    """Of the forward pass and of the weight gradient."""
    if is_depthwise(geometry):
        return "depthwise"
    if geometry.upsample:
        return "general"
    return "pointwise" if is_pointwise(geometry) else "thin" if _is_thin(geometry, dtype) else "general"


def gradient_form(geometry: ConvGeometry) -> Form:
    """Of the input gradient."""
    if is_depthwise(geometry):
        return "depthwise"
    if _has_disjoint_windows(geometry):
        return "pointwise"
    time, down, _ = geometry.axes
    room = geometry.out_channels // (time.stride * down.stride)
    return "folded" if _folds(geometry, geometry.in_channels, room) else "general"


def folds_forward(geometry: ConvGeometry) -> bool:
    """The weight gradient of such a layer has the general form."""
    is_plain = geometry.axes[2].stride == 1 and not geometry.upsample
    return is_plain and _folds(geometry, geometry.out_channels, geometry.in_channels // 4)


def is_depthwise(geometry: ConvGeometry) -> bool:
    inputs, outputs = geometry.in_channels, geometry.out_channels
    fewest = 2 if min(inputs, outputs) == 1 else _FEWEST_FINE_GROUPS
    return geometry.groups >= fewest and inputs * outputs <= _MOST_DEPTHWISE_PAIRS


def can_sum_diagonally(time: Axis) -> bool:
    """Whether neighbouring output frames read the same input frames, one tap apart."""
    return time.taps > 1 and time.stride == 1 and time.dilation == 1


def diagonal_accumulators(time: Axis, depthwise: bool) -> int:
    """The most output frames that one frame feeds in a walk. A depthwise one may have a stride of 2."""
    can_walk = can_sum_diagonally(time) or (depthwise and time.stride == 2 and time.dilation == 1)
    return ceil_div(time.taps, time.stride) if can_walk else 1


def axis_of_lines(axes: Sequence[Axis]) -> int:
    """Along which a cell's lines lie: h if they share their inputs there, and otherwise time."""
    return 1 if can_sum_diagonally(axes[1]) else 0


def phases_fit_a_cell(geometry: ConvGeometry) -> bool:
    """Whether one program can hold all the phases of a strided input gradient, and the filters of a step."""
    strided = [axis for axis in geometry.axes if axis.stride > 1]
    is_halved = all(axis.stride == 2 for axis in strided) and gradient_form(geometry) == "general"
    return bool(strided) and is_halved and math.prod(axis.taps for axis in strided) <= _MOST_CELL_TAPS


def _has_disjoint_windows(geometry: ConvGeometry) -> bool:
    """Every entry is in at most one window, and no window meets padding."""
    return geometry.groups == 1 and all(
        axis.span == axis.taps <= axis.stride
        and axis.before == 0
        and (axis.output_size - 1) * axis.stride + axis.taps <= axis.size
        for axis in geometry.axes
    )


def is_pointwise(geometry: ConvGeometry) -> bool:
    return geometry.groups == 1 and all(
        axis.taps == axis.stride == 1 and axis.before == axis.after == 0 for axis in geometry.axes
    )


def _is_thin(geometry: ConvGeometry, dtype: torch.dtype) -> bool:
    """Its channels do not fill a vector, and unfolding takes little room beside the input or the output."""
    line, channels = geometry.axes[2], geometry.in_channels
    room = max(geometry.out_channels, 2 * channels * line.stride)
    return (
        geometry.groups == 1
        and line.taps > 1
        and channels * dtype.itemsize < VECTOR_BYTES
        and padded_channels(line.taps * channels, dtype) <= room
    )


def _folds(geometry: ConvGeometry, channels: int, room: int) -> bool:
    """A line of taps fits in a tile's columns, and their sums take no more than `room` channels."""
    line = geometry.axes[2]
    return (
        geometry.groups == 1
        and geometry.padding_mode == "zeros"
        and line.span == line.taps > 1
        and channels <= _MOST_FOLDED_CHANNELS
        and line.taps * channels <= min(_MOST_FOLDED_COLUMNS, room)
    )


def unfolded(geometry: ConvGeometry) -> ConvGeometry:
    """The same convolution, of an input whose channels are the taps along w."""
    t, h, w = geometry.axes
    return geometry._replace(
        in_channels=w.taps * geometry.in_channels, axes=(t, h, Axis(w.output_size, 1, 1, 1, 0, 0))
    )


def forward_product(geometry: ConvGeometry, dtype: torch.dtype) -> ConvGeometry:
    """What the kernels of the forward pass and of the weight gradient see."""
    return unfolded(geometry) if forward_form(geometry, dtype) == "thin" else geometry


def gradient_layer(geometry: ConvGeometry) -> ConvGeometry:
    """The layer whose input gradient the matrix kernels compute."""
    return unfolded(geometry) if gradient_form(geometry) == "folded" else geometry


def forward_layer(geometry: ConvGeometry) -> ConvGeometry:
    """The layer whose forward pass they compute."""
    if not folds_forward(geometry):
        return geometry
    t, h, w = geometry.axes
    return geometry._replace(
        out_channels=w.taps * geometry.out_channels, axes=(t, h, Axis(w.size, 1, 1, 1, 0, 0))
    )


def gradient_product(geometry: ConvGeometry) -> ConvGeometry:
    """What the kernel of the input gradient sees, in its largest launch."""
    if not _has_disjoint_windows(geometry):
        return geometry.largest_gradient_phase()
    axes = tuple(Axis(axis.output_size, 1, 1, 1, 0, 0) for axis in geometry.axes)
    columns = geometry.taps * geometry.in_channels
    return ConvGeometry(geometry.batch, 1, geometry.out_channels, columns, axes, "zeros")
