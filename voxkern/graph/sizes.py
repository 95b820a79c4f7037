"""Sizes that may be symbolic: comparing them, and freeing them from the tensors that they were read from.

Comparing a symbolic size adds a guard to the graph. That fails if the size depends on the data, it may
contradict the user's `mark_dynamic`, and an exported program would not check it. For such sizes, a condition
that cannot be proved counts as false.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols, statically_known_true

from voxkern import _inductor, _torch
from voxkern.graph.nodes import add_call, add_traced, aten, is_backward, layers, operand, replace, value

_are_guards_checked = contextvars.ContextVar("are_guards_checked", default=True)


@contextlib.contextmanager
def without_guards() -> Iterator[None]:
    token = _are_guards_checked.set(False)
    try:
        yield
    finally:
        _are_guards_checked.reset(token)


def may_guard(value: Any) -> bool:
    """Return whether the graph may guard on the current value of this size or condition."""
    if not (symbols := free_symbols(value)):
        return True
    is_free = _are_guards_checked.get() and not free_unbacked_symbols(value)
    return is_free and not symbols & _inductor.marked_dynamic(value)


def holds(condition: Any) -> bool:
    """Return whether the condition is true at every size that the graph will run at."""
    return statically_known_true(condition) or (may_guard(condition) and bool(condition))


def are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(holds(a == b) for a, b in zip(first, second, strict=True))


def are_provably_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Compare with no guard, for a rewrite that is not worth a recompilation."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in pairs)


def is_nonempty(tensor: Tensor) -> bool:
    return all(holds(size > 0) for size in tensor.shape)


def is_empty_or_data_dependent(tensor: Tensor) -> bool:
    """A size that only might be 0 does not count as empty, since our ops take empty tensors at run time."""
    return bool(free_unbacked_symbols(tensor)) or any(holds(size == 0) for size in tensor.shape)


def compute_from_inputs(graph: Graph) -> None:
    """Compute each size from the inputs' sizes. A tensor whose size is read could not be fused away."""
    sources: dict[Any, tuple[Node, int | None]] = {}
    for input in graph.find_nodes(op="placeholder"):
        fake = value(input)
        for dim, size in enumerate(fake.shape) if isinstance(fake, Tensor) else [(None, fake)]:
            if isinstance(size, torch.SymInt) and not is_backward(input):
                sources.setdefault(size.node.expr, (input, dim))
    for node in layers(graph, aten.sym_size.int, aten.sym_numel.default):
        symbols = sorted(free_symbols(value(node)), key=str)
        if operand(node).op == "placeholder" or not symbols:
            continue
        if not (sources.keys() >= set(symbols) and _torch.is_integer_arithmetic(value(node))):
            continue
        sizes = [
            input if dim is None else add_call(node, aten.sym_size.int, input, dim)
            for input, dim in map(sources.__getitem__, symbols)
        ]
        replace(node, add_traced(node, functools.partial(_torch.evaluate_size, value(node), symbols), sizes))
