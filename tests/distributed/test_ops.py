"""Every op on a volume that is sharded over 2, 3 and 4 processes, beside the whole volume."""

import contextlib
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import voxkern
from tests.distributed.harness import assert_like_one_process, observed, on_ranks, sharded
from tests.harness import DEVICE, kernels, torch_path
from voxkern._errors import ArgumentError
from voxkern.ops import fused
from voxkern.portable import interpolate as portable_interpolate

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="the processes use gloo and the CPU")

FILTER, VECTOR, TEMPLATES = (2, 2, 3, 2, 3), (2,), (4, 2, 2, 2, 3)
SHARED = {"use_unshared_regions": False}


def chunked(x, w):
    first, cache = voxkern.causal_conv3d(
        x[:, :, :2], w, padding=1, return_cache=True, time_padding_mode="replicate"
    )
    return first, voxkern.causal_conv3d(x[:, :, 2:], w, padding=1, cache=cache, upsample=(1, 1, 1))


# Each takes one volume, or two if its name says so, and then parameters of these shapes.
OPS = {
    "convolution": (partial(voxkern.conv3d, padding="same"), FILTER, VECTOR),
    "two, fused": (
        lambda x, y, w: voxkern.conv3d((x, y), w, padding=1, activation="leaky_relu", residual=y),
        (2, 4, 3, 3, 3),
    ),
    "upsampled": (partial(voxkern.conv3d, padding=1, upsample=2, stride=(1, 3, 1)), FILTER),
    "transposed": (partial(voxkern.conv_transpose3d, stride=2, padding=1, output_padding=1), FILTER, VECTOR),
    "causal": (partial(voxkern.causal_conv3d, padding=1, time_padding_mode="replicate"), FILTER),
    "coordinates": (
        partial(voxkern.add_coords, radius=True, extent=[[(0, 1), (2, 5), (-1, 0)], [(3, 1)] * 3]),
    ),
    "CoordConv": (partial(voxkern.coord_conv3d, padding=1, stride=2), (2, 5, 3, 2, 3), VECTOR),
    "circular CoordConv": (
        partial(voxkern.coord_conv3d, padding=1, padding_mode="circular"),
        (2, 5, 3, 2, 3),
    ),
    "max": (partial(voxkern.max_pool3d, kernel_size=3, stride=2, padding=1),),
    "average": (partial(voxkern.avg_pool3d, kernel_size=3, stride=2, padding=1, ceil_mode=True),),
    "nearest": (partial(voxkern.interpolate, scale_factor=2),),
    "trilinear": (partial(voxkern.interpolate, scale_factor=(2, 1.5, 3), mode="trilinear"),),
    "two, a group norm": (
        lambda x, y, w, b: voxkern.group_norm(x + 1e3, 1, w, b, activation="silu", residual=y),
        VECTOR,
        VECTOR,
    ),
    "instance norm": (voxkern.instance_norm,),
    "batch norm": (
        lambda x, w: voxkern.batch_norm(x, None, None, w, training=True, activation="relu"),
        VECTOR,
    ),
    "RMS norm": (voxkern.channel_rms_norm, VECTOR, VECTOR),
    "similarity": (partial(voxkern.similarity, strides=1, padding=1), TEMPLATES, TEMPLATES),
    "MEX": (
        lambda x, o, e: voxkern.mex(x, o, epsilon=e, padding=(0, 1, 1, 1), **SHARED),
        (1, *TEMPLATES),
        (),
    ),
    "mixture": (partial(voxkern.similarity_mex, mex=SHARED), TEMPLATES, TEMPLATES, (1, 3, 4, 1, 1, 1)),
}


@contextlib.contextmanager
def about(*case):
    try:
        yield
    except Exception as error:
        error.add_note(f"in {case}")
        raise


def every_op(mesh, layouts, back_end):
    if mesh.size() == 4:
        mesh = dist.init_device_mesh("cpu", (2, 2))
    for name, (function, *shapes) in {**OPS, "chunks": (chunked, FILTER)}.items():
        for dims, shape in layouts:
            volumes = [torch.randn(shape) for _ in range(1 + name.startswith("two"))]
            if dims[-1] == 3:
                volumes = [one.to(memory_format=torch.channels_last_3d) for one in volumes]
            if name != "chunks" or dims[-1] != 2:
                with about(name, dims, shape):
                    parameters = [torch.rand(one) + 0.1 for one in shapes]
                    assert_like_one_process(function, volumes, parameters, mesh, dims, back_end=back_end)


@pytest.mark.versions
def test_every_op_along_every_axis_with_uneven_thin_and_empty_shards():
    layouts = [((2,), (2, 2, 13, 3, 4)), ((3,), (2, 2, 3, 4, 4)), ((4,), (2, 2, 3, 3, 3))]
    on_ranks(3, every_op, layouts, torch_path)


@pytest.mark.sweep
def test_every_op_with_a_second_mesh_axis_for_the_batch():
    on_ranks(4, every_op, [((0, 3), (2, 2, 3, 9, 4))], torch_path)


@contextlib.contextmanager
def kernels_but_for_plans():
    """An interpolation plans its halos on the host, with one line of the entries' numbers."""
    forward = portable_interpolate.forward

    def lines_only(input, *rest):
        assert input.shape[:4] == (1, 1, 1, 1), "the op fell back to torch"
        return forward(input, *rest)

    with kernels(), mock.patch.object(portable_interpolate, "forward", lines_only):
        yield


@pytest.mark.sweep
def test_every_op_through_the_kernels():
    on_ranks(2, every_op, [((3,), (2, 2, 3, 5, 3))], kernels_but_for_plans)


def labels(mesh):
    x, options = torch.randn(2, 5, 7, 3, 4), {"size": (11, 8, 2), "mode": "trilinear", "dtype": torch.uint8}
    for dim in 2, 3, 4:
        found = voxkern.interpolate_argmax(distribute_tensor(x, mesh, [Shard(dim)]), **options)
        assert found.placements == (Shard(dim - 1),)
        assert_close(found.full_tensor(), voxkern.interpolate_argmax(x, **options))


@pytest.mark.sweep
def test_labels_stay_sharded():
    on_ranks(3, labels)


def random_layer(chosen):
    taps, stride, dilation = (chosen.randint(1, most) for most in (4, 3, 2))
    sides, weight = (chosen.randint(0, 4), chosen.randint(0, 4)), [torch.randn(2, 2, taps)]
    mode = chosen.choice(["zeros", "reflect", "replicate", "circular"])
    window = {"stride": stride, "padding": [sides], "dilation": dilation}
    pool = {
        "kernel_size": taps,
        "stride": stride,
        "padding": sides[0] // 2,
        "ceil_mode": chosen.random() < 0.5,
    }
    size, corners = chosen.randint(1, 30), chosen.random() < 0.5
    return chosen.choice([
        *[(partial(voxkern.conv1d, **window, padding_mode=mode), weight)] * 2,
        (partial(voxkern.conv_transpose1d, **window, output_padding=stride - 1), weight),
        (partial(voxkern.max_pool1d, **pool, dilation=dilation), []),
        (partial(voxkern.avg_pool1d, **pool, count_include_pad=corners), []),
        (partial(voxkern.interpolate, size=size), []),
        (partial(voxkern.interpolate, size=size, mode="linear", align_corners=corners), []),
    ])  # fmt: skip


def random_layers(mesh, count):
    chosen, compared = random.Random(mesh.size()), 0
    while compared < count:
        (function, weight), x = random_layer(chosen), torch.randn(1, 2, chosen.choice([1, 2, 5, 8, 11, 23]))
        with contextlib.suppress(ArgumentError), about(function, x.shape, [one.shape for one in weight]):
            if function(x, *weight).isfinite().all():
                assert_like_one_process(function, [x], weight, mesh, [2])
                compared += 1


@pytest.mark.sweep
def test_random_windows():
    on_ranks(4, random_layers, 200)


def traffic_and_refusals(mesh):
    x, weight, events = sharded(torch.randn(1, 2, 8, 3, 4), mesh, [2]), torch.randn(FILTER), []
    send, convolve = dist.batch_isend_irecv, fused.convolve

    def sending(messages):
        events.append([message.tensor.shape[2] for message in messages])
        return send(messages)

    def convolving(parts, *rest):
        events.append(
            "the shard itself" if parts[0].data_ptr() == x.to_local().data_ptr() else parts[0].shape[2]
        )
        return convolve(parts, *rest)

    with (
        mock.patch.object(dist, "batch_isend_irecv", sending),
        mock.patch.object(fused, "convolve", convolving),
    ):
        voxkern.conv3d(x, weight, padding=1)
        assert events == [[1, 1], "the shard itself", 3]
        events.clear()
        for call, message in [
            (
                lambda: voxkern.conv3d(sharded(torch.randn(1, 2, 3, 3, 3), mesh, [1]), weight),
                "one spatial axis",
            ),
            (lambda: voxkern.conv3d(x, sharded(weight, mesh, [0])), "a parameter"),
            (
                lambda: voxkern.instance_norm(x, residual=torch.zeros(x.shape)),
                "beside another volume as whole",
            ),
            (lambda: voxkern.max_pool3d(x, 2, return_indices=True), "return_indices"),
            (lambda: voxkern.causal_conv3d(x, weight, return_cache=True), "shard the height or the width"),
            (lambda: voxkern.nn.Mex(2)(x), "offsets differ along the sharded axis"),
        ]:
            with pytest.raises(NotImplementedError, match=f"cannot shard .*{message}"):
                call()
        assert events == []

    replicated = distribute_tensor(weight, mesh, [Replicate()])
    assert_close(*(observed(voxkern.conv3d, [x.detach()], [one]) for one in (replicated, weight)))
    with torch.autocast("cpu", torch.bfloat16):
        found = voxkern.instance_norm(voxkern.conv3d(x.float(), weight.float(), padding=1)).full_tensor()
    expected = voxkern.instance_norm(voxkern.conv3d(x.full_tensor(), weight, padding=1))
    assert_close(found, expected.bfloat16(), rtol=0, atol=8 * torch.finfo(torch.bfloat16).eps)


def torchs_own_convolution(mesh):
    voxkern.patch(torch.nn.ReLU())
    x = torch.randn(2, 2, 8, 4, 8)

    def convolved(dim, kernel, function=F.conv3d, **window):
        weight = torch.randn(2, 2, *kernel)
        found = function(sharded(x, mesh, [dim]), distribute_tensor(weight, mesh, [Replicate()]), **window)
        assert_close(found.full_tensor(), function(x, weight, **window))

    convolved(0, (3, 3, 3), padding=1)
    for dim, kernel, window in [
        (2, (1, 1, 1), {}),
        (2, (3, 3, 1), {"padding": (1, 1, 0)}),
        (3, (3, 3, 3), {"padding": 1}),
        (4, (3, 3, 3), {"padding": 1}),
        (4, (3, 3, 3), {"padding": 1, "function": F.conv_transpose3d}),
    ]:
        with pytest.raises(NotImplementedError, match=f"sharded on axis {dim}"):
            convolved(dim, kernel, **window)


@pytest.mark.versions
def test_torchs_own_convolution_of_a_shard_is_right_or_raises():
    on_ranks(2, torchs_own_convolution)


def test_only_halos_move_before_the_interior_and_what_is_refused_moves_nothing():
    on_ranks(2, traffic_and_refusals)
