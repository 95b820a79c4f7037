"""Launches, recorded once and replayed, so that a repeated call does none of the host's arithmetic again.

A launcher is a function of its operands' shapes, strides and alignment. What it does is recorded as steps:
allocations, launches, and whatever it has torch compute. Each tensor that a step takes is noted as a view of
a root, which is an operand or an earlier step's result. If that is ambiguous, the launcher runs every time.
Neither recording nor replay keeps a temporary for longer than the launcher needs it.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from voxkern.portable.formats import last_offset
from voxkern.runtime import launch as launches

Tensors: TypeAlias = Sequence[Tensor | None]

_MOST_STEPS = 2**15  # of all recordings, at a few KB each
_LEAST_CHARGE = 8  # steps, for a key
_MOST_STEPS_AT_FIRST = 256  # a longer call is recorded only if it comes again, since many sizes never do
ALIGNMENT = 16  # the most that a launcher or Triton tells apart


class _Root(NamedTuple):
    number: int
    dtype: torch.dtype
    layout: tuple[int, tuple[int, ...], tuple[int, ...]]
    extent: tuple[int, int]


class _View(NamedTuple):
    root: int
    shape: tuple[int, ...] | None = None  # None for the root itself
    strides: tuple[int, ...] = ()
    offset: int = 0  # from the root's

    def of(self, roots: Sequence[Any]) -> Any:
        root = roots[self.root]
        if self.shape is None:
            return root
        return root.as_strided(self.shape, self.strides, root.storage_offset() + self.offset)


class _Group(NamedTuple):
    """A tuple or a list, with holes for the members that hold tensors."""

    kind: Any  # a named tuple keeps its type, since kernels read its members by name
    members: list[Any]
    holes: list[tuple[int, "_View | _Group"]]

    def of(self, roots: Sequence[Any]) -> Any:
        members = self.members.copy()
        for place, hole in self.holes:
            members[place] = hole.of(roots)
        return tuple.__new__(self.kind, members)


class _Step(NamedTuple):
    run: Callable[[Sequence[Any], dict[str, Any]], Any]
    arguments: _Group
    keywords: dict[str, Any]  # with None for whatever holds a tensor
    named_holes: dict[str, _View | _Group]
    last_use_of: list[int]  # roots


class _Recording(NamedTuple):
    steps: list[_Step]
    results: list[list[int]]  # the roots that each pass gave

    def replay(self, operands: Tensors) -> list[list[Tensor]]:
        roots: list[Any] = [*operands]
        for run, arguments, keywords, named_holes, last_use_of in self.steps:
            if named_holes:
                keywords = keywords | {name: hole.of(roots) for name, hole in named_holes.items()}
            roots.append(run(arguments.of(roots) if arguments.holes else arguments.members, keywords))
            for root in last_use_of:
                roots[root] = None
        return [[roots[root] for root in group] for group in self.results]


class _Recordings(dict[Hashable, _Recording | None]):
    """None is for a call that cannot be replayed."""

    def __init__(self) -> None:
        self.long_calls: set[Hashable] = set()
        self._steps = 0

    def make_room(self, steps: int) -> None:
        self._steps += (charge := max(steps, _LEAST_CHARGE))
        if self._steps > _MOST_STEPS:
            self.clear()
            self.long_calls.clear()
            self._steps = charge


_recordings = _Recordings()


class _Recorder(TorchFunctionMode):
    def __init__(self, operands: Tensors, most_steps: int) -> None:
        self._roots: weakref.WeakKeyDictionary[torch.UntypedStorage, list[_Root]] = (
            weakref.WeakKeyDictionary()
        )
        self._operands, self._most_steps = len(operands), most_steps
        self._steps: list[_Step] = []
        self._last_steps: dict[int, int] = {}  # that take each root
        self._is_complete, self.is_too_long = True, False
        for number, operand in enumerate(operands):
            self._add_root(number, operand)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        result = func(*args, **kwargs)
        if self.is_too_long:
            pass
        elif name == "__setitem__" or (isinstance(result, Tensor) and _is_in_place(name, kwargs)):
            self._add(functools.partial(_call, func), args, kwargs, None)
        elif not isinstance(result, Tensor) or result.is_meta:
            pass
        elif name in ("empty", "new_empty"):
            place = {"dtype": result.dtype, "device": result.device}
            allocate = functools.partial(_call, torch.empty_strided)
            self._add(allocate, (tuple(result.shape), result.stride()), place, result)
        elif result.numel() and not self._holders(result):
            self._add(functools.partial(_call, func), args, kwargs, result)
        return result

    def note(self, kernel: Any, programs: int, arguments: Sequence[Any], constants: dict[str, Any]) -> None:
        self._add(functools.partial(_start, kernel, programs), arguments, constants, None, by_address=True)

    def finish(self, results: list[list[Tensor]]) -> _Recording | None:
        views = [[self._view(result, False) for result in group] for group in results]
        if not self._is_complete or any(view.shape is not None for group in views for view in group):
            return None
        for root, step in self._last_steps.items():
            if step < len(self._steps):  # or it is a result
                self._steps[step].last_use_of.append(root)
        return _Recording(self._steps, [[view.root for view in group] for group in views])

    def _add(
        self,
        run: Any,
        arguments: Sequence[Any],
        keywords: dict[str, Any],
        result: Tensor | None,
        by_address: bool = False,
    ) -> None:
        self.is_too_long = len(self._steps) >= self._most_steps
        if self.is_too_long:
            self._is_complete = False
            return
        named = {name: self._hole(one, by_address) for name, one in keywords.items() if _holds_tensor(one)}
        group = self._group(arguments, by_address)
        self._add_root(self._operands + len(self._steps), result)
        self._steps.append(_Step(run, group, keywords | dict.fromkeys(named), named, []))

    def _add_root(self, number: int, tensor: Tensor | None) -> None:
        if tensor is not None:
            root = _Root(number, tensor.dtype, _layout(tensor), _extent(tensor))
            self._roots.setdefault(tensor.untyped_storage(), []).append(root)

    def _hole(self, value: Any, by_address: bool) -> _View | _Group:
        return self._view(value, by_address) if isinstance(value, Tensor) else self._group(value, by_address)

    def _group(self, values: Sequence[Any], by_address: bool) -> _Group:
        holes = {at: self._hole(one, by_address) for at, one in enumerate(values) if _holds_tensor(one)}
        members = [None if at in holes else one for at, one in enumerate(values)]
        return _Group(type(values) if hasattr(values, "_fields") else tuple, members, [*holes.items()])

    def _holders(self, tensor: Tensor) -> list[_Root]:
        roots = self._roots.get(tensor.untyped_storage(), [])
        if tensor.numel() == 0:  # it has no address
            return [root for root in roots if root.layout == _layout(tensor)]
        start, end = _extent(tensor)
        return [root for root in roots if root.extent[0] <= start and end <= root.extent[1]]

    def _view(self, tensor: Tensor, by_address: bool) -> _View:
        """A kernel reads only a tensor's address, so the root serves it for any view of the same extent."""
        holders = self._holders(tensor)
        if len(holders) != 1 or holders[0].dtype != tensor.dtype:  # two may overlap in this call alone
            self._is_complete = False
            return _View(0)
        (root,), (offset, shape, strides) = holders, _layout(tensor)
        self._last_steps[root.number] = len(self._steps)
        if (offset, shape, strides) == root.layout or (by_address and _extent(tensor) == root.extent):
            return _View(root.number)
        return _View(root.number, shape, strides, offset - root.layout[0])


def _call(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return function(*arguments, **keywords)


def _start(kernel: Any, programs: int, arguments: Sequence[Any], constants: dict[str, Any]) -> None:
    launches.start(kernel, programs, arguments, constants)


def _is_in_place(name: str, keywords: dict[str, Any]) -> bool:
    is_augmented = name.startswith("__i") and name != "__invert__"
    return is_augmented or (name.endswith("_") and not name.endswith("__")) or "out" in keywords


def _holds_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, (tuple, list)) and any(map(_holds_tensor, value)))


def _layout(tensor: Tensor) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    return int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()


def _extent(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + last_offset(tensor) * tensor.element_size()


def forget_recordings() -> None:
    """Those being made too: they go to the old dict, since a config may have failed or changed meanwhile."""
    global _recordings
    _recordings = _Recordings()


def key_of(choices: Hashable, operands: Tensors) -> Hashable:
    """`choices` is all that the launches depend on, apart from their operands."""
    return choices, *[
        one is not None and (one.shape, one.stride(), one.dtype, one.data_ptr() % ALIGNMENT)
        for one in operands
    ]


def find(key: Hashable) -> _Recording | None:
    return _recordings.get(key)


@contextlib.contextmanager
def recording(key: Hashable, operands: Tensors) -> Iterator[list[list[Tensor]]]:
    """Record the block's work, unless it raises or has no key. It appends each pass's results to the list."""
    recordings = _recordings
    results: list[list[Tensor]] = []
    if key is None or key in recordings:  # the second: it was ambiguous before
        yield results
        return
    is_known_long = key in recordings.long_calls
    recorder = _Recorder(operands, _MOST_STEPS if is_known_long else _MOST_STEPS_AT_FIRST)
    with recorder, launches.observed(recorder.note):
        yield results
    found = recorder.finish(results)
    recordings.make_room(len(found.steps) if found else 0)
    if recorder.is_too_long and not is_known_long:
        recordings.long_calls.add(key)
    else:
        recordings[key] = found
