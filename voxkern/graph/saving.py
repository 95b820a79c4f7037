"""Keeps a backward pass from reading a tensor that the model has overwritten since the forward pass.

Eager torch saves a padded or concatenated copy, so the model is free to overwrite the original afterwards, as
it does a cache of frames. A convolution that folds the copy away saves the original.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from voxkern import _torch
from voxkern.graph.nodes import DROPOUTS, example, is_size, is_view, name_of, only_reads, shares_memory

# With some arguments these only copy their operand, and Inductor then drops them.
_MAYBE_COPIES = {"clone", "to", "pad", "repeat", "pow", "cat", "concat", "concatenate", *DROPOUTS}


def may_save(layer: Node, *operands: Node) -> bool:
    """Return whether `layer` has no backward pass, or nothing can mutate the operands before that runs.

    The caller holds the graph's inputs and outputs, so those and their views can always change.
    """
    if not example(layer).requires_grad:
        return True
    aliases = _possible_aliases(layer.graph, operands)
    later_readers = [reader for alias in aliases for reader in alias.users if reader > layer]
    return all(alias.op not in ("placeholder", "get_attr") for alias in aliases) and all(
        only_reads(reader) or is_view(reader) or is_size(reader) for reader in later_readers
    )


def _possible_aliases(graph: Graph, tensors: Sequence[Node]) -> set[Node]:
    """Return the nodes that share memory with `tensors`, or will once Inductor drops redundant copies."""
    aliases: set[Node] = set()
    pending = list(tensors)
    while pending:
        tensor = pending.pop()
        views = {node for node in graph.nodes if shares_memory(node, tensor)} - aliases
        aliases |= views
        for view in views:
            pending += [source for source in view.all_input_nodes if _may_be_dropped(view, source)]
            pending += [copy for copy in view.users if _may_be_dropped(copy, view)]
    return aliases


def _may_be_dropped(copy: Node, source: Node) -> bool:
    new, old = example(copy), example(source)
    if name_of(copy) not in _MAYBE_COPIES or not (isinstance(new, Tensor) and isinstance(old, Tensor)):
        return False
    return new.dtype == old.dtype and statically_known_true(sym_eq(new.shape, old.shape))


def may_save_parameter(layer: Node, parameter: Any) -> bool:
    """Return whether the graph leaves a bias or gain unchanged. `may_save` would refuse any graph input."""
    value = example(parameter)
    return not (example(layer).requires_grad and isinstance(value, Tensor) and _torch.version(value))
