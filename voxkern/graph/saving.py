"""Keeps a backward pass from reading a tensor that the model has overwritten since the forward pass.

Eager torch saves a padded or concatenated copy, so the model is free to overwrite the original afterwards, as
it does a cache of frames. A convolution that folds the copy away saves the original.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils.checkpoint import CheckpointPolicy

from voxkern import _torch
from voxkern.graph.nodes import DROPOUTS, example, is_size, is_view, name_of, only_reads, shares_memory

_aten = torch.ops.aten
# With some arguments these only copy their operand, and Inductor then drops them.
_MAYBE_COPIES = {"clone", "to", "pad", "repeat", "pow", "cat", "concat", "concatenate", *DROPOUTS}


def may_save(layer: Node, *operands: Node) -> bool:
    """Whether `layer` has no backward pass, or nothing can change these operands before that runs.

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
    """The nodes that share memory with these, or will once Inductor has dropped the copies between them."""
    aliases: set[Node] = set()
    waiting = list(tensors)
    while waiting:
        tensor = waiting.pop()
        views = {node for node in graph.nodes if shares_memory(node, tensor)} - aliases
        aliases |= views
        for view in views:
            waiting += [source for source in view.all_input_nodes if _may_be_dropped(view, source)]
            waiting += [copy for copy in view.users if _may_be_dropped(copy, view)]
    return aliases


def _may_be_dropped(copy: Node, source: Node) -> bool:
    new, old = example(copy), example(source)
    if name_of(copy) not in _MAYBE_COPIES or not (isinstance(new, Tensor) and isinstance(old, Tensor)):
        return False
    return new.dtype == old.dtype and statically_known_true(sym_eq(new.shape, old.shape))


def may_save_parameter(layer: Node, parameter: Any) -> bool:
    """A weaker rule for a bias or a gain, which is usually an input: the graph itself must not change it."""
    value = example(parameter)
    return not (example(layer).requires_grad and isinstance(value, Tensor) and _torch.version(value))


def snapshot_overwritten_inputs(joint: Graph) -> None:
    """Make the joint forward and backward graph read a copy of each input that it overwrites.

    Inductor has dropped the model's own copies by now, as in `conv(cache.clone())`, and may then save the
    input itself, with no check that it is still the same. It drops this copy too, unless that is saved.
    """
    inputs = joint.find_nodes(op="placeholder")
    if not any(input.name.startswith("tangents") for input in inputs):  # there is no backward pass
        return
    for input in inputs:
        writes = {one for one in input.users if one.target is _aten.copy_.default and one.args[0] is input}
        if not (writes or _torch.is_overwritten_after(joint, input)):
            continue
        readers = [one for one in input.users if one not in writes and one.op != "output"]
        with joint.inserting_after(inputs[-1]), _torch.faking(value := input.meta["val"]):
            snapshot = joint.call_function(_aten.copy.default, (input, input))  # it keeps the strides
            snapshot.meta.update(val=_aten.copy(value, value), recompute=CheckpointPolicy.MUST_SAVE)
        for reader in readers:
            reader.replace_input_with(input, snapshot)
