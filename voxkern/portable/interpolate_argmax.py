"""`interpolate_argmax` in torch's ops, on one block of the output at a time.

torch's own interpolation cannot start within an axis, so each axis is blended here from gathered inputs.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from voxkern.geometry.interpolate import InterpolationGeometry
from voxkern.portable.formats import accumulator_dtype
from voxkern.portable.interpolate import source_positions

# A CPU's block stays in cache. An accelerator's must be large enough to hide its launches.
_CPU_BLOCK_ELEMENTS, _GPU_BLOCK_ELEMENTS = 2**19, 2**24


class _Span(NamedTuple):
    """A run of outputs along one axis, and the inputs that they read."""

    dim: int
    outputs: slice
    inputs: slice
    indices: tuple[Tensor, ...] = ()  # Each tap's, within `inputs`. An axis that keeps its length has none.
    weights: tuple[Tensor, ...] = ()  # Each tap's, in a linear mode.

    def blend(self, block: Tensor) -> Tensor:
        # Along the innermost axis, a CPU's `index_select` is ten times slower than its `gather`.
        taps = [
            block.gather(4, index.expand(*block.shape[:4], -1))
            if self.dim == 4
            else block.index_select(self.dim, index)
            for index in self.indices
        ]
        if self.weights:
            return taps[0].mul_(self.weights[0]).addcmul_(taps[1], self.weights[1])
        return taps[0] if taps else block


def forward(input: Tensor, geometry: InterpolationGeometry, dtype: torch.dtype) -> Tensor:
    batch, classes, *_ = geometry.input_shape
    labels = input.new_empty((batch, 1, *geometry.size), dtype=dtype)
    room, lengths = (_CPU_BLOCK_ELEMENTS if input.is_cpu else _GPU_BLOCK_ELEMENTS) // classes, {}
    for dim in 4, 3, 2:  # A block takes whole rows first, then whole frames, then whole samples.
        size, output_size, _ = geometry.axes[dim - 2]
        longest = max(size, output_size)
        lengths[dim] = max(room * output_size // longest, 1)
        room //= longest
    groups = list(zip(input.split(max(room, 1)), labels.split(max(room, 1)), strict=True))
    frames = list(_spans(input, geometry, 2, lengths[2]))
    for w in _spans(input, geometry, 4, lengths[4]):
        for h in _spans(input, geometry, 3, lengths[3]):
            for t, (samples, their_labels) in itertools.product(frames, groups):
                their_labels[:, :, t.outputs, h.outputs, w.outputs] = _argmax(_scores(samples, t, h, w))
    return labels


def _spans(input: Tensor, geometry: InterpolationGeometry, dim: int, length: int) -> Iterator[_Span]:
    """Divide an axis into spans of `length` outputs."""
    axis, real = geometry.axes[dim - 2], geometry.position_dtype(input.dtype)
    for start in range(0, axis.output_size, length):
        outputs = slice(start, min(start + length, axis.output_size))
        if axis.is_copied:
            yield _Span(dim, outputs, outputs)
            continue
        # The host finds the ends by itself, so that it need not wait for the device.
        ends = torch.tensor([start, outputs.stop - 1], dtype=real, device="cpu")
        first, last = source_positions(geometry, axis, ends).clamp_(max=axis.size - 1).long().tolist()
        inputs = slice(first, min(last + 1 + geometry.linear, axis.size))
        numbers = torch.arange(start, outputs.stop, dtype=real, device=input.device)
        position = source_positions(geometry, axis, numbers)
        taps = range(1 + geometry.linear)
        indices = tuple((position.long() + tap).clamp_(max=axis.size - 1) - first for tap in taps)
        weight = position.frac().to(accumulator_dtype(input.dtype)).view(-1, *[1] * (4 - dim))
        yield _Span(dim, outputs, inputs, indices, (1 - weight, weight) if geometry.linear else ())


def _scores(input: Tensor, t: _Span, h: _Span, w: _Span) -> Tensor:
    wide, block = accumulator_dtype(input.dtype), input[:, :, t.inputs, h.inputs, w.inputs]
    block = block.to(wide, copy=True, memory_format=torch.contiguous_format)
    # Gathering along W is the dearest step, so it comes before the rows multiply.
    scores = h.blend(w.blend(t.blend(block)))
    return scores.to(input.dtype).to(wide)  # Rounding as `interpolate` does gives the same ties.


def _argmax(scores: Tensor) -> Tensor:
    """Return the argmax over the classes. This overwrites the scores."""
    classes = scores.shape[1]
    if scores.is_cpu and classes * torch.finfo(scores.dtype).eps <= 1:
        # A CPU's `argmax` is not vectorised. These passes are, and take a tenth of its time.
        best = scores.amax(1, keepdim=True)
        if not best.max().isnan():
            countdown = torch.arange(classes, 0, -1, dtype=scores.dtype, device="cpu").view(-1, 1, 1, 1)
            return classes - scores.eq_(best).mul_(countdown).amax(1, keepdim=True)
    return scores.max(1, keepdim=True).indices
