"""Reads the settings of a convolution module whose outputs depend only on them and on its parameters."""

import copy
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

from voxkern import _torch
from voxkern._errors import ArgumentError
from voxkern.nn import _conv
from voxkern.nn._patch import unpatch


def plain_settings(conv: Any, rank: int) -> dict[str, Any]:
    """Return the constructor keywords of `conv`, without the device."""
    torchs, ours = getattr(torch.nn, f"Conv{rank}d"), getattr(_conv, f"Conv{rank}d")
    if not isinstance(conv, torchs):
        raise TypeError(f"conv must be a torch.nn.Conv{rank}d, but got {type(conv).__name__}")
    is_ours = isinstance(conv, ours)
    if reason := _why_not_plain(conv, ours if is_ours else torchs):
        raise ArgumentError(f"conv must be a plain convolution, but this {type(conv).__name__} {reason}")
    padding = conv.padding
    if conv.padding_mode != "zeros" and not is_ours:
        sides = _torch.copied_padding(conv)
        padding = list(zip(sides[::2], sides[1::2], strict=True))[::-1]
    return {
        "in_channels": conv.weight.shape[1] * conv.groups,
        "out_channels": conv.weight.shape[0],
        "kernel_size": conv.weight.shape[2:],
        "padding": padding,
        "bias": conv.bias is not None,
        "dtype": conv.weight.dtype,
        **{name: getattr(conv, name) for name in ("stride", "dilation", "groups", "padding_mode")},
        **({"layout": conv.layout, "spatial": conv.spatial} if is_ours else {}),
    }


def _why_not_plain(conv: Any, base: type[torch.nn.Module]) -> str | None:
    if is_parametrized(conv):
        return "is parametrised: remove that first"
    if is_lazy(conv.weight):
        return "is lazy and has no weight yet: call it once"
    if _torch.has_hooks(conv):
        return "has hooks: remove them first"
    unpatch(unpatched := copy.copy(conv))
    for method in "forward", "_conv_forward":
        if getattr(getattr(unpatched, method), "__func__", None) is not getattr(base, method):
            return f"has a {method} of its own"
    return None
