"""Predicates on sizes that may be symbolic.

Comparing a symbolic size adds a guard to the graph. That fails if the size depends on the data, and it may
contradict the user's `mark_dynamic`. For such sizes, a condition that cannot be proved counts as false.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols, statically_known_true

from voxkern import _inductor


def may_guard(value: Any) -> bool:
    """Return whether the graph may guard on the current value of this size or condition."""
    symbols = free_symbols(value)
    return not symbols or not (free_unbacked_symbols(value) or symbols & _inductor.marked_dynamic(value))


def holds(condition: Any) -> bool:
    """Return whether the condition is true at every size that the graph will run at."""
    return statically_known_true(condition) or (may_guard(condition) and bool(condition))


def are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(holds(a == b) for a, b in zip(first, second, strict=True))


def is_nonempty(tensor: Tensor) -> bool:
    return all(holds(size > 0) for size in tensor.shape)


def is_empty_or_data_dependent(tensor: Tensor) -> bool:
    """A size that only might be 0 does not count as empty, since our ops take empty tensors at run time."""
    return bool(free_unbacked_symbols(tensor)) or any(holds(size == 0) for size in tensor.shape)


def may_drop_unit_axes(result: Tensor) -> bool:
    """Return whether our op's 5D result can be viewed as this image or sequence.

    The view guards on `1 % size`. If torch cannot simplify that, as after a stride, it takes the guard to
    contradict a range that the user marked.
    """
    symbolic = [size for size in result.shape if free_symbols(size)] if result.dim() < 5 else []
    ranged = [
        size for size in symbolic if free_symbols(size) & _inductor.marked_dynamic(size, with_range=True)
    ]
    return all(statically_known_true(1 % size != 0) for size in ranged)
