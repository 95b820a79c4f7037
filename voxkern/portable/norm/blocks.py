"""How the torch path cuts up a volume: into blocks [samples, columns, rows] that stay in a CPU's cache.

A chain of torch calls then reads memory once, and half precision is widened a block at a time. Columns are
channels and rows are positions, except that a row of a few channels-last channels takes several positions,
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

_ENTRIES_A_THREAD, _GPU_ENTRIES = 2**19, 2**25
_LEAST_ROWS, _LEAST_COLUMNS = 64, 256


class Block(NamedTuple):
    samples: slice
    rows: slice
    sets: slice  # its samples among the statistics'
    part: int  # among the blocks that have those
    scratch: tuple[Tensor, ...]  # three tensors of its shape, in the accumulator's dtype

    def of(self, volume: Tensor) -> Tensor:
        return volume[self.samples, :, self.rows]

    def read(self, volume: Tensor, spare: Tensor) -> Tensor:
        """Widened into `spare`, if it needs to be. torch's own promotion would allocate."""
        return self.of(volume) if volume.dtype == spare.dtype else spare.copy_(self.of(volume))

    def room_in(self, volume: Tensor | None, spare: Tensor) -> Tensor:
        """Where to compute what `write` then puts in the volume."""
        return self.of(volume) if volume is not None and volume.dtype == spare.dtype else spare

    def write(self, volume: Tensor, found: Tensor) -> None:
        self.of(volume).copy_(found)  # which costs nothing if it was computed there


class Blocks:
    def __init__(self, input: Tensor, geometry: NormGeometry, channels_last: bool) -> None:
        """`channels_last` is the results'."""
        channels, self._fold = geometry.channels, 1
        if channels_last and input.dim() in (4, 5) and input.stride(1) == 1 and geometry.kind != "rms":
            self._fold = math.gcd(geometry.positions, next_power_of_two(ceil_div(_LEAST_COLUMNS, channels)))
        self.input = self.view(input)
        batch, columns, rows = self.input.shape
        entries = _ENTRIES_A_THREAD * torch.get_num_threads() if input.is_cpu else _GPU_ENTRIES
        self._rows = min(max(entries // columns, _LEAST_ROWS), rows)
        self._samples = min(max(entries // (columns * rows), 1), batch)
        self._by_sample, self._is_last = geometry.kind == "group", self.input.stride(1) == 1
        dtype = accumulator_dtype(input.dtype)
        self._room = input.new_empty(3, self._samples * columns * self._rows, dtype=dtype)
        self._blocks = list(self._cut())

    def __iter__(self) -> Iterator[Block]:
        return iter(self._blocks)

    def view(self, volume: Tensor) -> Tensor:
        """(N, columns, rows). It copies only a crop, or an operand whose format hinders the fold."""
        if self._fold == 1:
            return volume.reshape(*volume.shape[:2], -1)
        return volume.movedim(1, -1).reshape(len(volume), -1, self._fold * volume.shape[1]).mT

    def spread(self, vector: Tensor) -> Tensor:
        """From [samples, C] to [samples, columns, 1]."""
        return vector.repeat(1, self._fold)[:, :, None]

    def affine(self, x: Tensor, scale: Tensor, shift: Tensor, out: Tensor) -> Tensor:
        if self._is_last or not x.is_cpu:
            return torch.addcmul(shift, x, scale, out=out)
        return torch.mul(x, scale, out=out).add_(
            shift
        )  # a CPU's loops take vectors beside one scalar at most

    def new_sums(self, count: int) -> Tensor:
        """Room for `count` sums of each block's columns, which `add_up` fills and `totals` finishes."""
        batch, columns, _ = self.input.shape
        return self._room.new_zeros(
            self._blocks[-1].part + 1, count, batch if self._by_sample else 1, columns
        )

    def add_up(self, values: Tensor, sums: Tensor, block: Block, which: int) -> None:
        if self._by_sample:
            torch.sum(values, 2, out=sums[block.part, which, block.sets])
        else:
            torch.sum(values, (0, 2), out=sums[block.part, which, 0])

    def totals(self, sums: Tensor) -> Tensor:
        """[count, N or 1, C]"""
        return sums.sum(0).view(*sums.shape[1:3], self._fold, -1).sum(2)

    def _cut(self) -> Iterator[Block]:
        batch, columns, rows = self.input.shape
        starts = itertools.product(range(0, batch, self._samples), range(0, rows, self._rows))
        for number, (sample, row) in enumerate(starts):
            shape = min(self._samples, batch - sample), columns, min(self._rows, rows - row)
            strides = columns * shape[2], *((1, columns) if self._is_last else (shape[2], 1))
            scratch = self._room.as_strided((3, *shape), (self._room.stride(0), *strides)).unbind()
            samples = slice(sample, sample + shape[0])
            sets, part = (samples, row // self._rows) if self._by_sample else (slice(None), number)
            yield Block(samples, slice(row, row + shape[2]), sets, part, scratch)
