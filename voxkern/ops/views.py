"""Views a user's tensor as the 5D volume that an op takes, and back. Only merging batch axes may copy."""

from collections.abc import Sequence

import torch
from torch import Tensor

from voxkern import _torch
from voxkern._errors import ArgumentError
from voxkern.geometry.axes import NamedAxes
from voxkern.ops import tensors

AXIS_NAMES = {1: "L", 2: "H, W", 3: "D, H, W"}


def standardised(input: Tensor, rank: int, axes: NamedAxes) -> Tensor:
    """View the input as (*batch, C, *spatial), with any number of batch axes."""
    tensors.check_is_dense("input", input)
    if axes.layout is not None:
        return input.permute(axes.to_standard(input.shape))
    if input.dim() not in (rank + 1, rank + 2):
        names = AXIS_NAMES[rank]
        raise ArgumentError(
            f"input must be (N, C, {names}) or (C, {names}), but has shape {tuple(input.shape)}"
        )
    return input


def batched(input: Tensor, rank: int, axes: NamedAxes) -> Tensor:
    """Reshape the input to (N, C, *spatial)."""
    input = standardised(input, rank, axes)
    extra = input.dim() - rank - 2
    return input if extra == 0 else input.unsqueeze(0) if extra < 0 else input.flatten(0, extra)


def like_input(output: Tensor, input: Tensor, axes: NamedAxes, is_saved: bool = False) -> Tensor:
    """Undo `batched`. `is_saved` says that the op's backward pass reads this output."""
    if output.dim() > input.dim():
        output = _squeezed(output, [0], is_saved)
    if axes.layout is None:
        return output
    if output.dim() < input.dim():
        output = output.unflatten(0, batch_shape(input, axes))
    return output.permute(axes.to_layout())


def batch_shape(input: Tensor, axes: NamedAxes) -> list[int]:
    """Return the sizes of the axes that `batched` merges."""
    assert axes.layout is not None
    return [input.shape[axes.layout.index(name)] for name in axes.batch]


def as_volume(tensor: Tensor, unit_axes: Sequence[int] | None = None) -> Tensor:
    """View the tensor as 5D by inserting unit axes at these spatial positions, by default the first."""
    for place in range(5 - tensor.dim()) if unit_axes is None else unit_axes:
        tensor = tensor.unsqueeze(2 + place)
    return tensor


def with_rank(
    volume: Tensor, rank: int, unit_axes: Sequence[int] | None = None, is_saved: bool = False
) -> Tensor:
    """Undo `as_volume`. `is_saved` is as in `like_input`."""
    places = range(3 - rank) if unit_axes is None else unit_axes
    return volume if rank == 3 else _squeezed(volume, [2 + place for place in places], is_saved)


def _squeezed(result: Tensor, dims: list[int], is_saved: bool) -> Tensor:
    """Drop unit dims without autograd seeing a view, on which later in-place ops would copy or fail."""
    # Only a real view lets autograd notice a change to what was saved, such as a pooling's indices.
    is_saved = result.dtype == torch.int64 or (is_saved and (result.requires_grad or _torch.is_exporting()))
    if is_saved or tensors.need_torchs_ops(result):  # A trace would keep the shape.
        for dim in sorted(dims, reverse=True):  # torch 2.11 has no rule for a DTensor and several at once.
            result = result.squeeze(dim)
        return result
    shape = [size for dim, size in enumerate(result.shape) if dim not in dims]
    if not all(isinstance(size, int) for size in shape):
        result = result.squeeze(dims)  # A reshape would add guards that torch cannot always simplify.
    squeezed: Tensor = _torch.untracked_view(result, shape)
    return squeezed


def wants_channels_last(axes: NamedAxes, *operands: Tensor) -> bool:
    """Return whether the user's layout, or an operand of spatial rank 2 or 3, is channels-last."""
    return axes.ends_with_channels or any(
        operand.dim() > 3 and tensors.is_channels_last(operand) for operand in operands
    )
