"""`voxkern.rewrite`, which gives an exported program the fusions of the `torch.compile` back end."""

from typing import TYPE_CHECKING

import torch

from voxkern import _torch

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def rewrite(program: "ExportedProgram") -> "ExportedProgram":
    """Return a program that runs on voxkern's ops, in channels-last and with their fusions.

    It has the same inputs, outputs, weights and dynamic sizes, and `program` is left unchanged. It can be
    saved, loaded wherever voxkern has been imported, and given to AOTInductor.
    """
    # These take seconds to import.
    from voxkern.graph import composites, sizes, strides
    from voxkern.graph.nodes import aten, layers, operand
    from voxkern.graph.rewrites import rewrite_graph

    if not isinstance(program, torch.export.ExportedProgram):
        kind = type(program).__name__
        raise TypeError(f"program must be the ExportedProgram that torch.export.export gives, but got {kind}")
    with sizes.without_guards(), composites.kept_whole():
        # Attention stays whole, since it would decompose into one device's kernel.
        table = _torch.composite_decompositions()
        del table[aten.scaled_dot_product_attention.default]
        result: ExportedProgram = program.run_decompositions(table)
    graph = result.graph
    # These checks repeat what tracing found, and each would keep its tensor from being fused away.
    for check in layers(graph, aten._assert_tensor_metadata.default):
        if operand(check).op != "placeholder":
            graph.erase_node(check)
    with sizes.without_guards():
        rewrite_graph(graph)
    strides.allow_any(graph)
    for spec, node in zip(result.graph_signature.output_specs, graph.output_node().args[0], strict=True):
        if isinstance(node, torch.fx.Node):
            spec.arg.name = node.name
    result.graph_module.recompile()
    result.validate()
    return result
