"""Launch plans: what they allocate and keep, and that a bound one does what an ordinary one does."""

import gc
import threading
import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import triton
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from bench.on_gpu.checks import BOUND_PLANS_STEP
from bench.on_gpu.step import StepFailedError
from tests.compiled.harness import launched_kernels, only_bound_plans
from tests.contract.catalogue import FIRST, every_op, in_stages, layer_and_input, results_of, sample
from tests.emulator import Fault
from tests.harness import Case, assert_accurate, emulated, only_cached_plans, poisoned, python
from voxkern import _torch
from voxkern.ops.op import OPS
from voxkern.runtime import binding, launch, plan_cache
from voxkern.runtime.device import Target
from voxkern.runtime.plan import Plan, map_tensors, tensors_in
from voxkern.runtime.plan_cache import CachedPlan, PlanCache
from voxkern.runtime.settings import Settings, read_settings
from voxkern.testing._rehearsal import GPU

LAYER = Case((1, 8, 2, 2, 4), 8, (2, 1, 2), padding=((1, 0), (0, 0), (0, 1)))


def new_operands(dtype=torch.float16):
    return LAYER.operands(dtype, device="cpu")


def check_forward(operands):
    assert_accurate(LAYER, operands, [LAYER.in_voxkern(*operands[:3]), None, None, None])


def chain(length, add=torch.add):
    """Each step makes a temporary from the one before."""
    plan = Plan([torch.empty(4)])
    (tensor,) = plan.operands
    for _ in range(length):
        plan.call(add, tensor, 1, returns=(tensor := plan.empty_like(tensor)))
    plan.finish(tensor)
    return plan


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_temporary_is_freed_after_its_last_use(is_bound):
    made, alive = [], []

    def add(tensor, number):
        result = tensor + number
        made.append(weakref.ref(result.untyped_storage()))
        alive.append(sum(storage() is not None for storage in made))
        return result

    plan, ones = chain(20, add), torch.ones(4)
    with emulated():
        result = binding.bind(plan, ones.device)(ones) if is_bound else plan.run([ones])
    assert (result.tolist(), len(alive), max(alive)) == ([21] * 4, 20, 2)


def test_torchs_result_is_given_the_planned_layout_or_copied_into_a_buffer_in_use():
    plan = Plan([torch.empty(2, 3), torch.empty(2, 3)])
    source, existing = plan.operands
    transposed = plan.empty_like(torch.empty(3, 2, dtype=torch.float64).T)
    for buffer in transposed, existing:
        plan.call(torch.neg, source, returns=buffer)
    plan.finish(transposed)
    x, y = torch.randn(2, 3), torch.zeros(2, 3)
    result = plan.run([x, y])
    assert (result.stride(), result.dtype) == ((1, 2), torch.float64)
    assert_close((result.float(), y), (-x, -x))


def test_work_that_a_launcher_does_not_declare_is_refused():
    plan = Plan([torch.empty(2, 3)])
    with pytest.raises(RuntimeError, match="not its plan's"):
        plan.call(torch.Tensor.zero_, plan.operands[0].T.contiguous())
    plan.operands[0][0].zero_()
    with pytest.raises(RuntimeError, match="wrote to a meta tensor"):
        plan.finish([])


def test_the_cache_keeps_a_bounded_number_of_steps(monkeypatch):
    monkeypatch.setattr(plan_cache, "_MAX_STEPS", 1000)
    cache = PlanCache()
    for key in range(10):
        cache.add(key, CachedPlan(chain(100), None))
        assert key in cache
        assert len(cache) <= 3


def test_a_cached_plan_keeps_no_operand_and_no_result():
    operands = new_operands()[:3]
    with emulated():
        outputs = [LAYER.in_voxkern(*operands) for _ in range(3)]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (*operands, *outputs)]
    del operands, outputs
    gc.collect()
    assert [storage() for storage in storages] == [None] * 6


@in_stages(FIRST, quick=["conv3d", "group_norm"])
def test_a_bound_plan_gives_the_same_bits_as_the_ordinary_launches(name):
    layer, _ = layer_and_input(name, torch.float32, "cpu")
    first, second = (sample(name, torch.float32, device="cpu")[:, :, 1:] for _ in range(2))
    with emulated(), poisoned():
        expected = results_of(layer, layer, second)
        plan_cache.forget_plans()
        results_of(layer, layer, first)
        with only_bound_plans():
            assert_close(results_of(layer, layer, second), expected, rtol=0, atol=0)


def test_the_emulator_checks_a_bound_plans_bounds():
    operands = new_operands()
    with emulated():
        check_forward(operands)
        with (
            mock.patch.object(binding._Source, "address", return_value="p2 + 16"),
            pytest.raises(Fault, match="outside"),
        ):
            check_forward(operands)


@pytest.mark.versions
def test_launch_hooks_still_see_every_launch_once_a_plan_is_bound():
    with emulated():
        with launched_kernels() as first:
            check_forward(new_operands())
        with only_bound_plans():
            check_forward(new_operands())
        with launched_kernels() as later, only_cached_plans():
            check_forward(new_operands())
    assert later == first != []


@pytest.mark.versions
def test_a_bound_plan_launches_on_the_stream_that_is_current(monkeypatch):
    streams = []
    with emulated():
        driver, current = triton.runtime.driver.active, mock.Mock()
        real_launch = driver.launch
        monkeypatch.setattr(driver, "get_current_stream", current)
        monkeypatch.setattr(
            driver,
            "launch",
            lambda run, arguments: (streams.append(arguments[3]), real_launch(run, arguments)),
        )
        for stream in 11, 12, 13:
            current.return_value = stream
            check_forward(new_operands())
            assert set(streams) == {stream}
            streams.clear()


@pytest.mark.parametrize("change", ["no attribute", "another signature"])
def test_without_tritons_private_launcher_the_ordinary_call_runs(change):
    def start(*arguments, real=launch.start):
        real(*arguments)
        return object() if change == "no attribute" else mock.Mock(run=lambda: None)

    with emulated(), mock.patch.object(launch, "start", side_effect=start) as spy:
        for calls in 1, 2, 3:
            check_forward(new_operands())
            assert spy.call_count % calls == 0 < spy.call_count // calls <= 3


def test_threads_share_a_plan_but_no_buffer():
    """Each thread stops in the middle of the plan until the other has got as far."""
    both, results = threading.Barrier(2, timeout=60), {}

    def add_together(tensor, number):
        both.wait()
        return tensor + number

    with emulated():
        run = binding.bind(chain(3, add_together), torch.device("cpu"))
    threads = [
        threading.Thread(target=lambda start=start: results.update({start: run(torch.full([4], start))}))
        for start in (0.0, 10.0)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {start: result[0].item() for start, result in results.items()} == {0: 3, 10: 13}


def test_an_operand_on_another_device_does_not_find_the_plan():
    """A bound plan would pass its address on unchecked."""
    input, weight = torch.ones(1, 1, 1, 1, 1), torch.ones(1, 1, 1, 1, 1)
    op, settings = OPS["conv3d"], ([1] * 3, [0] * 6, [1] * 3, 1, "zeros", False, "auto")
    op.runner.run((input, weight, None, *settings))
    with only_cached_plans(), pytest.raises(AssertionError, match="a plan was built"):
        op.runner.run((input, weight.to("meta"), None, *settings))


@every_op
def test_on_a_gpu_a_plans_results_are_what_the_fake_op_promised(name):
    """Plans are built on meta tensors, so an op that asked its operands for their device would go wrong."""
    target, checked = Target(GPU, torch.device("cuda:0"), nullcontext, nullcontext, None), []

    def layouts(results):
        return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors_in(results)]

    class Check(_torch.DispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            if op.namespace == "voxkern":
                ours = OPS[op.name().removeprefix("voxkern::")]
                with _torch.unobserved():
                    planned = ours.runner.build(arguments, target, Settings(*read_settings())).plan.results
                    with FakeTensorMode():
                        on_gpu = map_tensors(
                            lambda tensor: torch.empty_strided(
                                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda:0"
                            ),
                            arguments,
                        )
                        assert layouts(planned) == layouts(op(*on_gpu))
                checked.append(op)
            return op(*arguments, **keywords or {})

    layer, input = layer_and_input(name, torch.float32, "cpu")
    with Check():
        results_of(layer, layer, input)
    assert checked


def test_building_plans_imports_no_compiler():
    """Some of torch's ops on meta tensors would, which takes seconds."""
    script = """
import sys, torch, voxkern
from tests.contract.catalogue import LAYERS, layer_and_input, results_of
before = set(sys.modules)
for name in LAYERS:
    layer, input = layer_and_input(name, device="cpu")
    results_of(layer, layer, input)
print([name for name in ("torch._dynamo", "triton") if name in sys.modules and name not in before])
"""
    finished = python("-c", script)
    assert finished.stdout.strip() == "[]", finished.stderr


def test_the_gpu_commands_check_notices_plans_that_are_not_bound():
    with emulated() as target:
        assert BOUND_PLANS_STEP.work(None, target) == "the same bits"
        plan_cache.forget_plans()
        with (
            mock.patch.object(binding, "bind", side_effect=AttributeError),
            pytest.raises(StepFailedError, match="not bound"),
        ):
            BOUND_PLANS_STEP.work(None, target)
