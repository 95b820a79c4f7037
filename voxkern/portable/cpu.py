"""Where torch's own choice of a CPU convolution is many times slower than another that it has."""

import math
from typing import Any

import torch
from torch import Tensor

from voxkern import _torch
from voxkern.geometry.conv import ConvGeometry
from voxkern.portable.formats import in_format

_FEWEST_PRODUCTS = 2**20  # below that, setting oneDNN up takes longer than it saves
_FEWEST_SUMS = 2**14  # below that, a call for each tap takes longer than its arithmetic
_LONGEST_HALF_DEPTHWISE = 7  # with avx512_bf16, oneDNN never returns from some windows of 33


def should_force_onednn(
    input: Tensor, weight: Tensor, geometry: ConvGeometry, window: tuple[Any, ...]
) -> bool:
    """torch's unfolding kernel is contiguous only, so channels-last would cost a copy each way as well."""
    pays = input.stride(1) == 1 or _is_mostly_unfolding(geometry)
    return pays and _may_replace_unfolding(input, weight, geometry, window)


def should_force_onednn_gradients(
    input: Tensor, weight: Tensor, geometry: ConvGeometry, window: tuple[Any, ...]
) -> bool:
    """They pad a lone channel to a whole vector."""
    pays = geometry.in_channels > 1 and _is_mostly_unfolding(geometry)
    return pays and _may_replace_unfolding(input, weight, geometry, window)


def _is_mostly_unfolding(geometry: ConvGeometry) -> bool:
    """oneDNN saves the unfolded input, but reorders the weight and the output, which may be far larger."""
    if geometry.taps <= math.prod(axis.stride for axis in geometry.axes):
        return False
    windows = math.prod(axis.output_size for axis in geometry.axes)
    return geometry.out_channels <= 2 * min(geometry.in_channels * geometry.taps, windows)


def _may_replace_unfolding(
    input: Tensor, weight: Tensor, geometry: ConvGeometry, window: tuple[Any, ...]
) -> bool:
    """For one sample with few channels or frames, torch unfolds every window and calls a GEMM."""
    return (
        input.is_cpu
        and input.dtype == torch.float32
        and input.dim() == 5  # at rank 1 torch would copy the input just to answer
        and not geometry.transposed
        and math.prod(geometry.output_shape) * geometry.in_channels * geometry.taps >= _FEWEST_PRODUCTS
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and _torch.conv_backend_name(input, weight, window) == "Slow3d"
    )


def should_widen(input: Tensor, weight: Tensor, geometry: ConvGeometry, window: tuple[Any, ...]) -> bool:
    """Without instructions for it, half precision is slow, and torch's own loops keep their sums in it."""
    if not weight.is_cpu or weight.element_size() > 2:
        return False
    if any(axis.span > axis.size or axis.output_size == 1 < axis.stride for axis in geometry.axes):
        return True  # oneDNN's bfloat16 is wrong on some axes this short
    if _is_depthwise(geometry) and any(axis.span > _LONGEST_HALF_DEPTHWISE for axis in geometry.axes):
        return True
    time = geometry.axes[0]
    if (
        len(geometry.axes) == 3
        and time.taps > 1
        and (time.padded_size - time.span) % time.stride > time.after
    ):
        return True  # where no window reaches the last frame, oneDNN's input gradient can be garbage
    flags: tuple[str, ...] = ("amx_bf16", "avx512_bf16") if weight.dtype == torch.bfloat16 else ("amx_fp16",)
    is_dilated = any(axis.dilation > 1 for axis in geometry.axes[:-1])
    if is_dilated and any(one.stride(1) <= one.stride(-1) for one in (input, weight)):
        # oneDNN's channels-last weight gradient is wrong on some long lines, except in its AMX kernel.
        flags = () if _is_depthwise(geometry) else flags[:1]
    if not any(torch.cpu.get_capabilities().get(flag) for flag in flags):
        return True
    # oneDNN's transposed back end has no name to look for.
    return _torch.conv_backend_name(weight.new_empty(geometry.input_shape), weight, window).startswith("Slow")


def should_sum_taps(input: Tensor, geometry: ConvGeometry) -> bool:
    """In float64 torch unfolds a depthwise volume, and then multiplies each copied entry just once.

    That is slow for many taps. A call for each tap beats it only on long runs of adjacent entries.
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
        and math.prod(geometry.output_shape) >= _FEWEST_SUMS
    )


def _is_depthwise(geometry: ConvGeometry) -> bool:
    return geometry.in_channels == 1 and geometry.groups > 1


def overruns_in_channels_last(geometry: ConvGeometry) -> bool:
    """oneDNN's weight gradient of a strided pointwise layer corrupts the heap, given less than a vector."""
    is_pointwise = all(axis.taps == 1 and axis.before == 0 for axis in geometry.axes)
    return is_pointwise and any(axis.stride > 1 for axis in geometry.axes) and geometry.in_channels < 16


def unambiguous(weight: Tensor) -> Tensor:
    """With some strides on its unit axes, torch mistakes a weight's format, and raises or is wrong."""
    if not weight.is_cpu or 1 not in weight.shape:
        return weight
    # Its slow_conv2d fails on some that are plainly channels-last too.
    return in_format(weight, weight.dim() == 5 and not weight.is_contiguous())
