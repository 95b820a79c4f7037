"""The `torch.compile` back end: Inductor, with the rewrites as a pass over AOTAutograd's joint graph."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from voxkern import _inductor, _torch
from voxkern.graph import composites, lowering, overwrites, precompile, report
from voxkern.graph.rewrites import MATCHED_OPS
from voxkern.runtime import compile_cache, dispatch

# Dynamo must know these before it traces, and `torch.compile` imports this module first. A video decoder has
# three graphs for each way in which its lengths, sizes and tiles can vary, and the default limit is 8.
_inductor.raise_default_recompile_limit(64)
_inductor.trace_comparisons_with_text()


def compile_graph(
    module: GraphModule,
    examples: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    restore = _inductor.back_up_graphs(module)
    settings = _inductor.inductor_settings(mode, options)
    keys = compile_cache.keys_for(dispatch.current_choice())
    outcome = report.Outcome(examples)
    before = lowering.rewrite_for_inductor, outcome.count_convolutions, overwrites.before_inductors_passes
    after = overwrites.after_inductors_passes, precompile.compile_kernels
    ours = _inductor.with_our_additions(settings, keys, before, after)
    _inductor.share_triton_cache_with_inductor(examples)
    _inductor.specialise_epsilons(module)
    # A cached graph is not rewritten again, so it could not be reported to a user who asks for voxkern's log.
    is_reported = logging.NOTSET < report.logger.level <= logging.INFO
    # Our ops cannot tell that a graph has opened a level of forward mode, and would drop its tangents.
    tracing = contextlib.nullcontext() if _inductor.has_dual_level(module) else composites.kept_whole()
    try:
        with tracing, _inductor.tracing_again(is_reported):
            compiled = _inductor.compile_with_inductor(module, examples, ours, MATCHED_OPS)
    except Exception as error:
        if _inductor.restarts_dynamo(error):
            raise
        restore()
        # This comes before the warning, since an error of the model's own or of Inductor's is raised again.
        compiled = _inductor.compile_with_inductor(module, examples, settings)
        warnings.warn(report.failure(error, "Inductor compiled this graph unchanged"), stacklevel=2)
        outcome.why_left = "a rewrite failed"
    outcome.record()
    return _with_plain_tensors(compiled)


def _with_plain_tensors(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Strip subclasses such as MONAI's MetaTensor from the inputs. Dynamo has already traced what they do.

    Given one anyway, the check that torch makes during a graph's first call raises a TypeError.
    """

    @functools.wraps(compiled)
    def run(*inputs: Any) -> Any:
        return compiled(*map(_torch.without_subclass, inputs))

    return run
