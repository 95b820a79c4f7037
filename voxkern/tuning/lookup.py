"""Chooses the config that runs a pass, or else torch. `autotune` and trials measure that on first use."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from voxkern.runtime import device
from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu, Target
from voxkern.runtime.failures import BuildError
from voxkern.runtime.plan import Operands
from voxkern.runtime.plan_cache import forget_plans
from voxkern.runtime.settings import must_be_deterministic
from voxkern.tuning import store, tables, trials
from voxkern.tuning.interface import Pass
from voxkern.tuning.records import Key, Record
from voxkern.tuning.search import TuningError, search, trial

logger = logging.getLogger("voxkern")

_lock = threading.RLock()  # It also keeps two searches from disturbing each other's timings.
_open_blocks = 0
_given_up: set[tuple[Gpu, Key]] = set()
_forced: dict[Key, Config] = {}


class Choice(NamedTuple):
    config: Config | None  # None leaves the pass to torch.
    reason: str


class _Entry(NamedTuple):
    table: tables.Table
    record: Record
    compares_with_torch: bool  # Only a timing of the same fusions on this GPU can hand the pass to torch.
    sm_count: int  # The measured GPU had this many SMs.


@contextlib.contextmanager
def autotune() -> Iterator[None]:
    """Tune and store each new pass that runs on a GPU while the block is open.

    It applies to every thread, since backward passes run in their own. A layer is new unless the user's
    store has it at about this volume size, and an eighth to eight times the batch. Each pass takes seconds.
    The model's tensors and the random state are left alone, and nothing is timed during CUDA graph capture.
    """
    global _open_blocks
    with _lock:
        _open_blocks += 1
        forget_plans()  # A cached plan would hide its passes from the tuner.
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            _given_up.clear()


def is_measuring(target: Target) -> bool:
    """Whether a new pass may be timed, inside `autotune` or under `cudnn.benchmark`."""
    return bool(_open_blocks) or _wants_trials(target)


def may_cache_plans(target: Target | None) -> bool:
    """Whether a new plan may be reused. Tuning, logging and listing must see every call."""
    if _open_blocks or logger.isEnabledFor(logging.DEBUG):
        return False
    if target is None:
        return True
    # A trial that a CUDA graph's capture has put off is still due.
    return not (target.list_passes or (torch.backends.cudnn.benchmark and device.is_capturing(target.device)))


def measure_if_asked(pass_: Pass, operands: Operands, target: Target, allows_torch: bool) -> None:
    """Search a new pass's configs inside `autotune`, and time it against torch under `cudnn.benchmark`."""
    if not pass_.is_tunable:
        return
    if _open_blocks and _can_time(target):
        _tune_if_new(pass_, target)
    if allows_torch and _wants_trials(target):
        _try_if_new(pass_, operands, target)


def log_choice(pass_: Pass, choice: Choice, gpu: Gpu) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        runner = "torch" if choice.config is None else f"triton on {gpu.arch}, {choice.config}"
        logger.debug("%s: %s, %s", pass_.key.pass_name, runner, choice.reason)


def choose(pass_: Pass, gpu: Gpu, allows_torch: bool) -> Choice:
    key, findings = pass_.key, tables.findings_for(gpu)
    entry = _best_stored(pass_, gpu)
    source = entry.table.path if entry else "the heuristic"
    if allows_torch:
        if pass_.failure_key in findings.unusable:
            return Choice(None, "since its kernels cannot be used")
        if key in findings.torch_won and not _is_measured(key, entry):
            torch_won, timed_by = findings.torch_won[key], "a trial"
        else:
            torch_won = bool(entry and entry.compares_with_torch and entry.record.torch_is_faster)
            timed_by = str(source)
        # torch's time is that of its fastest algorithm, which need not be deterministic.
        if torch_won and pass_.torch_may_win and not must_be_deterministic():
            return Choice(None, f"which is faster according to {timed_by}")
    return Choice(config_for(pass_, gpu), f"from {source}")


def note_failure(pass_: Pass, failure: BuildError, target: Target, allows_torch: bool) -> None:
    """Make `choose` give something else for a pass that could not be built, or raise Triton's error."""
    device.raise_pending_fault(target.device)
    entry, config = _best_stored(pass_, target.gpu), config_for(pass_, target.gpu)
    if not pass_.is_portable(config) and (algorithm := pass_.algorithm_for(config, target.gpu)):
        tables.findings_for(target.gpu).unbuildable.add(algorithm)
        warnings.warn(
            f"voxkern: {failure}. Until then the portable kernels replace {algorithm}.", stacklevel=2
        )
    elif entry and entry.record.key.layer != pass_.key.layer:  # The entry may still suit its own fusions.
        tables.findings_for(target.gpu).cannot_borrow.add(pass_.key)
    elif entry and (resource := failure.lacking_resource):  # Another Triton may need more of it.
        entry.table.forget(entry.record, f"needs too much {resource}")
    elif allows_torch:
        message = f"{failure}. Until then torch runs each pass that this stops, such as {pass_.key.pass_name}"
        _leave_to_torch(pass_, target.gpu, failure.cause, message)
    else:
        failure.error.add_note(str(failure))
        raise failure.error from None


def config_for(pass_: Pass, gpu: Gpu) -> Any:
    """Return the config that runs the pass if torch may not: a stored one, fitted, or else the default."""
    key = pass_.key
    if key in _forced:
        return _forced[key]
    if (entry := _best_stored(pass_, gpu)) is None:
        return pass_.default_config(gpu)
    measured, config = entry.record.key, entry.record.config
    if measured.layer != key.layer:
        config = pass_.fitted_to_fusion(config, gpu)
    if (measured.size, entry.sm_count, entry.record.config) == (key.size, gpu.sm_count, config):
        return config
    fitted = pass_.fitted_to_size(config.for_sm_count(gpu.sm_count, entry.sm_count), gpu)
    return fitted or pass_.default_config(gpu)


@contextlib.contextmanager
def forcing(configs: Mapping[Key, Config]) -> Iterator[None]:
    """Give these passes these configs in every thread, as a check of a large layer on a small one needs."""
    _forced.update(configs)
    forget_plans()
    try:
        yield
    finally:
        _forced.clear()
        forget_plans()


def tuned_record(key: Key, gpu: Gpu, *, any_batch: bool) -> Record | None:
    """Return the user's measurement in this key's size buckets, if this Triton made it."""
    record = tables.user_table(gpu).nearest(key)
    matches = record and record.key.volume == key.volume and (any_batch or record.key.batch == key.batch)
    return record if record and matches and record.is_from_this_triton and not record.revision else None


def tune(pass_: Pass, target: Target) -> Record:
    """Search, and store the result. After a StoreError it is still used, by this process."""
    with _lock:
        table = tables.user_table(target.gpu)
        record = search(pass_, target)
        tables.findings_for(target.gpu).unusable.discard(pass_.key)
        table.remember(record)
    logger.info("tuned %s: %s", pass_.key, record)
    table.save(target.gpu, record)
    return record


def _best_stored(pass_: Pass, gpu: Gpu) -> _Entry | None:
    """Find the pass at a near size in the first table that has it, or else its layer with other fusions."""

    def is_usable(record: Record) -> bool:
        if record.algorithm is None:
            return True
        if record.algorithm != pass_.algorithm_for(record.config, gpu):
            return False
        # Other fusions make another kernel, which the tuner has not checked.
        return record.key.layer == pass_.key.layer or pass_.is_verified(record.config)

    for any_fusion in [False] if pass_.key in tables.findings_for(gpu).cannot_borrow else [False, True]:
        for table, is_this_gpu in tables.tables_for(gpu):
            if record := table.nearest(pass_.key, any_fusion=any_fusion, is_usable=is_usable):
                measured_on = table.gpu if table.gpu and not is_this_gpu else gpu
                return _Entry(table, record, is_this_gpu and not any_fusion, measured_on.sm_count)
    return None


def _is_measured(key: Key, entry: _Entry | None) -> bool:
    return entry is not None and entry.compares_with_torch and entry.record.key == key


def _can_time(target: Target) -> bool:
    return target.time_us is not None and not device.is_capturing(target.device)


def _wants_trials(target: Target) -> bool:
    return torch.backends.cudnn.benchmark and not must_be_deterministic() and _can_time(target)


def _tune_if_new(pass_: Pass, target: Target) -> None:
    key, gpu = pass_.key, target.gpu
    with _lock:
        if tuned_record(key, gpu, any_batch=True) or (gpu, key) in _given_up:
            return
        try:
            tune(pass_, target)
        except store.StoreError as error:
            tables.user_table(gpu).warn(f"{error}, so new measurements last only as long as this process")
        except BuildError:  # The launch that follows reports it.
            _given_up.add((gpu, key))
        except TuningError as error:
            _given_up.add((gpu, key))
            message = f'{_title(key)} was not tuned, since {error}, and "auto" leaves it to torch'
            _leave_to_torch(pass_, gpu, str(key), message)
        except torch.OutOfMemoryError as error:
            _given_up.add((gpu, key))
            warnings.warn(f"voxkern: {_title(key)} was not tuned: {error}", stacklevel=2)


def _try_if_new(pass_: Pass, operands: Operands, target: Target) -> None:
    key, findings = pass_.key, tables.findings_for(target.gpu)
    with _lock:
        is_decided = key in findings.torch_won or _is_measured(key, _best_stored(pass_, target.gpu))
        if is_decided or pass_.failure_key in findings.unusable:
            return
        config = config_for(pass_, target.gpu)
        try:
            if (record := trials.find(key, config, target.gpu)) is None:
                record = trial(pass_, config, operands, target)
                _store_trial(record, pass_, target.gpu)
            findings.torch_won[key] = record.torch_is_faster
        except TuningError as error:
            message = f"torch runs {_title(key)}, since {error}. Please report this, with `voxkern info`"
            _leave_to_torch(pass_, target.gpu, str(key), message)
        # Short of memory, cuDNN raises a plain RuntimeError. The launch that follows reports a BuildError.
        except RuntimeError as error:
            device.raise_pending_fault(target.device)
            logger.info("no trial of %s: %s", _title(key), error)
            findings.torch_won[key] = False
        forget_plans()


def _store_trial(record: Record, pass_: Pass, gpu: Gpu) -> None:
    """Store a trial's result. After one failure this stops trying, since each may wait long for a lock."""
    reported, cause = tables.findings_for(gpu).reported, "trials cannot be stored"
    # If torch ran out of memory, another process may still have enough to time it.
    if cause in reported or (pass_.torch_may_win and record.torch_us is None):
        return
    try:
        trials.save(record, gpu)
    except store.StoreError as error:
        reported.add(cause)
        warnings.warn(
            f"voxkern: {trials.path_for(gpu)} {error}, so each process repeats its trials. "
            "VOXKERN_CACHE_DIR can name another folder.",
            stacklevel=2,
        )


def _leave_to_torch(pass_: Pass, gpu: Gpu, cause: str, message: str) -> None:
    """Leave the pass to torch from now on. Each cause gets one warning, however many passes it stops."""
    findings = tables.findings_for(gpu)
    findings.unusable.add(pass_.failure_key)
    forget_plans()
    if cause not in findings.reported:
        findings.reported.add(cause)
        warnings.warn(f"voxkern: {message}. VOXKERN_BACKEND=torch turns the kernels off.", stacklevel=2)


def _title(key: Key) -> str:
    return f"{key.pass_name} of {dict(key.layer)}"
