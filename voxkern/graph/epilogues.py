"""Folds a residual sum and an activation into the convolution or the norm that they follow."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from voxkern.geometry.activation import NO_ACTIVATION, Activation
from voxkern.graph import calls, report
from voxkern.graph.nodes import (
    RESHAPES,
    add_call,
    add_result,
    arguments,
    aten,
    cast,
    erase_unread,
    is_backward,
    is_cast,
    may_save,
    move_after,
    only_reader,
    operand,
    options,
    readers,
    replace,
    results,
    update,
    value,
)
from voxkern.graph.sizes import are_equal, are_provably_equal

# Maps each activation to its backward op.
ACTIVATIONS: dict[Any, Any] = {
    aten.relu.default: aten.threshold_backward.default,
    aten.leaky_relu.default: aten.leaky_relu_backward.default,
    aten.silu.default: aten.silu_backward.default,
    aten.gelu.default: aten.gelu_backward.default,
    aten._prelu_kernel.default: aten._prelu_kernel_backward.default,
}
_REARRANGEMENTS = {*RESHAPES, aten.permute.default, aten.transpose.int}


def fold_into_producers(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target is aten.add.Tensor:
            _fold_sum(node)
        elif node.target in ACTIVATIONS:
            _fold_activation(node)


def has_epilogue(conv: Node) -> bool:
    return is_activated(conv) or any(map(options(conv).get, ("residual", "affine")))


def is_activated(layer: Node) -> bool:
    if layer.target is calls.normalisation:
        return bool(options(layer)["settings"].activation != "none")
    return bool(options(layer).get("activation", NO_ACTIVATION) != NO_ACTIVATION)


def _is_open(layer: Node, reader: Node) -> bool:
    """Return whether the layer's epilogue may take on the reader's work."""
    if layer.target is calls.convolution:
        # Its moments and its sums would change with its output.
        if options(layer)["settings"].transposed or len(readers(layer)) < len(layer.users):
            return False
    elif layer.target is not calls.normalisation:
        return False
    # A layer stays in its own pass and its own checkpoint, whose output is what is saved.
    is_beside = is_backward(layer) == is_backward(reader)
    is_beside &= layer.meta.get("ac_graph_id") == reader.meta.get("ac_graph_id")
    return is_beside and not is_activated(layer)


def _fold_sum(node: Node) -> None:
    *terms, alpha = arguments(node, aten.add.Tensor)
    if alpha != 1 or terms[0] is terms[1] or not all(isinstance(term, Node) for term in terms):
        return
    for layer, residual in sorted([terms, terms[::-1]], reverse=True):  # Try the later term first.
        if not _is_open(layer, node) or options(layer).get("residual") or not _are_alike(layer, residual):
            continue
        if not only_reader(layer):
            report.left(layer, "a sum", "the layer has another reader")
        elif move_after(layer, residual):
            update(layer, residual=residual)
            replace(node, layer)
            report.fused(layer, "residual sums")
            return


def _are_alike(first: Node, second: Node) -> bool:
    a, b = value([first, second])
    is_alike = type(a) is type(b) and (a.dtype, a.device, a.layout) == (b.dtype, b.device, b.layout)
    return is_alike and are_equal(a.shape, b.shape)


def _parse(node: Node) -> Activation | None:
    name, (_, *rest) = node.target.overloadpacket.__name__, arguments(node, node.target)  # type: ignore[union-attr]
    if name == "leaky_relu":  # The kernels need the slope as a constant.
        return None if isinstance(rest[0], Node) else Activation(name, float(rest[0]))
    return Activation("gelu_tanh" if rest == ["tanh"] else "prelu" if name == "_prelu_kernel" else name, 0.0)


def _fold_activation(node: Node) -> None:
    input = layer = operand(node)
    while layer.target in _REARRANGEMENTS and only_reader(layer) and only_reader(operand(layer)):
        layer = operand(layer)
    activation = _parse(node)
    if not activation or not _is_open(layer, node):
        return
    if activation.name == "prelu" and not (layer is input and _takes_slopes(layer, node.args[1])):
        return
    others = [reader for reader in readers(input) if reader is not node]
    if not all(map(is_backward, others)):
        return report.left(layer, "an activation", "the layer has another reader")
    fold = _fold_into_norm if layer.target is calls.normalisation else _fold_into_convolution
    if fold(layer, node, activation, others):
        replace(node, input)
        report.fused(layer, "activations")
    else:
        report.left(layer, "an activation", "the backward pass reads its input")


def _takes_slopes(layer: Node, slopes: Any) -> bool:
    shape = value(slopes).shape
    is_by_channel = len(shape) == value(layer).dim() and are_provably_equal([shape.numel()], shape[1:2])
    return layer.target is calls.normalisation and is_by_channel


def _is_derivative(gate: Node, activation: Node) -> bool:
    """Return whether `gate` multiplies a gradient by the derivative of this very activation."""
    found, (input, *parameters) = arguments(gate, ACTIVATIONS[activation.target]), _arguments(activation)
    if activation.target is aten.relu.default:
        return found[1:] in ([input, 0], [activation, 0])
    if activation.target is aten.leaky_relu.default:
        return found[1:] in ([input, *parameters, False], [activation, *parameters, True])
    return found[1:] == [input, *parameters]


def _arguments(node: Node) -> list[Any]:
    return arguments(node, node.target)


def _fold_into_convolution(conv: Node, node: Node, activation: Activation, backward: list[Node]) -> bool:
    """`backward` are the backward pass's readers of the activation's input."""
    # The derivative is the same at the output as at the input, if they have one sign.
    reads_output = activation.keeps_sign and all(_is_derivative(reader, node) for reader in backward)
    if backward and not (reads_output and may_save(node)):
        if options(conv).get("affine"):
            return False
        sums = add_result(conv, "sums", value(conv))
        for reader in backward:
            reader.replace_input_with(conv, sums)
    update(conv, activation=activation)
    return True


def _fold_into_norm(norm: Node, node: Node, activation: Activation, backward: list[Node]) -> bool:
    slopes = None
    if activation.name == "prelu":
        slopes = add_call(node, aten.view.default, _parameter(node.args[1]), [-1])
        if not move_after(norm, slopes):
            return False
    settings = options(norm)["settings"]._replace(activation=activation.name, slope=activation.slope)
    changes = {"settings": settings, "slopes": slopes, "residual": options(norm)["residual"]}
    for moments in results(norm, "moments") if operand(node) is norm else ():
        for reader in list(moments.users):
            if reader.target is calls.normalisation_backward:
                _fold_derivative(norm, node, reader, changes)
    # A backward layer has its own keywords, so it stays right even if the forward one cannot follow.
    if len(operand(node).users) - len(results(operand(node), "moments")) > 1:
        return False
    update(norm, **changes)
    return True


def _fold_derivative(norm: Node, activation: Node, backward: Node, changes: dict[str, Any]) -> None:
    """Fold the activation's derivative into the norm's backward pass, which computes the sums again."""
    gated, residual = options(backward)["grad_output"], changes["residual"]
    gate = operand(gated) if gated.target is operator.getitem and gated.args[1] == 0 else gated
    names = "input", "weight", "bias", "settings"
    if not _is_derivative(gate, activation) or any(options(backward)[n] != options(norm)[n] for n in names):
        return
    # Any other reader of the gated gradient is on its way to the residual.
    if not (may_save(residual) if residual else only_reader(gated)):
        return
    # A PReLU's backward op gives a term for each element, and autograd sums those to the slopes' shape.
    terms = [use for use in gate.users if use is not gated] if gate is not gated else []
    totals = [total for term in terms for total in term.users]
    if not all(_sums_to(total, activation.args[1]) for total in totals):
        return
    gate.prepend(backward)
    update(backward, grad_output=operand(gate), **changes)
    for total in totals:
        _replace_slopes_gradient(total, add_result(backward, "slopes", value(changes["slopes"])))
    if gated.users:
        replace(gated, add_result(backward, "residual", value(gated)))
    else:
        erase_unread(gated)


def _parameter(slopes: Any) -> Node:
    """Return a PReLU's weight from before it was reshaped, and from before autocast rounded it."""
    weight = operand(slopes) if slopes.target in RESHAPES and value(operand(slopes)).dim() <= 1 else slopes
    is_rounded = is_cast(weight) and value(weight).element_size() == 2
    return operand(weight) if is_rounded and value(operand(weight)).dtype == torch.float32 else weight


def _replace_slopes_gradient(total: Node, gradient: Node) -> None:
    """Skip the reshape and the cast that lead back to the weight, which would cost a launch."""
    while (
        (step := only_reader(total)) and (is_cast(step) or step.target in RESHAPES) and value(step).dim() <= 1
    ):
        total = step
    shape = [1 if are_provably_equal([size], [1]) else -1 for size in value(total).shape]
    replace(total, cast(total, add_call(total, aten.view.default, gradient, shape), value(total).dtype))


def _sums_to(total: Node, slopes: Any) -> bool:
    found = arguments(total, aten.sum.dim_IntList)
    return found[2:] == [True, None] and are_provably_equal(value(total).shape, value(slopes).shape)
