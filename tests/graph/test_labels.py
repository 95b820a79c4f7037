"""An interpolation and its argmax become one op."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import voxkern
from tests.deferred import harness as deferred
from tests.graph.harness import Calling, assert_like_eager, leaves
from tests.harness import DEVICE, called_ops, kernels


def resized(scores):
    return F.interpolate(scores, scale_factor=1.6, mode=("linear", "bilinear", "trilinear")[scores.dim() - 3])


PAIRS = {
    "argmax": lambda x: resized(x).argmax(1),
    "from the end": lambda x: torch.argmax(resized(x), dim=-4, keepdim=True),
    "max's indices": lambda x: resized(x).max(1).indices,
    "of an image": lambda x: resized(x[:, :, 0]).argmax(1),
    "of a sequence": lambda x: resized(x[:, :, 0, 0]).argmax(1, True).to(torch.uint8),
    "of one frame": lambda x: resized(x[:, :, :1].repeat(1, 1, 3, 1, 1)).argmax(1)[:, :1],
    "widened": lambda x: F.interpolate(x.half(), (4, 9, 7)).float().argmax(1),
    "ours": lambda x: voxkern.interpolate(x, (4, 9, 7), mode="trilinear", align_corners=True).argmax(1),
    "beside a loss": lambda x: (resized(x).argmax(1), x.sin()),
}
OTHERS = {
    "another axis": lambda x: resized(x).argmax(2),
    "every axis": lambda x: resized(x).argmax(),
    "the scores are returned": lambda x: ((scores := resized(x)).argmax(1), scores),
    "the maxima are returned": lambda x: tuple(resized(x).max(1)),
    "the widened scores are returned": lambda x: (
        (wide := F.interpolate(x.half(), 6).float()).argmax(1),
        wide.detach(),
    ),
    "narrowed": lambda x: resized(x).bfloat16().argmax(1),
    "a pooling": lambda x: F.avg_pool3d(x, 2).argmax(1),
}


@pytest.mark.parametrize("name", PAIRS | OTHERS)
def test_only_scores_that_nothing_else_reads_are_left_out(name):
    names = assert_like_eager((PAIRS | OTHERS)[name], *leaves((2, 5, 3, 4, 5))).names
    assert (names["interpolate_argmax"], names["resampling"]) == ((1, 0) if name in PAIRS else (0, 1))


def segment(model, volume):
    return resized(model.conv(volume)).argmax(1)


@pytest.mark.versions
@torch.no_grad()
def test_the_back_end_runs_the_kernel_at_any_size():
    model = deferred.Body(lambda model, x: F.interpolate(model.conv(x), x.shape[2:][::-1]).argmax(1))
    compiled = torch.compile(model, backend="voxkern", dynamic=True, fullgraph=True)
    for volume in deferred.volume(2, 2, 3, 4, 5), deferred.volume(2, 2, 6, 3, 4):
        expected = model(volume)
        with kernels():
            assert_close(compiled(volume), expected)
            called = called_ops(lambda volume=volume: compiled(volume))
        assert "voxkern::interpolate_argmax" in called
        assert "voxkern::interpolate" not in called


def test_a_fused_call_joins_them_and_its_labels_are_ordinary():
    names = deferred.assert_like_eager(
        lambda model, x: (segment(model, x) == 1).sum() + segment(model, -x)
    ).names
    assert (names["interpolate_argmax"], names["resampling"]) == (1, 0)


def test_an_exported_program_joins_them_and_takes_scores_that_need_a_gradient():
    scores = torch.randn(2, 5, 3, 4, 5, device=DEVICE, requires_grad=True)
    program = voxkern.rewrite(torch.export.export(Calling(PAIRS["argmax"]), (scores,)))
    assert torch.ops.voxkern.interpolate_argmax.default in [node.target for node in program.graph.nodes]
    assert_close(program.module()(scores), PAIRS["argmax"](scores))
