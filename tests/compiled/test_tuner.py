"""The tuner's search through Triton's real driver: compiling in threads, screening, checking and timing."""

import itertools
import logging
import re

import pytest
import torch

from tests.compiled.harness import EMULATED_ARCHS, selected, tune
from tests.emulator import emulate
from tests.harness import Case
from tests.norm.harness import VARIANTS
from tests.pool.harness import STEM
from tests.simnets.harness import MEX
from voxkern.workloads.catalogue import Workload

CONV = Workload(
    "", "", Case((1, 32, 3, 4, 8), 32, (3, 1, 3), padding=((1, 1), (0, 0), (1, 1))), torch.float16
)
DEPTHWISE = Workload("", "", Case((1, 8, 3, 4, 8), 8, groups=8), torch.float16)
NORM = Workload("", "", VARIANTS["group"][0], torch.float16)
POOL = Workload("", "", STEM, torch.float16)
# name: (workload, which of its passes)
PASSES = {
    "forward": (CONV, 0),
    "input gradient": (CONV, 1),
    "weight gradient": (CONV, 2),
    "bias gradient": (CONV, 3),
    "depthwise": (DEPTHWISE, 0),
    "depthwise weight gradient": (DEPTHWISE, 2),
    "pool": (POOL, 0),
    "pool gradient": (POOL, 1),
    "norm": (NORM, 0),
    "norm gradient": (NORM, 1),
    "mex": (Workload("", "", MEX, torch.float32), 0),
}


def falling_clock():
    """It runs what it is given, as a real one does, and finds each faster than the last."""
    readings = itertools.count(1000, -1)

    def time_us(run):
        run()
        return next(readings)

    return time_us


@pytest.mark.parametrize(
    ("name", "most_candidates", "arch"),
    selected(
        [
            ("forward", 3, "sm_90"),
            ("norm gradient", 2, "sm_90"),
            *itertools.product(PASSES, [None], EMULATED_ARCHS),
        ],
        sweep=[("forward", 3, "sm_90"), ("pool", None, "sm_80"), ("norm gradient", 2, "sm_90")],
    ),
)
def test_every_candidate_is_right_and_a_later_one_can_win(name, most_candidates, arch, caplog):
    workload, index = PASSES[name]
    with emulate(arch, time_us=falling_clock()) as target, caplog.at_level(logging.WARNING, "voxkern"):
        candidates, winner = tune(workload, "contiguous", index, target, most_candidates)
    assert not caplog.messages  # a wrong result is a warning
    assert winner in candidates[1:]


def test_kernels_that_store_nothing_never_win():
    def without_stores(ptx):
        return re.sub(r"(@\S+ )?st\.global[^;]*;", "", ptx)

    with (
        emulate(rewrite=without_stores, time_us=falling_clock()) as target,
        pytest.raises(RuntimeError, match="wrong result"),
    ):
        tune(POOL, "contiguous", 0, target, most_candidates=2)
