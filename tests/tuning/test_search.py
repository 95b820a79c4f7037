"""The search and `autotune`, with the real compiler, the interpreter and an injected clock."""

import gc
import logging
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
import triton

import voxkern
from tests.harness import DEVICE, Case, assert_accurate, check, workloads
from tests.tuning.harness import CONFIG, LAYER, forward_pass
from voxkern.kernels.conv.igemm.fprop import implicit_gemm_kernel
from voxkern.passes.conv import ConvPass
from voxkern.runtime import device
from voxkern.testing import _GPUS
from voxkern.testing._rehearsal import GPU, rehearse
from voxkern.tuning import store, tables
from voxkern.tuning.interface import Pass
from voxkern.tuning.search import TuningError, search
from voxkern.workloads import catalogue
from voxkern.workloads.conv import all_passes

pytestmark = pytest.mark.usefixtures("shipped_folder")


def offer(monkeypatch, *configs):
    monkeypatch.setattr(ConvPass, "candidates", lambda *_: list(configs))
    monkeypatch.setattr(ConvPass, "plan", mock.create_autospec(Pass.plan, side_effect=Pass.plan))


@pytest.fixture
def defaults_only(monkeypatch):
    monkeypatch.setattr(ConvPass, "candidates", lambda pass_, gpu: [pass_.default_config(gpu)])


def clock_by_frames(timed):
    """A config takes `frames` microseconds, and torch 5."""

    def clock(run):
        is_torch = run.func.__name__ == "run_torch"
        config = ConvPass.plan.call_args.args[1]  # a config is timed as soon as it is planned
        timed.append("torch" if is_torch else config)
        run()
        return 5.0 if is_torch else float(config.frames)

    return clock


@pytest.mark.versions
@pytest.mark.parametrize(("fastest", "torch_is_faster"), [(4, False), (6, True)])
def test_the_record_keeps_the_best_config_and_both_times(fastest, torch_is_faster, monkeypatch):
    offer(monkeypatch, *(replace(CONFIG, frames=frames) for frames in (9, fastest, 8)))
    with rehearse(clock_by_frames([])) as target:
        found = search(forward_pass(), target)
    assert (found.config.frames, found.triton_us, found.torch_us) == (fastest, fastest, 5)
    assert found.torch_is_faster == torch_is_faster


@pytest.mark.versions
def test_candidates_that_fail_do_not_fit_or_spill_are_dropped(monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "voxkern")
    bad = {
        "does not compile": replace(CONFIG, block_m=48),
        "does not fit": replace(CONFIG, block_k=128, num_stages=12),
        "spills": replace(CONFIG, block_m=256, block_n=32, num_warps=1),
    }
    offer(monkeypatch, CONFIG, *bad.values())
    with rehearse(clock_by_frames(timed := [])) as target:
        search(forward_pass(), target)
    assert timed == [CONFIG, "torch"]
    for reason, config in bad.items():
        assert f"dropped {config}: it {reason}" in caplog.text


@pytest.fixture
def finalisers_that_switch_threads():
    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            time.sleep(1e-5)
            if in_use:
                Garbage()

    in_use, thresholds = True, gc.get_threshold()
    gc.set_threshold(100)
    Garbage()
    yield
    in_use = False
    gc.set_threshold(*thresholds)


@pytest.mark.usefixtures("finalisers_that_switch_threads")
def test_candidates_compile_on_other_threads(monkeypatch):
    monkeypatch.setattr(
        implicit_gemm_kernel, "device_caches", defaultdict(implicit_gemm_kernel.create_binder)
    )
    monkeypatch.setattr(triton.knobs.compilation, "always_compile", True)
    threads = []
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda **_: threads.append(threading.current_thread())
    )
    offer(monkeypatch, *(replace(CONFIG, num_stages=stages) for stages in (5, 6)))
    with rehearse(clock := mock.Mock(return_value=50.0)) as target:
        search(forward_pass(), target)
    assert clock.call_count == 3  # both, and torch
    assert len(threads) >= 2
    assert threading.current_thread() not in threads
    assert gc.isenabled()


@pytest.mark.parametrize("fault", ["writes nothing", "is off by one"])
def test_a_wrong_candidate_cannot_win(fault, monkeypatch):
    wrong, real_build = replace(CONFIG, frames=1), ConvPass.build

    def build(pass_, plan, config, operands, results):
        if config != wrong or fault == "is off by one":
            real_build(pass_, plan, config, operands, results)
        if config == wrong and fault == "is off by one":
            plan.call(torch.Tensor.add_, results[0][-1, -1, -1, -1, -1], 1)

    monkeypatch.setattr(ConvPass, "build", build)
    offer(monkeypatch, CONFIG, wrong)
    with rehearse(clock_by_frames([])) as target:
        assert search(forward_pass(), target).config == CONFIG
        offer(monkeypatch, wrong)
        with pytest.raises(TuningError):
            search(forward_pass(), target)


@pytest.mark.usefixtures("defaults_only")
def test_autotune_tunes_a_model_once_and_disturbs_nothing(user_folder):
    clock = mock.Mock(return_value=50.0)
    operands = LAYER.operands(torch.float16, device="cpu")
    before = [operand.clone() for operand in operands], torch.get_rng_state()
    with rehearse(clock), voxkern.autotune():
        leaves = [leaf.detach().requires_grad_() for leaf in operands[:3]]
        output = LAYER.in_voxkern(*leaves)
        with ThreadPoolExecutor(1) as pool:  # as on a GPU
            gradients = pool.submit(torch.autograd.grad, output, leaves, operands[3]).result()
        assert clock.call_count == 8
        tables.reload()  # a new process
        all_passes(
            LAYER.in_voxkern,
            [operands[0].repeat(5, 1, 1, 1, 1), *operands[1:3], operands[3].repeat(5, 1, 1, 1, 1)],
        )
        assert clock.call_count == 8
        LAYER.in_voxkern(operands[0].repeat(1, 1, 4, 1, 1), *operands[1:3])
        assert clock.call_count == 10
    torch.testing.assert_close((operands, torch.get_rng_state()), before, rtol=0, atol=0)
    assert not torch.backends.cudnn.benchmark
    assert_accurate(LAYER, operands, [output.detach(), *gradients])
    assert len(store.read(user_folder / store.file_name(GPU)).records()[0]) == 5


@pytest.mark.usefixtures("defaults_only")
def test_autotune_under_autocast_inference_mode_and_the_compiler():
    clock = mock.Mock(return_value=50.0)
    operands = LAYER.operands(torch.float32, device="cpu")[:3]
    compiled = torch.compile(lambda *leaves: LAYER.in_voxkern(*leaves), backend="aot_eager", fullgraph=True)
    with rehearse(clock), voxkern.autotune(), torch.inference_mode(), torch.autocast("cpu", torch.float16):
        compiled(*operands)
    assert tables.user_table(GPU).nearest(forward_pass().key)


def test_nothing_is_timed_unasked_in_graph_capture_or_in_the_interpreter(user_folder, monkeypatch):
    clock, operands = mock.Mock(), LAYER.operands(torch.float16, device="cpu")[:3]
    with voxkern.autotune(), voxkern.testing.interpret():
        LAYER.in_voxkern(*operands)
    with rehearse(clock):
        LAYER.in_voxkern(*operands)
        monkeypatch.setattr(device, "is_capturing", lambda _: True)
        with voxkern.autotune():
            LAYER.in_voxkern(*operands)
    clock.assert_not_called()
    assert not user_folder.exists()


@pytest.mark.usefixtures("defaults_only")
def test_an_unwritable_folder_warns_once_and_keeps_the_results_in_memory(user_folder):
    user_folder.write_text("a file is in the way, which stops root too")
    clock, operands = mock.Mock(return_value=50.0), LAYER.operands(torch.float16, device="cpu")
    with rehearse(clock), voxkern.autotune(), pytest.warns(UserWarning, match="cannot be written") as caught:
        results = [all_passes(LAYER.in_voxkern, operands) for _ in range(2)]
    assert [str(user_folder) in str(warning.message) for warning in caught] == [True]
    assert clock.call_count == 8
    assert_accurate(LAYER, operands, results[1])


@pytest.mark.usefixtures("defaults_only")
def test_running_out_of_memory_skips_the_tuning_and_not_the_op():
    clock = mock.Mock(side_effect=torch.OutOfMemoryError("out of memory"))
    operands = LAYER.operands(torch.float16, device="cpu")
    with rehearse(clock), voxkern.autotune(), pytest.warns(UserWarning, match="was not tuned"):
        outputs = [LAYER.in_voxkern(*operands[:3]) for _ in range(2)]
    assert clock.call_count == 1
    assert_accurate(LAYER, operands, [outputs[1], None, None, None])


@pytest.mark.parametrize("arch", _GPUS)
def test_candidates_are_distinct_storable_and_start_with_the_default(arch):
    for workload in catalogue.built_in():
        for pass_ in workload.passes("contiguous", _GPUS[arch]):
            configs = pass_.candidates(_GPUS[arch])
            assert configs[0] == pass_.default_config(_GPUS[arch])
            assert 3 <= len(set(configs)) == len(configs) <= 20
            assert all(type(config).from_json(vars(config)) == config for config in configs)


def test_a_narrow_layer_is_tried_in_both_forms():
    layer, dtype = workloads("nnunet-32")["nnunet-32"]
    for pass_ in layer.passes(dtype, "contiguous", GPU)[:3]:
        assert {config.diagonal for config in pass_.candidates(GPU)} == {False, True}


@pytest.mark.skipif(DEVICE != "cuda", reason="only a GPU can be timed")
def test_autotune_on_the_gpu(user_folder):
    case = Case((2, 16, 8, 16, 16), 16)
    operands = case.operands(torch.float16)
    state = torch.cuda.get_rng_state()
    with voxkern.autotune():
        check(case, operands, lambda: voxkern.backend("auto"))
    (path,) = store.files_in(user_folder)
    assert len(store.read(path).records()[0]) == 4
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.fixture
def without_cuobjdump(monkeypatch):
    tool = type(vars(type(triton.knobs.nvidia))["cuobjdump"])
    find = tool.transform

    def transform(self, path):
        if "cuobjdump" in self.binary:
            raise RuntimeError(f"Cannot find {self.binary}")  # as Triton does
        return find(self, path)

    monkeypatch.setattr(tool, "transform", transform)


@pytest.mark.versions
def test_without_cuobjdump_every_candidate_is_timed_unless_it_might_race(without_cuobjdump, monkeypatch):
    with_wgmma, without = replace(CONFIG, frames=2), replace(CONFIG, block_m=16, frames=3)
    offer(monkeypatch, CONFIG, with_wgmma, without)
    with rehearse(clock_by_frames([])) as target:
        assert search(forward_pass(), target).candidates_us == {CONFIG: 7, without: 3}
