"""Builds the functional ATen graph of one call on fake tensors, or raises if it must not be deferred."""

import operator
import re
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from voxkern import _torch
from voxkern.graph import composites
from voxkern.graph.layout import is_mostly_weight
from voxkern.graph.nodes import aten, value
from voxkern.runtime import dispatch

# A layer that our ops have declined may update its statistics unseen, or have other strides than its fake.
_TORCHS_LAYERS = re.compile("pool|upsample|batch_norm|group_norm")


class Tracer(_torch.DispatchMode):
    """`make_fx` with functionalisation would take longer, and would change torch's state in every thread."""

    def __init__(self, operands: list[Tensor]) -> None:
        super().__init__()
        self.graph, self._first = Graph(), operands[0]
        self.writes = False  # whether the call has changed its first operand
        self.nodes: dict[int, Node] = {}  # by the id of a fake tensor, which the node keeps alive
        for operand in operands:
            self._note(self.graph.placeholder("operand"), operand)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":  # A fake tensor's device is read through an op.
            return op(*args, **kwargs)
        if op in (aten.linear.default, aten.convolution.default):
            _check_weighted(op, args)
        composition = _torch.composition(op, self._first.device)
        # Autocast still applies to the ops that a composite calls, as it does in eager torch.
        with torch.overrides.enable_reentrant_dispatch():
            if op in composites.KERNELS:
                # torch's own call raises eager's errors, and tells whether autocast widens the op.
                dtype = (composition or op)(*args, **kwargs).dtype
                with self:
                    found = composites.KERNELS[op](args[0].to(dtype), *args[1:], **kwargs)
                if found is not NotImplemented:
                    return found
            if composition:
                with self:
                    return composition(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise NotImplementedError("random numbers must be drawn in the model's order")
        if op.namespace == "aten" and _TORCHS_LAYERS.search(op.__name__):
            raise NotImplementedError(f"it needs torch's {op}")
        return self._write(op, args, kwargs) if _torch.is_mutable(op) else self._add(op, args, kwargs)

    def _write(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Add an in-place op's functional twin. From then on, its node stands for the tensor."""
        target = args[0]
        fakes = [fake for fake in value(list(self.nodes.values())) if isinstance(fake, Tensor)]
        is_later_operand = self.nodes[id(target)].op == "placeholder" and target is not self._first
        if is_later_operand or any(fake is not target and overlap(fake, target) for fake in fakes):
            raise NotImplementedError("it changes a tensor that has views, or an operand after its first")
        op(*args, **kwargs)  # This checks the shapes and the dtypes.
        name, _, overload = op.__name__.partition(".")
        found = self._add(getattr(getattr(aten, name.removesuffix("_")), overload), args, kwargs)
        if found.dtype != target.dtype:
            found = self._add(aten._to_copy.default, (found,), {"dtype": target.dtype})
        self.writes |= target is self._first
        self._note(self.nodes.pop(id(found)), target)
        return target

    def _add(self, op: Any, args: Any, kwargs: Any) -> Any:
        found = op(*args, **kwargs)
        # The strides of axes of length 1 decide later layers' formats, and a fake op may choose others.
        if strides := _torch.eager_strides(op, args, kwargs):
            owner = found if op.is_view else found.new_empty(found.numel())
            found = owner.as_strided(found.shape, strides)
        node = self.graph.call_function(op, *map_aggregate((args, kwargs), self._node_of))
        self._note(node, found)
        for index, member in enumerate(found) if isinstance(found, (tuple, list)) else ():
            self._note(self.graph.call_function(operator.getitem, (node, index)), member)
        return found

    def _node_of(self, argument: Any) -> Any:
        return self.nodes[id(argument)] if isinstance(argument, Tensor) else argument

    def _note(self, node: Node, fake: Any) -> None:
        node.meta["val"], self.nodes[id(fake)] = fake, node


def _check_weighted(op: Any, args: Any) -> None:
    """Raise if this convolution or linear layer should run at once."""
    input, weight = args[:2]
    if len({arg.dtype for arg in args[:3] if arg is not None}) > 1:
        raise TypeError("its dtypes differ, which only a real op refuses")
    if op is aten.linear.default:
        is_cheaper_at_once = input.dim() < 4 or weight.numel() > input.numel()
    else:
        is_cheaper_at_once = is_mostly_weight(weight, op(*args), dispatch.current_choice())
    if is_cheaper_at_once:
        raise NotImplementedError("it is not worth a snapshot of its weight")


def overlap(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()
