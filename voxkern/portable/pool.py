"""Pooling of volumes in torch ops. It uses torch's own pooling wherever that accepts the arguments."""

import math
from typing import Any

import torch
from torch import Tensor

from voxkern.geometry.pool import PoolGeometry
from voxkern.geometry.window import UNIT_AXIS, Axis, ceil_div
from voxkern.portable.argmax import as_indices, split_indices, window_starts
from voxkern.portable.formats import accumulator_dtype, in_format, new_like

_aten = torch.ops.aten
_VECTOR = 16  # torch's channels-last kernels are not vectorised below this many channels.


def max_forward(input: Tensor, geometry: PoolGeometry, with_indices: bool) -> tuple[Tensor, Tensor | None]:
    if not torch_pads(geometry):
        padded, unpadded = _padded(input, geometry, -math.inf)
        output, indices = max_forward(padded, unpadded, with_indices)
        return output, None if indices is None else _without_padding(indices, geometry, unpadded)
    if not with_indices and _rank(geometry) == 1 and (input.is_contiguous() or geometry.channels < _VECTOR):
        # On a CPU, max_pool1d has a faster kernel that computes no indices.
        output = _aten.max_pool1d.default(input[:, :, 0, 0], *_window(geometry, 1), geometry.ceil_mode)
        return output.unsqueeze_(2).unsqueeze_(2), None
    output, indices = _in_torch("max_pool{}d_with_indices", [input], geometry)
    # For a window that is all -inf, torch's channels-last kernels can give an index before it. On a GPU
    # only the 2D kernel does.
    may_be_channels_last = input.stride(1) == 1 or not input.is_contiguous()
    may_misplace = may_be_channels_last and (input.is_cpu or _rank(geometry) < 3)
    if with_indices and may_misplace and _may_hold_minus_inf(output):
        indices.clamp_(min=_first_indices(geometry, input.device))
    return output, indices if with_indices else None


def max_backward(grad_output: Tensor, argmax: Tensor, geometry: PoolGeometry, channels_last: bool) -> Tensor:
    indices = as_indices(argmax, geometry)
    if torch_pads(geometry) and _may_use_torch_backward(grad_output, geometry):
        operands = _backward_operands(grad_output, geometry, channels_last)
        return _in_torch("max_pool{}d_with_indices_backward", operands, geometry, indices)[0]
    # Unlike torch's pooling, scatter_add_ has a deterministic kernel, which deterministic mode selects.
    terms = _widened(grad_output).flatten(2)
    gradient = terms.new_zeros(*terms.shape[:2], math.prod(geometry.input_shape[2:]))
    return gradient.scatter_add_(2, indices.flatten(2), terms).view(geometry.input_shape)


def avg_forward(input: Tensor, geometry: PoolGeometry) -> Tensor:
    if torch_averages(geometry):
        return _in_torch("avg_pool{}d", [_for_average(input, geometry)], geometry)[0]
    padded, unpadded = _padded(_widened(input), geometry, 0.0)
    return avg_forward(padded, unpadded._replace(divisor_override=1)) / _divisors(geometry, input.device)


def avg_backward(grad_output: Tensor, geometry: PoolGeometry, channels_last: bool) -> Tensor:
    # On a CPU torch's 3D kernel is contiguous only, and reordering its result takes longer than the kernel.
    reorders = channels_last and grad_output.is_cpu and _rank(geometry) == 3 and geometry.channels > 1
    # On a GPU its channels-last 2D kernel gives a wrong gradient if there is padding.
    is_padded = any(axis.before for axis in geometry.axes)
    is_wrong = channels_last and not grad_output.is_cpu and _rank(geometry) < 3 and is_padded
    if torch_averages(geometry) and _may_use_torch_backward(grad_output, geometry) and not reorders:
        source = _for_average(grad_output, geometry)
        operands = _backward_operands(source, geometry, channels_last and not is_wrong)
        return _in_torch("avg_pool{}d_backward", operands, geometry)[0]
    # A box filter is separable, so the gradient is spread over the taps one axis at a time. W has the
    # shortest contiguous stretches, so it goes first, while the gradient is smallest.
    gradient = _widened(grad_output) / _divisors(geometry, grad_output.device)
    for dim, axis in reversed(list(enumerate(geometry.covered_axes, start=2))):
        gradient = _spread(gradient, dim, axis, channels_last)
    return gradient


def _spread(windows: Tensor, dim: int, axis: Axis, channels_last: bool) -> Tensor:
    """Give each input element the sum of the windows that cover it along one axis."""
    shape = *windows.shape[:dim], axis.size, *windows.shape[dim + 1 :]
    sums = new_like(windows, shape, channels_last).zero_()
    for start in range(-axis.before, axis.taps - axis.before):  # each tap's place in the first window
        first = max(ceil_div(-start, axis.stride), 0)
        end = min(ceil_div(axis.size - start, axis.stride), axis.output_size)
        if first < end:
            under_tap = sums.movedim(dim, 0)[start + first * axis.stride :: axis.stride]
            under_tap[: end - first].add_(windows.movedim(dim, 0)[first:end])
    return sums


def _backward_operands(grad_output: Tensor, geometry: PoolGeometry, channels_last: bool) -> list[Tensor]:
    """Put both operands in the result's format. Otherwise torch copies the larger one, the input gradient."""
    return [in_format(grad_output, channels_last), new_like(grad_output, geometry.input_shape, channels_last)]


def _may_hold_minus_inf(output: Tensor) -> bool:
    """Whether `output` may hold -inf. Checking is cheaper than fixing the indices, but would sync a GPU."""
    return not (output.is_cpu and output.numel() and output.amin() > -math.inf)


def _may_use_torch_backward(grad_output: Tensor, geometry: PoolGeometry) -> bool:
    """Whether torch's backward can run. On a GPU its 3D kernels use atomics, so deterministic mode raises."""
    return grad_output.is_cpu or _rank(geometry) < 3 or not torch.are_deterministic_algorithms_enabled()


def torch_pads(geometry: PoolGeometry) -> bool:
    return all(axis.before == axis.after <= axis.taps // 2 for axis in geometry.axes)


def torch_averages(geometry: PoolGeometry) -> bool:
    """Whether torch accepts this average. avg_pool3d rejects a window larger than the unpadded input."""
    fits = _rank(geometry) < 3 or all(axis.size >= axis.taps for axis in geometry.axes)
    return fits and torch_pads(geometry)


def _rank(geometry: PoolGeometry) -> int:
    return 3 if geometry.axes[0] != UNIT_AXIS else 2 if geometry.axes[1] != UNIT_AXIS else 1


def _window(geometry: PoolGeometry, rank: int) -> tuple[Any, ...]:
    _, kernel, stride, dilation, padding, _ = zip(*geometry.axes[-rank:], strict=True)
    return kernel, stride, padding, dilation


def _in_torch(name: str, operands: list[Tensor], geometry: PoolGeometry, *last: Tensor) -> list[Tensor]:
    """Call torch's pooling op. Images use the 2D ops, which are faster than the 3D ops with a unit axis."""
    rank = max(_rank(geometry), 2)
    *window, dilation = _window(geometry, rank)
    options = (
        (dilation, geometry.ceil_mode)
        if name.startswith("max")
        else (geometry.ceil_mode, geometry.count_include_pad, geometry.divisor_override)
    )
    if rank == 2:
        operands, last = [x.squeeze(2) for x in operands], tuple(x.squeeze(2) for x in last)
    returned = getattr(_aten, name.format(rank)).default(*operands, *window, *options, *last)
    results = [returned] if isinstance(returned, Tensor) else returned
    return [result.unsqueeze_(2) if rank == 2 else result for result in results]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(accumulator_dtype(tensor.dtype))


def _for_average(tensor: Tensor, geometry: PoolGeometry) -> Tensor:
    """Widen the operand for the CPU's avg_pool3d, which has no half precision."""
    return _widened(tensor) if tensor.is_cpu and _rank(geometry) == 3 else tensor


def _padded(input: Tensor, geometry: PoolGeometry, value: float) -> tuple[Tensor, PoolGeometry]:
    """Return a padded copy, and the unpadded geometry that has the same windows over it."""
    axes = geometry.covered_axes
    sides = [side for axis in reversed(axes) for side in (axis.before, axis.after)]
    whole = tuple(axis.section(0, axis.padded_size) for axis in axes)
    return torch.nn.functional.pad(input, sides, value=value), geometry._replace(axes=whole, ceil_mode=False)


def _first_indices(geometry: PoolGeometry, device: torch.device) -> Tensor:
    """Return the flat index of each window's first element in the input."""
    starts = [window_starts(axis, dim, device) for dim, axis in enumerate(geometry.covered_axes)]
    return _index_inside(starts, geometry)


def _without_padding(indices: Tensor, geometry: PoolGeometry, padded: PoolGeometry) -> Tensor:
    # In a window that is all -inf the padding comes first, and so is the argmax. Use the first real element.
    positions = split_indices(indices, padded.input_shape[2:])
    unpadded = [position - axis.before for position, axis in zip(positions, geometry.axes, strict=True)]
    return _index_inside(unpadded, geometry)


def _index_inside(positions: list[Tensor], geometry: PoolGeometry) -> Tensor:
    """Return flat indices. A position in the leading padding moves to its window's first tap in the input."""
    index = positions[0].new_zeros(())
    for axis, position in zip(geometry.axes, positions, strict=True):
        index = index * axis.size + torch.where(position < 0, position % axis.dilation, position)
    return index


def _divisors(geometry: PoolGeometry, device: torch.device) -> Tensor | int:
    if geometry.common_divisor is not None:
        return geometry.common_divisor
    divisors: Tensor | int = 1
    for dim, (axis, covered) in enumerate(zip(geometry.axes, geometry.covered_axes, strict=True)):
        low, high = (-axis.before, axis.size + axis.after) if geometry.count_include_pad else (0, axis.size)
        starts = window_starts(covered, dim, device)
        divisors = divisors * ((starts + axis.taps).clamp(max=high) - starts.clamp(min=low))
    return divisors
