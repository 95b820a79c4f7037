"""Launches, recorded once and replayed, so that a repeated call does none of the host's arithmetic again.

A launcher is a function of its operands' shapes, strides and alignment. What it does is recorded as its
allocations and its launches, with each tensor noted as a view of an operand or of an allocation. One that
also has torch compute something cannot be replayed, and runs every time.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from voxkern.kernels import launch as launches

Results = Sequence[Tensor | None]

_MOST_RECORDINGS = 4096
_ALIGNMENT = 16  # the most that a launcher or Triton tells apart
_recordings: dict[Hashable, "_Recording | None"] = {}


class _View(NamedTuple):
    root: int  # among the operands, then the allocations
    shape: tuple[int, ...] | None  # None for the root itself
    strides: tuple[int, ...]
    offset: int  # from the root's

    def of(self, roots: Sequence[Any]) -> Any:
        root = roots[self.root]
        if self.shape is None:
            return root
        return root.as_strided(self.shape, self.strides, root.storage_offset() + self.offset)


class _Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: list[Any]  # with None for each tensor
    views: list[tuple[int, _View]]
    constants: dict[str, Any]


class _Recording(NamedTuple):
    allocations: list[Callable[[], Tensor]]
    launches: list[_Launch]
    results: list[_View | None]

    def replay(self, operands: Results) -> Results:
        roots = [*operands, *[allocate() for allocate in self.allocations]]
        for kernel, programs, arguments, views, constants in self.launches:
            arguments = arguments.copy()
            for place, view in views:
                arguments[place] = view.of(roots)
            launches.start(kernel, programs, arguments, constants)
        return [view and view.of(roots) for view in self.results]


class _Recorder(TorchFunctionMode):
    def __init__(self, operands: Results) -> None:
        self._roots = list(operands)
        self._recording = _Recording([], [], [])
        self._is_complete = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name in ("empty", "new_empty"):
            self._roots.append(result)
            place = {"dtype": result.dtype, "device": result.device}
            allocate = functools.partial(torch.empty_strided, tuple(result.shape), result.stride(), **place)
            self._recording.allocations.append(allocate)
        elif isinstance(result, Tensor) and not self._holders(result):
            self._is_complete = False  # torch computed a new tensor
        elif name == "__setitem__" or (isinstance(result, Tensor) and _is_in_place(name, kwargs)):
            self._is_complete = False
        return result

    def note(self, kernel: Any, programs: int, arguments: Sequence[Any], constants: dict[str, Any]) -> None:
        views = [(at, self._view(one)) for at, one in enumerate(arguments) if isinstance(one, Tensor)]
        others = [None if isinstance(one, Tensor) else one for one in arguments]
        self._is_complete &= not _holds_tensor([*others, *constants.values()])
        self._recording.launches.append(_Launch(kernel, programs, others, views, constants))

    def finish(self, results: Results) -> _Recording | None:
        for result in results:
            self._is_complete &= result is None or any(result is root for root in self._roots)
            self._recording.results.append(None if result is None else self._view(result))
        return self._recording if self._is_complete else None

    def _holders(self, tensor: Tensor) -> list[int]:
        start, end = _extent(tensor)
        spans = [(at, _extent(root)) for at, root in enumerate(self._roots) if root is not None]
        return [at for at, (first, last) in spans if first <= start and end <= last]

    def _view(self, tensor: Tensor) -> _View:
        holders = self._holders(tensor)
        root = self._roots[holders[0]] if len(holders) == 1 else None  # two may overlap in this call alone
        if root is None or root.dtype != tensor.dtype:
            self._is_complete = False
            return _View(0, None, (), 0)
        offset = (tensor.data_ptr() - root.data_ptr()) // tensor.element_size()
        is_root = offset == 0 and _extent(tensor) == _extent(root)  # a kernel reads only the address
        return _View(holders[0], None if is_root else tuple(tensor.shape), tensor.stride(), offset)


def _is_in_place(name: str, keywords: dict[str, Any] | None) -> bool:
    return (
        name.startswith("__i")
        or (name.endswith("_") and not name.endswith("__"))
        or "out" in (keywords or ())
    )


def _holds_tensor(values: Sequence[Any]) -> bool:
    return any(isinstance(one, Tensor) or (isinstance(one, tuple) and _holds_tensor(one)) for one in values)


def _extent(tensor: Tensor) -> tuple[int, int]:
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + reach * tensor.element_size()


def forget_recordings() -> None:
    """Those being made too: they go to the old dict, since a config may have failed or changed meanwhile."""
    global _recordings
    _recordings = {}


def replayed(choices: Hashable, operands: Results, run: Callable[[], Results]) -> Results:
    """`run()`, or what it did before for such operands. `choices` is everything else that it depends on."""
    key = (
        choices,
        *[
            one is not None and (one.shape, one.stride(), one.dtype, one.data_ptr() % _ALIGNMENT)
            for one in operands
        ],
    )
    recordings = _recordings
    if recording := recordings.get(key):
        return recording.replay(operands)
    if key in recordings:
        return run()
    recorder = _Recorder(operands)
    with recorder, launches.observed(recorder.note):
        results = run()
    if len(recordings) >= _MOST_RECORDINGS:
        recordings.clear()
    recordings[key] = recorder.finish(results)
    return results
