"""Launch plans: the buffers, kernel launches and torch calls that compute one op for one operand layout.

A launcher builds a plan on meta tensors, so building allocates no memory and launches nothing:

    plan = Plan([x])
    y = plan.empty(*x.shape, dtype=x.dtype)
    plan.launch(copy_kernel, programs, plan.operands[0], y, BLOCK=128)
    plan.finish(y)
    y = plan.run([x])

Each operand and buffer is a slot, and any view of its meta tensor stands for that view of the real one. A
launcher may depend on shapes, strides, dtypes and 16-byte alignment, but never on values.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from voxkern import _torch
from voxkern.portable.formats import conform, last_offset, new_tensor
from voxkern.runtime import launch as launches
from voxkern.runtime.failures import BuildError
from voxkern.runtime.launch import Launch
from voxkern.runtime.settings import without_autocast

Operands: TypeAlias = Sequence[Any]  # Tensors, with None for an optional one that is absent.
_Optional = TypeVar("_Optional", Tensor, Tensor | None)

ALIGNMENT = 16  # Neither a launcher nor Triton tells larger alignments apart.
_MAX_WARPS = 2**25  # An AMD grid must have fewer than 2**32 threads, at 64 a warp.


class Allocate(NamedTuple):
    slot: int


class Free(NamedTuple):
    slot: int


class TorchCall(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    results: Sequence[Tensor]  # The buffers that the function returns.

    def run(self, device: torch.device, *arguments: Any) -> list[Tensor]:
        """Call the function, and give its results the layouts that later steps were built for."""
        with without_autocast(device):
            returned = self.function(*arguments)
            return list(map(conform, tensors_in(returned), self.results)) if self.results else []


class Plan:
    def __init__(self, operands: Operands) -> None:
        self.operands: list[Any] = [stand_in(operand) for operand in operands]
        self.slots: list[Any] = []  # The meta tensor of each slot. The operands come first.
        self.steps: list[Allocate | Launch | TorchCall | Free] = []
        self.results: Any = None
        self.shared: dict[Hashable, Any] = {}  # What one pass leaves for the next, such as a packed operand.
        self.compiled: list[Any] = []  # What Triton returned for each launch of the latest run.
        self._slot_numbers: dict[torch.UntypedStorage, int] = {}
        for operand in self.operands:
            self._add_slot(operand)
        self._last_use = dict.fromkeys(range(len(operands)), -1)  # The step, for each allocated slot.

    def empty(self, *shape: int, dtype: torch.dtype, channels_last: bool = False) -> Tensor:
        """Add a buffer. It is allocated just before its first use, and freed after its last."""
        return self._add_slot(new_tensor(shape, dtype, "meta", channels_last))

    def empty_like(self, like: Tensor) -> Tensor:
        """Add a buffer with exactly the strides of `like`."""
        return self._add_slot(torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta"))

    def copy(self, source: Tensor, dtype: torch.dtype | None = None, channels_last: bool = False) -> Tensor:
        copy = self.empty(*source.shape, dtype=dtype or source.dtype, channels_last=channels_last)
        self.call(Tensor.copy_, copy, source)
        return copy

    def contiguous(self, tensor: _Optional) -> _Optional:
        return tensor if tensor is None or tensor.is_contiguous() else self.copy(tensor)

    def reshape(self, tensor: Tensor, *shape: int) -> Tensor:
        """Return a view if the strides allow one, and otherwise a copy."""
        try:
            return tensor.view(shape)
        except RuntimeError:
            return self.copy(tensor).view(shape)

    def launch(self, kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
        """Launch on a 1D grid, since the other axes end at 65,535. Every kernel takes a `first_program`."""
        constants["enable_fp_fusion"] = True  # Triton 3.9 warns that the default will change.
        max_programs = _MAX_WARPS // constants.get("num_warps", 4)
        for first in range(0, programs, max_programs):
            self._use((arguments, tuple(constants.values())))
            count = min(programs - first, max_programs)
            self.steps.append(Launch(kernel, count, arguments, constants | {"first_program": first or None}))

    def call(self, function: Callable[..., Any], *arguments: Any, returns: Any = ()) -> None:
        """Run torch code that works in place, or returns a fresh tensor for each of `returns`."""
        self._use(arguments)
        wanted = list(tensors_in(returns))
        # A fresh tensor can stand in for a whole buffer that has no memory yet. Any other needs a copy.
        results = [tensor if self._is_unused(tensor) else self.empty_like(tensor) for tensor in wanted]
        self._last_use |= dict.fromkeys(map(self.slot_of, results), len(self.steps))
        self.steps.append(TorchCall(function, arguments, results))
        for tensor, result in zip(wanted, results, strict=True):
            if result is not tensor:
                self.call(Tensor.copy_, tensor, result)

    def finish(self, results: Any) -> None:
        """End the plan. `results` is a buffer, or a tuple or list of buffers."""
        self._use(results)
        self.results = results
        if any(slot is not None and not slot.is_inference() and _torch.version(slot) for slot in self.slots):
            raise RuntimeError("a launcher wrote to a meta tensor: use plan.call for torch's work")
        kept = {*range(len(self.operands)), *map(self.slot_of, tensors_in(results))}
        for slot, step in sorted(self._last_use.items(), key=lambda item: -item[1]):
            if slot not in kept:
                self.steps.insert(step + 1, Free(slot))
        self.shared.clear()

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    def compile(self) -> list[Launch]:
        """Return the launches, each with its CompiledKernel in place of its kernel. Nothing runs."""
        return [launch._replace(kernel=launch.compile()) for launch in self.launches]

    def slot_of(self, view: Tensor) -> int:
        if (slot := self._slot_numbers.get(view.untyped_storage())) is None:
            raise RuntimeError("a launcher used a tensor that is not its plan's: use plan.empty or plan.copy")
        return slot

    def offset_of(self, view: Tensor) -> int:
        """Return how many elements after the start of its slot the view starts."""
        return int(view.storage_offset() - self.slots[self.slot_of(view)].storage_offset())

    def run(self, operands: Operands) -> Any:
        """Run the steps one by one, through Triton's ordinary launch. `binding.bind` is the fast way."""
        tensors, device, compiled = dict(enumerate(operands)), operands[0].device, []

        def real(view: Tensor) -> Tensor:
            slot = self.slot_of(view)
            if view is self.slots[slot]:
                return tensors[slot]  # type: ignore[no-any-return]
            return view_of(tensors[slot], view.shape, view.stride(), self.offset_of(view))

        for step in self.steps:
            match step:
                case Allocate(slot):
                    like = self.slots[slot]
                    tensors[slot] = torch.empty_strided(
                        like.shape, like.stride(), dtype=like.dtype, device=device
                    )
                case Launch(kernel, programs, arguments, constants):
                    named = {name: map_tensors(real, value) for name, value in constants.items()}
                    try:
                        compiled.append(launches.start(kernel, programs, map_tensors(real, arguments), named))
                    except BuildError as failure:
                        failure.launch = step
                        raise
                    del named  # It would keep a freed buffer alive.
                case TorchCall(_, arguments, results):
                    slots = map(self.slot_of, results)
                    tensors.update(zip(slots, step.run(device, *map_tensors(real, arguments)), strict=True))
                case Free(slot):
                    del tensors[slot]
        self.compiled = compiled
        return map_tensors(real, self.results)

    def _add_slot(self, tensor: _Optional) -> _Optional:
        if tensor is not None:
            self._slot_numbers[tensor.untyped_storage()] = len(self.slots)
        self.slots.append(tensor)
        return tensor

    def _is_unused(self, tensor: Tensor) -> bool:
        return (slot := self.slot_of(tensor)) not in self._last_use and tensor is self.slots[slot]

    def _use(self, values: Any) -> None:
        """Allocate the buffers among `values` that are new, and note that the next step uses them all."""
        slots = dict.fromkeys(map(self.slot_of, tensors_in(values)))
        self.steps += [Allocate(slot) for slot in slots if slot not in self._last_use]
        self._last_use |= dict.fromkeys(slots, len(self.steps))


def stand_in(tensor: _Optional, device: torch.device | str = "meta") -> _Optional:
    """Return an uninitialised tensor with the same shape, strides, dtype and alignment."""
    if tensor is None:
        return None
    return new_strided(
        tensor.shape, tensor.stride(), tensor.data_ptr() // tensor.itemsize, tensor.dtype, device
    )


def new_strided(
    shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype, device: torch.device | str
) -> Tensor:
    """Return an uninitialised tensor that is aligned like one that starts `offset` elements into a buffer."""
    offset %= ALIGNMENT // dtype.itemsize
    room = offset + last_offset(torch.empty_strided(shape, strides, device="meta")) + 1 if all(shape) else 0
    return torch.empty(room, dtype=dtype, device=device).as_strided(shape, strides, offset)


def view_of(base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested tuples and lists."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for member in value:
            yield from tensors_in(member)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to the tensors in nested tuples and lists. A named tuple keeps its type."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, (tuple, list)):
        members = [map_tensors(function, member) for member in value]
        return members if isinstance(value, list) else tuple.__new__(type(value), members)
    return value
