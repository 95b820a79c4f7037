"""The interpolation kernel through the real compiler."""

from dataclasses import replace

import pytest
import torch

import voxkern
from tests.compiled.harness import empty_operands
from tests.harness import ARCHS
from voxkern.runtime.resources import resources
from voxkern.testing._machine_code import instructions
from voxkern.workloads import catalogue
from voxkern.workloads.conv import all_passes

NEAREST, TRILINEAR = (
    one.layer for one in catalogue.select(catalogue.built_in(), ["nearest-2x", "trilinear-2x"])
)


def compile_passes(layer, layout, arch="sm_90"):
    with voxkern.testing.compile_for(arch) as compiled:
        all_passes(layer.in_voxkern, empty_operands(layer, torch.float16, layout))
    return compiled


@pytest.mark.versions
def test_borrowed_entries_go_through_no_shared_memory_and_stores_are_vectors():
    for kernel in compile_passes(TRILINEAR, "contiguous"):
        assert resources(kernel)[1:] == (0, 0)  # no spills, and no shared memory
        stores = {line.split()[0] for line in instructions(kernel) if line.startswith(("ST", "ATOM", "RED."))}
        assert stores in ({"STG.E.64"}, {"STG.E.128"})


@pytest.mark.sweep
@pytest.mark.parametrize("arch", [*(arch for arch in ARCHS if arch != "sm_90"), "sm_89", "sm_120"])
def test_nothing_spills_on_other_gpus(arch):
    for layer, layout in (TRILINEAR, "contiguous"), (NEAREST, "channels_last"):
        assert [resources(kernel).spilled_bytes for kernel in compile_passes(layer, layout, arch)] == [0, 0]


def test_new_sizes_and_fractions_compile_nothing():
    layers = [
        replace(NEAREST, input=(n, 8, 2 * n, n + 3, 4 * n + 1), scale_factor=1.5 + n / 50)
        for n in range(1, 18)
    ]
    assert len({kernel.hash for layer in layers for kernel in compile_passes(layer, "channels_last")}) == 2
