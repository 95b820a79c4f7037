"""The base class of every object that a kernel takes as a compile-time argument."""

import dataclasses
from typing import Any, dataclass_transform

import triton.language as tl


@dataclass_transform(frozen_default=True)
class Constant:
    """A frozen dataclass whose repr shows everything that a kernel can read from it.

    Triton's disk cache keys a constant by its repr alone. The default dataclass repr omits properties and
    the source of jit functions, so the cache would serve the old binary after either was edited.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, repr=False)(cls)

    def __repr__(self) -> str:
        names = (name for name in dir(self) if not name.startswith("_") and name != "type")
        return f"{type(self).__name__}({', '.join(f'{name}={_key(getattr(self, name))}' for name in names)})"

    # Triton 3.6 unwraps a constant nested in another object, and then expects the interface of an IR value.
    @property
    def type(self) -> Any:
        return tl.constexpr(self).type

    def _flatten_ir(self, handles: list[Any]) -> None:
        pass


def _key(member: Any) -> str:
    if isinstance(member, tuple):
        return f"({', '.join(map(_key, member))})"
    return repr(getattr(member, "cache_key", member))
