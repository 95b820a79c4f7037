"""Convolution by its definition, in float64. Autograd supplies the gradients."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int],
    groups: int = 1,
    padding_mode: str | Sequence[str] = "zeros",
) -> Tensor:
    """y[n, f, o] = bias[f] + sum over c, k of padded[n, c, o * stride + k * dilation] * weight[f, c, k]."""
    padded = input.double()
    for at, (before, after) in enumerate(padding):
        mode = padding_mode if isinstance(padding_mode, str) else padding_mode[at]
        padded = _pad(padded, 2 + at, before, after, mode)
    padded = padded.unflatten(1, (groups, -1))
    filters = weight.double().unflatten(0, (groups, -1))
    kernel = weight.shape[2:]

    output: Tensor = padded.new_zeros(())
    for tap in itertools.product(*map(range, kernel)):
        under_tap = [
            slice(k * d, size - (taps - 1 - k) * d, s)
            for k, taps, size, s, d in zip(tap, kernel, padded.shape[3:], stride, dilation, strict=True)
        ]
        output = output + torch.einsum("ngc...,gfc->ngf...", padded[..., *under_tap], filters[..., *tap])
    output = output.flatten(1, 2)
    return output if bias is None else output + bias.double().reshape(-1, *[1] * len(kernel))


def _pad(tensor: Tensor, dim: int, before: int, after: int, mode: str) -> Tensor:
    planes = tensor.unbind(dim)
    last = len(planes) - 1

    def plane(index: int) -> Tensor:
        if 0 <= index <= last:
            return planes[index]
        if mode == "reflect":
            return planes[-index if index < 0 else 2 * last - index]
        if mode == "replicate":
            return planes[0 if index < 0 else last]
        if mode == "circular":
            return planes[index % len(planes)]
        return torch.zeros_like(planes[0])

    return torch.stack([plane(index) for index in range(-before, len(planes) + after)], dim)


def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int],
    groups: int = 1,
) -> Tensor:
    """y[n, f, i * stride + k * dilation - before] += input[n, c, i] * weight[c, f, k], plus bias[f].

    `padding` is cropped from the ends. A negative `after` adds elements, as output padding does.
    """
    x, filters = input.double().unflatten(1, (groups, -1)), weight.double().unflatten(0, (groups, -1))
    kernel = weight.shape[2:]
    reach = [(size - 1) * step + 1 for size, step in zip(input.shape[2:], stride, strict=True)]
    uncropped = [r + (taps - 1) * d for r, taps, d in zip(reach, kernel, dilation, strict=True)]
    allocated = [size + max(-after, 0) for size, (_, after) in zip(uncropped, padding, strict=True)]

    output = x.new_zeros(len(input), groups, weight.shape[1], *allocated)
    for tap in itertools.product(*map(range, kernel)):
        fed = [slice(k * d, k * d + r, s) for k, d, r, s in zip(tap, dilation, reach, stride, strict=True)]
        output[:, :, :, *fed] += torch.einsum("ngc...,gcf->ngf...", x, filters[..., *tap])
    kept = [slice(before, size - after) for size, (before, after) in zip(uncropped, padding, strict=True)]
    cut: Tensor = output[:, :, :, *kept].flatten(1, 2)
    return cut if bias is None else cut + bias.double().reshape(-1, *[1] * len(kernel))


def causal_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int],
    groups: int = 1,
    padding_mode: str | Sequence[str] = "zeros",
    time_padding_mode: str = "zeros",
) -> Tensor:
    """Convolve a whole clip causally in time. `padding` applies to H and W."""
    padded = _pad(input.double(), 2, (weight.shape[2] - 1) * dilation[0], 0, time_padding_mode)
    modes = padding_mode if isinstance(padding_mode, str) else [time_padding_mode, *padding_mode]
    return conv(padded, weight, bias, stride, [(0, 0), *padding], dilation, groups, modes)
