"""What the mean program of a launch does, counted by running a few of them in the interpreter.

No memory is touched, so tensors may be of any size, and on any device. Floats load as positive numbers and
integers as zeros, which keeps a kernel that branches on its data on its usual route.
"""

import linecache
import math
import os
import sys
import types
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, _get_np_dtype
from triton.runtime.jit import JITFunction

from voxkern.testing import _interpreter
from voxkern.testing._builder import Builder
from voxkern.testing._launches import exclusive
from voxkern.testing._machine_code import Place
from voxkern.testing._memory import RANGE_BITS, Array, CheckedMemory

_SECTOR = 32  # bytes, the least that L2 moves
_LONG_LOOP = 100  # accesses
_END_TRIPS, _MIDDLE_TRIPS = 3, 4  # that a long loop runs, at each end and between them
_GOLDEN = 0.618  # steps of it fall in with no period of a grid or a loop
_BFLOAT16_ONE = 0x3F80


@dataclass
class Loop:
    trips: float = 0
    step: int = 1


@dataclass
class Trace:
    """Bytes are those of whole sectors."""

    loaded: float = 0
    loaded_once: float = 0  # not counting a sector that the program has loaded before
    stored: float = 0
    through_l1: float = 0
    dot_flops: float = 0
    loops: defaultdict[Place, Loop] = field(default_factory=lambda: defaultdict(Loop))
    touched: Counter[torch.UntypedStorage] = field(default_factory=Counter)


def trace(
    kernel: JITFunction, args: Sequence[Any], kwargs: dict[str, Any], grid: Sequence[int], samples: int
) -> Trace:
    programs = math.prod(grid)
    sample = {int(programs * ((0.31 + _GOLDEN * index) % 1)) for index in range(samples)}
    chosen = range(programs) if programs <= samples else sorted(sample)
    addresses = _Addresses()
    arguments = _interpreter.converted(kernel, _interpreter.named_arguments(kernel, args, kwargs), addresses)
    counter = _Counter(addresses, 1 / len(chosen))
    counter.set_grid_dim(*grid)
    with (
        exclusive,
        _interpreter.patched_language(counter, counter.call),
        mock.patch.object(tl, "range", counter.loop),
        mock.patch.object(tl.tensor, "__bool__", lambda scalar: counter.condition(scalar)),
    ):
        for program in chosen:
            counter.set_grid_idx(*map(int, np.unravel_index(program, grid, order="F")))
            counter.call(kernel, **arguments)
            counter.end_program()
    return counter.trace


class _Addresses(CheckedMemory):
    """Each storage has a range, so two views of one share their sectors."""

    def __init__(self) -> None:
        self.storages: list[torch.UntypedStorage] = []

    def add(self, name: str, tensor: torch.Tensor) -> int:
        if (storage := tensor.untyped_storage()) not in self.storages:
            self.storages.append(storage)
        middle = (2 * self.storages.index(storage) + 1) << (RANGE_BITS - 1)
        return middle + int(tensor.storage_offset()) * tensor.element_size()


class _Counter(Builder):
    def __init__(self, addresses: _Addresses, weight: float) -> None:
        super().__init__(addresses)
        self.trace = Trace()
        self._storages = addresses.storages
        self._weight = weight  # of what runs now, since a sampled program or trip stands for others
        self._accesses = 0
        self._reads: list[tuple[Array, Array]] = []
        self._functions: dict[Any, Any] = {}
        self._random = np.random.default_rng(0)

    def call(self, function: JITFunction, /, *args: Any, **kwargs: Any) -> Any:
        """Run a copy of the function, in which `range` is ours."""
        if function.fn not in self._functions:
            plain = _interpreter.rewritten(function.fn)
            scope = plain.__globals__ | {"range": self.loop}
            copy = types.FunctionType(plain.__code__, scope, None, plain.__defaults__, plain.__closure__)
            copy.__kwdefaults__ = plain.__kwdefaults__
            self._functions[function.fn] = copy
        return self._functions[function.fn](*args, **kwargs)

    def loop(self, *bounds: Any, step: Any = None, **hints: Any) -> Iterator[int]:
        trips = range(*(bounds if step is None else [*[0, *bounds][-2:], step]))
        loop = self._loop_at(sys._getframe(1))
        loop.trips, loop.step = loop.trips + self._weight * len(trips), abs(trips.step)
        return self._sampled(trips)

    def condition(self, value: tl.tensor) -> bool:
        """It counts the trips of a `while`. Triton's own code takes any tile as true."""
        holds, caller = value.handle.data.size > 1 or bool(value.handle.data), sys._getframe(2)
        if linecache.getline(caller.f_code.co_filename, caller.f_lineno).lstrip().startswith("while "):
            self._loop_at(caller).trips += self._weight * holds
        return bool(holds)

    def _loop_at(self, frame: types.FrameType) -> Loop:
        return self.trace.loops[os.path.basename(frame.f_code.co_filename), frame.f_lineno]

    def _sampled(self, trips: Sequence[int]) -> Iterator[int]:
        """A long loop runs its ends, where padding is, and an even sample of its middle."""
        weight, before, middle = self._weight, self._accesses, trips[_END_TRIPS:-_END_TRIPS]
        yield from trips[:_END_TRIPS]
        accesses_a_trip = max((self._accesses - before) / _END_TRIPS, 1)
        if len(middle) > _MIDDLE_TRIPS and accesses_a_trip * len(trips) > _LONG_LOOP:
            share = len(middle) / _MIDDLE_TRIPS
            self._weight *= share
            middle = [middle[int(share * (index + _GOLDEN * index % 1))] for index in range(_MIDDLE_TRIPS)]
        yield from middle
        self._weight = weight
        yield from trips[max(_END_TRIPS, len(trips) - _END_TRIPS) :]

    def create_masked_load(
        self, pointers: TensorHandle, mask: TensorHandle, *rest: Any, **named: Any
    ) -> TensorHandle:
        dtype, (sectors, sizes) = pointers.get_element_ty(), self._sectors(pointers, mask)
        self._reads.append((sectors, sizes))
        self.trace.loaded += float(sizes.sum())
        # A masked entry is still filled in.
        tile = self._weight * pointers.data.size * dtype.primitive_bitwidth / 8
        self.trace.through_l1 += max(float(sizes.sum()), tile)
        values: Any = _BFLOAT16_ONE if dtype == tl.bfloat16 else dtype.is_floating()
        if dtype in (tl.float32, tl.float64) and pointers.data.size > 1:
            values = self._random.uniform(0.5, 3.5, pointers.data.shape)  # equal entries would trip a guard
        return TensorHandle(np.full(pointers.data.shape, values, _get_np_dtype(dtype)), dtype)

    def create_masked_store(
        self, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *rest: Any
    ) -> None:
        sectors, sizes = self._sectors(pointers, mask)
        self.trace.stored += float(sizes.sum())
        self.trace.through_l1 += float(sizes.sum())
        self._touch(sectors, sizes)

    def create_atomic_rmw(
        self, op: Any, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *rest: Any
    ) -> TensorHandle:
        self.create_masked_store(pointers, value, mask)
        return value

    def create_dot(
        self, a: TensorHandle, b: TensorHandle, total: TensorHandle, precision: Any, *rest: Any
    ) -> TensorHandle:
        products = 3 if a.dtype == tl.float32 and precision.name == "TF32x3" else 1
        self.trace.dot_flops += self._weight * 2 * products * a.data.size * b.data.shape[-1]
        if a.data.itemsize < 4:
            return total
        return TensorHandle(total.data + a.data @ b.data, total.dtype)  # a guard may branch on it

    def end_program(self) -> None:
        if self._reads:
            sectors, sizes = map(np.concatenate, zip(*self._reads, strict=True))
            sectors, first = np.unique(sectors, return_index=True)
            self.trace.loaded_once += float(sizes[first].sum())
            self._touch(sectors, sizes[first])
        self._reads.clear()

    def _sectors(self, pointers: TensorHandle, mask: TensorHandle) -> tuple[Array, Array]:
        """Those of an access, and the bytes that each stands for."""
        self._accesses += 1
        active = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)] // _SECTOR
        sectors = np.unique(active[np.diff(active, prepend=np.uint64(0)) != 0])  # runs first, to sort less
        return sectors, np.full(len(sectors), self._weight * _SECTOR)

    def _touch(self, sectors: Array, sizes: Array) -> None:
        owners = (sectors * _SECTOR >> RANGE_BITS).astype(np.int64)
        self.trace.touched.update(
            dict(zip(self._storages, np.bincount(owners, sizes).tolist(), strict=False))
        )
