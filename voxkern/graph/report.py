"""The log: a line for each layer that is taken, fused or left, and a summary of each graph.

`Outcome` is the shorter account that `voxkern run` gets.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from voxkern.graph import calls
from voxkern.graph.nodes import aten, is_backward, layers
from voxkern.runtime import device, dispatch, journal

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


class Outcome:
    """What the back end did with one of Dynamo's graphs."""

    def __init__(self, examples: Sequence[Any]) -> None:
        devices = [example.device for example in examples if isinstance(example, torch.Tensor)]
        self._device = next((found for found in devices if found.type != "cpu"), torch.device("cpu"))
        # These stay None if torch's cache serves the graph, since no pass runs then.
        self._convolutions: tuple[int, int] | None = None
        self.why_left: str | None = None

    def count_convolutions(self, rewritten: Graph) -> None:
        """Add the forward convolutions that our ops took, and all of them. A subgraph has its own call."""
        forward = [str(node.target) for node in rewritten.nodes if not is_backward(node)]
        ours = sum(
            name.startswith("voxkern.") and "conv" in name and "backward" not in name for name in forward
        )
        taken, total = self._convolutions or (0, 0)
        self._convolutions = taken + ours, total + ours + forward.count(str(aten.convolution.default))

    def record(self) -> None:
        if journal.paths():
            why_left = self.why_left or self._why_not_on_this_device()
            journal.record(
                event="graph", device=self._device.type, convolutions=self._convolutions, why_left=why_left
            )

    def _why_not_on_this_device(self) -> str | None:
        if self._device.type == "cpu":
            return None
        is_off = dispatch.current_choice() == "torch"
        return "the torch back end was asked for" if is_off else device.why_no_kernels(self._device)
