"""Runs the rewrites on a functional ATen graph, with or without its backward pass.

The graph must have been traced under `composites.kept_whole()`, with none of `MATCHED_OPS` decomposed.
Nothing here needs Dynamo or Inductor, and the result runs as it is. Inductor also applies them to each graph
inside an op, such as a branch of `torch.cond`.
"""

import contextlib
import functools
import logging
from collections.abc import Iterator

import torch
from torch.fx import Graph

from voxkern import _torch
from voxkern.graph import (
    adjoints,
    batch_norm,
    blocks,
    chunks,
    copies,
    epilogues,
    handwritten,
    inputs,
    labels,
    layout,
    precision,
    recognise,
    report,
    sizes,
    strides,
    taps,
)
from voxkern.graph.nodes import aten, mark_backward, value

MATCHED_OPS = {
    *epilogues.ACTIVATIONS,
    *epilogues.ACTIVATIONS.values(),
    *adjoints.EDGE_PADS,
    *(backward for _, backward in adjoints.EDGE_PADS.values()),
    *(aten.convolution.default, aten.convolution_backward.default, aten._to_copy.default, aten.cat.default),
    *(aten.constant_pad_nd.default, aten.repeat.default, aten.split.Tensor, aten.sum.dim_IntList),
    *(aten.linalg_vector_norm.default, aten.clamp_min.default, aten._fused_rms_norm.default),
    *(aten.mean.dim, aten.var.correction, aten.pow.Tensor_Scalar),
}
_REWRITES = (
    recognise.take_layers,
    copies.drop_copies,
    handwritten.gather_norms,
    precision.drop_casts,
    chunks.join_chunks,
    batch_norm.fold_into_convolutions,
    epilogues.fold_into_producers,
    inputs.fold_into_convolutions,
    # The folds have brought more casts together, and those may have hidden a norm from a convolution.
    copies.drop_copies,
    precision.drop_casts,
    labels.join_argmaxes,
    taps.merge_after_doubling,
    blocks.join_norms_and_convolutions,
    blocks.zero_cancelled_biases,
)


def rewrite_graph(graph: Graph, keeps_output_strides: bool = True) -> None:
    mark_strides = functools.partial(strides.mark_visible, marks_outputs=keeps_output_strides)
    with evaluating(graph):
        graph.eliminate_dead_code()
        for graph_pass in mark_backward, sizes.compute_from_inputs, mark_strides, *_REWRITES:
            graph_pass(graph)
            graph.eliminate_dead_code()
        summary = report.layers_taken(graph) if report.logger.isEnabledFor(logging.INFO) else ""
        added = layout.lay_out(graph)
    report.logger.info("voxkern: rewrote a graph. %s Copies added: %s.", summary, report.listed(added))


@contextlib.contextmanager
def evaluating(graph: Graph) -> Iterator[None]:
    """Let torch's ops run on the nodes' values. Autograd and autocast have already done their work."""
    with _torch.faking(value(list(graph.nodes))), torch.no_grad():
        yield
