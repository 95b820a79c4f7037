"""Under "auto", torch runs a pass whose kernel Triton cannot build or load, and the user is told once."""

import contextlib
import gc
import re
import warnings
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
import triton
from torch.testing import assert_close
from triton.backends.nvidia.driver import CudaUtils
from triton.runtime import build

import voxkern
from tests import emulator
from tests.contract.catalogue import FIRST, in_stages, layer_and_input, results_of
from tests.tuning.harness import CONFIG, LAYER, constant_clock
from voxkern.passes.conv import ConvPass
from voxkern.runtime import device
from voxkern.testing import _interpreter
from voxkern.testing._rehearsal import rehearse
from voxkern.tuning import tables

in_the_emulator = pytest.mark.skipif(bool(emulator.why_unavailable()), reason=str(emulator.why_unavailable()))


@contextlib.contextmanager
def our_warnings():
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(warning.message) for warning in caught if str(warning.message).startswith("voxkern")]


@contextlib.contextmanager
def unbuildable(is_broken):
    """In the interpreter. Yields the names of the kernels that were asked for."""
    asked, real = [], _interpreter._launch

    def run(kernel, *arguments, **keywords):
        asked.append(kernel.__name__)
        if is_broken(kernel.__name__):
            raise RuntimeError("PassManager::run failed")
        return real(kernel, *arguments, **keywords)

    with mock.patch.object(_interpreter, "_launch", run), rehearse(constant_clock):
        yield asked


@in_stages(FIRST, quick=["max_pool3d", "mex"])
def test_whichever_kernel_fails_the_results_are_right_and_it_is_not_tried_again(name):
    layer, input = layer_and_input(name, torch.float32, "cpu")
    expected = results_of(layer, layer, input)
    with unbuildable(lambda _: False) as asked:
        results_of(layer, layer, input)
    for broken in dict.fromkeys(asked):
        tables.reload()
        with our_warnings() as told, unbuildable(broken.__eq__) as asked:
            assert_close(results_of(layer, layer, input), expected, rtol=1e-4, atol=1e-4)
            asked.clear()
            assert_close(results_of(layer, layer, input), expected, rtol=1e-4, atol=1e-4)
        assert broken not in asked
        assert ["its compiler failed" in message for message in told] == [True]


def test_the_other_passes_keep_their_kernels():
    layer, input = layer_and_input("conv1d", torch.float32, "cpu")
    with (
        our_warnings() as told,
        unbuildable("weight_gradient_kernel".__eq__),
        mock.patch.object(ConvPass, "in_torch", wraps=ConvPass.in_torch) as in_torch,
    ):
        results_of(layer, layer, input)
    assert [[one.name for one in call.args[0]] for call in in_torch.call_args_list] == [["weight_gradient"]]
    assert "conv3d.weight_gradient" in told[0]


@pytest.mark.parametrize("measuring", ["no", "autotune", "benchmark"])
def test_a_whole_model_gets_one_warning(measuring, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", measuring == "benchmark")
    pairs = [layer_and_input(name, torch.float32, "cpu") for name in FIRST]
    expected = [results_of(layer, layer, input) for layer, input in pairs]
    no_compiler = mock.Mock(side_effect=RuntimeError("Failed to find C compiler."))
    with (
        our_warnings() as told,
        mock.patch.object(_interpreter, "_launch", no_compiler),
        mock.patch("voxkern.testing._compiler._compile", no_compiler),
        rehearse(constant_clock),
        voxkern.autotune() if measuring == "autotune" else contextlib.nullcontext(),
    ):
        assert_close([results_of(layer, layer, input) for layer, input in pairs], expected)
    assert len(told) == 1


@contextlib.contextmanager
def without_a_compiler(monkeypatch, tmp_path, named):
    """Triton builds its launcher's C on the first launch, which the emulator has already made."""
    with emulator.emulate(), triton.knobs.cache.scope(), monkeypatch.context() as patch:
        triton.knobs.cache.dir = str(tmp_path)
        patch.setenv("PATH", "")
        patch.setenv("CC", named) if named else patch.delenv("CC", raising=False)
        patch.setattr(triton.runtime.driver.active, "get_current_device", CudaUtils)
        if hasattr(build, "_find_compiler"):  # Triton 3.9 remembers the one that it found
            patch.setattr(build, "_find_compiler", build._find_compiler.__wrapped__)
        yield


@contextlib.contextmanager
def with_an_unwritable_cache(monkeypatch, tmp_path):
    (tmp_path / "file").touch()  # it stops root too
    with emulator.emulate(shared_memory=99_999), triton.knobs.cache.scope():  # a GPU that has loaded nothing
        triton.knobs.cache.dir = str(tmp_path / "file/cache")
        yield


def with_a_compiler_error(monkeypatch, tmp_path):
    monkeypatch.setattr(ConvPass, "default_config", lambda *_: replace(CONFIG, block_m=48))
    return emulator.emulate()


# name: (a context in which it happens, the cause and the cure, what Triton raises)
CAUSES = {
    "no compiler": (
        lambda *both: without_a_compiler(*both, None),
        "no working C compiler.*Install gcc",
        RuntimeError,
    ),
    "a missing CC": (
        lambda *both: without_a_compiler(*both, "/no/cc"),
        "no working C compiler.*in CC",
        OSError,
    ),
    "a failing CC": (lambda *both: without_a_compiler(*both, "/bin/false"), "C compiler.*headers", Exception),
    "cache": (with_an_unwritable_cache, "cannot use its cache.*TRITON_CACHE_DIR", OSError),
    "driver": (
        lambda *_: emulator.emulate(load_error="device kernel image is invalid"),
        "driver is missing or too old.*image is invalid.*Update the driver",
        RuntimeError,
    ),
    "compiler": (with_a_compiler_error, "its compiler failed.*report", triton.CompilationError),
    "shared memory": (
        lambda *_: emulator.emulate(shared_memory=64),
        "too small.*shared memory.*autotune",
        triton.OutOfResources,
    ),
}


@in_the_emulator
@pytest.mark.versions
@pytest.mark.parametrize("cause", CAUSES)
def test_each_cause_is_named_with_its_cure_and_the_triton_back_end_still_raises(cause, monkeypatch, tmp_path):
    happening, advice, error = CAUSES[cause]
    operands = LAYER.operands(torch.float16, device="cpu")[:3]
    expected = LAYER.in_voxkern(*operands)
    with happening(monkeypatch, tmp_path):
        with our_warnings() as told, voxkern.backend("auto"):
            assert_close([LAYER.in_voxkern(*operands) for _ in range(2)], [expected] * 2)
        with pytest.raises(error) as raised:
            LAYER.in_voxkern(*operands)
    (warning,) = told
    assert re.search(advice, warning)
    assert re.search(advice, raised.value.__notes__[-1])


@in_the_emulator
@pytest.mark.versions
@pytest.mark.parametrize("cause", ["compiler", "cache", "shared memory"])
def test_a_failure_keeps_no_tensor_alive(cause, monkeypatch, tmp_path):
    def call_layer():
        input, *rest = LAYER.operands(torch.float16, device="cpu")[:3]
        LAYER.in_voxkern(input, *rest)
        return weakref.ref(input)

    with CAUSES[cause][0](monkeypatch, tmp_path), our_warnings() as told, voxkern.backend("auto"):
        input = call_layer()
    gc.collect()
    assert len(told) == 1
    assert input() is None


@in_the_emulator
@pytest.mark.versions
def test_a_fault_of_a_running_kernel_is_never_swallowed():
    def misaligned(ptx):
        return re.sub(r"(st\.global\S* \[ %rd\d+ \+) 0", r"\1 1", ptx)

    operands = LAYER.operands(torch.float16, device="cpu")[:3]
    with our_warnings() as told, emulator.emulate(rewrite=misaligned), voxkern.backend("auto"):
        for _ in range(2):
            with pytest.raises(emulator.Fault, match="misaligned"):
                LAYER.in_voxkern(*operands)
    assert not told


def test_an_earlier_fault_that_makes_a_load_fail_is_raised(monkeypatch):
    monkeypatch.setattr(
        device, "raise_pending_fault", mock.Mock(side_effect=RuntimeError("illegal memory access"))
    )
    with (
        our_warnings() as told,
        unbuildable(lambda _: True),
        pytest.raises(RuntimeError, match="illegal memory"),
    ):
        LAYER.in_voxkern(*LAYER.operands(torch.float16, device="cpu")[:3])
    assert not told
