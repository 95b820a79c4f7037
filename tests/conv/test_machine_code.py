"""Every pass through the real compiler. `compile_for` itself enforces shared memory and grid limits."""

from dataclasses import replace

import pytest
import torch

from tests.harness import ARCHS, DTYPES, FORMATS, Case, compile_passes, sampled, short_id, workloads
from voxkern.runtime.resources import resources
from voxkern.testing._machine_code import global_loads, instructions, main_loop, ptxas_report

NARROW = workloads("narrow")
LAYERS = workloads("narrow", "dense", "stem", "depthwise", "causal")
MATRIX_KERNELS = ["diagonal_kernel", "diagonal_kernel", "weight_gradient_kernel"]
ALL_KERNELS = {*MATRIX_KERNELS, "pack_kernel", "bias_gradient_kernel", "split_sum_kernel"}
TENSOR_CORE_MARK = {
    "sm_80": "mma.sync",
    "sm_86": "mma.sync",
    "sm_90": "wgmma",
    "sm_100": "tcgen05.mma",
    "gfx942": "v_mfma",
}


def matrix_kernels(compiled):
    return [kernel for kernel in compiled if kernel.name in (*MATRIX_KERNELS, "implicit_gemm_kernel")]


@pytest.mark.versions
@pytest.mark.parametrize(
    "arch", [pytest.param(arch, marks=[pytest.mark.sweep] * (arch != "sm_90")) for arch in ARCHS]
)
def test_every_pass_compiles_onto_tensor_cores(arch):
    compiled = compile_passes(*NARROW["nnunet-32"], arch)
    assert {kernel.name for kernel in compiled} == ALL_KERNELS
    for kernel in matrix_kernels(compiled):
        assert TENSOR_CORE_MARK[arch] in kernel.asm["amdgcn" if arch == "gfx942" else "ptx"]


@pytest.mark.versions
@pytest.mark.parametrize("memory_format", FORMATS, ids=short_id)
def test_a_narrow_layer_on_sm_90(memory_format):
    """The speed rules ask the same of every layer."""
    compiled = compile_passes(*NARROW["nnunet-32"], "sm_90", memory_format)
    assert [kernel.name for kernel in matrix_kernels(compiled)] == MATRIX_KERNELS
    for kernel in matrix_kernels(compiled):
        loop = main_loop(kernel)
        assert any(line.startswith("HGMMA") for line in loop)
        # A narrow tile of filters can be less than a vector for each thread.
        assert global_loads(loop) in [{(16, True), (size, True)} for size in (4, 8, 16)]
        report = ptxas_report(kernel)
        assert (report.spilled_bytes, report.serialises_wgmma) == (0, False)


@pytest.mark.versions
@pytest.mark.parametrize("memory_format", FORMATS, ids=short_id)
def test_aligned_volumes_move_16_bytes_at_a_time(memory_format):
    compiled = compile_passes(*NARROW["nnunet-32"], "sm_90", memory_format)
    for kernel in compiled:
        code = [line.split()[0] for line in instructions(kernel)]
        if kernel.name in ("diagonal_kernel", "pack_kernel"):
            assert {opcode for opcode in code if opcode.startswith("STG")} == {"STG.E.128"}
        if kernel.name == "bias_gradient_kernel":
            assert {opcode for opcode in code if opcode.startswith("LDG")} == {"LDG.E.128"}


@pytest.mark.parametrize("allow_tf32", [False, True])
def test_tf32_follows_the_cudnn_setting(allow_tf32, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allow_tf32)
    compiled = compile_passes(Case((1, 16, 4, 8, 8), 16), torch.float32, "sm_90")
    assert [".tf32" in kernel.asm["ptx"] for kernel in matrix_kernels(compiled)] == [allow_tf32] * 3


def test_new_batch_and_volume_sizes_compile_only_a_few_variants():
    variants = set()
    for size in range(1, 51):
        case = Case((1 + size % 4, 32, 3 * size, 2 * size + 1, size + 15), 32)
        variants |= {(kernel.name, kernel.hash) for kernel in compile_passes(case, torch.float16, "sm_90")}
    counts = {name: sum(found == name for found, _ in variants) for name, _ in variants}
    # Forward and input gradient, each in three configs, for aligned and unaligned frames.
    assert counts.pop("diagonal_kernel") + counts.pop("implicit_gemm_kernel") <= 12
    assert max(counts.values()) <= 4, counts


def test_more_tiles_than_the_second_grid_axis_allows():
    case = Case((70_000, 8, 1, 12, 12), 8, (1, 3, 3), padding=((0, 0), (1, 1), (1, 1)))
    assert len(matrix_kernels(compile_passes(case, torch.float16, "sm_90"))) == 3


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "gfx942"])
@pytest.mark.parametrize("name", NARROW)
def test_narrow_layers_do_not_spill_where_operands_pass_through_registers(name, arch):
    for kernel in matrix_kernels(compile_passes(*NARROW[name], arch)):
        assert resources(kernel).spilled_bytes == 0
        if arch != "gfx942":
            assert global_loads(main_loop(kernel)) == {(16, True)}


@pytest.mark.parametrize(
    ("name", "arch"), sampled(LAYERS, [arch for arch in ARCHS if arch != "sm_90"], every=2)
)
def test_every_layer_fits_every_gpu(name, arch, tf32):
    compiled = compile_passes(*LAYERS[name], arch)
    main_kernels = "implicit_gemm", "diagonal", "weight", "depthwise", "pointwise"
    assert sum(kernel.name.startswith(main_kernels) for kernel in compiled) >= 3


PRECISIONS = [*((dtype, False) for dtype in DTYPES[1:]), (torch.float32, True)]
VARIANTS = [
    (*layer, *precision)
    for layer in (("r3d-64", "reflect"), ("nnunet-128", "zeros"))
    for precision in PRECISIONS
]


@pytest.mark.parametrize(("variant", "arch"), sampled(VARIANTS, [*ARCHS, "sm_120"]), ids=str)
def test_every_dtype_fits_every_gpu(variant, arch, monkeypatch):
    name, mode, dtype, allow_tf32 = variant
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allow_tf32)
    case = replace(LAYERS[name][0], padding_mode=mode)
    assert len(matrix_kernels(compile_passes(case, dtype, arch, torch.channels_last_3d))) >= 3
