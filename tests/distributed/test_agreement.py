"""Whatever the ranks are given, they make the same collective calls: all get the result, or all raise."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import voxkern
from tests.distributed.harness import assert_like_one_process, on_ranks, sharded, whole
from tests.distributed.test_models import patched
from tests.distributed.test_ops import FILTER, OPS, about
from tests.harness import DEVICE

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.versions,
    pytest.mark.skipif(DEVICE == "cuda", reason="the processes use gloo and the CPU"),
]


def each_op():
    """Gives each op's name, its function, its number of volumes and random parameters."""
    for name, (function, *shapes) in OPS.items():
        yield name, function, 1 + name.startswith("two"), [torch.rand(shape) + 0.1 for shape in shapes]


def bad_volumes(mesh):
    """Gives volumes that some rank would take for sound, each with the error that it must raise."""
    rank, volume = mesh.get_local_rank(), torch.randn(2, 2, 10, 4, 4)
    given = {"shape": volume.shape, "stride": volume.stride()}
    for lengths in [4, 3, 3], [9, 1, 0]:
        own = volume.split(lengths, 2)[rank]
        yield DTensor.from_local(own, mesh, [Shard(2)], **given), "unlike torch.chunk"
        yield DTensor.from_local(own, mesh, [Shard(2)]), "the ranks disagree"
    own = volume.chunk(3, 2)[rank]
    yield DTensor.from_local(own[..., rank // 2 :], mesh, [Shard(2)], **given), "unlike torch.chunk"
    yield DTensor.from_local(own, mesh, [Replicate()], **given), "unlike torch.chunk"
    yield DTensor.from_local(volume.split([1, 0, 1])[rank], mesh, [Shard(0)], **given), "unlike torch.chunk"
    yield sharded(volume, mesh, [2]).requires_grad_(rank > 0), "the ranks disagree"
    yield sharded(volume.float() if rank == 2 else volume, mesh, [2]), "the ranks disagree"


def refusals(mesh):
    good = sharded(torch.randn(2, 2, 10, 4, 4), mesh, [2])
    layers = nn.Conv3d(2, 2, 3), nn.BatchNorm3d(2), nn.MaxPool3d(2), nn.Upsample(scale_factor=2)
    for bad, message in bad_volumes(mesh):
        calls = [partial(patched(layer), bad) for layer in layers]
        calls.append(partial(voxkern.causal_conv3d, good, torch.randn(FILTER), cache=bad))
        for _, function, count, parameters in each_op():
            calls.append(partial(function, *[good] * (count - 1), bad, *parameters))
        for call in calls:
            with about(call.func, bad.placements), pytest.raises(NotImplementedError, match=message):
                call()
    assert_close(voxkern.group_norm(good, 1).full_tensor(), voxkern.group_norm(good.full_tensor(), 1))


def test_every_rank_refuses_shards_that_do_not_fit():
    on_ranks(3, refusals)


def refusal_on_a_grid(_):
    mesh, volume = dist.init_device_mesh("cpu", (2, 2)), torch.randn(2, 2, 8, 4, 4)
    own = sharded(volume, mesh, [0, 2]).to_local()[:, :, dist.get_rank() // 3 :]
    bad = DTensor.from_local(own, mesh, [Shard(0), Shard(2)], shape=volume.shape, stride=volume.stride())
    with pytest.raises(NotImplementedError, match=r"unlike torch\.chunk"):
        voxkern.conv3d(bad, torch.randn(FILTER))


def test_one_ranks_bad_shard_is_refused_along_both_mesh_axes():
    on_ranks(4, refusal_on_a_grid)


def first_calls(mesh):
    """The ranks hold 3, 3 and 2 frames, and only the last two exchange any."""
    volume, calls = sharded(torch.randn(1, 1, 8, 3, 3), mesh, [2]), mock.Mock()
    calls.all_reduce.side_effect, calls.exchange.side_effect = dist.all_reduce, dist.batch_isend_irecv
    with mock.patch.multiple(dist, all_reduce=calls.all_reduce, batch_isend_irecv=calls.exchange):
        voxkern.channel_rms_norm(voxkern.max_pool3d(volume, 3))  # an op's output needs no second check
    assert [name for name, *_ in calls.mock_calls] == ["all_reduce"] + ["exchange"] * (dist.get_rank() > 0)
    assert calls.all_reduce.call_args.kwargs["group"] is mesh.get_group()


def test_every_rank_joins_a_collective_before_the_first_exchange():
    """NCCL needs every rank in a `batch_isend_irecv` only if that is the group's first call."""
    on_ranks(3, first_calls)


def backward_passes(mesh):
    wrappers = [partial(checkpoint, use_reentrant=flag) for flag in (False, True)]
    for name, function, count, parameters in each_op():
        for dim, shape in (2, (2, 2, 13, 3, 4)), (3, (2, 2, 3, 4, 4)), (0, (2, 2, 3, 4, 4)):
            leaves = [leaf.requires_grad_() for leaf in (*torch.randn(count, *shape), *parameters)]
            expected = torch.autograd.grad(function(*leaves).sum(), leaves)
            for run in function, *(partial(wrapper, function) for wrapper in wrappers):
                own = [sharded(leaf, mesh, [dim]) for leaf in leaves[:count]] + leaves[count:]
                own = [leaf.detach().requires_grad_() for leaf in own]
                with about(name, dim, run):
                    run(*own).to_local().sum().backward()  # whose gradient has strides of 0
                    assert_close([whole(leaf.grad) for leaf in own], list(expected))
            with about(name, dim), pytest.raises(NotImplementedError, match="first derivatives only"):
                torch.autograd.grad(function(*own).sum(), own, create_graph=True)


def test_checkpoints_and_broadcast_gradients_work_and_second_derivatives_raise():
    on_ranks(3, backward_passes)


def changes_in_place(mesh):
    def gradients(function, volumes, parameters, changed=None):
        """Gives None if autograd refuses the change."""
        leaves = [leaf.detach().requires_grad_() for leaf in (*volumes, *parameters)]
        inputs = [leaf * 2 for leaf in leaves]
        loss = whole(function(*inputs)).sin().sum()
        if changed is not None:
            inputs[changed].mul_(-2)
        try:
            return [whole(gradient) for gradient in torch.autograd.grad(loss, leaves)]
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
        return None

    for name, function, count, parameters in each_op():
        volumes = list(torch.randn(count, 2, 2, 3, 4, 4))
        shards = [sharded(volume, mesh, [3]) for volume in volumes]
        for changed in range(count):
            with about(name, changed):
                if (found := gradients(function, shards, parameters, changed)) is None:
                    assert gradients(function, volumes, parameters, changed) is None
                else:
                    assert_close(found, gradients(function, volumes, parameters))


def test_an_input_that_changes_in_place_gives_the_right_gradients_or_raises_as_in_one_process():
    on_ranks(3, changes_in_place)


class Excited(nn.Module):
    """Squeeze and excitation: its mean leaves each rank a partial sum."""

    def __init__(self):
        super().__init__()
        self.conv, self.gate = nn.Conv3d(2, 2, 3, padding=1), nn.Conv3d(2, 2, 1)

    def forward(self, input):
        features = self.conv(input)
        return features * self.gate(features.mean((2, 3, 4), keepdim=True)).sigmoid()


def strided_chunks(clip, weight):
    """Two of the chunks complete no window."""
    outputs, cache = [], None
    for chunk in clip.split([1, 1, 3, 0, 2], 2):
        output, cache = voxkern.causal_conv3d(
            chunk, weight, None, (2, 1, 1), 1, cache=cache, return_cache=True
        )
        outputs.append(output)
    return torch.cat(outputs, 2)


def unusual_inputs(mesh):
    model, volume = Excited(), torch.randn(2, 2, 6, 4, 4)
    for twin in patched(model), distribute_module(patched(model), mesh):
        assert_like_one_process(model, [volume], [], mesh, [2], twin)
    assert_like_one_process(strided_chunks, [torch.randn(1, 2, 7, 4, 4)], [torch.randn(FILTER)], mesh, [3])
    for name, function, count, parameters in each_op():
        if name != "coordinates":  # its extent is for two samples
            with about(name):
                assert_like_one_process(function, [volume[:0]] * count, parameters, mesh, [2])


def test_partial_sums_empty_chunks_and_empty_batches():
    on_ranks(3, unusual_inputs)


def compiled_calls(mesh):
    model = nn.Sequential(
        voxkern.nn.Conv3d(2, 2, 3, padding=1),
        nn.GroupNorm(1, 2),
        nn.Tanh(),
        nn.Conv3d(2, 2, 3),
        nn.MaxPool3d(2),
    )
    twin = torch.compile(patched(model), backend="aot_eager")
    assert_like_one_process(model, [torch.randn(2, 2, 10, 4, 4)], [], mesh, [2], twin)


def test_a_compiled_model_runs_its_sharded_ops_eagerly():
    on_ranks(3, compiled_calls)
