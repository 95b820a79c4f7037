"""The public `interpolate` and `interpolate_argmax`. Every rank runs as a volume."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]

from voxkern import _torch
from voxkern._errors import ArgumentError
from voxkern.distributed.shards import is_sharded
from voxkern.geometry.axes import STANDARD_AXES
from voxkern.geometry.interpolate import interpolation_geometry
from voxkern.ops import sharded, tensors, views
from voxkern.ops.checked import checked_once
from voxkern.ops.library import interpolate as library
from voxkern.ops.library.interpolate import InterpolationSettings
from voxkern.runtime import dispatch

_LABEL_DTYPES = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """`torch.nn.functional.interpolate`, through a Triton kernel on a GPU, with a deterministic gradient.

    Args:
        input: (N, C, L), (N, C, H, W) or (N, C, D, H, W), with any strides.
        size: the output's size, as an int or one for each axis.
        scale_factor: in place of `size`: a number, or one for each axis. Sizes are rounded down.
        mode: "nearest", or whichever of "linear", "bilinear" and "trilinear" suits the input.
        align_corners: in a linear mode, whether the first and the last outputs lie on those inputs.

    Returns:
        (N, C, *size), in the input's memory format and dtype, under autocast too.
    """
    settings = _settings(input, size, scale_factor, mode, align_corners)
    output = (sharded if is_sharded(input) else library).interpolate(views.as_volume(input), settings)
    return views.with_rank(output, input.dim() - 2)


def interpolate_argmax(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    *,
    dtype: torch.dtype = torch.int64,
) -> Tensor:
    """`interpolate(input, ...).argmax(1)`, without storing the interpolated scores. It has no gradient.

    Of equal scores the first wins, and a NaN beats any number.

    Args:
        input: (N, C, L), (N, C, H, W) or (N, C, D, H, W), with a score for each of C classes.
        size, scale_factor, mode, align_corners: as for `interpolate`.
        dtype: the labels' dtype: uint8, int8, int16, int32 or int64. It must hold C - 1.

    Returns:
        Contiguous labels, (N, *size).
    """
    settings = _settings(input, size, scale_factor, mode, align_corners)
    if not isinstance(dtype, torch.dtype) or dtype not in _LABEL_DTYPES:
        raise ArgumentError(f"dtype must be one of {_LABEL_DTYPES}, but got {dtype!r}")
    if dtype != torch.int64 and (classes := tensors.shape_of(input)[1]) > torch.iinfo(dtype).max + 1:
        raise ArgumentError(
            f"dtype must hold labels up to {classes - 1}, for {classes} classes, but is {dtype}"
        )
    ops = sharded if is_sharded(input) else library
    labels = ops.interpolate_argmax(views.as_volume(input.detach()), dtype, settings)
    return views.with_rank(labels, input.dim() - 2).squeeze(1)


def _settings(input: Tensor, size: Any, *others: Any) -> InterpolationSettings:
    if is_tracing() and isinstance(size, (tuple, list)):  # The size may come from another tensor's shape.
        with _torch.as_numbers():
            settings = _checked(input, size, *others)
        return settings._replace(size=[*settings.size[: -len(size)], *size])
    return checked_once(_checked, (input,), (size, *others))


def _checked(input: Tensor, *arguments: Any) -> InterpolationSettings:
    tensors.check_is_dense("input", input)
    tensors.check_is_real("input", input)
    geometry = interpolation_geometry(input.shape, *arguments)
    return InterpolationSettings(
        list(geometry.size),
        list(geometry.factors),
        geometry.linear,
        geometry.align_corners,
        views.wants_channels_last(STANDARD_AXES, input),
        dispatch.current_choice(),
    )
