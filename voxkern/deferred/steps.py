"""Traces one torch call on fake tensors, which gives its results' layouts and its functional ATen graph."""

import functools
import operator
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from voxkern import _torch
from voxkern.deferred import functions
from voxkern.graph import composites, report
from voxkern.graph.layout import is_mostly_weight
from voxkern.graph.nodes import aten, is_cast, value
from voxkern.ops.tensors import kernels_could_take
from voxkern.runtime import dispatch

fake_mode = _torch.FakeMode()
fake_mode.cache_enabled = False  # That cache has no bound, and `steps` does its job.
tracing_lock = threading.RLock()  # Neither the fake mode nor `make_fx` may be used by two threads at once.

_MAX_STEPS = 2**13
_MAX_NUMBERS = 16  # that one arithmetic function may be given, for each layout of its operands
_CURRENT_GPU = re.compile("'cuda'(?!, index)")  # It may be another GPU at the next call.
_TORCHS_LAYERS = re.compile("pool|upsample|batch_norm|group_norm")


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        offset: Any = tensor.storage_offset()
        return cls(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype, tensor.device)

    def empty(self) -> Tensor:
        base = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        if not self.offset:
            return base
        length = self.offset + base.untyped_storage().nbytes() // base.itemsize
        return base.new_empty(length).as_strided(self.shape, self.strides, self.offset)


@dataclass(frozen=True, eq=False)
class Step:
    """A call, for operands of certain layouts. At most one of `returns`, `views` and `writes` is set."""

    graph: Graph  # It has an input for each operand that is read, and gives a list.
    reads: dict[int, torch.dtype]  # those operands' positions, each with the precision that is needed of it
    results: list[Layout]
    is_tuple: bool
    nbytes: int
    returns: int | None  # the position of the operand that is itself the result
    views: bool  # whether the results are views of the first operand
    writes: bool  # whether the first operand is changed in place, and returned


steps: dict[Any, Step | None] = {}  # None is for a call that cannot be deferred.
_constants_seen: dict[Any, set[str]] = {}


def new_step(key: Any, function: Any, constants: str, layouts: Sequence[Any], call: Any) -> Step | None:
    """Trace `call(*operands)`, and keep its step under `key`. `constants` is its other arguments, as text."""
    with tracing_lock, _torch.unobserved():
        for cache in steps, _constants_seen:
            if len(cache) >= _MAX_STEPS:
                del cache[next(iter(cache))]
        # A number that changes on every call, such as a time step, would make a new graph each time.
        if function in functions.ARITHMETIC:
            seen = _constants_seen.setdefault((function, *layouts), set())
            if constants not in seen and len(seen) == _MAX_NUMBERS:
                return None
            seen.add(constants)
        step = (
            None if _CURRENT_GPU.search(constants) else _trace([Layout(*fields) for fields in layouts], call)
        )
        return steps.setdefault(key, step)


def _trace(layouts: list[Layout], call: Callable[..., Any]) -> Step | None:
    # In inference mode, the ops that torch composes from others reach the tracer whole.
    with fake_mode, torch.inference_mode(), _torch.quiet_fakes():
        operands = [layout.empty() for layout in layouts]
        # A model may concatenate an empty tensor, so only the largest operand must suit our ops.
        if not kernels_could_take(*operands) or composites.why_not_ours(max(operands, key=Tensor.numel)):
            return None
        try:
            with _Tracer(operands) as tracer:
                found = call(*operands)
            results = list(found) if type(found) is tuple else [found]
            tracer.graph.output([tracer.nodes[id(result)] for result in results])
        except Exception as error:  # The call runs eagerly instead, and any error is then torch's own.
            report.logger.info("voxkern: a call was not deferred, since %s", error)
            return None
    if not kernels_could_take(*results) or any(
        one.device != layouts[0].device or one.requires_grad for one in results
    ):
        return None
    returns = next((at for at, operand in enumerate(operands) if operand is found), None)
    shared = {at for at, operand in enumerate(operands) for result in results if _overlap(operand, result)}
    is_fresh = not shared and not any(_overlap(results[0], other) for other in results[1:])
    views = returns is None and shared == {0} and all(_overlap(operands[0], result) for result in results)
    if not (is_fresh or views or returns is not None) or (tracer.writes and returns != 0):
        return None
    graph, reads = tracer.graph, {}
    graph.eliminate_dead_code()
    for at, input in enumerate(graph.find_nodes(op="placeholder")):
        if input.users:
            reads[at] = _needed_precision(input)
        else:
            graph.erase_node(input)
    nbytes = results[0].numel() * results[0].itemsize * is_fresh
    returns, is_tuple = None if tracer.writes else returns, type(found) is tuple
    return Step(graph, reads, list(map(Layout.of, results)), is_tuple, nbytes, returns, views, tracer.writes)


def _overlap(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def _needed_precision(input: Node) -> torch.dtype:
    """Return half precision for an operand that is only read through autocast's cast."""
    own, read = value([input, min(input.users)])
    is_narrowed = len(input.users) == 1 and is_cast(min(input.users)) and read.itemsize == 2
    dtype: torch.dtype = read.dtype if is_narrowed and own.dtype == torch.float32 else own.dtype
    return dtype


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


class _Tracer(_torch.DispatchMode):
    """Builds the graph of one call, and raises if it is random or changes anything but its first operand.

    `make_fx` and functionalisation would take ten times as long, and change torch's state in every thread.
    """

    def __init__(self, operands: list[Tensor]) -> None:
        super().__init__()
        self.graph, self.writes, self._first = Graph(), False, operands[0]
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
            raise NotImplementedError(
                "torch's kernel may change its operands unseen, or choose other strides"
            )
        return self._write(op, args, kwargs) if _torch.is_mutable(op) else self._add(op, args, kwargs)

    def _write(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Add an in-place op's functional twin. From then on, its node stands for the tensor."""
        target = args[0]
        fakes = [fake for fake in value(list(self.nodes.values())) if isinstance(fake, Tensor)]
        is_later_operand = self.nodes[id(target)].op == "placeholder" and target is not self._first
        if is_later_operand or any(fake is not target and _overlap(fake, target) for fake in fakes):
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


@functools.lru_cache(_MAX_STEPS)
def twin(layout: Layout) -> Tensor:
    """Return a tensor with no memory, which answers questions about the layout."""
    with torch.inference_mode(False):
        return _torch.without_memory(_Twin, layout)


class _Twin(Tensor):
    __torch_function__ = _torch.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any) -> Any:
        raise AssertionError(f"{op} is not a question about a layout")
