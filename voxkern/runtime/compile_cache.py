"""Puts voxkern's source in the keys of torch.compile's disk caches.

A cached graph holds our derivatives, strides and rewrites as they were traced, but torch knows an op only by
its name. Without these keys it would serve that graph after an upgrade.
"""

import functools
import hashlib
import sys
from pathlib import Path

from voxkern import _inductor


@functools.cache
def source_digest() -> str:
    # An application that is shipped without its source still has the version.
    digest = hashlib.sha256(sys.modules["voxkern"].__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def add_source_to_keys() -> None:
    """Add the digest to every key. An op's fake calls this, which is before any back end's look-up."""
    _inductor.add_to_compile_cache_keys({"voxkern": source_digest()})


def keys_for(choice: str) -> dict[str, str]:
    """Return the keys of a graph that is rewritten under this choice of back end."""
    return {"voxkern": source_digest(), "voxkern.backend": choice}
