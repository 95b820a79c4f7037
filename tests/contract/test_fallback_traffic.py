"""What the torch fallback of a GPU reads and writes, beside torch's own ops, counted on meta tensors."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import voxkern
from tests.harness import DEVICE, Case, called_ops, short_id
from tests.nn import test_patch, test_patch_norms
from tests.norm.harness import native_kernels
from voxkern import _torch
from voxkern.geometry.activation import Activation
from voxkern.portable.norm.moments import channel_moments
from voxkern.runtime import device, dispatch
from voxkern.workloads.conv import LAYOUTS, all_passes
from voxkern.workloads.interpolate import InterpolationLayer
from voxkern.workloads.norm import NormLayer
from voxkern.workloads.pool import PoolLayer

pytestmark = pytest.mark.versions

SHAPE = (2, 32, 64, 64, 64)
V100 = device.Gpu("Tesla V100", "sm_70", 80, 96 * 1024)
layouts = pytest.mark.parametrize("layout", LAYOUTS)


class Traffic(TorchDispatchMode):
    """Counts the bytes of each op's operands and results, and what a norm's kernels must read twice."""

    def __init__(self):
        super().__init__()
        self.bytes, self.ops = 0, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.__name__.split(".")[0]
        if name == "batch_norm_update_stats":  # it has no meta kernel
            result = torch.empty_like(args[1]), torch.empty_like(args[2])
        else:
            result = op(*args, **(kwargs or {}))
        if not (op.is_view or torch.Tag.inplace_view in op.tags or "empty" in name or "unsafe_view" in name):
            skips_dx = name == "native_batch_norm_backward" and not args[-1][0]  # the meta kernel does not
            tensors = tree_leaves((self._reads(name, args), result[1:] if skips_dx else result))
            self.bytes += sum(tensor.nbytes for tensor in tensors if torch.is_tensor(tensor))
            self.ops.add(name)
        return result

    @staticmethod
    def _reads(name, args):
        if name == "native_group_norm" or (name == "native_batch_norm" and args[5]):
            return args, args[0]  # for the statistics, and then for the output
        if name in ("native_group_norm_backward", "native_batch_norm_backward") and args[-1][0]:
            is_training = "group" in name or args[7]
            return args, args[:2] if is_training else args[0]  # for the sums, and then for dx
        return args[1:] if name == "copy_" or name.startswith("new_") else args


def volumes(run, dtype=torch.float16):
    """The traffic of `run`, in tensors of SHAPE. Vectors and tables are lost in the rounding."""
    with native_kernels(), Traffic() as traffic:
        run()
    return round(traffic.bytes / torch.Size(SHAPE).numel() / dtype.itemsize, 1)


def of_passes(passes, dtype=torch.float16):
    return volumes(lambda: [one.run_torch([one], one.new_operands("meta")) for one in passes], dtype)


def of_torch(layer, dtype, layout="contiguous"):
    operands = [
        torch.empty(shape, dtype=dtype, device="meta", memory_format=LAYOUTS[layout] if shape[1:] else None)
        for shape in layer.shapes
    ]
    return volumes(lambda: all_passes(layer.in_torch, operands), dtype)


@layouts
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=short_id)
@pytest.mark.parametrize("op", ["instance_norm", "group_norm", "batch_norm"])
def test_a_norm_moves_what_torchs_does(op, dtype, layout):
    """The baseline is torch at its cheapest. Given channels-last, its instance and group norms also copy."""
    is_last = layout == "channels_last"
    # These sum their channels first, and then take two passes for dx.
    is_split = op != "batch_norm" if is_last else op == "group_norm" and dtype == torch.float16
    for activation, residual in itertools.product(["none", "leaky_relu", "prelu", "silu"], [False, True]):
        layer = NormLayer(op, SHAPE, activation, residual, num_groups=8)
        recomputed = 0 if activation == "none" else 2 + 3 * residual  # torch saves a volume instead
        found = of_passes(layer.passes(dtype, layout, V100), dtype)
        assert found <= of_torch(layer, dtype) + recomputed + 2 * is_split


@layouts
def test_a_norm_in_evaluation_reads_and_writes_one_volume(layout):
    layer = NormLayer("batch_norm", SHAPE, training=False)
    assert of_passes(layer.passes(torch.float16, layout, V100, train=False)) == 2


def test_an_rms_norm_moves_what_torchs_kernels_do():
    def forward(rows, *_):  # off a GPU, torch composes it of other ops
        return rows.clone(), rows.new_empty(*rows.shape[:-1], 1, dtype=torch.float32)

    layer = NormLayer("channel_rms_norm", (2, 512, 16, 32, 32))
    with mock.patch.object(_torch, "rms_norm", forward):
        found = [of_passes([one]) for one in layer.passes(torch.float16, "channels_last", V100)]
    assert found == [2 + 2, 2 + 3 + 1]  # the norm and the bias; 1 / rms again, the gradients and the bias's


@layouts
def test_a_fused_convolution_reads_its_output_once_for_the_moments(layout):
    output = torch.empty(SHAPE, dtype=torch.float16, device="meta", memory_format=LAYOUTS[layout])
    assert volumes(lambda: channel_moments(output)) == 1


@layouts
def test_a_normed_convolution_adds_only_the_norm_and_the_activation(layout):
    forward, _, weight_gradient, *_ = Case(SHAPE, 32, (3, 3, 3)).passes(torch.float16, layout, V100)
    for plain in forward, weight_gradient:
        normed = plain.fused(normed=Activation("leaky_relu", 0.01))
        assert of_passes([normed]) == pytest.approx(of_passes([plain]) + 2 + 2)


@pytest.mark.parametrize(
    ("mode", "dtype"), [("nearest", torch.float16), ("nearest", torch.float32), ("trilinear", torch.float32)]
)
def test_an_interpolation_moves_what_torchs_does(mode, dtype):
    layer = InterpolationLayer(SHAPE, scale_factor=2, mode=mode)
    assert of_passes(layer.passes(dtype, "contiguous", V100), dtype) <= of_torch(layer, dtype)


def test_in_deterministic_mode_a_linear_interpolation_avoids_atomics_and_moves_less_than_torchs():
    layer = InterpolationLayer(SHAPE, scale_factor=2, mode="trilinear")
    passes = layer.passes(torch.float16, "channels_last", V100)
    torch.use_deterministic_algorithms(True)
    try:
        assert of_passes(passes) <= of_torch(layer, torch.float16, "channels_last")
        with Traffic() as traffic:
            passes[1].run_torch(passes[1:], passes[1].new_operands("meta"))
    finally:
        torch.use_deterministic_algorithms(False)
    assert [name for name in traffic.ops if "upsample" in name or "index" in name] == ["index_add_"]


@pytest.mark.parametrize("is_max", [True, False], ids=["max", "avg"])
def test_a_pooling_moves_what_torchs_does_but_for_converting_narrow_winners(is_max):
    layer = PoolLayer(is_max, SHAPE, (2, 2, 2), (2, 2, 2))
    passes, theirs = layer.passes(torch.float16, "contiguous", V100), of_torch(layer, torch.float16)
    # A window has 16 bytes of input, and takes 11 to get a tap number and 33 to undo that. Tables add 0.2.
    assert of_passes(passes) <= theirs + is_max * ((11 + 33) / 16 + 0.2)
    if is_max:
        assert of_passes([replace(one, argmax_dtype=torch.int64) for one in passes]) <= theirs


def test_which_devices_count_as_gpus_without_kernels(monkeypatch):
    monkeypatch.setattr(device, "describe", lambda _: V100)
    monkeypatch.setattr(device, "why_no_kernels", device.why_no_kernels.__wrapped__)  # without its cache
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)

    def answers():
        return [device.is_gpu_without_kernels(torch.device(name)) for name in ("cuda", "mps", "cpu", "meta")]

    assert answers() == [True, True, False, False]
    monkeypatch.setattr(device, "describe", lambda _: replace(V100, arch="sm_80"))
    assert answers() == [False, True, False, False]


@pytest.fixture
def without_kernels(monkeypatch):
    """The tests' device counts as a GPU without kernels."""
    monkeypatch.setattr(device, "is_gpu_without_kernels", _torch.constant_to_dynamo(lambda _: True))
    torch.compiler.reset()


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("network", [test_patch.network, test_patch_norms.network], ids=["windows", "norms"])
def test_on_a_gpu_without_kernels_a_patched_model_runs_torchs_own_methods(network):
    model, input = network(), test_patch.volume()
    ours = test_patch_norms.patched_last(model)
    assert called_ops(lambda: ours(input)) == called_ops(lambda: model(input))
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    assert_close(compiled(input), model(input))
    assert test_patch.ours_in(compiled, input) == []
    too_old = mock.patch.object(device, "why_no_kernels", return_value="it is old")
    with voxkern.backend("triton"), too_old, pytest.raises(RuntimeError, match="required, but it is old"):
        ours(input)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=short_id)
def test_where_torch_always_pools_it_keeps_its_own_indices(dtype, request):
    if dtype == torch.float32:
        request.getfixturevalue("without_kernels")
    input, saved = torch.empty(1, 2, 4, 4, 4, dtype=dtype, device=DEVICE, requires_grad=True), []
    with (
        mock.patch.object(dispatch, "is_surely_torch", return_value=False),  # as on a GPU
        torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one),
    ):
        voxkern.max_pool3d(input, 2)
    assert [one.dtype for one in saved] == [torch.int64]
