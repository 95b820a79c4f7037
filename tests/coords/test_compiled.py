"""The coordinate kernels through the real compiler, their memory, and the tuner."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import voxkern
from bench.machine import Cpu
from tests.coords.test_values import LAYERS, layer_of, per_sample
from tests.harness import ARCHS, FORMATS, SLOWEST, Case, assert_accurate, compile_passes, short_id
from voxkern.kernels.conv.igemm import ImplicitGemm
from voxkern.passes.conv import ConvPass
from voxkern.testing import _machine_code as machine_code
from voxkern.testing._rehearsal import GPU, rehearse
from voxkern.tuning import store
from voxkern.workloads import catalogue
from voxkern.workloads.conv import ConvLayer, all_passes
from voxkern.workloads.coords import CoordLayer

ROWS = {workload.name: workload.layer for workload in catalogue.select(catalogue.built_in(), ["coord"])}
CONVOLUTIONS = {"implicit_gemm_kernel", "diagonal_kernel", "pointwise_kernel"}
sweep = pytest.mark.sweep


def without_coordinates(layer):
    return ConvLayer(layer.input, layer.filters, layer.kernel, *layer.window)


@pytest.mark.parametrize(
    ("name", "memory_format"),
    [
        pytest.param(
            name,
            memory_format,
            marks=pytest.mark.versions if (name, memory_format) == ("coord-32", FORMATS[0]) else sweep,
        )
        for name in ROWS
        for memory_format in FORMATS
    ],
    ids=short_id,
)
def test_on_sm_90_the_main_loop_is_the_plain_convolutions_and_nothing_spills(
    name, memory_format, monkeypatch
):
    default = ImplicitGemm.default_config  # The plain layer gets the same config.
    monkeypatch.setattr(
        ImplicitGemm,
        "default_config",
        lambda self, problem, gpu: default(
            self, problem.fused(coords=ROWS[name].coords) if problem.name == "forward" else problem, gpu
        ),
    )
    fused, plain = (
        compile_passes(layer, torch.float16, "sm_90", memory_format)
        for layer in (ROWS[name], without_coordinates(ROWS[name]))
    )
    for kernel in fused:
        report = machine_code.ptxas_report(kernel)
        assert (report.spilled_bytes, report.serialises_wgmma) == (0, False), kernel.name
    ours, theirs = (
        machine_code.main_loop(next(kernel for kernel in compiled if kernel.name in CONVOLUTIONS))
        for compiled in (fused, plain)
    )
    assert any(line.startswith("HGMMA") for line in ours)
    assert machine_code.global_loads(ours) == machine_code.global_loads(theirs)
    assert len(ours) <= 1.05 * len(theirs)


@pytest.mark.parametrize(
    "arch", [pytest.param(arch, marks=sweep if arch in ("sm_90", "gfx942") else SLOWEST) for arch in ARCHS]
)
@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        (replace(ROWS["coord-32"], radius=True, extent=per_sample(3)), torch.bfloat16),
        (LAYERS["reflect"], torch.float64),
        (replace(LAYERS["dilated"], padding_mode="circular", radius=False), torch.float32),
        (LAYERS["replicate"], torch.float16),
    ],
    ids=["volume", "reflect", "circular", "replicate"],
)
def test_every_variant_compiles(layer, dtype, arch):
    names = {kernel.name for kernel in compile_passes(layer, dtype, arch)}
    with voxkern.testing.compile_for(arch) as compiled:
        voxkern.add_coords(torch.empty(layer.input, dtype=dtype), radius=layer.radius, extent=layer.extent)
    assert {"zone_table_kernel", "coordinate_gradient_kernel"} <= names
    assert names & CONVOLUTIONS
    assert [kernel.name for kernel in compiled] == ["add_coords_kernel"]


def test_new_sizes_compile_nothing():
    def hashes(*shape):
        layer = replace(layer_of((1, 1), (1, 3)), input=shape)
        with voxkern.testing.compile_for("sm_90") as added:
            voxkern.add_coords(torch.empty(shape, dtype=torch.float16))
        return {kernel.hash for kernel in [*added, *compile_passes(layer, torch.float16, "sm_90")]}

    first = hashes(2, 1, 21, 35)
    assert hashes(3, 1, 17, 49) <= first
    assert hashes(7, 1, 33, 9) <= first


def test_the_kernels_allocate_next_to_nothing_beyond_a_plain_convolutions():
    def allocated(layer):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
            compile_passes(layer, torch.float16, "sm_90")
        assert not {call.name for call in recorded.events()} & {
            "aten::item",
            "aten::convolution",
            "aten::bmm",
        }
        return sum(max(call.self_cpu_memory_usage, 0) for call in recorded.events())

    layer = ROWS["coord-32"]
    assert allocated(layer) - allocated(without_coordinates(layer)) < 2 * math.prod(layer.input) / 50


@pytest.mark.parametrize("memory_format", FORMATS, ids=short_id)
def test_the_torch_path_peaks_lower_than_concatenating(memory_format):
    layer = CoordLayer((2, 16, 8, 32, 64), 16)
    operands = Case.operands(layer, torch.float32, memory_format, "cpu")
    ours, theirs = (
        Cpu().peak_bytes(lambda op=op: all_passes(op, operands)) for op in (layer.in_voxkern, layer.in_torch)
    )
    assert ours < theirs


@pytest.mark.usefixtures("shipped_folder")
def test_autotune_adds_two_passes_to_a_plain_convolutions(user_folder, monkeypatch):
    monkeypatch.setattr(ConvPass, "candidates", lambda pass_, gpu: [pass_.default_config(gpu)])
    layer = layer_of((3, 4), (1, 2), 0)
    operands = Case.operands(layer, torch.float16, device="cpu")
    with rehearse(mock.Mock(return_value=50.0)), voxkern.autotune():
        assert_accurate(layer, operands, all_passes(layer.in_voxkern, operands))
    records, _ = store.read(user_folder / store.file_name(GPU)).records()
    assert {record.key for record in records} == {
        pass_.key for pass_ in layer.passes(torch.float16, "contiguous", GPU)
    }
    assert len(records) == 4
