"""Values under chosen configs: depth loops, split-K, and what each GPU gets for real layers."""

import itertools

import pytest
import torch

import voxkern
from tests.harness import ARCHS, SLOWEST, Case, check, compile_passes, workloads
from voxkern.kernels import split_sum
from voxkern.kernels.conv.config import ConvConfig, WeightGradientConfig
from voxkern.kernels.conv.igemm import heuristic
from voxkern.runtime import dispatch
from voxkern.runtime.plan import Plan
from voxkern.testing import _GPUS
from voxkern.workloads import catalogue
from voxkern.workloads.checks import Check, standard_checks

LAYERS = workloads("narrow", "dense", "stem", "depthwise", "causal")


@pytest.fixture
def force(monkeypatch, shipped_folder):
    def force(config, wgrad_config):
        monkeypatch.setattr(heuristic, "fprop_config", lambda *_: config)
        monkeypatch.setattr(heuristic, "wgrad_config", lambda *_: wgrad_config)

    return force


@pytest.fixture
def force_diagonal(force):
    def force_diagonal(frames, splits=3):
        config = ConvConfig(64, 16, 16, 4, 2, True, frames)
        force(config, WeightGradientConfig(64, 16, 64, 4, 2, True, frames, splits))

    return force_diagonal


@pytest.mark.versions
@pytest.mark.parametrize("taps", [2, 3, 5])
def test_a_depth_loop_has_an_accumulator_per_time_tap(taps, force_diagonal):
    force_diagonal(frames=4)
    case = Case((2, 16, 6, 5, 8), 16, (taps, 2, 1))
    check(case, case.operands(torch.float16))
    compiled = compile_passes(case, torch.float16, "sm_90")
    dots = [kernel.asm["ttir"].count("tt.dot ") for kernel in compiled]
    assert [count for count in dots if count] == [taps] * 3


@pytest.mark.parametrize("frames", [1, 3, 100])
@pytest.mark.parametrize("time_padding", [(0, 0), (2, 0), (1, 4)], ids=str)
def test_depth_loops_of_any_length(frames, time_padding, force_diagonal):
    force_diagonal(frames)
    case = Case((2, 6, 5, 3, 4), 10, (3, 1, 2), padding=(time_padding, (0, 0), (1, 0)), groups=2)
    check(case, case.operands(torch.float64))


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_depth_loops_with_padding_modes(mode, force_diagonal):
    force_diagonal(frames=3)
    case = Case((1, 4, 4, 3, 4), 4, (3, 2, 2), padding=((2, 1), (1, 0), (1, 1)), padding_mode=mode)
    check(case, case.operands(torch.float64, torch.channels_last_3d))


@pytest.mark.parametrize("window", [{"stride": (2, 1, 2)}, {"dilation": (2, 1, 1)}], ids=str)
def test_a_diagonal_config_is_right_for_any_time_axis(window, force_diagonal):
    force_diagonal(frames=2)
    case = Case((1, 4, 7, 3, 4), 4, (3, 1, 2), **window)
    check(case, case.operands(torch.float64))


@pytest.mark.parametrize("splits", [1, 2, 17, 1000])
def test_any_number_of_splits(splits, force_diagonal):
    force_diagonal(frames=1, splits=splits)
    case = Case((1, 3, 10, 9, 8), 4, (2, 1, 1), padding=((0, 0),) * 3)
    check(case, case.operands(torch.float32))


@pytest.mark.parametrize(("elements", "splits"), [(2**10, 1000), (2**20, 16), (2**23 + 1, 1)])
def test_partials_stay_under_their_cap(elements, splits):
    result = torch.empty(elements, 1, 1, dtype=torch.float16)
    partials = split_sum.new_partials(Plan([]), result, 1000)
    assert len(partials) == splits
    assert partials.data_ptr() == result.data_ptr() if splits == 1 else partials.nbytes <= 64 * 2**20


def configs_for(name, arch):
    case, dtype = LAYERS[name]
    return [pass_.default_config(_GPUS[arch]) for pass_ in case.passes(dtype, "contiguous", _GPUS[arch])[:3]]


def layer_runs():
    """Each distinct (layer, tiles) that a GPU gets. The H100's narrow layers stay in the quick tests."""
    seen = set()
    for arch in ["sm_90", *ARCHS]:
        for name in LAYERS:
            tiles = tuple(
                (c.block_m, c.block_n, getattr(c, "block_k", 0), c.diagonal) for c in configs_for(name, arch)
            )
            if (name, tiles) not in seen:
                seen.add((name, tiles))
                quick = arch == "sm_90" and name in workloads("narrow")
                yield pytest.param(name, arch, marks=() if quick else SLOWEST)


@pytest.mark.parametrize(("name", "arch"), list(layer_runs()))
def test_configs_of_real_layers(name, arch, shipped_folder):
    (workload,) = catalogue.select(catalogue.built_in(), [name])
    with voxkern.testing.interpret(arch):
        shares = Check(workload, "contiguous").run(dispatch.current_target())
    assert max(shares.values()) <= 1, shares


@pytest.mark.parametrize("name", workloads("narrow"))
def test_narrow_layers_share_their_loads(name):
    assert all(config.diagonal for config in configs_for(name, "sm_80"))
    *products, gradient = configs_for(name, "sm_90")
    assert all(config.lines > 1 or config.diagonal for config in products)
    assert gradient.diagonal


def test_the_self_check_runs_every_kind_of_config_that_hopper_gets():
    def kinds(passes):
        configs = [(one.name == "weight_gradient", one.default_config(_GPUS["sm_90"])) for one in passes]
        fields = "diagonal", "splits", "lines", "slices", "phases", "shifts_lines", "step_frames"
        return {
            (is_weights, name)
            for is_weights, config in configs
            for name in fields
            if (value := getattr(config, name, False)) is True or value > 1
        }

    checked = (check.workload.passes(check.layout, _GPUS["sm_90"]) for check in standard_checks())
    assert kinds(itertools.chain(*checked)) == {
        *((False, name) for name in ("diagonal", "splits", "lines", "slices", "phases")),
        *((True, name) for name in ("diagonal", "splits", "slices", "shifts_lines", "step_frames")),
    }
