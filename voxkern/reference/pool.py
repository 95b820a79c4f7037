"""Pooling by its definition, in float64. Autograd supplies the gradients."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def max_pool(
    input: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int],
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return each window's maximum and its flat index. The first of equal values wins, or the last NaN."""
    x = input.double().flatten(2)
    best, argmax = torch.tensor(-math.inf, dtype=torch.float64), torch.tensor(-1)
    for index, is_input, _ in _taps(input.shape[2:], kernel, stride, padding, dilation, ceil_mode):
        value = x.detach()[:, :, index]
        wins = is_input & ((argmax < 0) | (value > best) | value.isnan())
        best, argmax = torch.where(wins, value, best), torch.where(wins, index, argmax)
    return x.gather(2, argmax.flatten(2)).reshape(argmax.shape), argmax


def avg_pool(
    input: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int],
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Divide each window's sum by its number of taps in the input, or in the padded input."""
    x = input.double().flatten(2)
    total, count = x.new_zeros(()), torch.tensor(0)
    for index, is_input, is_padded in _taps(input.shape[2:], kernel, stride, padding, dilation, ceil_mode):
        total = total + torch.where(is_input, x[:, :, index], 0)
        count = count + (is_padded if count_include_pad else is_input)
    return total / (divisor_override or count)


def _taps(
    size: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield each tap's flat index in every window, and whether it is in the input and the padded input."""
    starts = []
    for length, taps, step, (before, after), gap in zip(size, kernel, stride, padding, dilation, strict=True):
        allowed = step - 1 if ceil_mode else 0  # how far a window may extend past the padding
        fitting = [s for s in range(-before, length, step) if s + (taps - 1) * gap < length + after + allowed]
        starts.append(torch.tensor(fitting))
    corners = torch.meshgrid(starts, indexing="ij")
    for tap in itertools.product(*map(range, kernel)):
        index, is_input, is_padded = torch.tensor(0), torch.tensor(True), torch.tensor(True)
        for corner, k, gap, length, (_, after) in zip(corners, tap, dilation, size, padding, strict=True):
            position = corner + k * gap
            index = index * length + position.clamp(0, length - 1)
            is_input = is_input & (position >= 0) & (position < length)
            is_padded = is_padded & (position < length + after)
        yield index, is_input, is_padded
