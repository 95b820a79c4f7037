"""Turns 2x nearest upsampling and a 3-tap convolution into one transposed convolution.

Two of the three taps read the same element, so their weights can be added. Half precision is left alone:
rounding those sums would spoil a filter whose taps cancel.
"""

import torch
from torch import Tensor
from torch.fx import Graph, Node

from voxkern.graph import calls, report
from voxkern.graph.epilogues import has_epilogue
from voxkern.graph.nodes import add_result, add_traced, layers, options, replace, results, update, value
from voxkern.graph.windows import Window
from voxkern.ops.library.conv import ConvSettings


def merge_after_doubling(graph: Graph) -> None:
    for layer in layers(graph, *calls.CONVOLUTIONS):
        if not _has_doubled_taps(layer):
            continue
        old, axes = options(layer)["settings"], Window.of(layer).axes
        stride = [2 if axis in axes else 1 for axis in range(3)]
        settings = ConvSettings(stride, old.padding, [1] * 3, 1, "zeros", True, old.backend, transposed=True)
        weight = add_traced(layer, _merged, options(layer)["weight"])
        update(layer, weight=weight, settings=settings)
        for gradient in results(layer, "weight"):
            replace(gradient, add_traced(gradient, _unmerged, add_result(layer, "weight", value(weight))))
        report.fused(layer, "doubled taps")


def _has_doubled_taps(layer: Node) -> bool:
    given, window = options(layer), Window.of(layer)
    settings, weight = given["settings"], value(given["weight"])
    has_extras = layer.target is calls.convolution and (has_epilogue(layer) or results(layer, "moments"))
    if has_extras or len(given["parts"]) > 1 or given.get("history") or not settings.upsample:
        return False
    return (weight.element_size() >= 4 and settings.groups == 1) and all(
        (settings.upsample[axis], taps, settings.stride[axis], settings.dilation[axis]) == (2, 3, 1, 1)
        and (sides, mode) == ((1, 1), "zeros")
        for axis, taps, sides, mode in zip(window.axes, weight.shape[2:], *window[1:], strict=True)
    )


def _merged(weight: Tensor) -> Tensor:
    for dim in range(2, weight.dim()):
        first, second, third = weight.unbind(dim)
        weight = torch.stack([third, second + third, first + second, first], dim)
    return weight.transpose(0, 1)


def _unmerged(gradient: Tensor) -> Tensor:
    """Apply the transpose of `_merged`, where each tap went into two neighbours, in reverse order."""
    for dim in range(2, gradient.dim()):
        gradient = (gradient.narrow(dim, 0, 3) + gradient.narrow(dim, 1, 3)).flip(dim)
    return gradient.transpose(0, 1)
