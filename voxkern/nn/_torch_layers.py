"""Replacements for the methods of torch's layers, with the same signatures. None declines a call."""

import functools
import inspect
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxkern import _torch
from voxkern.deferred import thread
from voxkern.nn import _functional, _functional_norms, _switch
from voxkern.nn._switch import wants_channels_last
from voxkern.ops.tensors import are_plain


def _conv(rank: int, layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    if not are_plain(input, weight, bias):
        return None
    padding, mode, last = layer.padding, layer.padding_mode, wants_channels_last(layer)
    if mode != "zeros":
        sides = _torch.copied_padding(layer)
        padding = [(sides[at], sides[at + 1]) for at in range(len(sides) - 2, -1, -2)]
        is_usual = min(sides) >= 0 and (input.dim() == rank + 2 or input.is_contiguous())
        if not is_usual or not (last or _functional.may_fuse_padding(rank, [weight], [input])):
            input, padding, mode = F.pad(input, sides, mode), 0, "zeros"
    window = layer.stride, padding, layer.dilation, layer.groups, mode
    return _functional.conv(rank, input, weight, bias, *window, channels_last=last)


def _conv_transpose(rank: int, layer: Any, input: Tensor, output_size: Any = None) -> Tensor | None:
    if layer.padding_mode != "zeros" or not are_plain(input, *_torch.stored_parameters(layer)):
        return None
    extra = _torch.output_padding(layer, input, output_size, rank)
    window = layer.stride, layer.padding, extra, layer.groups, layer.dilation
    return _functional.conv_transpose(
        rank, input, layer.weight, layer.bias, *window, channels_last=wants_channels_last(layer)
    )


def _max_pool(rank: int, layer: Any, input: Tensor) -> Any:
    window = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode
    if not are_plain(input):
        return None
    return _functional.max_pool(
        rank, input, *window, layer.return_indices, channels_last=wants_channels_last(layer)
    )


def _avg_pool(rank: int, layer: Any, input: Tensor) -> Tensor | None:
    window = layer.kernel_size, layer.stride, layer.padding, layer.ceil_mode, layer.count_include_pad
    divisor = layer.divisor_override if rank > 1 else None
    if not are_plain(input):
        return None
    return _functional.avg_pool(rank, input, *window, divisor, channels_last=wants_channels_last(layer))


def _instance_norm(layer: Any, input: Tensor) -> Tensor | None:
    running = layer.running_mean, layer.running_var
    if not are_plain(input, *running, *_torch.stored_parameters(layer)):
        return None
    rest = layer.training or not layer.track_running_stats, layer.momentum or 0.0, layer.eps
    return _functional_norms.instance_norm(
        input, *running, layer.weight, layer.bias, *rest, channels_last=wants_channels_last(layer)
    )


def _group_norm(layer: Any, input: Tensor) -> Tensor | None:
    if not are_plain(input, *_torch.stored_parameters(layer)):
        return None
    return _functional_norms.group_norm(
        input, layer.num_groups, layer.weight, layer.bias, layer.eps, channels_last=wants_channels_last(layer)
    )


def _batch_norm(layer: Any, input: Tensor) -> Tensor | None:
    running = layer.running_mean, layer.running_var
    if not are_plain(input, *running, *_torch.stored_parameters(layer)):
        return None
    _torch.check_input_rank(layer, input)
    batches = layer.num_batches_tracked if layer.training and layer.track_running_stats else None
    momentum = layer.momentum
    if momentum is None:
        momentum = 0.0 if batches is None else 1 / (float(batches) + 1)
    rest = layer.training or (running[0] is None and running[1] is None), momentum, layer.eps
    if layer.training and not layer.track_running_stats:
        running = None, None
    output = _functional_norms.batch_norm(
        input, *running, layer.weight, layer.bias, *rest, channels_last=wants_channels_last(layer)
    )
    if output is not None and batches is not None:  # If we declined the batch, torch counts it.
        batches.add_(1)
    return output


def _interpolate(layer: Any, input: Tensor) -> Tensor | None:
    if not are_plain(input):
        return None
    settings = layer.size, layer.scale_factor, layer.mode, layer.align_corners, layer.recompute_scale_factor
    return _functional_norms.interpolate(input, *settings, channels_last=wants_channels_last(layer))


class Kind(NamedTuple):
    """A torch layer class, its method that is switched, and the function here that replaces the method."""

    owner: type[nn.Module]
    method: str
    function: Any
    rank: int | None = None  # the function's first argument, or None if it serves every rank

    @property
    def op_name(self) -> str:
        return f"{self.function.__name__[1:]}" + (f"{self.rank}d" if self.rank else "")

    def is_torchs(self, name: str) -> bool:
        """Whether the class's method `name` is torch's original, or our switch around the original."""
        code = getattr(_switch.unswitched(getattr(self.owner, name)), "__code__", None)
        return code is not None and code.co_filename == inspect.getfile(self.owner)

    def install(self) -> None:
        if self.is_torchs(self.method):
            function = functools.partial(self.function, self.rank) if self.rank else self.function
            _switch.install(self.owner, self.method, functools.partial(_run, function))


_KINDS = [
    Kind(getattr(nn, f"{name}{rank}d"), method, function, rank)
    for name, method, function in [
        ("Conv", "_conv_forward", _conv),
        ("ConvTranspose", "forward", _conv_transpose),
        ("MaxPool", "forward", _max_pool),
        ("AvgPool", "forward", _avg_pool),
    ]
    for rank in (1, 2, 3)
] + [
    Kind(_torch.InstanceNormModule, "_apply_instance_norm", _instance_norm),
    Kind(nn.GroupNorm, "forward", _group_norm),
    Kind(_torch.BatchNormModule, "forward", _batch_norm),
    Kind(nn.Upsample, "forward", _interpolate),
]


def kind_of(layer_class: type) -> Kind | None:
    return next((kind for kind in _KINDS if issubclass(layer_class, kind.owner)), None)


def _is_for_the_rewrites() -> bool:
    """Whether a fused call or our back end will take torch's own call, and fuse more than a layer can."""
    if not torch.compiler.is_dynamo_compiling():
        return bool(thread.recorder and thread.recorder.is_deferring())
    from voxkern.nn._in_graph import is_for_our_back_end

    return bool(is_for_our_back_end())


def _run(function: Any, original: Any, layer: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    if _is_for_the_rewrites() or _switch.runs_own_method(layer, *arguments, *keywords.values()):
        return original(layer, *arguments, **keywords)
    result = _functional.attempt(function, layer, *arguments, **keywords)
    if result is not None:
        return result
    if torch.compiler.is_dynamo_compiling():
        return original(layer, *arguments, **keywords)
    with _torch.below_other_modes(_functional.BelowSubclasses(wants_channels_last(layer))):
        return original(layer, *arguments, **keywords)
