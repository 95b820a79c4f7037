"""Seeded random programs give eager's values, classes, strides and aliases, and leave the same state."""

import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.deferred.harness import Body, appearance, fused
from tests.graph import test_random_graphs as graphs
from tests.graph.test_random_graphs import CONV, SHAPES, seeds
from tests.harness import DEVICE

pytestmark = graphs.pytestmark

WRITES = [
    *[f"({write}, {{a}})[1]" for write in ["w.mul_(0.9)", "v.data.add_(0.1)", "unseen(w)", "unseen({b})"]],
    *[f"(in_thread({target}), {{a}})[1]" for target in ["w", "v", "x", "{b}"]],
    *["({b}[:, 1].zero_(), {a})[1]", "({b}.__setitem__((..., 0), 1.0), {a})[1]", "({b}.relu_(), {a})[1]"],
    *[
        "({b}.transpose(3, 4).mul_(2), {a})[1]",
        "{a}.sub_({b}.mean(1, keepdim=True))",
        "torch.add({a}, 1, out={b})",
    ],
]
OTHERS = [
    *["{a} * {b}.sum().sin().item()", "{a}.sin()", "{a} + torch.randn_like(x)", "F.dropout({a}, 0.2)"],
    *[
        "F.dropout({a}, 0.2, False)",
        "{a}.type_as({b})",
        "{a}[:, [1, 0]]",
        "{a}[:, :1].expand_as({b})",
        "1 - {a}",
    ],
    *["torch.stack({a}.unbind(1)[::-1], 1)", "F.layer_norm({a}.movedim(1, -1), [2], v).movedim(-1, 1)"],
    *["F.max_pool3d({a}, 3, 1, 1)", "F.pad({a}, (1, 1, 0, 0, 0, 0), 'circular')[..., 1:-1]", "{a}.flip(2)"],
    *[
        "F.pad({a}, (1, 1, 1, 1, 0, 0), 'reflect')[..., 2:, 2:]",
        "F.interpolate({a}, (2, 3, 3), mode='trilinear')",
    ],
    *[f"torch.cat([{CONV.format(a='part')} for part in {{a}}.split(1, 2)], 2)", "{a}.softmax(1)"],
    "F.conv2d({a}.transpose(1, 2).flatten(0, 1), w[:, :, 0], v, 1, (1, 0))"
    ".unflatten(0, (-1, 2)).transpose(1, 2)",
    "F.conv1d({a}.flatten(2), w[:, :, 0, :, 0], padding=1).view(x.shape)",
]
STEPS = [*graphs.STEPS, *WRITES, *OTHERS, *[CONV] * 10]


def unseen(tensor):
    """Neither a function mode nor a version counter sees this write, as with an extension's."""
    with torch._C.DisableTorchFunction():
        torch.ops.aten.mul_(tensor.data, 0.75)


def in_thread(tensor):
    errors = []

    @torch.inference_mode(torch.is_inference_mode_enabled())
    def write():
        try:
            tensor.data.mul_(-1.25)
        except RuntimeError as error:
            errors.append(error)

    (thread := threading.Thread(target=write)).start()
    thread.join()
    if errors:
        raise errors[0]


def model_of(steps, kept):
    lines = [f"x{at + 1} = {step}" for at, step in enumerate(steps)]
    dropped = [f"x{at}" for at in range(len(steps)) if at not in kept]
    head = ["def run(model, x, w, wide, v, state, mean, variance):", "x0 = x"]
    returned = ", ".join(f"x{at}" for at in range(len(steps) + 1) if f"x{at}" not in dropped)
    scope = {"torch": torch, "F": F, "unseen": unseen, "in_thread": in_thread}
    exec(source := "\n    ".join([*head, *lines, f"return {returned}"]), scope)
    return Body(scope["run"]), source


def observe(model, seed, dtype=torch.float64):
    torch.manual_seed(seed)
    with torch.inference_mode() if seed % 2 else torch.no_grad():
        shapes = *SHAPES.values(), SHAPES["x"], (2,), (2,)
        operands = [torch.randn(shape).bfloat16().to(DEVICE, dtype) for shape in shapes]
        operands[-1].abs_().add_(1)
        if seed % 3 == 0:
            operands[0] = operands[0].contiguous(memory_format=torch.channels_last_3d)
        return model(*operands), operands


def random_model(seed, choices, dtype=torch.float64):
    """Of 16 steps. A step is drawn again if eager torch refuses it."""
    chosen, steps = random.Random(seed), []
    kept = chosen.sample(range(16), chosen.choice([0, 2, 16]))
    while len(steps) < 16:
        names = ["x", "state", *(f"x{at}" for at in range(len(steps) + 1))]
        a, b = chosen.choice([names[-1]] * 4 + [chosen.choice(names)]), chosen.choice(names)
        longer = [*steps, chosen.choice(choices).format(a=a, b=b)]
        try:
            observe(model_of(longer, kept)[0], seed, dtype)
        except RuntimeError:
            continue
        steps = longer
    model, source = model_of(steps, kept)
    print(source)
    return model


@seeds(20, 300)
def test_it_is_like_eager(seed):
    model = random_model(seed, STEPS)
    actual, expected = observe(fused(model), seed), observe(model, seed)
    assert appearance(actual) == appearance(expected)
    assert_close(actual, expected)


@seeds(6, 60)
@pytest.mark.parametrize("autocasts", [False, True])
def test_in_half_precision_it_is_as_accurate_as_eager(seed, autocasts):
    half = [torch.float16, torch.bfloat16][seed // 2 % 2]
    dtype = torch.float32 if autocasts else half
    with torch.autocast(DEVICE, half, enabled=autocasts):
        model = random_model(seed, [*graphs.LAYERS, *graphs.REPEATED_LAYERS[:5], *graphs.KEYWORDS], dtype)
        actual, expected = observe(fused(model), seed, dtype), observe(model, seed, dtype)
    assert appearance(actual) == appearance(expected)
    results = [torch.utils._pytree.tree_leaves(one) for one in (actual, expected, observe(model, seed))]
    for own, eager, right in zip(*results, strict=True):
        # Two draws of rounding noise differ, and eager's may happen to be less than a single rounding.
        assert own.dtype == eager.dtype
        assert (own - right).norm() <= 4 * (eager - right).norm() + torch.finfo(half).eps * right.norm()
