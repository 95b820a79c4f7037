"""The forward pass: lays the operands out for the layer's form, and launches its kernel."""

import torch

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import Axis
from voxkern.kernels.conv import forms, pointwise
from voxkern.kernels.conv.config import ConvConfig, DepthwiseConfig
from voxkern.kernels.conv.operand import Operand
from voxkern.kernels.conv.unfold import unfold, unfold_lines
from voxkern.kernels.conv.walk import Addend, convolve
from voxkern.kernels.pack import Packed, pack


def forward(
    input: Operand,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    output: torch.Tensor,
    geometry: ConvGeometry,
    config: ConvConfig | DepthwiseConfig,
    *,
    history: torch.Tensor | None = None,
    addend: Addend | None = None,
) -> None:
    """`geometry` counts the frames of `history`, which come before the input's."""
    groups, tf32 = geometry.groups, input.tf32
    bias = None if bias is None else bias.contiguous()
    if isinstance(config, ConvConfig) and forms.is_pointwise(geometry) and addend is None:
        pointwise.scatter(
            input, pack(weight, 1, tf32).data.flatten(0, 4), bias, output, geometry.axes, config
        )
        return

    operands = [input] if history is None else [input, Operand(history, tf32)]
    if isinstance(config, DepthwiseConfig):
        filters = pack(weight.transpose(0, 1), groups, tf32, across_groups=True).data.movedim(4, 0)
        sources = [operand.packed(groups, across_groups=True) for operand in operands]
    elif forms.is_thin(geometry, output.dtype):
        taps = geometry.axes[2].taps
        filters = unfold_lines(weight, Axis(taps, taps, taps, 1, 0, 0), "zeros", tf32).data.movedim(4, 0)
        sources = [unfold(operand, geometry) for operand in operands]
        geometry = forms.unfolded(geometry)
    else:
        filters = pack(weight, 1, tf32).data.squeeze(4).unflatten(0, (groups, -1))
        sources = [operand.packed(groups) for operand in operands]
    if sources[0].pitch != sources[-1].pitch:
        sources = [_densely(source) for source in sources]
    convolve(
        sources[0],
        filters,
        bias,
        output,
        geometry.axes,
        config,
        padding_modes=geometry.padding_modes,
        history=None if history is None else sources[1],
        addend=addend,
    )


def _densely(source: Packed) -> Packed:
    """A view of some of a tensor's channels becomes a copy."""
    return source._replace(data=source.data.contiguous(), pitch=source.data.shape[4] * source.channels)
