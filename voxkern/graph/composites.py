"""Keeps norms, pooling and interpolation whole while a model is traced, by making them voxkern's ops.

torch would take most of them apart before any graph pass, and differently on each device: an instance norm
becomes a batch norm of a reshaped copy, and upsampling becomes indexing. The dispatcher calls these kernels
however the model spelled its call. Each has the op's signature, and gives the dtype and the strides of eager
torch's result, or NotImplemented to leave the call to torch. Padding, linear layers and attention stay
torch's ops, and are only traced in a form that suits channels-last.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern import _torch
from voxkern._errors import ArgumentError
from voxkern.geometry.interpolate import LINEAR_MODES, is_disputed, is_whole_nearest_exact
from voxkern.graph import report
from voxkern.graph.nodes import aten
from voxkern.graph.sizes import holds, is_empty_or_data_dependent, may_guard
from voxkern.ops import pool
from voxkern.ops.autocast import widened_for
from voxkern.ops.interpolate import interpolate
from voxkern.ops.norm import norm
from voxkern.ops.tensors import is_channels_last, kernels_could_take
from voxkern.portable.formats import format_of
from voxkern.runtime import dispatch
from voxkern.runtime.device import why_no_kernels


def kept_whole() -> contextlib.AbstractContextManager[None]:
    """Apply these kernels to a functional trace that runs under the Python dispatcher, as torch's own do."""
    return _torch.traced_as(KERNELS)


def why_not_ours(volume: Tensor, *others: Tensor) -> str | None:
    """Return the reason why our ops should not take these tensors, or None if they should."""
    choice = dispatch.current_choice()
    if not kernels_could_take(volume, *others):
        return "its tensors are not plain, dense and real"
    if any(map(is_empty_or_data_dependent, (volume, *others))):
        return "it is empty, or its size depends on the data"
    if volume.is_cpu or dispatch.requires_triton(choice):
        return None
    # On an accelerator, our ops' torch fallback would only keep Inductor from fusing.
    return "the torch back end was asked for" if choice == "torch" else why_no_kernels(volume.device)


def _checked(
    name: str, dims: Sequence[int], function: Callable[..., Tensor], input: Tensor, *args: Any
) -> Any:
    reason = why_not_ours(input, *(arg for arg in args if isinstance(arg, Tensor)))
    if input.dim() not in dims:
        reason = "its input is not one batch of sequences, images or volumes"
    elif _torch.is_transformed():
        reason = "it is under torch.func or forward mode"
    if reason is None:
        try:
            return function(input, *args)
        except ArgumentError as error:
            reason = str(error)
    if (metadata := _torch.metadata_being_traced()) is not None:
        report.log(metadata, f"left {name} to torch, since {reason}")
    return NotImplemented


def _dense(input: Tensor, keeps_format: bool = True) -> Tensor:
    """Give the input the memory format of torch's result, which our ops then keep."""
    return input.contiguous(memory_format=format_of(input.dim(), keeps_format and is_channels_last(input)))


def _norm(kind: str, input: Tensor, weight: Any, bias: Any, eps: float, *rest: Any) -> Tensor:
    # torch's norms do not save the bias, so a model may change it in place. The rewrites drop this copy.
    return norm(kind, input, weight, None if bias is None else bias.clone(), eps, None, None, *rest)


def _group_norm(
    input: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn: bool = True
) -> Tensor:
    return _norm("group", _dense(input, input.is_cpu), weight, bias, eps, groups)


def _running_norm(kind: str, input: Tensor, *args: Any) -> Tensor:
    weight, bias, mean, variance, uses_input_statistics, momentum, eps, _ = args
    input, kind = _dense(input, kind == "batch"), kind if uses_input_statistics else "fixed"
    return _norm(kind, input, weight, bias, eps, 1, mean, variance, momentum)


def for_each_axis(rank: int, *lists: Sequence[int]) -> list[Any]:
    """Expand ATen's lists, where one entry stands for every axis. An empty one, for a default, gives None."""
    return [list(entries) * (rank // len(entries)) if entries else None for entries in lists]


def _max_pool(
    input: Tensor, size: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil: bool = False
) -> Any:
    rank = input.dim() - 2
    size, stride, padding, dilation = for_each_axis(rank, size, stride, padding, dilation)
    return pool.max_pool(rank, _dense(input), size, stride, padding, dilation, ceil, False)


def _avg_pool(
    input: Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    rank = input.dim() - 2
    size, stride, padding = for_each_axis(rank, size, stride, padding)
    return pool.avg_pool(rank, _dense(input, rank < 3), size, stride, padding, ceil, counts_padding, divisor)


def _upsample(mode: str, input: Tensor, size: Any, *args: Any) -> Tensor:
    *align_corners, factors = args
    # A size that cannot be guarded on counts as 0, which `is_disputed` rejects at every fractional factor.
    if is_disputed([length if may_guard(length) else 0 for length in input.shape[2:]], factors, False):
        raise ArgumentError("torch's own kernels disagree on a fraction that keeps or doubles a length")
    mode = "nearest" if is_whole_nearest_exact(mode, factors) else mode
    # In eager mode autocast widens an inner op of this one. We replace that op too, so we must widen here.
    input = widened_for("upsample_trilinear3d", input)
    return interpolate(_dense(input), size, factors, mode, *align_corners)


def _pad(input: Tensor, sides: Sequence[int], mode: str = "constant", fill: float | None = None) -> Any:
    """Write circular padding as concatenations, since torch's writes into slices would be hard to match.

    Eager's reflected or replicated padding keeps channels-last on a CPU, whereas its traced form does not.
    """
    dims = range(input.dim() - 1, input.dim() - 1 - len(sides) // 2, -1)
    is_spatial = len(dims) == input.dim() - 2 > 0 and fill is None and not why_not_ours(input)
    if is_spatial and mode in ("reflect", "replicate") and input.is_cpu and is_channels_last(input):
        pad = getattr(aten, f"{'reflection' if mode == 'reflect' else 'replication'}_pad{len(dims)}d")
        return pad(input, sides).contiguous(memory_format=format_of(input.dim(), True))
    if not (is_spatial and mode == "circular" and all(isinstance(side, int) and side >= 0 for side in sides)):
        return NotImplemented
    for dim, before, after in zip(dims, sides[::2], sides[1::2], strict=True):
        first = [input.narrow(dim, input.shape[dim] - before, before)] if before else []
        input = torch.cat([*first, input, *([input.narrow(dim, 0, after)] if after else [])], dim)
    return input.contiguous()


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """Choose the product with a fused bias, for a volume whose channels the model has moved last.

    torch would choose by eager's strides. The rewrites drop the copy, since the volume is then contiguous.
    """
    if input.dim() not in (4, 5) or why_not_ours(input, weight) or input.is_contiguous():
        return NotImplemented
    return aten.linear(input.contiguous(), weight, bias)


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Choose a fused attention, which needs contiguous channels."""
    heads = query, key, value
    if query.dim() != 4 or why_not_ours(*heads) or all(holds(tensor.stride(-1) == 1) for tensor in heads):
        return NotImplemented
    # Its op counts as random, which torch refuses in a checkpoint that has no backward pass.
    if _torch.is_tracing_checkpoint() and not _torch.needs_gradient(*heads):
        return NotImplemented
    dense = [tensor.clone(memory_format=torch.contiguous_format) for tensor in heads]
    return aten.scaled_dot_product_attention(*dense, *args, **kwargs).contiguous()


def _layer(name: str, dims: Sequence[int], function: Any, *first: str) -> Callable[..., Any]:
    return functools.partial(_checked, name, dims, functools.partial(function, *first))


KERNELS: dict[Any, Callable[..., Any]] = {
    aten.group_norm.default: _layer("a group norm", (3, 4, 5), _group_norm),
    aten.instance_norm.default: _layer("an instance norm", (3, 4, 5), _running_norm, "instance"),
    aten.batch_norm.default: _layer("a batch norm", (3, 4, 5), _running_norm, "batch"),
    **{
        getattr(aten, f"{name}_pool{rank}d").default: _layer("a pooling", [rank + 2], function)
        for name, function in [("max", _max_pool), ("avg", _avg_pool)]
        for rank in (1, 2, 3)
    },
    **{
        getattr(aten, f"{name}{rank}d").vec: _layer("an interpolation", [rank + 2], _upsample, mode)
        for rank, linear in enumerate(LINEAR_MODES, 1)
        for name, mode in [
            ("upsample_nearest", "nearest"),
            ("_upsample_nearest_exact", "nearest-exact"),
            (f"upsample_{linear}", linear),
        ]
    },
    aten.pad.default: _pad,
    aten.linear.default: _linear,
    aten.scaled_dot_product_attention.default: _attention,
}
