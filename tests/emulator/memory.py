"""Global and shared memory, which check every access. Data is flat bytes, one access after another."""

import ctypes
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tests.emulator.dtypes import Array
from tests.emulator.errors import Fault

WIDEST_ACCESS = 16
_POISON = 0xFF  # NaN in every float type
_NOBODY, _SEVERAL = 0, 0xFF  # in place of a warp's number, which counts from 1


class Places(NamedTuple):
    """Aligned accesses of `size` bytes each, into a memory or into an array with an entry for each byte."""

    slots: Array  # addresses, divided by the size
    size: int

    def get(self, array: Array) -> Array:
        return array.reshape(-1, self.size).take(self.slots, 0).ravel()

    def put(self, array: Array, values: Array) -> None:
        whole = f"V{self.size}"
        array.view(whole)[self.slots] = values.view(whole)

    def fill(self, array: Array, value: int) -> None:
        self.put(array, np.full(self.size, value, array.dtype))


def _forbid(found: Array, message: str) -> None:
    if np.count_nonzero(found):
        raise Fault(message)


def _aligned(addresses: Array, size: int, space: str) -> Places:
    _forbid(addresses & (size - 1), f"a misaligned {space} access of {size} bytes")
    return Places(addresses // size, size)


def _padded(size: int) -> int:
    return size + -size % WIDEST_ACCESS


class GlobalMemory:
    """The process's own, within the spans of a launch's tensors."""

    def __init__(self, spans: Iterable[tuple[int, int]]) -> None:
        starts, ends = zip(*sorted(spans), strict=True)
        self._starts = np.array(starts)
        self._reach = np.maximum.accumulate([0, *ends])  # of the first 0, 1, 2... spans
        self._base = starts[0] - starts[0] % WIDEST_ACCESS
        everything = (ctypes.c_uint8 * _padded(max(ends) - self._base)).from_address(self._base)
        self._bytes = np.frombuffer(memoryview(everything), np.uint8)

    def read(self, addresses: Array, size: int) -> Array:
        return self._locate(addresses, size).get(self._bytes)

    def write(self, addresses: Array, size: int, data: Array) -> None:
        self._locate(addresses, size).put(self._bytes, data)

    def _locate(self, addresses: Array, size: int) -> Places:
        places = _aligned(addresses - self._base, size, "global")
        reach = self._reach[self._starts.searchsorted(addresses, "right")]
        _forbid((addresses > reach - size) | (reach == 0), "a global access outside every tensor")
        return places


class _Accesses:
    """Who read and who wrote each byte since their last barrier: a warp, or a group of `warps` of them."""

    def __init__(self, size: int, warps: int) -> None:
        self.readers, self.writers = np.zeros((2, size), np.uint8)
        self._warps = warps

    def numbers(self, places: Places, warps: Array) -> Array:
        """Return who makes the access to each byte."""
        numbers: Array = ((warps - 1) // self._warps + 1).repeat(places.size)
        return numbers

    def clear(self) -> None:
        self.readers[:] = self.writers[:] = _NOBODY


class SharedMemory:
    """One program's. It finds races between warps, and between warp groups with barriers of their own."""

    def __init__(self, size: int, has_group_barriers: bool) -> None:
        self._size = size
        self._bytes = np.full(_padded(size), _POISON, np.uint8)
        self._accesses = [_Accesses(_padded(size), warps) for warps in (1, 4)[: 1 + has_group_barriers]]
        self._unfenced = np.zeros(_padded(size), np.uint8)
        self._pending_reads = np.zeros(_padded(size) // WIDEST_ACCESS, np.int32)  # wgmma reads whole vectors
        # Asynchronous work, as the committed groups and then the open one.
        self._copies: list[list[tuple[Places, Array, Array]]] = [[]]
        self._products: list[list[Places]] = [[]]

    def locate(self, addresses: Array, size: int) -> Places:
        _forbid((addresses < 0) | (addresses > self._size - size), "a shared access out of range")
        return _aligned(addresses, size, "shared")

    def read(self, places: Places, warps: Array) -> Array:
        for earlier in self._accesses:
            who = earlier.numbers(places, warps)
            _forbid(
                _by_another(earlier.writers, places, who), "race: a shared read after another warp's write"
            )
            _mark(earlier.readers, places, who)
        return places.get(self._bytes)

    def write(self, places: Places, warps: Array, data: Array, needs_fence: bool = True) -> None:
        for earlier in self._accesses:
            who = earlier.numbers(places, warps)
            _forbid(
                _by_another(earlier.readers, places, who), "race: a shared write after another warp's read"
            )
            # Triton lets several warps store one value.
            overwritten = _by_another(earlier.writers, places, who) & (places.get(self._bytes) != data)
            _forbid(overwritten, "race: a shared write after another warp's write")
            _mark(earlier.writers, places, who)
        vectors = places.slots // (WIDEST_ACCESS // places.size)
        _forbid(self._pending_reads[vectors], "race: a shared write under a pending wgmma")
        places.put(self._bytes, data)
        places.fill(self._unfenced, needs_fence)

    def barrier(self) -> None:
        for accesses in self._accesses:
            accesses.clear()

    def warp_group_barrier(self) -> None:
        """Every warp group passes a barrier of its own, which orders nothing between two groups."""
        self._accesses[0].clear()

    def proxy_fence(self) -> None:
        """It makes ordinary writes visible to wgmma."""
        self._unfenced[:] = False

    def start_copy(self, places: Places, warps: Array, data: Array) -> None:
        """The data arrives as late as it may, so code that does not wait for it reads NaN."""
        self.write(places, warps, np.full_like(data, _POISON), needs_fence=False)
        self._copies[-1].append((places, warps, data))

    def commit_copies(self) -> None:
        self._copies.append([])

    def wait_for_copies(self, groups_left: int) -> None:
        while len(self._copies) - 1 > groups_left:
            for places, warps, data in self._copies.pop(0):
                places.put(self._bytes, data)
                for accesses in self._accesses:
                    _mark(accesses.writers, places, accesses.numbers(places, warps))

    def start_product(self, vectors: Places) -> Array:
        """Read a wgmma's operand, which nothing may overwrite until the product is waited for."""
        _forbid(vectors.get(self._accesses[-1].writers), "race: wgmma reads a write that no barrier followed")
        _forbid(vectors.get(self._unfenced), "wgmma reads a write that no proxy fence followed")
        self._pending_reads[vectors.slots] += 1
        self._products[-1].append(vectors)
        return vectors.get(self._bytes)

    def commit_products(self) -> None:
        self._products.append([])

    def wait_for_products(self, groups_left: int) -> None:
        while len(self._products) - 1 > groups_left:
            for vectors in self._products.pop(0):
                self._pending_reads[vectors.slots] -= 1
                for accesses in self._accesses:
                    vectors.fill(accesses.readers, _SEVERAL)


def _by_another(marks: Array, places: Places, warps: Array) -> Array:
    found = places.get(marks)
    by_another: Array = (found != _NOBODY) & (found != warps)
    return by_another


def _mark(marks: Array, places: Places, warps: Array) -> None:
    earlier = _by_another(marks, places, warps)
    places.put(marks, warps)
    contested = earlier | (places.get(marks) != warps)  # the second: by two warps of this very access
    if np.count_nonzero(contested):
        access, byte = np.divmod(contested.nonzero()[0], places.size)
        marks[places.slots[access] * places.size + byte] = _SEVERAL
