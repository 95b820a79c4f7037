"""Helpers for `torch.vmap` rules, which merge the mapped dim into an axis of the op and call it once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Mapped(NamedTuple):
    """An op call under `vmap`. A rule returns (result, its mapped dim), or (results, dims)."""

    size: int
    operands: dict[str, tuple[Any, int | None]]  # name -> (tensor, mapped dim)
    call: Callable[[Any], Any]  # Runs the op on a declaration.

    def has(self, *names: str) -> bool:
        return any(self.operands[name][1] is not None for name in names)

    def batch(self, name: str) -> int:
        tensor, dim = self.operands[name]
        return tensor.shape[1 if dim == 0 else 0]  # type: ignore[no-any-return]

    def leading(self, name: str) -> Tensor:
        """Return the operand with the mapped dim in front, expanding it if it is not mapped."""
        tensor, dim = self.operands[name]
        return tensor.expand(self.size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)  # type: ignore[no-any-return]

    def joined(self, axis: int, *names: str) -> dict[str, Any]:
        """Return the named operands, with the mapped dim merged into `axis` as its outer part."""
        present = (name for name in names if self.operands[name][0] is not None)
        return {name: self.leading(name).movedim(0, axis).flatten(axis, axis + 1) for name in present}

    def parted(self, result: Tensor, axis: int, inner: int | None = None) -> tuple[Tensor, int | None]:
        """Undo `joined`. The 1D empty placeholder of an unwanted result stays unmapped."""
        if result.dim() == 1 and result.shape[0] == 0:
            return result, None
        inner = result.shape[axis] // self.size if inner is None else inner
        return result.unflatten(axis, (self.size, inner)), axis

    def by_sample(self, call: Any, *names: str) -> Any:
        """Run the op with the mapped dim of the named operands merged into their batch."""
        results, batch = self.call(call._replace(**self.joined(0, *names))), self.batch(names[0])
        if isinstance(results, Tensor):
            return self.parted(results, 0, batch)
        return tuple(zip(*(self.parted(result, 0, batch) for result in results), strict=True))

    def looped(self, op: Any, rest: Sequence[Any]) -> Any:
        """Call the op once per mapped index, like torch's fallback but without its missing-rule warning."""
        if self.size == 0:
            raise NotImplementedError(f"vmap must not be empty where it calls {op} in a loop")
        results = [
            op(*(arg if dim is None else arg.select(dim, i) for arg, dim in self.operands.values()), *rest)
            for i in range(self.size)
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])
