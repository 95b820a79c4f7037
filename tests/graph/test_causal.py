"""A cache, or repeated frames, before a convolution, however a model spells them."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.graph.harness import Rewritten, assert_like_eager, leaves, on_hidden_tensors
from tests.harness import kernels

CLIP, CACHE, WEIGHT = (1, 2, 3, 2, 3), (1, 2, 2, 2, 3), (2, 2, 3, 3, 1)


def along_time(*parts):
    return torch.cat(parts, dim=2)


def doubled_after_the_first(x):
    first, rest = x.split((1, x.shape[2] - 1), dim=2)
    first = F.interpolate(first.squeeze(2), scale_factor=2).unsqueeze(2)
    return F.pad(along_time(first, F.interpolate(rest, scale_factor=2)), (0, 0, 0, 0, 2, 0), "replicate")


FOLDED = {
    "a cache": lambda x, cache: along_time(cache, x),
    "a short cache": lambda x, cache: F.pad(along_time(cache[:, :, 1:], x), (0, 0, 0, 0, 1, 0)),
    "a cache, reflected": lambda x, cache: F.pad(along_time(cache, x), (1, 1, 0, 0, 0, 0), "reflect"),
    "a list of first frames": lambda x, _: torch.cat([x[:, :, :1]] * 2 + [x], -3),
    "repeat": lambda x, _: torch.concatenate([x[:, :, :1, ...].repeat(1, 1, 2, 1, 1), x], axis=2),
    "no repeats": lambda x, _: along_time(x[:, :, :1].repeat(1, 1, 0, 1, 1), x),
    "expand": lambda x, _: along_time(x[:, :, 0:1].expand(-1, -1, 2, -1, -1), x),
    "both ends": lambda x, _: along_time(x[:, :, 0].unsqueeze(2), x, x[..., -1:, :, :]),
    "two modes": lambda x, _: F.pad(x, (1, 0, 0, 0, 2, 0), "circular"),
    "upsampling": lambda x, _: doubled_after_the_first(x),
    "two pads": lambda x, cache: F.pad(
        F.pad(along_time(cache, x), (1, 1, 0, 0, 0, 0), "reflect"), (0, 0, 1, 0)
    ),
    "repeat_interleave": lambda x, _: x.repeat_interleave(2, 3).repeat_interleave(3, dim=2),
}


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("name", FOLDED)
def test_nothing_is_built(name, is_trained):
    """In training, repeated frames have no backward op of their own, so only the values are checked."""

    def run(x, cache, w):
        return F.conv3d(FOLDED[name](x, cache), w, padding=(0, 1, 0))

    with kernels(), torch.set_grad_enabled(is_trained):
        names = assert_like_eager(on_hidden_tensors(run), *leaves(CLIP, CACHE, WEIGHT)).names
    assert names == {"convolution": 1} or (is_trained and "cache" not in name)


@pytest.mark.parametrize("frames", [1, 2, 3])
@torch.no_grad()
def test_a_short_clip_is_doubled_as_it_is_read(frames):
    def run(x, w):
        x = doubled_after_the_first(x) if frames > 1 else along_time(x[:, :, :1], x[:, :, :1], x)
        return F.conv3d(x, w)

    assert assert_like_eager(run, *leaves((1, 2, frames, 3, 3), WEIGHT)).names == {"convolution": 1}


LEFT = {
    "a long cache": lambda x, cache: along_time(x, cache),
    "a cache, then copies of it": lambda x, cache: F.pad(
        along_time(cache, x), (0,) * 4 + (1, 0), "replicate"
    ),
    "a cache, and padding behind": lambda x, cache: F.pad(along_time(cache, x), (0,) * 5 + (1,)),
    "another frame": lambda x, _: along_time(x[:, :, 1:2], x[:, :, 1:2], x),
}


@pytest.mark.parametrize("name", LEFT)
@torch.no_grad()
def test_others_stay(name):
    backend = assert_like_eager(
        on_hidden_tensors(lambda x, c, w: F.conv3d(LEFT[name](x, c), w[..., :1, :])),
        *leaves(CLIP, CACHE, WEIGHT),
    )
    assert backend.names["cat"] == 1


@pytest.mark.parametrize(("kept", "cats"), [(2, 0), (4, 1)])
@torch.no_grad()
def test_the_next_cache_is_cut_from_the_chunk_if_that_holds_it(kept, cats):
    def run(x, cache, w):
        whole = along_time(cache, x)
        return whole[:, :, -kept:].clone(), F.conv3d(whole, w, padding=(0, 1, 0))

    assert assert_like_eager(on_hidden_tensors(run), *leaves(CLIP, CACHE, WEIGHT)).names["cat"] == cats


@pytest.mark.parametrize("is_of_the_whole", [False, True])
@torch.no_grad()
def test_a_cache_that_is_kept_as_a_view_costs_a_copy_of_its_frames_alone(is_of_the_whole):
    def run(x, cache, w):
        x = x if is_of_the_whole else F.silu(F.normalize(x))
        whole = along_time(cache, x)
        return (whole if is_of_the_whole else x)[:, :, -2:].detach(), F.conv3d(whole, w, padding=(0, 1, 0))

    torch.compiler.reset()
    backend, operands = Rewritten(), leaves(CLIP, CACHE, WEIGHT)
    actual = torch.compile(run, backend=backend)(*operands)
    assert_close(actual, run(*operands))
    assert "cat" not in backend.names
    assert actual[0].is_contiguous()
    assert actual[0].untyped_storage().nbytes() == actual[0].nbytes
    assert backend.copies["of volumes for layers"] == 2  # the clip and the old cache


@torch.no_grad()
def test_a_weight_may_be_computed_after_the_padding():
    def run(x, cache, w):
        x = F.pad(along_time(cache, x), (1, 1, 1, 1, 0, 0))
        return F.conv3d(x, w + (w.flatten(1)[:, :2] @ w.flatten(1)[:2]).view_as(w))

    assert assert_like_eager(run, *leaves(CLIP, CACHE, WEIGHT)).names == {"convolution": 1, "mm": 1, "add": 1}


def test_the_next_cache_needs_a_gradient_if_the_last_one_did():
    def run(x, cache, w):
        whole = along_time(cache, x.detach())
        return whole[:, :, -2:].clone(), F.conv3d(whole, w, padding=(0, 1, 0))

    torch.compiler.reset()
    cache, _ = torch.compile(on_hidden_tensors(run), backend=Rewritten())(*leaves(CLIP, CACHE, WEIGHT))
    assert cache.requires_grad


def test_a_cache_that_is_overwritten_is_read_first():
    def run(x, cache, w):
        whole = along_time(cache := cache * 2, x)
        cache.copy_(x[:, :, -2:])
        return F.conv3d(whole, w, padding=(0, 1, 0)), cache

    assert "cat" not in assert_like_eager(on_hidden_tensors(run), *leaves(CLIP, CACHE, WEIGHT)).names


STEPS = [
    *["x[:, :, 1:]", "x[:, :, 2:]", "x[:, :, :1]", "x[:, :, -1:]", "x.contiguous()"],
    *["x.repeat_interleave(2, 2)", "F.interpolate(x, scale_factor=(3, 1, 1))", "x.repeat(1, 1, 2, 1, 1)"],
    *["along_time(x[:, :, :1], x)", "along_time(x, x[:, :, -1:])", "along_time(x[:, :, -1:], x)"],
    *["along_time(x, x[:, :, :1])", "along_time(clip[:, :, :1], x)", "along_time(x, clip[:, :, -1:])"],
    *[
        "along_time(x, x[:, :, 1:][:, :, -1:])",
        "along_time(x[:, :, :1].repeat(1, 1, 0, 1, 1), x)",
        "along_time(x[:, :, 2:][:, :, :1], x)",
        "along_time(clip[:, :, :1], x[:, :, 1:])",
        "along_time(x[:, :, :1], x[:, :, 1:].repeat_interleave(2, 2))",
    ],
    *["along_time(*x.split(1, 2))", "along_time(x[:, :, -1:], x, x[:, :, :1])", "x[:, :, 0].unsqueeze(2)"],
    *["F.pad(x, (0, 0, 0, 0, 1, 0))", "F.pad(x, (0, 0, 0, 0, 2, 1), 'replicate')"],
]


@pytest.mark.parametrize("seed", [pytest.param(at, marks=[pytest.mark.sweep] * (at > 0)) for at in range(6)])
def test_random_edits_along_time_give_eagers_results(seed):
    chosen, scope = random.Random(seed), {"F": F, "along_time": along_time, "__name__": __name__}
    lines, operands = ["def run(clip, w):", "found = []"], leaves((1, 1, 1 + seed % 3, 1, 2), (1, 1, 2, 1, 1))
    while len(lines) < 40:
        steps = [f"x = {step}" for step in ["clip", *chosen.choices(STEPS, k=3)]]
        line = "; ".join([*steps, f"found += [F.conv3d(x, w, padding=({chosen.choice([0, 0, 1])}, 0, 0))]"])
        try:
            exec(line, scope | {"clip": operands[0], "w": operands[1], "found": []})
        except (RuntimeError, IndexError):  # it cuts too much off
            continue
        lines.append(line)
    exec("\n    ".join([*lines, "return found"]), scope)
    with torch.set_grad_enabled(seed % 4 == 3):
        assert_like_eager(on_hidden_tensors(scope["run"]), *operands)
