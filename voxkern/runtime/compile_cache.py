"""Puts voxkern's source in the keys of torch.compile's disk caches.

A cached graph holds our derivatives, strides and rewrites as they were traced, but torch knows an op only by
its name. Without these keys it would serve that graph after an upgrade.
"""

import functools
import hashlib
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from voxkern import _torch


@functools.cache
def source_digest() -> str:
    # An application that is shipped without its source still has the version.
    digest = hashlib.sha256(sys.modules["voxkern"].__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def add_source_to_keys() -> None:
    """Call this while an op is traced, which is before torch looks its graph up, under any back end."""
    _torch.add_to_compile_cache_keys({"voxkern": source_digest()})


def keys_for(functions: Iterable[Callable[..., Any]], state: object) -> dict[str, str]:
    """Keys that let torch cache a graph of these functions, whose traces depend on `state` too."""
    names = [f"{one.__module__}.{one.__name__}" for one in functions]
    return {"voxkern": source_digest()} | dict.fromkeys(names, str(state))
