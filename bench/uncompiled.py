"""The back end without Inductor, for counts and tests: the rewritten graphs run as they are."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch.fx import GraphModule
from torch.fx.graph import _BoxedCodeGen

import voxkern.graph.backend  # noqa: F401, since it prepares Dynamo
from voxkern.graph import composites
from voxkern.graph.rewrites import rewrite_graph


def run_rewritten(module: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """The backward graph is given all that it reads, as in eager torch, so nothing is computed twice."""

    def rewritten(graph: GraphModule) -> GraphModule:
        rewrite_graph(graph.graph)
        graph.recompile()
        return graph

    backend = aot_autograd(
        fw_compiler=_run,
        bw_compiler=_run,
        inference_compiler=lambda graph, examples: _run(rewritten(graph), examples),
        partition_fn=lambda joint, *args, **kwargs: default_partition(rewritten(joint), *args, **kwargs),
        keep_inference_input_mutations=True,
    )
    with composites.kept_whole():
        return backend(module, examples)


def _run(graph: GraphModule, examples: Sequence[Any]) -> Any:
    """Take the inputs out of the caller's list, so that each is freed after its last use."""
    graph.graph.set_codegen(_BoxedCodeGen())
    graph.recompile()
    run: Any = functools.partial(graph.forward)
    run._boxed_call = True
    return run
