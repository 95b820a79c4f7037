"""Why Triton could not build or load a kernel, and what a user can do about it."""

import os
import re

_NO_COMPILER = (
    "it has no working C compiler",
    "Install gcc or clang and Python's development headers, or name a compiler in CC",
)
_NO_CACHE = "it cannot use its cache", "Point TRITON_CACHE_DIR at a folder that can be written"
# The first pattern that the error's type and message match gives its cause and its cure.
_DIAGNOSES = {
    "^OutOfResources": (
        "the GPU is too small for it",
        "Run a step inside voxkern.autotune() to find a config that fits, and restart",
    ),
    "^CalledProcessError|C compiler": _NO_COMPILER,
    r"\[Errno \d+\]|failed to map segment": _NO_CACHE,
    "out of memory": ("the GPU has no memory left to load it", "Free some GPU memory"),
    r"libcuda|libamdhip|Triton Error \[|active drivers": (
        "the GPU's driver is missing or too old",
        "Update the driver, or install the Triton that came with your torch",
    ),
    "": (
        "its compiler failed",
        "Install the Triton that came with your torch, and report this with `voxkern info`",
    ),
}


class BuildError(RuntimeError):
    """A kernel could not be compiled or loaded, so it never started. `error` is what Triton raised."""

    launch: object = None  # The plan's step that failed.

    def __init__(self, error: Exception) -> None:
        text = f"{type(error).__name__}: {error}"
        if isinstance(error, OSError) and error.filename == os.environ.get("CC", ""):
            self.cause, cure = _NO_COMPILER
        else:
            self.cause, cure = next(_DIAGNOSES[pattern] for pattern in _DIAGNOSES if re.search(pattern, text))
        self.error = error
        self.lacking_resource = getattr(error, "name", None) if text.startswith("OutOfResources") else None
        # A compiler's message quotes the kernel, between its first line and its last.
        lines = text.strip().splitlines()
        quoted = " ... ".join(dict.fromkeys([lines[0], lines[-1]]))
        super().__init__(f"Triton cannot build or load a kernel, since {self.cause} ({quoted}). {cure}")
