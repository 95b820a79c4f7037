"""A 1x1x1 convolution of a channels-last input, as matrix products."""

from typing import Any

import torch
from torch import Tensor

from voxkern.portable.formats import new_like


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).flatten(0, -2)


def _product(source: Tensor, matrix: Tensor) -> Tensor:
    result = new_like(source, (len(source), matrix.shape[1], *source.shape[2:]), channels_last=True)
    torch.mm(_as_rows(source), matrix, out=_as_rows(result))
    return result


def forward(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output = _product(input, weight.flatten(1).T)
    if bias is not None:
        _as_rows(output).add_(bias)
    return output


def backward(grad_output: Tensor, input: Tensor, weight: Tensor, wanted: list[bool]) -> tuple[Any, Any, Any]:
    rows = _as_rows(grad_output)
    return (
        _product(grad_output, weight.flatten(1)) if wanted[0] else None,
        (rows.T @ _as_rows(input)).view(weight.shape) if wanted[1] else None,
        rows.sum(0) if wanted[2] else None,
    )
