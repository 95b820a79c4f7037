"""The methods of a model that `patch(fuse=True)` runs under a recorder, and the switches that do so."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from voxkern.nn import _switch
from voxkern.nn._torch_layers import kind_of

MARK = "_voxkern_fused"  # Pickled models hold this name.
# These are an autoencoder's methods, and the modules that they loop over.
_PARTS = {"encode": "encoder", "decode": "decoder"}


def find_sections(model: nn.Module) -> dict[nn.Module, dict[str, bool]]:
    """Return the methods to switch in each module, with whether their own calls are recorded.

    An autoencoder's loop over chunks or tiles is not recorded, so that each turn gives the same graph. It
    runs under the recorder so that caches need not be given eager's strides between turns.
    """
    sections = {module: dict.fromkeys(("forward", *_PARTS), True) for module in _roots(model)}
    for module in model.modules():
        for method, name in _PARTS.items():
            part = dict(module.named_children()).get(name)
            if part and _owner(type(module), method) and _owner(type(part), "forward"):
                sections.setdefault(module, {})[method] = False
                sections.setdefault(part, {})["forward"] = True
    return {
        module: switched
        for module, methods in sections.items()
        if (switched := {name: flag for name, flag in methods.items() if _owner(type(module), name)})
    }


def _roots(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the model, and the members of a container that cannot be called, such as a ModuleDict."""
    yield model
    if type(model).forward is nn.Module.forward:
        for child in model.children():
            yield from _roots(child)


def _owner(module_class: type, name: str) -> type | None:
    """Return the class that defines the method, or None if there is none that may be switched."""
    owner = next((base for base in module_class.__mro__ if name in vars(base)), nn.Module)
    kind = kind_of(owner)
    is_lone_layer = kind is not None and kind.owner is owner  # It has nothing to fuse with.
    is_generated = issubclass(module_class, (torch.jit.ScriptModule, torch.fx.GraphModule))
    if owner is nn.Module or is_lone_layer or is_generated:
        return None
    return owner if inspect.isfunction(vars(owner)[name]) else None


def install(module_class: type, name: str) -> None:
    if owner := _owner(module_class, name):
        _switch.install(owner, name, functools.partial(_run_method, name), MARK)


def _run_method(name: str, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return original(module, *args, **kwargs)
    return run_section(module, name, functools.partial(original, module), *args, **kwargs)


def run_section(
    module: nn.Module, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call one of the module's methods, fused if it is marked. Pickled models may hold this name."""
    mark = vars(module).get(MARK)
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or not mark or name not in mark.sections:
        return method(*args, **kwargs)
    from voxkern.deferred.calls import call_fused  # The rewrites take seconds to import.

    return call_fused(module, mark.sections[name], functools.partial(method, *args, **kwargs))
