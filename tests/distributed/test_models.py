"""Patched models on a sharded volume, beside stock torch on the whole one."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import voxkern
from bench.autoencoders import AUTOENCODERS
from bench.models import nnunet
from tests.distributed.harness import assert_like_one_process, on_ranks, sharded, whole
from tests.harness import DEVICE, kernels, torch_path, without_float32_casts

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.skipif(DEVICE == "cuda", reason="the processes use gloo and the CPU"),
]


def patched(model, **options):
    voxkern.patch(twin := copy.deepcopy(model), **options)
    return twin


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = AUTOENCODERS["Wan 2.1"].make(is_small=True)
        del self.model.encoder.down_blocks

    def forward(self, latent):
        with sdpa_kernel(SDPBackend.MATH):  # on a CPU, DTensor has no rule for the others' gradients
            return self.model.decode(latent).sample


def models(mesh, back_end):
    is_small = back_end is kernels
    model = nnunet((2, 4) if is_small else (2, 4, 4))
    volume = torch.randn((1, 1, 4, 2, 2) if is_small else (2, 1, 20, 4, 4))
    twin = patched(model, channels_last=mesh.size() == 3)
    assert_like_one_process(model, [volume], [], mesh, [2], twin, back_end)
    model, latent = Decoder(), torch.randn(1, 4, 2, mesh.size(), 1 if is_small else 2)
    with without_float32_casts():
        assert_like_one_process(
            model, [latent], [], mesh, [3], distribute_module(patched(model), mesh), back_end
        )


@pytest.mark.parametrize(
    ("count", "back_end"),
    [
        pytest.param(2, kernels, marks=pytest.mark.exhaustive),
        (3, torch_path),
        pytest.param(4, torch_path, marks=pytest.mark.exhaustive),
    ],
)
def test_a_u_nets_step_and_wans_decoder(count, back_end):
    pytest.importorskip("diffusers")
    on_ranks(count, models, back_end)


def padding(mesh):
    voxkern.patch(nn.Identity())
    for dim, length in (3, 7), (3, 2), (2, 4), (0, 4):
        for sides in (1, 0, 1, 1, 2, 0), (0, 0, 4, 0, 0, 3), (0, 1, -1, 2, 1, -1):
            shape = [3, 2, 4, 3, 2]
            shape[dim] = length
            assert_like_one_process(
                partial(nn.functional.pad, pad=sides), [torch.randn(shape)], [], mesh, [dim]
            )
    volume = torch.randn(1, 2, 6, 3)
    filled = nn.functional.pad(sharded(volume, mesh, [2]), (0, 0, 1, 1), value=3)
    assert_close(whole(filled), nn.functional.pad(volume, (0, 0, 1, 1), value=3))


@pytest.mark.versions
def test_torchs_zero_padding_keeps_a_volume_sharded():
    on_ranks(3, padding)


def data_parallel(_):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("batch", "volume"))
    layers = (
        nn.Conv3d(1, 2, 3, padding=1),
        nn.InstanceNorm3d(2, affine=True, track_running_stats=True),
        nn.ReLU(True),
    )
    model = nn.Sequential(
        *layers, nn.Conv3d(2, 2, 3, padding=1, padding_mode="reflect"), nn.ReLU(True), nn.MaxPool3d(2)
    )
    volumes = torch.randn(2, 1, 7, 4, 4)
    own = sharded(volumes[mesh["batch"].get_local_rank()][None], mesh["volume"], [2])
    twins = [
        (
            nn.parallel.DistributedDataParallel(patched(model), process_group=mesh["batch"].get_group()),
            own,
            1,
        ),
        (fully_shard(patched(model), mesh=mesh["batch"]), own, 1),
        (fully_shard(patched(model), mesh=mesh["batch"]), sharded(volumes, mesh, [0, 2]), 2),
    ]
    (model(volumes).square().sum() / 2).backward()
    for twin, input, samples in twins:
        (twin(input).square().sum() / samples).backward()
        assert_close([whole(one.grad) for one in twin.parameters()], [one.grad for one in model.parameters()])
    assert_close(list(twin.buffers()), list(model.buffers()))


def test_ddp_and_fsdp2_on_a_second_mesh_axis():
    on_ranks(4, data_parallel)
