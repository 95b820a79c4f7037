"""Wall-clock times on a shared machine."""

import time
from collections.abc import Callable


def best_seconds(*steps: Callable[[], object], rounds: int, calls: int = 1) -> list[float]:
    """The least time of each step. They take turns, so that a busy spell slows all of them or none."""
    best = [float("inf")] * len(steps)
    for _ in range(rounds + 1):  # the first warms up
        for index, step in enumerate(steps):
            start = time.perf_counter()
            for _ in range(calls):
                step()
            best[index] = min(best[index], (time.perf_counter() - start) / calls)
    return best
