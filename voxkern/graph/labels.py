"""Joins an interpolation and the argmax over its channels, so that the large scores are never stored."""

import torch
from torch import Tensor
from torch.fx import Graph

from voxkern.graph import report
from voxkern.graph.nodes import (
    add_traced,
    arguments,
    aten,
    by_result,
    is_interpolation,
    layers,
    only_reader,
    options,
    replace,
    unwidened,
    value,
)
from voxkern.ops import views
from voxkern.ops.library.interpolate import InterpolationSettings, interpolate_argmax

_MAXIMA = 0  # Their place among `max`'s results, before the indices.


def join_argmaxes(graph: Graph) -> None:
    for reduction in layers(graph, aten.argmax.default, aten.max.dim):
        scores, dim, keeps_dim = arguments(reduction, reduction.target)
        layer = unwidened(scores)  # Widening keeps the order and the ties.
        if not is_interpolation(layer) or dim not in (1, 1 - value(scores).dim()):
            continue
        results = by_result(reduction)
        reads_maxima = reduction.target is aten.max.dim and _MAXIMA in results.values()
        if reads_maxima or only_reader(scores) is not reduction or not only_reader(layer):
            continue
        report.log(layer.meta, "took an interpolation, and fused its argmax")
        joined = add_traced(
            reduction, _labels, options(layer)["input"], keeps_dim, options(layer)["settings"]
        )
        for node in results:
            replace(node, joined)


def _labels(input: Tensor, keeps_dim: bool, settings: InterpolationSettings) -> Tensor:
    labels = views.with_rank(
        interpolate_argmax(views.as_volume(input), torch.int64, settings), input.dim() - 2
    )
    return labels if keeps_dim else labels.squeeze(1)
