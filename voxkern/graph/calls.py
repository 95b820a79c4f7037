"""The calls that stand in a graph while it is rewritten. `layout.py` then traces each down to voxkern's ops.

The rewrites edit a layer's keywords. A layer returns its results by name: "output" is the value of its own
node, and `result` nodes stand for the others, whose names it is given as `needs`. Its volumes arrive in the
dtype and the memory format that it runs in. A backward pass is a layer of its own, so that each rewrite has
only to keep values. It calls the same function as the op's derivative.
"""

from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from voxkern.geometry.activation import NO_ACTIVATION, Activation
from voxkern.ops import fused, views
from voxkern.ops.conv import UNIT_AXES
from voxkern.ops.library.conv import ConvSettings
from voxkern.ops.library.fused_conv import affine_conv3d, fused_conv3d, gradients_by_part
from voxkern.ops.library.norm import NormSettings, norm, norm_gradients
from voxkern.ops.library.normed_conv import Norm, Normed, normed_conv3d, normed_gradients
from voxkern.portable.norm.formulas import NormOperands

_Results: TypeAlias = dict[str, Any]
_NormedInput: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None, Norm]  # moments, weight, bias, settings


def result(layer: _Results, name: str) -> NoReturn:
    raise AssertionError("`layout.py` replaces this node")


def with_eager_strides(tensor: Tensor, reader: str) -> NoReturn:
    """Mark a tensor whose strides `reader` can see. The node's value keeps those from before the rewrites."""
    raise AssertionError("`layout.py` replaces this node")


def convolution(
    needs: set[str],
    *,
    parts: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    settings: ConvSettings,
    history: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation = NO_ACTIVATION,
    affine: Tensor | None = None,
    normed: _NormedInput | None = None,
) -> _Results:
    """Give "output", the activation's input as "sums", and the output's "moments", in any rank."""
    rank, sums, moments = weight.dim() - 2, None, None
    weight, residual, *parts = _as_volumes(weight, residual, *parts)
    if affine is not None:
        output = affine_conv3d(parts, weight, bias, history, residual, affine, activation, settings)
    elif normed is not None:
        operands = Normed(parts[0], *normed[:3]), weight, bias, normed[3]
        output, moments = normed_conv3d(*operands, "moments" in needs, settings)
    elif needs & {"sums", "moments"}:
        output, sums, moments = fused_conv3d(
            parts, weight, bias, history, residual, "sums" in needs, "moments" in needs, activation, settings
        )
    else:
        output = fused.convolve(parts, weight, bias, history, residual, activation, settings)
    return _with_rank({"output": output, "sums": sums, "moments": moments}, rank)


def convolution_backward(
    needs: set[str],
    *,
    grad_output: Tensor,
    parts: Sequence[Tensor],
    weight: Tensor,
    settings: ConvSettings,
    history: Tensor | None = None,
    normed: _NormedInput | None = None,
) -> _Results:
    """Give the gradients of "inputs[0]" and so on, "weight", "bias" and "history", with no epilogue."""
    rank = weight.dim() - 2
    weight, grad_output, *parts = _as_volumes(weight, grad_output, *parts)
    if normed is None:
        return _with_rank(gradients_by_part(needs, grad_output, parts, weight, history, settings), rank)
    needs = {"input" if name == "inputs[0]" else name for name in needs}
    found = normed_gradients(needs, grad_output, Normed(parts[0], *normed[:3]), weight, normed[3], settings)
    return _with_rank(found | {"inputs[0]": found.get("input")}, rank)


def _as_volumes(weight: Tensor, *others: Tensor | None) -> list[Any]:
    units = UNIT_AXES[weight.dim() - 2]
    return [None if tensor is None else views.as_volume(tensor, units) for tensor in (weight, *others)]


def _with_rank(found: _Results, rank: int) -> _Results:
    return {
        name: views.with_rank(tensor, rank, UNIT_AXES[rank]) if tensor.dim() == 5 else tensor
        for name, tensor in found.items()
        if tensor is not None
    }


def normalisation(needs: set[str], *, settings: NormSettings, **operands: Any) -> _Results:
    """Give "output" and the pooled "moments". `operands` are the fields of `NormOperands`."""
    return dict(zip(("output", "moments"), norm(NormOperands(**operands), settings), strict=True))


def normalisation_backward(
    needs: set[str], *, grad_output: Tensor, settings: NormSettings, **operands: Any
) -> _Results:
    """Give the operands' gradients, by their names."""
    return norm_gradients(grad_output, NormOperands(**operands), settings, needs)


def resampling(needs: set[str], *, op: Any, input: Tensor, others: Sequence[Any], settings: Any) -> _Results:
    """Run a pooling or an interpolation, forward or backward. Give "output", and max pooling's "argmax"."""
    found = op(views.as_volume(input), *others, *settings)
    output, argmax = (found, None) if isinstance(found, torch.Tensor) else found
    return {"output": views.with_rank(output, input.dim() - 2), "argmax": argmax}


CONVOLUTIONS = convolution, convolution_backward
NORMS = normalisation, normalisation_backward
LAYERS = *CONVOLUTIONS, *NORMS, resampling
