"""Bounds and race checks for one interpreted launch.

A kernel sees made-up addresses, with each tensor argument in a range of its own. So an access is checked
against the very tensor that its pointer came from, even if it lands in another.
"""

from typing import Any, Literal, TypeAlias

import numpy as np
import torch

Array: TypeAlias = np.ndarray[Any, Any]
Kind: TypeAlias = Literal["load", "store", "atomic"]

_RANGE_BITS = 48
_SEVERAL = -1  # stored instead of a program's number if several accessed an element; 0 means none did
_CONFLICTS: dict[Kind, tuple[Kind, ...]] = {
    "load": ("store", "atomic"),
    "store": ("load", "store", "atomic"),
    "atomic": ("load", "store"),
}


def _are_elements(offsets: Array, axes: list[tuple[int, int]]) -> Array:
    """Return which offsets are elements of a tensor with these (stride, size) axes, the widest first."""
    if not axes:
        return np.asarray(offsets == 0)
    (stride, size), *inner = axes
    last_index = np.minimum(offsets // stride, size - 1)
    inner_span = sum(inner_stride * (inner_size - 1) for inner_stride, inner_size in inner)
    found = np.zeros(offsets.shape, bool)
    # Where axes interleave, as in dilated windows, an offset may belong to an earlier index instead.
    for back in range(min(inner_span // stride + 1, size)):
        index = last_index - back
        found |= (index >= 0) & _are_elements(offsets - index * stride, inner)
        if found.all():
            break
    return found


class _Argument:
    def __init__(self, name: str, tensor: torch.Tensor, base: int, accesses: dict[Kind, Array]) -> None:
        self.name, self.tensor, self.base = name, tensor, base
        self._accesses = accesses  # who accessed each element, shared by the arguments of one storage
        self._axes: list[tuple[int, int]] = []  # (stride, size), the widest stride first, dense axes merged
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if size == 1 or stride == 0:
                continue
            if self._axes and self._axes[0][0] * self._axes[0][1] == stride:
                self._axes[0] = (self._axes[0][0], self._axes[0][1] * size)
            else:
                self._axes.insert(0, (stride, size))

    def check(self, addresses: Array, kind: Kind, program: int, where: str) -> None:
        offsets = (addresses - self.base) // self.tensor.element_size()
        outside = ~_are_elements(offsets, self._axes) | (self.tensor.numel() == 0)
        if outside.any():
            raise IndexError(
                f"out-of-bounds {kind} in {where}: offset {offsets[outside][0]} of `{self.name}`, "
                f"which has shape {tuple(self.tensor.shape)} and strides {self.tensor.stride()}"
            )

        elements = offsets + self.tensor.storage_offset()
        for conflict in _CONFLICTS[kind]:
            if conflict in self._accesses:
                programs = self._accesses[conflict][elements]
                if (racing := (programs != 0) & (programs != program)).any():
                    raise RuntimeError(
                        f"race in {where}: its {kind} at offset {offsets[racing][0]} of `{self.name}` "
                        f"meets another program's {conflict}"
                    )
        if kind not in self._accesses:
            # Pages that are never touched cost nothing, so a huge and sparsely read storage is cheap.
            length = self.tensor.untyped_storage().nbytes() // self.tensor.element_size()
            self._accesses[kind] = np.zeros(length, np.int32)
        programs = self._accesses[kind][elements]
        self._accesses[kind][elements] = np.where((programs == 0) | (programs == program), program, _SEVERAL)


class CheckedMemory:
    def __init__(self) -> None:
        self._arguments: list[_Argument] = []
        self._storage_accesses: dict[tuple[int, int], dict[Kind, Array]] = {}
        self._program, self._where = 0, ""

    def add(self, name: str, tensor: torch.Tensor) -> int:
        """Register a tensor argument, and return the address that the kernel gets for it."""
        if not tensor.is_cpu:
            raise RuntimeError(f"interpret() takes CPU tensors, but `{name}` is on {tensor.device}")
        middle = (2 * len(self._arguments) + 1) << (_RANGE_BITS - 1)
        base = middle + tensor.data_ptr() % 4096  # Keeps the alignment.
        storage = tensor.untyped_storage().data_ptr(), tensor.element_size()
        accesses = self._storage_accesses.setdefault(storage, {})
        self._arguments.append(_Argument(name, tensor, base, accesses))
        return base

    def start_program(self, description: str) -> None:
        self._program, self._where = self._program + 1, description

    def translate(self, pointers: Array, mask: Array | bool, kind: Kind) -> Array:
        """Check the unmasked accesses, and return their real addresses."""
        active = np.broadcast_to(mask, pointers.shape).astype(bool)
        addresses = pointers[active].astype(np.int64)
        real = np.zeros(pointers.shape, np.uint64)
        if addresses.size == 0:
            return real
        owners = addresses >> _RANGE_BITS
        if owners.min() < 0 or owners.max() >= len(self._arguments):
            raise IndexError(f"out-of-bounds {kind} in {self._where}: the address is near no argument")
        for owner in range(owners.min(), owners.max() + 1):
            argument, owned = self._arguments[owner], owners == owner
            argument.check(addresses[owned], kind, self._program, self._where)
            addresses[owned] += argument.tensor.data_ptr() - argument.base
        real[active] = addresses
        return real
