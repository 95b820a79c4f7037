"""In inference, a norm with fixed statistics is a change of the weight and the bias before it."""

from torch.fx import Graph

from voxkern.graph import calls
from voxkern.graph.nodes import absorb, example, may_delay, note


def fold_into_weights(graph: Graph) -> None:
    for node in graph.nodes:
        if (
            node.target is not calls.normalisation
            or node.kwargs["kind"] != "fixed"
            or example(node).requires_grad
        ):
            continue
        conv = node.kwargs["input"]
        if conv.target is calls.convolution and len(conv.users) == 1 and may_delay(conv, node):
            if calls.is_mostly_weight(example(conv.kwargs["weight"]), example(conv).shape):
                continue
            names = "running_mean", "running_var", "weight", "bias", "eps"
            absorb(conv, node, fixed_norm=tuple(node.kwargs[name] for name in names))
            note(node, "folded a norm into the weights")
