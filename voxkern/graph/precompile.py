"""Compiles all the kernels of a joint forward and backward graph at once.

An op's first call would compile only its own few, which leaves most cores idle.
"""

import contextlib
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.node import map_aggregate, map_arg

from voxkern import _torch
from voxkern.ops.op import OPS
from voxkern.runtime import compiling
from voxkern.runtime.device import Target
from voxkern.runtime.launch import Launch
from voxkern.runtime.plan import new_strided
from voxkern.runtime.settings import Settings, read_settings


def compile_kernels(joint: Graph) -> None:
    """Compile the graph's kernels at its traced sizes. Any that this misses compile when first called."""
    launches: dict[Target, list[Launch]] = defaultdict(list)
    runners, settings = {op.overload: op.runner for op in OPS.values()}, Settings(*read_settings())
    with _torch.unobserved():
        for node in joint.nodes:
            if (runner := runners.get(node.target)) is None:
                continue
            with contextlib.suppress(Exception):  # The op's first call meets any error again, and reports it.
                examples: Any = map_arg(node.args, lambda input: input.meta["val"])
                if (target := runner.target(examples)) and not target.list_passes:
                    call = runner.build(map_aggregate(examples, _concrete), target, settings)
                    launches[target] += call.plan.launches
        for target, its_launches in launches.items():
            compiling.compile_ahead(its_launches, target)


def _concrete(value: Any) -> Any:
    """Turn a fake tensor into a meta tensor, and a symbolic size into its traced value, without guards."""
    if isinstance(value, torch.Tensor):
        shape, strides = ([_concrete(size) for size in sizes] for sizes in (value.shape, value.stride()))
        return new_strided(shape, strides, _concrete(value.storage_offset()), value.dtype, "meta")
    return value.node.hint if isinstance(value, torch.SymInt) else value
