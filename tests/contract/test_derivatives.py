"""Every op's derivatives, of every order and in both modes. One that is not implemented raises."""

import functools
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close

import voxkern
from tests.contract.catalogue import (
    FIRST,
    LAYERS,
    every_family,
    every_op,
    in_stages,
    layer_and_input,
    results_of,
)
from tests.harness import DEVICE, kernels, torch_path
from voxkern.ops.runner import Runner


def as_function(name, device=DEVICE):
    """The layer as a function of its input and its parameters, and those."""
    layer, input = layer_and_input(name, device=device)
    names = [key for key, _ in layer.named_parameters()]

    def run(input, *parameters):
        return torch.func.functional_call(layer, dict(zip(names, parameters, strict=True)), (input,))

    return run, [leaf.detach().requires_grad_() for leaf in (input, *layer.parameters())]


def gradients_of(run):
    return lambda *leaves: torch.autograd.grad(run(*leaves).sin().sum(), leaves, create_graph=True)


@every_op
def test_they_agree_with_finite_differences_to_the_third_order(name):
    run, leaves = as_function(name, "cpu")  # gradcheck refuses the atomics of torch's GPU kernels
    with torch_path():
        assert gradcheck(run, leaves, check_forward_ad=True, fast_mode=True)
        assert gradgradcheck(run, leaves, check_fwd_over_rev=True, fast_mode=True)
        assert gradgradcheck(gradients_of(run), leaves, fast_mode=True)


@every_op
def test_a_vectorised_jacobian_and_its_gradient(name):
    run, leaves = as_function(name)

    def derivatives(vectorize):
        def two_outputs(*leaves):
            return run(*leaves).sin().flatten()[:2] * leaves[0].sum()

        rows = jacobian(two_outputs, tuple(leaves), create_graph=True, vectorize=vectorize)
        penalty = sum(row.square().sum() for row in rows)
        return rows, torch.autograd.grad(penalty, leaves)

    with torch_path():
        assert_close(derivatives(True), derivatives(False))


@pytest.mark.parametrize("name", FIRST)
def test_the_kernels_give_the_same_second_derivatives_and_tangents(name):
    run, leaves = as_function(name)

    def derivatives():
        penalty = sum(gradient.square().sum() for gradient in gradients_of(run)(*leaves))
        tangents = tuple(leaf.detach().cos() for leaf in leaves)
        return torch.autograd.grad(penalty, leaves), torch.func.jvp(run, tuple(leaves), tangents)

    with torch_path():
        expected = derivatives()
    with kernels():
        assert_close(derivatives(), expected)


@pytest.mark.parametrize(
    ("name", "back_end"), [*((name, torch_path) for name in LAYERS), *((name, kernels) for name in FIRST)]
)
def test_each_gradient_alone(name, back_end):
    run, leaves = as_function(name)
    with torch_path():
        expected = gradients_of(run)(*leaves)
    for leaf, gradient in zip(leaves, expected, strict=True):
        with back_end():
            output = run(*(one if one is leaf else one.detach() for one in leaves))
            assert_close(torch.autograd.grad(output.sin().sum(), leaf)[0], gradient)


def loss_of(name):
    """Of two numbers, which scale the input and the parameters."""
    run, leaves = as_function(name)
    input, *parameters = (leaf.detach() for leaf in leaves)
    return lambda scales: run(scales[0] * input, *(scales[1] * one for one in parameters)).sin().sum()


def both(scales):
    return torch.stack([scales, scales.cos()])


# name: (the transform, the same by plain autograd)
TRANSFORMS = {
    "grad of vmap": (
        lambda loss: torch.func.grad(lambda at: torch.vmap(loss)(both(at)).sum()),
        lambda loss, at: jacobian(lambda at: sum(map(loss, both(at))), at),
    ),
    "jacfwd": (torch.func.jacfwd, jacobian),
    "hessian": (torch.func.hessian, hessian),
    "jacrev of jacfwd": (lambda loss: torch.func.jacrev(torch.func.jacfwd(loss)), hessian),
    "jacrev of grad": (lambda loss: torch.func.jacrev(torch.func.grad(loss)), hessian),
}


def assert_transform_is_right(name, transform, wrap):
    loss, at = loss_of(name), torch.tensor([0.7, 1.3], dtype=torch.float64, device=DEVICE)
    transformed, plainly = TRANSFORMS[transform]
    assert_close(wrap(transformed(loss))(at), plainly(loss, at))


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")


@pytest.mark.versions
@every_family
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_function_transforms(name, transform):
    assert_transform_is_right(name, transform, lambda function: function)


@in_stages(FIRST, quick=["conv3d"])
@pytest.mark.parametrize("transform", list(TRANSFORMS)[:3])
def test_function_transforms_compiled(name, transform):
    assert_transform_is_right(name, transform, compiled)


@pytest.mark.versions
@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.hessian])
def test_nested_forward_mode_raises_rather_than_give_zeros(inner, wrap):
    with pytest.raises(RuntimeError, match="cannot nest forward-mode"):
        wrap(torch.func.jacfwd(inner(loss_of("conv1d"))))(torch.ones(2, dtype=torch.float64, device=DEVICE))


def assert_transforms_agree_with_loops(name, wrap):
    layer, input = layer_and_input(name)
    parameters = {key: value.detach() for key, value in layer.named_parameters()}
    inputs = torch.stack([input, input.cos()], 2)
    ensemble = {key: torch.stack([value, value.square()]) for key, value in parameters.items()}

    def run(parameters, input):
        return torch.func.functional_call(layer, parameters, (input,))

    def expected(parameters, input):
        leaves = {key: value.clone().requires_grad_() for key, value in parameters.items()}
        output = run(leaves, input := input.clone().requires_grad_())
        return output, *torch.autograd.grad(output.sin().sum(), [input, *leaves.values()])

    def transformed(parameters, input):
        by_key, by_input = torch.func.grad(lambda *leaves: run(*leaves).sin().sum(), (0, 1))(
            parameters, input
        )
        return run(parameters, input), by_input, *by_key.values()

    assert_close(wrap(transformed)(parameters, input), expected(parameters, input))
    for dims in [(None, 2), (0, None), (0, 2)][: 3 if parameters else 1]:
        found = wrap(torch.vmap(transformed, dims))(
            *(
                one if dim is None else many
                for dim, one, many in zip(dims, (parameters, input), (ensemble, inputs), strict=True)
            )
        )
        for at in range(2):
            own = parameters if dims[0] is None else {key: value[at] for key, value in ensemble.items()}
            assert_close(
                [one[at] for one in found],
                list(expected(own, input if dims[1] is None else inputs[:, :, at])),
            )


@every_op
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_grad_and_vmap(name):
    assert_transforms_agree_with_loops(name, lambda function: function)


@pytest.mark.sweep
@pytest.mark.filterwarnings("error:There is a performance drop")
@every_family
def test_grad_and_vmap_compiled(name):
    torch.compiler.reset()
    assert_transforms_agree_with_loops(
        name, lambda one: torch.compile(one, backend="aot_eager", fullgraph=True, dynamic=False)
    )


@every_family
@pytest.mark.parametrize("count", [3, 0])
def test_vmap_over_inputs_is_one_call_that_can_be_trained_through(name, count):
    layer, input = layer_and_input(name)
    inputs = torch.randn(count, *input.shape, dtype=input.dtype, device=DEVICE)
    with torch.no_grad(), mock.patch.object(Runner, "run", autospec=True, side_effect=Runner.run) as run:
        layer(input)
        calls = run.call_count
        torch.vmap(layer)(inputs)
    assert run.call_count == 2 * calls
    if count:
        expected = results_of(lambda many: torch.stack([layer(one) for one in many]), layer, inputs)
        assert_close(results_of(torch.vmap(layer), layer, inputs), expected)


@pytest.mark.parametrize("samples", [(), (3,)], ids=["shared", "per-sample"])
@pytest.mark.parametrize("dims", [(0, None), (None, 0), (0, 0)], ids=str)
def test_vmap_with_an_extent(samples, dims):
    weight = torch.randn(4, 4, 2, dtype=torch.float64, device=DEVICE)
    many = weight.new_empty(2, 3, 2, 5).normal_(), weight.new_empty(2, *samples, 1, 2).normal_()

    def run(input, extent):
        convolve = functools.partial(voxkern.coord_conv1d, input, radius=True, extent=extent)
        gradient = torch.func.grad(lambda weight: convolve(weight).sin().sum())
        return voxkern.add_coords(input, extent=extent), convolve(weight), gradient(weight)

    found = torch.vmap(run, dims)(
        *(one[0] if dim is None else one for one, dim in zip(many, dims, strict=True))
    )
    for at in range(2):
        own = (one[0 if dim is None else at] for one, dim in zip(many, dims, strict=True))
        assert_close([one[at] for one in found], list(run(*own)))


def test_nested_vmap_and_a_mapped_gradient_of_the_input_alone():
    input, weight = torch.randn(2, 3, 1, 2, 5).double(), torch.randn(4, 2, 2).double()
    ours, theirs = (
        torch.vmap(torch.vmap(torch.func.grad(lambda x, conv=conv: conv(x, weight).sin().sum())))
        for conv in (voxkern.conv1d, torch.conv1d)
    )
    assert_close(ours(input), theirs(input))


def with_dual_tensors(layer, primals, tangents):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(*map(forward_ad.make_dual, primals, tangents)))


@every_op
@pytest.mark.parametrize("jvp", [torch.func.jvp, with_dual_tensors])
def test_forward_mode_is_right(name, jvp):
    layer, input = layer_and_input(name)
    tangent, step = torch.randn_like(input), 1e-7
    expected = (layer(input + step * tangent) - layer(input - step * tangent)) / (2 * step)
    assert_close(jvp(layer, (input,), (tangent,))[1], expected, rtol=1e-6, atol=1e-6)
