"""Fuses a norm's statistics into the convolution before it, and its scaling into the convolution after it.

This rewrite runs last, when only our calls and layout-agnostic ops read our results, so none is mutated.
"""

import operator
from typing import Any

from torch.fx import Graph, Node

from voxkern.geometry.activation import Activation
from voxkern.graph import calls
from voxkern.graph.nodes import example, has_constant_window, may_delay, note
from voxkern.passes.conv import ConvPass
from voxkern.runtime import dispatch

_OTHER_FUSIONS = {"upsample", "history", "residual", "activation", "fixed_norm"}  # None takes a prologue.


def join_norms_and_convolutions(graph: Graph) -> None:
    for norm in graph.find_nodes(op="call_function", target=calls.normalisation):
        conv, kind = norm.kwargs["input"], norm.kwargs["kind"]
        if conv.target is not calls.convolution or kind in ("fixed", "rms"):
            continue
        if conv.kwargs.keys() & {"activation", "fixed_norm"}:
            continue
        if kind in ("instance", "batch") and len(conv.users) == 1 and conv.kwargs["bias"] is not None:
            conv.update_kwarg("bias_cancels", norm.kwargs.get("residual") is not conv)
        if not dispatch.is_surely_torch(dispatch.current_choice(), example(conv).device):
            norm.update_kwarg("moments", _request_moments(conv))
            note(norm, "takes its statistics from the convolution")
            _fold_into_next_conv(norm)


def _request_moments(conv: Node) -> Node:
    conv.update_kwarg("gives_moments", True)
    with conv.graph.inserting_after(conv):
        output, moments = (conv.graph.call_function(operator.getitem, (conv, index)) for index in range(2))
    conv.replace_all_uses_with(output, lambda reader: reader not in (output, moments))
    output.meta["example_value"] = conv.meta.pop("example_value")
    return moments


def _fold_into_next_conv(norm: Node) -> None:
    conv, *others = norm.users or [norm]
    options: dict[str, Any] = {"activation": "none", "slope": 0.0, "running_mean": None, **norm.kwargs}
    if others or conv.target is not calls.convolution or conv.kwargs["parts"] != [norm]:
        return
    is_fused = conv.kwargs.keys() & _OTHER_FUSIONS or "residual" in options
    are_constants = not any(isinstance(options.get(name), Node) for name in ("eps", "slope", "num_groups"))
    if is_fused or options["running_mean"] is not None or not are_constants or not may_delay(norm, conv):
        return
    activation = Activation(options["activation"], float(options["slope"]))
    if _prologue_wins(conv, options["input"], activation):
        kind = "batch" if options["kind"] == "batch" else "group"
        groups = options.get("num_groups", example(norm).shape[1])
        affine = options["weight"], options["bias"]
        normed = options["moments"], *affine, kind, groups, options["eps"], *activation
        conv.kwargs = {**conv.kwargs, "parts": [options["input"]], "normed": normed}
        norm.graph.erase_node(norm)
        note(conv, "applies the norm before it as it reads")


def _prologue_wins(conv: Node, input: Node, activation: Activation) -> bool:
    volume, target, window = example(input), dispatch.current_target(), conv.kwargs["window"]
    is_static = all(isinstance(size, int) for size in volume.shape) and has_constant_window(conv)
    if target is None or not is_static or volume.dtype != example(conv).dtype:
        return False
    geometry = calls.geometry_of([volume], example(conv.kwargs["weight"]), window)  # type: ignore[arg-type]
    plain = ConvPass("forward", geometry, volume.dtype, False, True, True)
    return plain.fused(normed=activation).prologue_wins(target.gpu)
