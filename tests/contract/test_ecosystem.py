"""Every op, with each of torch's tools."""

import contextlib
import copy
import io
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils import flop_counter
from torch.utils.checkpoint import CheckpointError, checkpoint
from torch.utils.flop_counter import FlopCounterMode

import voxkern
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
from tests.harness import DEVICE, kernels, torch_path
from voxkern import nn

every_op_slowly = in_stages(LAYERS, quick=["conv1d", "max_pool2d"])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@every_op
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_with_a_gradient_scaler(name, dtype):
    layer, input = layer_and_input(name, torch.float32)
    # The operands start out rounded. Otherwise autocast could move one onto a kink, such as L1's, and the
    # gradient would change by far more than a rounding.
    layer, input = layer.to(dtype).float(), input.to(dtype).float()
    gain = torch.nn.Parameter(torch.ones((), device=DEVICE))
    parameters = [gain, *layer.parameters()]
    expected = torch.autograd.grad(layer(gain * input).square().mean(), parameters)
    optimiser, scaler = torch.optim.SGD(parameters, 0.1), torch.amp.GradScaler(DEVICE, init_scale=64)
    for poison in 1, float("inf"):
        optimiser.zero_grad()
        with torch.autocast(DEVICE, dtype):
            output = layer(gain * input)
        assert (output.dtype == dtype) == all(
            word not in name for word in ("pool", "norm", "add_coords", "interpolate")
        )
        scaler.scale(output.float().square().mean() * poison).backward()
        before = copy.deepcopy(parameters)
        scaler.step(optimiser)
        scaler.update()
        if poison == 1:
            for parameter, exact in zip(parameters, expected, strict=True):
                # Two roundings of the results, and up to three of operands that a layer derives.
                assert (parameter.grad - exact).norm() <= 5 * torch.finfo(dtype).eps * exact.norm()
    assert scaler.get_scale() == 32
    assert_close(parameters, before, rtol=0, atol=0)


@every_op_slowly
def test_one_compiled_graph_serves_every_size(name):
    layer, input = layer_and_input(name)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    counts = []
    for one in input, sample(name, batch=7, size=9):
        assert_close(results_of(compiled, layer, one), results_of(layer, layer, one))
        counts.append(counter.frame_count)  # a float attribute makes the first compile start again
    assert counts[0] == counts[1] > 0


@pytest.mark.sweep
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.parametrize("back_end", [pytest.param(kernels, marks=pytest.mark.exhaustive), torch_path])
def test_inductor_compiles_every_family_in_one_graph_for_every_size(back_end):
    layers = torch.nn.ModuleList(layer_and_input(name, torch.float32)[0] for name in FIRST)

    def model(volume):
        inputs = {2: volume[..., 0], 3: volume}
        return sum(
            layer(inputs[LAYERS[name][0]]).relu_().mean() for name, layer in zip(FIRST, layers, strict=True)
        )

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    # Both are small, since Inductor compiles a mean of more than 4,096 entries again.
    for batch, size, stance in (3, 5, "default"), (2, 7, "fail_on_recompile"):
        volume = sample("conv3d", torch.float32, batch, size).to(memory_format=torch.channels_last_3d)
        with back_end(), torch.compiler.set_stance(stance):
            assert_close(results_of(compiled, layers, volume), results_of(model, layers, volume))


@pytest.mark.versions
def test_a_compiled_function_follows_the_back_end_and_autocast():
    layer, input = layer_and_input("conv3d", torch.float32, "cpu")
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_close(compiled(input), layer(input))
    with voxkern.backend("triton"), pytest.raises(RuntimeError, match="not on a GPU"):
        compiled(input)
    with torch.autocast("cpu", torch.float16):
        assert compiled(input).dtype == torch.float16


@every_family
def test_a_program_that_was_exported_for_inference_can_be_trained(name):
    layer, input = layer_and_input(name)
    with torch.no_grad():
        exported = torch.export.export(layer, (input,)).module()
    assert_close(results_of(exported, exported, input), results_of(layer, layer, input))


@pytest.mark.versions
@every_op_slowly
def test_an_exported_program_trains_and_refuses_tangents(name):
    layer, input = layer_and_input(name)
    sizes = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    exported, other = (
        torch.export.export(layer, (input,), dynamic_shapes=(sizes,)).module(),
        sample(name, batch=4, size=7),
    )
    assert_close(results_of(exported, exported, other), results_of(layer, layer, other))
    if name == "interpolate_argmax":  # Labels have no tangent to lose.
        return
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        exported(forward_ad.make_dual(input, input.cos()))
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(exported, (input,), (input.cos(),))


@every_op
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(name, reentrant):
    layer, input = layer_and_input(name)
    _, *expected = results_of(layer, layer, input)
    checkpoint(layer, input.requires_grad_(), use_reentrant=reentrant).sin().sum().backward()
    assert_close([leaf.grad for leaf in (input, *layer.parameters())], expected)


@every_family
def test_a_checkpoint_that_is_recomputed_on_the_other_back_end_is_right_or_raises(name):
    layer, input = layer_and_input(name)
    _, *expected = results_of(layer, layer, input)
    back_ends = iter([kernels, torch_path])

    def forward(input):
        with next(back_ends)():
            return layer(input)

    loss = checkpoint(forward, input.requires_grad_(), use_reentrant=False).sin().sum()
    try:
        found = torch.autograd.grad(loss, [input, *layer.parameters()])
    except CheckpointError:
        assert name.startswith(("max_pool", "mex", "similarity"))
    else:
        assert_close(list(found), expected)


@pytest.mark.parametrize("name", ["max_pool3d", "mex", "similarity"])
@pytest.mark.parametrize(
    "back_ends", [(kernels, torch_path), (torch_path, kernels)], ids=["kernels", "torch"]
)
def test_an_unchecked_checkpoint_is_right_though_it_is_repeated_on_the_other_back_end(name, back_ends):
    layer, input = layer_and_input(name)
    turns = iter(back_ends)

    def run(input):
        with next(turns)():
            return layer(input)

    found = results_of(
        lambda x: checkpoint(run, x, use_reentrant=False, determinism_check="none"), layer, input
    )
    assert_close(found, results_of(layer, layer, input))


@every_family
@pytest.mark.parametrize("back_end", [kernels, torch_path])
def test_inference_mode(name, back_end):
    layer, input = layer_and_input(name)
    with torch.inference_mode(), back_end():
        outputs = [layer(input.clone()) for _ in range(2)]  # the second replays the first's launches
    assert_close(outputs, [layer(input)] * 2)


@every_op
def test_construction_on_the_meta_device(name):
    layer, input = layer_and_input(name)
    with torch.device("meta"):
        empty = LAYERS[name][1]().double()
    assert empty(input.to("meta")).shape == layer(input).shape
    empty.to_empty(device=DEVICE).load_state_dict(layer.state_dict())
    assert_close(empty(input), layer(input))


@pytest.mark.parametrize(
    ("names", "back_end"), [(list(LAYERS), torch_path), pytest.param(FIRST, kernels, marks=pytest.mark.sweep)]
)
def test_calls_from_several_threads(names, back_end):
    pairs = [layer_and_input(name) for name in names]
    expected = [results_of(layer, layer, input) for layer, input in pairs]
    stand_in = (
        voxkern.testing.interpret if back_end is kernels and DEVICE == "cpu" else contextlib.nullcontext
    )

    def work(start):
        with stand_in():
            order = [*range(start, len(pairs)), *range(start)]
            return {at: results_of(pairs[at][0], *pairs[at]) for at in order}

    with back_end(), ThreadPoolExecutor(3) as pool:
        for found in pool.map(work, [0, 0, 1]):
            assert_close([found[at] for at in range(len(pairs))], expected)


def flops_of(layer, input):
    with FlopCounterMode(display=False) as counter:
        layer(input.requires_grad_()).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_flop_counts_are_torchs(kind, rank):
    ours, theirs = (getattr(at, f"{kind}{rank}d")(2, 4, 3, 2) for at in (nn, torch.nn))
    input = torch.randn(2, 2, *[5] * rank)
    assert flops_of(ours, input) == flops_of(theirs, input) > 0


def test_flop_counts_of_grouped_coordinate_and_causal_convolutions():
    input = torch.randn(1, 2, 4, 3, 3)
    products = 3 * 2 * 4 * (4 * 3 * 3)  # passes, a multiply and an add, filters, positions
    assert flops_of(nn.Conv3d(2, 4, 3, padding=1, groups=2), input) == products * 27
    assert flops_of(nn.CoordConv3d(2, 4, 3, padding=1), input) == products * 2 * 27
    with FlopCounterMode(display=False) as counter:
        nn.CausalConv3d(2, 4, 3, padding=1)(input, input)
    assert counter.get_total_flops() == products // 3 * 2 * 27


@pytest.mark.versions
def test_flops_are_counted_by_a_counter_of_any_age_and_in_an_exported_program():
    layer, input = nn.Conv1d(1, 1, 1), torch.ones(1, 1, 5)
    exported = torch.export.export(layer, (input,)).module()
    with mock.patch.dict(flop_counter.flop_registry):
        flop_counter.flop_registry.pop(torch.ops.voxkern.conv3d, None)  # as in a new process
        for run, counter in [(run, FlopCounterMode(display=False)) for run in (exported, layer)]:
            with torch.inference_mode(), counter:
                run(input)
            assert counter.get_total_flops() == 10


@every_op
@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_a_trace_can_be_saved_and_trained(name):
    layer, input = layer_and_input(name)
    torch.jit.save(torch.jit.trace(layer, input), file := io.BytesIO())
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    assert "voxkern::" not in str(loaded.inlined_graph)
    input = input if name == "coord_conv2d" else input[:2]  # that one builds an extent for its batch
    assert_close(results_of(loaded, loaded, input), results_of(layer, layer, input))


@every_op
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_export_on_torchs_back_end_shows_torchs_own_ops(name, strict):
    layer, input = layer_and_input(name)
    with torch_path():
        program = torch.export.export(layer, (input,), strict=strict).module()
    assert not any("voxkern" in str(node.target) for node in program.graph.nodes)
    assert_close(results_of(program, program, input), results_of(layer, layer, input))


@pytest.mark.versions
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_dynamo_does_not_trace_inside_an_op_that_it_falls_back_on(mode):
    input, calls, counter = torch.randn(1, 2, 3, 3, 3, device=DEVICE), [], CompileCounterWithBackend("eager")

    class Noted(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            calls.append((function, arguments))
            return function(*arguments, **keywords or {})

    @torch.compiler.disable(recursive=False)
    def eagerly(op, arguments):
        return op(*arguments)

    with mode():
        with Noted():
            expected = voxkern.conv3d(input, torch.randn(2, 2, 2, 2, 2, device=DEVICE, requires_grad=True))
        (call,) = [one for one in calls if getattr(one[0], "namespace", None) == "voxkern"]
        torch.compiler.reset()
        found = torch.compile(lambda: eagerly(*call), backend=counter)()
    assert_close(found, expected)
    assert not counter.graphs


@pytest.mark.versions
def test_compiling_on_torchs_back_end_is_not_taken_for_exporting():
    (layer, input), counter = layer_and_input("conv3d"), CompileCounterWithBackend("eager")
    torch.compiler.reset()
    with torch_path():
        torch.compile(layer, backend=counter, fullgraph=True)(input)
    assert any("voxkern" in str(node.target) for node in counter.graphs[0].graph.nodes)
