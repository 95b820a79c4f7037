"""A small layer to tune, records for it, and clocks to inject."""

from dataclasses import replace

import torch

from tests.harness import Case
from voxkern.kernels.conv.config import ConvConfig
from voxkern.testing._rehearsal import GPU
from voxkern.tuning.records import Record, triton_version

LAYER = Case((2, 8, 2, 4, 4), 8, (2, 1, 1), padding=((1, 0), (0, 0), (0, 0)))
CONFIG = ConvConfig(64, 16, 16, 4, 2, True, 7)


def forward_pass(layer=LAYER, dtype=torch.float16, layout="contiguous"):
    return layer.passes(dtype, layout, GPU)[0]


def record(layer=LAYER, triton_us=10.0, torch_us=20.0, **config):
    return Record(
        forward_pass(layer).key, replace(CONFIG, **config), triton_us, torch_us, triton_version(), "2.13.0"
    )


def constant_clock(run):
    return 50.0
