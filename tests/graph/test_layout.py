"""What is channels-last, and what has eager's strides."""

import pytest
import torch
import torch.nn.functional as F

from tests.graph.harness import assert_like_eager, leaves


def test_calls_that_cannot_tell_need_no_copy():
    def run(x, w):
        y = F.conv3d(x, w)
        return F.conv3d(torch.tanh(y) * y.sigmoid() / y.size(1), w)

    assert assert_like_eager(run, *leaves((2, 2, 2, 3, 3), (2, 2, 1, 1, 1))).names["copied"] == 1


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_views_outputs_and_gradients_have_eagers_strides(memory_format):
    def run(x, w):
        y = F.conv2d(x, w, padding=1)
        return y, y.as_strided((4,), (1,)) * 1, y.transpose(2, 3) * y.tanh()

    x, w = (
        one.detach().to(memory_format=memory_format).requires_grad_()
        for one in leaves((2, 2, 3, 3), (3, 2, 2, 2))
    )
    backend = assert_like_eager(run, x, w)
    gradients = torch.autograd.grad(torch.compile(run, backend=backend)(x, w)[0].sum(), (x, w))
    assert [one.stride() for one in gradients] == [x.stride(), w.stride()]


def test_a_result_that_autocast_widens_is_wide_for_all_but_a_convolution():
    def run(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            pooled = F.max_pool3d(F.conv3d(x, w), 2)
            return pooled, F.conv3d(pooled, w)

    assert_like_eager(
        run, torch.randint(3, (2, 2, 2, 4, 4)).float(), torch.randint(3, (2, 2, 1, 1, 1)).float()
    )
