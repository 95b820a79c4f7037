"""Finds the launch plan for a call of an op, from the dispatcher or from Inductor's code, and runs it."""

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern import _torch
from voxkern.passes.call import Call, run_first_call
from voxkern.runtime import dispatch, plan_cache
from voxkern.runtime.device import Target
from voxkern.runtime.plan import ALIGNMENT
from voxkern.runtime.settings import Settings, read_settings

_ORDINARY_TENSORS = Tensor, torch.nn.Parameter


def spread(operands: Sequence[Any]) -> Sequence[Any]:
    """Return the operands one by one. The first may be a list of tensors."""
    return (*operands[0], *operands[1:]) if isinstance(operands[0], list) else operands


class Runner:
    """Runs one op. Each method takes its arguments in the schema's order, which starts with the tensors."""

    def __init__(
        self, overload: Any, parse: Callable[[Sequence[Any]], Any], operand_count: int, float64_kernels: bool
    ) -> None:
        self._overload, self._parse, self._operand_count = overload, parse, operand_count
        self._float64_kernels = float64_kernels

    def run(self, arguments: Sequence[Any], site: str | None = None) -> Any:
        """Run the call's plan, building it if need be. Once the plan is cached, `site` finds it too."""
        count, settings, plans = self._operand_count, read_settings(), plan_cache.plans
        operands = spread(arguments[:count])
        layouts = [
            tensor is not None
            and (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % ALIGNMENT)
            for tensor in operands
        ]
        # Pickling makes lists hashable, tells -0.0 from 0.0, and finds NaN equal to itself.
        key = self, pickle.dumps(arguments[count:]), settings, *layouts
        if (cached := plans.get(key)) is None:
            target = self.target(arguments)
            build = functools.partial(self.build, arguments, target, Settings(*settings))
            return run_first_call(build, operands, target, key)
        if site:
            plans.add((site, settings), cached, is_new=False)
        return cached.run(operands)

    def call_site(self, site: str | None, *arguments: Any) -> Any:
        """Run the op for Inductor's code, without the dispatcher.

        `site` is a digest of the operands' layouts and the other arguments, or None if any can vary.
        """
        operands, addresses = spread(arguments[: self._operand_count]), 0
        for tensor in operands:
            if type(tensor) in _ORDINARY_TENSORS:
                addresses |= tensor.data_ptr()
            elif tensor is not None:
                return self._overload(*arguments)
        if _torch.is_watching_ops():
            return self._overload(*arguments)
        if site is None or addresses % ALIGNMENT:
            return self.run(arguments)
        cached = plan_cache.plans.get((site, read_settings()))
        return cached.run(operands) if cached else self.run(arguments, site)

    def target(self, arguments: Sequence[Any]) -> Target | None:
        """Return where the call's kernels run, or None if torch runs it."""
        name, operand = self._overload.overloadpacket.__name__, spread(arguments[:1])[0]
        return dispatch.resolve(
            self._backend(arguments), operand, name, float64_kernels=self._float64_kernels
        )

    def build(self, arguments: Sequence[Any], target: Target | None, settings: Settings) -> Call:
        """Build the call's plan. Only the layouts of its tensors are read."""
        count, allows_torch = self._operand_count, not dispatch.requires_triton(self._backend(arguments))
        call = Call(spread(arguments[:count]), target, allows_torch, settings)
        operands = call.plan.operands
        if isinstance(parts := arguments[0], list):
            operands = [operands[: len(parts)], *operands[len(parts) :]]
        call.plan.finish(self._parse([*operands, *arguments[count:]]).build(call))
        return call

    def _backend(self, arguments: Sequence[Any]) -> str:
        declared = self._parse(arguments)
        return str(getattr(declared, "settings", declared).backend)
