"""The public `interpolate`. Every rank runs as a volume."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]

from voxkern import _torch
from voxkern.distributed.shards import is_sharded
from voxkern.geometry.axes import STANDARD_AXES
from voxkern.geometry.interpolate import interpolation_geometry
from voxkern.ops import sharded, tensors, views
from voxkern.ops.checked import checked_once
from voxkern.ops.library import interpolate as library
from voxkern.ops.library.interpolate import InterpolationSettings
from voxkern.runtime import dispatch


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
    if is_tracing() and isinstance(size, (tuple, list)):  # The size may come from another tensor's shape.
        with _torch.as_numbers():
            settings = _checked(input, size, scale_factor, mode, align_corners)
        settings = settings._replace(size=[*settings.size[: -len(size)], *size])
    else:
        settings = checked_once(_checked, (input,), (size, scale_factor, mode, align_corners))
    output = (sharded if is_sharded(input) else library).interpolate(views.as_volume(input), settings)
    return views.with_rank(output, input.dim() - 2)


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
