"""`torch.nn.functional` on voxkern's ops, with torch's strides. A result of None leaves the call to torch.

voxkern's public functions always keep channels-last, whereas only some of torch's kernels do. With
`channels_last`, these functions keep it too, and convolutions return that format for any input.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxkern import _torch
from voxkern._errors import ArgumentError
from voxkern.geometry.arguments import per_axis
from voxkern.nn import _functional_norms
from voxkern.ops import conv as conv_ops
from voxkern.ops import pool as pool_ops
from voxkern.ops.autocast import autocast_all
from voxkern.ops.tensors import is_channels_last, kernels_could_take


def attempt(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Return None if our checks reject the call. torch accepts a few such calls, and has its own errors."""
    try:
        return function(*arguments, **keywords)
    except ArgumentError:
        return None


def has_channels_last(rank: int, *operands: Tensor) -> bool:
    for x in operands:
        if rank > 1 and x.dim() > rank and is_channels_last(x if x.dim() > rank + 1 else x[None]):
            return True
    return False


def may_fuse_padding(rank: int, weights: Sequence[Any], inputs: Sequence[Tensor]) -> bool:
    """Whether fusing keeps torch's strides. The format of its padded copy varies with mode and device."""
    if has_channels_last(rank, *weights):
        return not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs))
    return not has_channels_last(rank, *inputs)


def in_format(
    rank: int, input: Tensor, weight: Tensor, channels_last: bool, window: tuple[Any, ...], extra: Any = None
) -> tuple[Tensor, Tensor]:
    """Return operands that give the result the right format. `extra` is a transposed op's output padding."""
    are_malformed = min(input.dim(), weight.dim()) <= rank  # the op's own checks report this
    if has_channels_last(rank, input, weight) == channels_last or rank == 1 or are_malformed:
        return input, weight
    input, weight = autocast_all(input, weight)
    if channels_last:  # converting one operand is enough: the smaller weight, unless a filter has one element
        if weight.shape[1:].numel() > 1:
            return input, _with_channels_last(weight, rank)
        return _with_channels_last(input, rank), weight
    stride, dilation, groups = window
    stride, dilation = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    # The padding does not affect torch's choice, and this much is valid for any input.
    padding = [
        step * (taps // 2) * (extra is None) for step, taps in zip(dilation, weight.shape[2:], strict=False)
    ]
    output_padding = per_axis("output_padding", extra or 0, rank, 0)
    settings = stride, padding, dilation, extra is not None, output_padding, groups
    if _keeps_channels_last(input if input.dim() > rank + 1 else input[None], weight, settings):
        return input, weight
    return _contiguous(input, rank), _contiguous(weight, rank)


def _keeps_channels_last(*operands: Any) -> bool:
    if torch.compiler.is_dynamo_compiling():
        from voxkern.nn._in_graph import conv_keeps_channels_last

        return bool(conv_keeps_channels_last(*operands).numel())
    return _torch.conv_keeps_channels_last(*operands)


def _with_channels_last(tensor: Tensor, rank: int) -> Tensor:
    return tensor.movedim(-rank - 1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, -rank - 1)


def _contiguous(tensor: Tensor, rank: int) -> Tensor:
    """Copy a channels-last tensor. `Tensor.contiguous` would keep strides that fit both formats."""
    return tensor.clone(memory_format=torch.contiguous_format) if has_channels_last(rank, tensor) else tensor


def _has_uncertain_weight_gradient(rank: int, input: Tensor, weight: Tensor) -> bool:
    """Whether torch's kernels disagree on the format of a channels-last weight's gradient.

    With cuDNN it is the format that the input's strides suggest after conversion to channels-last. An input
    that is already dense in that order is not copied, but without a batch axis its strides suggest otherwise.
    """
    is_trained = _torch.needs_gradient(weight) and input.dim() in (rank + 1, rank + 2)
    if not (is_trained and has_channels_last(rank, weight)) or weight.is_contiguous():
        return False
    return input.movedim(-rank - 1, -1).is_contiguous() and not has_channels_last(rank, input)


def conv(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    *,
    channels_last: bool,
) -> Tensor | None:
    if not channels_last and _has_uncertain_weight_gradient(rank, input, weight):
        return None
    input, weight = in_format(rank, input, weight, channels_last, (stride, dilation, groups))
    return conv_ops.conv(rank, input, weight, bias, stride, padding, dilation, groups, padding_mode)


def conv_transpose(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    *,
    channels_last: bool,
) -> Tensor | None:
    if not channels_last and _has_uncertain_weight_gradient(rank, input, weight):
        return None
    input, weight = in_format(rank, input, weight, channels_last, (stride, dilation, groups), output_padding)
    return conv_ops.conv_transpose(
        rank, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


def _has_torchs_pooled_strides(rank: int, input: Tensor) -> bool:
    """Whether torch's pooling kernels all give the same output strides for this input."""
    return (rank > 1 and input.dim() == rank + 2) or input.is_contiguous()


def max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    channels_last: bool,
) -> Any:
    if not (channels_last or _has_torchs_pooled_strides(rank, input)):
        return None
    return pool_ops.max_pool(rank, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    channels_last: bool,
) -> Tensor | None:
    if not (channels_last or _has_torchs_pooled_strides(rank, input)):
        return None
    window = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    input = _contiguous(input, rank) if rank == 3 and not channels_last else input
    return pool_ops.avg_pool(rank, input, *window)


_NAMES: dict[str, Callable[..., Any]] = {
    "conv{}d": conv,
    "conv_transpose{}d": conv_transpose,
    "avg_pool{}d": avg_pool,
    "max_pool{}d": max_pool,
    "max_pool{}d_with_indices": max_pool,
}
_REPLACEMENTS = {
    getattr(F, name.format(rank)): functools.partial(function, rank)
    for name, function in _NAMES.items()
    for rank in (1, 2, 3)
}
_REPLACEMENTS |= {
    getattr(F, name): getattr(_functional_norms, name)
    for name in ("instance_norm", "group_norm", "batch_norm", "interpolate")
}


class BelowSubclasses(torch.overrides.TorchFunctionMode):
    """Runs voxkern below subclasses and modes: they still see torch's function, and their call gets ours."""

    def __init__(self, channels_last: bool) -> None:
        self._channels_last = channels_last

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        keywords, result = keywords or {}, None
        if function in _REPLACEMENTS:
            if any(kind is not Tensor for kind in types):
                return NotImplemented
            tensors = (value for value in (*arguments, *keywords.values()) if isinstance(value, Tensor))
            if kernels_could_take(*tensors):
                plain = map(_torch.without_subclass, arguments)
                named = {name: _torch.without_subclass(value) for name, value in keywords.items()}
                result = attempt(_REPLACEMENTS[function], *plain, **named, channels_last=self._channels_last)
        return function(*arguments, **keywords) if result is None else result
