"""A MEX whose window is a convolution's, which runs on packed powers."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.harness import DEVICE, short_id
from tests.simnets.harness import check, operands_of
from voxkern.kernels.simnets import forward, input_gradient, parameter_gradient
from voxkern.workloads.simnets import MexLayer

IMAGE = MexLayer((2, 16, 3, 4), 8, (16, 2, 3), (16, 1, 1), (0, 1, 1), use_unshared_regions=False)
VOLUME = MexLayer(
    (1, 19, 3, 2, 3),
    21,
    (19, 2, 2, 2),
    (1,) * 4,
    (0, 0, 1, 0),
    -0.5,
    True,
    math.inf,
    use_unshared_regions=False,
)
WIDE = replace(IMAGE, input=(1, 70, 1, 3), num_instances=130, blocks=(70, 1, 2), padding=(0, 0, 0))


@pytest.fixture
def never_redone(monkeypatch):
    if DEVICE == "cpu":  # only the interpreter lets a kernel's helper be replaced
        for module in forward, input_gradient, parameter_gradient:
            monkeypatch.setattr(module, "_tile", mock.Mock(side_effect=AssertionError("it was redone")))


@pytest.mark.usefixtures("never_redone")
@pytest.mark.parametrize(
    ("layer", "dtype", "layout"),
    [
        pytest.param(IMAGE, torch.float32, "channels_last", marks=pytest.mark.versions),
        (IMAGE, torch.float16, "contiguous"),
        (VOLUME, torch.float32, "contiguous"),
        (VOLUME, torch.bfloat16, "channels_last"),
        (WIDE, torch.float32, "channels_last"),
    ],
    ids=short_id,
)
def test_voxels_far_apart_in_value_need_no_other_kernel(layer, dtype, layout):
    operands = operands_of(layer, dtype, layout)
    if dtype == torch.float32:
        operands[0] += 100 * torch.randint_like(operands[0][:, :1], -3, 3)
    check(layer, operands)


@pytest.mark.parametrize("fault", ["underflow", "cancellation", "nan", "a learnt epsilon"])
def test_a_doubted_pass_is_redone(fault):
    layer = replace(IMAGE, input=(1, 16, 2, 2), epsilon=1e-5 if fault == "cancellation" else 1.0)
    operands = operands_of(layer, epsilon=2.0 if fault == "a learnt epsilon" else None)
    if fault == "underflow":
        for operand in operands[:2]:
            operand *= 256
    if fault == "nan":
        operands[0][0, 3, 0, 0] = math.nan
    check(layer, operands)


def test_a_window_that_spans_an_axis():
    """Its stride along that axis counts as the window's length."""
    layer = replace(IMAGE, input=(1, 16, 2, 3), padding=(0, 0, 0), blocks=(16, 2, 2))
    check(layer, operands_of(layer))
