"""Runs a kernel's programs one at a time, with all the threads of a program in step."""

import ctypes
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tests.emulator import instructions, ptx
from tests.emulator.dtypes import Array, width
from tests.emulator.errors import Fault, Unsupported
from tests.emulator.libcuda import LaunchConfig
from tests.emulator.memory import GlobalMemory, SharedMemory
from tests.emulator.registers import Mask
from tests.emulator.state import Action, State

Choose: TypeAlias = Callable[[range], Iterable[int]]

_EXIT = -1
_COLLECTIVE = ("bar", "barrier", "shfl", "redux", "ldmatrix", "stmatrix", "mma", "wgmma")


class _Step(NamedTuple):
    guard: Array | None
    is_negated: bool
    action: Action | int  # a branch has its target
    is_collective: bool


class _Parked:
    """Threads that diverged, by the line that they are at. The earliest go first, so that they meet again."""

    def __init__(self) -> None:
        self.threads: dict[int, Array] = {}
        self._waiting: set[int] = set()  # at a collective, for the others

    @property
    def can_move(self) -> bool:
        return bool(self.threads.keys() - self._waiting)

    def add(self, line: int, threads: Array) -> None:
        if line != _EXIT and threads.any():
            self.threads[line] = threads | self.threads.get(line, False)
            self._waiting.discard(line)

    def wait(self, line: int, threads: Array) -> None:
        self.add(line, threads)
        self._waiting.add(line)

    def resume(self) -> tuple[int, Mask]:
        line = min(self.threads.keys() - self._waiting or self.threads, default=_EXIT)
        self._waiting.discard(line)
        threads = self.threads.pop(line, None)
        return line, None if threads is None or threads.all() else threads


class Kernel:
    def __init__(self, text: str) -> None:
        self._source = ptx.parse(text)
        self._state = State(self._source)
        self._has_group_barriers = any(line.startswith("bar.sync %") for line in self._source.lines)
        self._steps: list[_Step | None] = [None] * len(self._source.lines)  # built when first reached

    def launch(
        self, config: LaunchConfig, arguments: Sequence[int], memory: GlobalMemory, choose: Choose
    ) -> None:
        """`arguments` holds the address of each argument's value."""
        source, state, grid = self._source, self._state, tuple(config.grid)
        if (threads := math.prod(config.block)) != source.threads:
            raise Fault(f"{source.name} needs {source.threads} threads, and was launched with {threads}")
        state.memory = memory
        state.arguments = {
            name: ctypes.string_at(arguments[index], width(type) // 8)
            for index, (name, type) in enumerate(source.parameters.items())
        }
        for program in choose(range(math.prod(grid))):
            for axis, size, place in zip("xyz", grid, np.unravel_index(program, grid, "F"), strict=True):
                state.registers[f"%ctaid.{axis}"][:] = place
                state.registers[f"%nctaid.{axis}"][:] = size
            state.shared = SharedMemory(config.shared_bytes, self._has_group_barriers)
            with np.errstate(all="ignore"):  # a GPU overflows and divides by zero in silence
                self._run(f"program {program} of {source.name}")

    def _run(self, program: str) -> None:
        line, parked = 0, _Parked()
        mask: Mask = None
        try:
            while line != _EXIT:
                guard, is_negated, action, is_collective = self._steps[line] or self._build(line)
                active = mask
                if guard is not None:
                    holds = ~guard if is_negated else guard
                    active = holds if mask is None else holds & mask
                if isinstance(action, int):
                    line, mask = self._branch(line, action, active, mask, parked)
                elif mask is None:
                    action(active)
                    line += 1
                elif is_collective and parked.can_move:
                    parked.wait(line, mask)
                    line, mask = parked.resume()
                elif parked.threads and self._source.lines[line].startswith(("bar.sync", "barrier")):
                    raise Fault("a divergent barrier")
                else:
                    action(active)
                    parked.add(line + 1, mask)
                    line, mask = parked.resume()
        except (Fault, Unsupported) as error:
            raise type(error)(f"{error}, in {program}: {self._source.lines[line][:200]}") from error

    @staticmethod
    def _branch(line: int, target: int, taking: Mask, mask: Mask, parked: _Parked) -> tuple[int, Mask]:
        if taking is None:
            return target, None
        parked.add(target, taking)
        parked.add(line + 1, ~taking if mask is None else mask & ~taking)
        return parked.resume()

    def _build(self, line: int) -> _Step:
        instruction = ptx.parse_line(self._source.lines[line])
        action: Action | int
        if instruction.op == "bra":
            action = self._source.labels[instruction.operands[0]]
        elif instruction.op in ("ret", "exit"):
            action = _EXIT
        else:
            action = instructions.build(self._state, instruction)
        name = instruction.guard
        guard = self._state.registers[name.removeprefix("!")] if name else None
        step = self._steps[line] = _Step(guard, name.startswith("!"), action, instruction.op in _COLLECTIVE)
        return step
