"""Which GEMM a problem becomes. That depends on the problem alone, never on the config.

im2col   The input has too few channels for a vector, so the taps along w become channels.
col2im   The result has too few channels for a tile, so each tap along w gets its own, to be summed later.
"""

import math
from collections.abc import Sequence

import torch

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import Axis
from voxkern.kernels.conv.problem import ConvProblem, can_sum_diagonally
from voxkern.kernels.vectors import VECTOR_BYTES, padded_channels

_MAX_PHASE_TAPS = 27
_MAX_COL2IM_CHANNELS, _MAX_COL2IM_COLUMNS = 4, 32


def uses_im2col(geometry: ConvGeometry, dtype: torch.dtype) -> bool:
    """Return whether the channels fill no vector, and the copy is small beside the input or the output."""
    w, channels = geometry.axes[2], geometry.in_channels
    room = max(geometry.out_channels, 2 * channels * w.stride)
    is_narrow = channels * dtype.itemsize < VECTOR_BYTES and padded_channels(w.taps * channels, dtype) <= room
    return is_narrow and geometry.groups == 1 and w.taps > 1 and not geometry.upsample


def uses_col2im(problem: ConvProblem) -> bool:
    """Return whether a row of taps fits in a tile's columns, and its sums are small beside the operand."""
    geometry, (t, h, w) = problem.geometry, problem.geometry.axes
    if problem.direction == "fprop" and w.stride == 1 and not geometry.upsample:
        channels, room = geometry.out_channels, geometry.in_channels // 4
    elif problem.direction == "dgrad" and not _has_disjoint_windows(geometry):
        channels, room = geometry.in_channels, geometry.out_channels // (t.stride * h.stride)
    else:
        return False
    fits = channels <= _MAX_COL2IM_CHANNELS and w.taps * channels <= min(_MAX_COL2IM_COLUMNS, room)
    return fits and geometry.groups == 1 and geometry.padding_mode == "zeros" and w.span == w.taps > 1


def after_im2col(geometry: ConvGeometry) -> ConvGeometry:
    """Return the same convolution, of an input whose channels are the taps along w."""
    t, h, w = geometry.axes
    return geometry._replace(in_channels=w.taps * geometry.in_channels, axes=(t, h, _untapped(w.output_size)))


def gemm_layer(problem: ConvProblem) -> ConvGeometry:
    """Return the layer that the GEMM kernels run, which lacks the taps that col2im sums afterwards."""
    geometry, (t, h, w) = problem.geometry, problem.geometry.axes
    if not uses_col2im(problem):
        return geometry
    if problem.direction == "dgrad":
        return after_im2col(geometry)
    return geometry._replace(out_channels=w.taps * geometry.out_channels, axes=(t, h, _untapped(w.size)))


def product(problem: ConvProblem) -> ConvGeometry:
    """Return the convolution that the largest launch computes, which the tile sizes have to suit."""
    layer = gemm_layer(problem)
    if problem.direction != "dgrad":
        return after_im2col(layer) if uses_im2col(layer, problem.dtype) else layer
    if not _has_disjoint_windows(layer):
        return layer.largest_gradient_phase()
    axes = tuple(_untapped(axis.output_size) for axis in layer.axes)
    return ConvGeometry(layer.batch, 1, layer.out_channels, layer.taps * layer.in_channels, axes, "zeros")


def is_plain_gemm(problem: ConvProblem) -> bool:
    """Return whether K has no taps, and nothing is fused into the loads. `pointwise` runs such problems."""
    layer, fusion = gemm_layer(problem), problem.fusion
    if problem.direction == "dgrad":
        return _has_disjoint_windows(layer)
    return is_pointwise(layer) and not (layer.upsample or fusion.normed or fusion.cache or fusion.parts[1:])


def is_pointwise(geometry: ConvGeometry) -> bool:
    return geometry.groups == 1 and all(
        axis.taps == axis.stride == 1 and axis.before == axis.after == 0 for axis in geometry.axes
    )


def axis_of_output_rows(axes: Sequence[Axis]) -> int:
    """Return the axis of a multi-accumulator tile's output rows: h if they share inputs there, else time."""
    return 1 if can_sum_diagonally(axes[1]) else 0


def phases_fit_a_tile(layer: ConvGeometry) -> bool:
    """Return whether one program can hold all the phases of a strided dgrad, and the filters of a step."""
    strided = [axis for axis in layer.axes if axis.stride > 1]
    is_halved = all(axis.stride == 2 for axis in strided) and not _has_disjoint_windows(layer)
    return bool(strided) and is_halved and math.prod(axis.taps for axis in strided) <= _MAX_PHASE_TAPS


def _has_disjoint_windows(geometry: ConvGeometry) -> bool:
    """Return whether every element is in at most one window, and no window meets padding."""
    return geometry.groups == 1 and all(
        axis.span == axis.taps <= axis.stride
        and axis.before == 0
        and (axis.output_size - 1) * axis.stride + axis.taps <= axis.size
        for axis in geometry.axes
    )


def _untapped(size: int) -> Axis:
    return Axis(size, 1, 1, 1, 0, 0)
