"""RMS and pixel norms that are written out in arithmetic."""

import math
import operator
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import voxkern
from tests.graph.harness import (
    Calling,
    Rewritten,
    assert_like_eager,
    leaves,
    observed,
    without_generated_code,
)
from tests.harness import DEVICE, SLOWEST, emulated, kernels
from tests.norm.harness import in_blocks, native_kernels
from voxkern.graph import calls
from voxkern.graph.nodes import add_call
from voxkern.graph.rewrites import rewrite_graph

SHAPES = (2, 3, 2, 2, 3), (3, 1, 1, 1)
OF_GAINS = {"full", "mul", "_to_copy"}  # these make a vector of the factors


def last(function, x):
    return function(x.movedim(1, -1)).movedim(-1, 1)


TAKEN = {
    "normalize": lambda x, g: F.normalize(x, dim=1) * 3**0.5 * g + 0.0,
    "a bias": lambda x, g: g * F.normalize(x) + g,
    "rsqrt": lambda x, g: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.1) * g,
    "rsqrt first": lambda x, g: (x.square().mean(1, True) + 0.1).rsqrt() * x * g,
    "a pixel norm": lambda x, g: x / torch.sqrt(torch.mean(x**2, dim=1, keepdim=True) + 1e-8) * g,
    "rms_norm": lambda x, g: last(lambda y: F.rms_norm(y, (3,), g.flatten(), 0.1), x),
}


@pytest.mark.parametrize("name", TAKEN)
@torch.no_grad()
def test_it_is_one_call_with_its_activation(name):
    with kernels():
        backend = assert_like_eager(lambda x, g: F.silu(TAKEN[name](x, g)), *leaves(*SHAPES))
    assert set(backend.names) <= {"normalisation", *OF_GAINS}
    (norm,) = backend.keywords(calls.normalisation)
    assert norm["settings"].activation == "silu"


@pytest.mark.parametrize("name", TAKEN)
def test_in_training_it_is_left_and_stays_channels_last(name):
    def run(x, g, w):
        return F.conv3d(F.silu(TAKEN[name](F.conv3d(x, w), g)), w)

    backend = assert_like_eager(run, *leaves(*SHAPES, (3, 3, 1, 1, 1)))
    assert backend.copies["of volumes for layers"] == 2  # the input, and the output's gradient


@torch.no_grad()
def test_under_autocast_with_float32_gains_it_runs_in_half_precision():
    def run(x, g, w):
        with torch.autocast(DEVICE, torch.bfloat16):
            return F.conv3d(F.silu(F.normalize(F.conv3d(x, w)) * 3**0.5 * g + 0.0), w)

    operands = leaves(*SHAPES, (3, 3, 1, 1, 1), dtype=torch.float32)
    backend = assert_like_eager(run, *operands, rtol=2e-2, atol=5e-2)
    (norm,) = backend.keywords(calls.normalisation)
    assert (norm["input"].target, norm["settings"].activation) == (calls.convolution, "silu")


@pytest.mark.versions
@torch.no_grad()
def test_its_eps_is_a_constant_even_if_all_else_is_dynamic():
    settings = SimpleNamespace(eps=0.1)

    def run(x):
        return x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + settings.eps)

    (x,) = leaves(SHAPES[0])
    with without_generated_code(), (backend := Rewritten()).watching():
        torch.compiler.reset()
        compiled = torch.compile(run, backend="voxkern", dynamic=True)
        for settings.eps in 0.1, 0.7:
            assert_close(compiled(x), run(x))
    assert [norm["settings"].eps for norm in backend.keywords(calls.normalisation)] == [0.1, 0.7]


@pytest.mark.parametrize("affine", [False, True])
@torch.no_grad()
def test_maisis_group_norm_is_one_call(affine):
    maisi = pytest.importorskip("monai.apps.generation.maisi.networks.autoencoderkl_maisi")
    norm = maisi.MaisiGroupNorm3D(2, 4, affine=affine, save_mem=False)
    for parameter in norm.parameters():
        parameter.normal_()
    model = nn.Sequential(nn.Conv3d(1, 4, 1), norm, nn.SiLU(), nn.Conv3d(4, 4, 1)).to(DEVICE)
    backend = assert_like_eager(model, *leaves((2, 1, 3, 3, 4), dtype=torch.float32))
    assert set(backend.names) - OF_GAINS == {"convolution", "normalisation"}
    assert backend.keywords(calls.normalisation)[0]["settings"][:2] == ("group", 2)


@torch.no_grad()
def test_the_fused_rms_norm_of_a_gpu_is_taken():
    graph = torch.fx.Graph()  # A build of torch for CPUs would decompose the op while it is traced.
    with FakeTensorMode():
        x, gain = graph.placeholder("x"), graph.placeholder("gain")
        x.meta["val"], gain.meta["val"] = torch.empty(SHAPES[0]), torch.empty(3)
        output = graph.output(())
        moved = add_call(output, torch.ops.aten.permute.default, x, [0, 2, 3, 4, 1])
        both = add_call(output, torch.ops.aten._fused_rms_norm.default, moved, [3], gain, 0.1)
        output.args = ([add_call(output, operator.getitem, both, 0)],)
    with (backend := Rewritten()).watching():
        rewrite_graph(graph)
    assert backend.keywords(calls.normalisation)[0]["settings"][:3] == ("rms", 3, 0.1)
    assert set(backend.names) - OF_GAINS == {"normalisation"}


@torch.no_grad()
def test_the_casts_around_it_go():
    def run(x, gain):
        return F.silu(F.normalize(x.float()).to(x.dtype) * gain)

    backend = assert_like_eager(run, *leaves(*SHAPES, dtype=torch.float16), rtol=0, atol=2e-2)
    (norm,) = backend.keywords(calls.normalisation)
    assert (norm["input"].op, norm["settings"].activation) == ("placeholder", "silu")


@pytest.mark.parametrize(
    "back_end", [kernels, in_blocks, native_kernels, pytest.param(emulated, marks=SLOWEST[0])]
)
@pytest.mark.parametrize(
    ("eps", "dtype"), [(1e-12, torch.float32), (1e-12, torch.float64), (0.5, torch.float32)]
)
def test_normalize_divides_by_eps_exactly_where_a_vector_is_shorter(back_end, eps, dtype):
    lengths = eps * torch.tensor(
        [0, 1e-9, 0.5, 0.9, 1.1, 2, 1e3, 1 / eps, math.nan], dtype=dtype, device=DEVICE
    )
    x = (F.normalize(torch.randn(2, 5, 3, 9, dtype=dtype, device=DEVICE)) * lengths).requires_grad_()
    # The factor brings every gradient to about 1, so that the tolerance means the same for each.
    factor = lengths.clamp(min=eps)

    def run(x):
        return F.normalize(x * factor, eps=eps)

    # An exported program is rewritten without its backward pass, so its gradient is the fused op's.
    model, operands = Calling(run), [(x / factor).detach().requires_grad_()]
    with back_end():
        program = voxkern.rewrite(torch.export.export(model, tuple(operands)))
        actual = observed(program.module(), run, operands)
    assert_close(actual, observed(run, run, operands), equal_nan=True)
    assert "voxkern.norm" in str(program.graph)


def test_a_cast_to_float64_is_kept():
    def run(x):
        return F.group_norm(x.double(), 1, eps=0.0).float()

    x = torch.randn(SHAPES[0], device=DEVICE) * 1e-30  # its squares underflow in float32
    assert assert_like_eager(run, x).names["normalisation"] == 1
    weight = torch.randn(3, dtype=torch.float64, device=DEVICE)
    assert_like_eager(lambda x: F.group_norm(x.to(torch.float64), 1, weight, eps=0.0).to(x.dtype), x)


LEFT = {
    "another axis": ("linalg_vector_norm", lambda x, g: F.normalize(x, dim=2)),
    "another power": ("linalg_vector_norm", lambda x, g: F.normalize(x, p=1)),
    "a floor whose square underflows": ("linalg_vector_norm", lambda x, g: F.normalize(x, eps=1e-38)),
    "a negative eps": ("rsqrt", lambda x, g: x * torch.rsqrt(x.pow(2).mean(1, True) + -1e-9)),
    "two axes": ("rsqrt", lambda x, g: x * torch.rsqrt(x.pow(2).mean((1, 2), keepdim=True) + 0.1)),
    "another's length": ("rsqrt", lambda x, g: x * torch.rsqrt((x + g).pow(2).mean(1, True) + 0.1)),
    "a gain along w": ("mul", lambda x, g: F.normalize(x) * g.flatten()),
    "a gain after a bias": ("mul", lambda x, g: (F.normalize(x) + g) * g),
}


@pytest.mark.parametrize("case", LEFT)
@torch.no_grad()
def test_others_stay(case):
    name, run = LEFT[case]
    backend = assert_like_eager(run, *leaves(*SHAPES))
    # A vector of gains takes products too, but the last op on the volume is the model's own.
    assert backend.names[name] >= 1
    assert len(backend.keywords(calls.normalisation)) == (name == "mul")
