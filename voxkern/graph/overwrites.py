"""Passes around Inductor's own on the joint forward and backward graph, which keep saved tensors private.

Inductor drops a model's copies, as in `conv(cache.clone())`, before it decides what to save. It may then save
the cache itself, and a view of that has no version check to notice that it was overwritten.
"""

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils.checkpoint import CheckpointPolicy

from voxkern import _inductor, _torch
from voxkern.graph.nodes import is_backward, is_trained

_aten = torch.ops.aten
_MAYBE_COPIES = _aten.clone.default, _aten.repeat.default, torch.ops.prims.convert_element_type.default
_HIDDEN_CLONE = torch.ops.prims.clone.default  # Inductor does not recognise this as a removable copy.


def before_inductors_passes(joint: Graph) -> None:
    """Hide the forward pass's plain copies. Those in a checkpoint are tagged, and are computed again."""
    for node in joint.nodes if is_trained(joint) else ():
        if _is_plain_copy(node) and not is_backward(node) and "recompute" not in node.meta:
            node.target, node.args, node.kwargs = _HIDDEN_CLONE, node.args[:1], {}


def after_inductors_passes(joint: Graph) -> None:
    """Restore the hidden copies. Inductor drops copies again after partitioning, but keeps saved ones."""
    for node in joint.nodes:
        if node.target is _HIDDEN_CLONE:
            node.target, node.meta["recompute"] = _aten.clone.default, CheckpointPolicy.MUST_SAVE
    if is_trained(joint):
        _snapshot_overwritten_inputs(joint)


def _is_plain_copy(node: Node) -> bool:
    """Whether the node's result has its operand's values, dtype, shape and strides."""
    pads_nothing = node.target is _aten.constant_pad_nd.default and not any(node.args[1])  # type: ignore[arg-type]
    if not (pads_nothing or node.target in _MAYBE_COPIES):
        return False
    new, old = node.meta["val"], node.all_input_nodes[0].meta["val"]
    has_same_layout = sym_eq((*new.shape, *new.stride()), (*old.shape, *old.stride()))
    return new.dtype == old.dtype and statically_known_true(has_same_layout)


def _snapshot_overwritten_inputs(joint: Graph) -> None:
    """Read a copy of each input that the graph overwrites, or the backward pass may use its new value."""
    inputs = joint.find_nodes(op="placeholder")
    for input in inputs:
        writes = {
            user for user in input.users if user.target is _aten.copy_.default and user.args[0] is input
        }
        if not (writes or _inductor.is_overwritten_after(joint, input)):
            continue
        readers = [user for user in input.users if user not in writes and user.op != "output"]
        with joint.inserting_after(inputs[-1]), _torch.faking(value := input.meta["val"]):
            snapshot = joint.call_function(_aten.copy.default, (input, input))  # `copy` keeps the strides.
            snapshot.meta.update(val=_aten.copy(value, value), recompute=CheckpointPolicy.MUST_SAVE)
        for reader in readers:
            reader.replace_input_with(input, snapshot)
