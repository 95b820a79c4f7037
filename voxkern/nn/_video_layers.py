"""diffusers' causal convolutions, on `causal_conv3d`.

A class is recognised by digests of its methods' source, not by its name, so an edited class is skipped. Each
function returns None for a call that is not plainly causal, and the layer's own method then runs.
"""

import ast
import functools
import hashlib
import inspect
import textwrap
from typing import Any

import torch
from torch import Tensor, nn

from voxkern import _torch
from voxkern.nn import _functional, _switch
from voxkern.nn._torch_layers import CONV3D
from voxkern.ops.autocast import autocast_all
from voxkern.ops.causal import causal_conv3d
from voxkern.ops.tensors import are_plain

_PADDING_METHOD = "fake_context_parallel_forward"
# The methods that CogVideoX's layer calls: the padding method, and a `forward` that splits inputs for cuDNN.
_COGVIDEOX_DIGESTS = "ba0a3d5aca1c5c25", "ca30947369ec9f35"
_CONCATENATIONS = ("cat", "concat", "concatenate")
_MODES = {"constant": "zeros", "replicate": "replicate"}
# The methods that a switched `forward` may skip. Every call checks this set, since a class may change.
_skippable: set[Any] = set()
_functions: dict[type, Any] = {}  # the replacement function of each switched class


def install(layer_class: type) -> bool:
    """Switch the class's `forward` if it is recognised, and return whether it is."""
    owner: Any = next((base for base in layer_class.__mro__ if _function_for(base)), None)
    if owner is None:
        return False
    _functions[owner] = _function_for(owner)
    neighbours = _switch.unswitched(owner.forward).__globals__.values()
    convs = [value for value in neighbours if isinstance(value, type) and issubclass(value, nn.Conv3d)]
    helpers: list[Any] = [conv.forward for conv in convs]
    helpers.append(getattr(owner, _PADDING_METHOD, None))
    _skippable.update(helper for helper in helpers if _digest(helper) in _COGVIDEOX_DIGESTS)
    _switch.install(owner, "forward", functools.partial(_run, _functions[owner]))
    CONV3D.install()
    _skippable.update(
        getattr(nn.Conv3d, name) for name in ("forward", "_conv_forward") if CONV3D.is_torchs(name)
    )
    return layer_class.forward is owner.forward  # type: ignore[attr-defined]


def _function_for(layer_class: type) -> Any:
    forward = _switch.unswitched(vars(layer_class).get("forward"))
    is_candidate = inspect.isfunction(forward) and not layer_class.__module__.startswith("torch.")
    function = _FUNCTIONS.get(_digest(forward)) if is_candidate else None
    return function if issubclass(layer_class, nn.Conv3d) == (function is _wan) else None


def pads_by_copying(layer: nn.Module) -> bool:
    """Whether the layer is or wraps one 3D convolution, and its `forward` mentions padding or `cat`."""
    conv, *others = list(layer.children()) or [layer]
    if others or not isinstance(conv, nn.Conv3d) or type(layer).forward in _skippable:
        return False
    names = getattr(getattr(type(layer).forward, "__code__", None), "co_names", ())
    return any("pad" in name or name in _CONCATENATIONS for name in names)


def is_recognised(layer: Any) -> bool:
    return install(type(layer)) and _skips_only_known_methods(layer)


def _skips_only_known_methods(layer: Any) -> bool:
    is_wans = isinstance(layer, nn.Conv3d)
    conv = layer if is_wans else layer.conv
    if "_conv_forward" in conv.__dict__ or _PADDING_METHOD in layer.__dict__:
        return False
    methods = [
        nn.Conv3d.forward,
        _inherited_forward(type(layer)) if is_wans else type(conv).forward,
        getattr(type(conv), "_conv_forward", None),
        getattr(type(layer), _PADDING_METHOD, nn.Conv3d.forward),
    ]
    return all(method in _skippable for method in methods)


def _inherited_forward(layer_class: Any) -> Any:
    """Return the method that `super().forward` resolves to in the recognised class."""
    parents = layer_class.__mro__
    for at, parent in enumerate(parents):
        if parent in _functions:
            return next(base.forward for base in parents[at + 1 :] if "forward" in base.__dict__)
    return None


def _run(function: Any, original: Any, layer: Any, *arguments: Any, **keywords: Any) -> Any:
    result = None
    is_declined = _switch.runs_own_method(layer, *arguments, *keywords.values())
    if not is_declined and _skips_only_known_methods(layer):
        result = _functional.attempt(function, layer, *arguments, **keywords)
    return original(layer, *arguments, **keywords) if result is None else result


def _may_be_bypassed(conv: Any) -> bool:
    """Whether the inner layer's call can be skipped. Hooks, adapters and offloading all rely on it."""
    return conv._voxkern_mark is not None and "forward" not in conv.__dict__ and not _torch.has_hooks(conv)


@functools.cache
def _digest(function: Any) -> str | None:
    """Hash a function's parameter names and body, ignoring comments, layout and annotations."""
    try:
        node: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        parts = [*(argument.arg for argument in node.args.args), *map(ast.unparse, node.body)]
    except (OSError, TypeError, SyntaxError, AttributeError):  # It has no source, or is no plain function.
        return None
    is_wrapped = node.decorator_list or hasattr(function, "__wrapped__")
    return None if is_wrapped else hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def _causal(
    conv: Any, input: Tensor, sides: Any, cache: Tensor | None, time_mode: str, mode: str
) -> Tensor | None:
    """Run `causal_conv3d`, or return None. `sides` is all the padding, in the order of `F.pad`."""
    left, right, top, bottom, front, back = sides
    if front != (conv.kernel_size[0] - 1) * conv.dilation[0] or back != 0 or conv.padding_mode != "zeros":
        return None
    stored, inputs = _torch.stored_parameters(conv), [input] if cache is None else [input, cache]
    if not are_plain(*inputs, *stored) or input.dim() != 5:
        return None
    channels_last = _switch.wants_channels_last(conv)
    if not (channels_last or _functional.may_fuse_padding(3, stored[:1], inputs)):
        return None
    input, cache = autocast_all(input, cache)
    if cache is not None and cache.dtype != input.dtype:  # Concatenating would promote one of them.
        return None
    window = conv.stride, ((top, bottom), (left, right)), conv.dilation, conv.groups
    steps = conv.stride, conv.dilation, conv.groups
    input, weight = _functional.in_format(3, input, conv.weight, channels_last, steps)
    output: Tensor = causal_conv3d(
        input, weight, conv.bias, *window, cache=cache, time_padding_mode=time_mode, padding_mode=mode
    )
    return output


def _wan(layer: Any, x: Tensor, cache_x: Tensor | None = None) -> Tensor | None:
    if layer.padding != (0, 0, 0):
        return None
    cache = cache_x.to(x.device) if cache_x is not None and layer._padding[4] > 0 else None
    return _causal(layer, x, layer._padding, cache, "zeros", "zeros")


def _hunyuan_video(layer: Any, hidden_states: Tensor) -> Tensor | None:
    mode = _MODES.get(layer.pad_mode)
    if mode is None or layer.conv.padding != (0, 0, 0) or not _may_be_bypassed(layer.conv):
        return None
    return _causal(layer.conv, hidden_states, layer.time_causal_padding, None, mode, mode)


def _cogvideox(
    layer: Any, inputs: Tensor, conv_cache: Tensor | None = None
) -> tuple[Tensor, Tensor | None] | None:
    conv, kept = layer.conv, layer.time_kernel_size - 1
    if conv.padding[0] != 0 or not _may_be_bypassed(conv):
        return None
    _, height, width = conv.padding
    if layer.pad_mode == "replicate":
        if height or width:
            return None
        output = _causal(conv, inputs, layer.time_causal_padding, None, "replicate", "replicate")
        return None if output is None else (output, None)

    if kept == 0 or (conv_cache is not None and conv_cache.shape[2] != kept):
        return None
    output = _causal(conv, inputs, (width, width, height, height, kept, 0), conv_cache, "replicate", "zeros")
    if output is None:
        return None
    if inputs.shape[2] >= kept:
        return output, inputs[:, :, -kept:].clone()
    cache = inputs[:, :, :1].expand(-1, -1, kept, -1, -1) if conv_cache is None else conv_cache
    return output, torch.cat([cache[:, :, inputs.shape[2] :], inputs], 2)


# Keyed by the digest of a `forward`. The digests are the same in diffusers 0.33 to 0.43.
_FUNCTIONS: dict[str | None, Any] = {
    "41cfb2c5428974c9": _wan,
    "392b7b6690b543e2": _hunyuan_video,
    "b50778e821946e51": _cogvideox,
}
