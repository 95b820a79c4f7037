"""A grid that a GPU would refuse is launched in parts."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import voxkern
from tests.contract.catalogue import FIRST, layer_and_input, results_of, sample
from tests.harness import ROOT, emulated, kernels, poisoned
from voxkern.runtime import launch, plan, plan_cache


@pytest.mark.parametrize(
    ("name", "back_end"),
    [*((name, kernels) for name in FIRST), pytest.param("conv3d", emulated, marks=pytest.mark.sweep)],
)
def test_a_grid_in_parts_gives_the_same_bits_and_so_does_its_cached_plan(name, back_end):
    layer, _ = layer_and_input(name, torch.float32)
    input = sample(
        name,
        torch.float32,
        batch=100 if name.startswith(("add_coords", "interpolate")) or "pool" in name else 24,
    )
    with back_end(), poisoned():
        whole = results_of(layer, layer, input)
        plan_cache.forget_plans()
        with (
            mock.patch.object(plan, "_MAX_WARPS", 8 if name == "similarity_mex" else 4),  # one program
            mock.patch.object(launch, "start", wraps=launch.start) as start,
        ):
            for _ in "12":
                assert_close(results_of(layer, layer, input), whole, rtol=0, atol=0)
    assert any(call.args[3]["first_program"] for call in start.call_args_list)


def test_no_kernel_reads_its_place_in_the_grid_for_itself():
    sources = (ROOT / "voxkern/kernels").rglob("*.py")
    assert [path.name for path in sources if "tl.program_id" in path.read_text()] == ["tiling.py"]


def test_a_large_batch_fits_amds_grid():
    with voxkern.testing.compile_for("gfx942") as compiled:  # it refuses what HIP would
        voxkern.max_pool3d(torch.empty(1).expand(135, 32, 100, 100, 100), 3, 1, 1)
    assert len(compiled) > 1
    assert len({kernel.hash for kernel in compiled}) == 2
