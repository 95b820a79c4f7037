"""The real nnU-Net under `voxkern run`, in the environment that `make exhaustive` sets up for it."""

import os
import re
import subprocess

import pytest

from tests.harness import DEVICE, ROOT

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.exhaustive,
    pytest.mark.skipif("NNUNET_PYTHON" not in os.environ, reason="`make exhaustive` installs nnU-Net"),
]


def test_nnunet_trains_and_predicts_through_voxkern_and_gives_stock_labels(tmp_path):
    # With empty caches, the lines count the convolutions.
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    command = [os.environ["NNUNET_PYTHON"], "-m", "examples.nnunet_brain", "--folder", tmp_path]
    finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr

    training, prediction = re.findall(r"voxkern: compiled .*", finished.stderr)
    for line in training, prediction:
        assert re.search(r"took ([1-9]\d*) of \1 convolutions", line), line
        assert "left" not in line
    # Two predictions of only background would agree too.
    scores = re.search(r"grey matter (\S+), white matter (\S+)", finished.stdout).groups()
    assert min(map(float, scores)) > 0.5
    # nnU-Net sums its logits in float16, so near-ties may round either way. A GPU also computes in float16.
    compiled, direct = re.findall(r"(\d+) of (\d+) labels differ", finished.stdout)
    for differing, total in compiled, direct:
        assert int(differing) / int(total) < (1e-4 if DEVICE == "cpu" else 1e-3)


RESAMPLING = """
import torch
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape
from examples.nnunet_labels import resampled_labels

torch.manual_seed(0)
logits = torch.randn(5, 7, 9, 11, dtype=torch.float64)
for size in [16, 20, 13], [7, 20, 13], [4, 5, 30], [7, 9, 11]:
    for spacing in [1, 1, 1], [5, 1, 1], [1, 5, 1], [1, 1, 5], [5, 5, 1]:
        for spacings in (spacing, [1, 1, 1]), ([1, 1, 1], spacing):
            scores = resample_data_or_seg_to_shape(logits, size, *spacings, order=1, force_separate_z=None)
            labels = resampled_labels(logits, size, *spacings)
            assert labels.tolist() == scores.argmax(0).tolist(), (size, spacings)
"""


def test_the_recipe_resamples_as_nnunet_does_with_thick_slices_along_any_axis():
    finished = subprocess.run(
        [os.environ["NNUNET_PYTHON"], "-c", RESAMPLING], cwd=ROOT, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
