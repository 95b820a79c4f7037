"""Rewrites the graph that Dynamo captured, then hands it to Inductor."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from voxkern import _inductor, _torch
from voxkern.graph import (
    batch_norm,
    blocks,
    calls,
    chunks,
    epilogues,
    formats,
    handwritten,
    in_place,
    inputs,
    joint,
    layout,
    precompile,
    recognise,
    taps,
)
from voxkern.graph.nodes import name_of, note
from voxkern.runtime import compile_cache, dispatch

_REWRITES = (
    recognise.pass_inputs_by_position,
    recognise.replace_torchs_calls,
    in_place.drop_identities,
    in_place.write_out_of_place,
    handwritten.gather_norms,
    chunks.join_chunks,
    batch_norm.fold_into_convolutions,
    inputs.fold_into_convolutions,
    epilogues.fold_into_producers,
    taps.merge_after_doubling,
    layout.restore_at_borders,
    blocks.join_norms_and_convolutions,
)
# The functions that the rewrites put in a graph. torch caches no graph that calls an unknown one.
_INSERTED = *calls.LAYERS, formats.copied, formats.laid_out, taps.merged_taps
_UNFOLLOWED = {
    # These wrap tensors, or change their shapes or `requires_grad` in place, so the examples would mislead.
    *("_vmap_increment_nesting", "_grad_increment_nesting", "_jvp_increment_nesting", "_enter_dual_level"),
    *("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_"),
    *("resize_", "resize_as_", "as_strided_", "set_", "detach_", "requires_grad_"),
    # These read a tensor's whole gradient, which a change of layout would divide between it and its copy.
    *("register_hook", "_register_hook_trampoline", "grad"),
}


def compile_graph(
    module: GraphModule,
    examples: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    restore = _inductor.back_up_graphs(module)
    # The inserted functions read these while they are traced. torch 2.11 has no autocast dtype in its key.
    state = dispatch.current_choice(), *map(torch.get_autocast_dtype, ("cpu", "cuda"))
    keys = compile_cache.keys_for(_INSERTED, state)
    settings = _inductor.inductor_settings(mode, options)
    after = joint.after_inductors_passes, precompile.compile_kernels
    ours = _inductor.with_our_additions(settings, keys, [joint.before_inductors_passes], after)
    _inductor.share_triton_cache_with_inductor(examples)
    try:
        compiled = _inductor.compile_with_inductor(rewrite(module), examples, ours)
    except Exception as error:
        if _inductor.restarts_dynamo(error):
            raise
        restore()
        # This comes before the warning, since an error of the model's own or of Inductor's is raised again.
        compiled = _inductor.compile_with_inductor(module, examples, settings)
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        warnings.warn(
            f"voxkern: a rewrite failed ({cause}), so Inductor compiled this graph unchanged. "
            "Its results are right, but it gains no speed. Please report this.",
            stacklevel=2,
        )
    return _with_plain_tensors(compiled)


def rewrite(module: GraphModule) -> GraphModule:
    graph = module.graph
    for node in graph.nodes:
        name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
        if node.op.startswith("call") and name in _UNFOLLOWED:
            note(node, "left the whole graph to Inductor, since it calls %s", name)
            return module
    for node in graph.nodes:
        if name_of(node) == "tag_activation_checkpoint":
            rewrite(getattr(module, node.args[0].target))
    for graph_pass in _REWRITES:
        graph_pass(graph)
    graph.lint()
    module.recompile()
    return module


def _with_plain_tensors(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Strip subclasses such as MONAI's MetaTensor from the inputs. Dynamo has already traced what they do.

    Given one anyway, the check that torch makes during a graph's first call raises a TypeError.
    """

    @functools.wraps(compiled)
    def run(*inputs: Any) -> Any:
        return compiled(*map(_torch.without_subclass, inputs))

    return run
