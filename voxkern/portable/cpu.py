"""Workarounds for cases where torch picks a slow or faulty CPU convolution kernel."""

import math
from typing import Any

import torch
from torch import Tensor

from voxkern import _torch
from voxkern.geometry.conv import ConvGeometry
from voxkern.portable.formats import in_format

_MIN_ONEDNN_PRODUCTS = 2**20  # Below this, setting up oneDNN takes longer than it saves.
_MIN_TAP_SUM_OUTPUTS = 2**14  # below this, one call per tap costs more than its arithmetic
_MAX_HALF_DEPTHWISE_SPAN = 7  # With avx512_bf16, oneDNN hangs on some windows of 33.


def should_force_onednn(
    input: Tensor, weight: Tensor, geometry: ConvGeometry, window: tuple[Any, ...]
) -> bool:
    """Whether oneDNN beats torch's im2col kernel, which also copies channels-last data in and out."""
    pays = input.stride(1) == 1 or _im2col_dominates(geometry)
    return pays and _may_replace_im2col(input, weight, geometry, window)


def should_force_onednn_gradients(
    input: Tensor, weight: Tensor, geometry: ConvGeometry, window: tuple[Any, ...]
) -> bool:
    """Whether oneDNN's gradients beat im2col. They pad a single channel to a whole SIMD vector."""
    pays = geometry.in_channels > 1 and _im2col_dominates(geometry)
    return pays and _may_replace_im2col(input, weight, geometry, window)


def _im2col_dominates(geometry: ConvGeometry) -> bool:
    """Whether the im2col buffer costs more than oneDNN's reordering of the weight and the output."""
    if geometry.taps <= math.prod(axis.stride for axis in geometry.axes):
        return False
    windows = math.prod(axis.output_size for axis in geometry.axes)
    return geometry.out_channels <= 2 * min(geometry.in_channels * geometry.taps, windows)


def _may_replace_im2col(
    input: Tensor, weight: Tensor, geometry: ConvGeometry, window: tuple[Any, ...]
) -> bool:
    """Whether oneDNN can replace im2col, which torch picks for one sample with few channels or frames."""
    return (
        input.is_cpu
        and input.dtype == torch.float32
        and input.dim() == 5  # At rank 1 torch would copy the input just to answer.
        and not geometry.transposed
        and math.prod(geometry.output_shape) * geometry.in_channels * geometry.taps >= _MIN_ONEDNN_PRODUCTS
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and _torch.conv_backend_name(input, weight, window) == "Slow3d"
    )


def should_widen(input: Tensor, weight: Tensor, geometry: ConvGeometry, window: tuple[Any, ...]) -> bool:
    """Whether to use float32. Emulated half precision is slow, and torch's own loops accumulate in it."""
    if not weight.is_cpu or weight.element_size() > 2:
        return False
    if any(axis.span > axis.size or axis.output_size == 1 < axis.stride for axis in geometry.axes):
        return True  # oneDNN's bfloat16 is wrong on some axes this short
    if _is_depthwise(geometry) and any(axis.span > _MAX_HALF_DEPTHWISE_SPAN for axis in geometry.axes):
        return True
    time = geometry.axes[0]
    if (
        len(geometry.axes) == 3
        and time.taps > 1
        and (time.padded_size - time.span) % time.stride > time.after
    ):
        return True  # Where no window reaches the last frame, oneDNN's input gradient can be garbage.
    flags: tuple[str, ...] = ("amx_bf16", "avx512_bf16") if weight.dtype == torch.bfloat16 else ("amx_fp16",)
    is_dilated = any(axis.dilation > 1 for axis in geometry.axes[:-1])
    if is_dilated and any(tensor.stride(1) <= tensor.stride(-1) for tensor in (input, weight)):
        # oneDNN's channels-last wgrad is wrong on some long rows, except in its AMX kernel.
        flags = () if _is_depthwise(geometry) else flags[:1]
    if not any(torch.cpu.get_capabilities().get(flag) for flag in flags):
        return True
    # oneDNN's transposed back end has no name to look for.
    return _torch.conv_backend_name(weight.new_empty(geometry.input_shape), weight, window).startswith("Slow")


def should_sum_taps(input: Tensor, geometry: ConvGeometry) -> bool:
    """Whether to run a float64 depthwise volume as one call per tap, which needs long contiguous rows.

    torch would run im2col and then use each copied element only once, which is slow for many taps.
    """
    return (
        input.is_cpu
        and input.dtype == torch.float64
        and _is_depthwise(geometry)
        and geometry.out_channels == 1
        and not geometry.transposed
        and len(geometry.axes) == 3
        and geometry.taps >= 8
        and all(axis.stride == axis.dilation == 1 for axis in geometry.axes)
        and geometry.axes[-1].output_size >= 8
        and math.prod(geometry.output_shape) >= _MIN_TAP_SUM_OUTPUTS
    )


def _is_depthwise(geometry: ConvGeometry) -> bool:
    return geometry.in_channels == 1 and geometry.groups > 1


def overruns_in_channels_last(geometry: ConvGeometry) -> bool:
    """Whether oneDNN's wgrad would corrupt the heap: a strided pointwise layer of under 16 channels does."""
    is_pointwise = all(axis.taps == 1 and axis.before == 0 for axis in geometry.axes)
    return is_pointwise and any(axis.stride > 1 for axis in geometry.axes) and geometry.in_channels < 16


def unambiguous(weight: Tensor) -> Tensor:
    """Normalise the strides of unit axes. With some, torch misreads the format, and raises or is wrong."""
    if not weight.is_cpu or 1 not in weight.shape:
        return weight
    # torch's slow_conv2d also fails on some weights that are clearly channels-last.
    return in_format(weight, weight.dim() == 5 and not weight.is_contiguous())
