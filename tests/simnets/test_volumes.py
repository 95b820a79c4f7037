"""The arguments and the modules of MEX and similarity on volumes. `test_values` has their values."""

import copy

import pytest
import torch
from torch.testing import assert_close

import voxkern
from tests.harness import DEVICE
from voxkern.nn import Mex, Similarity


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def test_a_volume_of_one_plane_is_an_image():
    image, templates, offsets = randn(2, 3, 4, 6), randn(5, 3, 2, 2), randn(30, 4, 2, 2, 2)
    found = voxkern.similarity(image[:, :, None], templates[:, :, None], templates[:, :, None].abs())
    assert_close(found[:, :, 0], voxkern.similarity(image, templates, templates.abs()))
    assert voxkern.mex_offsets_shape((2, 3, 1, 4, 6), 4, (2, 1, 2, 2)) == (30, 4, 2, 1, 2, 2)
    assert_close(voxkern.mex(image[:, :, None], offsets[:, :, :, None])[:, :, 0], voxkern.mex(image, offsets))


@pytest.mark.parametrize(
    ("make", "shape", "output"),
    [
        (lambda: Similarity(4), (4, 2, 3, 3, 3), (4, 4, 6, 8)),
        (lambda: Similarity(4, blocks=(1, 2, 3), strides=2, padding=0), (4, 2, 1, 2, 3), (4, 2, 3, 3)),
        (lambda: Mex(3, use_unshared_regions=False), (1, 3, 1, 1, 1, 1), (6, 4, 6, 8)),
        (lambda: Mex(3, blocks=(2, 2, 2), strides=(2, 2, 2)), (24, 3, 2, 2, 2, 2), (3, 2, 3, 4)),
        (
            lambda: Mex(1, "same", blocks=(1, 3, 1, 1), unshared_offset_region=2),
            (16, 1, 1, 3, 1, 1),
            (2, 4, 6, 8),
        ),
    ],
)
def test_a_module_takes_its_rank_from_its_first_input_or_a_checkpoint(make, shape, output):
    layer, volume = make().to(DEVICE), randn(1, 2, 4, 6, 8)
    found = layer(volume)
    assert (next(layer.parameters()).shape, found.shape[1:]) == (shape, output)
    if isinstance(layer, Mex):
        assert_close(layer.offsets.exp().flatten(2).sum(2).cpu(), torch.ones(shape[:2]))
    (fresh := make().to(DEVICE)).load_state_dict(layer.state_dict())
    for twin in fresh, copy.deepcopy(layer).to(memory_format=torch.channels_last_3d):
        with pytest.raises(ValueError, match=r"input must be \(N, C, D, H, W\) for this layer"):
            twin(volume[:, :, 0])
        assert_close(twin(volume), found)


def test_templates_are_fitted_to_a_volumes_patches():
    layer = Similarity(2, blocks=2, strides=2, padding=0)
    volumes = torch.tensor([-1.0, 3.0]).view(2, 1, 1, 1, 1) + 0.01 * torch.randn(2, 1, 8, 8, 8)
    layer.initialize_from_data(volumes)
    assert layer.templates.shape == (2, 1, 2, 2, 2)
    assert_close(
        layer.templates.flatten(1).mean(1).sort().values, torch.tensor([-1.0, 3.0]), atol=0.01, rtol=0
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: voxkern.similarity(x, x[:, :, 0], x[:, :, 0]),
            r"templates must be \(instances, C, d, h, w\)",
        ),
        (lambda x: voxkern.similarity(x[:, :, 0], x, x), r"templates must be \(instances, C, h, w\)"),
        (lambda x: voxkern.similarity(x, x, x, strides=(1, 1)), r"strides must be an int or \(d, h, w\)"),
        (lambda x: voxkern.mex(x, x), r"offsets must be \(regions, instances, c, d, h, w\)"),
        (lambda x: voxkern.mex(x, x[None], padding=(1, 1)), r"padding must be \(c, d, h, w\) or \(d, h, w\)"),
        (lambda x: voxkern.mex(x[:, :, :1], x[None]), "on the depth a block spans 2"),
        (lambda x: Similarity(2, blocks=(1, 1))(x), r"blocks must be an int or \(d, h, w\)"),
    ],
)
def test_mixed_ranks_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(randn(1, 2, 2, 2, 2))


@pytest.mark.parametrize("epsilon", [1e-4, -2.0, 30.0])
@pytest.mark.parametrize("softmax_mode", [False, True])
def test_second_derivatives_beside_neutral_padding(epsilon, softmax_mode):
    def run(input, offsets, scale):
        outside = {"padding": (0, 1, 0, 0), "blocks_out_of_bounds_value": -epsilon * torch.inf}
        options = outside if abs(epsilon) > 1 else {}
        found = voxkern.mex(
            input, offsets, None, softmax_mode, epsilon=scale * epsilon, use_unshared_regions=False, **options
        )
        return found * min(abs(epsilon), 1)

    leaves = [
        one.double().requires_grad_()
        for one in (randn(1, 2, 2, 1, 2), randn(1, 4, 2, 2, 1, 1), randn() * 0 + 1)
    ]
    assert torch.autograd.gradgradcheck(run, leaves, check_fwd_over_rev=True)
