"""Folds an inference norm with fixed statistics into the epilogue of the convolution before it.

Scaling the weights instead would round them again, which in half precision or TF32 spoils a filter whose taps
cancel, and can overflow or underflow.
"""

import torch
from torch import Tensor
from torch.fx import Graph

from voxkern.geometry.activation import Activation
from voxkern.graph import calls, report
from voxkern.graph.epilogues import has_epilogue
from voxkern.graph.nodes import add_traced, layers, options, readers, replace, update


def fold_into_convolutions(graph: Graph) -> None:
    for norm in layers(graph, calls.normalisation):
        given = options(norm)
        conv, settings = given["input"], given["settings"]
        if settings.kind != "fixed" or given["slopes"] or conv.target is not calls.convolution:
            continue
        # In training the norm's backward pass reads the convolution too.
        is_alone = list(conv.users) == [norm] and len(readers(norm)) == len(norm.users)
        if not is_alone or has_epilogue(conv) or options(conv)["settings"].transposed:
            continue
        if given["residual"] is not conv:
            affine = add_traced(norm, _affine, given["moments"], given["weight"], given["bias"], settings.eps)
            norm.prepend(conv)
            activation = Activation(settings.activation, settings.slope)
            update(conv, affine=affine, residual=given["residual"], activation=activation)
            replace(norm, conv)
            report.fused(conv, "batch norms")


def _affine(moments: Tensor, gain: Tensor | None, shift: Tensor | None, eps: float) -> Tensor:
    """Return the norm as a row of per-channel scales and a row of offsets."""
    mean, variance = moments[0].unbind(1)
    scale = (variance + eps).rsqrt() * (1 if gain is None else gain)
    return torch.stack([scale, (0 if shift is None else shift) - mean * scale])
