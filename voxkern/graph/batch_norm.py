"""Folds an inference norm with fixed statistics into the epilogue of the convolution before it.

Scaling the weights instead would round them again, which in half precision or TF32 spoils a filter whose taps
cancel, and can overflow or underflow.
"""

from torch.fx import Graph

from voxkern.graph import calls
from voxkern.graph.nodes import absorb, example, may_delay, note


def fold_into_convolutions(graph: Graph) -> None:
    for norm in graph.find_nodes(op="call_function", target=calls.normalisation):
        conv = norm.kwargs["input"]
        if norm.kwargs["kind"] != "fixed" or example(norm).requires_grad:
            continue
        is_fusable = (
            conv.target is calls.convolution and len(conv.users) == 1 and "fixed_norm" not in conv.kwargs
        )
        if is_fusable and example(conv).dtype == example(norm).dtype and may_delay(conv, norm):
            names = "running_mean", "running_var", "weight", "bias", "eps"
            absorb(conv, norm, fixed_norm=tuple(norm.kwargs[name] for name in names))
            note(norm, "folded a norm with fixed statistics")
