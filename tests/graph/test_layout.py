"""What is channels-last, and what has eager's strides."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.graph.harness import assert_like_eager, leaves
from tests.harness import DEVICE


def channels_moved_last(function):
    return lambda y: function(y.permute(0, 2, 3, 4, 1)).permute(0, 4, 1, 2, 3)


BETWEEN = {
    "arithmetic": lambda y: torch.tanh(y) * y.sigmoid() / y.size(1),
    "ELU in place": lambda y: F.elu(y, inplace=True),
    "hardswish in place": lambda y: F.hardswish(y, inplace=True),
    "a write to a slice": lambda y: (y[:, :1].mul_(2), y)[1],
    "a layer norm": channels_moved_last(lambda y: F.silu(F.layer_norm(y, (2,)))),
    "a linear layer": channels_moved_last(lambda y: F.linear(y, y.new_ones(2, 2), y.new_ones(2))),
    "contiguous": lambda y: y.contiguous().sin(),
}


@pytest.mark.parametrize("name", BETWEEN)
@torch.no_grad()
def test_calls_that_cannot_tell_need_no_copy(name):
    def run(x, w):
        return F.conv3d(BETWEEN[name](F.conv3d(x, w)), w)

    copies = assert_like_eager(run, *leaves((2, 2, 2, 3, 3), (2, 2, 1, 1, 1))).copies
    assert copies == {"of volumes for layers": 1, "with eager's strides for outputs": 1}


def test_an_activation_in_place_needs_no_copy_in_training():
    model = nn.Sequential(nn.Conv3d(2, 2, 1), nn.InstanceNorm3d(2), nn.ELU(inplace=True), nn.Conv3d(2, 2, 1))
    copies = assert_like_eager(model.to(DEVICE, torch.float64), *leaves((2, 2, 2, 3, 3))).copies
    assert copies == {
        "of volumes for layers": 2,
        "with eager's strides for outputs": 2,
    }  # in and out of each pass


@torch.library.custom_op("voxkern_tests::in_memory_order", mutates_args=())
def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((4,), (1,)).clone()


in_memory_order.register_fake(lambda tensor: tensor.new_empty(4))


@torch.no_grad()
def test_an_unknown_op_reads_eagers_memory():
    backend = assert_like_eager(
        lambda x, w: in_memory_order(F.conv2d(x, w)[1:, 1:]), *leaves((2, 2, 3, 3), (3, 2, 1, 1))
    )
    assert backend.copies["with eager's strides for in_memory_order"] == 1


@pytest.mark.parametrize("is_trained", [False, True])
def test_outputs_share_memory_as_eagers_do(is_trained):
    def run(x, w):
        y = F.conv2d(x, w)
        return y, y[:, 1:], y.clone(), x.clone(), x[1:]

    def sharing(outputs):
        return [[torch._C._is_alias_of(a, b) for b in (*outputs, operands[0])] for a in outputs]

    operands = [
        one.detach().to(memory_format=torch.channels_last) for one in leaves((2, 2, 3, 3), (3, 2, 1, 1))
    ]
    for x in operands[0], operands[0].contiguous():
        operands[0] = x.requires_grad_(is_trained)
        backend = assert_like_eager(run, *operands)
        assert sharing(torch.compile(run, backend=backend)(*operands)) == sharing(run(*operands))


@torch.no_grad()
def test_attention_over_channels_is_fused_and_reads_them_where_they_are():
    def run(x, w):
        heads = F.conv2d(x, w).flatten(2).transpose(1, 2)[:, None]
        return F.scaled_dot_product_attention(heads, heads, heads)

    backend = assert_like_eager(
        run, *leaves((2, 8, 3, 3), (8, 8, 1, 1), dtype=torch.float32), rtol=1e-3, atol=1e-3
    )
    assert sum("attention" in name for name in backend.names) == 1
    assert not [reason for reason in backend.copies if "attention" in reason]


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
