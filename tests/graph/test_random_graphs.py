"""Seeded random programs give eager's results, and leave their inputs and buffers as eager does."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import voxkern
from tests.graph.harness import Calling, Rewritten, without_generated_code
from tests.harness import DEVICE

CONV = "F.conv3d({a}, w, v, padding=(0, 1, 0))"
FIXED = "F.batch_norm({}, mean.clone(), variance.clone(), v)"  # a later layer may update the statistics
ALONG_TIME = "F.conv3d(torch.cat([{}], 2), w.transpose(2, 3))"
# Each step is an expression of the shape of `a`. `a` and `b` are earlier values, the input or the buffer.
LAYERS = [
    *[CONV] * 3,
    "F.conv3d(torch.cat([{a}, {b}], 1), wide)",
    "F.conv3d(F.pad({a}, (0, 0, 2, 0, 0, 0), 'replicate'), w)",
    "F.conv3d(F.pad({a}, (0, 0, 1, 1)), w)",
    "F.conv3d(F.interpolate({a}, scale_factor=(1, 1, 2)), w, None, (1, 1, 2), (0, 1, 0))",
    ALONG_TIME.format("{b}[:, :, -2:], {a}"),
    ALONG_TIME.format("state[:, :, -2:], {a}"),
    ALONG_TIME.format("{a}[:, :, :1], {a}[:, :, :1], {a}"),
    "F.normalize({a}) * v.view(2, 1, 1, 1)",
    "F.normalize({a}, eps=0.7)",
    "{a} * torch.rsqrt({a}.pow(2).mean(1, keepdim=True) + 0.1)",
    "F.group_norm({a}.transpose(1, 2).flatten(0, 1), 2).unflatten(0, (-1, 2)).transpose(1, 2)",
    "F.conv_transpose3d({a}, w, padding=(0, 1, 0))",
    "F.instance_norm({a}, weight=v)",
    "F.group_norm({a}, 1, v, v)",
    "F.silu(F.group_norm({a}, 1, v, v) + {b})",
    "F.batch_norm({a}, mean, variance, v, training=True)",
    FIXED.format("{a}"),
    "F.avg_pool3d({a}, (1, 3, 3), 1, (0, 1, 1))",
    *["{a} + {b}", "{a} * {b}.sigmoid()", "F.silu({a})", "F.leaky_relu({a})", "F.prelu({a}, v)"],
]
REPEATED_LAYERS = [
    FIXED.format(FIXED.format(CONV)),
    f"F.instance_norm({FIXED.format(CONV)})",
    f"F.silu(F.silu({CONV} + {{b}} + {{b}}))",
    "F.conv3d(F.pad(F.pad({a}, (0, 0, 1, 0)), (0, 0, 0, 1, 0, 0), 'replicate'), w)",
    "F.normalize({a}) * 2 * v.view(2, 1, 1, 1) + 1 + v.view(2, 1, 1, 1)",
    # In float16, weights with this norm's scale in them would be subnormal.
    "F.batch_norm(F.conv3d({a}.tanh() * 4096, w, padding=(0, 1, 0)), mean * 0, variance * 2.0**40) * 256",
]
IN_PLACE = [
    *["F.leaky_relu({a}, 0.3, True)", "{a}.add_({b} * 1)", "{a}.mul_(0.5)", "F.silu({a}, True)"],
    *["(state.copy_({a}.detach().sin()), {a})[1]", "(x.mul_(-0.9), {a})[1]"] * 2,
]
ALIASES = [
    *["{a}.transpose(3, 4)", "{a}[:, :, :]", "torch.cat({a}.chunk(2, 2)[::-1], 2)"],
    *["{a}.contiguous()", "{a}.clone()", "{a}.detach()", "{a}.transpose(3, 4).contiguous()"],
    "{a}.contiguous().view(x.shape[0], -1).view(x.shape)",
    "{a}.reshape(x.shape[0], -1).view(x.shape)",
    f"{CONV}.to(memory_format=torch.channels_last_3d).clamp_(max=1)",
    "{a}.to(memory_format=torch.channels_last_3d).mul_(2)",
]
KEYWORDS = [
    "F.conv3d(weight=w, input=torch.cat(tensors=[{a}, {b}], dim=1)[:, 1:3], padding=(0, 1, 0))",
    "F.conv3d(torch.squeeze(input={a}[:, :, None], dim=2), w, padding=(0, 1, 0))",
    f"{CONV}.contiguous().view(size=(-1, 36)).view(size=x.shape).tanh()",
    *[f"torch.clone(input={CONV})", f"F.silu(input={CONV})"],
    *[f"torch.add({CONV}, {{b}}, alpha=0.5)", f"torch.add({CONV}, 0.5, {{b}})", f"{CONV}.add_(0.5, {{b}})"],
]
EMPTY_SLICES = [
    ALONG_TIME.format("{a}[:, :, :1], {a}[:, :, :1], {a}, {a}[:, :, 2:][:, :, -1:]"),
    "F.conv3d(F.pad({a}[:, :, 2:], (0, 0, 1, 1, 1, 1)), w, v) + {a}",
    "F.conv3d(torch.cat([{a}, {b}[:, :0]], 1), w, padding=(0, 1, 0))",
    "F.conv3d(F.pad({a}, ()), w, padding=(0, 1, 0))",
]
HOOK = "({b}.register_hook(lambda gradient: gradient * 2) if {b}.requires_grad else None, {a})[1]"
STEPS = [*LAYERS * 2, *REPEATED_LAYERS, *IN_PLACE, *ALIASES, *KEYWORDS, *EMPTY_SLICES]
SHAPES = {"x": (3, 2, 2, 3, 3), "w": (2, 2, 1, 3, 1), "wide": (2, 4, 1, 1, 1), "v": (2,)}

pytestmark = pytest.mark.filterwarnings("ignore:This overload of add")


def source_of(steps):
    lines = [f"x{at + 1} = {step}" for at, step in enumerate(steps)]
    head = ["def run(x, w, wide, v, state, mean, variance):", "x0 = x.sin()"]
    return "\n    ".join([*head, *lines, f"return x{len(steps)} * 1, x{len(steps) // 2} * 2"])


def function_of(steps):
    scope = {"torch": torch, "F": F, "__name__": __name__}
    exec(source_of(steps), scope)
    return scope["run"]


def observe(run, dtype=torch.float64, is_trained=True):
    """The results, the input and the buffers afterwards, and then the gradients."""
    generator = torch.Generator().manual_seed(0)

    def draw(shape):
        return torch.randn(shape, generator=generator).bfloat16().to(DEVICE, dtype)

    leaves = [draw(shape).requires_grad_(is_trained) for shape in SHAPES.values()]
    x, buffers = leaves[0] * 1, [draw(SHAPES["x"]), draw(2), draw(2).abs() + 1]
    torch._dynamo.mark_dynamic(x, 0, min=2, max=8)
    torch._dynamo.mark_dynamic(buffers[0], 0, min=2, max=8)
    results = run(x, *leaves[1:], *buffers)
    losses = [(one * draw(one.shape)).sum() for one in results if one.requires_grad]
    gradients = torch.autograd.grad(losses, leaves, materialize_grads=True) if losses else ()
    return *results, x, *buffers, *gradients


def random_program(seed, choices, **settings):
    """Of 12 steps. A step is drawn again if eager torch refuses it, as it does to change a saved tensor."""
    chosen, steps = random.Random(seed), []
    while len(steps) < 12:
        names = ["x", "state", *(f"x{at}" for at in range(len(steps) + 1))]
        a, b = chosen.choice([names[-1], names[-1], chosen.choice(names)]), chosen.choice(names)
        longer = [*steps, chosen.choice(choices).format(a=a, b=b)]
        try:
            observe(function_of(longer), **settings)
        except RuntimeError:
            continue
        steps = longer
    print(source_of(steps))
    torch.compiler.reset()
    return function_of(steps)


def seeds(in_test, in_sweep):
    return pytest.mark.parametrize(
        "seed",
        [pytest.param(seed, marks=[pytest.mark.sweep] * (seed >= in_test)) for seed in range(in_sweep)],
    )


@seeds(4, 60)
def test_it_gives_eagers_results(seed):
    is_trained = seed % 3 > 0
    run = random_program(seed, STEPS + [HOOK] * (8 if seed % 6 == 1 else 0), is_trained=is_trained)
    with without_generated_code():
        actual = observe(torch.compile(run, backend="voxkern"), is_trained=is_trained)
    assert_close(actual, observe(run, is_trained=is_trained))


@seeds(2, 20)
@torch.no_grad()
def test_an_exported_program_gives_eagers_results(seed):
    run = random_program(seed + 100, STEPS, is_trained=False)

    def rewritten(*operands):
        program = torch.export.export(Calling(run), tuple(copy.deepcopy(operands)))
        return voxkern.rewrite(program).module()(*operands)

    assert_close(observe(rewritten, is_trained=False), observe(run, is_trained=False))


@seeds(2, 20)
def test_under_autocast_it_is_as_accurate_as_eager(seed):
    run = random_program(seed, [*LAYERS, *REPEATED_LAYERS * 2, *KEYWORDS], is_trained=False)
    exact = observe(run, is_trained=False)
    dtype = [torch.float16, torch.bfloat16][seed % 2]
    with torch.autocast(DEVICE, dtype):
        eagers, ours = (
            observe(one, torch.float32, False) for one in (run, torch.compile(run, backend=Rewritten()))
        )
    for own, eager, right in zip(ours, eagers, exact, strict=True):
        # Two draws of rounding noise differ, and eager's may happen to be less than a single rounding.
        assert own.dtype == eager.dtype
        assert (own - right).norm() <= 4 * (eager - right).norm() + torch.finfo(dtype).eps * right.norm()
