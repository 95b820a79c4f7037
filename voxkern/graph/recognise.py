"""Replaces torch's convolutions, norms, pooling and interpolation with `calls`, if the arguments allow.

Each parser here has the signature of torch's function, and returns the replacement and its keywords.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from voxkern import _torch
from voxkern._errors import ArgumentError
from voxkern.geometry.interpolate import is_disputed, is_whole_nearest_exact
from voxkern.graph import calls
from voxkern.graph.nodes import example, is_known, note, parsed, replace
from voxkern.graph.saving import may_save_parameter
from voxkern.graph.sizes import is_empty_or_data_dependent, may_drop_unit_axes, may_guard
from voxkern.ops.tensors import kernels_could_take
from voxkern.runtime import dispatch
from voxkern.runtime.device import why_no_kernels
from voxkern.runtime.settings import without_autocast

_Call: TypeAlias = tuple[Callable[..., Any], dict[str, Any]]


def _conv(
    input: Node,
    weight: Node,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> _Call:
    window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    window["padding_mode"] = "zeros"
    return calls.convolution, {"parts": [input], "weight": weight, "bias": bias, "window": window}


def _conv_transpose(
    input: Node,
    weight: Node,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> _Call:
    window = {"stride": stride, "padding": padding, "output_padding": output_padding}
    window |= {"groups": groups, "dilation": dilation}
    return calls.transposed_convolution, {"input": input, "weight": weight, "bias": bias, "window": window}


def _norm(kind: str, input: Node, weight: Any, bias: Any, eps: Any, **others: Any) -> _Call:
    return calls.normalisation, dict(kind=kind, input=input, weight=weight, bias=bias, eps=eps, **others)


def _group_norm(input: Node, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> _Call:
    return _norm("group", input, weight, bias, eps, num_groups=num_groups)


def _instance_norm(
    input: Node,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> _Call:
    running = {"running_mean": running_mean, "running_var": running_var, "momentum": momentum}
    return _norm("instance" if use_input_stats else "fixed", input, weight, bias, eps, **running)


def _batch_norm(
    input: Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> _Call:
    running = {"running_mean": running_mean, "running_var": running_var, "momentum": momentum}
    return _norm("batch" if training else "fixed", input, weight, bias, eps, **running)


def _max_pool(
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> _Call:
    window = kernel_size, stride, padding, dilation, ceil_mode, return_indices
    return calls.pooling, {"input": input, "is_max": True, "window": window}


def _avg_pool(
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> _Call:
    window = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return calls.pooling, {"input": input, "is_max": False, "window": window}


def _interpolate(
    input: Node,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> _Call | None:
    if is_whole_nearest_exact(mode, scale_factor):
        mode = "nearest"
    factors: Any = torch.fx.node.map_arg(scale_factor, example)
    lengths = example(input).shape[2:]
    # A size that cannot be guarded on counts as 0, which `is_disputed` rejects at every fractional factor.
    if is_disputed([n if may_guard(n) else 0 for n in lengths], factors, recompute_scale_factor):
        return None
    given = {"size": size, "scale_factor": scale_factor, "mode": mode, "align_corners": align_corners}
    return None if recompute_scale_factor or antialias else (calls.interpolation, {"input": input, **given})


_BY_RANK: dict[str, Callable[..., _Call]] = {
    "conv{}d": _conv,
    "conv_transpose{}d": _conv_transpose,
    "max_pool{}d": _max_pool,
    "avg_pool{}d": _avg_pool,
}
# Maps torch's function to its parser, and to the numbers of dimensions that a batched input may have.
_SIGNATURES: dict[Any, tuple[Callable[..., _Call | None], tuple[int, ...]]] = {
    **{
        getattr(F, name.format(rank)): (parser, (rank + 2,))
        for name, parser in _BY_RANK.items()
        for rank in (1, 2, 3)
    },
    F.group_norm: (_group_norm, (3, 4, 5)),
    F.instance_norm: (_instance_norm, (3, 4, 5)),
    F.batch_norm: (_batch_norm, (3, 4, 5)),
    F.interpolate: (_interpolate, (3, 4, 5)),
}


def pass_inputs_by_position(graph: Graph) -> None:
    """Move a known function's first operand into `args`, where the other rewrites look for it."""
    for node in graph.nodes:
        if not node.args and is_known(node):
            for keyword in node.kwargs.keys() & {"input", "tensor", "tensors"}:
                others = dict(node.kwargs)
                node.args, node.kwargs = (others.pop(keyword),), others


def replace_torchs_calls(graph: Graph) -> None:
    for node in graph.nodes:
        if node.op == "call_function" and node.target in _SIGNATURES:
            signature, dims = _SIGNATURES[node.target]
            name = node.target.__name__
            if free_unbacked_symbols([example(arg) for arg in node.all_input_nodes]):
                note(node, "left %s to Inductor, since a size or an argument depends on the data", name)
                continue
            call = parsed(node, signature)
            reason = _why_not(node, call, dims) if call else "voxkern's op lacks one of its options"
            if reason:
                note(node, "left %s to Inductor, since %s", name, reason)
            else:
                note(node, "took %s", name)
                replace(node, call[0], **call[1])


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


def _why_not(node: Node, call: _Call, dims: tuple[int, ...]) -> str | None:
    result = example(node)
    operands = [value for value in map(example, node.all_input_nodes) if isinstance(value, Tensor)]
    if not isinstance(result, Tensor) or result.dim() not in dims:
        return "its result is not one batch of sequences, images or volumes"
    if reason := why_not_ours(result, *operands):
        return reason
    if not may_drop_unit_axes(result):
        return "torch cannot show that it suits the range of sizes that was marked"
    if call[0] is calls.normalisation and not may_save_parameter(node, call[1]["bias"]):
        return "the graph changes its bias in place"
    if not (result.is_contiguous() or result.movedim(1, -1).is_contiguous()):
        return "its result has unusual strides"
    try:
        with _torch.faking(result), torch.no_grad(), without_autocast(result.device):
            call[0](**torch.fx.node.map_arg(call[1], functools.partial(_fake_operand, dtype=result.dtype)))
    except (ArgumentError, TypeError) as error:
        return str(error)
    return None


def _fake_operand(node: Node, dtype: torch.dtype) -> Any:
    """Return a fake operand of `dtype`. All get one dtype, since the autocast state is not known here."""
    value = example(node)
    return torch.empty_like(value, dtype=dtype) if isinstance(value, Tensor) else value
