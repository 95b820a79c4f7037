"""Rewrites the graph that Dynamo captured, then hands it to Inductor."""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from voxkern import _torch
from voxkern.graph import (
    batch_norm,
    blocks,
    chunks,
    epilogues,
    handwritten,
    in_place,
    inputs,
    layout,
    recognise,
    taps,
)
from voxkern.graph.nodes import name_of, note

_REWRITES = (
    recognise.replace_torchs_calls,
    in_place.drop_identities,
    in_place.write_out_of_place,
    handwritten.gather_norms,
    chunks.join_chunks,
    batch_norm.fold_into_weights,
    inputs.fold_into_convolutions,
    epilogues.fold_into_producers,
    taps.merge_after_doubling,
    layout.restore_at_borders,
    blocks.join_norms_and_convolutions,
)
# These wrap tensors, or change their shapes in place, so that the nodes' examples would mislead.
_UNFOLLOWED = {
    *("_vmap_increment_nesting", "_grad_increment_nesting", "_jvp_increment_nesting", "_enter_dual_level"),
    *("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_"),
    *("resize_", "resize_as_", "as_strided_", "set_"),
}


def compile_graph(
    module: GraphModule,
    examples: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    return _torch.compile_with_inductor(rewrite(module), examples, mode, options)


def rewrite(module: GraphModule) -> GraphModule:
    graph = module.graph
    for node in graph.nodes:
        if name_of(node) in _UNFOLLOWED:
            note(node, "left the whole graph to Inductor, since it calls %s", name_of(node))
            return module
    for node in graph.nodes:
        if name_of(node) == "tag_activation_checkpoint":
            rewrite(getattr(module, node.args[0].target))
    for one in _REWRITES:
        one(graph)
    graph.lint()
    module.recompile()
    return module
