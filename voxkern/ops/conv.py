"""The public convolution functions. Ranks 1 and 2 are volumes with unit axes."""

from typing import Any

import torch
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]
from torch.overrides import has_torch_function_unary

from voxkern import _torch
from voxkern._errors import ArgumentError
from voxkern.distributed.shards import is_sharded
from voxkern.geometry.activation import NO_ACTIVATION, Activation
from voxkern.geometry.arguments import Padding, PaddingMode, PerAxis
from voxkern.geometry.axes import NamedAxes, Names, named_axes
from voxkern.geometry.conv import ConvGeometry, conv_geometry, transposed_geometry
from voxkern.ops import composed, fused, sharded, tensors, tracing, views
from voxkern.ops.activation import ActivationLike, checked_activation
from voxkern.ops.autocast import autocast_all
from voxkern.ops.checked import checked_once
from voxkern.ops.fused import Inputs
from voxkern.ops.library import conv as library
from voxkern.ops.library.conv import ConvSettings
from voxkern.runtime import dispatch

# An image's H becomes the depth axis, so that the kernels' depth loop runs along it.
UNIT_AXES = {1: (0, 1), 2: (1,), 3: ()}


def conv1d(
    input: Inputs,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    layout: Names | None = None,
    spatial: Names | None = None,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    upsample: PerAxis | None = None,
) -> Tensor:
    """`conv3d` for an input of (N, C, L) or (C, L)."""
    window = stride, padding, dilation, groups, padding_mode
    return conv(1, input, weight, bias, *window, layout, spatial, activation, residual, upsample)


def conv2d(
    input: Inputs,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    layout: Names | None = None,
    spatial: Names | None = None,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    upsample: PerAxis | None = None,
) -> Tensor:
    """`conv3d` for an input of (N, C, H, W) or (C, H, W)."""
    window = stride, padding, dilation, groups, padding_mode
    return conv(2, input, weight, bias, *window, layout, spatial, activation, residual, upsample)


def conv3d(
    input: Inputs,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    layout: Names | None = None,
    spatial: Names | None = None,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    upsample: PerAxis | None = None,
) -> Tensor:
    """`torch.nn.functional.conv3d`, through Triton kernels on a GPU.

    Args:
        input: (N, C, D, H, W) or (C, D, H, W), with any strides. A tuple or a list of them stands for their
            concatenation along C.
        weight: (F, C / groups, kD, kH, kW).
        bias: (F,), or None.
        stride: an int, or one for each axis.
        padding: an int; "valid"; "full"; "same", which gives ceil(size / stride) outputs; or for each axis
            one of those or a (before, after) pair.
        dilation: an int, or one for each axis.
        groups: the number of independent blocks of channels.
        padding_mode: "zeros", "reflect", "replicate" or "circular", or one of those for each axis.
        layout: a name for each axis of the input, if they are in another order: N for the batch, C for the
            channels, and any others, as in "NTCHW" or ("N", "time", "C"). The output has the same order.
        spatial: the axes to slide along, in the order of the weight's axes and of the per-axis arguments,
            which may then be dicts by name. The layout's other axes are batch axes. `layout` requires it.
        activation: "relu", "leaky_relu", "silu", "gelu", or torch's module for one of them.
        residual: a tensor of the output's shape, which is added before the activation.
        upsample: an int, or one for each axis. Each element is repeated that often, before the padding.

    Returns:
        (N, F, D', H', W'), without N if the input has none. It is channels-last if an input or the weight is.
    """
    window = stride, padding, dilation, groups, padding_mode
    return conv(3, input, weight, bias, *window, layout, spatial, activation, residual, upsample)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    layout: Names | None = None,
    spatial: Names | None = None,
) -> Tensor:
    """`conv_transpose3d` for an input of (N, C, L) or (C, L)."""
    window = stride, padding, output_padding, groups, dilation
    return conv_transpose(1, input, weight, bias, *window, layout, spatial)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    layout: Names | None = None,
    spatial: Names | None = None,
) -> Tensor:
    """`conv_transpose3d` for an input of (N, C, H, W) or (C, H, W)."""
    window = stride, padding, output_padding, groups, dilation
    return conv_transpose(2, input, weight, bias, *window, layout, spatial)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    layout: Names | None = None,
    spatial: Names | None = None,
) -> Tensor:
    """`torch.nn.functional.conv_transpose3d`, through Triton kernels on a GPU.

    `weight` is (C, F / groups, kD, kH, kW). `padding` is cut from the ends of the output, and is given as for
    `conv3d`; "same" leaves `size * stride`. The other arguments are torch's, or `conv3d`'s.
    """
    window = stride, padding, output_padding, groups, dilation
    return conv_transpose(3, input, weight, bias, *window, layout, spatial)


def conv(
    rank: int,
    input: Inputs,
    weight: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    padding_mode: PaddingMode,
    layout: Names | None = None,
    spatial: Names | None = None,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    upsample: PerAxis | None = None,
) -> Tensor:
    arguments = rank, layout, spatial, False, upsample, stride, padding, dilation, groups, padding_mode
    if isinstance(input, Tensor) and activation is None and residual is None:
        return _run(input, weight, bias, arguments)
    parts = fused.parts_of(input)
    return _run_fused(parts, weight, bias, residual, checked_activation(activation), arguments)


def conv_transpose(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: Padding,
    output_padding: PerAxis,
    groups: int,
    dilation: PerAxis,
    layout: Names | None = None,
    spatial: Names | None = None,
) -> Tensor:
    window = stride, padding, output_padding, dilation, groups
    return _run(input, weight, bias, (rank, layout, spatial, True, None, *window))


def _run(input: Tensor, weight: Tensor, bias: Tensor | None, arguments: tuple[Any, ...]) -> Tensor:
    if is_sharded(input):
        return _run_fused([input], weight, bias, None, NO_ACTIVATION, arguments)
    if _must_compose(weight, bias, input):
        return _composed(input, weight, bias, arguments)
    input, weight, bias = autocast_all(input, weight, bias)
    axes, settings, _ = checked_once(_checked, (input, weight, bias), arguments)
    rank, convolve = arguments[0], _convolve_complex if input.is_complex() else library.conv3d
    if rank == 3 and axes.layout is None and input.dim() == 5:
        return convolve(input, weight, bias, settings)
    x, weight = (views.as_volume(t, UNIT_AXES[rank]) for t in (views.batched(input, rank, axes), weight))
    output = views.with_rank(convolve(x, weight, bias, settings), rank, UNIT_AXES[rank])
    return views.like_input(output, input, axes)


def _run_fused(
    parts: list[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation,
    arguments: tuple[Any, ...],
) -> Tensor:
    *parts, cast_weight, cast_bias, residual = autocast_all(*parts, weight, bias, residual)
    axes, settings = checked_once(_checked_fused, (cast_weight, cast_bias, residual, *parts), (arguments,))
    first, rank = parts[0], arguments[0]
    if activation.name != "none":
        tensors.check_is_real("the input of an activation", first)
    if is_sharded(first):
        tensors.check_is_real("a sharded input", first)
    elif first.is_complex() or _must_compose(weight, bias, residual, *parts):
        sums = _run(fused.joined(parts, fused.channel_dim(rank, axes)), weight, bias, arguments)
        return fused.finished(sums, residual, activation)
    units = UNIT_AXES[rank]
    parts = [views.as_volume(views.batched(part, rank, axes), units) for part in parts]
    if residual is not None:
        residual = views.as_volume(views.batched(residual, rank, axes), units)
    output = (sharded if is_sharded(first) else fused).convolve(
        parts, views.as_volume(cast_weight, units), cast_bias, None, residual, activation, settings
    )
    output = views.with_rank(output, rank, units, activation.saves_output)
    return views.like_input(output, first, axes, activation.saves_output)


def _must_compose(weight: Any, bias: Any, *others: Any) -> bool:
    return tensors.need_torchs_ops(weight, bias, *others) or _intercepts(weight) or _intercepts(bias)


def _intercepts(parameter: Any) -> bool:
    """Return whether the parameter overrides torch functions, like those that collect per-sample grads."""
    is_subclass = type(parameter) not in _torch.PLAIN_TENSORS and isinstance(parameter, Tensor)
    return is_subclass and has_torch_function_unary(parameter)


def _composed(input: Tensor, weight: Tensor, bias: Tensor | None, arguments: tuple[Any, ...]) -> Tensor:
    """Call torch's convolution in the caller's rank with the weight untouched, as quantisers expect."""
    composed.check_is_allowed()
    with _torch.as_numbers():
        axes, settings, _ = _checked(*autocast_all(input, weight, bias), *arguments)
    x, units = views.batched(input, arguments[0], axes), UNIT_AXES[arguments[0]]
    shapes = [list(tensors.shape_of(tensor)) for tensor in (x, weight)]
    for shape in shapes:
        for place in units:
            shape.insert(2 + place, 1)
    geometry = settings.geometry(shapes[0], shapes[1])
    if is_tracing():
        tracing.pin_arguments(arguments)
        if not geometry.transposed:
            tracing.pin_same_padding(arguments, views.as_volume(x, units).shape[2:], geometry.axes)
    output = composed.conv(x, weight, bias, geometry, units)
    return views.like_input(output, input, axes)


def _checked(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    rank: int,
    layout: Names | None,
    spatial: Names | None,
    transposed: bool,
    upsample: PerAxis | None,
    *window: Any,
) -> tuple[NamedAxes, ConvSettings, tuple[int, ...]]:
    """Check the arguments. Return the axes, the op's settings and the shape of the batched output."""
    axes = named_axes(layout, spatial, rank)
    x = checked_input(input, weight, rank, axes, "C, F / groups" if transposed else "F, C / groups")
    if transposed:
        geometry = transposed_geometry(x.shape, weight.shape, *window, names=axes)  # type: ignore[misc]
    else:
        geometry = conv_geometry(x.shape, weight.shape, *window, names=axes, upsample=upsample)  # type: ignore[misc]
    check_bias(bias, geometry.filters, x)
    channels_last = views.wants_channels_last(axes, x, weight)
    settings = settings_of(geometry.as_volume(UNIT_AXES[rank]), channels_last, dispatch.current_choice())
    return axes, settings, geometry.output_shape


def _checked_fused(
    weight: Tensor, bias: Tensor | None, residual: Tensor | None, *rest: Any
) -> tuple[NamedAxes, ConvSettings]:
    *parts, arguments = rest
    rank, layout, spatial = arguments[:3]
    whole = fused.stand_in(parts, rank, named_axes(layout, spatial, rank))
    axes, settings, shape = _checked(whole, weight, bias, *arguments)
    fused.check_residual(residual, whole, shape[1:], axes)
    batches = [views.batched(part, rank, axes) for part in parts]
    return axes, settings._replace(channels_last=views.wants_channels_last(axes, weight, *batches))


def checked_input(input: Tensor, weight: Tensor, rank: int, axes: NamedAxes, weight_channels: str) -> Tensor:
    """Check the input against the weight, and return it with a batch axis."""
    x = views.batched(input, rank, axes)
    tensors.check_is_dense("weight", weight)
    if weight.dim() != rank + 2:
        kernel = ", ".join(f"k{name}" for name in views.AXIS_NAMES[rank].split(", "))
        raise ArgumentError(
            f"weight must be ({weight_channels}, {kernel}), but has shape {tuple(weight.shape)}"
        )
    tensors.check_dtype("input", x)
    tensors.check_matches_input("weight", weight, x)
    return x


def check_bias(bias: Tensor | None, filters: int, input: Tensor) -> None:
    if bias is None:
        return
    tensors.check_is_dense("bias", bias)
    if bias.dim() != 1 or bias.shape[0] != filters:
        raise ArgumentError(f"bias must have shape ({filters},), one per filter, but has {tuple(bias.shape)}")
    tensors.check_matches_input("bias", bias, input)


def settings_of(geometry: ConvGeometry, channels_last: bool, choice: str) -> ConvSettings:
    return ConvSettings(
        [axis.stride for axis in geometry.axes],
        [side for axis in geometry.axes for side in (axis.before, axis.after)],
        [axis.dilation for axis in geometry.axes],
        geometry.groups,
        geometry.padding_mode,
        channels_last,
        choice,
        geometry.time_padding_mode,
        geometry.transposed,
        None if geometry.upsample is None else list(geometry.upsample),
        geometry.height_padding_mode,
    )


def _convolve_complex(x: Tensor, weight: Tensor, bias: Tensor | None, settings: ConvSettings) -> Tensor:
    choice = dispatch.torch_choice(settings.backend, f"there are no kernels for {x.dtype}")
    settings = settings._replace(backend=choice)
    real_bias, imaginary_bias = (None, None) if bias is None else (bias.real, bias.imag)
    real = library.conv3d(x.real, weight.real, real_bias, settings)
    imaginary = library.conv3d(x.real, weight.imag, imaginary_bias, settings)
    return torch.complex(
        real - library.conv3d(x.imag, weight.imag, None, settings),
        imaginary + library.conv3d(x.imag, weight.real, None, settings),
    )
