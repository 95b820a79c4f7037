"""Convolution and its gradients on torch's own kernels. Callers correct the results' dtype and strides."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern import _torch
from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import UNIT_AXIS, Axis, ceil_div
from voxkern.portable import cpu, depthwise
from voxkern.portable.formats import in_format
from voxkern.portable.padding import fold_padding, padded


class _Setup(NamedTuple):
    unit_dims: tuple[int, ...]  # squeezed first, since torch has faster kernels at ranks 1 and 2
    copied: tuple[tuple[Axis, str], ...]  # the padding that needs a copy, and its mode; empty if none does
    inner: ConvGeometry  # the convolution that is left for torch
    window: tuple[Any, ...]  # its stride, padding, dilation, transposed, output_padding and groups


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: ConvGeometry) -> Tensor:
    setup = _setup(geometry)
    input, weight = _prepared(setup, _upsampled(input, geometry), weight)
    bias = None if bias is None else bias.to(input.dtype).contiguous()
    if not geometry.transposed:
        output = _convolve(padded(input, setup.copied), weight, bias, setup)
    elif setup.copied:
        # oneDNN's transposed kernels are slower with a bias, but adding it later rounds half precision twice.
        fused_bias = bias if input.element_size() == 2 else None
        output = _zero_padded(_convolve(input, weight, fused_bias, setup), setup, sign=-1)
        if fused_bias is not None:
            _fill_unreached(output, fused_bias, setup)
        elif bias is not None:
            output += bias.view(-1, *[1] * len(setup.copied))
    else:
        output = _convolve(input, weight, bias, setup)
    return _with_unit_axes(output, setup)


def backward(
    grad_output: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, wanted: list[bool]
) -> tuple[Tensor | None, ...]:
    """Return the gradients of the input, the weight and the bias, with None for those not `wanted`."""
    setup = _setup(geometry)
    input, weight, grad_output = _prepared(setup, _upsampled(input, geometry), weight, grad_output)
    if geometry.transposed and setup.copied:
        uncropped = _zero_padded(in_format(grad_output, grad_output.stride(1) == 1), setup)
        d_input, d_weight, _ = _gradients(uncropped, input, weight, [*wanted[:2], False], setup)
        d_bias = grad_output.sum([0, *range(2, grad_output.dim())]) if wanted[2] else None
    else:
        gradients = _gradients(grad_output, padded(input, setup.copied), weight, wanted, setup)
        d_input, d_weight, d_bias = gradients
        for dim, (axis, mode) in enumerate(setup.copied if wanted[0] else (), start=2):
            d_input = fold_padding(d_input, dim, axis, mode)
    # Some of torch's back ends return gradients that were not asked for.
    return (
        _downsampled(_with_unit_axes(d_input, setup), geometry) if wanted[0] else None,
        _with_unit_axes(d_weight, setup) if wanted[1] else None,
        d_bias if wanted[2] else None,
    )


def _upsampled(input: Tensor, geometry: ConvGeometry) -> Tensor:
    if geometry.upsample is None:
        return input
    # "nearest" picks the wrong elements for some factors, such as 41.
    size = [axis.size for axis in geometry.axes]
    upsampled: Tensor = torch.nn.functional.interpolate(input, size, mode="nearest-exact")
    return upsampled


def _downsampled(gradient: Tensor, geometry: ConvGeometry) -> Tensor:
    return _torch.nearest_exact_backward(gradient, geometry.input_shape) if geometry.upsample else gradient


def _convolve(input: Tensor, weight: Tensor, bias: Tensor | None, setup: _Setup) -> Tensor:
    if cpu.should_sum_taps(input, setup.inner):
        return depthwise.forward(input, weight, bias, setup.inner)
    if cpu.should_force_onednn(input, weight, setup.inner, setup.window):
        stride, padding, dilation, *_, groups = setup.window
        return torch.mkldnn_convolution(input, weight, bias, padding, stride, dilation, groups)
    # At rank 1 torch returns views, which the caller would copy. Detaching makes them plain tensors.
    return torch.convolution(input, weight, bias, *setup.window).detach()


def _gradients(grad_output: Tensor, input: Tensor, weight: Tensor, wanted: list[bool], setup: _Setup) -> Any:
    geometry = setup.inner
    if cpu.should_sum_taps(input, geometry):
        return depthwise.backward(grad_output, input, weight, geometry, wanted)
    if cpu.should_force_onednn_gradients(input, weight, geometry, setup.window):
        grad_output, input, weight = grad_output.to_mkldnn(), input.to_mkldnn(), weight.contiguous()
    elif wanted[1] and input.is_cpu and cpu.overruns_in_channels_last(geometry):
        input, weight = in_format(input, False), in_format(weight, False)
    gradients = torch.ops.aten.convolution_backward.default(
        grad_output, input, weight, [geometry.filters], *setup.window, wanted
    )
    return [None if gradient is None else gradient.to_dense().detach() for gradient in gradients]


@functools.lru_cache(maxsize=4096)
def _setup(geometry: ConvGeometry) -> _Setup:
    unit_dims = tuple(dim for dim, axis in enumerate(geometry.axes[:-1], start=2) if axis == UNIT_AXIS)
    copied, inner = [], []
    for dim, (axis, mode) in enumerate(zip(geometry.axes, geometry.padding_modes, strict=True), start=2):
        even = axis.with_padding(axis.before, axis.before)
        if mode == "zeros" and not geometry.transposed and even.output_size == axis.output_size:
            axis = even  # the stride skips the asymmetric part, so it needs no copy
        if dim not in unit_dims:
            before, after = _implicit_padding(axis, mode, geometry.transposed)
            copied.append((axis.with_padding(axis.before - before, axis.after - after), mode))
            inner.append(axis.section(before, axis.padded_size - before - after))
    _, _, stride, dilation, befores, afters = zip(*inner, strict=True)
    extras = tuple(before - after for before, after in zip(befores, afters, strict=True))
    return _Setup(
        unit_dims,
        tuple(copied) if any(axis.before or axis.after for axis, _ in copied) else (),
        geometry.with_axes(inner, ["zeros"])._replace(upsample=None),
        (stride, befores, dilation, geometry.transposed, extras, geometry.groups),
    )


def _implicit_padding(axis: Axis, mode: str, transposed: bool) -> tuple[int, int]:
    """Return the padding that torch applies without a copy: symmetric zeros, less any output padding."""
    if _reads_only_padding(axis):  # oneDNN can crash on such an axis
        return 0, 0
    if transposed:
        fits = axis.before >= 0 and 0 <= axis.before - axis.after < max(axis.stride, axis.dilation)
        return (axis.before, axis.after) if fits else (0, 0)
    both = min(axis.before, axis.after) if mode == "zeros" else 0
    return both, both


def _reads_only_padding(axis: Axis) -> bool:
    """Whether no window reads the input, judged by the first window that passes the leading padding.
    If its taps straddle the input, a later window may still read it, but that mistake only costs a copy.
    """
    window = max(ceil_div(axis.before - axis.span + 1, axis.stride), 0)
    start = window * axis.stride - axis.before
    return window >= axis.output_size or max(start, start % axis.dilation) >= axis.size


def _prepared(setup: _Setup, *operands: Tensor) -> tuple[Tensor, ...]:
    """Squeeze unit axes and widen half precision as needed. The input and the weight come first."""
    if setup.unit_dims:
        operands = tuple(operand.squeeze(setup.unit_dims) for operand in operands)
    if cpu.should_widen(operands[0], operands[1], setup.inner, setup.window):
        operands = tuple(operand.float() for operand in operands)
    return operands[0], cpu.unambiguous(operands[1]), *operands[2:]


def _with_unit_axes(result: Tensor, setup: _Setup) -> Tensor:
    for dim in setup.unit_dims:
        result.unsqueeze_(dim)  # in place, since a view would be copied
    return result


def _zero_padded(tensor: Tensor, setup: _Setup, sign: int = 1) -> Tensor:
    """Pad or crop with zeros. A transposed layer's padding may be negative on either side."""
    sides = [sign * side for axis, _ in reversed(setup.copied) for side in (axis.before, axis.after)]
    if min(sides) < 0 < max(sides):  # torch crops first, and may not have that many elements to crop.
        tensor = torch.nn.functional.pad(tensor, [max(side, 0) for side in sides])
        sides = [min(side, 0) for side in sides]
    return torch.nn.functional.pad(tensor, sides)


def _fill_unreached(output: Tensor, bias: Tensor, setup: _Setup) -> None:
    """Write the bias to the outputs that negative padding adds, which no window reaches."""
    for dim, (axis, _) in enumerate(setup.copied, start=2):
        for start, side in (0, axis.before), (axis.after, axis.after):
            if side < 0:
                output.narrow(dim, start, -side).copy_(bias.view(-1, *[1] * len(setup.copied)))
