"""The norms as a user calls them, beside torch's. `tests/contract` has what they share with every op."""

import functools

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import voxkern
from tests.harness import DEVICE, DTYPES, kernels, short_id, torch_path
from tests.norm.harness import VARIANTS, both_back_ends, every_back_end, operands_of
from voxkern.workloads.conv import LAYOUTS, all_passes
from voxkern.workloads.norm import NormLayer

randn = functools.partial(torch.randn, device=DEVICE)
TRACKING = {"instance_norm": "use_input_stats", "batch_norm": "training"}


@every_back_end
@pytest.mark.parametrize(
    ("name", "size"), [("instance_norm", (5,)), ("batch_norm", ()), ("batch_norm", (2, 3))]
)
def test_running_statistics_are_updated_and_then_used_as_torchs_are(name, size, back_end):
    input, found = randn(3, 4, *size) * 2 + 5, []
    for home in voxkern, functional:
        running = torch.zeros(4, device=DEVICE), torch.ones(4, device=DEVICE)
        with back_end():
            outputs = [
                getattr(home, name)(input, *running, momentum=0.3, **{TRACKING[name]: measures})
                for measures in (True, False)
            ]
        found.append([*outputs, *running])
    assert_close(*found)


@every_back_end
@pytest.mark.parametrize("dtype", DTYPES, ids=short_id)
@pytest.mark.parametrize("name", TRACKING)
def test_running_statistics_follow_torchs_through_a_loud_batch_and_infinity(name, dtype, back_end):
    """float16 cannot hold the loud variance, but can hold a tenth of it. It cannot hold the means' gap."""
    quiet, found = randn(2, 4, 16), []
    loud = quiet * 400 + torch.tensor([0, 0, 0, 6e4], device=DEVICE)[:, None]
    for home in voxkern, functional:
        mean = torch.tensor([0, torch.inf, -torch.inf, -6e4], dtype=dtype, device=DEVICE)
        variance = torch.tensor([1, 1, torch.inf, 1], dtype=dtype, device=DEVICE)
        with back_end():
            for batch in loud, quiet:
                getattr(home, name)(batch.to(dtype), mean, variance, **{TRACKING[name]: True})
        found.append([mean, variance])
    assert found[0][1].isfinite().tolist() == [True, True, False, True]
    assert_close(*found, rtol=16 * torch.finfo(dtype).eps, atol=torch.finfo(dtype).eps * 16)


@every_back_end
def test_infinite_running_statistics_give_torchs_output(back_end):
    running = torch.tensor([[torch.inf, -torch.inf, 0, 1], [1, 1, torch.inf, 2]], device=DEVICE)
    input = randn(2, 4, 3)
    with back_end():
        assert_close(voxkern.batch_norm(input, *running), functional.batch_norm(input, *running))


def test_running_statistics_are_updated_in_a_compiled_graph():
    def step(home, input, mean, variance):
        return home.batch_norm(input, mean, variance, training=True)

    input, ours = randn(3, 4, 5), randn(2, 4).abs()
    theirs = ours.clone()
    with torch_path():
        found = torch.compile(step, backend="aot_eager", fullgraph=True)(
            voxkern, input, *map(torch.detach, ours)
        )
    assert_close([found, ours], [step(functional, input, *theirs), theirs])


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0)])
def test_an_empty_input_leaves_the_running_statistics_alone(shape):
    running = torch.ones(2, 4, device=DEVICE)
    assert voxkern.batch_norm(randn(shape), *running, training=True).shape == shape
    assert running.eq(1).all()


@both_back_ends
def test_under_autocast_half_precision_stays_so_beside_float32_parameters(back_end):
    layer = NormLayer("group_norm", (2, 4, 1, 3, 5), "prelu", True, num_groups=2)
    operands = operands_of(layer, torch.float32)
    for at in 0, 4, 5:
        operands[at] = operands[at].bfloat16()
    operands[4] = operands[4].float()  # the residual
    with back_end(), torch.autocast(DEVICE, torch.bfloat16):
        found = all_passes(layer.in_voxkern, operands)
    assert [one.dtype for one in found] == [torch.bfloat16] * 2 + [torch.float32] * 4
    expected = all_passes(layer.in_torch, [one.float() for one in operands])
    assert_close(found[2:5], expected[2:5], rtol=1e-4, atol=1e-4)
    assert_close(found[0], expected[0].bfloat16())


@pytest.mark.parametrize(("activation", "volumes"), [(None, 1), ("silu", 2)])
def test_only_the_input_is_saved_and_a_residual_if_an_activation_follows(activation, volumes):
    input, residual, saved = randn(2, 4, 9, requires_grad=True), randn(2, 4, 9), []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
        voxkern.instance_norm(input, activation=activation, residual=residual)
    assert [one.data_ptr() for one in saved if one.numel() > 16] == [input.data_ptr(), residual.data_ptr()][
        :volumes
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("op", ["instance_norm", "group_norm", "batch_norm", "channel_rms_norm"])
def test_a_cpu_allocates_no_volume_but_the_results(op, layout, monkeypatch):
    monkeypatch.setattr("voxkern.portable.norm.blocks._ELEMENTS_PER_THREAD", 2**14 // torch.get_num_threads())
    layer = NormLayer(op, (2, 8, 16, 32, 32), "prelu", True)
    operands = operands_of(layer, torch.bfloat16, layout, "cpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        all_passes(layer.in_voxkern, operands)
    sizes = [event.self_cpu_memory_usage for event in run.events()]
    assert [size for size in sizes if size >= operands[0].nbytes] == [operands[0].nbytes] * 3


@pytest.mark.parametrize("mapped", range(5))
@pytest.mark.parametrize("op", ["group_norm", "batch_norm", "channel_rms_norm"])
def test_vmap_of_any_one_operand_and_of_its_gradient(op, mapped):
    layer = NormLayer(op, (2, 4, 1, 1, 3), "prelu", True, num_groups=2)
    *operands, _ = operands_of(layer)
    operands[mapped] = torch.stack([operands[mapped], operands[mapped].cos(), -operands[mapped]], -1)
    dims = tuple(-1 if at == mapped else None for at in range(5))

    def results(op):
        gradients = torch.func.grad(lambda *own: op(*own).sin().sum(), tuple(range(5)))
        return torch.vmap(lambda *own: (op(*own), *gradients(*own)), dims)(*operands)

    assert_close(results(layer.in_voxkern), results(layer.in_reference))


@pytest.mark.parametrize("name", ["batch-of-vectors", "fixed", "rms"])
def test_a_gradient_penalty_on_the_kernels_results(name):
    layer = VARIANTS[name][0]

    def penalty(op):
        *leaves, grad_output = (one.requires_grad_() for one in operands_of(layer))
        first = torch.autograd.grad(op(*leaves).square(), leaves, grad_output, create_graph=True)
        return torch.autograd.grad(sum(one.square().sum() for one in first), leaves)

    with kernels():
        assert_close(penalty(layer.in_voxkern), penalty(layer.in_reference))


X, C = torch.ones(2, 4, 3), torch.ones(4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: voxkern.group_norm(X, 3), "num_groups=3 must divide the input's 4 channels"),
        (lambda: voxkern.group_norm(C, 1), r"input must be \(N, C, \*size\) .* has shape \(4,\)"),
        (
            lambda: voxkern.group_norm(X, 2, C[:3]),
            r"weight must have an entry for each .* 4 channels.* \(3,\)",
        ),
        (lambda: voxkern.group_norm(X, 2, bias=C.double()), "bias .*float64"),
        (lambda: voxkern.group_norm(X, 2, eps=-1), "eps must be at least 0, but got -1"),
        (lambda: voxkern.group_norm(X, 2, residual=X[:1]), r"residual must have .*\(2, 4, 3\).*\(1, 4, 3\)"),
        (lambda: voxkern.group_norm(X, 2, residual=X.half()), "residual .*float16"),
        (
            lambda: voxkern.group_norm(X, 2, activation=torch.nn.PReLU(3)),
            "activation.weight .* or one for all",
        ),
        (lambda: voxkern.instance_norm(X[..., :1]), "more than 1 value per channel"),
        (lambda: voxkern.batch_norm(X[:1, :, 0], None, None, training=True), "more than 1 value per channel"),
        (lambda: voxkern.batch_norm(X, None, None), "running_mean and running_var must be given"),
        (lambda: voxkern.batch_norm(X, C, None, training=True), "running_var must be given"),
        (lambda: voxkern.batch_norm(X, C.clone().requires_grad_(), C), "must not require one"),
    ],
)
def test_an_error_names_the_argument_and_can_be_caught_as_torchs(call, message):
    with pytest.raises(RuntimeError, match=message) as caught:
        call()
    assert isinstance(caught.value, ValueError)
