"""`patch`, `unpatch`, and the report of which layers were patched. The mechanism is in `_switch`."""

from collections import Counter
from dataclasses import dataclass, field
from types import MethodType

import torch
from torch import nn

from voxkern.distributed import torch_convolution
from voxkern.geometry import arguments
from voxkern.geometry.interpolate import LINEAR_MODES, is_whole_nearest_exact
from voxkern.nn import _routes, _switch, _video_layers
from voxkern.nn._torch_layers import Kind, kind_of

_MAX_NAMES_SHOWN = 3


@dataclass(frozen=True, repr=False)
class PatchReport:
    """The result of `patch`. Both dicts are keyed by the layer's name in the model."""

    patched: dict[str, str] = field(default_factory=dict)  # the op that now runs the layer
    left: dict[str, str] = field(default_factory=dict)  # Why it was not patched, or still copies its input.

    def __repr__(self) -> str:
        lines = [f"voxkern patched {len(self.patched)} layers and left {len(self.left)}."]
        for title, layers in ("Patched", self.patched), ("Left", self.left):
            lines += [f"{title}:"] if layers else []
            for text, count in Counter(layers.values()).most_common():
                names = [name or "the model itself" for name, own in layers.items() if own == text]
                shown = ", ".join(names[:_MAX_NAMES_SHOWN]) + ", ..." * (count > _MAX_NAMES_SHOWN)
                lines.append(f"{count:5}  {text} ({shown})")
        return "\n".join(lines)


def patch(model: nn.Module, *, channels_last: bool = False) -> PatchReport:
    """Run the model's convolution, pooling, norm and upsampling layers on voxkern, in place.

    No module is replaced and no parameter is touched, so optimisers, checkpoints, hooks and `isinstance` see
    the same model. Print the result to see what was patched, and why anything was left.

    Results have torch's strides. With `channels_last`, convolutions give channels-last images and volumes,
    and the other layers keep that format. This saves a copy in each layer, but `view` may refuse them.
    """
    _check_is_module(model)
    channels_last = arguments.flag("channels_last", channels_last)
    torch_convolution.refuse_spatial_shards()  # An unpatched layer may be the first to get a shard.
    report = PatchReport()
    for name, layer in model.named_modules():
        class_name = torch.nn.utils.parametrize.type_before_parametrizations(layer).__name__
        kind = kind_of(type(layer))
        is_causal = _video_layers.is_recognised(layer) and not _is_shadowed(layer, "forward")
        reason = _why_not(layer, kind, is_causal)
        if reason is not None:
            report.left[name] = f"{class_name}: {reason}"
        elif is_causal:
            report.patched[name] = f"{class_name} runs causal_conv3d"
        elif kind is not None:
            report.patched[name] = f"{class_name} runs {kind.op_name}"
            if type(layer).forward is not kind.owner.forward:
                report.patched[name] += ", wherever its own forward calls torch's"
        if not is_causal and _video_layers.pads_by_copying(layer):
            report.left.setdefault(name, f"{class_name}: it is not recognised, so it still copies its input")
        if name in report.patched:
            _routes.mark(layer, channels_last)
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch`."""
    _check_is_module(model)
    for layer in model.modules():
        vars(layer).pop(_switch.MARK, None)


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


def _why_not(layer: nn.Module, kind: Kind | None, is_causal: bool) -> str | None:
    """Return why the layer cannot be patched, or None if it can or if it is not worth reporting."""
    name = getattr(layer, "original_name", type(layer).__name__)
    if any(parent.__module__ == "voxkern.nn" for parent in type(layer).__mro__):
        return "it is voxkern's already" if kind else None
    if kind is None:
        if is_causal or not ("Conv" in name or "pool" in name.lower()):
            return None
        if isinstance(layer, torch.jit.ScriptModule):
            return f"it is TorchScript, of a {name}"
        if type(layer).__module__.startswith("torch."):
            return "voxkern has no kernel for it"
        return None if any(layer.children()) else "it is not derived from a layer of torch's"
    own = getattr(type(layer), kind.method)
    names = getattr(getattr(own, "__code__", None), "co_names", ())
    wraps_upsampling = kind.owner is nn.Upsample and "super" in names  # Models do this to cast the input.
    if own is not getattr(kind.owner, kind.method) and not wraps_upsampling:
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
