"""Lists the passes that real calls make, and runs none, so that tools see the keys that models look up."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from voxkern import _torch
from voxkern.runtime import dispatch
from voxkern.runtime.device import Gpu, Target
from voxkern.runtime.plan import Operands
from voxkern.tuning.interface import Pass


class ListedPass(NamedTuple):
    pass_: Pass
    operands: list[Any]  # These are meta tensors with the call's strides.


@contextlib.contextmanager
def listing_passes(gpu: Gpu) -> Iterator[list[ListedPass]]:
    """Collect the passes that the block's ops, and their backward passes, would run on `gpu`.

    The tensors may be on any device. The ops' results are uninitialised.
    """
    listed: list[ListedPass] = []

    def add(passes: Sequence[Pass], operands: Operands) -> None:
        listed.extend(ListedPass(pass_, list(operands)) for pass_ in passes)

    target = Target(gpu, torch.device("meta"), contextlib.nullcontext, contextlib.nullcontext, None, add)
    with dispatch.stand_in("listing", target):
        yield listed


class OpsOnMeta(_torch.DispatchMode):
    """Runs the bodies of voxkern's ops on meta tensors, which would otherwise take their fake versions."""

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if op.namespace != "voxkern":
            return op(*arguments, **keywords or {})
        with self:  # An op may call other ops.
            return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *arguments, **keywords or {})
