"""Inductor's code reaches each op's bound plan directly, and all of a graph's kernels compile at once."""

import logging
import os
import sys
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import voxkern
from tests.compiled.harness import only_bound_plans
from tests.harness import emulated, only_cached_plans
from tests.tuning.harness import constant_clock
from voxkern import _inductor
from voxkern.graph.backend import compile_graph
from voxkern.ops.op import Op
from voxkern.ops.runner import Runner
from voxkern.runtime import compiling, launch
from voxkern.runtime.settings import tf32_allowed
from voxkern.testing._rehearsal import rehearse
from voxkern.tuning import lookup

CHANNELS_LAST = torch.channels_last_3d


def layers(x, weight):
    """Only voxkern's ops are left, so Inductor builds no C++."""
    return voxkern.avg_pool3d(voxkern.conv3d(x, weight, padding=(0, 0, 1)), (1, 1, 2))


def new_operands(width=4, offset=0):
    x = torch.randn(offset + 32 * width)[offset:].view(2, 1, 2, width, 8).movedim(4, 1)
    return [x.requires_grad_(), torch.randn(8, 8, 1, 1, 3).to(memory_format=CHANNELS_LAST).requires_grad_()]


def step(function, operands):
    output = function(*operands)
    return output, *torch.autograd.grad(output, operands, output.detach())


@pytest.fixture
def compiled():
    torch.compiler.reset()
    return torch.compile(layers, backend=compile_graph, dynamic=False)


@pytest.mark.versions
@pytest.mark.parametrize("backend", [compile_graph, "inductor"], ids=["voxkern", "inductor"])
def test_a_static_graph_needs_no_dispatcher_no_key_and_no_ordinary_launch(backend):
    torch.compiler.reset()
    compiled = torch.compile(layers, backend=backend, dynamic=False)
    operands = [new_operands() for _ in range(4)]
    expected = step(layers, operands[-1])
    with emulated():
        for earlier in operands[:-1]:
            step(compiled, earlier)
        with (
            only_bound_plans(),
            mock.patch.object(Runner, "run", side_effect=AssertionError("it made a key")),
        ):
            assert_close(step(compiled, operands[-1]), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.versions
def test_each_size_of_a_dynamic_graph_finds_its_own_plan_without_the_dispatcher():
    torch.compiler.reset()
    compiled = torch.compile(layers, backend=compile_graph, dynamic=True)
    operands = [new_operands(width) for width in (6, 10, 6, 10)]
    expected = [step(layers, pair) for pair in operands]
    with voxkern.testing.interpret():
        found = [step(compiled, pair) for pair in operands[:2]]
        with only_cached_plans(), mock.patch.object(Op, "_plain", side_effect=AssertionError("dispatched")):
            found += [step(compiled, pair) for pair in operands[2:]]
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.versions
@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: voxkern.group_norm(x, n),
        lambda x, n: voxkern.avg_pool2d(x, 2, divisor_override=n),
        lambda x, n: voxkern.conv2d(x, x[:, :, :1, :2].detach(), padding=(0, (n, 6 - n))),
    ],
    ids=["groups", "divisor", "padding"],
)
def test_a_symbolic_integer_beside_static_operands_is_no_fixed_site(function):
    """A value has to come twice after the graph has become dynamic, or no site is bound."""
    torch.compiler.reset()
    compiled, x = torch.compile(function), torch.randn(2, 12, 4, 4)
    for n in 2, 3, 3, 3, 4:
        assert_close(compiled(x, n), function(x, n))


def test_inputs_of_varying_size_can_be_resized_to_a_fixed_one():
    """The backward op's operand is static, and only its `input_size` is symbolic."""
    torch.compiler.reset()

    def resize(x):
        return voxkern.interpolate(x, size=(8, 8), mode="bilinear")

    compiled = torch.compile(resize, backend=compile_graph)
    for length in 5, 6, 6, 6, 7:
        x = torch.randn(1, 2, length, length, requires_grad=True)
        assert_close(step(compiled, [x]), step(resize, [x]))


def test_without_inductors_size_asserts_no_site_trusts_the_compiled_layout():
    torch.compiler.reset()
    compiled, operands = torch.compile(layers), new_operands()
    expected = step(layers, operands)
    with voxkern.testing.interpret(), torch._inductor.config.patch(size_asserts=False):
        for _ in range(3):
            step(compiled, operands)
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
            assert_close(step(compiled, operands), expected, rtol=1e-4, atol=1e-4)


def test_a_misaligned_operand_does_not_take_the_sites_plan(compiled):
    """The emulator faults on a vector load that is not aligned."""
    operands = [new_operands(offset=offset) for offset in (0, 0, 0, 1, 1, 0)]
    expected = [step(layers, pair) for pair in operands]
    with emulated():
        assert_close([step(compiled, pair) for pair in operands], expected, rtol=1e-4, atol=1e-4)


def test_settings_that_change_after_binding_take_effect(compiled, monkeypatch, caplog):
    def precisions():
        with mock.patch.object(launch, "start", wraps=launch.start) as start:
            compiled(*new_operands())
        return {call.args[3]["BLOCK"].precision for call in start.call_args_list if "PARTS" in call.args[3]}

    torch_wins = mock.Mock(side_effect=lambda run: 1.0 if run.func.__name__ == "run_torch" else 9.0)
    with rehearse(torch_wins):
        assert precisions() == precisions() == precisions() == {"ieee"}
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
        precisions()  # the trial
        assert precisions() == precisions() == set()
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
        assert precisions() == {"ieee"}
        with tf32_allowed(True):
            assert precisions() == {"tf32"}
        with voxkern.autotune(), mock.patch.object(lookup, "_tune_if_new") as tune:
            precisions()
        assert tune.call_count == 2
        with caplog.at_level(logging.DEBUG, "voxkern"):
            precisions()
        assert "conv3d.forward: triton" in caplog.text


def test_compiled_autograd_traces_an_eager_calls_backward_pass():
    torch.compiler.reset()
    operands = new_operands()
    expected = torch.autograd.grad(layers(*operands).sum(), operands)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        layers(*operands).sum().backward()
    assert_close([operand.grad for operand in operands], list(expected))


@pytest.mark.versions
def test_inductor_need_not_register_an_op_by_itself(compiled, monkeypatch):
    """That is slow in torch 2.11. The op must still get the layout constraint that it would have got."""
    from torch._inductor import lowering

    op, operands = torch.ops.voxkern.conv3d.default, new_operands()
    for table in lowering.lowerings, lowering._maybe_layout_constraints:
        monkeypatch.delitem(table, op, raising=False)
    with torch._inductor.config.patch(implicit_fallbacks=False, force_disable_caches=True):
        assert_close(step(compiled, operands), step(layers, operands))
    assert lowering.maybe_layout_constraints(op) is lowering.constrain_to_fake_tensors


def test_the_profiler_still_sees_the_ops_names(compiled):
    for _ in range(3):
        step(compiled, new_operands())
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        step(compiled, new_operands())
    assert {"voxkern::conv3d", "voxkern::conv3d_backward"} <= {event.name for event in recorded.events()}


@pytest.mark.versions
def test_without_inductors_hook_the_ordinary_call_runs(compiled, monkeypatch):
    import torch._inductor.codegen.wrapper as wrapper

    hooks = sys.modules["torch._inductor.codegen.custom_extern_kernel_codegen"]
    monkeypatch.delattr(hooks, "CUSTOM_EXTERN_KERNEL_CODEGEN")
    monkeypatch.setattr(wrapper, "CUSTOM_EXTERN_KERNEL_CODEGEN", {})
    monkeypatch.setattr(torch.ops.voxkern.conv3d.default, "call_site", None)
    operands = new_operands()
    with torch._inductor.config.patch(force_disable_caches=True):
        assert_close(step(compiled, operands), step(layers, operands))


@pytest.mark.versions
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_forward_and_backward_kernels_compile_in_one_batch(dynamic, monkeypatch):
    batches = []

    def note(launches):
        batches.append({(launch.kernel, repr(launch.constants)) for launch in launches})

    monkeypatch.setattr(compiling, "compile_together", note)
    torch.compiler.reset()
    with rehearse(constant_clock), torch._inductor.config.patch(force_disable_caches=True):
        step(torch.compile(layers, backend=compile_graph, dynamic=dynamic), new_operands(6))
    ahead, *at_first_calls = batches
    assert len(at_first_calls) == 4
    assert ahead == set.union(*at_first_calls)


def test_kernels_compiled_ahead_go_where_inductor_will_look():
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode():
        on_gpu = torch.empty(1, device="cuda:1")
    with mock.patch.dict(os.environ):
        os.environ.pop("TRITON_CACHE_DIR", None)
        inductors = triton_cache_dir(1)
        _inductor.share_triton_cache_with_inductor([3, torch.empty(1)])
        assert "TRITON_CACHE_DIR" not in os.environ
        _inductor.share_triton_cache_with_inductor([3, on_gpu])
        assert os.environ["TRITON_CACHE_DIR"] == inductors
