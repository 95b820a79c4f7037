"""The plans of earlier calls. A plan is bound when it is first reused, since many sizes never come again."""

from collections.abc import Callable, Hashable
from typing import Any

from voxkern.runtime.device import Target
from voxkern.runtime.plan import Operands, Plan

_MAX_STEPS = 2**16  # Of all cached plans, at about a kilobyte each.


class CachedPlan:
    """A plan that has run once, with the target of its kernels, or None if torch does all the work."""

    def __init__(self, plan: Plan, target: Target | None) -> None:
        self.plan, self._target = plan, target
        # A plan with no launches must not touch Triton, which may be the reason that it has none.
        can_bind = target and target.can_bind and plan.compiled
        self._run: Callable[[Operands], Any] = self._bind if can_bind else plan.run

    def run(self, operands: Operands) -> Any:
        if self._target is None:
            return self._run(operands)
        with self._target.launching():
            return self._run(operands)

    def _bind(self, operands: Operands) -> Any:
        from voxkern.runtime.binding import bind, has_launch_hooks  # It imports Triton.

        def run(operands: Operands) -> Any:
            return plan.run(operands) if has_launch_hooks() else bound(*operands)

        plan = self.plan
        try:
            bound = bind(plan, operands[0].device)
            results = run(operands)
        except (AttributeError, TypeError):
            # Triton's private launcher has changed. No plan writes to its operands, so it can start again.
            self._run = plan.run
            return plan.run(operands)
        self._run = run
        return results


class PlanCache(dict[Hashable, CachedPlan]):
    def __init__(self) -> None:
        self._steps = 0

    def add(self, key: Hashable, cached: CachedPlan) -> None:
        """Add a plan. A full cache starts again empty, which costs each live call one more build."""
        steps = len(cached.plan.steps) + len(cached.plan.slots)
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
