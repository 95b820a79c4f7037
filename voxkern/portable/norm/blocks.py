"""Splitting of a volume into [samples, columns, rows] blocks that stay in a CPU's cache.

A chain of torch calls then reads memory once, and half precision is widened one block at a time. Columns are
channels and rows are positions. With few channels in channels-last format, a row packs several positions,
since torch's loops are slow when they are short.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from voxkern.geometry.norm import NormGeometry
from voxkern.geometry.window import ceil_div, next_power_of_two
from voxkern.portable.formats import accumulator_dtype

_ELEMENTS_PER_THREAD, _GPU_ELEMENTS = 2**19, 2**25
_MIN_ROWS, _MIN_COLUMNS = 64, 256


class Block(NamedTuple):
    samples: slice
    rows: slice
    sets: slice  # its samples' index into the statistics
    part: int  # its number among the blocks that share those statistics
    scratch: tuple[Tensor, ...]  # three tensors of its shape, in the accumulator's dtype

    def of(self, volume: Tensor) -> Tensor:
        return volume[self.samples, :, self.rows]

    def read(self, volume: Tensor, spare: Tensor) -> Tensor:
        """Return this block of `volume`, widened into `spare` if needed. Type promotion would allocate."""
        return self.of(volume) if volume.dtype == spare.dtype else spare.copy_(self.of(volume))

    def destination(self, volume: Tensor | None, spare: Tensor) -> Tensor:
        """Return where to compute a result for `write`: in `volume` if its dtype fits, else in `spare`."""
        return self.of(volume) if volume is not None and volume.dtype == spare.dtype else spare

    def write(self, volume: Tensor, result: Tensor) -> None:
        self.of(volume).copy_(result)  # A no-op if the result was computed in place.


class CacheBlocks:
    def __init__(self, input: Tensor, geometry: NormGeometry, channels_last: bool) -> None:
        """`channels_last` is the format of the results."""
        channels, self._packing = geometry.channels, 1
        if channels_last and input.dim() in (4, 5) and input.stride(1) == 1 and geometry.kind != "rms":
            self._packing = math.gcd(geometry.positions, next_power_of_two(ceil_div(_MIN_COLUMNS, channels)))
        self.input = self.view(input)
        batch, columns, rows = self.input.shape
        elements = _ELEMENTS_PER_THREAD * torch.get_num_threads() if input.is_cpu else _GPU_ELEMENTS
        self._rows = min(max(elements // columns, _MIN_ROWS), rows)
        self._samples = min(max(elements // (columns * rows), 1), batch)
        self._by_sample, self._columns_last = geometry.kind == "group", self.input.stride(1) == 1
        dtype = accumulator_dtype(input.dtype)
        self._scratch = input.new_empty(3, self._samples * columns * self._rows, dtype=dtype)
        self._blocks = list(self._cut())

    def __iter__(self) -> Iterator[Block]:
        return iter(self._blocks)

    def view(self, volume: Tensor) -> Tensor:
        """Reshape to (N, columns, rows). Only a crop, or a format that prevents packing, is copied."""
        if self._packing == 1:
            return volume.reshape(*volume.shape[:2], -1)
        return volume.movedim(1, -1).reshape(len(volume), -1, self._packing * volume.shape[1]).mT

    def spread(self, vector: Tensor) -> Tensor:
        """Expand [samples, C] to [samples, columns, 1]."""
        return vector.repeat(1, self._packing)[:, :, None]

    def affine(self, x: Tensor, scale: Tensor, shift: Tensor, out: Tensor) -> Tensor:
        if self._columns_last or not x.is_cpu:
            return torch.addcmul(shift, x, scale, out=out)
        # torch vectorises a CPU loop only if at most one of its operands is a scalar.
        return torch.mul(x, scale, out=out).add_(shift)

    def new_sums(self, count: int) -> Tensor:
        """Allocate `count` column sums per block, which `add_up` fills and `reduce` combines."""
        (batch, columns, _), parts = self.input.shape, self._blocks[-1].part + 1
        return self._scratch.new_zeros(parts, count, batch if self._by_sample else 1, columns)

    def add_up(self, values: Tensor, sums: Tensor, block: Block, which: int) -> None:
        if self._by_sample:
            torch.sum(values, 2, out=sums[block.part, which, block.sets])
        else:
            torch.sum(values, (0, 2), out=sums[block.part, which, 0])

    def reduce(self, sums: Tensor) -> Tensor:
        """Add up the blocks' partial sums into [count, N or 1, C]."""
        return sums.sum(0).view(*sums.shape[1:3], self._packing, -1).sum(2)

    def _cut(self) -> Iterator[Block]:
        batch, columns, rows = self.input.shape
        starts = itertools.product(range(0, batch, self._samples), range(0, rows, self._rows))
        for number, (sample, row) in enumerate(starts):
            shape = min(self._samples, batch - sample), columns, min(self._rows, rows - row)
            strides = columns * shape[2], *((1, columns) if self._columns_last else (shape[2], 1))
            scratch = self._scratch.as_strided((3, *shape), (self._scratch.stride(0), *strides)).unbind()
            samples = slice(sample, sample + shape[0])
            sets, part = (samples, row // self._rows) if self._by_sample else (slice(None), number)
            yield Block(samples, slice(row, row + shape[2]), sets, part, scratch)
