"""Makes voxkern the default back end of `torch.compile`, if this process ever imports torch.

`voxkern run` puts this folder on PYTHONPATH, so every Python that the command starts runs this file, even one
that lacks voxkern. It therefore imports nothing at start-up that Python has not already loaded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _record(**entry: str) -> None:
    """Do what `voxkern.runtime.journal.record` does."""
    import contextlib
    import json

    for path in os.environ.get("VOXKERN_RUN_JOURNALS", "").split(os.pathsep):
        with contextlib.suppress(OSError), open(path, "a") as journal:
            journal.write(json.dumps(entry) + "\n")


def _our_back_end() -> "dict[str, Any]":
    """Return `torch.compile`'s keyword for our back end, or none if this Python cannot load it."""
    try:
        # An older voxkern lacks the journal, and would compile without our hearing of it.
        import voxkern.runtime.journal  # noqa: F401
        from voxkern.graph.backend import compile_graph
    except Exception as error:
        _record(event="unavailable", python=sys.executable, error=f"{type(error).__name__}: {error}")
        return {}
    _record(event="default")
    return {"backend": compile_graph}


def _is_ours(backend: "Any") -> bool:
    return backend == "voxkern" or getattr(backend, "__module__", None) == "voxkern.graph.backend"


def _is_torchs_own_call(frame: "Any") -> bool:
    """`torch.cond` names a back end for itself, whereas `Module.compile` passes on the program's."""
    caller: str = frame.f_globals.get("__name__", "")
    return caller.startswith("torch.") and caller != "torch.nn.modules.module"


def _change_default_back_end(torch: "Any") -> None:
    """Wrap `torch.compile`. torch 2.11 has no `set_default_backend`, and calling that would import Dynamo."""
    import functools

    torchs_compile = torch.compile
    torchs_set_default = getattr(torch.compiler, "set_default_backend", None)
    programs_default = None

    @functools.wraps(torchs_compile)
    def compile(*args: "Any", **kwargs: "Any") -> "Any":
        # Dynamo may trace this call, and could not trace the imports or the journal.
        if not getattr(torch.compiler, "is_dynamo_compiling", bool)():
            named = kwargs.get("backend") or programs_default
            if named is None and (kwargs.get("options") or {}).get("use_aoti"):
                named = "AOTInductor"
            if named is None:
                kwargs.update(_our_back_end())
            elif not (_is_ours(named) or _is_torchs_own_call(sys._getframe(1))):
                _record(event="named", backend=str(getattr(named, "__name__", named)))
        return torchs_compile(*args, **kwargs)

    torch.compile = compile
    if torchs_set_default is not None:

        @functools.wraps(torchs_set_default)
        def set_default_backend(backend: "Any") -> None:
            nonlocal programs_default
            torchs_set_default(backend)
            programs_default = backend

        torch.compiler.set_default_backend = set_default_backend


class _TorchFinder:
    """Finds torch as the later finders do, and has its loader change the default once torch is loaded."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "torch":
            return None
        later = [
            finder
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]
            if hasattr(finder, "find_spec")
        ]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_hook(module: "Any") -> None:
                load(module)
                if module.__name__ == "torch":  # One loader may serve many modules.
                    _hook(module)

            spec.loader.exec_module = load_and_hook
        return spec


def _hook(torch: "Any") -> None:
    _record(event="torch")
    if hasattr(torch, "compiler"):
        _change_default_back_end(torch)


def _run_hidden_sitecustomize() -> None:
    """Run the `sitecustomize` that Python would have run, and leave it in `sys.modules`."""
    ours, folder = sys.modules.pop(__name__), os.path.dirname(__file__)
    place = sys.path.index(folder)
    del sys.path[place]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        # A program may build its children's PYTHONPATH from `sys.path`.
        sys.path.insert(place, folder)
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if "torch" in sys.modules:  # A `.pth` file has imported it.
        _hook(sys.modules["torch"])
    else:
        sys.meta_path.insert(0, _TorchFinder())
    _run_hidden_sitecustomize()
