"""Boxes of output positions, small enough to unfold, seen as (region, tap or instance, row)."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from voxkern.geometry.simnets import PatchGeometry

_CHUNK_ELEMENTS = 2**19  # of the largest temporary, which then stays in cache


@dataclass(frozen=True)
class Chunk:
    """Rows count through (sample, member on each axis). All of a chunk's regions have the same number."""

    geometry: PatchGeometry
    groups: Sequence[range]
    samples: range
    members: Sequence[range]
    first_entry: int  # the number of entries in the chunks before it

    def patches(self, padded: Tensor) -> Tensor:
        """Of the padded input. It may be a view."""
        return self._flat(self._patch_view(padded))

    def entries(self, tensor: Tensor) -> Tensor:
        """Of a tensor that is shaped like the output. It may be a view."""
        return self._flat(self._entry_view(tensor))

    def statistic(self, flat: Tensor) -> Tensor:
        """A view of this chunk's entries, which are kept together so that they need no transposing."""
        shape = self.entries_shape
        return flat.narrow(0, self.first_entry, math.prod(shape)).view(shape)

    @property
    def entries_shape(self) -> tuple[int, int, int]:
        rows = len(self.samples) * math.prod(map(len, self.members))
        return math.prod(map(len, self.groups)), self.geometry.instances, rows

    def table(self, anchors: Tensor) -> Tensor:
        """The (region, instance, tap) part of a contiguous tensor that is shaped like the anchors."""
        return self._table_view(anchors).flatten(0, -3)

    def set_entries(self, tensor: Tensor, values: Tensor) -> None:
        view = self._entry_view(tensor)
        view.copy_(values.reshape(view.shape))

    def add_to_table(self, anchors: Tensor, values: Tensor) -> None:
        view = self._table_view(anchors)
        view.add_(values.reshape(view.shape))

    def add_to_patches(self, padded: Tensor, values: Tensor) -> None:
        view = self._patch_view(padded)
        values = values.reshape(view.shape)
        # Taps that are less than a stride apart never meet, so each such box is one addition.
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

    def _entry_view(self, tensor: Tensor) -> Tensor:
        instance_step = self.geometry.positions[0] * tensor.stride(1)
        return self._view(tensor, tensor.stride()[1:], [self.geometry.instances], [instance_step])

    def _view(
        self, tensor: Tensor, position_steps: Sequence[int], sizes: Sequence[int], steps: Sequence[int]
    ) -> Tensor:
        """(a group for each axis, `sizes`, sample, a member for each axis)."""
        group_steps, member_steps = (
            [
                regions.steps[i] * step
                for regions, step in zip(self.geometry.regions, position_steps, strict=True)
            ]
            for i in range(2)
        )
        ranges = [*self.groups, *map(range, sizes), self.samples, *self.members]
        strides = [*group_steps, *steps, tensor.stride(0), *member_steps]
        start = sum(each.start * stride for each, stride in zip(ranges, strides, strict=True))
        return tensor.as_strided([len(each) for each in ranges], strides, tensor.storage_offset() + start)

    def _flat(self, view: Tensor) -> Tensor:
        regions, _, rows = self.entries_shape
        return view.reshape(regions, -1, rows).contiguous()


def chunks(geometry: PatchGeometry, row_elements: int) -> Iterator[Chunk]:
    """Every output position once, in chunks that fit if each row of a region takes `row_elements`."""
    runs = [
        regions.runs(length) for regions, length in zip(geometry.regions, geometry.positions, strict=True)
    ]
    first_entry, axes = 0, len(runs)
    for box in itertools.product(*runs):
        groups, members = zip(*box, strict=True)
        room, pieces = max(_CHUNK_ELEMENTS // row_elements, 1), []
        for whole in reversed([*groups, range(geometry.batch), *members]):
            pieces.append([whole[first : first + room] for first in range(0, len(whole), room)])
            room = max(room // max(len(whole), 1), 1)
        for ranges in itertools.product(*reversed(pieces)):
            chunk = Chunk(geometry, ranges[:axes], ranges[axes], ranges[axes + 1 :], first_entry)
            first_entry += math.prod(chunk.entries_shape)
            yield chunk


def batches_of(chosen: Tensor, entry_elements: int) -> Iterator[Tensor]:
    """The indices of the entries that are True, an axis a row, in batches that fit as chunks do."""
    if chosen.view(torch.uint8).amax():  # several times faster than any()
        yield from chosen.nonzero().T.split(max(_CHUNK_ELEMENTS // entry_elements, 1), 1)
