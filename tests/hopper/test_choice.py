"""When the Hopper kernels run: only once the tuner has checked them, and never where they cannot."""

import itertools
import json
import logging
import re
import sys
from dataclasses import replace

import pytest
import torch

import voxkern
from tests.compiled.harness import launched_kernels
from tests.emulator import emulate
from tests.harness import Case, assert_accurate, emulated
from tests.hopper.harness import H100, NARROW, PORTABLE_KERNELS, WGRAD, WIDE
from voxkern.geometry.activation import Activation
from voxkern.kernels.conv import sm90
from voxkern.kernels.conv.igemm import ImplicitGemm
from voxkern.kernels.conv.interface import Algorithm
from voxkern.kernels.conv.sm90 import narrow
from voxkern.kernels.conv.sm90.config import NarrowConfig, WgradConfig, WideConfig
from voxkern.runtime import dispatch
from voxkern.testing import _GPUS
from voxkern.tuning import lookup, store, tables
from voxkern.tuning.records import Record, triton_version
from voxkern.workloads import catalogue
from voxkern.workloads.checks import hopper_checks
from voxkern.workloads.conv import ConvLayer

LAYER = Case((1, 16, 2, 3, 5), 16)
CONFIG = NarrowConfig(16, 2, 132)
WORKLOADS = {workload.name: workload for workload in catalogue.built_in()}


def forward_pass(layer=LAYER):
    return layer.passes(torch.float16, "channels_last", H100)[0]


def store_winner(gpu, pass_=None, config=CONFIG, algorithm=NARROW):
    record = Record(
        (pass_ or forward_pass()).key, config, 1.0, 2.0, triton_version(), "", algorithm=algorithm.name
    )
    tables.user_table(gpu).save(gpu, record)
    tables.reload()


def algorithms_of(pass_, gpu=H100):
    return {pass_.algorithm_for(config, gpu) for config in pass_.candidates(gpu)} - {"igemm"}


def convolve_accurately():
    operands = LAYER.operands(torch.float16, torch.channels_last_3d, "cpu")
    with launched_kernels() as launched:
        output = LAYER.in_voxkern(*operands[:3])
    assert_accurate(LAYER, operands, [output, None, None, None])
    return set(launched)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *[
            (name, [{NARROW, WIDE}] * 2 + [{WGRAD}])
            for name in ("nnunet-32", "nnunet-64-32", "odd-size", "coord-32")
        ],
        *[(name, [{WIDE}, {WIDE}, {WGRAD}]) for name in ("nnunet-128", "nnunet-320", "nnunet-flat")],
        *[(name, [(), {WIDE}, ()]) for name in ("nnunet-down", "nnunet-flat-down")],
        *[(name, [{WIDE}]) for name in ("wan-384", "hunyuan-128", "hunyuan-up")],
        *[(name, [(), (), ()]) for name in ("float32-64", "nnunet-stem", "r2plus1d-45")],
    ],
)
def test_they_are_candidates_for_the_models_layers_and_no_default(name, expected):
    for pass_, algorithms in zip(WORKLOADS[name].passes("channels_last", H100), expected, strict=False):
        assert algorithms_of(pass_) == {algorithm.name for algorithm in algorithms}, pass_.name
        assert pass_.algorithm_for(pass_.default_config(H100), H100) == "igemm"
        assert not any(algorithms_of(pass_, gpu) for gpu in _GPUS.values() if gpu != H100)


@pytest.mark.parametrize(
    "pass_",
    [
        forward_pass(replace(LAYER, dilation=(1, 1, 2))),
        forward_pass(replace(LAYER, filters=24)),
        forward_pass(Case((1, 32, 2, 3, 5), 32, groups=2)),
        forward_pass(Case((1, 32, 2, 3, 5), 32)).fused(parts=(24, 8)),
        forward_pass().fused(normed=Activation("relu", 0.0)),
        replace(forward_pass(), channels_last=False),
        forward_pass(Case((2, 16, 1024, 1024, 1024), 16)),
        replace(LAYER, padding_mode="replicate").passes(torch.float16, "channels_last", H100)[1],
    ],
)
def test_other_problems_are_left_to_the_portable_kernels(pass_):
    assert not algorithms_of(pass_)


def test_the_tuner_picks_one_and_a_later_process_runs_it(user_folder, monkeypatch):
    monkeypatch.setattr(ImplicitGemm, "candidates", Algorithm.candidates)  # Fewer kernels to compile.
    monkeypatch.setattr(sm90.Narrow, "candidates", lambda *_: [CONFIG])
    monkeypatch.setattr(sm90.Wide, "candidates", lambda *_: [])

    def clock(run):
        is_torch = run.func.__name__ == "run_torch"
        return (
            1.0
            if not is_torch and run.func.__self__.plan.launches[-1].kernel is narrow.narrow_kernel
            else 2.0
        )

    with emulate(time_us=clock) as target:
        assert convolve_accurately() & PORTABLE_KERNELS
        with voxkern.autotune():
            convolve_accurately()
        tables.reload()
        assert convolve_accurately() == {"pack_filters_kernel", "narrow_kernel"}
    (entry,) = json.loads((user_folder / store.file_name(target.gpu)).read_text())["entries"]
    assert (entry["algorithm"], entry["config"]) == (
        "sm90_narrow",
        {"filters": 16, "rows": 2, "programs": 132},
    )


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"cp\.async\.wait_group 0;", "", "wrong by"),
        (r"(shfl\S+\s+%r\d+, %r\d+), 16,", r"\1, 0,", "disagree"),
    ],
    ids=["sums", "moments"],
)
def test_the_tuner_drops_one_that_is_wrong(pattern, replacement, message, monkeypatch, caplog):
    pass_, readings = forward_pass().fused(gives_moments=True), itertools.count(1000, -1)
    monkeypatch.setattr(type(pass_), "candidates", lambda self, gpu: [self.default_config(gpu), CONFIG])

    def spoil(ptx):
        return re.sub(pattern, replacement, ptx) if "narrow_kernel" in ptx else ptx

    with (
        emulate(rewrite=spoil, time_us=lambda run: next(readings)) as target,
        caplog.at_level(logging.WARNING),
    ):
        assert lookup.tune(pass_, target).algorithm == "igemm"
    assert message in caplog.text


def test_the_interpreter_runs_the_portable_kernels():
    store_winner(H100)
    assert lookup.config_for(forward_pass(), H100) == CONFIG
    with voxkern.testing.interpret():
        gpu = dispatch.current_target().gpu
        assert store.file_name(gpu) == store.file_name(H100)
        assert not algorithms_of(forward_pass(), gpu)
        assert not hopper_checks(gpu)
        convolve_accurately()


def test_if_gluon_fails_to_build_the_portable_kernels_run(monkeypatch):
    def fail(*_, **__):
        raise TypeError("Gluon has changed")

    monkeypatch.setattr(narrow.narrow_kernel, "_do_compile", fail)
    monkeypatch.setattr(narrow.narrow_kernel, "run", fail)
    with emulated() as target:
        store_winner(target.gpu)
        with pytest.warns(
            UserWarning, match="Gluon has changed.*portable kernels replace sm90_narrow"
        ) as caught:
            assert all(convolve_accurately() & PORTABLE_KERNELS for _ in range(2))
        assert len(caught) == 1
        assert algorithms_of(forward_pass(), target.gpu) == {WIDE.name}
        with pytest.raises(RuntimeError, match="cannot run"):  # A check must not pass on other kernels.
            hopper_checks(H100)[0].run(target)


def test_if_gluon_cannot_be_imported_the_portable_kernels_run(monkeypatch):
    monkeypatch.setitem(sys.modules, f"{sm90.__name__}.fprop", None)
    monkeypatch.setattr(sm90, "_can_import_kernels", sm90._can_import_kernels.__wrapped__)
    store_winner(H100)
    assert not algorithms_of(forward_pass())
    assert lookup.config_for(forward_pass(), H100) == forward_pass().default_config(H100)


@pytest.mark.parametrize(
    ("index", "config", "algorithm"),
    [
        (0, NarrowConfig(48, 2, 132), NARROW),
        (0, NarrowConfig(8, 2, 132), NARROW),
        (0, NarrowConfig(32, 2**30, 132), NARROW),
        (0, WideConfig(64, 4, 132, True), WIDE),
        (2, WgradConfig(64, 64, 16, 132, True), WGRAD),
        (2, WgradConfig(48, 32, 16, 132, False), WGRAD),
        (2, WgradConfig(32, 32, 7, 132, False), WGRAD),
    ],
)
def test_an_edited_config_that_cannot_run_the_layer_is_not_used(index, config, algorithm):
    pass_ = WORKLOADS["r3d-64"].passes("channels_last", H100)[index]
    store_winner(H100, pass_, config, algorithm)
    assert lookup.config_for(pass_, H100) == pass_.default_config(H100)


def test_other_fusions_borrow_a_config_only_once_its_algorithm_is_verified(monkeypatch):
    plain = forward_pass(ConvLayer((2, 32, 128, 128, 128), 32))
    fused, normed = plain.fused(residual=True), plain.fused(bias=False, normed=Activation("relu", 0.0))
    store_winner(H100, plain, config := NarrowConfig(32, 3, 132))
    assert lookup.config_for(fused, H100) == fused.default_config(H100)
    assert normed.prologue_wins(H100)
    monkeypatch.setattr(sm90.Narrow, "is_verified", True)
    assert lookup.config_for(fused, H100) == config
    assert not normed.prologue_wins(H100)
