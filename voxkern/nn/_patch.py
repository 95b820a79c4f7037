"""`patch`, `unpatch`, and the report of which layers were patched. The mechanism is in `_switch`."""

import functools
from collections import Counter
from dataclasses import dataclass, field
from types import MethodType

import torch
from torch import nn

from voxkern.distributed import torch_convolution, torch_padding
from voxkern.geometry import arguments
from voxkern.geometry.interpolate import LINEAR_MODES, is_whole_nearest_exact
from voxkern.nn import _fused, _routes, _switch
from voxkern.nn._torch_layers import Kind, kind_of

_MAX_NAMES_SHOWN = 3


@dataclass(frozen=True, repr=False)
class PatchReport:
    """The result of `patch`. Both dicts are keyed by the layer's name in the model."""

    patched: dict[str, str] = field(default_factory=dict)  # the op that now runs the layer
    left: dict[str, str] = field(default_factory=dict)  # why it was not patched
    fused: list[str] = field(default_factory=list)  # the methods that are fused without gradients

    def __repr__(self) -> str:
        lines = [f"voxkern patched {len(self.patched)} layers and left {len(self.left)}."]
        for title, layers in ("Patched", self.patched), ("Left", self.left):
            lines += [f"{title}:"] if layers else []
            for text, count in Counter(layers.values()).most_common():
                names = [name or "the model itself" for name, own in layers.items() if own == text]
                shown = ", ".join(names[:_MAX_NAMES_SHOWN]) + ", ..." * (count > _MAX_NAMES_SHOWN)
                lines.append(f"{count:5}  {text} ({shown})")
        lines += [f"Fused without gradients: {', '.join(self.fused)}"] if self.fused else []
        return "\n".join(lines)


def patch(model: nn.Module, *, channels_last: bool = False, fuse: bool = False) -> PatchReport:
    """Run the model's convolution, pooling, norm and upsampling layers on voxkern, in place.

    No module is replaced and no parameter is touched, so optimisers, checkpoints, hooks and `isinstance` see
    the same model. Print the result to see what was patched, and why anything was left.

    Results have torch's strides. With `channels_last`, convolutions give channels-last images and volumes,
    and the other layers keep that format. This saves a copy in each layer, but `view` may refuse them.

    With `fuse`, a call without gradients gets the compile back end's fusions, with no compiler, and its
    results have torch's strides. That covers the model's `forward`, `encode` and `decode`.
    """
    _check_is_module(model)
    channels_last, fuse = arguments.flag("channels_last", channels_last), arguments.flag("fuse", fuse)
    torch_convolution.refuse_spatial_shards()  # An unpatched layer may be the first to get a shard.
    torch_padding.keep_shards()
    report = PatchReport()
    for name, layer in model.named_modules():
        class_name = torch.nn.utils.parametrize.type_before_parametrizations(layer).__name__
        kind = kind_of(type(layer))
        reason = _why_not(layer, kind)
        if reason is not None:
            report.left[name] = f"{class_name}: {reason}"
        elif kind is not None:
            report.patched[name] = f"{class_name} runs {kind.op_name}"
            for method in "forward", kind.method:
                if getattr(type(layer), method) is not getattr(kind.owner, method):
                    report.patched[name] += f", wherever its own {method} calls torch's"
                    break
            _routes.mark(layer, channels_last)
        _unfuse(layer)
    sections = _fused.find_sections(model) if fuse else {}
    for name, module in model.named_modules():
        if module in sections:
            _fuse(module, sections[module])
            report.fused.extend(f"{name}.{method}".removeprefix(".") for method in sections[module])
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch`."""
    _check_is_module(model)
    for layer in model.modules():
        vars(layer).pop(_switch.MARK, None)
        _unfuse(layer)


def _fuse(module: nn.Module, sections: dict[str, bool]) -> None:
    module_class = torch.nn.utils.parametrize.type_before_parametrizations(module)
    vars(module)[_fused.MARK] = _routes.FusedMark(module_class, sections)
    for name in sections:
        if _is_shadowed(module, name):  # An offloading hook holds the method as it was before the switch.
            vars(module)[name] = functools.partial(_fused.run_section, module, name, vars(module)[name])


def _unfuse(module: nn.Module) -> None:
    mark = vars(module).pop(_fused.MARK, None)
    for name in mark.sections if mark else ():
        if getattr(own := vars(module).get(name), "func", None) is _fused.run_section:
            vars(module)[name] = own.args[-1]  # type: ignore[union-attr]


def _check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")


def _is_shadowed(layer: nn.Module, method: str) -> bool:
    """Whether the instance overrides `method`. A bound copy of the class's own method does not count, and is
    deleted, since it may lack the switch.
    """
    own = vars(layer).get(method)
    function = own.__func__ if isinstance(own, MethodType) and own.__self__ is layer else None
    if _switch.unswitched(function) is _switch.unswitched(getattr(type(layer), method)):
        delattr(layer, method)  # removing an offloading hook leaves such a copy
    return method in vars(layer)


def _why_not(layer: nn.Module, kind: Kind | None) -> str | None:
    """Return why the layer cannot be patched, or None if it can or if it is not worth reporting."""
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
    own = getattr(type(layer), kind.method)
    names = getattr(getattr(own, "__code__", None), "co_names", ())
    # Models wrap upsampling to cast its input, and ComfyUI wraps convolutions to trim their weights.
    wraps_upsampling = kind.owner is nn.Upsample and "super" in names
    wraps_torchs = wraps_upsampling or (kind.method == "_conv_forward" and kind.method in names)
    if own is not getattr(kind.owner, kind.method) and not wraps_torchs:
        return f"its class has a {kind.method} of its own"
    if (
        isinstance(layer, nn.Upsample)
        and layer.mode not in ("nearest", *LINEAR_MODES)
        and not is_whole_nearest_exact(layer.mode, layer.scale_factor)
    ):
        return f"voxkern has no kernel for mode {layer.mode!r}"
    if not kind.is_torchs(kind.method):
        return f"something else has replaced the {kind.method} of torch's class"
    if not _is_shadowed(layer, kind.method):
        return None
    if _switch.MARK in vars(layer):
        return f"it was patched before, and something has wrapped or replaced its {kind.method} since"
    return f"something else has replaced its {kind.method}; patch the model before that"
