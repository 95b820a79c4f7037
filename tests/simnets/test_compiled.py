"""The SimNets kernels through the real compiler, and in the tuner."""

import logging
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import voxkern
from tests.harness import ARCHS, SLOWEST
from tests.simnets.harness import L1, L2, MARGINAL, MEX, POOL, assert_accurate
from voxkern.kernels.split_sum import MAX_PARTIAL_BYTES
from voxkern.passes.simnets import PatchPass
from voxkern.portable.formats import new_tensor
from voxkern.runtime.resources import resources
from voxkern.runtime.settings import tf32_allowed
from voxkern.testing import _machine_code as machine_code
from voxkern.testing._rehearsal import GPU, rehearse
from voxkern.tuning import store
from voxkern.workloads import catalogue
from voxkern.workloads.conv import all_passes

ROWS = {
    workload.name: workload.layer
    for workload in catalogue.select(catalogue.built_in(), ["mex", "mex-exact", "similarity"])
}
sweep = pytest.mark.sweep


def compile_passes(layer, arch="sm_90", dtype=torch.float32, channels_last=False, learnt=False):
    """The kernels of the three passes."""
    operands = [
        new_tensor(shape, dtype, "cpu", channels_last and len(shape) == len(layer.input))
        for shape in layer.shapes
    ]
    if learnt:
        operands.insert(2, torch.ones(()))
    with voxkern.testing.compile_for(arch) as compiled:
        all_passes(layer.in_voxkern, operands)
    windowed = [kernel for kernel in compiled if kernel.name.startswith("windowed_")]
    return windowed or [kernel for kernel in compiled if kernel.name.startswith("patch_")]


def machine_code_runs():
    for name in ROWS:
        yield pytest.param(name, False, False, marks=pytest.mark.versions if name == "mex-1x1" else sweep)
        yield pytest.param(name, True, False, marks=sweep)
        if ROWS[name].formula.factorises(ROWS[name].geometry):
            yield pytest.param(name, False, True, marks=SLOWEST)


@pytest.mark.parametrize(("name", "channels_last", "tf32"), list(machine_code_runs()))
def test_on_sm_90_matrix_forms_use_hgmma_and_nothing_spills(name, channels_last, tf32):
    layer = ROWS[name]
    with tf32_allowed(matmul=tf32):
        compiled = compile_passes(layer, channels_last=channels_last)
    assert len(compiled) == 3
    for kernel in compiled:
        report = machine_code.ptxas_report(kernel)
        assert (report.spilled_bytes, report.serialises_wgmma) == (0, False), kernel.name
        uses_hgmma = any(line.startswith("HGMMA") for line in machine_code.main_loop(kernel))
        assert uses_hgmma == (name in ("mex-1x1", "mex-local", "mex-3x3", "mex-3x3x3", "similarity-l2")), (
            kernel.name
        )
        if name in ("mex-3x3", "mex-3x3x3"):  # the tiles; the peaks are a word for each voxel
            assert (16, True) in machine_code.global_loads(machine_code.main_loop(kernel)), kernel.name


VARIANTS = {
    "learnt": (replace(MEX, padding=(1, 1, 0), shared_offset_region=(1, 2, 2)), torch.float16, True),
    "softmax": (replace(MEX, softmax_mode=True), torch.float64, True),
    "local pool": (replace(POOL, use_unshared_regions=True, strides=(1, 3, 1)), torch.bfloat16, True),
    "max": (replace(MEX, epsilon=math.inf), torch.float16, False),
    "mean": (replace(POOL, epsilon=0.0), torch.float64, False),
    "marginal": (replace(MARGINAL, num_instances=64), torch.bfloat16, False),
    "direct marginal": (replace(MARGINAL, num_instances=2), torch.float32, False),
    "windowed": (replace(ROWS["mex-3x3"], input=(1, 64, 8, 8)), torch.bfloat16, False),
    "l2": (L2, torch.float64, False),
    "l1": (L1, torch.float16, False),
}


def variant_runs():
    for column, arch in enumerate(ARCHS):
        for row, name in enumerate(VARIANTS):
            is_short = (name, arch) in (("local pool", "sm_90"), ("marginal", "gfx942"))
            marks = sweep if column == row % len(ARCHS) else SLOWEST
            yield pytest.param(name, arch, marks=pytest.mark.versions if is_short else marks)


@pytest.mark.parametrize(("name", "arch"), list(variant_runs()))
def test_every_variant_compiles(name, arch):
    layer, dtype, learnt = VARIANTS[name]
    compiled = compile_passes(layer, arch, dtype, learnt=learnt)
    assert len(compiled) == 3
    assert all(resources(kernel).registers > 0 for kernel in compiled)


@sweep
@pytest.mark.parametrize("name", ["mex-3x3", "similarity-l1"])
def test_outputs_past_2_31_elements_compile_with_64_bit_offsets(name):
    layer = replace(ROWS[name], input=(1, 64, 4200, 4200))
    operands = [torch.empty(shape, dtype=torch.float16) for shape in layer.shapes[:-1]]
    with voxkern.testing.compile_for("sm_90") as compiled:
        layer.in_voxkern(*operands)
    writers = "\n".join(kernel.asm["ttir"] for kernel in compiled if "forward" in kernel.name)
    stores = [line for line in writers.splitlines() if "tt.addptr" in line and "ptr<f16>" in line]
    assert stores
    assert all("i64" in line for line in stores)


def test_new_sizes_and_scalars_compile_nothing():
    layer = replace(POOL, input=(2, 3, 9, 9), padding=(0, 1, 1))
    first = {kernel.hash for kernel in compile_passes(layer)}
    for shape, epsilon, outside in ((1, 3, 16, 33), -2.0, math.nan), ((16, 3, 40, 9), 0.1, -math.inf):
        other = replace(layer, input=shape, epsilon=epsilon, blocks_out_of_bounds_value=outside)
        assert {kernel.hash for kernel in compile_passes(other)} == first


@pytest.mark.parametrize(
    "name", ["mex-1x1", pytest.param("mex-3x3", marks=sweep), pytest.param("similarity-l1", marks=sweep)]
)
def test_the_kernel_path_stores_no_patches_and_never_synchronises(name):
    layer = ROWS[name]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        compile_passes(layer)
    assert not {call.name for call in recorded.events()} & {
        "aten::item",
        "aten::nonzero",
        "aten::unfold",
        "aten::bmm",
    }
    input, *tables, output = (4 * math.prod(shape) for shape in layer.shapes)
    allocated = sum(max(call.self_cpu_memory_usage, 0) for call in recorded.events())
    statistics = 2 * output + output // layer.num_instances
    # A window's powers are two TF32 parts of the padded volume: the input's in both passes, and dy's.
    packed = 2 * (2 * input + output) * (34 / 32) ** 2 if name == "mex-3x3" else 0
    assert allocated <= 2 * (input + output) + packed + statistics + 6 * sum(tables) + MAX_PARTIAL_BYTES // 4


@pytest.mark.usefixtures("shipped_folder")
@pytest.mark.parametrize(
    "layer",
    [
        replace(POOL, padding=(0, 1, 0), blocks_out_of_bounds_value=-math.inf),
        pytest.param(MARGINAL, marks=sweep),
    ],
    ids=["pool", "marginal"],
)
def test_autotune_stores_each_pass_and_never_hands_one_to_torch(layer, user_folder, monkeypatch, caplog):
    every = PatchPass.candidates
    monkeypatch.setattr(
        PatchPass, "candidates", lambda one, gpu: [replace(every(one, gpu)[0], block_rows=64)]
    )
    operands = layer.random_operands(torch.float32, "contiguous", torch.Generator().manual_seed(0))
    caplog.set_level(logging.DEBUG, "voxkern")
    with rehearse(mock.Mock(return_value=50.0)), voxkern.autotune():
        results = all_passes(layer.in_voxkern, operands)
    records, damaged = store.read(user_folder / store.file_name(GPU)).records()
    assert ([record.torch_us for record in records], damaged) == ([None] * 3, [])
    assert caplog.text.count(f"from {user_folder}") == 3
    assert_accurate(layer, operands, results)
