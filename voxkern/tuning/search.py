"""The search for a pass's fastest config: compile, screen, check, time."""

import contextlib
import functools
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from voxkern.runtime.compiling import compile_together
from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu, Target
from voxkern.runtime.failures import BuildError
from voxkern.runtime.plan import Operands, stand_in
from voxkern.runtime.plan_cache import CachedPlan
from voxkern.runtime.resources import UnreadableBinaryError, resources
from voxkern.runtime.settings import cudnn_search, fastest_cudnn, without_autocast
from voxkern.tuning.exactness import largest_error, widened
from voxkern.tuning.hazards import wgmma_hazards
from voxkern.tuning.interface import Pass
from voxkern.tuning.records import Record, triton_version

logger = logging.getLogger("voxkern.tuning")

_MOST_SPILLED_BYTES = 256  # a few registers spilled outside the main loop can still win


class TuningError(RuntimeError):
    """No config gave the right result."""


def search(one: Pass, target: Target) -> Record:
    """Measure every candidate, on operands of its own. Raises BuildError if none can be built."""
    with target.launching():
        operands = one.new_operands(target.device)
        return _measure(one, _compile_and_screen(one, operands, target), operands, target, is_widened=True)


def trial(one: Pass, config: Config, like: Operands, target: Target) -> Record:
    """Measure one config, on operands laid out as `like` are, so that nothing else is compiled.

    A model's activations fill the memory now. So the result is compared with torch's in the same dtype, from
    the op that is timed anyway. Only if they differ does a float32 copy of the operands decide.
    """
    operands = [stand_in(tensor, target.device) for tensor in like]
    with contextlib.suppress(TuningError):
        return _measure(one, [config], operands, target, is_widened=False)
    return _measure(one, [config], operands, target, is_widened=True)


def _measure(
    one: Pass, configs: Sequence[Config], operands: list[Any], target: Target, is_widened: bool
) -> Record:
    assert target.time_us is not None
    generator = torch.Generator(target.device).manual_seed(0)  # the user's random state is left alone
    is_reference_timed = one.torch_may_win and (not is_widened or operands[0].dtype.itemsize >= 4)
    widen = widened if is_widened else list
    with torch.no_grad(), without_autocast(target.device):
        with cudnn_search(is_reference_timed):
            configs = _check(
                one, configs, operands, *one.prepare_check(operands, target.gpu, generator, widen)
            )
        one.prepare_timing(operands, generator)
        times = {}
        for config in configs:
            plan = one.plan(config, operands)
            plan.run(operands)  # Once it has run it can be bound, and is timed as a model would run it.
            times[config] = target.time_us(functools.partial(CachedPlan(plan, target).run, operands))
            logger.debug("%s: %s takes %.1f us", one.key.pass_name, config, times[config])
        best, torch_us = min(times, key=times.__getitem__), None
        if one.torch_may_win:
            with contextlib.suppress(torch.OutOfMemoryError), fastest_cudnn():
                torch_us = target.time_us(functools.partial(one.run_torch, [one], operands))
    versions, algorithm = (triton_version(), str(torch.__version__)), one.algorithm_for(best, target.gpu)
    return Record(one.key, best, times[best], torch_us, *versions, None, times, algorithm)


def _compile_and_screen(one: Pass, operands: Operands, target: Target) -> list[Config]:
    """The default always stays: it is the time to beat, and its failure tells why nothing compiled."""
    import triton

    configs = one.candidates(target.gpu)
    with target.compiling(), ThreadPoolExecutor(os.cpu_count()) as pool:
        plans = [one.plan(config, operands) for config in configs]
        compiled = iter(compile_together([launch for plan in plans for launch in plan.launches]))
        kernels_of = [[next(compiled) for _ in plan.launches] for plan in plans]
        screen = functools.cache(lambda kernel: pool.submit(_reason_against, kernel, target.gpu))
        screenings = {}  # they run side by side, and a kernel that candidates share is screened once
        for config, kernels in zip(configs[1:], kernels_of[1:], strict=True):
            try:
                finished = {one.result() if isinstance(one, triton.FutureKernel) else one for one in kernels}
            except Exception as error:  # a compiler fails in many types, and none should end the search
                logger.debug("dropped %s: it does not compile: %s", config, error)
                continue
            screenings[config] = list(map(screen, finished))
    kept = [configs[0]]
    for config, pending in screenings.items():
        if reason := next(filter(None, (screening.result() for screening in pending)), None):
            logger.debug("dropped %s: %s", config, reason)
        else:
            kept.append(config)
    return kept


def _reason_against(kernel: Any, gpu: Gpu) -> str | None:
    """A race can pass the check of a result, so a wgmma kernel must be readable. Spills only cost time."""
    if kernel.metadata.shared > gpu.shared_memory:
        return "it does not fit in shared memory"
    with contextlib.suppress(UnreadableBinaryError):
        if resources(kernel).spilled_bytes > _MOST_SPILLED_BYTES:
            return "it spills"
    try:
        return "it races with a wgmma for its registers" if wgmma_hazards(kernel) else None
    except UnreadableBinaryError as error:
        return f"it may race with a wgmma, and {error}"


def _check(
    one: Pass, configs: Sequence[Config], operands: Operands, expected: Tensor, allowed: float
) -> list[Config]:
    results, kept, failures = one.new_results(expected.device), [], []
    for config in configs:
        logger.debug("checking %s", config)  # if it takes the process down, this names it
        results[0].fill_(float("nan"))  # or it would still hold the last config's right answer
        try:
            one.run_into(config, operands, results)
        except BuildError as error:
            logger.debug("dropped %s: %s", config, error)
            failures.append(error)
            continue
        if (wrong_by := largest_error(results[0], expected)) <= allowed:
            kept.append(config)
        else:
            # With nothing else to choose from, the caller tells the user.
            level = logging.WARNING if len(configs) > 1 else logging.DEBUG
            logger.log(level, "dropped %s: its result is wrong by %g for %s", config, wrong_by, one.key)
    try:
        if kept:
            return kept
        raise failures[0] if len(failures) == len(configs) else TuningError("its kernels gave a wrong result")
    finally:
        failures.clear()  # their tracebacks lead back here, and that circle would keep the tensors alive
