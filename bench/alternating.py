"""Times on a shared machine."""

import time
from collections.abc import Callable

import torch


def best_seconds(*steps: Callable[[], object], rounds: int, calls: int = 1) -> list[float]:
    """The least time of each step. They take turns, so that a busy spell slows all of them or none."""
    # One thread's processor time leaves out other programs' turns. That of several would count their waits.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    best = [float("inf")] * len(steps)
    for _ in range(rounds + 1):  # the first warms up
        for index, step in enumerate(steps):
            start = clock()
            for _ in range(calls):
                step()
            best[index] = min(best[index], (clock() - start) / calls)
    return best
