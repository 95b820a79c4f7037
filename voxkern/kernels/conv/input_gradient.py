"""The input gradient: the forward kernel on the output gradient, with the filters reversed and transposed.

    dx[n, c, o * stride + k * dilation - before] += dy[n, f, o] * w[f, c, k]

Each stride phase of dx is one stride-1 convolution, written to a strided view, so no zeros are inserted.
Where windows do not overlap, all the phases are one GEMM. With a bias, this is a transposed convolution.
"""

import itertools
from collections.abc import Sequence
from typing import TypeAlias

import torch

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import Axis, gradient_phases
from voxkern.kernels.conv import forms, pointwise
from voxkern.kernels.conv.config import ConvConfig, DepthwiseConfig
from voxkern.kernels.conv.operand import Operand
from voxkern.kernels.conv.walk import convolve
from voxkern.kernels.pack import Packed, pack
from voxkern.portable.formats import accumulator_dtype
from voxkern.portable.padding import add_border, fold_padding

_Config: TypeAlias = ConvConfig | DepthwiseConfig


def input_gradient(
    dy: Operand,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    dx: torch.Tensor,
    geometry: ConvGeometry,
    config: _Config,
) -> None:
    groups, is_depthwise = geometry.groups, isinstance(config, DepthwiseConfig)
    bias = None if bias is None else bias.contiguous()
    packed = pack(weight.transpose(0, 1), groups, dy.tf32, across_groups=is_depthwise).data
    if isinstance(config, ConvConfig) and forms.has_disjoint_windows(geometry):
        if any(axis.output_size * axis.taps < axis.size for axis in geometry.axes):
            _fill_unreached(dx, bias)
        pointwise.scatter(dy, packed.flatten(0, 4), bias, dx, geometry.axes, config)
        return
    filters = packed.permute(0, 4, 1, 2, 3, 5) if is_depthwise else packed.permute(4, 0, 1, 2, 3, 5)
    source = dy.packed(groups, across_groups=is_depthwise)
    _write_phases(source, filters, bias, dx, geometry.axes, config)
    _add_borders(source, filters, dx, geometry, config)


def _fill_unreached(dx: torch.Tensor, bias: torch.Tensor | None) -> None:
    if bias is None:
        dx.zero_()
    else:
        dx.copy_(bias.view(-1, 1, 1, 1))


def _write_phases(
    dy: Packed,
    filters: torch.Tensor,
    bias: torch.Tensor | None,
    dx: torch.Tensor,
    axes: Sequence[Axis],
    config: _Config,
) -> None:
    phases = [gradient_phases(axis) for axis in axes]
    if any(len(found) < min(axis.stride, axis.size) for found, axis in zip(phases, axes, strict=True)):
        _fill_unreached(dx, bias)
    for t, h, w in itertools.product(*phases):
        taps = filters[:, :, t.taps, h.taps, w.taps]
        entries = dx[:, :, t.entries, h.entries, w.entries]
        convolve(dy, taps, bias, entries, (t.axis, h.axis, w.axis), config, reverse_taps=True)


def _add_borders(
    dy: Packed, filters: torch.Tensor, dx: torch.Tensor, geometry: ConvGeometry, config: _Config
) -> None:
    """Add the gradient of padding that copies the input, from six thin slabs and no padded volume."""
    axes, modes = geometry.axes, geometry.padding_modes
    for index, axis in enumerate(axes):
        if modes[index] == "zeros":
            continue
        # A slab spans the padding of the later axes, so each edge and corner is in exactly one.
        copied = [other for other in range(index + 1, 3) if modes[other] != "zeros"]
        around = [side.section(0, side.padded_size) if at in copied else side for at, side in enumerate(axes)]
        for leading, start, width in (True, 0, axis.before), (False, axis.before + axis.size, axis.after):
            if width == 0:
                continue
            box = [*around[:index], axis.section(start, width), *around[index + 1 :]]
            slab = dx.new_empty(
                *dx.shape[:2], *(side.size for side in box), dtype=accumulator_dtype(dx.dtype)
            )
            _write_phases(dy, filters, None, slab, box, config)
            for other in copied:
                slab = fold_padding(slab, other + 2, axes[other], modes[other])
            add_border(dx, slab, index + 2, modes[index], leading=leading)
