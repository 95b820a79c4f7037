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


def join_argmaxes(graph: Graph) -> None:
    for reduction in layers(graph, aten.argmax.default, aten.max.dim):
        scores, dim, keeps_dim = arguments(reduction, reduction.target)
        layer = unwidened(scores)  # Widening keeps the order and the ties.
        if not is_interpolation(layer) or dim not in (1, 1 - value(scores).dim()):
            continue
        labels, is_max = by_result(reduction), reduction.target is aten.max.dim
        reads_maxima = is_max and 0 in labels.values()
        if reads_maxima or only_reader(scores) is not reduction or not only_reader(layer):
            continue
        report.log(layer.meta, "took an interpolation, and fused its argmax")
        joined = add_traced(
            reduction, _labels, options(layer)["input"], keeps_dim, options(layer)["settings"]
        )
        for node in labels:
            replace(node, joined)


def _labels(input: Tensor, keeps_dim: bool, settings: InterpolationSettings) -> Tensor:
    labels = views.with_rank(
        interpolate_argmax(views.as_volume(input), torch.int64, settings), input.dim() - 2
    )
    return labels if keeps_dim else labels.squeeze(1)
