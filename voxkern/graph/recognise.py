"""Replaces torch's convolutions and voxkern's ops, forward and backward, with the layers of `calls.py`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from voxkern._errors import ArgumentError
from voxkern.geometry.conv import conv_geometry, transposed_geometry
from voxkern.graph import calls, report
from voxkern.graph.composites import for_each_axis, why_not_ours
from voxkern.graph.nodes import (
    RESHAPES,
    add_call,
    add_node,
    add_result,
    arguments,
    aten,
    by_result,
    erase_unread,
    is_constant,
    operand,
    value,
)
from voxkern.graph.sizes import are_provably_equal
from voxkern.graph.strides import is_predictable
from voxkern.ops.conv import UNIT_AXES, settings_of
from voxkern.ops.op import OPS
from voxkern.runtime import dispatch

_CONV_GRADIENTS = "inputs[0]", "weight", "bias"
_CONV_OPTIONS = {"grad_output", "weight", "bias", "history", "residual", "activation", "settings"}


def take_layers(graph: Graph) -> None:
    for node in list(graph.nodes):
        op: Any = node.target
        if op in (aten.convolution.default, aten.convolution_backward.default):
            _take_torchs_convolution(node)
        elif op in _TAKERS and is_predictable(node) and not why_not_ours(value(node.all_input_nodes[0])):
            _TAKERS[op](node, OPS[op.overloadpacket.__name__].parsed(arguments(node, op)))


def _take_torchs_convolution(node: Node) -> None:
    if flat := arguments(node, aten.convolution_backward.default):
        grad_output, input, weight, bias, *window, _ = flat
    else:
        grad_output, (input, weight, bias, *window) = None, arguments(node, aten.convolution.default)
    stride, padding, dilation, is_transposed, output_padding, groups = window
    output, rank = value(grad_output or node), value(weight).dim() - 2
    if reason := why_not_ours(*value([input, weight]), output):
        return report.left(node, "a convolution", reason)
    if rank not in UNIT_AXES or not is_constant(window):
        return report.left(node, "a convolution", "its window is computed, or has over three axes")
    stride, padding, dilation, output_padding = for_each_axis(rank, stride, padding, dilation, output_padding)
    shapes = value(input).shape, value(weight).shape
    try:
        if is_transposed:
            geometry = transposed_geometry(*shapes, stride, padding, output_padding, dilation, groups)
        else:
            geometry = conv_geometry(*shapes, stride, padding, dilation, groups, "zeros")
    except ArgumentError as error:
        return report.left(node, "a convolution", str(error))
    settings = settings_of(geometry.as_volume(UNIT_AXES[rank]), True, dispatch.current_choice())
    shared = {"parts": [input], "weight": weight, "settings": settings}
    if grad_output:
        return _take(node, calls.convolution_backward, _CONV_GRADIENTS, grad_output=grad_output, **shared)
    return _take(node, calls.convolution, ["output"], bias=bias, **shared)


def _take_convolution(node: Node, call: Any) -> None:
    options = {name: field for name, field in call._asdict().items() if name in _CONV_OPTIONS}
    parts = call.inputs if hasattr(call, "inputs") else [call.input]
    volumes = {name: options[name] for name in ("weight", "residual", "grad_output") if options.get(name)}
    units = _unit_axes(call.weight, UNIT_AXES)
    fakes = *value([*parts, *volumes.values()]), _first_volume(node)
    is_padded = any(side != 0 for axis in units for side in call.settings.padding[2 * axis : 2 * axis + 2])
    if options.get("history") or is_padded or not all(_has_unit_axes(fake, units) for fake in fakes):
        units = ()
    options |= {name: _squeezed(node, volume, units) for name, volume in volumes.items()}
    options["parts"] = [_squeezed(node, part, units) for part in parts]
    if "grad_output" in options:
        _take(node, calls.convolution_backward, _CONV_GRADIENTS, units, **options)
    else:
        _take(node, calls.convolution, ("output", "sums", "moments"), units, **options)


def _take_norm(node: Node, call: Any) -> None:
    options = call.operands._asdict() | {"settings": call.settings}
    if arguments(options["bias"], aten.clone.default):  # `composites.py` made this copy.
        options["bias"] = operand(options["bias"])
    if hasattr(call, "grad_output"):
        gradients = "input", "weight", "bias", "slopes", "residual"
        _take(node, calls.normalisation_backward, gradients, grad_output=call.grad_output, **options)
    else:
        _take(node, calls.normalisation, ("output", "moments"), **options)


def _take_resampling(node: Node, call: Any) -> None:
    input, *others, settings = call
    units = _unit_axes(input, {1: (0, 1), 2: (0,)})
    units = units if _has_unit_axes(_first_volume(node), units) else ()
    options = {"op": node.target, "input": _squeezed(node, input, units), "settings": settings}
    _take(node, calls.resampling, ("output", "argmax"), units, others=others, **options)


_TAKERS = {
    OPS[name].overload: take
    for take, names in [
        (_take_convolution, ["conv3d", "continued_conv3d", "fused_conv3d", "conv3d_backward"]),
        (_take_norm, ["norm", "norm_backward"]),
        (_take_resampling, ["max_pool", "avg_pool", "interpolate"]),
        (_take_resampling, ["max_pool_backward", "avg_pool_backward", "interpolate_backward"]),
    ]
    for name in names
}


def _first_volume(node: Node) -> Tensor:
    """Return the first result that is a volume. A gradient that is not wanted is an empty vector."""
    first: Tensor = max(tree_leaves(value(node)), key=Tensor.dim)
    return first


def _unit_axes(volume: Node, by_rank: Mapping[int, Sequence[int]]) -> Sequence[int]:
    """Return the spatial axes that a function added to an image or a sequence, to make this volume of it.

    The layer is then taken in the model's own rank, in which its neighbours are too.
    """
    source = volume
    while source.target in RESHAPES and value(operand(source)).dim() < value(source).dim() > 3:
        source = operand(source)
    units = by_rank.get(value(source).dim() - 2, ())
    kept = [size for dim, size in enumerate(value(volume).shape) if dim - 2 not in units]
    return units if are_provably_equal(kept, value(source).shape) else ()


def _has_unit_axes(tensor: Tensor, units: Sequence[int]) -> bool:
    sizes = [tensor.shape[2 + axis] for axis in units if tensor.dim() == 5]
    return are_provably_equal(sizes, [1] * len(sizes))


def _squeezed(before: Node, volume: Node, units: Sequence[int]) -> Node:
    return add_call(before, aten.squeeze.dims, volume, [2 + axis for axis in units]) if units else volume


def _take(node: Node, function: Any, names: Sequence[str], units: Sequence[int] = (), **options: Any) -> None:
    """Replace the node with a layer. `names` are those of the node's results, in order."""
    layer = add_node(node, function, None, (), options)
    olds = by_result(node)
    if names[0] == "output":
        layer.meta["val"] = _without_units(tree_leaves(value(node))[0], units)
    for old, index in olds.items():
        name, fake = names[index], value(old)
        its_units = units if fake is not None and fake.dim() == 5 and name != "argmax" else ()
        new = layer if name == "output" else add_result(layer, name, _without_units(fake, its_units))
        for axis in its_units:
            new = add_call(node, aten.unsqueeze.default, new, 2 + axis)
        old.replace_all_uses_with(new)
    erase_unread(*olds, node)


def _without_units(fake: Tensor, units: Sequence[int]) -> Tensor:
    return torch.squeeze(fake, [2 + axis for axis in units]) if units else fake
