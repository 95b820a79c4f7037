"""The log: a line for each layer that is taken, fused or left, and a summary of each graph."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch.fx import Graph, Node

from voxkern.graph import calls
from voxkern.graph.nodes import aten, is_backward, layers

logger = logging.getLogger("voxkern")

_FUSIONS = "voxkern_fusions"  # a key of a layer's metadata


def log(metadata: Mapping[str, Any], message: str) -> None:
    paths = [path for path, _ in metadata.get("nn_module_stack", {}).values()]
    logger.info("voxkern: %s: %s", paths[-1] if paths else "a call", message)


def left(node: Node, what: str, reason: str) -> None:
    if not is_backward(node):
        log(node.meta, f"left {what} to torch, since {reason}")


def fused(layer: Node, kind: str) -> None:
    """Record that the layer has taken in one more of `kind`, which is a plural such as "activations"."""
    layer.meta[_FUSIONS] = (*layer.meta.get(_FUSIONS, ()), kind)


def layers_taken(graph: Graph) -> str:
    """Log each forward layer with its fusions, and return their totals."""
    titles = {calls.convolution: "a convolution", calls.normalisation: "a norm"}
    taken = [layer for layer in layers(graph, *calls.LAYERS) if not is_backward(layer)]
    for layer in taken:
        fusions = Counter(layer.meta.get(_FUSIONS, ()))
        title = titles.get(layer.target, "a pooling or an interpolation")  # type: ignore[arg-type]
        log(layer.meta, f"took {title}" + f", and fused {listed(fusions)}" * bool(fusions))
    counts = Counter(layer.target for layer in taken)
    convolutions = counts[calls.convolution] + len(layers(graph, aten.convolution.default))
    fusions = Counter(kind for layer in taken for kind in layer.meta.get(_FUSIONS, ()))
    return (
        f"Convolutions taken: {counts[calls.convolution]} of {convolutions}. "
        f"Norms: {counts[calls.normalisation]}. Poolings and interpolations: {counts[calls.resampling]}. "
        f"Fused: {listed(fusions)}."
    )


def failure(error: Exception, outcome: str) -> str:
    cause = f"{type(error).__name__}: {error}".splitlines()[0]
    return (
        f"voxkern: a rewrite failed ({cause}), so {outcome}. "
        "The results are right, but they come no faster. Please report this."
    )


def listed(counts: Counter[str]) -> str:
    return ", ".join(f"{kind} ({count})" for kind, count in counts.most_common()) or "none"
