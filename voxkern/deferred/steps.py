"""Traces one torch call on fake tensors, which gives its results' layouts and its functional ATen graph."""

import functools
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from voxkern import _torch
from voxkern.deferred import functions
from voxkern.deferred.tracer import Tracer, overlap
from voxkern.graph import composites, report
from voxkern.graph.nodes import is_cast, value
from voxkern.ops.tensors import kernels_could_take

fake_mode = _torch.FakeMode()
fake_mode.cache_enabled = False  # That cache has no bound, and `steps` does its job.
tracing_lock = threading.RLock()  # Neither the fake mode nor `make_fx` may be used by two threads at once.

_MAX_STEPS = 2**13
_MAX_NUMBERS = 16  # that one arithmetic function may be given, for each layout of its operands
# A device without an index, as in `to("cuda")`, may be another GPU at the next call.
_CURRENT_GPU = re.compile("'cuda'(?!, index)")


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
        operands, is_traced = [Layout(*fields) for fields in layouts], not _CURRENT_GPU.search(constants)
        steps[key] = _trace(operands, call, function in functions.ARGMAX) if is_traced else None
        return steps[key]


def _trace(layouts: list[Layout], call: Callable[..., Any], gives_labels: bool = False) -> Step | None:
    # In inference mode, the ops that torch composes from others reach the tracer whole.
    with fake_mode, torch.inference_mode(), _torch.quiet_fakes():
        operands = [layout.empty() for layout in layouts]
        # A model may concatenate an empty tensor, so only the largest operand must suit our ops.
        if not kernels_could_take(*operands) or composites.why_not_ours(max(operands, key=Tensor.numel)):
            return None
        try:
            with Tracer(operands) as tracer:
                found = call(*operands)
            results = list(found) if type(found) is tuple else [found]
            tracer.graph.output([tracer.nodes[id(result)] for result in results])
        except Exception as error:  # The call runs eagerly instead, and any error is then torch's own.
            report.logger.info("voxkern: a call was not deferred, since %s", error)
            return None
    is_unusual = any(result.device != layouts[0].device or result.requires_grad for result in results)
    if is_unusual or not (gives_labels or kernels_could_take(*results)):
        return None
    returns = next((at for at, operand in enumerate(operands) if operand is found), None)
    shared = {at for at, operand in enumerate(operands) for result in results if overlap(operand, result)}
    is_fresh = not shared and not any(overlap(results[0], other) for other in results[1:])
    views = returns is None and shared == {0} and all(overlap(operands[0], result) for result in results)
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


def _needed_precision(input: Node) -> torch.dtype:
    """Return half precision for an operand that is only read through autocast's cast."""
    own, read = value([input, min(input.users)])
    is_narrowed = len(input.users) == 1 and is_cast(min(input.users)) and read.itemsize == 2
    dtype: torch.dtype = read.dtype if is_narrowed and own.dtype == torch.float32 else own.dtype
    return dtype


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
