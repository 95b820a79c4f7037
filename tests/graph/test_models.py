"""Other people's models, small and randomly initialised, beside eager torch."""

import re

import pytest
import torch

from bench.models import monai, nnunet, swin_unetr
from tests.graph.harness import Rewritten, assert_like_eager, leaves
from tests.harness import DEVICE

pytestmark = [pytest.mark.sweep, pytest.mark.xdist_group("graph-models")]

SHALLOW = {"blocks_down": (1,), "blocks_bottleneck": 1, "blocks_up": (1,), "use_residual_connection": True}
# Each with the shape of an input.
MODELS = {
    "PlainConvUNet": (lambda: nnunet((4, 8)), (2, 1, 4, 6, 8)),
    "ResidualEncoderUNet": (lambda: nnunet((4, 8), residual=True), (2, 1, 4, 6, 8)),
    "UNet": (lambda: monai("UNet", 3, 1, 3, (4, 8, 8), (2, 2), num_res_units=1), (2, 1, 8, 8, 8)),
    "SegResNet": (lambda: monai("SegResNet", blocks_down=(1, 1), blocks_up=(1,)), (2, 1, 4, 6, 8)),
    "MedNeXt": (lambda: monai("MedNeXt", init_filters=4, kernel_size=3, **SHALLOW), (2, 1, 4, 6, 8)),
    "SwinUNETR": (lambda: swin_unetr(12, depths=(1,) * 4, window_size=2), (1, 1, 32, 32, 64)),
    "ResNet": (lambda: monai("resnet10", widen_factor=1 / 16, conv1_t_size=3), (2, 3, 4, 20, 20)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_step_matches_eagers_and_torch_is_left_no_convolution(name):
    pytest.importorskip("monai")
    make, shape = MODELS[name]
    backend = Rewritten()
    assert_like_eager(make().to(DEVICE, torch.float64), *leaves(shape), backend=backend)
    assert backend.names["convolution"]
    left = {*backend.names, *backend.backward_names}
    assert not [name for name in left if re.search("aten.conv|(batch|group)_norm|relu|upsample", name)]
