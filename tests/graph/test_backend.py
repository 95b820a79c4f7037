"""`torch.compile(model, backend="voxkern")` beside torch's other features."""

import copy
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._inductor import compile_fx
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import voxkern
from tests.graph.harness import Rewritten, assert_like_eager, leaves, without_generated_code
from tests.harness import DEVICE, called_ops


class Block(nn.Sequential):
    def forward(self, x):
        """FSDP breaks the graph around a block, and Dynamo compiles no frame of torch's own `forward`."""
        return super().forward(x)


class Net(nn.Module):
    def __init__(self, call=lambda block, x: block(x)):
        super().__init__()
        self.first, self.second = (
            Block(
                nn.Conv3d(count, 4, 3, padding=1), nn.InstanceNorm3d(4, affine=True), nn.LeakyReLU(0.1, True)
            )
            for count in (2, 6)
        )
        self.call = call
        self.to(DEVICE, torch.float64)

    def forward(self, x):
        return self.call(self.second, torch.cat([self.first(x), -x], 1))


SHAPE = (2, 2, 3, 4, 5)
FUSED = {"convolution": 2, "normalisation": 2}


@pytest.mark.sweep
def test_torch_finds_it_by_name_with_no_import():
    script = "import sys, torch; sys.exit('voxkern' not in torch.compiler.list_backends())"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.sweep
def test_inductor_builds_the_rewritten_graph_and_is_given_the_mode_and_the_options():
    model, (x,) = Net(), leaves(SHAPE)
    assert_like_eager(model, x, backend="voxkern")
    with (
        without_generated_code(),
        mock.patch.object(compile_fx, "compile_fx", wraps=compile_fx.compile_fx) as inductor,
    ):
        for settings in {"mode": "max-autotune"}, {"options": {"epilogue-fusion": False}}:
            torch.compiler.reset()
            model.compile(backend="voxkern", **settings)
            assert "voxkern::fused_conv3d" in called_ops(lambda: model(x))
    first, second = filter(None, (call.kwargs.get("config_patches") for call in inductor.call_args_list))
    assert first["max_autotune"]
    assert second["epilogue_fusion"] is False
    assert "max_autotune" not in second


@pytest.mark.versions
def test_a_patched_model_gives_the_same_graph():
    model, stand_in = Net(), Rewritten()
    voxkern.patch(model)
    with without_generated_code(), stand_in.watching():
        assert_like_eager(model, *leaves(SHAPE), backend="voxkern")
    assert stand_in.names == FUSED


@pytest.mark.versions
@pytest.mark.parametrize("failing", ["composites.interpolate", "taps._merged", "layout.is_mostly_weight"])
def test_if_a_rewrite_or_its_trace_fails_inductor_gets_the_graph_unchanged(failing):
    def run(x, w):
        y = checkpoint(F.conv2d, x, w, use_reentrant=False)
        return F.conv2d(F.interpolate(y.relu(), scale_factor=2), w, padding=1)

    planted = mock.patch(f"voxkern.graph.{failing}", side_effect=KeyError("planted"))
    operands = leaves((1, 2, 4, 4), (2, 2, 3, 3))
    with without_generated_code(), planted, pytest.warns(match="planted") as warned:
        assert_like_eager(run, *operands, backend="voxkern")
    called = called_ops(lambda: torch.compile(run, backend="voxkern")(*operands))
    assert sum("voxkern" in str(one.message) for one in warned) == 1
    assert not [name for name in called if name.startswith("voxkern::")]


def test_a_failure_of_inductors_own_is_raised_with_no_warning():
    torch.compiler.reset()
    with mock.patch.object(compile_fx, "compile_fx", side_effect=OSError("no compiler")):  # noqa: SIM117
        with pytest.raises(Exception, match="no compiler"):
            torch.compile(Net(), backend="voxkern")(*leaves(SHAPE))


@pytest.mark.versions
def test_a_cache_may_be_compared_with_a_string_in_one_graph():
    def run(x, caches):
        for cache in caches:
            x = x.sin() if cache == "Rep" else x + cache
        return x

    torch.compiler.reset()
    x, cache = leaves(SHAPE, SHAPE)
    compiled = torch.compile(run, backend=Rewritten(), fullgraph=True)
    assert_close(compiled(x, ["Rep", cache]), x.sin() + cache)


@pytest.mark.versions
def test_more_than_eight_graphs_are_compiled_unless_the_user_set_a_limit():
    def graphs():
        torch.compiler.reset()
        compiled = torch.compile(lambda x: x * 2, backend=(backend := Rewritten()), dynamic=False)
        for length in range(10):
            compiled(torch.ones(length))
        return backend.graphs

    assert graphs() == 10
    with torch._dynamo.config.patch(recompile_limit=3):
        assert graphs() == 3


def test_a_users_own_joint_pass_still_runs():
    torch.compiler.reset()
    seen = []
    with without_generated_code():
        torch.compile(Net(), backend="voxkern", options={"joint_custom_post_pass": seen.append})(
            *leaves(SHAPE)
        )
    assert len(seen) == 1


@pytest.mark.sweep
@pytest.mark.parametrize("is_patched", [False, True])
def test_a_meta_tensor_comes_back_with_its_metadata(is_patched):
    torch.compiler.reset()
    model, (x,) = Net(), leaves(SHAPE)
    scan = pytest.importorskip("monai.data").MetaTensor(x.detach(), meta={"patient": 7}).requires_grad_()
    twin = copy.deepcopy(model)
    if is_patched:
        voxkern.patch(twin)
    actual, expected = torch.compile(twin, backend="voxkern")(scan), model(x)
    assert (type(actual), actual.meta["patient"]) == (type(scan), 7)
    for output in actual, expected:
        output.sin().sum().backward()
    assert_close([actual.as_tensor(), torch.as_tensor(scan.grad)], [expected, x.grad])
    assert_close(twin.first[0].weight.grad, model.first[0].weight.grad)


def test_a_hook_sees_eagers_tensor_and_may_replace_it():
    model, seen = Net(), []

    def hook(layer, inputs, output):
        seen.append(output)
        return output.view(2, -1).flip(1).view(output.shape)

    model.first[0].register_forward_hook(hook)
    assert_like_eager(model, *leaves(SHAPE))
    assert_close(*seen, check_stride=True)


def test_a_graph_break():
    def call(block, x):
        y = block[0](x)
        torch._dynamo.graph_break()
        return block[1](y.view(2, 4, -1, 1, 1))

    assert assert_like_eager(Net(call), *leaves(SHAPE)).names["normalisation"] == 2


@pytest.mark.versions
def test_dynamic_shapes_compile_once():
    torch.compiler.reset()
    model, backend = Net(), Rewritten()
    compiled = torch.compile(model, backend=backend, dynamic=True)
    for x, stance in zip(
        leaves((3, 2, 5, 7, 8), (5, 2, 7, 9, 11)), ["default", "fail_on_recompile"], strict=True
    ):
        with torch.compiler.set_stance(stance):
            assert_close(*([y, *torch.autograd.grad(y.square().sum(), x)] for y in (compiled(x), model(x))))
    assert backend.names == FUSED


@pytest.mark.versions
def test_a_checkpointed_block_is_rewritten_too():
    model = Net(lambda block, x: checkpoint(block, x, use_reentrant=False))
    names = assert_like_eager(model, *leaves(SHAPE)).names
    assert (names["normalisation"], names["leaky_relu"]) == (2, 0)


@pytest.mark.parametrize("is_inside", [False, True])
def test_autocast_casts_each_convolution_that_it_would(is_inside):
    def run(x, w):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=True):
            y = F.conv3d(torch.cat([x, x.bfloat16()], 1), w)
        with torch.autocast(DEVICE, enabled=False):
            return y.relu(), F.conv3d(torch.cat([x, y], 1), w)

    x, w = (
        torch.randint(-2, 3, shape, device=DEVICE).float().requires_grad_()
        for shape in (SHAPE, (2, 4, 1, 1, 1))
    )
    with torch.autocast(DEVICE, torch.bfloat16, enabled=not is_inside), torch.no_grad():
        assert "cat" not in assert_like_eager(run, x, w).names


@pytest.fixture
def process_group(tmp_path):
    dist.init_process_group(
        "nccl" if DEVICE == "cuda" else "gloo", f"file://{tmp_path}/store", rank=0, world_size=1
    )
    yield
    dist.destroy_process_group()


def sharded(model):
    for part in model.first, model:
        fully_shard(part, mesh=dist.init_device_mesh(DEVICE, (1,)))
    return model


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize(
    "wrap",
    [lambda model: nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4), sharded],
    ids=["ddp", "fsdp"],
)
def test_data_parallel_wrappers_get_eagers_gradients(wrap, monkeypatch):
    monkeypatch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 64)  # so that DDP cuts the graph
    torch.compiler.reset()
    model, backend, (x,) = Net(), Rewritten(), leaves(SHAPE)
    twin = wrap(copy.deepcopy(model))
    for run in model, torch.compile(twin, backend=backend):
        run(x).sin().sum().backward()
    gradients = [getattr(one.grad, "full_tensor", one.grad.clone)() for one in twin.parameters()]
    assert_close(gradients, [one.grad for one in model.parameters()], check_stride=True)
    assert backend.names["convolution"] == 2
