"""Values under multi-accumulator tiles: output rows, N sub-tiles, stride phases, and wgrad's shifts of dy."""

from dataclasses import replace

import pytest
import torch

from tests.harness import Case, Causal, Transposed, check, compile_passes
from voxkern.kernels.conv.config import ConvConfig, WeightGradientConfig
from voxkern.passes.conv import ConvPass
from voxkern.testing._machine_code import ptxas_report

PLAIN = ConvConfig(64, 16, 16, 4, 2, False, 3)
GRADIENT = WeightGradientConfig(64, 16, 32, 4, 2, True, 3, 2, shifts_lines=True, step_frames=2)
formats = pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last_3d], ids=str)


@pytest.fixture
def force(monkeypatch, shipped_folder):
    def force(gradient=GRADIENT, **changes):
        chosen = {"weight_gradient": gradient} | dict.fromkeys(
            ["forward", "input_gradient"], replace(PLAIN, **changes)
        )
        default = ConvPass.default_config
        monkeypatch.setattr(
            ConvPass, "default_config", lambda one, gpu: chosen.get(one.name) or default(one, gpu)
        )

    return force


@pytest.mark.versions
@formats
@pytest.mark.parametrize("diagonal", [False, True])
def test_output_rows_and_sub_tiles(diagonal, memory_format, force):
    force(replace(GRADIENT, diagonal=diagonal, slices=2), lines=3, slices=2, diagonal=diagonal)
    case = Case((2, 16, 3, 4, 8), 32, (2, 3, 2), padding=((1, 0), (1, 1), (0, 1)))
    check(case, case.operands(torch.float16, memory_format))


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [(0, 0), (2, 1)], ids=str)
@pytest.mark.parametrize("kernel", [(2, 3, 1), (3, 1, 1)], ids=["along h", "along t"])
def test_the_last_output_block_overhangs_any_padding(mode, padding, kernel, force):
    force(lines=5, splits=2)
    case = Case((1, 6, 3, 3, 2), 10, kernel, padding=(padding, padding, (0, 0)), groups=2, padding_mode=mode)
    check(case, case.operands(torch.float64))


@pytest.mark.parametrize("window", [{"stride": (2, 3, 1)}, {"dilation": (2, 2, 1)}], ids=str)
def test_these_configs_are_right_for_any_window(window, force):
    force(lines=2, slices=3, phases=True)
    case = Case((1, 5, 5, 6, 3), 5, (2, 3, 1), **window)
    check(case, case.operands(torch.float64))


@pytest.mark.parametrize("changes", [{"diagonal": True}, {"slices": 2}], ids=str)
def test_output_rows_read_a_causal_cache(changes, force):
    force(lines=2, **changes)
    case = Causal((2, 8, 5, 3, 3), 32, (3, 3, 1), padding=((1, 1), (0, 0)), cache=True)
    check(case, case.operands(torch.float64))


@formats
@pytest.mark.parametrize(
    ("size", "kernel", "stride", "padding", "changes"),
    [
        ((4, 4, 16), (3, 3, 3), 2, 1, {}),
        ((5, 3, 7), (3, 2, 3), 2, 1, {"splits": 2}),
        ((3, 4, 5), (3, 3, 2), (1, 2, 2), 1, {"lines": 2}),
        ((4, 5, 3), (2, 3, 1), (1, 2, 1), 0, {"diagonal": True}),
        ((6, 1, 6), (1, 1, 5), 2, 2, {}),  # some phases have no tap
    ],
    ids=str,
)
def test_all_phases_in_one_tile(size, kernel, stride, padding, changes, memory_format, force):
    force(phases=True, **changes)
    case = Case(
        (2, 8, *size),
        32,
        kernel,
        stride=stride if stride != 2 else (2, 2, 2),
        padding=((padding, padding),) * 3,
    )
    check(case, case.operands(torch.float16, memory_format))


def test_a_transposed_layer_adds_its_bias_to_every_phase(force):
    force(phases=True)
    case = Transposed(
        (1, 5, 2, 3, 3), 5, (1, 3, 3), stride=(2, 2, 2), dilation=(1, 2, 1), output_padding=(1, 0, 1)
    )
    check(case, case.operands(torch.float64))


def test_a_strided_input_gradient_is_one_launch_that_multiplies_no_zeros(force):
    force(phases=True)
    compiled = compile_passes(Case((1, 16, 4, 4, 4), 16, (3, 3, 1), stride=(2, 2, 2)), torch.float16, "sm_90")
    dots = [
        kernel.asm["ttir"].count("tt.dot ") for kernel in compiled if kernel.name == "implicit_gemm_kernel"
    ]
    assert dots == [1, 9]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("channels", "size", "kernel", "stride"),
    [
        (128, (1, 1, 2**16), (1, 1, 15), (1, 1, 2)),
        (128, (1, 1, 2**16), (1, 1, 4), (1, 1, 2)),
        (64, (256, 1, 256), (5, 1, 5), (2, 1, 2)),
        (128, (128, 1, 128), (4, 1, 4), (2, 1, 2)),
        (128, (128, 1, 128), (3, 1, 3), (1, 1, 1)),
        (64, (16, 64, 64), (3, 3, 3), (2, 1, 1)),
    ],
    ids=str,
)
def test_other_layers_defaults_fit_hopper(channels, size, kernel, stride):
    case = Case((4, channels, *size), channels, kernel, stride, tuple((taps // 2,) * 2 for taps in kernel))
    compiled = compile_passes(case, torch.float16, "sm_90", torch.channels_last_3d)
    reports = [ptxas_report(one) for one in compiled if "wgmma" in one.asm["ptx"]]
    assert {(one.spilled_bytes, one.serialises_wgmma) for one in reports} == {(0, False)}
