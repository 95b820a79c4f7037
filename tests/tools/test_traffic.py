"""The traffic counter, and what it counts for nnU-Net's training step."""

import pytest
import torch

import voxkern
from bench.models import MODELS
from bench.traffic import count, totals, training_step

PLAIN = MODELS["PlainConvUNet"]
pytestmark = pytest.mark.xdist_group("models")


def test_an_op_counts_its_tensors_once_and_a_view_nothing():
    volume = torch.empty(2, 8, 4, 4, 16)
    counted = count(
        lambda: voxkern.interpolate((volume + volume[:1].expand_as(volume)).transpose(2, 3), scale_factor=2)
    )
    assert [step.bytes / volume.nbytes for step in counted] == [2.5, 9]
    assert counted[1].name.endswith("interpolate_kernel")


def repacked_channels(steps):
    """Of each volume that is copied. They are cubes in a batch of 2, which no weight is."""
    copies = [step for step in steps if step.kind == "Repacks" or step.name in ("clone", "copy_")]
    shapes = [shape for step in copies for shape in step.shapes if len(shape) > 4 and shape[0] == 2]
    return {shape.numel() // (2 * shape[2] ** 3) for shape in shapes}


def test_nnunet_in_channels_last_repacks_nothing_between_layers_and_moves_less_than_torch():
    pytest.importorskip("dynamic_network_architectures")
    ours = training_step(PLAIN, channels_last=True)
    assert max(repacked_channels(ours)) <= 4  # the scan and the classes' gradients, padded to a vector
    assert max(repacked_channels(training_step(PLAIN, channels_last=False))) >= 32
    assert sum(step.bytes for step in ours) < 0.8 * sum(step.bytes for step in training_step(PLAIN))


def test_time_is_the_longer_of_the_products_and_the_bytes_and_the_peak_is_what_is_held():
    volume, weight = torch.empty(1, 512, 8, 32, 32).half(), torch.empty(512, 512, 3, 3, 3).half()
    for conv in torch.conv3d, voxkern.conv3d:
        steps = count(lambda conv=conv: conv(volume, weight, padding=1))
        assert sum(step.flops for step in steps) == 2 * volume.numel() * 512 * 27
    assert totals(count(lambda: volume.sin().sin().sin())) == (
        6 * volume.nbytes / 1e9,
        pytest.approx(6 * volume.nbytes / 3e9),
        2 * volume.nbytes / 1e9,
    )


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["PlainConvUNet", "ResidualEncoderUNet"])
def test_the_back_end_leaves_torch_no_layer_of_an_nnunet_and_repacks_nothing_between_them(name):
    pytest.importorskip("dynamic_network_architectures")
    steps = training_step(MODELS[name], through_back_end=True)
    torchs = {step.name for step in steps if not step.name.startswith("voxkern")}
    assert not [one for one in torchs if any(part in one for part in ("conv", "norm", "relu", "pool"))]
    assert max(repacked_channels(steps)) <= 4
    assert not [
        step for step in steps if step.name == "cat" and len(step.shapes[0]) > 4 and step.shapes[0][0] == 2
    ]
    if name == "PlainConvUNet":
        assert all(own <= most for own, most in zip(totals(steps), (27, 13.5, 0.7 * 4.8), strict=True))
