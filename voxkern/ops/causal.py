"""The public causal convolution, and the cache that carries a clip from one chunk to the next."""

from typing import Any, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from voxkern import _torch
from voxkern._errors import ArgumentError
from voxkern.geometry import arguments
from voxkern.geometry.arguments import Padding, PerAxis
from voxkern.geometry.axes import NamedAxes, Names, named_axes
from voxkern.geometry.conv import ConvGeometry, causal_geometry
from voxkern.ops import tensors, views
from voxkern.ops.autocast import autocast, autocast_all
from voxkern.ops.checked import checked_once
from voxkern.ops.conv import check_bias, checked_input, settings_of
from voxkern.ops.library.conv import ConvSettings, continued_conv3d, conv3d
from voxkern.runtime import dispatch


class CausalCache(NamedTuple):
    """What `causal_conv3d` needs of the chunks so far."""

    frames: Tensor  # a copy of the last ones, one fewer than a window spans
    phase: int  # the number of frames so far, modulo the time stride

    def detach(self) -> Self:
        """Stop gradients from reaching the earlier chunks."""
        return self._replace(frames=self.frames.detach())


# Exported programs and stored caches hold the class's name, so it may not be renamed or moved.
_torch.register_named_tuple(CausalCache, "voxkern.CausalCache")
torch.serialization.add_safe_globals([CausalCache])

Cache: TypeAlias = Tensor | CausalCache | None


def causal_conv3d(
    input: Tensor,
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
    padding_mode: str = "zeros",
    layout: Names | None = None,
    spatial: Names | None = None,
) -> Any:
    """A `conv3d` in which output frame `t` sees input frame `t * stride` and earlier ones.

    Args:
        input: (N, C, T, H, W) or (C, T, H, W): a clip, or its next chunk, which may have any length.
        padding: of H and W alone, in any of `conv3d`'s forms.
        cache: what the call for the previous chunk returned, or a tensor of the frames before the input.
        return_cache: return `(output, cache)`.
        time_padding_mode: "zeros" or "replicate", for the frames before the first.
        padding_mode: of H and W.
        layout, spatial: as for `conv3d`. The first name in `spatial` is time. A cache has the input's layout.

    Returns:
        A frame for each window that ends in this chunk: ceil(T / stride) of them for a whole clip.
    """
    input, weight, bias = autocast_all(input, weight, bias)
    window = stride, padding, dilation, groups, padding_mode, time_padding_mode
    axes, geometry = checked_once(_checked, (input, weight, bias), (layout, spatial, *window))
    return_cache = arguments.flag("return_cache", return_cache, False)
    x, time = views.batched(input, 3, axes), geometry.axes[0]
    earlier, phase = _checked_cache(cache, input, x, time.stride, axes)

    output = views.like_input(_convolve(x, weight, bias, earlier, phase, geometry, axes), input, axes)
    if not return_cache:
        return output
    last = _last_frames(x, time.span - 1)
    missing = time.span - 1 - last.shape[2]
    parts = [last] if earlier is None or missing == 0 else [_last_frames(earlier, missing), last]
    # A copy, since a view would keep the whole chunk alive.
    frames = views.like_input(torch.cat(parts, 2), input, axes)
    return output, CausalCache(frames, (phase + x.shape[2]) % time.stride)


def _checked(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    layout: Names | None,
    spatial: Names | None,
    *window: Any,
) -> tuple[NamedAxes, ConvGeometry]:
    axes = named_axes(layout, spatial, 3)
    x = checked_input(input, weight, 3, axes, "F, C / groups")
    tensors.check_is_real("input", x)
    geometry = causal_geometry(x.shape, weight.shape, *window, axes)  # type: ignore[call-arg]
    check_bias(bias, geometry.filters, x)
    return axes, geometry


def _checked_cache(
    cache: Cache, input: Tensor, x: Tensor, stride: int, axes: NamedAxes
) -> tuple[Tensor | None, int]:
    """The batched frames, and the phase."""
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
        phase = arguments.integer("the phase of cache", phase, 0)
    if phase >= stride:
        raise ArgumentError(f"cache is from a layer with a longer time stride than this one's, {stride}")
    frames = autocast(views.batched(frames, 3, axes))
    tensors.check_matches_input("cache", frames, x)
    return frames, phase


def _last_frames(clip: Tensor, count: int) -> Tensor:
    return clip[:, :, max(clip.shape[2] - count, 0) :]


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    earlier: Tensor | None,
    phase: int,
    geometry: ConvGeometry,
    axes: NamedAxes,
) -> Tensor:
    time, channels_last = geometry.axes[0], views.wants_channels_last(axes, x, weight)

    def settings(before: int, mode: str) -> ConvSettings:
        padded = geometry.with_axes([time.with_padding(before, 0), *geometry.axes[1:]], mode)
        return settings_of(padded, channels_last, dispatch.current_choice())

    first_end = -phase % time.stride  # the frame of x at which the next window ends
    if first_end >= x.shape[2]:
        # As an empty batch, so that the result is part of the graph.
        nothing = x[:, :, :0].reshape(0, *geometry.input_shape[1:])
        empty = conv3d(nothing, weight, bias, settings(0, "zeros"))
        return empty.reshape(x.shape[0], empty.shape[1], 0, *empty.shape[3:])

    reach = time.span - 1 - first_end  # how far that window goes back from the start of x
    if reach < 0:
        x, reach = x[:, :, -reach:], 0
    mode = geometry.padding_modes[0]
    if earlier is None or reach == 0 or earlier.shape[2] == 0:
        return conv3d(x, weight, bias, settings(reach, mode))

    history = _last_frames(earlier, reach)
    missing = reach - history.shape[2]
    if missing > 0 and mode == "replicate":
        history, missing = torch.cat([history[:, :, :1].expand(-1, -1, missing, -1, -1), history], 2), 0
    return continued_conv3d(x, weight, bias, history, settings(missing, "zeros"))
