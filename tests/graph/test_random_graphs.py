"""Seeded random programs give eager's results."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.graph.harness import assert_like_eager, leaves

# Each keeps the shape of `a`. Those that change it in place give it back.
STEPS = [
    *["F.conv3d({a}, w, v, padding=(0, 1, 0))"] * 3,
    "F.conv3d(torch.cat([{a}, {b}], 1), wide)",
    "F.conv3d(F.pad({a}, (0, 0, 2, 0, 0, 0), 'replicate'), w)",
    "F.conv3d(F.interpolate({a}, scale_factor=(1, 1, 2)), w, None, (1, 1, 2), (0, 1, 0))",
    "F.conv3d(torch.cat([{b}[:, :, -1:], {a}], 2), w.transpose(2, 3)[:, :, :2])",
    "F.conv3d(torch.cat([{a}[:, :, :1]] * 2 + [{a}], 2), w.transpose(2, 3))",
    "F.normalize({a}) * v.view(2, 1, 1, 1)",
    "{a} * torch.rsqrt({a}.pow(2).mean(1, keepdim=True) + 0.1)",
    "F.group_norm({a}.transpose(1, 2).flatten(0, 1), 2).unflatten(0, (2, 2)).transpose(1, 2)",
    *["{a}.transpose(3, 4)", "{a}[:, :, :]", "torch.cat({a}.chunk(2, 2)[::-1], 2)"],
    "F.conv_transpose3d({a}, w, padding=(0, 1, 0))",
    "F.instance_norm({a}, weight=v)",
    "F.group_norm({a}, 1, v, v)",
    "F.batch_norm({a}, mean, variance, v, training=True)",
    # Eager torch's gradient would use the statistics as a later layer leaves them.
    "F.batch_norm({a}, mean.clone(), variance.clone())",
    "F.avg_pool3d({a}, (1, 3, 3), 1, (0, 1, 1))",
    *["{a} + {b}", "{a} * {b}.sigmoid()", "F.silu({a})", "F.leaky_relu({a})", "F.prelu({a}, v)"],
    *["F.leaky_relu({a}, 0.3, True)", "{a}.add_({b})", "{a}.mul_(0.5)", "F.silu({a}, True)"],
    *[
        "{a}.contiguous().view(2, -1).view(2, 2, 2, 3, 3)",
        "{a}.reshape(2, -1).view(2, 2, 2, 3, 3)",
        "{a}.transpose(3, 4).contiguous()",
        "{a}.contiguous()",
        "{a}.clone()",
    ],
]


def program(seed):
    chosen, lines = random.Random(seed), ["def run(x, w, wide, v, mean, variance):", "x0 = x.sin()"]
    for at in range(14):
        a, b = f"x{chosen.choice([at, at, chosen.randint(0, at)])}", f"x{chosen.randint(0, at)}"
        lines.append(f"x{at + 1} = " + chosen.choice(STEPS).format(a=a, b=b))
    return "\n    ".join([*lines, f"return x14, x{chosen.randrange(14)} * 2, mean + variance"])


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.sweep] * (seed > 3)) for seed in range(60)]
)
def test_it_gives_eagers_results(seed):
    torch.manual_seed(seed)
    scope = {"torch": torch, "F": F, "__name__": __name__}
    exec(program(seed), scope)

    def run(*operands):
        return scope["run"](*operands, *(torch.ones_like(operands[3]) for _ in range(2)))

    operands = leaves((2, 2, 2, 3, 3), (2, 2, 1, 3, 1), (2, 4, 1, 1, 1), (2,))
    try:
        sum(one.sum() for one in run(*operands)).backward()
    except RuntimeError:  # eager torch needs what the program changes in place
        operands = [one.detach() for one in operands]
    assert_like_eager(run, *operands)
