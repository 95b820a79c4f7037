"""Drops the casts to float32 and back around a layer, since its kernels compute in float32 anyway.

Autocast puts them around a group norm on a GPU, and many models write them by hand.
"""

from torch.fx import Graph, Node

from voxkern.graph import calls, report
from voxkern.graph.nodes import (
    add_call,
    aten,
    erase_unread,
    escapes,
    is_backward,
    is_cast,
    layers,
    may_save,
    options,
    readers,
    replace,
    results,
    unwidened,
    update,
    value,
)


def drop_casts(graph: Graph) -> None:
    for layer in layers(graph, *calls.NORMS, calls.resampling):
        _narrow(layer)


def _narrow(layer: Node) -> None:
    wide = {name: node for name in ("input", "residual", "grad_output") if (node := options(layer).get(name))}
    narrow = {name: unwidened(node) for name, node in wide.items()}
    dtype = value(narrow["input"]).dtype
    if narrow["input"] is wide["input"] or any(value(node).dtype != dtype for node in narrow.values()):
        return
    has_own_value = layer.target is not calls.normalisation_backward
    outputs = [layer] if has_own_value else [*results(layer, "input"), *results(layer, "residual")]
    if not all(is_cast(use) and value(use).dtype == dtype for output in outputs for use in readers(output)):
        return
    # Without its cast, the backward pass would read the original, which the caller may overwrite.
    saved = [node for node in narrow.values() if not is_backward(node)]
    if not has_own_value and not all(map(may_save, saved)):
        return
    update(layer, **narrow)
    for output in outputs:
        output.meta["val"], casts = value(output).to(dtype), readers(output)
        for use in casts:
            is_shared = len(casts) > 1 and escapes(use)
            replace(use, add_call(use, aten.clone.default, output) if is_shared else output)
    erase_unread(*wide.values())
    report.fused(layer, "casts")
