"""`voxkern.rewrite` of an exported program."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

import voxkern
from tests.graph.harness import Calling, Rewritten, assert_like_eager, leaves, observed, steps_of
from tests.harness import DEVICE, kernels, python


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv3d(2, 4, 3, padding=1), nn.InstanceNorm3d(4, affine=True), nn.LeakyReLU(inplace=True)
        )
        self.up = nn.Sequential(nn.MaxPool3d(1), nn.Conv3d(6, 4, 3, padding=1), nn.BatchNorm3d(4), nn.ReLU())
        self.to(DEVICE, torch.float64).eval()

    def forward(self, x):
        scores = self.up[1:](torch.cat([self.up[0](self.down(x)), x], 1))
        return {"scores": scores, "flat": scores.view(x.shape[0], -1) * 2}


SHAPE = 2, 2, 3, 4, 5


def ops_of(program):
    return [str(node.target) for node in program.graph.nodes if node.op == "call_function"]


def own_ops(program):
    return [name.split(".")[1] for name in ops_of(program) if name.startswith("voxkern.")]


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


@pytest.mark.versions
@pytest.mark.parametrize("is_patched", [False, True])
@torch.no_grad()
def test_it_has_the_fusions_and_survives_saving(is_patched):
    model, (x,) = Net(), leaves(SHAPE)
    expected = model(x)
    if is_patched:
        voxkern.patch(model)
    before = ops_of(program := export(model, (x,)))
    rewritten = reloaded(voxkern.rewrite(reloaded(program)))
    assert own_ops(rewritten) == ["conv3d", "norm", "max_pool", "affine_conv3d"]
    assert not [name for name in ops_of(rewritten) if "relu" in name or "aten.cat" in name]
    assert rewritten.state_dict.keys() == program.state_dict.keys()
    assert ops_of(program) == before
    assert_close(actual := rewritten.module()(x), expected)
    assert steps_of(actual["scores"]) == steps_of(expected["scores"])


@pytest.mark.versions
@torch.no_grad()
def test_it_keeps_dynamic_sizes_and_takes_any_strides():
    model, (x,) = Net(), leaves(SHAPE)
    sizes = {0: Dim("batch", min=1, max=8), 3: Dim.DYNAMIC}
    program = reloaded(voxkern.rewrite(export(model, (x,), dynamic_shapes=[sizes])))
    assert own_ops(program) == ["conv3d", "norm", "max_pool", "affine_conv3d"]
    for x in leaves((1, 2, 3, 2, 5), (5, 2, 3, 9, 5)):
        assert_close(program.module()(x.to(memory_format=torch.channels_last_3d)), model(x))


@torch.no_grad()
def test_it_makes_no_fusion_that_holds_only_at_the_examples_size():
    def run(x, other, w):
        return F.conv3d(torch.cat([other, x], 2), w)

    x, other, w = leaves((1, 2, 3, 2, 2), (1, 2, 2, 2, 2), (2, 2, 3, 1, 1))
    sizes = [({}, {2: Dim("frames", min=1, max=9)}, {})]
    program = voxkern.rewrite(export(Calling(run), (x, other, w), dynamic_shapes=sizes))
    (longer,) = leaves((1, 2, 7, 2, 2))
    assert_close(program.module()(x, longer, w), run(x, longer, w))


@pytest.mark.parametrize("is_training", [False, True])
def test_it_updates_its_buffers_and_has_gradients(is_training):
    model, operands = Net().train(is_training), leaves(SHAPE)
    with kernels():
        module = voxkern.rewrite(export(copy.deepcopy(model), tuple(operands))).module()
        assert_close(observed(module, module, operands), observed(model, model, operands))


def test_a_folded_batch_norm_has_the_gradients_of_its_residual_and_activation():
    def run(x, w, v):
        return F.silu(F.batch_norm(F.conv2d(x, w, v), v.detach(), v.detach().abs(), v, v) + x)

    operands = leaves((2, 2, 3, 3), (2, 2, 1, 1), (2,))
    program = voxkern.rewrite(export(Calling(run), tuple(operands)))
    assert own_ops(program) == ["affine_conv3d"]
    assert_close(observed(program.module(), run, operands), observed(run, run, operands))


def test_a_copy_of_a_buffer_that_is_then_written_is_kept():
    def run(x, state):
        old = state.clone()
        state.add_(1)
        return x * old

    (x,), state = leaves(SHAPE), torch.ones(SHAPE, device=DEVICE)
    output = voxkern.rewrite(export(Calling(run), (x, state.clone()))).module()(x, state)
    assert_close(torch.autograd.grad(output.sum(), x)[0], torch.ones_like(x))


@torch.no_grad()
def test_a_reshape_does_not_depend_on_the_examples_strides():
    def run(x, w):
        return (x.sin().contiguous() * F.conv3d(x, w)).permute(0, 2, 3, 4, 1).reshape(-1, 2) * 2

    x, w = leaves(SHAPE, (2, 2, 1, 1, 1))
    program = voxkern.rewrite(export(Calling(run), (x.to(memory_format=torch.channels_last_3d), w)))
    assert_close(program.module()(x, w), run(x, w))


@torch.no_grad()
def test_it_keeps_autocast_and_a_cache_that_is_written():
    def run(x, cache, w):
        with torch.autocast(DEVICE, torch.bfloat16):
            y = F.conv3d(torch.cat([cache, x], 2), w)
        cache.copy_(x[:, :, -2:])
        return y

    operands = [one.sign().float() for one in leaves((1, 2, 3, 2, 2), (1, 2, 2, 2, 2), (2, 2, 3, 1, 1))]
    program = voxkern.rewrite(export(Calling(run), tuple(copy.deepcopy(operands))))
    assert own_ops(program) == ["continued_conv3d"]
    twins = copy.deepcopy(operands)
    assert_close((program.module()(*twins), twins), (run(*operands), operands))


@torch.no_grad()
def test_a_rewritten_program_can_be_rewritten_or_compiled_again():
    model, (x,) = Net(), leaves(SHAPE)
    program = export(model, (x,))
    for run in program.module(), voxkern.rewrite(voxkern.rewrite(program)).module():
        backend = assert_like_eager(lambda x, run=run: run(x)["scores"], x, backend=Rewritten())
        assert not {"aten.convolution", "cat", "relu"} & set(backend.names)
        assert_close(run(x), model(x))


def test_a_module_is_refused():
    with pytest.raises(TypeError, match=r"ExportedProgram .* but got Net"):
        voxkern.rewrite(Net())


@pytest.mark.sweep
@torch.no_grad()
def test_aotinductor_builds_it(tmp_path):
    model, x = Net().float(), torch.randn(SHAPE, device=DEVICE)
    program = voxkern.rewrite(export(model, (x,)))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "net.pt2"))
    assert_close(torch._inductor.aoti_load_package(path)(x), model(x), rtol=1e-3, atol=1e-3)


@pytest.mark.sweep
def test_the_rewrites_load_no_part_of_inductors_compiler():
    script = """
import sys, torch, voxkern
from torch.fx.experimental.proxy_tensor import make_fx
from voxkern.graph import composites, rewrites
from torch._subclasses.functional_tensor import dispatch_functionalize
F = torch.nn.functional
x, w = torch.randn(1, 2, 4, 4), torch.randn(2, 2, 3, 3)
run = lambda x, w: F.instance_norm(F.conv2d(F.pad(x, (1, 1)), w)).relu_()
with composites.kept_whole(), torch._dispatch.python.enable_python_dispatcher():
    module = make_fx(dispatch_functionalize(run), tracing_mode="fake")(x, w)
rewrites.rewrite_graph(module.graph)
module.recompile()
torch.testing.assert_close(module(x, w), run(x, w), rtol=1e-4, atol=1e-4)
print(module.code.count("ops.voxkern"), "relu(" in module.code, "torch._inductor.compile_fx" in sys.modules)
"""
    assert python("-c", script, check=True).stdout.split() == ["2", "False", "False"]
