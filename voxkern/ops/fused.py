"""Checks a convolution's input parts, residual and activation, and picks the op that runs them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from voxkern import _torch
from voxkern._errors import ArgumentError
from voxkern.geometry.activation import Activation
from voxkern.geometry.axes import NamedAxes
from voxkern.geometry.conv import MAX_PARTS
from voxkern.ops import tensors, views
from voxkern.ops.library.conv import ConvSettings, continued_conv3d, conv3d
from voxkern.ops.library.fused_conv import fused_conv3d
from voxkern.portable.activation import activate

Inputs: TypeAlias = Tensor | Sequence[Tensor]


def parts_of(input: Any) -> list[Tensor]:
    if not isinstance(input, (tuple, list)):
        return [input]
    if len(input) == 0:
        raise ArgumentError("input must be a Tensor or a sequence of them, but is empty")
    for i, part in enumerate(input):
        tensors.check_is_dense(f"input[{i}]", part)
    return list(input)


def channel_dim(rank: int, axes: NamedAxes) -> int:
    return -rank - 1 if axes.layout is None else axes.layout.index("C")


def stand_in(parts: Sequence[Tensor], rank: int, axes: NamedAxes) -> Tensor:
    """Return a tensor of the concatenation's shape that takes no memory, for the argument checks."""
    first, dim = parts[0], channel_dim(rank, axes)
    if len(parts) == 1:
        return first
    views.standardised(first, rank, axes)
    shape = list(first.shape)
    for i, part in enumerate(parts[1:], start=1):
        tensors.check_matches_input(f"input[{i}]", part, first)
        other = list(part.shape)
        if len(other) != len(shape) or other[:dim] != shape[:dim] or other[dim:][1:] != shape[dim:][1:]:
            raise ArgumentError(
                f"input[{i}] must have the shape of input[0], {tuple(first.shape)}, but for its channels, "
                f"and has {tuple(part.shape)}"
            )
        shape[dim] = shape[dim] + other[dim]
    return torch.empty((), dtype=first.dtype, device=first.device).expand(shape)


def check_residual(residual: Tensor | None, input: Tensor, sample: Sequence[int], axes: NamedAxes) -> None:
    """Check the residual against the output. `sample` is the output's (channels, *spatial) shape."""
    if residual is None:
        return
    tensors.check_is_dense("residual", residual)
    tensors.check_matches_input("residual", residual, input)
    batch = input.shape[: -len(sample)] if axes.layout is None else views.batch_shape(input, axes)
    shape = [*batch, *sample]
    if axes.layout is not None:
        shape = [shape[dim] for dim in axes.to_layout()]
    if list(residual.shape) != shape:
        raise ArgumentError(
            f"residual must have the output's shape, {tuple(shape)}, but has {tuple(residual.shape)}"
        )


def joined(parts: Sequence[Tensor], dim: int = 1) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def finished(sums: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
    return activate(sums if residual is None else sums + residual, activation)


def convolve(
    parts: list[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    residual: Tensor | None,
    activation: Activation,
    settings: ConvSettings,
) -> Tensor:
    """Convolve volumes that are already checked, with the fused op where it applies."""
    if len(parts) > MAX_PARTS or settings.groups > 1 or any(part.shape[1] == 0 for part in parts):
        parts = [joined(parts)]
    operands = *parts, weight, bias, history, residual
    is_plain = len(parts) == 1 and residual is None and activation.name == "none"
    if not (is_plain or _torch.is_transformed() or tensors.need_torchs_ops(*operands)):
        is_trained = _torch.needs_gradient(*operands) and not _torch.is_exporting()
        keeps_sums = is_trained and not activation.keeps_sign
        results = fused_conv3d(
            parts, weight, bias, history, residual, keeps_sums, False, activation, settings
        )
        return results[0]
    if history is None:
        return finished(conv3d(joined(parts), weight, bias, settings), residual, activation)
    return finished(continued_conv3d(joined(parts), weight, bias, history, settings), residual, activation)
