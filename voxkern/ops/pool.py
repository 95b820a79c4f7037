"""The public pooling functions. Every rank runs as a volume."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]

from voxkern import _torch
from voxkern.distributed.shards import is_sharded, refuse
from voxkern.geometry import arguments
from voxkern.geometry.arguments import Padding, PerAxis
from voxkern.geometry.axes import STANDARD_AXES, NamedAxes, Names, named_axes
from voxkern.geometry.pool import pool_geometry
from voxkern.ops import sharded, tensors, tracing, views
from voxkern.ops.checked import checked_once
from voxkern.ops.library import pool as library
from voxkern.ops.library.pool import PoolSettings
from voxkern.portable.argmax import tap_dtype
from voxkern.runtime import dispatch


def max_pool1d(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    layout: Names | None = None,
    spatial: Names | None = None,
) -> Any:
    """`torch.nn.functional.max_pool1d`, with the padding options of `max_pool3d`."""
    axes = NamedAxes(layout, spatial)
    return max_pool(1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices, axes)


def max_pool2d(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    layout: Names | None = None,
    spatial: Names | None = None,
) -> Any:
    """`torch.nn.functional.max_pool2d`, with the padding options of `max_pool3d`."""
    axes = NamedAxes(layout, spatial)
    return max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices, axes)


def max_pool3d(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    layout: Names | None = None,
    spatial: Names | None = None,
) -> Any:
    """`torch.nn.functional.max_pool3d`, through Triton kernels on a GPU.

    Args:
        input: (N, C, D, H, W) or (C, D, H, W), with any strides.
        kernel_size: an int, or one for each axis.
        stride: an int, or one for each axis; `kernel_size` by default.
        padding: given in any way that `conv3d` accepts. Padding is never a window's maximum.
        dilation: an int, or one for each axis.
        ceil_mode: keep a last window that overhangs the padding, if it starts before the input ends.
        return_indices: also return each maximum's int64 index in its flattened volume.
        layout, spatial: as for `conv3d`. Indices count through the axes in the order of `spatial`.

    Returns:
        (N, C, D', H', W') in the input's memory format, or a pair of that and the indices.
    """
    axes = NamedAxes(layout, spatial)
    return max_pool(3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices, axes)


def avg_pool1d(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    layout: Names | None = None,
    spatial: Names | None = None,
) -> Tensor:
    """`torch.nn.functional.avg_pool1d`, with the padding options of `avg_pool3d`."""
    axes = NamedAxes(layout, spatial)
    return avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, None, axes)


def avg_pool2d(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    layout: Names | None = None,
    spatial: Names | None = None,
) -> Tensor:
    """`torch.nn.functional.avg_pool2d`, with the padding options of `avg_pool3d`."""
    window = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return avg_pool(2, input, *window, NamedAxes(layout, spatial))


def avg_pool3d(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    layout: Names | None = None,
    spatial: Names | None = None,
) -> Tensor:
    """`torch.nn.functional.avg_pool3d`, through Triton kernels on a GPU.

    Args:
        input, kernel_size, stride, padding, ceil_mode, layout, spatial: as in `max_pool3d`.
            Padding holds zeros.
        count_include_pad: whether padding counts in the divisor. The overhang of `ceil_mode` never does.
        divisor_override: divide every sum by this instead.

    Returns:
        (N, C, D', H', W'), in the input's memory format.
    """
    window = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return avg_pool(3, input, *window, NamedAxes(layout, spatial))


def max_pool(
    rank: int,
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: Padding,
    dilation: PerAxis,
    ceil_mode: bool,
    return_indices: bool,
    axes: NamedAxes = STANDARD_AXES,
) -> Any:
    window = kernel_size, stride, padding, dilation, ceil_mode, True, None
    axes, settings = checked_once(_checked, (input,), (rank, *axes, *window))
    return_indices = arguments.flag("return_indices", return_indices, False)
    batched = views.batched(input, rank, axes)
    volume = views.as_volume(batched if return_indices else _autocast(batched, rank))
    if is_tracing():
        tracing.pin_same_padding(padding, volume.shape[2:], settings.geometry(tensors.shape_of(volume)).axes)
    argmax_dtype = None
    if return_indices:
        if is_sharded(input):
            refuse("max pooling with return_indices=True")
        argmax_dtype = torch.int64
    elif _torch.is_transformed() or (torch.is_grad_enabled() and input.requires_grad):
        # The torch fallback produces int64 indices, and converting them to tap numbers would slow it.
        in_torch = dispatch.never_runs_kernels(settings.backend, input)
        argmax_dtype = torch.int64 if in_torch else tap_dtype(math.prod(settings.kernel))
    output, argmax = (sharded if is_sharded(input) else library).max_pool(volume, argmax_dtype, settings)
    output = _like_input(output, input, rank, axes)
    return (output, _like_input(argmax, input, rank, axes)) if return_indices else output


def avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: Padding,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
    axes: NamedAxes = STANDARD_AXES,
) -> Tensor:
    window = kernel_size, stride, padding, 1, ceil_mode, count_include_pad, divisor_override
    axes, settings = checked_once(_checked, (input,), (rank, *axes, *window))
    volume = views.as_volume(_autocast(views.batched(input, rank, axes), rank))
    if is_tracing():
        tracing.pin_same_padding(padding, volume.shape[2:], settings.geometry(tensors.shape_of(volume)).axes)
    output = (sharded if is_sharded(input) else library).avg_pool(volume, settings)
    return _like_input(output, input, rank, axes)


def _autocast(input: Tensor, rank: int) -> Tensor:
    """Autocast leaves torch's pooling alone, except that on a CPU it runs the 3D ops in float32."""
    widens = rank == 3 and input.is_cpu and input.dtype != torch.float64 and torch.is_autocast_enabled("cpu")
    return input.float() if widens else input


def _like_input(volume: Tensor, input: Tensor, rank: int, axes: NamedAxes) -> Tensor:
    return views.like_input(views.with_rank(volume, rank), input, axes)


def _checked(
    input: Tensor, rank: int, layout: Names | None, spatial: Names | None, *window: Any
) -> tuple[NamedAxes, PoolSettings]:
    names = named_axes(layout, spatial, rank)
    batched = views.batched(input, rank, names)
    tensors.check_is_real("input", batched)
    geometry = pool_geometry(batched.shape, *window, names=names)
    axes = geometry.as_volume().axes
    return names, PoolSettings(
        [axis.taps for axis in axes],
        [axis.stride for axis in axes],
        [side for axis in axes for side in (axis.before, axis.after)],
        [axis.dilation for axis in axes],
        geometry.ceil_mode,
        geometry.count_include_pad,
        geometry.divisor_override,
        views.wants_channels_last(names, views.as_volume(batched)),
        dispatch.current_choice(),
    )
