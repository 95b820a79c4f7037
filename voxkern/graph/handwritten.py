"""Recognises an RMS norm or a group norm that is written as arithmetic, with its casts, gains and bias.

In training, the backward pass reads the intermediate values, and autograd mixes its terms with those of the
input's other readers. So such a norm is then left as it is.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from voxkern.graph import calls, report
from voxkern.graph.composites import why_not_ours
from voxkern.graph.nodes import (
    RESHAPES,
    add_call,
    add_node,
    add_traced,
    arguments,
    aten,
    cast,
    concatenated,
    inverse,
    is_backward,
    is_cast,
    only_reader,
    operand,
    replace,
    unwidened,
    value,
)
from voxkern.graph.sizes import are_equal, are_provably_equal, holds, may_guard
from voxkern.graph.slices import sliced
from voxkern.ops.library.norm import NormSettings
from voxkern.ops.tensors import kernels_could_take
from voxkern.portable.formats import accumulator_dtype
from voxkern.runtime import dispatch

# We compare squared lengths with the square of `normalize`'s eps, which must be a normal float32.
_MIN_LENGTH_EPS, _MAX_LENGTH_EPS = 1e-12, 1
_ADD, _MUL = (aten.add.Tensor, aten.add.Scalar), (aten.mul.Tensor, aten.mul.Scalar)


class _Norm(NamedTuple):
    input: Any
    dim: int  # of the channels
    eps: float
    statistic: Any  # The backward pass reads this, if there is one.
    gains: tuple[Any, ...] = ()
    eps_is_floor: bool = False
    groups: int | None = None  # It is None for an RMS norm.


def gather_norms(graph: Graph) -> None:
    for node in graph.nodes:
        if not (norm := _normalize(node) or _rms(node) or _fused_rms(node) or _grouped(node)):
            continue
        input = unwidened(norm.input)
        dims = value(input).dim()
        # The last axis holds the channels only if the model has moved them there.
        is_moved = norm.dim in (-1, dims - 1) and input.target is aten.permute.default
        if dims not in (4, 5) or not (is_moved or norm.dim in (1, 1 - dims)) or is_backward(node):
            continue
        if reason := why_not_ours(value(input)):
            report.left(node, "a norm in arithmetic", reason)
        elif _reaches_backward(norm.statistic, node):
            report.left(node, "a norm in arithmetic", "its backward pass has no fixed form")
        elif may_guard(value(input).shape[norm.dim]):
            _replace(node, norm._replace(input=input, dim=norm.dim % dims))


def _reaches_backward(statistic: Node, output: Node) -> bool:
    users = [user for user in statistic.users if user is not output]
    return any(is_backward(user) or (user < output and _reaches_backward(user, output)) for user in users)


def _is_number(number: Any) -> bool:
    return isinstance(value(number), (int, float, torch.SymFloat)) and may_guard(value(number))


def _wider(first: Any, second: Any) -> Node | None:
    """Return the more precise of two tensors, if they are one tensor or casts of one."""
    if not (isinstance(first, Node) and isinstance(second, Node)):
        return None
    sources = {operand(node) if is_cast(node) else node for node in (first, second)}
    is_one = len(sources) == 1 or any(
        is_cast(a) and operand(a) is b for a, b in [(first, second), (second, first)]
    )
    return max(first, second, key=lambda node: value(node).element_size()) if is_one else None


def _normalize(node: Node) -> _Norm | None:
    """Match x / max(length(x), eps), as `F.normalize` writes it."""
    input, divisor = arguments(node, aten.div.Tensor) or (None, None)
    divisor, *_ = arguments(divisor, aten.expand.default) or [divisor]
    length, eps = arguments(divisor, aten.clamp_min.default) or (None, None)
    match arguments(length, aten.linalg_vector_norm.default):
        case [measured, 2, [dim], True, _] if (input := _wider(measured, input)) and isinstance(eps, float):
            channels, is_whole = value(input).shape[dim], are_equal(value(node).shape, value(input).shape)
            if is_whole and _MIN_LENGTH_EPS <= eps <= _MAX_LENGTH_EPS and may_guard(channels) and channels:
                # The length is the RMS times sqrt(channels).
                return _Norm(input, dim, eps**2 / int(channels), length, (int(channels) ** -0.5,), True)
    return None


def _rms(node: Node) -> _Norm | None:
    """Match x * rsqrt(mean(x^2) + eps) or x / sqrt(mean(x^2) + eps)."""
    factors, quotient = arguments(node, aten.mul.Tensor), arguments(node, aten.div.Tensor)
    for pair, root in (factors, aten.rsqrt), (factors[::-1], aten.rsqrt), (quotient, aten.sqrt):
        mean, eps = _under_root(pair[1], root.default) if pair else (None, 0)
        square, *axes = arguments(mean, aten.mean.dim) or [None]
        match arguments(square, aten.pow.Tensor_Scalar), axes:
            case [squared, 2], [[dim], True, None] if input := _wider(squared, pair[0]):
                return _Norm(input, dim, eps, mean)
    return None


def _under_root(node: Any, root: Any) -> tuple[Any, float]:
    """Match root(statistic + eps), and return the last two. The statistic is None if they do not match."""
    (total,) = arguments(node, root) or [None]
    match arguments(total, *_ADD):
        case [statistic, eps, 1] if _is_number(eps) and holds(value(eps) >= 0):
            return statistic, float(value(eps))
    return None, 0.0


def _fused_rms(node: Node) -> _Norm | None:
    """Match `F.rms_norm` on a GPU. Elsewhere it is traced as arithmetic."""
    call = operand(node) if node.target is operator.getitem and node.args[1] == 0 else None
    match arguments(call, aten._fused_rms_norm.default):
        case [input, [_], weight, float(eps)] if call and eps >= 0:
            return _Norm(input, -1, eps, call, (weight,) if weight else ())
    return None


def _grouped(node: Node) -> _Norm | None:
    """Match a group norm that standardises one group at a time and concatenates them, as MAISI's does."""
    parts = concatenated(operand(node), 1) if node.target in RESHAPES else []
    found = [_standardised(part) for part in parts]
    pieces = [match and sliced(unwidened(match.input), 1) for match in found]
    if not pieces or not pieces[0] or pieces != [(pieces[0].source, at, at + 1) for at in range(len(parts))]:
        return None
    by_group, first = pieces[0].source, found[0]
    if (
        by_group.target not in RESHAPES
        or not first
        or {match and match.eps for match in found} != {first.eps}
    ):
        return None
    shape, groups = value(operand(by_group)).shape, len(parts)
    is_volume = len(shape) > 2 and are_provably_equal(value(node).shape, shape)
    if not is_volume or not are_equal(
        value(by_group).shape, [shape[0], groups, shape[1] // groups, *shape[2:]]
    ):
        return None
    return first._replace(input=operand(by_group), groups=groups)


def _standardised(node: Node) -> _Norm | None:
    """Match (x - mean(x)) / sqrt(var(x) + eps), over all axes but the first two, and perhaps a cast."""
    difference, root = arguments(operand(node) if is_cast(node) else node, aten.div.Tensor) or (None, None)
    input, mean, alpha = arguments(difference, aten.sub.Tensor) or (None, None, None)
    variance, eps = _under_root(root, aten.sqrt.default)
    if alpha != 1 or not variance or not isinstance(input, Node):
        return None
    axes = list(range(2, value(input).dim()))
    is_mean = arguments(mean, aten.mean.dim) == [input, axes, True, None]
    is_variance = arguments(variance, aten.var.correction) == [input, axes, 0, True]
    return _Norm(input, 1, eps, variance) if is_mean and is_variance else None


def _replace(node: Node, norm: _Norm) -> None:
    last, gains, bias = _with_gains(node, norm.dim)
    dtype = torch.promote_types(value(norm.input).dtype, value(last).dtype)
    order = [0, norm.dim, *(dim for dim in range(1, value(last).dim()) if dim != norm.dim)]
    input = _permuted(last, cast(last, norm.input, dtype), order)
    channels = int(value(input).shape[1])
    operands = dict.fromkeys(("moments", "bias", "slopes", "residual"))
    operands |= {"input": input, "weight": _vector(last, [*norm.gains, *gains], value(input))}
    if bias:
        operands["bias"] = _vector(last, [bias], value(input))
    sets = ("group", norm.groups) if norm.groups else ("rms", channels)
    settings = NormSettings(*sets, norm.eps, "none", 0.0, True, dispatch.current_choice(), norm.eps_is_floor)
    layer = add_node(
        last, calls.normalisation, torch.empty_like(value(input)), (), {**operands, "settings": settings}
    )
    output = _permuted(last, layer, inverse(order))
    replace(last, cast(last, output, value(last).dtype))
    report.fused(layer, "norms in arithmetic")


def _permuted(before: Node, node: Node, order: list[int]) -> Node:
    return node if order == sorted(order) else add_call(before, aten.permute.default, node, order)


def _with_gains(node: Node, dim: int) -> tuple[Node, list[Any], Any]:
    """Follow casts, per-channel factors and one term. Return the last node, the factors and the term."""
    gains, bias = [], None
    while (reader := only_reader(node)) and not is_backward(reader):
        found = arguments(reader, *_ADD, *_MUL)
        others = [other for other in found[:2] if other is not node]
        if not is_cast(reader):
            is_affine = bias is None and len(others) == 1 and found[2:] in ([], [1])
            if not is_affine or not _is_per_channel(others[0], value(node), dim):
                break
            if reader.target in _MUL:
                gains += others
            else:
                bias = others[0]
        node = reader
    return node, gains, bias


def _is_per_channel(number_or_node: Any, volume: Tensor, dim: int) -> bool:
    if not isinstance(vector := value(number_or_node), Tensor):
        return _is_number(number_or_node)
    shape = [1] * (volume.dim() - vector.dim()) + list(vector.shape)
    is_plain = kernels_could_take(vector) and (vector.device == volume.device or vector.dim() == 0)
    is_vector = len(shape) == volume.dim() and holds(vector.numel() == shape[dim])
    return is_plain and is_vector and (holds(shape[dim] == 1) or holds(shape[dim] == volume.shape[dim]))


def _vector(before: Node, factors: Sequence[Any], input: Tensor) -> Node:
    """Return the product of numbers and per-channel tensors, in as few launches as it can be."""
    tensors = [factor for factor in factors if isinstance(factor, Node)]
    number, channels = math.prod(factor for factor in factors if factor not in tensors), int(input.shape[1])
    # Models multiply `normalize` by sqrt(channels), which undoes our own factor up to rounding.
    if len(tensors) == 1 and math.isclose(number, 1, rel_tol=1e-15):
        gain = value(tensors[0])
        if isinstance(gain, Tensor) and gain.dim() and gain.dtype == input.dtype and gain.numel() == channels:
            flat: Node = add_traced(before, Tensor.flatten, tensors[0])
            return flat
    like = {"dtype": accumulator_dtype(input.dtype), "device": input.device}
    product: Node = add_call(before, aten.full.default, [channels], number, **like)
    return add_traced(before, _product, product, tensors) if tensors else product


def _product(product: Tensor, factors: Sequence[Any]) -> Tensor:
    for factor in factors:
        is_vector = isinstance(factor, Tensor) and factor.dim() > 0
        product = product * (factor.flatten().to(product.dtype) if is_vector else factor)
    return product
