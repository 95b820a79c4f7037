"""Joins a tape's steps into one graph, rewrites it, and makes a Python function of the result."""

import functools
import itertools
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor
from torch.fx import Graph, Node

from voxkern import _torch
from voxkern.deferred.steps import Layout, Step, fake_mode, tracing_lock
from voxkern.graph import precompile, report, strides
from voxkern.graph.nodes import aliases, arguments, aten, base, operand
from voxkern.graph.rewrites import rewrite_graph
from voxkern.ops.op import OPS


class Input(NamedTuple):
    """A tensor that a program is given. The steps were traced for the layout that eager torch has."""

    given: Any  # the fields of a Layout
    eagers: Any


# Each entry fills the next slots with its results. A step comes with the slots that it reads.
Entry: TypeAlias = Input | tuple[Step, tuple[int, ...]]
# A program takes its inputs out of a dict by their slots, so that each is freed after its last use.
Program: TypeAlias = Callable[[dict[int, Tensor]], list[Tensor]]

_MAX_PROGRAMS = 512
_site_numbers = itertools.count()


@functools.lru_cache(_MAX_PROGRAMS)
def program_for(entries: tuple[Entry, ...], outputs: tuple[int, ...], state: Hashable) -> Program:
    """Return the function that computes these slots, with whichever strides cost least."""
    with tracing_lock, _torch.unobserved():
        graph = _joined(entries, outputs)
        try:
            rewrite_graph(graph, keeps_output_strides=False)
        except Exception as error:
            graph = _joined(entries, outputs)
            warnings.warn(report.failure(error, "these calls run unchanged"), stacklevel=1)
        precompile.compile_kernels(graph)
    return _function_of(graph)


def take(inputs: dict[int, Tensor], slot: int) -> Tensor:
    return inputs.pop(slot)


def _joined(entries: tuple[Entry, ...], outputs: tuple[int, ...]) -> Graph:
    graph = Graph()
    inputs, slots = graph.placeholder("inputs"), list[Node]()
    for entry in entries:
        if isinstance(entry, Input):
            # The copy gives the steps the layout that they were traced for. The rewrites drop it.
            given = _add(graph, Layout(*entry.given), take, inputs, len(slots))
            eagers = Layout(*entry.eagers)
            slots.append(_add(graph, eagers, aten._to_copy.default, given, dtype=eagers.dtype))
        else:
            step, sources = entry
            operands = zip(step.graph.find_nodes(op="placeholder"), sources, strict=True)
            results: Any = graph.graph_copy(step.graph, {node: slots[slot] for node, slot in operands})
            slots += results
    graph.output([slots[slot] for slot in outputs])
    return graph


def _add(graph: Graph, layout: Layout, target: Any, *args: Any, **kwargs: Any) -> Node:
    node = graph.call_function(target, args, kwargs)
    with fake_mode:
        node.meta["val"] = layout.empty()
    return node


def _delay_kept_copies(graph: Graph) -> None:
    """Copy out a model's next cache only after the convolution has run, which frees its last one."""
    for node in graph.output_node().all_input_nodes:
        if node.target is aten.clone.default and len(node.users) == 1:
            last = max(user for alias in aliases(base(operand(node))) for user in alias.users)
            if last is not node and last.op != "output":
                last.append(node)


def _function_of(graph: Graph) -> Program:
    strides.allow_any(graph)
    _delay_kept_copies(graph)
    runners = {op.overload: op.runner for op in OPS.values()}
    for node in graph.nodes:
        if runner := runners.get(node.target):
            # A program's inputs have fixed layouts, so each call in it has one launch plan.
            node.args = f"fused {next(_site_numbers)}", *arguments(node, node.target)
            node.target, node.kwargs = runner.call_site, {}
    # A GraphModule would keep its source for the life of the process.
    code = graph.python_code("self")
    exec(compile(code.src, "<voxkern fused program>", "exec"), code.globals)
    return functools.partial(code.globals.pop("forward"), None)
