"""The norm kernels through the real compiler. The speed rules hold the rows to their bytes."""

import re

import pytest
import torch

from tests.harness import SLOWEST
from tests.norm.harness import VARIANTS, compile_passes
from voxkern.runtime.resources import resources
from voxkern.testing import _GPUS
from voxkern.testing._machine_code import global_loads, instructions
from voxkern.workloads import catalogue
from voxkern.workloads.conv import LAYOUTS
from voxkern.workloads.norm import NormLayer

ROWS = {workload.name: workload for workload in catalogue.select(catalogue.built_in(), ["norm"])}
OVER_THE_VOLUME = ("norm_moments_kernel", "norm_kernel", "norm_gradient_kernel")


def spills(compiled):
    return {kernel.name: size for kernel in compiled if (size := resources(kernel).spilled_bytes)}


@pytest.mark.versions
def test_a_step_is_two_walks_each_way_in_vectors_with_no_atomics():
    compiled = compile_passes(ROWS["instance-norm-prelu"].layer, torch.float16, "channels_last")
    walks = [kernel for kernel in compiled if kernel.name in OVER_THE_VOLUME]
    assert [kernel.name for kernel in walks] == [*OVER_THE_VOLUME, "norm_gradient_kernel"]
    assert all((16, False) in global_loads(instructions(kernel)) for kernel in walks)
    assert not any(re.search(r"\b(atom|red)\.", kernel.asm["ptx"]) for kernel in compiled)
    assert not spills(compiled)


@pytest.mark.parametrize(
    ("name", "layout", "arch"),
    [
        pytest.param(name, layout, arch, marks=SLOWEST[: 1 if (row, side) == (at, at % 2) else 2])
        for row, name in enumerate(ROWS)
        for side, layout in enumerate(LAYOUTS)
        for at, arch in enumerate(_GPUS)
    ],
)
def test_the_rows_do_not_spill_on_any_gpu(name, layout, arch):
    assert not spills(compile_passes(ROWS[name].layer, ROWS[name].dtype, layout, arch, ROWS[name].train))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=SLOWEST[: 1 if name in ("rms-wide", "fixed") else 2]) for name in VARIANTS],
)
def test_every_variant_compiles(name):
    assert compile_passes(*VARIANTS[name])


@pytest.mark.sweep
def test_new_sizes_of_the_same_alignment_compile_nothing():
    layers = [
        NormLayer("group_norm", (size, 6, size, 2 * size + 1, 8 * size), "prelu") for size in range(1, 18)
    ]
    first, *rest = (
        {kernel.hash for kernel in compile_passes(one, torch.float16, "contiguous")} for one in layers
    )
    assert all(hashes == first for hashes in rest)


@pytest.mark.sweep
def test_dense_operands_past_2_31_elements_compile_with_64_bit_offsets():
    compiled = compile_passes(NormLayer("batch_norm", (1, 32, 260, 512, 512)), torch.float16, "contiguous")
    for kernel in compiled:
        if kernel.name in OVER_THE_VOLUME:
            assert set(re.findall(r"tt\.addptr .*, tensor<\d\d+x\d+x(i\d+)>", kernel.asm["ttir"])) == {"i64"}
    assert not spills(compiled)
