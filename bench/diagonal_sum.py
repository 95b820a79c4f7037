"""Theano's formulation of conv3d, in plain torch: a conv2d of every frame, then the diagonal sum."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from voxkern.tuning.exactness import largest_finite
from voxkern.workloads.conv import ConvLayer


def applies_to(layer: ConvLayer) -> bool:
    """Whether the layer is a dense 3D convolution that is not transposed."""
    return len(layer.kernel) == 3 and layer.groups == 1 and not layer.geometry.transposed


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """Compute torch's conv3d with one group. The output has the input's memory format."""
    if groups != 1:
        raise ValueError(f"the diagonal sum needs groups=1, but got {groups}")
    stride, padding, dilation = (
        (value,) * 3 if isinstance(value, int) else tuple(value) for value in (stride, padding, dilation)
    )
    time_taps = weight.shape[2]

    # The conv2d is channels-last, as tensor cores need. One copy at most pads the frames and reorders them.
    frames = input.movedim(1, -1)
    frames = functional.pad(frames, [0] * 6 + [padding[0]] * 2) if padding[0] else frames.contiguous()
    filters = weight.permute(2, 0, 3, 4, 1).contiguous()
    images, filters = (operand.flatten(0, 1).movedim(-1, 1) for operand in (frames, filters))
    planes = functional.conv2d(images, filters, None, stride[1:], padding[1:], dilation[1:])
    planes = planes.movedim(1, -1).unflatten(0, frames.shape[:2]).unflatten(-1, (time_taps, -1))

    # The gradient of `unbind` is one stack. Indexing would zero a copy of all the planes for each tap.
    starts = frames.shape[1] - (time_taps - 1) * dilation[0]
    first, *terms = (
        plane[:, tap * dilation[0] : tap * dilation[0] + starts : stride[0]]
        for tap, plane in enumerate(planes.unbind(-2))
    )
    terms += [] if bias is None else [bias]
    output: Tensor = first + terms[0] if terms else first
    for term in terms[1:]:
        output += term
    memory_format = torch.channels_last_3d if input.stride(1) == 1 else torch.contiguous_format
    return output.movedim(-1, 1).contiguous(memory_format=memory_format)


class _ReplaceConv3d(TorchFunctionMode):
    """Runs each call of torch's conv3d as the diagonal sum."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return (conv3d if func is functional.conv3d else func)(*args, **(kwargs or {}))


def in_torch(layer: ConvLayer, *operands: Tensor) -> Tensor:
    """Run the layer as torch would, with the diagonal sum in place of conv3d."""
    with _ReplaceConv3d():
        return layer.in_torch(*operands)


def output_allowance(layer: ConvLayer, expected: Tensor, dtype: torch.dtype) -> float:
    """The rounding error that the diagonal sum can add to an output. Gradients are rounded once, as usual.

    Each time tap costs two roundings of half an eps: its conv2d's result, and its addition. On random
    operands a partial sum has fewer terms than the whole, so the largest output bounds its size.
    """
    return layer.kernel[0] * torch.finfo(dtype).eps * largest_finite(expected)
