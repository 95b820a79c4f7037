"""The emulator notices when the Hopper kernels lack one of their waits or barriers."""

import functools
import re

import pytest
import torch

from tests.emulator import Fault
from tests.harness import emulated
from tests.hopper.harness import H100, assert_exact
from voxkern.kernels.conv.sm90.config import NarrowConfig, WgradConfig, WideConfig
from voxkern.workloads.conv import ConvLayer

NARROW, WIDE, WGRAD = NarrowConfig(16, 2, 1), WideConfig(16, 1, 1, False), WgradConfig(16, 16, 2, 1, True)
GROUP_BARRIER, BARRIER, WAIT = r"bar\.sync %r\d+, 128;", r"bar\.sync 0;", r"wgmma\.wait_group\S+ 0;"


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("config", "pattern", "replacement"),
    [
        (NARROW, GROUP_BARRIER, ""),
        *[(config, pattern, "") for config in (WIDE, WGRAD) for pattern in (BARRIER, WAIT)],
        # Each warp group would then wait for its own share of the filters alone.
        (NARROW, r"(?s)bar\.sync 0;(.*?)nanosleep", r"\1nanosleep"),
    ],
)
def test_a_planted_race_raises(config, pattern, replacement):
    passes = ConvLayer((1, 16, 3, 9, 5), 16).passes(torch.float16, "channels_last", H100)
    spoiled = functools.partial(emulated, rewrite=functools.partial(re.sub, pattern, replacement))
    with pytest.raises(Fault, match="race"):
        assert_exact(passes[2 if config is WGRAD else 0], config, spoiled)
