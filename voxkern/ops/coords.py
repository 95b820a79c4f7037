"""The public coordinate functions."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]

from voxkern import _torch
from voxkern._errors import ArgumentError
from voxkern.distributed.shards import is_sharded
from voxkern.geometry import arguments
from voxkern.geometry.arguments import Padding, PaddingMode, PerAxis
from voxkern.geometry.axes import STANDARD_AXES, NamedAxes, Names, named_axes
from voxkern.geometry.conv import conv_geometry
from voxkern.geometry.coords import Coords
from voxkern.ops import sharded, tensors, tracing, views
from voxkern.ops.autocast import autocast_all
from voxkern.ops.checked import checked_once
from voxkern.ops.conv import check_bias, settings_of
from voxkern.ops.library import coords as library
from voxkern.ops.library.conv import ConvSettings
from voxkern.portable.formats import accumulator_dtype
from voxkern.runtime import dispatch

_Pair: TypeAlias = Sequence[float]
Extent: TypeAlias = Tensor | Sequence[_Pair] | Sequence[Sequence[_Pair]] | Mapping[str, _Pair]


def add_coords(
    input: Tensor,
    *,
    radius: bool = False,
    radius_center: float = 0.0,
    extent: Extent | None = None,
    layout: Names | None = None,
    spatial: Names | None = None,
) -> Tensor:
    """Append to the input one channel of coordinates for each spatial axis, in the order of the axes.

    Args:
        input: (N, C, *size), with one to three spatial axes and any strides. The batch axis is required.
        radius: add a last channel, the distance from `radius_center` on every axis.
        radius_center: 0.5 gives the radius of the Keras layer and of the PyTorch ports.
        extent: the first and last coordinate of each axis, as (rank, 2) or (N, rank, 2); (-1, 1) by default.
            An axis of size 1 gets the middle. Under `torch.compile` or CUDA graph capture, pass a tensor on
            the input's device.
        layout: as for `conv3d`.
        spatial: the order of the new channels and of `extent`, which may then be a dict of pairs by name.

    Returns:
        (N, C + rank + radius, *size), in the input's dtype. It is channels-last if the input is.
    """
    axes, rank = checked_once(_checked_axes, (input,), (layout, spatial))
    x = views.batched(input, rank, axes)
    coords = checked_coords(rank, radius, radius_center)
    ends = _checked_extent(extent, input, x, axes)
    channels_last = views.wants_channels_last(axes, x)
    ops = sharded if is_sharded(input) else library
    output = ops.add_coords(views.as_volume(x), ends, coords, channels_last, dispatch.current_choice())
    return views.like_input(views.with_rank(output, coords.rank), input, axes)


def coord_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    radius: bool = False,
    radius_center: float = 0.0,
    extent: Extent | None = None,
    layout: Names | None = None,
    spatial: Names | None = None,
) -> Tensor:
    """`coord_conv3d` for an input of (N, C, L) or (C, L)."""
    coords, axes = checked_coords(1, radius, radius_center), NamedAxes(layout, spatial)
    return coord_conv(input, weight, bias, stride, padding, dilation, padding_mode, coords, extent, axes)


def coord_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    radius: bool = False,
    radius_center: float = 0.0,
    extent: Extent | None = None,
    layout: Names | None = None,
    spatial: Names | None = None,
) -> Tensor:
    """`coord_conv3d` for an input of (N, C, H, W) or (C, H, W)."""
    coords, axes = checked_coords(2, radius, radius_center), NamedAxes(layout, spatial)
    return coord_conv(input, weight, bias, stride, padding, dilation, padding_mode, coords, extent, axes)


def coord_conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    radius: bool = False,
    radius_center: float = 0.0,
    extent: Extent | None = None,
    layout: Names | None = None,
    spatial: Names | None = None,
) -> Tensor:
    """Convolve `add_coords(input)` without materialising it, and with float32 coordinates.

    `input` is (N, C, D, H, W) or (C, D, H, W), and `weight` is (F, C + 3 + radius, kD, kH, kW), with the
    coordinate channels last. The other arguments are those of `conv3d` and of `add_coords`.
    """
    coords, axes = checked_coords(3, radius, radius_center), NamedAxes(layout, spatial)
    return coord_conv(input, weight, bias, stride, padding, dilation, padding_mode, coords, extent, axes)


def coord_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    padding_mode: PaddingMode,
    coords: Coords,
    extent: Extent | None,
    axes: NamedAxes = STANDARD_AXES,
) -> Tensor:
    input, weight, bias = autocast_all(input, weight, bias)
    rank, window = coords.rank, (stride, padding, dilation, padding_mode)
    axes, settings = checked_once(_checked, (input, weight, bias), (rank, coords.radius, *axes, *window))
    batched = views.batched(input, rank, axes)
    ends = _checked_extent(extent, input, batched, axes)
    volume, weight = views.as_volume(batched), views.as_volume(weight)
    if is_tracing():
        geometry = settings.geometry(tensors.shape_of(volume), tensors.shape_of(weight))
        tracing.pin_same_padding(padding, volume.shape[2:], geometry.axes)
    ops = sharded if is_sharded(input) else library
    output = ops.coord_conv(volume, weight, bias, ends, coords, settings)
    return views.like_input(views.with_rank(output, rank), input, axes)


def _checked_axes(input: Tensor, layout: Names | None, spatial: Names | None) -> tuple[NamedAxes, int]:
    """Check the input of `add_coords`, and return its axes and its spatial rank."""
    axes = named_axes(layout, spatial, None)
    tensors.check_is_dense("input", input)
    tensors.check_is_real("input", input)
    if layout is not None:
        if not axes.batch:
            raise ArgumentError(
                f"layout must name the batch axis N, which add_coords requires, but got {layout!r}"
            )
        return axes, len(axes.spatial or ())
    if input.dim() not in (3, 4, 5):
        raise ArgumentError(
            f"input must be (N, C, *size) with 1 to 3 sizes, but has shape {tuple(input.shape)}"
        )
    return named_axes(None, spatial, input.dim() - 2), input.dim() - 2


def _checked(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    rank: int,
    radius: bool,
    layout: Names | None,
    spatial: Names | None,
    *window: Any,
) -> tuple[NamedAxes, ConvSettings]:
    coords, axes = Coords(rank, radius, 0.0), named_axes(layout, spatial, rank)
    batched = views.batched(input, rank, axes)
    tensors.check_is_dense("weight", weight)
    tensors.check_is_real("input", input)
    channels = batched.shape[1]
    if channels == 0:
        raise ArgumentError(f"input must have at least one channel, but has shape {tuple(input.shape)}")
    if weight.dim() != rank + 2 or weight.shape[1] != channels + coords.channels:
        raise ArgumentError(
            f"weight must be (F, {channels + coords.channels}, {views.AXIS_NAMES[rank]}), for the input's "
            f"{channels} channels and {coords.channels} of coordinates with radius={coords.radius}, "
            f"but has shape {tuple(weight.shape)}"
        )
    if weight.numel() == 0:
        raise ArgumentError(f"weight must not be empty, but has shape {tuple(weight.shape)}")
    tensors.check_matches_input("weight", weight, batched)
    check_bias(bias, weight.shape[0], batched)

    plain_shape = (weight.shape[0], channels, *weight.shape[2:])
    stride, padding, dilation, padding_mode = window
    geometry = conv_geometry(batched.shape, plain_shape, stride, padding, dilation, 1, padding_mode, axes)
    channels_last = views.wants_channels_last(axes, batched, weight)
    return axes, settings_of(geometry.as_volume(), channels_last, dispatch.current_choice())


def checked_coords(rank: int, radius: bool, radius_center: float) -> Coords:
    center = arguments.finite_number("radius_center", radius_center)
    return Coords(rank, arguments.flag("radius", radius, False), center)


def extent_tensor(extent: Extent, axes: NamedAxes, dtype: torch.dtype) -> Tensor:
    """Return numbers as a CPU tensor of `dtype`. A tensor's values go unchecked, to avoid a host sync."""
    ordered = axes.in_order("extent", extent)
    library.refuse_gradient(torch.is_grad_enabled() and _requires_grad(ordered))
    if isinstance(ordered, Tensor):
        tensors.check_is_dense("extent", ordered)
        return ordered
    try:
        ends = torch.tensor(ordered, dtype=dtype, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ArgumentError(
            f"extent must be numbers, in the shape (rank, 2) or (N, rank, 2), but got {extent!r}"
        ) from error
    if not torch.compiler.is_compiling() and not _is_within(ordered, torch.finfo(dtype).max):
        raise ArgumentError(f"extent must be finite in {dtype}, but got {extent!r}")
    return ends


def _checked_extent(extent: Extent | None, given: Tensor, input: Tensor, axes: NamedAxes) -> Tensor | None:
    """Return the extent as (1 or N, rank, 2), in the accumulator dtype. `input` is `given`, batched."""
    if extent is None:
        return None
    dtype, rank, samples = accumulator_dtype(input.dtype), input.dim() - 2, input.shape[0]
    extent = extent_tensor(extent, axes, dtype)
    if _torch.has_tangent(extent):
        raise NotImplementedError("extent has no derivative, but carries a tangent: pass extent.detach()")
    merged = axes.layout is not None and given.dim() > input.dim()
    if merged:
        # A per-sample extent runs along N, or along the first batch axis if there is no N.
        batch, first = views.batch_shape(given, axes), axes.batch.index("N") if "N" in axes.batch else 0
        samples = batch[first]
    ends = extent.unsqueeze(0) if extent.dim() == 2 else extent
    if ends.shape[1:] != (rank, 2) or (ends.shape[0] != 1 and ends.shape[0] != samples) or ends.is_complex():
        raise ArgumentError(
            f"extent must be real, with shape ({rank}, 2) or ({samples}, {rank}, 2), "
            f"but is {extent.dtype} with shape {tuple(extent.shape)}"
        )
    if ends.is_meta and not input.is_meta:
        raise ArgumentError("extent must hold values, but is on the meta device")
    if merged and ends.shape[0] != 1:
        ends = ends.reshape(samples, *[1] * (len(batch) - 1 - first), rank, 2)
        ends = ends.expand(*batch, rank, 2).flatten(0, -3)
    if ends.is_cpu and input.is_cuda:
        # The copy must not wait for the GPU, nor read a pinned buffer that the caller goes on to refill.
        return ends.to(dtype, copy=True).to(input.device, non_blocking=True)
    return ends.to(input.device, dtype)


def _requires_grad(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return any([_requires_grad(item) for item in value])  # noqa: C419 - the compiler needs a list
    return isinstance(value, Tensor) and value.requires_grad


def _is_within(value: Any, limit: float) -> bool:
    """Check the magnitudes in Python, since checking the tensor is slower and fails on a fake one."""
    if isinstance(value, (float, int, numbers.Real)):
        return abs(float(value)) <= limit
    is_nested = isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
    return not is_nested or all(_is_within(item, limit) for item in value)
