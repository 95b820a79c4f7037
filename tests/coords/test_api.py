"""The coordinate functions' arguments, the modules, and both inside torch's machinery."""

import copy
import pickle

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import voxkern
from tests.coords.test_values import layer_of, operands_of, per_sample
from tests.harness import DEVICE
from tests.simnets.harness import both_back_ends
from voxkern.nn import AddCoords, CoordConv1d, CoordConv2d, CoordConv3d

TINY = layer_of((2, 3), (2, 1), ((1, 0), (0, 1)), radius=True, extent=per_sample(2))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"weight": torch.ones(4, 3, 1, 1)},
            ValueError,
            r"weight must be \(F, 5, H, W\), for the input's 3 channels",
        ),
        ({"radius": True}, ValueError, r"weight must be \(F, 6, H, W\).*radius=True"),
        ({"input": torch.ones(3, 4)}, ValueError, r"input must be \(N, C, H, W\) or \(C, H, W\)"),
        ({"input": torch.ones(2, 0, 4, 4)}, ValueError, "at least one channel"),
        ({"input": torch.ones(2, 3, 4, 4).cfloat()}, ValueError, "input must be one of"),
        ({"input": torch.ones(2, 3, 4, 4).double()}, ValueError, "weight must have the input's dtype"),
        ({"bias": torch.ones(5)}, ValueError, r"bias must have shape \(4,\)"),
        ({"stride": (1, 1, 1)}, ValueError, "stride must be one int or have 2 entries"),
        ({"padding": 4, "padding_mode": "reflect"}, ValueError, "padding must be at most 3"),
        ({"extent": (-1, 1)}, ValueError, r"extent must be real, with shape \(2, 2\) or \(2, 2, 2\)"),
        ({"extent": torch.ones(3, 2, 2)}, ValueError, r"with shape \(3, 2, 2\)"),
        ({"extent": [[0, 1], [0, 1e39]]}, ValueError, "extent must be finite in torch.float32"),
        ({"extent": [[0, 1], [2]]}, ValueError, "extent must be numbers"),
        ({"extent": torch.ones(2, 2, requires_grad=True)}, ValueError, "extent has no gradient"),
        ({"extent": [[0, 1], [0, torch.ones((), requires_grad=True)]]}, ValueError, "extent has no gradient"),
        ({"weight": torch.ones(0, 5, 1, 1)}, ValueError, r"must not be empty, but has shape \(0, 5, 1, 1\)"),
        ({"radius_center": torch.nan}, ValueError, "radius_center must be finite"),
        ({"radius_center": (0, 0)}, TypeError, "radius_center must be a number"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        voxkern.coord_conv2d(**{"input": torch.ones(2, 3, 4, 4), "weight": torch.ones(4, 5, 1, 1), **changes})


def test_bad_arguments_of_add_coords_and_the_modules():
    for call, message in (
        (lambda: voxkern.add_coords(torch.ones(2, 3)), "1 to 3 sizes"),
        (lambda: voxkern.add_coords(torch.ones(2, 3, 4).long()), "input must be one of"),
        (
            lambda: voxkern.add_coords(torch.ones(2, 3, 4), extent=torch.ones(2, 2)),
            r"shape \(1, 2\) or \(2, 1, 2\)",
        ),
        (lambda: CoordConv2d(4, 4, 3, groups=2), "groups must be 1"),
        (lambda: CoordConv1d(4, 4, 3, padding_mode="wrap"), "padding_mode must be one of"),
        (lambda: CoordConv3d(4, 4, (3, 3)), "kernel_size must be one int or have 3 entries"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@both_back_ends
def test_empty_and_unbatched_input(back_end):
    layer = CoordConv2d(1, 2, 2, padding="same", stride=2, radius=True, device=DEVICE)
    input = torch.randn(1, 3, 5, device=DEVICE)
    with back_end():
        assert torch.equal(
            layer(input, [[0, 1], [1, 3]]), layer(input[None], torch.tensor([[[0, 1], [1, 3]]]))[0]
        )
        assert AddCoords()(input[:0]).shape == (0, 4, 5)
        output = layer(input[None][:0])
        output.sum().backward()
    assert output.shape == (0, 2, 2, 3)
    assert not layer.weight.grad.any()


@both_back_ends
def test_autocast_narrows_the_convolution_but_not_its_coordinates(back_end):
    leaves = operands_of(TINY)[:3]
    with back_end():
        expected = TINY.in_voxkern(*(leaf.bfloat16() for leaf in leaves))
        with torch.autocast(DEVICE, torch.bfloat16):
            assert_close(TINY.in_voxkern(*leaves), expected, rtol=0, atol=0)
            assert voxkern.add_coords(leaves[0]).dtype == torch.float32


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_module_is_torchs_convolution_of_add_coords(rank):
    options = {"stride": 2, "padding": 1, "dilation": 2, "padding_mode": "circular"}
    ours = getattr(voxkern.nn, f"CoordConv{rank}d")(1, 4, 2, radius=True, **options)
    torch.manual_seed(0)
    theirs = getattr(torch.nn, f"Conv{rank}d")(2 + rank, 4, 2, **options)
    assert_close(ours.state_dict(), theirs.state_dict())
    assert b"voxkern.nn._" not in pickle.dumps(ours)
    for batch, size in (1, 1), (3, 4):
        input = torch.randn(batch, 1, *range(size, size + rank))
        assert_close(pickle.loads(pickle.dumps(ours))(input), theirs(AddCoords(radius=True)(input)))


class Port(torch.nn.Module):
    """What the two PyTorch ports compute and save."""

    def __init__(self, rank, with_unused_parameters):
        super().__init__()
        if with_unused_parameters:
            self.weight, self.bias = (
                torch.nn.Parameter(torch.ones(shape)) for shape in ((4, 2, *[3] * rank), 4)
            )
        self.conv = getattr(torch.nn, f"Conv{rank}d")(3 + rank, 4, 3, padding=1)

    def forward(self, input):
        grid = torch.stack(
            torch.meshgrid([torch.linspace(-1, 1, size) for size in input.shape[2:]], indexing="ij")
        )
        added = torch.cat([grid, (grid - 0.5).square().sum(0, keepdim=True).sqrt()])
        return self.conv(torch.cat([input, added.expand(len(input), *added.shape)], 1))


@pytest.mark.parametrize(("rank", "with_unused_parameters"), [(1, True), (2, True), (2, False)])
def test_checkpoints_of_the_ports_load(rank, with_unused_parameters):
    port = torch.nn.Sequential(Port(rank, with_unused_parameters))
    state, input = port.state_dict(), torch.randn(2, 2, *range(5, 5 + rank))
    kind, before = getattr(voxkern.nn, f"CoordConv{rank}d"), copy.deepcopy(state)
    ours = torch.nn.Sequential(kind(2, 4, 3, padding=1, radius=True, radius_center=0.5))
    ours.load_state_dict(state)
    assert_close(ours(input), port(input))
    with pytest.raises(RuntimeError, match=r"needs radius_center=0\.5"):
        kind(2, 4, 3, radius=True).load_state_dict(port[0].state_dict())
    assert_close(state, before)


def test_a_checkpoint_of_the_3d_port_is_refused():
    with pytest.raises(RuntimeError, match="sums of raw indices"):
        CoordConv3d(2, 4, 3, radius=True).load_state_dict(Port(3, True).state_dict())


def test_a_derivative_in_the_extent_raises():
    input, extent = torch.ones(1, 1, 3), torch.tensor([[0.0, 1.0]])

    def loss(extent):
        return voxkern.add_coords(input, extent=extent).sum()

    def dual():
        with forward_ad.dual_level():
            loss(forward_ad.make_dual(extent, extent))

    for derivative in (
        dual,
        lambda: torch.func.grad(loss)(extent),
        lambda: torch.func.jacfwd(loss)(extent),
        lambda: torch.vmap(loss)(extent[None].requires_grad_()).sum().backward(),
    ):
        with pytest.raises(RuntimeError, match="extent has no"):
            derivative()
