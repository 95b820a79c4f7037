"""`crop_extent` where a layer runs later or elsewhere: checkpoints, threads and `DataParallel`'s replicas."""

import asyncio
import contextlib
import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from voxkern import crop_extent
from voxkern.nn import AddCoords, CoordConv2d

pytestmark = pytest.mark.versions

EXTENT, OTHER = torch.tensor([[[0.1, 0.5], [-1.0, 0.0]], [[2.0, 3.0], [0.0, 1.0]]])
both_checkpoints = pytest.mark.parametrize("use_reentrant", [False, True])
eager_and_compiled = pytest.mark.parametrize(
    "backend",
    [None, "aot_eager", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("inductor", "voxkern"))],
)


@pytest.fixture
def model():
    torch.compiler.reset()
    return nn.Sequential(AddCoords(), CoordConv2d(3, 2, 2), nn.Tanh())


@pytest.fixture
def input():
    return torch.randn(2, 1, 4, 5, requires_grad=True)


def explicitly(model, input, extent):
    return model[1](model[0](input, extent), extent).tanh()


def compiled(function, backend):
    return torch.compile(function, backend=backend, fullgraph=True) if backend else function


def in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def assert_gradients(model, input, *extents):
    """The loss was the sum of the model's outputs at each of these extents."""
    leaves = [input, *model.parameters()]
    expected = torch.autograd.grad(sum(explicitly(model, input, extent).sum() for extent in extents), leaves)
    assert_close([leaf.grad for leaf in leaves], list(expected))


@both_checkpoints
@eager_and_compiled
@pytest.mark.parametrize("where", ["after the blocks", "in a later block", "in another thread"])
def test_each_checkpoint_repeats_with_its_own_extent(model, input, use_reentrant, backend, where):
    run = partial(checkpoint, compiled(model, backend), input, use_reentrant=use_reentrant)
    loss = run().sum()
    for extent in EXTENT, OTHER:
        with crop_extent(model, extent):
            loss = loss + run().sum()
    with contextlib.nullcontext() if where == "after the blocks" else crop_extent(model, -EXTENT):
        model(input)
        if where == "in another thread":  # as on a GPU
            in_thread(loss.backward)
        else:
            loss.backward()
    assert_gradients(model, input, None, EXTENT, OTHER)


@both_checkpoints
@pytest.mark.parametrize("backward", [torch.Tensor.backward, partial(in_thread, torch.Tensor.backward)])
def test_backward_inside_the_block(model, input, use_reentrant, backward):
    with crop_extent(model, EXTENT):
        backward(checkpoint(model, input, use_reentrant=use_reentrant).sum())
    assert_gradients(model, input, EXTENT)


@both_checkpoints
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("inner_is_reentrant", [False, True])
def test_blocks_and_checkpoints_inside_a_checkpoint(model, input, use_reentrant, inner_is_reentrant):
    def function(input):
        with crop_extent(model, OTHER), torch.autograd.graph.save_on_cpu():
            first = checkpoint(model, input, use_reentrant=inner_is_reentrant)
        second = checkpoint(model, input, use_reentrant=inner_is_reentrant)
        with crop_extent(model, None):
            return first + second + model(input)

    with crop_extent(model, EXTENT):
        loss = checkpoint(function, input, use_reentrant=use_reentrant).sum()
    loss.backward()
    assert_gradients(model, input, OTHER, EXTENT, None)


@both_checkpoints
def test_a_checkpoint_inside_compiled_code(model, input, use_reentrant):
    run = compiled(lambda input: checkpoint(model, input, use_reentrant=use_reentrant), "aot_eager")
    with crop_extent(model, EXTENT):
        loss = run(input).sum()
    loss.backward()
    assert_gradients(model, input, EXTENT)


@both_checkpoints
def test_a_function_of_the_users_that_repeats_its_forward_pass(model, input, use_reentrant):
    class Repeated(torch.autograd.Function):
        @staticmethod
        def forward(ctx, input):
            ctx.save_for_backward(input)
            return model(input)

        @staticmethod
        def backward(ctx, gradient):
            input = ctx.saved_tensors[0].detach().requires_grad_()
            with torch.enable_grad():
                model(input).backward(gradient)
            return input.grad

    with crop_extent(model, EXTENT):
        loss = checkpoint(Repeated.apply, input, use_reentrant=use_reentrant).sum()
    loss.backward()
    assert_gradients(model, input, EXTENT)


def test_a_reentrant_checkpoint_under_compiled_autograd(model, input):
    with crop_extent(model, EXTENT):
        loss = checkpoint(model, input, use_reentrant=True).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert_gradients(model, input, EXTENT)


def test_a_graph_break_inside_a_block(model, input):
    @torch.compile(backend="aot_eager")
    def predict(input, extent):
        with crop_extent(model, extent):
            first = model(input)
            torch._dynamo.graph_break()
            return first, model(input), in_thread(lambda: model[0]._crop.traced_blocks)

    for extent in EXTENT, OTHER:
        assert_close(predict(input, extent), (*[explicitly(model, input, extent)] * 2, ()))


def test_layers_of_one_shape_share_a_compiled_graph(model, input):
    counter, models = CompileCounterWithBackend("aot_eager"), [model, copy.deepcopy(model)]
    for each, extent in zip(models, (EXTENT, OTHER), strict=True):
        with crop_extent(each, extent):
            assert_close(compiled(each, counter)(input), explicitly(each, input, extent))
    assert counter.frame_count == 1


@both_checkpoints
@pytest.mark.parametrize("checkpoints", ["the replica", "the wrapper"])
def test_data_parallel(model, input, use_reentrant, checkpoints):
    checkpointed = partial(checkpoint, use_reentrant=use_reentrant)

    def data_parallel(input):
        """Does what `DataParallel` does for each GPU. Without one, it would call the model itself."""
        replica = nn.Sequential(*(layer._replicate_for_data_parallel() for layer in model))
        replica[1].weight, replica[1].bias = model[1].weight, model[1].bias
        run = partial(checkpointed, replica) if checkpoints == "the replica" else replica
        return in_thread(torch.set_grad_enabled(torch.is_grad_enabled())(run), input)

    with crop_extent(model, EXTENT):
        output = data_parallel(input) if checkpoints == "the replica" else checkpointed(data_parallel, input)
    with crop_extent(model, OTHER):
        output.sum().backward()
    assert_gradients(model, input, EXTENT)


@both_checkpoints
def test_a_checkpoint_frees_its_extent_with_its_graph(model, input, use_reentrant):
    extent = EXTENT.clone()
    reference = weakref.ref(extent)
    with crop_extent(model, extent):
        checkpoint(model, input, use_reentrant=use_reentrant).sum().backward()
    del extent
    gc.collect()
    assert reference() is None


@both_checkpoints
def test_an_extent_that_changes_before_the_repeat_is_refused(model, input, use_reentrant):
    extent = EXTENT.clone()
    with crop_extent(model, extent):
        loss = checkpoint(model, input, use_reentrant=use_reentrant).sum()
    extent.copy_(OTHER)
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


def test_an_unknown_kind_of_recomputation_is_refused(model, input):
    with crop_extent(model, EXTENT):
        output = model(input)
    output.register_hook(lambda gradient: gradient * model(input))
    with pytest.raises(RuntimeError, match="its extent is unknown"):
        output.sum().backward()


@both_checkpoints
@eager_and_compiled
def test_threads_keep_their_own_extents(model, input, use_reentrant, backend):
    extents, run = (EXTENT, OTHER, None), compiled(model, backend)
    all_are_open, one_at_a_time = threading.Barrier(len(extents), timeout=600), threading.Lock()

    def loss_at(extent):
        with crop_extent(model, extent):
            all_are_open.wait()
            try:
                with one_at_a_time:  # Dynamo's tracing is not thread-safe
                    return checkpoint(run, input, use_reentrant=use_reentrant).sum()
            finally:
                all_are_open.wait()

    with ThreadPoolExecutor(len(extents)) as pool:
        losses = list(pool.map(loss_at, extents))
    assert_close(losses, [explicitly(model, input, extent).sum() for extent in extents])
    sum(losses).backward()
    assert_gradients(model, input, *extents)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_thread_without_a_block_is_refused_while_another_has_one(model, input, backend):
    run, plain = compiled(model, backend), model(input)
    assert_close(run(input), plain)
    with crop_extent(model, EXTENT), pytest.raises(RuntimeError, match="open a block here too"):
        in_thread(run, input)
    with crop_extent(model, None):
        assert_close(in_thread(run, input), plain)


def test_asyncio_tasks_keep_their_own_extents(model, input):
    async def predict(extent):
        with crop_extent(model, extent):
            await asyncio.sleep(0)
            return model(input), await asyncio.to_thread(model, input)

    async def both():
        return await asyncio.gather(predict(EXTENT), predict(OTHER))

    assert_close(asyncio.run(both()), [[explicitly(model, input, extent)] * 2 for extent in (EXTENT, OTHER)])


def test_blocks_may_end_in_any_order(model, input):
    expected = [explicitly(model, input, extent) for extent in (OTHER, None)]
    with contextlib.ExitStack() as first:
        first.enter_context(crop_extent(model, EXTENT))
        with crop_extent(model, OTHER):
            first.close()
            found = model(input)
    assert_close([found, model(input)], expected)


def test_a_copy_of_a_parametrised_layer_has_its_own_extent(model, input):
    weight_norm(model[1])
    plain = model(input)
    with crop_extent(model, EXTENT):
        assert_close(copy.deepcopy(model)(input), plain)
