"""With `cudnn.benchmark` on, an untuned pass's first call checks its kernels and times them beside torch."""

import math
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import voxkern
from tests.contract.catalogue import FIRST, layer_and_input, results_of
from tests.contract.test_fallback import our_warnings
from tests.harness import assert_accurate
from tests.tuning.harness import CONFIG, LAYER, forward_pass, record
from voxkern.passes.conv import ConvPass
from voxkern.passes.simnets import PatchPass
from voxkern.portable import conv as torch_path
from voxkern.runtime import device, launch, memory
from voxkern.runtime.compiling import _without_collection
from voxkern.runtime.failures import BuildError
from voxkern.testing._rehearsal import GPU, rehearse
from voxkern.tuning import exactness, lookup, store, tables, trials
from voxkern.tuning.exactness import fill_exact, largest_error
from voxkern.tuning.search import trial
from voxkern.workloads.conv import all_passes

pytestmark = pytest.mark.usefixtures("shipped_folder")


@pytest.fixture(autouse=True)
def _benchmark(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)


def clock_where(torch_us):
    return mock.Mock(side_effect=lambda run: torch_us if run.func.__name__ == "run_torch" else 10.0)


def runs_kernels():
    """Whether a forward call does. Its result is checked."""
    operands = LAYER.operands(torch.float16, device="cpu")
    with mock.patch.object(launch, "start", wraps=launch.start) as start:
        output = LAYER.in_voxkern(*operands[:3])
    assert_accurate(LAYER, operands, [output, None, None, None])
    return start.called


@pytest.mark.parametrize(("torch_us", "kernels_win"), [(5.0, False), (20.0, True)])
def test_a_second_process_takes_the_winner_and_makes_no_trial(torch_us, kernels_win, user_folder):
    with rehearse(clock := clock_where(torch_us)):
        runs_kernels()
        assert [runs_kernels() for _ in range(2)] == [kernels_win] * 2
        tables.reload()
        assert runs_kernels() == kernels_win
    assert clock.call_count == 2
    assert store.files_in(user_folder) == []  # so `autotune` still tunes the pass


def test_a_rank_takes_a_trial_that_another_stored_since_it_started():
    with rehearse(clock := clock_where(20.0)):
        LAYER.in_voxkern(*LAYER.operands(torch.float32, device="cpu")[:3])
        trials.save(replace(record(torch_us=1.0), config=forward_pass().default_config(GPU)), GPU)
        assert not runs_kernels()
    assert clock.call_count == 2


@pytest.mark.parametrize(
    "change",
    [
        mock.patch.object(torch, "__version__", "9.0.0+cu200"),
        mock.patch.object(torch.backends.cudnn, "version", return_value=123),
        mock.patch.object(trials, "triton_version", return_value="9.0.0"),
        mock.patch.object(trials, "source_digest", return_value="another"),
        mock.patch("voxkern.testing._rehearsal.GPU", replace(GPU, name="Another")),
        mock.patch.object(ConvPass, "default_config", return_value=CONFIG),
    ],
    ids=["torch", "cuDNN", "Triton", "voxkern", "GPU", "config"],
)
def test_a_stored_trial_holds_only_for_what_gave_it(change):
    with rehearse(clock_where(5.0)):
        runs_kernels()
    tables.reload()
    with change, rehearse(clock := clock_where(20.0)):
        assert [runs_kernels() for _ in range(2)] == [True] * 2
    assert clock.call_count == 2


def test_a_damaged_file_of_trials_is_replaced():
    trials.path_for(GPU).parent.mkdir(parents=True)
    trials.path_for(GPU).write_text("{")
    with rehearse(clock := clock_where(5.0)):
        runs_kernels()
        tables.reload()
        assert not runs_kernels()
    assert clock.call_count == 2


def test_trials_that_cannot_be_stored_still_count_and_warn_once(user_folder):
    user_folder.write_text("not a folder")
    with rehearse(clock_where(5.0)), our_warnings() as told:
        all_passes(LAYER.in_voxkern, LAYER.operands(torch.float16, device="cpu"))
        assert not runs_kernels()
    assert ["VOXKERN_CACHE_DIR" in message for message in told] == [True]


@pytest.mark.parametrize(
    "other", [{"input": (4, 8, 2, 4, 4)}, {"input": (2, 8, 4, 4, 4)}, {"input": (2, 8, 64, 64, 64)}], ids=str
)
def test_a_measurement_at_another_size_does_not_stand_in_for_a_trial(other):
    tables.user_table(GPU).remember(record(replace(LAYER, **other), torch_us=1.0))
    with rehearse(clock := clock_where(20.0)):
        runs_kernels()
        assert runs_kernels()
    assert clock.call_count == 2


@pytest.fixture
def torch_calls(monkeypatch):
    """The dtype of each convolution in torch, and whether cuDNN would search for it."""
    calls, real = [], torch_path.forward

    def forward(input, *rest):
        calls.append((input.dtype, torch.backends.cudnn.benchmark))
        return real(input, *rest)

    monkeypatch.setattr(torch_path, "forward", forward)
    return calls


def test_cudnn_searches_only_for_the_problem_that_is_timed(torch_calls, monkeypatch):
    monkeypatch.setattr(ConvPass, "candidates", lambda one, gpu: [one.default_config(gpu)])
    with rehearse(clock_where(20.0)) as target:
        runs_kernels()
        assert torch_calls == [(torch.float16, True)]
        torch_calls.clear()
        for dtype in torch.float16, torch.float32:
            lookup.tune(forward_pass(dtype=dtype), target)
    assert torch_calls == [(torch.float32, False), (torch.float32, True)]


def test_float32_decides_if_torchs_own_result_is_off(torch_calls, monkeypatch):
    real = torch_path.forward
    monkeypatch.setattr(torch_path, "forward", lambda x, *rest: real(x, *rest) + (x.dtype == torch.float16))
    with rehearse(clock_where(20.0)), our_warnings() as told:
        runs_kernels()
        assert runs_kernels()
    assert (torch_calls, told) == ([(torch.float16, True), (torch.float32, False)], [])


def test_a_trial_holds_one_copy_of_the_operands_and_two_results(monkeypatch):
    """torch's op is left out, with its workspace, and so are the kernels."""
    one = forward_pass(replace(LAYER, input=(2, 8, 32, 64, 64)), layout="channels_last")
    like, (output,) = one.new_operands("cpu"), one.new_results("cpu")
    monkeypatch.setattr(exactness, "_SLAB_ELEMENTS", output.numel() // 32)
    monkeypatch.setattr(torch_path, "forward", lambda *_: torch.zeros_like(output))
    monkeypatch.setattr(
        ConvPass, "build", lambda _, plan, config, operands, results: plan.call(torch.zero_, results[0])
    )
    with rehearse(lambda run: len(run())) as target:
        peak = memory.peak_bytes(lambda: trial(one, CONFIG, like, target), target.device)
    assert peak <= like[0].nbytes + 2.25 * output.nbytes


def test_a_large_result_is_compared_whole(monkeypatch):
    monkeypatch.setattr(exactness, "_SLAB_ELEMENTS", 8)
    expected = torch.zeros(3, 11, 2)
    for place in range(expected.numel()):
        result = expected.clone()
        result.view(-1)[place] = 5
        assert largest_error(result, expected) == exactness.largest_finite(result) == 5
        result.view(-1)[place] = torch.nan
        assert math.isnan(largest_error(result, expected))


@pytest.mark.parametrize("name", FIRST)
def test_every_family_passes_with_no_other_kernel_and_no_side_effect(name, monkeypatch):
    layer, input = layer_and_input(name, torch.float32, "cpu")
    input = torch.cat([input.flatten()[:1], input.flatten()])[1:].view_as(input)  # it is not aligned

    def step():
        """Its output gradient is expanded. Also gives all that Triton would compile a kernel for."""
        with mock.patch.object(launch, "start", wraps=launch.start) as start:
            output = layer(input.requires_grad_())
            results = output, *torch.autograd.grad(output.sum(), [input, *layer.parameters()])
        return results, {tree_key(call.args[0].__name__, *call.args[2:]) for call in start.call_args_list}

    def tree_key(*values):
        aligned = tree_map_only(torch.Tensor, lambda one: one.data_ptr() % 16 == 0, values)
        return str(aligned)

    state, before = torch.get_rng_state(), input.detach().clone()
    with rehearse(clock := clock_where(20.0)), our_warnings() as told:
        found, tried = step()
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
        expected, needed = step()
    assert (tried, told, clock.called) == (needed, [], name != "add_coords")
    assert_close((found, input, torch.get_rng_state()), (expected, before, state), rtol=0, atol=0)


def test_there_is_none_until_it_is_asked_for_and_safe(monkeypatch):
    obstacles = [
        mock.patch.object(device, "is_capturing", return_value=True),
        mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=True),
        voxkern.backend("triton"),
    ]
    with rehearse(clock := clock_where(5.0)):
        torch.backends.cudnn.benchmark = False
        assert runs_kernels()
        torch.backends.cudnn.benchmark = True
        for obstacle in obstacles:
            with obstacle:
                assert runs_kernels()
        assert not clock.called
        runs_kernels()
        assert not runs_kernels()
        with obstacles[1]:  # the time was that of an algorithm which need not be deterministic
            assert runs_kernels()


def spoil(monkeypatch, kind, name):
    real = kind.build

    def build(one, plan, config, operands, results):
        real(one, plan, config, operands, results)
        if one.name == name:
            plan.call(torch.Tensor.add_, results[0][(0,) * results[0].dim()], 1)

    monkeypatch.setattr(kind, "build", build)


def test_a_wrong_result_goes_to_torch_until_a_tuning_finds_a_right_one(monkeypatch):
    monkeypatch.setattr(ConvPass, "candidates", lambda one, gpu: [one.default_config(gpu)])
    with rehearse(clock_where(20.0)) as target:
        with monkeypatch.context() as patch, our_warnings() as told:
            spoil(patch, ConvPass, "forward")
            runs_kernels()
            assert not runs_kernels()
            patch.setattr(torch.backends.cudnn, "deterministic", True)
            assert not runs_kernels()
        assert ["conv3d.forward" in message and "wrong result" in message for message in told] == [True]
        lookup.tune(forward_pass(), target)
        assert runs_kernels()


@pytest.mark.parametrize("wrong", ["forward", "input_gradient", "parameter_gradient"])
def test_a_simnets_layer_stays_right_whichever_pass_is_wrong(wrong, monkeypatch):
    layer, input = layer_and_input("mex", torch.float32, "cpu")
    expected = results_of(layer, layer, input)
    spoil(monkeypatch, PatchPass, wrong)
    with rehearse(clock_where(20.0)), pytest.warns(UserWarning, match=f"mex.{wrong}.*wrong result"):
        assert_close(
            [results_of(layer, layer, input) for _ in range(2)], [expected] * 2, rtol=1e-4, atol=1e-4
        )


def test_a_tuning_overrules_a_trial_and_needs_none():
    with rehearse(clock := clock_where(5.0)):
        runs_kernels()
        tables.user_table(GPU).remember(record(triton_us=10.0, torch_us=20.0))
        assert runs_kernels()
        tables.reload()
        tables.user_table(GPU).remember(record(triton_us=10.0, torch_us=20.0))
        assert runs_kernels()
    assert clock.call_count == 2


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("full"), RuntimeError("unable to find an engine")])
def test_running_out_of_memory_skips_the_trial_and_not_the_op(error):
    with rehearse(clock := mock.Mock(side_effect=error)):
        assert [runs_kernels() for _ in range(2)] == [True] * 2
    assert clock.call_count == 1


def test_a_kernel_that_faults_in_a_trial_is_not_swallowed():
    fault = RuntimeError("an illegal memory access was encountered")
    with (
        rehearse(mock.Mock(side_effect=fault)),
        mock.patch.object(device, "raise_pending_fault", side_effect=fault),
        pytest.raises(RuntimeError, match="illegal memory access"),
    ):
        runs_kernels()


def test_a_trial_that_cannot_be_built_frees_its_tensors_without_the_collector():
    operands, references = LAYER.operands(torch.float16, device="cpu"), []

    def start(kernel, programs, arguments, constants):
        references.extend(weakref.ref(one) for one in tree_leaves(arguments) if torch.is_tensor(one))
        raise BuildError(RuntimeError("Failed to find C compiler"))

    with rehearse(clock_where(20.0)), mock.patch.object(launch, "start", start), _without_collection():
        with pytest.warns(UserWarning, match="C compiler"):
            LAYER.in_voxkern(*operands[:3])
        del operands
        assert references
        assert [reference() for reference in references] == [None] * len(references)


def test_max_pooling_whose_winners_are_expanded():
    input = torch.randn(1, 2, 4, 4)
    with rehearse(clock := clock_where(20.0)):
        found = torch.func.jacrev(lambda input: voxkern.max_pool2d(input, 2))(input)
    assert_close(found, torch.func.jacrev(lambda input: torch.max_pool2d(input, 2))(input))
    assert clock.call_count == 4


def test_an_expanded_operand_is_never_all_zero_and_its_sum_may_overflow():
    for seed in range(8):
        ones = torch.empty((), dtype=torch.float16).expand(70_000)
        fill_exact([ones], torch.Generator().manual_seed(seed))
        assert ones.float().sum() == 70_000
    assert largest_error(ones.sum(), ones.float().sum()) == 0
    assert largest_error(ones.sum(), ones.float().sum() / 2) == torch.inf
