"""The depthwise kernels' runs along w: ragged ends, every kind of window, NaNs, and what they compile to."""

import re
from dataclasses import replace

import pytest
import torch

from tests.harness import (
    FORMATS,
    Case,
    Causal,
    Transposed,
    check,
    compile_passes,
    emulated,
    kernels,
    sampled,
    short_id,
    workloads,
)
from voxkern.kernels.conv.depthwise import heuristic
from voxkern.kernels.conv.depthwise.config import DepthwiseConfig, DepthwiseGradientConfig
from voxkern.runtime.resources import resources
from voxkern.testing import _GPUS
from voxkern.testing._machine_code import global_loads, listing
from voxkern.workloads.conv import all_passes

LAYERS = workloads("depthwise")
ALONG_W = ((0, 0), (0, 0), (2, 1))
LINE = Case((2, 3, 1, 2, 11), 3, (1, 1, 3), padding=ALONG_W, groups=3)
RAGGED = Case((2, 6, 3, 2, 11), 6, (2, 2, 3), padding=((1, 0), (0, 1), (1, 1)), groups=6)
CASES = {
    "ragged": RAGGED,
    "narrower than a run": replace(RAGGED, input=(1, 6, 2, 2, 3)),
    "whole vectors": replace(RAGGED, input=(1, 6, 2, 2, 8)),
    "strided": replace(LINE, stride=(1, 1, 2)),
    "dilated": replace(LINE, dilation=(1, 1, 3)),
    "strided and dilated": replace(LINE, stride=(1, 1, 2), dilation=(1, 1, 3)),
    **{mode: replace(LINE, padding_mode=mode) for mode in ("reflect", "replicate", "circular")},
    "fine groups": replace(LINE, input=(1, 8, 1, 2, 9), filters=12, groups=4),
    "transposed": Transposed((1, 4, 1, 2, 6), 4, (1, 1, 5), (1, 1, 2), ((0, 0), (0, 0), (2, 2)), groups=4),
    "history": Causal((2, 6, 3, 1, 9), 6, (2, 1, 3), padding=((0, 0), (1, 1)), groups=6, cache=True),
}


@pytest.fixture
def force(monkeypatch, shipped_folder):
    def force(run, taps, diagonal=True):
        forward = DepthwiseConfig(8, 4, 1, diagonal, 2, taps > 2, run)
        gradient = DepthwiseGradientConfig(8, 4, 1, diagonal, 2, taps, 2, run)
        monkeypatch.setattr(heuristic, "fprop_config", lambda *_: forward)
        monkeypatch.setattr(heuristic, "wgrad_config", lambda *_: gradient)

    return force


def main_kernels(compiled):
    return [kernel for kernel in compiled if kernel.name.startswith("depthwise")]


def multiplying_loop(kernel):
    code, jumps = listing(kernel)
    loops = [code[target:at] for at, target in jumps.items() if target < at]
    return min((loop for loop in loops if any(line.startswith("FFMA") for line in loop)), key=len)


@pytest.mark.parametrize("memory_format", FORMATS, ids=short_id)
@pytest.mark.parametrize("name", CASES)
def test_runs_under_every_kind_of_window(name, memory_format, force):
    force(run=4, taps=6)
    check(CASES[name], CASES[name].operands(torch.float64, memory_format))


@pytest.mark.parametrize(("taps", "mode"), [(3, "zeros"), (4, "zeros"), (5, "circular")])
def test_a_depth_loop_with_a_stride_reads_no_frame_past_its_last_window(taps, mode, force):
    force(2, 4)
    padding = ((3, 0), (0, 0), (0, 0))
    case = Case((2, 2, taps + 2, 2, 3), 2, (taps, 2, 2), (2, 1, 1), padding, groups=2, padding_mode=mode)
    operands = case.operands(torch.float64)
    check(case, operands)
    if mode == "zeros":
        operands[0].data[:, :, -1] = torch.nan
        with kernels():
            assert not any(one.isnan().any() for one in all_passes(case.in_voxkern, operands))


@pytest.mark.parametrize(("taps", "diagonal"), [(1, True), (2, False), (9, False)])
def test_pieces_that_do_not_divide_the_window(taps, diagonal, force):
    force(2, taps, diagonal)
    case = replace(RAGGED, input=(1, 2, 2, 2, 5), filters=2, groups=2)
    check(case, case.operands(torch.float64))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("at", [0, 5, 11])
def test_a_nan_stays_within_its_windows(at, stride, force):
    force(run=4, taps=3)
    case = Case((1, 3, 1, 2, 12), 3, (1, 1, 3), (1, 1, stride), ((0, 0),) * 3, groups=3)
    input, _, _, grad_output = operands = case.operands(torch.float64)
    input[0, 0, 0, 0, at] = grad_output[0, 1, 0, 1, at % grad_output.shape[4]] = torch.nan
    with kernels():
        results = all_passes(case.in_voxkern, operands)
    for result, expected in zip(results, all_passes(case.in_reference, operands), strict=True):
        torch.testing.assert_close(result, expected, equal_nan=True)


@pytest.mark.parametrize("config", [DepthwiseConfig, DepthwiseGradientConfig])
def test_a_stored_config_without_a_run_has_runs_of_one(config):
    own = {"unroll": True} if config is DepthwiseConfig else {"taps": 3, "splits": 176}
    stored = {"block_m": 64, "block_n": 32, "num_warps": 8, "diagonal": True, "frames": 43, **own}
    assert config.from_json(stored).block_w == 1


def test_the_tuner_tries_other_runs():
    case, dtype = LAYERS["mednext-k5"]
    for pass_ in case.passes(dtype, "channels_last", _GPUS["sm_90"])[:3]:
        assert len({config.block_w for config in pass_.candidates(_GPUS["sm_90"])}) == 3


@pytest.mark.versions
def test_54_channels_are_read_in_place_by_loops_that_are_mostly_multiply_adds():
    compiled = compile_passes(*LAYERS["x3d-54"], "sm_90", torch.channels_last_3d)
    for kernel in compiled:
        if kernel.name == "pack_kernel":  # only the filters, which it widens
            assert re.search(r"tt\.store .*ptr<f32>", kernel.asm["ttir"])
    assert len(main_kernels(compiled)) == 3
    for kernel in main_kernels(compiled):
        loop = multiplying_loop(kernel)
        assert sum(line.startswith("FFMA") for line in loop) > 0.55 * len(loop)
        assert min(global_loads(loop)) == (4, False)


def test_new_sizes_compile_nothing():
    hashes = set()
    for size in (2, 16, 56, 56), (1, 5, 9, 9), (3, 33, 1, 118):
        case = replace(LAYERS["x3d-54"][0], input=(size[0], 54, *size[1:]))
        compiled = compile_passes(case, torch.float16, "sm_90", torch.channels_last_3d)
        hashes.add(tuple(kernel.hash for kernel in main_kernels(compiled)))
    assert len(hashes) == 1


@pytest.mark.parametrize(("name", "arch"), sampled(LAYERS, ["sm_80", "gfx942", "sm_120", "sm_86", "sm_100"]))
def test_no_default_spills_in_its_main_loop(name, arch):
    """Outside it, ptxas may spill a register or two so that another program fits on an SM."""
    for memory_format in FORMATS:
        for kernel in main_kernels(compile_passes(*LAYERS[name], arch, memory_format)):
            if spilled := resources(kernel).spilled_bytes:
                assert arch != "gfx942"
                assert spilled <= 8
                assert not any(line.startswith(("LDL", "STL")) for line in multiplying_loop(kernel))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "memory_format", "arch"),
    [
        ("ragged", FORMATS[1], "sm_90"),
        ("ragged", FORMATS[0], "sm_80"),
        ("whole vectors", FORMATS[0], "sm_90"),
        ("reflect", FORMATS[1], "sm_80"),
        ("history", FORMATS[1], "sm_90"),
    ],
    ids=short_id,
)
def test_compiled_runs(name, memory_format, arch):
    check(CASES[name], CASES[name].operands(torch.float16, memory_format), lambda: emulated(arch))
