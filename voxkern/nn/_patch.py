"""`patch` and `unpatch`. A layer keeps its class, and gets an attribute that shadows one of its methods."""

from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import nn

from voxkern.nn import _routes, _video_layers
from voxkern.nn._routes import route_of

_KINDS: list[tuple[tuple[type[nn.Module], ...], str]] = [
    ((nn.Conv1d, nn.Conv2d, nn.Conv3d), "conv"),
    ((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), "conv_transpose"),
    ((nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d), "max_pool"),
    ((nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d), "avg_pool"),
]
_MOST_NAMES_SHOWN = 3


@dataclass(frozen=True, repr=False)
class PatchReport:
    """By each layer's name in the model."""

    patched: dict[str, str] = field(default_factory=dict)  # what runs it now
    left: dict[str, str] = field(default_factory=dict)  # why it was not patched

    def __repr__(self) -> str:
        lines = [f"voxkern patched {len(self.patched)} layers and left {len(self.left)}."]
        for title, layers in ("Patched", self.patched), ("Left", self.left):
            lines += [f"{title}:"] if layers else []
            for text, count in Counter(layers.values()).most_common():
                names = [name or "the model itself" for name, own in layers.items() if own == text]
                shown = ", ".join(names[:_MOST_NAMES_SHOWN]) + ", ..." * (count > _MOST_NAMES_SHOWN)
                lines.append(f"{count:5}  {text} ({shown})")
        return "\n".join(lines)


def patch(model: nn.Module) -> PatchReport:
    """Run the model's convolution, transposed convolution and pooling layers on voxkern, in place.

    No module is replaced and no parameter is touched, so optimisers, checkpoints, hooks and `isinstance` see
    the same model. Print the result to see what was patched, and why anything was left.
    """
    _check_is_module(model)
    report = PatchReport()
    for name, layer in model.named_modules():
        class_name = torch.nn.utils.parametrize.type_before_parametrizations(layer).__name__
        kind, base = _kind_of(layer)
        reason = _why_not(layer, kind, base)
        if reason is None and route_of(vars(layer).get("forward")):
            del layer.forward  # a causal layer that was recognised may have changed since
        if kind is not None and reason is None:
            _routes.attach(layer, kind)
            report.patched[name] = f"{class_name} runs {kind}{_routes.rank_of(layer)}d"
            if _routes.METHODS[kind] != "forward" and type(layer).forward is not base.forward:
                report.patched[name] += ", wherever its own forward calls torch's"
        elif reason is not None:
            report.left[name] = f"{class_name}: {reason}"
        causal = _video_layers.recognised(layer)
        if causal and reason is None and not _is_shadowed(layer, "forward"):
            _routes.attach(layer, causal)
            report.patched[name] = f"{class_name} runs causal_conv3d"
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch`."""
    _check_is_module(model)
    for layer in model.modules():
        for name, value in list(vars(layer).items()):
            route = route_of(value)
            if route is None:
                continue
            if name == _routes.METHODS[route.kind]:
                delattr(layer, name)
            else:  # something that wrapped the method since, such as an offloading hook, keeps it here
                setattr(layer, name, route.original)


def _check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")


def _kind_of(layer: nn.Module) -> tuple[str | None, type[nn.Module]]:
    """And torch's class that it derives from."""
    matches = ((kind, base) for bases, kind in _KINDS for base in bases if isinstance(layer, base))
    return next(matches, (None, nn.Module))


def _is_shadowed(layer: nn.Module, method: str) -> bool:
    own = vars(layer).get(method)
    # Removing an offloading hook leaves the class's own method here.
    is_the_classes = getattr(own, "__func__", None) is getattr(type(layer), method)
    return not (own is None or route_of(own) or is_the_classes)


def _why_not(layer: nn.Module, kind: str | None, base: type[nn.Module]) -> str | None:
    """None too for a layer that is no convolution or pooling."""
    name = getattr(layer, "original_name", type(layer).__name__)
    if any(parent.__module__ == "voxkern.nn" for parent in type(layer).__mro__):
        return "it is voxkern's already" if kind else None
    if kind is None:
        if not ("Conv" in name or "pool" in name.lower()):
            return None
        if isinstance(layer, torch.jit.ScriptModule):
            return f"it is TorchScript, of a {name}"
        if type(layer).__module__.startswith("torch."):
            return "voxkern has no kernel for it"
        return None if any(layer.children()) else "it is not derived from a layer of torch's"
    method = _routes.METHODS[kind]
    if getattr(type(layer), method) is not getattr(base, method):
        return f"its class has a {method} of its own"
    if not _is_shadowed(layer, method):
        return None
    if _routes.is_patched(layer):
        return f"it was patched before, and something has wrapped or replaced its {method} since"
    return f"something else has replaced its {method}; patch the model before that"
