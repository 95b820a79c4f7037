"""Boxes of output positions that are small enough for im2col, viewed as (region, tap or instance, row)."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from voxkern.geometry.simnets import PatchGeometry

_CHUNK_ELEMENTS = 2**19  # The largest temporary then stays in cache.


@dataclass(frozen=True)
class Chunk:
    """A box of positions. Rows enumerate (sample, member on each axis), and all regions have equally many."""

    geometry: PatchGeometry
    groups: Sequence[range]
    samples: range
    members: Sequence[range]
    first_output: int  # the number of output elements in all earlier chunks

    def patches(self, padded: Tensor) -> Tensor:
        """Gather this chunk's patches from the padded input. The result may be a view."""
        return self._flat(self._patch_view(padded))

    def outputs(self, tensor: Tensor) -> Tensor:
        """Gather this chunk's part of a tensor that is shaped like the output. The result may be a view."""
        return self._flat(self._output_view(tensor))

    def statistic(self, flat: Tensor) -> Tensor:
        """View this chunk's part of a statistic, which is stored by chunk so that it needs no transposing."""
        shape = self.outputs_shape
        return flat.narrow(0, self.first_output, math.prod(shape)).view(shape)

    @property
    def outputs_shape(self) -> tuple[int, int, int]:
        rows = len(self.samples) * math.prod(map(len, self.members))
        return math.prod(map(len, self.groups)), self.geometry.instances, rows

    def table(self, anchors: Tensor) -> Tensor:
        """Return this chunk's (region, instance, tap) part of a contiguous tensor shaped like the anchors."""
        return self._table_view(anchors).flatten(0, -3)

    def set_outputs(self, tensor: Tensor, values: Tensor) -> None:
        view = self._output_view(tensor)
        view.copy_(values.reshape(view.shape))

    def add_to_table(self, anchors: Tensor, values: Tensor) -> None:
        view = self._table_view(anchors)
        view.add_(values.reshape(view.shape))

    def add_to_patches(self, padded: Tensor, values: Tensor) -> None:
        view = self._patch_view(padded)
        values = values.reshape(view.shape)
        # Taps that are less than a stride apart never alias, so each box of such taps is one addition.
        boxes = [
            [slice(first, first + axis.stride) for first in range(0, axis.taps, axis.stride)]
            for axis in self.geometry.axes
        ]
        for taps in itertools.product(*boxes):
            box = *[slice(None)] * len(taps), *taps
            view[box].add_(values[box])

    def _table_view(self, anchors: Tensor) -> Tensor:
        grid = anchors.view(*self.geometry.groups, self.geometry.instances, -1)
        return grid[tuple(slice(groups.start, groups.stop) for groups in self.groups)]

    def _patch_view(self, padded: Tensor) -> Tensor:
        axes, steps = self.geometry.axes, padded.stride()[1:]
        position_steps = [axis.stride * step for axis, step in zip(axes, steps, strict=True)]
        return self._view(padded, position_steps, [axis.taps for axis in axes], steps)

    def _output_view(self, tensor: Tensor) -> Tensor:
        instance_step = self.geometry.positions[0] * tensor.stride(1)
        return self._view(tensor, tensor.stride()[1:], [self.geometry.instances], [instance_step])

    def _view(
        self, tensor: Tensor, position_steps: Sequence[int], sizes: Sequence[int], steps: Sequence[int]
    ) -> Tensor:
        """View `tensor` as (a group per axis, *sizes, sample, a member per axis)."""
        grouping = list(zip(self.geometry.regions, position_steps, strict=True))
        group_steps = [regions.steps[0] * step for regions, step in grouping]
        member_steps = [regions.steps[1] * step for regions, step in grouping]
        ranges = [*self.groups, *map(range, sizes), self.samples, *self.members]
        strides = [*group_steps, *steps, tensor.stride(0), *member_steps]
        start = sum(span.start * stride for span, stride in zip(ranges, strides, strict=True))
        return tensor.as_strided([len(span) for span in ranges], strides, tensor.storage_offset() + start)

    def _flat(self, view: Tensor) -> Tensor:
        regions, _, rows = self.outputs_shape
        return view.reshape(regions, -1, rows).contiguous()


def chunks(geometry: PatchGeometry, row_elements: int) -> Iterator[Chunk]:
    """Yield chunks that cover each output position once, given that a region's row needs `row_elements`."""
    runs = [
        regions.runs(length) for regions, length in zip(geometry.regions, geometry.positions, strict=True)
    ]
    first_output, axes = 0, len(runs)
    for box in itertools.product(*runs):
        groups, members = zip(*box, strict=True)
        budget, pieces = max(_CHUNK_ELEMENTS // row_elements, 1), []
        for whole in reversed([*groups, range(geometry.batch), *members]):
            pieces.append([whole[first : first + budget] for first in range(0, len(whole), budget)])
            budget = max(budget // max(len(whole), 1), 1)
        for ranges in itertools.product(*reversed(pieces)):
            chunk = Chunk(geometry, ranges[:axes], ranges[axes], ranges[axes + 1 :], first_output)
            first_output += math.prod(chunk.outputs_shape)
            yield chunk


def batches_of(chosen: Tensor, elements_each: int) -> Iterator[Tensor]:
    """Yield the indices of the True elements, with one row per axis, in batches of a chunk's size."""
    if chosen.view(torch.uint8).amax():  # several times faster than any()
        yield from chosen.nonzero().T.split(max(_CHUNK_ELEMENTS // elements_each, 1), 1)
