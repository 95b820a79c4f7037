"""Changes in place, and calls that return their operand."""

import pytest
import torch
import torch.nn.functional as F

from tests.graph.harness import assert_like_eager, leaves


def test_those_of_a_new_tensor_are_folded_and_its_later_readers_see_them():
    def run(x, w):
        y = F.dropout(F.conv2d(x, w), 0.5, False).contiguous().to(x.dtype)
        y += x
        F.leaky_relu(y, 0.2, True)
        return y

    assert assert_like_eager(run, *leaves((2, 2, 3, 3), (2, 2, 1, 1))).names == {"convolution": 1}


def earlier_reader(x, w):
    y = F.conv2d(x, w)
    return y * 2, y.relu_()


def alias(x, w):
    y = F.conv2d(x, w)
    view = y.view(2, -1)
    y.relu_()
    return view + 1, F.conv2d(y, w)


def through_a_view(x, w):
    y = F.conv2d(x, w)
    y[:, 0] = 1
    return F.conv2d(y.relu(), w)


def operand_changes_before_the_sum(x, w):
    own = x.sin()
    y = F.conv2d(own.detach(), w.detach())
    own.mul_(2)
    return y + own


def part_changes_after_the_concatenation(x, w):
    part = x[:, :1] * 2
    whole = torch.cat([part, part], 1)
    part.add_(1)
    return F.conv2d(whole, w), part


def without_gradients(x, w):
    y = F.conv2d(x, w)
    with torch.no_grad():
        y.relu_()
    return y


def of_a_fused_result(x, w):
    return F.leaky_relu(F.conv2d(x, w)).mul_(-1)


CASES = [
    earlier_reader,
    alias,
    through_a_view,
    operand_changes_before_the_sum,
    part_changes_after_the_concatenation,
    without_gradients,
    of_a_fused_result,
]


@pytest.mark.parametrize("run", CASES)
def test_others_keep_their_effects(run):
    assert assert_like_eager(run, *leaves((2, 2, 3, 3), (2, 2, 1, 1))).names["convolution"]


def test_a_norm_updates_its_statistics_before_their_next_reader():
    def run(x):
        mean, variance = x.new_zeros(2), x.new_ones(2)
        y, seen = F.batch_norm(x, mean, variance, training=True), mean * 2
        return y.relu(), seen

    assert_like_eager(run, *leaves((2, 2, 3)))
