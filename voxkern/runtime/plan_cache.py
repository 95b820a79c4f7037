"""The plans of earlier calls. A plan is bound when it is first reused, since many sizes never come again."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

from voxkern.runtime.device import Target
from voxkern.runtime.plan import Operands, Plan

_MAX_STEPS = 2**16  # The limit counts the steps and slots of all cached plans, which take about 3 KB each.


class CachedPlan:
    """A plan that has run once, with the target of its kernels, or None if torch does all the work."""

    def __init__(self, plan: Plan, target: Target | None) -> None:
        self.plan, self._launching = plan, target.launching if target else contextlib.nullcontext
        # A plan with no launches must not touch Triton, which may be the reason that it has none.
        self._can_bind = bool(target and target.can_bind and plan.compiled)
        self._bound: Callable[..., Any] | None = None

    def run(self, operands: Operands) -> Any:
        with self._launching():
            if self._bound:
                return self._bound(*operands)
            if self._can_bind:
                from voxkern.runtime.binding import bind  # It imports Triton.

                # These errors mean that Triton's private launcher has changed. No plan writes to its
                # operands, so this one can start again in the ordinary way.
                with contextlib.suppress(AttributeError, TypeError):
                    bound = bind(self.plan, operands[0].device)
                    results, self._bound = bound(*operands), bound
                    return results
                self._can_bind = False
            return self.plan.run(operands)


class PlanCache(dict[Hashable, CachedPlan]):
    def __init__(self) -> None:
        self._steps = 0

    def add(self, key: Hashable, cached: CachedPlan, is_new: bool = True) -> None:
        """Add a plan, or one more key for it. A full cache starts again empty, so live calls build again."""
        steps = len(cached.plan.steps) + len(cached.plan.slots) if is_new else 1
        if self._steps + steps > _MAX_STEPS:
            self.clear()
            self._steps = 0
        self[key] = cached
        self._steps += steps


plans = PlanCache()


def forget_plans() -> None:
    """Clear the cache. Plans that other threads are building go to the old one, since they may be stale."""
    global plans
    plans = PlanCache()
