"""The traffic counter, and what it counts for nnU-Net's training step."""

import pytest
import torch

import voxkern
from bench.traffic import count, nnunet_step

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
    ours = nnunet_step(channels_last=True)
    assert max(repacked_channels(ours)) <= 4  # the scan and the classes' gradients, padded to a vector
    assert max(repacked_channels(nnunet_step(channels_last=False))) >= 32
    assert sum(step.bytes for step in ours) < 0.8 * sum(step.bytes for step in nnunet_step())
