"""The public causal convolution, and the cache that carries a clip from one chunk to the next."""

from typing import Any, NamedTuple, NoReturn, Self, TypeAlias

import torch
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]

from voxkern import _torch
from voxkern._errors import ArgumentError
from voxkern.distributed.shards import Shards, check_shards, is_sharded, refuse
from voxkern.geometry import arguments
from voxkern.geometry.activation import NO_ACTIVATION, Activation
from voxkern.geometry.arguments import Padding, PaddingMode, PerAxis
from voxkern.geometry.axes import NamedAxes, Names, named_axes
from voxkern.geometry.conv import ConvGeometry, causal_geometry, parse_upsample
from voxkern.geometry.window import Axis, ceil_div
from voxkern.ops import fused, sharded, tensors, tracing, views
from voxkern.ops.activation import ActivationLike, checked_activation
from voxkern.ops.autocast import autocast, autocast_all
from voxkern.ops.checked import checked_once
from voxkern.ops.conv import check_bias, checked_input, settings_of
from voxkern.ops.fused import Inputs
from voxkern.ops.library.conv import ConvSettings, conv3d
from voxkern.runtime import dispatch


class CausalCache(NamedTuple):
    """The state that `causal_conv3d` carries from one chunk to the next."""

    frames: Tensor  # a copy of the latest input frames, one fewer than the window spans
    phase: int  # the number of frames so far, modulo the time stride

    def detach(self) -> Self:
        """Stop gradients from reaching the earlier chunks."""
        return self._replace(frames=self.frames.detach())


# Exported programs and stored caches hold the class's name, so it may not be renamed or moved.
_torch.register_named_tuple(CausalCache, "voxkern.CausalCache")
torch.serialization.add_safe_globals([CausalCache])

Cache: TypeAlias = Tensor | CausalCache | None


def causal_conv3d(
    input: Inputs,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    cache: Cache = None,
    return_cache: bool = False,
    time_padding_mode: str = "zeros",
    padding_mode: PaddingMode = "zeros",
    layout: Names | None = None,
    spatial: Names | None = None,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
    upsample: PerAxis | None = None,
) -> Any:
    """Compute a `conv3d` in which output frame `t` sees only input frame `t * stride` and earlier ones.

    Args:
        input: (N, C, T, H, W) or (C, T, H, W): a clip, or its next chunk, which may have any length. As in
            `conv3d`, it may be a sequence of parts.
        padding: the padding of H and W only, given in any way that `conv3d` accepts.
        cache: what the call for the previous chunk returned, or a tensor of the frames before the input.
        return_cache: return `(output, cache)`.
        time_padding_mode: "zeros" or "replicate", for the frames before the first.
        padding_mode: the mode for H and W, or one mode for each.
        layout, spatial: as for `conv3d`. The first name in `spatial` is time. A cache has the input's layout.
        activation, residual, upsample: as for `conv3d`. A cache has the channels of all the parts, and is
            upsampled in time alone.

    Returns:
        One frame for each window that ends in this chunk, which is ceil(T / stride) for a whole clip.
    """
    function = checked_activation(activation)
    return_cache = arguments.flag("return_cache", return_cache, False)
    *parts, weight, bias, residual = autocast_all(*fused.parts_of(input), weight, bias, residual)
    check_shards(*parts, residual, cache.frames if isinstance(cache, CausalCache) else cache)
    whole = parts[0] if len(parts) == 1 else fused.stand_in(parts, 3, named_axes(layout, spatial, 3))
    window = stride, padding, dilation, groups, padding_mode, time_padding_mode
    axes, geometry = checked_once(_checked, (whole, weight, bias), (layout, spatial, upsample, *window))
    parts = [views.batched(part, 3, axes) for part in parts]
    time, factors = geometry.axes[0], geometry.upsample
    cached, phase = _checked_cache(cache, whole, parts[0], time.stride, axes)
    frames = parts[0].shape[2] * (factors[0] if factors else 1)
    if is_sharded(parts[0]) and (return_cache or cached is not None) and Shards(*parts, cached).dim == 2:
        refuse("time in a causal convolution with a cache: shard the height or the width")
    if is_tracing():
        tracing.pin_same_padding(padding, parts[0].shape[3:], geometry.axes[1:])
        _pin_frame_counts(time, frames, cached, phase, return_cache)
    if residual is not None:
        _, filters, _, *plane = geometry.output_shape
        count = ceil_div(phase + frames, time.stride) - ceil_div(phase, time.stride)
        fused.check_residual(residual, whole, (filters, count, *plane), axes)
        residual = views.batched(residual, 3, axes)

    channels_last = views.wants_channels_last(axes, weight, *parts)
    if factors and factors[0] > 1 and (return_cache or cached is not None):
        # A chunk's first window may start within the repeats of a frame.
        parts = [part.repeat_interleave(factors[0], 2) for part in parts]
        geometry = geometry._replace(upsample=parse_upsample((1, *factors[1:]), 3, axes))
    output = _convolve(parts, weight, bias, cached, phase, residual, function, geometry, channels_last)
    output = views.like_input(output, whole, axes, function.saves_output)
    if not return_cache:
        return output
    last = fused.joined([_last_frames(part, time.span - 1) for part in parts])
    missing = time.span - 1 - last.shape[2]
    kept = [last] if cached is None or missing == 0 else [_last_frames(cached, missing), last]
    # `cat` always copies. A view would keep the whole chunk alive.
    new_frames = views.like_input(torch.cat(kept, 2), whole, axes)
    if not torch.is_grad_enabled() and (trap := _gradient_trap.value) is not None:
        with torch.enable_grad():
            new_frames = new_frames + trap
    return output, CausalCache(new_frames, (phase + frames) % time.stride)


class _GradientTrap(_torch.LiveValue):
    """A zero whose backward pass raises, inside a reentrant checkpoint. Elsewhere the value is None.

    That checkpoint runs its function without a graph, and connects only the tensors that it returns directly.
    A cache leaves it unconnected, so a gradient that reached the cache would otherwise vanish.
    """

    def read(self) -> Tensor | None:
        for variables in _torch.enclosing_function_forwards():
            if variables["ctx"].next_functions:  # Empty if the checkpoint itself runs under `no_grad`.
                # Autograd skips nodes that lead to no wanted gradient, so this one leads to the inputs.
                inputs = [value for value in variables.get("args", ()) if isinstance(value, Tensor)]
                zero = torch.zeros((), device="cpu", requires_grad=True)
                with torch.enable_grad():
                    trap: Tensor = _RefuseGradient.apply(zero, *inputs)
                return trap
        return None


class _RefuseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, zero: Tensor, *inputs: Tensor) -> Tensor:
        return zero.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> NoReturn:
        raise RuntimeError(
            "a gradient reached a causal cache that was made inside a reentrant checkpoint, which cannot "
            "pass it on: use use_reentrant=False, or cache.detach() to stop gradients between chunks"
        )


_gradient_trap = _GradientTrap()


def _checked(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    layout: Names | None,
    spatial: Names | None,
    upsample: PerAxis | None,
    *window: Any,
) -> tuple[NamedAxes, ConvGeometry]:
    axes = named_axes(layout, spatial, 3)
    x = checked_input(input, weight, 3, axes, "F, C / groups")
    tensors.check_is_real("input", x)
    geometry = causal_geometry(x.shape, weight.shape, *window, names=axes, upsample=upsample)  # type: ignore[misc]
    check_bias(bias, geometry.filters, x)
    return axes, geometry


def _checked_cache(
    cache: Cache, input: Tensor, x: Tensor, stride: int, axes: NamedAxes
) -> tuple[Tensor | None, int]:
    """Return the cache's frames as a batched volume, and its phase."""
    if cache is None:
        return None, 0
    frames, phase = cache if isinstance(cache, CausalCache) else (cache, 0)
    if not isinstance(frames, Tensor):
        raise TypeError(f"cache must be a Tensor or the last call's cache, but got {type(frames).__name__}")
    tensors.check_is_dense("cache", frames)
    time = axes.layout.index(axes.spatial[0]) if axes.layout and axes.spatial else input.dim() - 3
    shape, wanted = frames.shape, input.shape
    if len(shape) != len(wanted) or shape[:time] != wanted[:time] or shape[time + 1 :] != wanted[time + 1 :]:
        raise ArgumentError(
            f"cache must have the input's shape, {tuple(input.shape)}, but for its number of frames, "
            f"and has {tuple(frames.shape)}"
        )
    if not isinstance(phase, int) or phase < 0:
        if is_tracing():
            tracing.pin("the phase of a causal cache", [phase])
        phase = arguments.integer("the phase of cache", phase, 0)
    if phase >= stride:
        raise ArgumentError(f"cache is from a layer with a longer time stride than this one's, {stride}")
    frames = autocast(views.batched(frames, 3, axes))
    tensors.check_matches_input("cache", frames, x)
    return frames, phase


def _pin_frame_counts(time: Axis, frames: Any, cached: Any, phase: int, return_cache: bool) -> None:
    """Guard a `jit.trace` on the frame counts, since short chunks and short caches take other branches."""
    long_chunk = max(-phase % time.stride + 1, time.span - 1 if return_cache and cached is not None else 0)
    counts = [frames.clamp(max=long_chunk)]
    if cached is not None:
        counts.append(cached.shape[2].clamp(max=time.span - 1))
    tracing.pin("the frames of a causal convolution", counts)


def _last_frames(clip: Tensor, count: int) -> Tensor:
    return clip[:, :, -count:] if count > 0 else clip[:, :, :0]


def _convolve(
    parts: list[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    cached: Tensor | None,
    phase: int,
    residual: Tensor | None,
    activation: Activation,
    geometry: ConvGeometry,
    channels_last: bool,
) -> Tensor:
    time, batch, frames = geometry.axes[0], parts[0].shape[0], parts[0].shape[2]

    def settings(before: int, mode: str) -> ConvSettings:
        padded = geometry.with_time(time.with_padding(before, 0), mode)
        return settings_of(padded, channels_last, dispatch.current_choice())

    first_end = -phase % time.stride  # the frame at which the next window ends
    if first_end >= frames and is_sharded(parts[0]):
        # A DTensor with uneven shards refuses the reshapes below, so this computes a frame and drops it.
        padded = sharded.convolve(
            parts, weight, bias, None, None, NO_ACTIVATION, settings(time.span, "zeros")
        )
        return padded[:, :, :0] if residual is None else padded[:, :, :0] + residual
    if first_end >= frames:
        # Convolve an empty batch, so that the empty result is still part of the autograd graph.
        nothing = fused.joined([part[:, :, :0] for part in parts]).reshape(0, *geometry.input_shape[1:])
        empty = conv3d(nothing, weight, bias, settings(0, "zeros"))
        return fused.finished(empty.reshape(batch, empty.shape[1], 0, *empty.shape[3:]), residual, activation)

    reach = time.span - 1 - first_end  # how far that window goes back from the start of the chunk
    if reach < 0:
        parts, reach = [part[:, :, -reach:] for part in parts], 0
    mode, history = geometry.padding_modes[0], None
    if cached is not None and reach > 0 and cached.shape[2] > 0:
        history = _last_frames(cached, reach)
        reach -= history.shape[2]
        if reach > 0 and mode == "replicate":
            history, reach = torch.cat([history[:, :, :1].expand(-1, -1, reach, -1, -1), history], 2), 0
        mode = "zeros"
    return (sharded.convolve if is_sharded(parts[0]) else fused.convolve)(
        parts, weight, bias, history, residual, activation, settings(reach, mode)
    )
