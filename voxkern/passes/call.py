"""Builds and runs the plan of an op's first call, with each pass in its kernels or else in torch."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.runtime import compiling, plan_cache
from voxkern.runtime.device import Target
from voxkern.runtime.failures import BuildError
from voxkern.runtime.launch import Launch
from voxkern.runtime.plan import Operands, Plan, tensors_in
from voxkern.runtime.settings import Settings
from voxkern.tuning import lookup
from voxkern.tuning.interface import Pass


class _PlannedPass(NamedTuple):
    pass_: Pass
    operands: Operands
    choice: lookup.Choice
    launches: list[Launch]


class Call:
    """One call of an op, while its plan is built. An op's `build` adds its passes with `add`."""

    def __init__(
        self, operands: Operands, target: Target | None, allows_torch: bool, settings: Settings
    ) -> None:
        self.plan, self.target, self.settings = Plan(operands), target, settings
        # The plan's operands are meta tensors, so only this tells where the call runs.
        self.device = target.device if target else operands[0].device
        self._allows_torch = allows_torch
        self._passes: list[_PlannedPass] = []

    def add(self, passes: Sequence[Pass], operands: Operands) -> list[list[Tensor]]:
        """Plan passes of one class, and return each one's results."""
        plan, target = self.plan, self.target
        results = [[plan.empty_like(like) for like in pass_.new_results("meta")] for pass_ in passes]
        if any(pass_.is_empty(operands) for pass_ in passes):
            for buffer in tensors_in(results):
                plan.call(Tensor.zero_, buffer)
        elif target and target.list_passes:
            target.list_passes(passes, operands)
        else:
            pairs = zip(passes, results, strict=True)
            if for_torch := [pair for pair in pairs if not self._add_kernels(*pair, operands)]:
                torch_passes, torch_results = zip(*for_torch, strict=True)
                plan.call(passes[0].in_torch, torch_passes, operands, returns=torch_results)
        return results

    def absent(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return a result with no elements, which stands for one that was not asked for."""
        return self.plan.empty(0, dtype=dtype or self.plan.operands[0].dtype)

    def with_absent(self, found: Iterable[Tensor], wanted: Iterable[bool]) -> tuple[Tensor, ...]:
        """Return an op's results: the next of `found` for each that is wanted, and else an absent one."""
        remaining = iter(found)
        return tuple(next(remaining) if is_wanted else self.absent() for is_wanted in wanted)

    def _add_kernels(self, pass_: Pass, results: list[Tensor], operands: Operands) -> bool:
        """Add the pass's launches to the plan, or return False if torch is to run it."""
        if self.target is None:
            return False
        choice, earlier = lookup.choose(pass_, self.target.gpu, self._allows_torch), len(self.plan.launches)
        if choice.config is not None:
            pass_.build(self.plan, choice.config, operands, results)
        self._passes.append(_PlannedPass(pass_, operands, choice, self.plan.launches[earlier:]))
        return choice.config is not None

    def measure(self) -> None:
        """Tune or benchmark the passes that are new, as far as the user has asked for that."""
        assert self.target is not None
        compiling.compile_ahead(self.plan.launches, self.target)
        for planned in self._passes:
            lookup.measure_if_asked(planned.pass_, planned.operands, self.target, self._allows_torch)

    def run(self, operands: Operands) -> Any:
        if self.target:
            compiling.compile_ahead(self.plan.launches, self.target)
            for planned in self._passes:
                lookup.log_choice(planned.pass_, planned.choice, self.target.gpu)
        return self.plan.run(operands)

    def rule_out(self, failure: BuildError) -> None:
        """Make the next plan avoid the kernel that could not be built, or raise Triton's error."""
        assert self.target is not None
        (pass_,) = (
            planned.pass_
            for planned in self._passes
            if any(own is failure.launch for own in planned.launches)
        )
        lookup.note_failure(pass_, failure, self.target, self._allows_torch)


def run_first_call(build: Callable[[], Call], operands: Operands, target: Target | None, key: Any) -> Any:
    """Build the call's plan, run it, and cache it under `key`."""
    with target.launching() if target else contextlib.nullcontext():
        # Every pass is measured before any is chosen, since one's failure can send the others to torch.
        if target and lookup.is_measuring(target):
            build().measure()
        while True:  # Each failure rules out one config.
            plans, call = plan_cache.plans, build()
            try:
                results = call.run(operands)
                break
            except BuildError as failure:
                call.rule_out(failure)
    if lookup.may_cache_plans(target):
        plans.add(key, plan_cache.CachedPlan(call.plan, target))
    return results
