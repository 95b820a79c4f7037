"""Validation of the arguments that shape a module's parameters. torch's own errors do not name them."""

from typing import Any

import torch

from voxkern._errors import ArgumentError
from voxkern.geometry import arguments
from voxkern.geometry.arguments import PaddingMode
from voxkern.geometry.axes import NamedAxes


def placement(device: Any, dtype: Any, takes_complex: bool = False) -> dict[str, Any]:
    """Validate the device and dtype, and return them as keywords for `torch.empty`."""
    try:
        torch.device("cpu" if device is None else device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"device must be one that torch knows, but got {device!r}") from error
    try:
        like = torch.empty(0, dtype=dtype, device="meta")
    except TypeError as error:
        raise TypeError(f"dtype must be a torch.dtype, but got {dtype!r}") from error
    if not (like.is_floating_point() or (takes_complex and like.is_complex())):
        raise ArgumentError(f"dtype must be floating-point{' or complex' * takes_complex}, but got {dtype}")
    return {"device": device, "dtype": dtype}


def filter_bank(
    in_channels: int, out_channels: int, kernel_size: tuple[int, ...], groups: int, bias: bool
) -> dict[str, Any]:
    """Return validated keywords for torch's convolution modules, which accept 0 channels and bias=None."""
    in_channels = arguments.integer("in_channels", in_channels, 0, arguments.WINDOW_BITS)
    out_channels = arguments.integer("out_channels", out_channels, 0, arguments.WINDOW_BITS)
    groups = arguments.positive_integer("groups", groups)
    shape = out_channels, in_channels // groups, *kernel_size
    arguments.check_elements("out_channels, in_channels and kernel_size", "the weight", shape)
    return {
        "in_channels": in_channels,
        "out_channels": out_channels,
        "kernel_size": kernel_size,
        "groups": groups,
        "bias": arguments.flag("bias", bias, False),
    }


def ordered_modes(padding_mode: PaddingMode, axes: NamedAxes, rank: int, first: int = 0) -> Any:
    """Return one padding mode per axis or, if they are all equal, a single string as torch stores it."""
    modes = arguments.padding_modes(axes.in_order("padding_mode", padding_mode, first), rank - first)
    return modes if len(set(modes)) > 1 else modes[0]
