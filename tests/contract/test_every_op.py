"""What every op must do, whatever it computes. Each family's own tests hold its values to the reference."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tests.contract.catalogue import (
    FIRST,
    LAYERS,
    every_family,
    every_op,
    in_stages,
    layer_and_input,
    results_of,
    sample,
)
from tests.harness import (
    DEVICE,
    DTYPES,
    called_ops,
    kernels,
    only_cached_plans,
    poisoned,
    short_id,
    torch_path,
)
from voxkern.ops.op import OPS


def calls_of(layer, input):
    """Each of our ops that a training step calls, with its arguments."""
    calls = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments, keywords=None):
            if op.namespace == "voxkern":
                calls.append((op, arguments))
            return op(*arguments, **keywords or {})

    with Spy():
        results_of(layer, layer, input)
    return calls


def channels_last(input):
    return input.movedim(1, -1).contiguous().movedim(-1, 1)


def test_the_catalogue_reaches_every_op_that_is_declared():
    reached = {op for name in FIRST for op, _ in calls_of(*layer_and_input(name))}
    # Only graph rewrites call the normed ones, which have tests of their own.
    assert reached == {op.overload for name, op in OPS.items() if not name.startswith(("normed", "affine"))}


def opcheck(op, arguments, *checks):
    is_first_order = "norm_backward" in str(op)
    leaves = [
        one.detach().requires_grad_(at == 0 and not is_first_order) if torch.is_tensor(one) else one
        for at, one in enumerate(arguments)
    ]
    assert set(torch.library.opcheck(op, leaves, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize("laid_out", [torch.clone, channels_last], ids=["contiguous", "channels_last"])
@pytest.mark.parametrize(
    ("name", "back_end"), [*((name, torch_path) for name in LAYERS), *((name, kernels) for name in FIRST)]
)
def test_its_schema_and_its_fake_results_are_true(name, back_end, laid_out):
    layer, input = layer_and_input(name, torch.float32)
    with back_end():
        for op, arguments in calls_of(layer, laid_out(input)):
            opcheck(op, arguments, "test_schema", "test_autograd_registration", "test_faketensor")


@in_stages(FIRST, quick=["max_pool3d"])
def test_it_and_its_backward_ops_can_be_traced_with_dynamic_shapes(name):
    with torch_path():
        for op, arguments in calls_of(*layer_and_input(name, torch.float32)):
            opcheck(op, arguments, "test_aot_dispatch_dynamic")


@pytest.mark.versions
@every_op
@pytest.mark.parametrize("dtype", DTYPES, ids=short_id)
def test_results_have_the_operands_dtype_and_an_empty_batch_gives_zero_gradients(name, dtype):
    layer, input = layer_and_input(name, dtype)
    output, *gradients = results_of(layer, layer, input)
    assert [one.dtype for one in (output, *gradients)] == [
        one.dtype for one in (input, input, *layer.parameters())
    ]
    with kernels(), poisoned():
        nothing, _, *zeros = results_of(layer, layer, input[:0])
    assert nothing.shape == output[:0].shape
    assert_close(zeros, [torch.zeros_like(parameter) for parameter in layer.parameters()])


@every_family
def test_the_kernels_take_any_strides_and_a_second_call_reuses_its_plan_with_the_same_bits(name):
    layer, _ = layer_and_input(name)
    first, second = (
        sample(name, size=10).transpose(0, 2).contiguous().transpose(0, 2)[:, :, 1::2] for _ in "12"
    )
    with torch_path():
        expected = results_of(layer, layer, second)
    with kernels(), poisoned():
        recorded = results_of(layer, layer, first)
        with only_cached_plans():
            assert_close(results_of(layer, layer, second), expected)
            assert_close(results_of(layer, layer, first), recorded, rtol=0, atol=0)


@every_op
def test_the_output_may_be_changed_in_place(name):
    layer, input = layer_and_input(name)
    doubled = (lambda x: layer(x).mul_(2), lambda x: layer(x) * 2)
    assert_close(*(results_of(run, layer, input) for run in doubled))


@every_op
def test_a_call_on_bad_input_names_it_and_launches_nothing(name):
    layer, input = layer_and_input(name)

    def call():
        with pytest.raises((ValueError, TypeError), match=r"(input|signals) must be"):
            layer(input.long())

    assert not [called for called in called_ops(call) if called.startswith("voxkern::")]


@every_family
@pytest.mark.skipif(DEVICE != "cuda", reason="CUDA graphs need a GPU")
def test_cuda_graph_capture(name):
    (layer, input), graph = layer_and_input(name, torch.float32), torch.cuda.CUDAGraph()
    with kernels():
        results_of(layer, layer, input)  # compiles
        with torch.cuda.graph(graph):
            results = results_of(layer, layer, input)
        input.normal_().mul_(300)  # the SimNets layers take their exact form in the replay
        graph.replay()
        assert_close(results, results_of(layer, layer, input), rtol=0, atol=0)
