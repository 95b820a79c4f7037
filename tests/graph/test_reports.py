"""Programs that a rewrite could misread. Several follow public reports against torch's own graph passes."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from tests.graph.harness import (
    Rewritten,
    assert_like_eager,
    leaves,
    on_hidden_tensors,
    without_generated_code,
)
from tests.harness import DEVICE, called_ops

IMAGE, FILTERS = (2, 4, 5, 6), (4, 4, 3, 3)


def conv(x, w):
    return F.conv2d(x, w, padding=1)


def late_hook(x, w):
    hidden = conv(x, w)
    result = F.relu(hidden)
    hidden.register_hook(lambda gradient: gradient * 2)
    return result


def changed_copy(x, w):
    y = conv(x, w)
    return y.to(memory_format=torch.channels_last).clamp_(min=0) + y


def detached_in_place(x, w):
    features = conv(x, w)
    features.detach_()
    return conv(features, w)


def one_frame_as_a_clip(x, w):
    clip = x[:, :, None]
    first, rest = clip[:, :, :1], clip[:, :, 1:]
    return F.conv3d(torch.cat([first, first, clip, rest[:, :, -1:]], 2), w[..., None])


def tangent(x, w):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), x.detach().sin())
        return forward_ad.unpack_dual(F.group_norm(conv(dual, w.detach()), 1)).tangent


@torch.library.custom_op("voxkern_tests::increment_start", mutates_args=["tensor"])
def increment_start(tensor: torch.Tensor) -> None:
    tensor.as_strided((3,), (1,)).add_(1)


def written_by_another_op(x, w):
    y = conv(x, w).detach() * 1
    increment_start(y[1:])
    return conv(y, w)


@torch.compiler.nested_compile_region
def region(x, w):
    return F.group_norm(conv(x, w), 2).relu()[:, :, 1:]


def branches(x, w):
    return torch.cond(
        x.sum() > 0, lambda x, w: F.instance_norm(conv(x, w)).relu(), lambda x, w: conv(x, w).sin(), (x, w)
    )


def attention(x):
    return F.scaled_dot_product_attention(*[x.flatten(2).mT[:, None]] * 3)


# These are ops that hold graphs, or that see memory or tangents, so they need the whole back end.
OPAQUE = {
    "forward mode": tangent,
    "a mutating op": written_by_another_op,
    "a nested region": lambda x, w: region(region(x, w), w) * 2,
    "branches": branches,
    "a conjugate": lambda x, w: torch.view_as_real(torch.complex(x, conv(x, w)).conj().resolve_conj()) * 2,
    "attention in a checkpoint": lambda x, w: checkpoint(attention, x.detach(), use_reentrant=False),
    "a complex view": lambda x, w: torch.view_as_complex(conv(x, w).view(2, 4, 5, 3, 2)).abs(),
    "a broadcast output": lambda x, w: conv(x, w)[:1].expand(3, -1, -1, -1),
    "one output thrice": lambda x, w: (y := conv(x, w), y, y.detach()),
}


@pytest.mark.versions
@pytest.mark.parametrize("name", OPAQUE)
def test_it_gives_eagers_results_through_inductors_passes(name):
    with without_generated_code():
        assert_like_eager(OPAQUE[name], *leaves(IMAGE, FILTERS), backend="voxkern")


PROGRAMS = {
    "a late hook": late_hook,
    "a changed copy": changed_copy,
    "detach_": detached_in_place,
    "an empty slice": one_frame_as_a_clip,
    "padding of no rows": lambda x, w: F.conv2d(F.pad(x[:, :, 5:], (0, 0, 2, 1)), w),
    "padding by nothing": lambda x, w: conv(F.pad(x, ()), w),
    "padding by a shape": lambda x, w: conv(F.pad(x, w.shape[2:]), w),
    "alpha by position": lambda x, w: torch.add(conv(x, w), 0.1, x),
    "alpha in place": lambda x, w: conv(x, w).add_(0.1, x),
    "view(size=)": lambda x, w: conv(x, w).view(size=(2, -1)).sum(1),
    "view(dtype)": lambda x, w: conv(x, w).view(torch.float64).tanh(),
    "clone(input=)": lambda x, w: torch.clone(input=conv(x, w)),
    "squeeze(input=)": lambda x, w: conv(torch.squeeze(input=x[:, :, None], dim=2), w),
    "unsqueeze(input=)": lambda x, w: F.conv3d(torch.unsqueeze(input=x, dim=2), w[:, :, None]),
    "split(tensor=)": lambda x, w: conv(torch.split(tensor=x, split_size_or_sections=[1, 4], dim=2)[1], w),
    "aten's squeeze_": lambda x, w: torch.ops.aten.squeeze_.default(conv(x[:1], w)),
}


@pytest.mark.versions
@pytest.mark.filterwarnings("ignore:This overload of add")
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_gives_eagers_results(name):
    assert_like_eager(on_hidden_tensors(PROGRAMS[name]), *leaves(IMAGE, FILTERS))


MASKED = {
    "a sum": lambda x, w: conv(x, w).movedim(1, -1)[x[:, 0] > 0] + w[:, 0, 0, 0],
    "normalize": lambda x, w: F.normalize(x[x[:, 0, 0, 0] > -9]) * 2,
    "a residual": lambda x, w: (kept := conv(x, w)[x[:, 0, 0, 0] > -9]).tanh() + kept,
    "a slope": lambda x, w: F.leaky_relu(conv(x, w), w.max().item()),
    "a gain": lambda x, w: F.normalize(x) + w.max().item(),
    "a layer's product": lambda x, w: conv(x, w).mean(0) * x[x[:, 0, 0, 0] > -9],
}


@pytest.mark.versions
@pytest.mark.parametrize("name", MASKED)
def test_sizes_and_numbers_may_depend_on_the_data(name):
    torch.compiler.reset()
    operands = leaves(IMAGE, FILTERS)
    with torch.no_grad():
        actual = torch.compile(MASKED[name], backend=Rewritten(), fullgraph=True)(*operands)
        assert_close(actual, MASKED[name](*operands))


RANGED = {
    "a bias": lambda x, w: conv(x, w) + w[:, :1, :1, 0],
    "normalize along the batch": lambda x, w: F.normalize(conv(x, w), dim=0),
    "a gain": lambda x, w: F.normalize(conv(x, w)) * x[:, :1, :1, :1],
    "a block": lambda x, w: conv(F.relu(F.instance_norm(conv(x, w)) + x), w),
    "a cache": lambda x, w: F.conv3d(torch.cat([x[:, :, :, None]] * 2, 2), w[:, :, :, None]),
    "upsampling": lambda x, w: conv(F.pad(F.interpolate(x, scale_factor=2), (1, 1, 1, 1), "replicate"), w),
    "pooling": lambda x, w: F.avg_pool2d(conv(x, w), 3, 1, 1),
}


@pytest.mark.parametrize("dim", [0, 2])
@pytest.mark.parametrize("name", RANGED)
@torch.no_grad()
def test_one_graph_serves_a_range_that_the_user_marked(name, dim):
    torch.compiler.reset()
    compiled = torch.compile(RANGED[name], backend=(backend := Rewritten()))
    for size, stance in (6, "default"), (4, "fail_on_recompile"), (3, "fail_on_recompile"):
        x, w = leaves((*IMAGE[:dim], size, *IMAGE[dim + 1 :]), FILTERS)
        torch._dynamo.mark_dynamic(x, dim, min=3, max=8)
        with torch.compiler.set_stance(stance):
            assert_close(compiled(x, w), RANGED[name](x, w))
    assert backend.names["convolution"]


@pytest.mark.sweep
@pytest.mark.parametrize("limits", [{"min": 12, "max": 64}, {}])
@torch.no_grad()
def test_inductor_keeps_the_marked_range_of_a_strided_image(limits):
    torch.compiler.reset()
    x, w = leaves((2, 4, 13, 14), FILTERS)
    torch._dynamo.mark_dynamic(x, 3, **limits)

    def run(x, w):
        return F.interpolate(F.conv2d(x, w, stride=2), scale_factor=2, mode="bilinear")

    compiled = torch.compile(run, backend="voxkern")
    assert_close(compiled(x, w), run(x, w))
    assert {"voxkern::conv3d", "voxkern::interpolate"} <= set(called_ops(lambda: compiled(x, w)))


GENERATED = {
    "a slice of unknown length": lambda x, w, n: conv(x, w)[:, :, : n.item()].contiguous().sum(2),
    "such a slice of a view": lambda x, w, n: conv(x, w)[1][:, : n.item()].contiguous().sum(1),
    "such a slice of other strides": lambda x, w, n: (conv(x, w).mT * 2)[:, :, : n.item()].sum(2),
    "such a slice of a sum": lambda x, w, n: (x + conv(x, w).tanh() * conv(-x, w))[:, :, : n.item()].sum(2),
    "a branch of one channel": lambda x, w, n: torch.cond(
        n > 0, lambda x, w: conv(x, w), lambda x, w: x * 2, (x[:, :1].clone(), w[:1, :1].clone())
    ),
    "3D pooling of images": lambda x, w, n: F.max_pool3d(conv(x, w), 2),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", GENERATED)
@torch.no_grad()
def test_inductors_generated_code_keeps_the_strides_that_an_op_sees(name):
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert_like_eager(
            GENERATED[name], *leaves(IMAGE, FILTERS), torch.tensor(2, device=DEVICE), backend="voxkern"
        )


def test_a_dynamic_size_may_pass_through_a_float():
    def run(x, w):
        return F.conv2d(F.interpolate(x, scale_factor=0.5), w, stride=2).flatten(2).mT.reshape(-1, 4)

    assert assert_like_eager(run, *leaves((2, 4, 12, 14), (4, 4, 1, 1)), dynamic=True).names["convolution"]


def test_a_window_may_be_computed():
    def run(x, w):
        whole = torch.cat([x[:, :, :1], x], 2)
        return F.conv3d(F.pad(whole, (1, 1)), w, dilation=(x.shape[0] - 4, 1, 1))

    with torch.no_grad():
        assert_like_eager(run, *leaves((6, 2, 3, 4, 5), (2, 2, 2, 1, 1)), dynamic=True)


@pytest.mark.sweep
@pytest.mark.versions
def test_dropout_draws_eagers_mask_with_fallback_random():
    torch.compiler.reset()
    model, results = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Dropout()).to(DEVICE), []
    x = torch.randn(IMAGE, device=DEVICE)
    for run in torch.compile(model, backend="voxkern", options={"fallback_random": True}), model:
        torch.manual_seed(1)
        results.append(run(x))
    assert_close(*results)


@pytest.mark.versions
def test_selective_checkpointing_keeps_convolutions():
    torch.compiler.reset()
    block = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3), nn.Tanh()).to(DEVICE)
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default])
    x = torch.randn(IMAGE, device=DEVICE, requires_grad=True)

    def backward_flops(run):
        run(x).sum().backward()  # compiles the backward pass
        loss = run(x).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops()

    step = torch.compile(
        lambda x: checkpoint(block, x, use_reentrant=False, context_fn=contexts), backend="voxkern"
    )
    with without_generated_code():
        assert backward_flops(step) <= backward_flops(block)


@pytest.mark.sweep
@pytest.mark.versions
@torch.no_grad()
def test_a_reflected_channels_last_volume_has_eagers_strides():
    x, w = leaves((2, 3, 4, 4, 5), (4, 3, 3, 3, 3), dtype=torch.float32)
    assert_like_eager(
        lambda x, w: F.pad(F.conv3d(x, w, padding=1), (1, 2, 2, 1, 1, 1), "reflect"),
        x.to(memory_format=torch.channels_last_3d),
        w,
        backend="voxkern",
    )
