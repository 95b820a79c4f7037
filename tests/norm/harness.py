"""Norms that between them take every form of the kernels and of the torch fallback."""

import contextlib
from unittest import mock

import pytest
import torch
from torch._decomp import get_decompositions

import voxkern
from tests.harness import DEVICE, kernels, torch_path
from voxkern import _torch
from voxkern.kernels.norm.config import NormConfig
from voxkern.passes.norm import NormPass
from voxkern.portable.norm import batch_norm_kernels, blocks
from voxkern.runtime import plan_cache
from voxkern.workloads.conv import all_passes
from voxkern.workloads.norm import NormLayer

HALF, BRAIN, SINGLE, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
EVEN, ODD = (2, 8, 2, 4, 8), (3, 6, 3, 5, 7)
# name: (layer, dtype, layout)
VARIANTS = {
    "instance": (NormLayer("instance_norm", EVEN, "leaky_relu"), HALF, "channels_last"),
    "instance-odd": (NormLayer("instance_norm", ODD, "prelu", True), SINGLE, "contiguous"),
    "instance-bare": (NormLayer("instance_norm", (1, 1, 3, 9, 16), residual=True), BRAIN, "contiguous"),
    "group": (NormLayer("group_norm", EVEN, "silu", True, num_groups=2), BRAIN, "contiguous"),
    "group-odd": (NormLayer("group_norm", ODD, "gelu"), DOUBLE, "channels_last"),
    "batch": (NormLayer("batch_norm", EVEN, "prelu", num_slopes=8), SINGLE, "channels_last"),
    "batch-odd": (NormLayer("batch_norm", ODD, "relu", True), HALF, "contiguous"),
    "batch-of-vectors": (NormLayer("batch_norm", (19, 72, 1, 1, 1), "gelu_tanh"), SINGLE, "contiguous"),
    "fixed": (NormLayer("batch_norm", ODD, "prelu", True, training=False), HALF, "channels_last"),
    "rms": (NormLayer("channel_rms_norm", ODD, "silu", True), DOUBLE, "contiguous"),
    "rms-last": (NormLayer("channel_rms_norm", (1, 24, 1, 5, 8), "prelu"), BRAIN, "channels_last"),
    "rms-wide": (NormLayer("channel_rms_norm", (1, 1030, 1, 1, 3), "gelu", True), SINGLE, "contiguous"),
}


@contextlib.contextmanager
def small_tiles():
    """The kernels, with several steps to a program, and several programs to a channel."""
    plan_cache.forget_plans()
    with mock.patch.object(NormPass, "default_config", return_value=NormConfig(8, 1, 4)), kernels():
        yield
    plan_cache.forget_plans()


@contextlib.contextmanager
def small_blocks():
    """The torch fallback of a CPU, in several blocks."""
    sizes = {"_ELEMENTS_PER_THREAD": 256 // torch.get_num_threads(), "_GPU_ELEMENTS": 256, "_MIN_ROWS": 3}
    with mock.patch.multiple(blocks, **sizes, _MIN_COLUMNS=16), in_blocks():
        yield


@contextlib.contextmanager
def in_blocks():
    """The torch fallback of a CPU, on any device."""
    with mock.patch.object(batch_norm_kernels, "_DEVICE_TYPES", ()), torch_path():
        yield


@contextlib.contextmanager
def native_kernels(min_sample_elements=1):
    """The torch fallback of a GPU, on any device. Off a GPU, torch's definition stands in for one kernel."""
    settings = {"_DEVICE_TYPES": ("cuda", "cpu", "meta"), "_MIN_SAMPLE_ELEMENTS": min_sample_elements}
    kernel = _torch.rms_norm_backward
    (definition,) = get_decompositions([kernel]).values()

    def rms_norm_backward(gradient, *rest):
        return (definition if gradient.is_cpu else kernel)(gradient, *rest)

    with (
        mock.patch.multiple(batch_norm_kernels, **settings),
        mock.patch.object(_torch, "rms_norm_backward", rms_norm_backward),
        torch_path(),
    ):
        yield


both_back_ends = pytest.mark.parametrize("back_end", [small_tiles, small_blocks])
every_back_end = pytest.mark.parametrize("back_end", [small_tiles, small_blocks, native_kernels])


def operands_of(layer, dtype=DOUBLE, layout="contiguous", device=DEVICE):
    return layer.random_operands(dtype, layout, torch.Generator(device).manual_seed(0))


def compile_passes(layer, dtype, layout, arch="sm_90", train=True):
    memory_format = torch.channels_last_3d if layout == "channels_last" else torch.contiguous_format
    operands = [
        torch.empty(shape, dtype=dtype, memory_format=memory_format if shape[1:] else None)
        for shape in layer.shapes
    ]
    with voxkern.testing.compile_for(arch) as compiled:
        all_passes(layer.in_voxkern, operands) if train else layer.in_voxkern(*operands[:-1])
    return compiled
