"""The search for a pass's fastest config: compile, screen, check, time."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from voxkern.runtime.compiling import compile_together, usable_cores
from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu, Target
from voxkern.runtime.failures import BuildError
from voxkern.runtime.plan import Operands, stand_in
from voxkern.runtime.plan_cache import CachedPlan
from voxkern.runtime.resources import UnreadableBinaryError, resources
from voxkern.runtime.settings import cudnn_search, fastest_cudnn, without_autocast
from voxkern.tuning.exactness import largest_error, poison, widened
from voxkern.tuning.hazards import wgmma_hazards
from voxkern.tuning.interface import Pass
from voxkern.tuning.records import Record, triton_version

logger = logging.getLogger("voxkern.tuning")

_MAX_SPILLED_BYTES = 256  # A kernel that spills a few registers outside its main loop can still win.


class TuningError(RuntimeError):
    """No config gave the right result."""


def search(pass_: Pass, target: Target) -> Record:
    """Measure every candidate, on operands of its own. Raises BuildError if none can be built."""
    with target.launching():
        operands = pass_.new_operands(target.device)
        return _measure(
            pass_, _compile_and_screen(pass_, operands, target), operands, target, is_widened=True
        )


def trial(pass_: Pass, config: Config, like: Operands, target: Target) -> Record:
    """Measure one config, on operands laid out as `like` are, so that nothing else is compiled.

    A model's activations fill the memory now. So the result is compared with torch's in the same dtype, from
    the op that is timed anyway. Only if they differ does a float32 copy of the operands decide.
    """
    operands = [stand_in(tensor, target.device) for tensor in like]
    with contextlib.suppress(TuningError):
        return _measure(pass_, [config], operands, target, is_widened=False)
    return _measure(pass_, [config], operands, target, is_widened=True)


def _measure(
    pass_: Pass, configs: Sequence[Config], operands: list[Any], target: Target, is_widened: bool
) -> Record:
    assert target.time_us is not None
    generator = torch.Generator(target.device).manual_seed(0)  # This spares the user's random state.
    is_reference_timed = pass_.torch_may_win and (not is_widened or operands[0].dtype.itemsize >= 4)
    widen = widened if is_widened else list
    with torch.no_grad(), without_autocast(target.device):
        with cudnn_search(is_reference_timed):
            expected = pass_.prepare_check(operands, target.gpu, generator, widen)
            configs = _check(pass_, configs, operands, *expected)
            del expected  # A trial runs while a model's activations fill the memory.
        pass_.prepare_timing(operands, generator)
        times = {}
        for config in configs:
            plan = pass_.plan(config, operands)
            plan.run(operands)  # Once it has run it can be bound, and is timed as a model would run it.
            times[config] = target.time_us(functools.partial(CachedPlan(plan, target).run, operands))
            logger.debug("%s: %s takes %.1f us", pass_.key.pass_name, config, times[config])
        best, torch_us = min(times, key=times.__getitem__), None
        if pass_.torch_may_win:
            with contextlib.suppress(torch.OutOfMemoryError), fastest_cudnn():
                torch_us = target.time_us(functools.partial(pass_.run_torch, [pass_], operands))
    versions, algorithm = (triton_version(), str(torch.__version__)), pass_.algorithm_for(best, target.gpu)
    return Record(pass_.key, best, times[best], torch_us, *versions, None, times, algorithm)


def _compile_and_screen(pass_: Pass, operands: Operands, target: Target) -> list[Config]:
    """Return the candidates worth timing. The default always stays, so that its failure is reported."""
    import triton

    configs = pass_.candidates(target.gpu)
    with target.compiling(), ThreadPoolExecutor(usable_cores()) as pool:
        plans = [pass_.plan(config, operands) for config in configs]
        compiled = iter(compile_together([launch for plan in plans for launch in plan.launches]))
        kernels_of = [[next(compiled) for _ in plan.launches] for plan in plans]
        screen = functools.cache(lambda kernel: pool.submit(_reason_against, kernel, target.gpu))
        screenings = {}  # They run in parallel, and a kernel that candidates share is screened once.
        for config, kernels in zip(configs[1:], kernels_of[1:], strict=True):
            try:
                finished = {k.result() if isinstance(k, triton.FutureKernel) else k for k in kernels}
            except Exception as error:  # The compiler raises many types, and none should end the search.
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
    """Return why not to time the kernel. A race can pass a check, so a wgmma kernel's SASS must be read."""
    if kernel.metadata.shared > gpu.shared_memory:
        return "it does not fit in shared memory"
    with contextlib.suppress(UnreadableBinaryError):
        if resources(kernel).spilled_bytes > _MAX_SPILLED_BYTES:
            return "it spills"
    try:
        return "it races with a wgmma for its registers" if wgmma_hazards(kernel) else None
    except UnreadableBinaryError as error:
        return f"it may race with a wgmma, and {error}"


def _check(
    pass_: Pass, configs: Sequence[Config], operands: Operands, expected: Tensor, allowed: float
) -> list[Config]:
    results, kept, failures = pass_.new_results(expected.device), [], []
    for config in configs:
        logger.debug("checking %s", config)  # If the config crashes the process, this line names it.
        poison(results[0])  # Otherwise it would still hold the last config's answer.
        try:
            pass_.run_into(config, operands, results)
        except BuildError as error:
            logger.debug("dropped %s: %s", config, error)
            failures.append(error)
            continue
        wrong_by = largest_error(results[0], expected)
        if wrong_by <= allowed and not (pass_.is_verified(config) or pass_.agree(results)):
            logger.warning("dropped %s: its results disagree with each other for %s", config, pass_.key)
        elif wrong_by <= allowed:
            kept.append(config)
        else:
            # With nothing else to choose from, the caller tells the user.
            level = logging.WARNING if len(configs) > 1 else logging.DEBUG
            logger.log(level, "dropped %s: its result is wrong by %g for %s", config, wrong_by, pass_.key)
    try:
        if kept:
            return kept
        raise failures[0] if len(failures) == len(configs) else TuningError("its kernels gave a wrong result")
    finally:
        failures.clear()  # Their tracebacks refer to this frame, and the cycle would keep the tensors alive.
