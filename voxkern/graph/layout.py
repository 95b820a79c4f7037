"""Turns the layers into voxkern's ops, in channels-last. It works out all strides again, and adds the copies.

A tensor is copied where a layer reads it in another format, where it is marked as needing eager's strides,
and where a view can no longer be taken of it.
"""

import functools
import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from voxkern.graph import calls
from voxkern.graph.nodes import (
    add_call,
    add_traced,
    aten,
    erase_unread,
    inverse,
    is_cast,
    is_trained,
    may_save,
    operand,
    options,
    replace,
    update,
    value,
)
from voxkern.graph.sizes import are_equal
from voxkern.graph.strides import has_order, is_dense, is_predictable
from voxkern.portable.formats import format_of
from voxkern.runtime import dispatch

_MIN_LARGE_WEIGHT = 2**18  # elements; copying a smaller weight stays within the CPU's cache


def lay_out(graph: Graph) -> Counter[str]:
    """Return how many copies were added, by their reasons."""
    copier = _Copier(is_trained(graph))
    for node in [node for node in graph.nodes if node.target is not calls.result]:
        if node.target in calls.LAYERS:
            _lower(node, copier)
        elif node.target is calls.with_eager_strides:
            replace(node, _restored(node, copier))
        elif node.all_input_nodes and is_predictable(node):
            _evaluate(node, copier)
    graph.eliminate_dead_code()
    return copier.counts


class _Copier:
    """Copies each tensor into each order of axes at most once, for the forward and the backward pass."""

    def __init__(self, has_backward: bool) -> None:
        self.counts: Counter[str] = Counter()
        self._has_backward = has_backward
        self._copies: dict[tuple[Node, tuple[int, ...]], Node] = {}

    def in_format(self, before: Node, node: Node, channels_last: bool, reason: str) -> Node:
        order = _order(value(node).dim(), channels_last)
        if has_order(value(node), order):
            return node
        if (node, order) not in self._copies:
            self._copies[node, order] = self.copied(before, node, order, reason)
        return self._copies[node, order]

    def channels_last_or_same(self, node: Node) -> Node:
        orders = _order(4, True), _order(5, True)
        return next((self._copies[node, order] for order in orders if (node, order) in self._copies), node)

    def original(self, node: Node) -> Node:
        """Skip the model's own copies, unless one keeps the backward pass from reading an input."""
        while node.target is aten.clone.default and (not self._has_backward or may_save(operand(node))):
            node = operand(node)
        return node

    def copied(self, before: Node, node: Node, order: tuple[int, ...], reason: str) -> Node:
        """Make a new copy. If the node is a cast or a copy itself, do both at once."""
        self.counts[reason] += 1
        dtype = value(node).dtype
        node = self.original(node)
        node = operand(node) if is_cast(node) else node
        formats = {_order(len(order), is_last): format_of(len(order), is_last) for is_last in (False, True)}
        if order not in formats:
            node = add_call(before, aten.permute.default, node, list(order))
        memory_format = formats.get(order, torch.contiguous_format)
        if value(node).dtype == dtype:
            copy = add_call(before, aten.clone.default, node, memory_format=memory_format)
        else:
            copy = add_call(before, aten._to_copy.default, node, dtype=dtype, memory_format=memory_format)
        return copy if order in formats else add_call(before, aten.permute.default, copy, inverse(order))


def _order(dims: int, channels_last: bool) -> tuple[int, ...]:
    return (0, *range(2, dims), 1) if channels_last and dims in (4, 5) else tuple(range(dims))


def _restored(mark: Node, copier: _Copier) -> Node:
    """Return the marked tensor with its old strides. If it had gaps, a copy has only their order."""
    node, reader = operand(mark), str(mark.args[1])
    old, new = value([mark, node])
    if is_dense(old):
        has_its_strides = has_order(new, old.dim_order())
    else:
        has_its_strides = are_equal(old.stride(), new.stride())
    # A fused attention takes its other axes in any order.
    suits_attention = "attention" in reader and new.dim() == 4 and is_dense(new) and new.stride(3) == 1
    has_its_offset = statically_known_true(old.storage_offset() == new.storage_offset())
    if suits_attention or (has_its_strides and has_its_offset):
        return node
    return copier.copied(mark, node, old.dim_order(), f"with eager's strides for {reader}")


def _evaluate(node: Node, copier: _Copier) -> None:
    """Find the node's strides from its operands'."""
    op: Any = node.target
    if op in (aten.view.default, aten._unsafe_view.default):
        fake, shape = value(node.args)
        if fake.reshape(shape).untyped_storage() is not fake.untyped_storage():
            node.update_arg(0, copier.in_format(node, operand(node), False, "for reshapes"))
    elif op is torch.ops.voxkern.coord_conv.default:
        node.update_arg(0, copier.in_format(node, operand(node), True, "of volumes for layers"))
        node.update_arg([parameter.name for parameter in op._schema.arguments].index("channels_last"), True)
    elif op is aten.clone.default:
        node.kwargs = {}  # Wherever the memory format can be seen, a mark asks for it again.
    elif torch.Tag.pointwise in getattr(op, "tags", ()):
        # The result takes an operand's strides, so it reads any channels-last copy that a layer has needed.
        node.args = map_arg(node.args, copier.channels_last_or_same)
    node.meta["val"] = op(*value(node.args), **value(node.kwargs))
    for stale in "tensor_meta", "eager_input_vals":
        node.meta.pop(stale, None)


def _lower(layer: Node, copier: _Copier) -> None:
    given, is_conv = options(layer), layer.target in calls.CONVOLUTIONS
    has_format = value(given["weight" if is_conv else "input"]).dim() in (4, 5)
    channels_last = has_format
    if is_conv:
        weight, output = value([given["weight"], given.get("grad_output", layer)])
        channels_last &= not is_mostly_weight(weight, output, given["settings"].backend)

    def converted(reason: str, node: Node) -> Node:
        if not isinstance(value(node), Tensor) or value(node).dim() not in (4, 5):
            return node
        return copier.in_format(layer, copier.original(node), channels_last, reason)

    for name, option in given.items():
        reason = "of weights" if name == "weight" else "of volumes for layers"
        update(layer, **{name: map_arg(option, functools.partial(converted, reason))})
    update(layer, settings=given["settings"]._replace(channels_last=channels_last))
    olds = {user: str(user.args[1]) for user in layer.users if user.target is calls.result}
    function: Any = layer.target
    found = add_traced(layer, lambda keywords: function(set(olds.values()), **keywords), layer.kwargs)
    for old, name in olds.items():
        old.replace_all_uses_with(found[name])
    if "output" in found:
        layer.replace_all_uses_with(found["output"], lambda user: user not in olds)
    erase_unread(*olds, layer)


def is_mostly_weight(weight: Tensor, output: Tensor, backend: str) -> bool:
    """Return whether converting this CPU weight's layout would cost more than converting the volumes."""
    is_large = statically_known_true(weight.numel() >= _MIN_LARGE_WEIGHT)
    dominates = statically_known_true(weight.numel() > 4 * math.prod(output.shape))
    is_torchs = weight.is_cpu and dispatch.is_surely_torch(backend, weight.device)
    return is_large and dominates and is_torchs and weight.is_contiguous()
