"""Where a window's taps fall in a packed input. Padding of every mode is arithmetic on these indices."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.geometry.window import Axis
from voxkern.kernels.constant import Constant
from voxkern.kernels.conv.fusion import FusedCall, call_of
from voxkern.kernels.conv.problem import diagonal_accumulators
from voxkern.kernels.indexing import Position, Spatial, decode, encode, in_range
from voxkern.kernels.pack import Packed
from voxkern.kernels.strided import significant_strides


class Sliding(Constant):
    """The part of an Axis that does not depend on the size of the input."""

    taps: int
    stride: int
    dilation: int
    padding_mode: str  # It is "none" where no window can leave the input.
    unrolled: bool = False  # A multi-accumulator tile unrolls these taps, so the main loop skips them.
    repeats: int = 1  # The upsampling factor. Sizes and indices count the repeats.

    @property
    def steps(self) -> int:
        return 1 if self.unrolled else self.taps

    @property
    def copies(self) -> bool:
        return self.padding_mode not in ("zeros", "none")


class Window(Constant):
    """What a kernel knows about its input when it is compiled."""

    t: Sliding
    h: Sliding
    w: Sliding
    depthwise: bool  # The input is packed across its groups, so the next two fields change places.
    groups: int
    channels: int  # Per group, and padded.
    unpadded: int
    pitch: int  # The elements from one position to the next.
    accumulators: int  # The accumulators in flight: one per stride of time taps in a depth loop, or else 1.
    taps: int  # The taps that feed one accumulator.
    length: int  # The (tap, channel) pairs that do, which is K.

    @property
    def phases(self) -> int:
        """The input frames that one iteration of a depth loop takes."""
        return self.t.stride if self.accumulators > 1 else 1

    @property
    def copies_in_frame(self) -> bool:
        return self.h.copies or self.w.copies or self.h.repeats * self.w.repeats > 1

    @property
    def is_rigid(self) -> bool:
        """Whether every tap is a fixed distance from its window's start, and has a bit in an int32 mask."""
        copies = self.t.copies or self.t.repeats > 1 or self.copies_in_frame
        return not copies and self.t.taps + self.h.taps + self.w.taps < 32


class Source(NamedTuple):
    """A packed input, as a kernel takes it."""

    data: tl.tensor
    size: tl.tuple  # (t, h, w), encoded. t counts the cached frames too.
    before: tl.tuple  # The leading padding, encoded.
    cache: tl.tensor | None = None  # The first frames, which are a tensor of their own.
    cache_frames: tl.tuple = ()
    prologue: FusedCall = FusedCall()
    in_one_sample: tl.constexpr | None = None  # Every tile lies in one sample, so a prologue loads less.


class Windows(NamedTuple):
    """Where the windows of a tile's rows start in the input. Padding makes some of these negative."""

    sample: tl.tensor
    t: tl.tensor
    h: tl.tensor
    w: tl.tensor
    size: Spatial  # The input's.


def source_of(x: Packed, axes: Sequence[Axis], in_one_sample: bool = False) -> Source:
    cache = () if x.cache is None else encode([x.cache.shape[1]])
    sizes = encode(axis.size for axis in axes), encode(axis.before for axis in axes)
    fused = (call_of(x.prologue), tl.constexpr(in_one_sample)) if x.prologue else ()
    return Source(x.data, *sizes, x.cache, cache, *fused)


def sliding_of(axis: Axis, padding_mode: str, unrolled: bool = False, repeats: int = 1) -> Sliding:
    mode = padding_mode if axis.before > 0 or axis.after > 0 else "none"
    return Sliding(axis.taps, axis.stride, axis.dilation if axis.taps > 1 else 1, mode, unrolled, repeats)


def window_over(
    x: Packed,
    axes: Sequence[Axis],
    padding_modes: Sequence[str],
    diagonal: bool,
    unrolled: Sequence[bool] = (False,) * 3,
) -> Window:
    t, h, w = map(sliding_of, axes, padding_modes, unrolled, x.repeats)
    accumulators = diagonal_accumulators(axes[0], x.across_groups) if diagonal else 1
    taps, groups = (t.stride if accumulators > 1 else t.steps) * h.steps * w.steps, x.data.shape[4]
    length = taps * (groups if x.across_groups else x.channels)
    sizes = groups, x.channels, x.unpadded, x.pitch, accumulators, taps, length
    return Window(t, h, w, x.across_groups, *sizes)


def data_range(axis: Axis, padding_mode: str) -> range:
    """Return the indices of the padded input, less those that are zeros."""
    return range(axis.before, axis.before + axis.size) if padding_mode == "zeros" else range(axis.padded_size)


def filter_steps(filters: torch.Tensor, reverse: bool) -> list[int]:
    """Return the first tap's offset, and five strides of packed filters, whose axes 2 to 4 are the taps."""
    outer, inner, *tap_steps, _ = significant_strides(filters)
    if not reverse:
        return [0, outer, inner, *tap_steps]
    last = sum((taps - 1) * step for taps, step in zip(filters.shape[2:5], tap_steps, strict=True))
    return [last, outer, inner, *(-step for step in tap_steps)]


@triton.jit
def locate_windows(x: Source, at: Position, WINDOW: tl.constexpr) -> Windows:
    """Return where the windows of the outputs `at` start."""
    before = Spatial(*decode(x.before, at.sample.dtype))
    t = at.t * WINDOW.t.stride - before.t
    h, w = at.h * WINDOW.h.stride - before.h, at.w * WINDOW.w.stride - before.w
    return Windows(at.sample, t, h, w, Spatial(*decode(x.size, at.sample.dtype)))


@triton.jit
def split_taps(tap: tl.tensor, WINDOW: tl.constexpr) -> Spatial:
    """Split the number of a tap that the main loop steps through into its t, h and w parts."""
    row = tap // WINDOW.w.steps
    if WINDOW.accumulators == WINDOW.t.steps:
        t_tap, h_tap = 0, row
    else:
        t_tap, h_tap = row // WINDOW.h.steps, row % WINDOW.h.steps
    return Spatial(t_tap, 0 if WINDOW.h.unrolled else h_tap, 0 if WINDOW.w.unrolled else tap % WINDOW.w.taps)


@triton.jit
def source_index(index: tl.tensor, size: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Return the index of the element that a padded index copies. Zero padding is left out of range."""
    if AXIS.padding_mode == "reflect":
        index = size - 1 - tl.abs(size - 1 - tl.abs(index))
    elif AXIS.padding_mode == "replicate":
        index = tl.minimum(tl.maximum(index, 0), size - 1)
    elif AXIS.padding_mode == "circular":
        index = tl.where(index < 0, index + size, tl.where(index >= size, index - size, index))
    if AXIS.unrolled and AXIS.copies:  # The last output block may overhang the padding.
        index = tl.minimum(tl.maximum(index, 0), size - 1)
    return index


@triton.jit
def stored(index: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Return an index or a size from before the upsampling. A negative one gives anything."""
    if AXIS.repeats > 1:
        UNSIGNED: tl.constexpr = tl.uint64 if index.dtype == tl.int64 else tl.uint32
        index = (index.to(UNSIGNED) // AXIS.repeats).to(index.dtype)  # Unsigned division is cheaper.
    return index


@triton.jit
def frame_step_of(size: Spatial, WINDOW: tl.constexpr) -> tl.tensor:
    return stored(size.h, WINDOW.h) * stored(size.w, WINDOW.w) * WINDOW.pitch


@triton.jit
def locate_frame(t: tl.tensor, t_tap: tl.tensor, size: Spatial, WINDOW: tl.constexpr) -> tl.tuple:
    """Return the offset of the frame under a time tap of a window that starts at `t`, and if it is data."""
    frame = source_index(t + t_tap * WINDOW.t.dilation, size.t, WINDOW.t)
    if WINDOW.t.padding_mode == "zeros":
        is_data = in_range(frame, size.t)
    else:
        is_data = True
    return stored(frame, WINDOW.t) * frame_step_of(size, WINDOW), is_data


@triton.jit
def locate_in_frame(windows: Windows, h_tap: tl.tensor, w_tap: tl.tensor, WINDOW: tl.constexpr) -> tl.tuple:
    """Return the offset of the element under a tap, in frame 0 of its sample, and whether it is data."""
    sample, _t, h, w, size = windows
    frames, height, width = size
    down, across = h_tap * WINDOW.h.dilation, w_tap * WINDOW.w.dilation
    first_row = sample * stored(frames, WINDOW.t) * stored(height, WINDOW.h)
    if WINDOW.copies_in_frame:
        row = first_row + stored(source_index(h + down, height, WINDOW.h), WINDOW.h)
        column = stored(source_index(w + across, width, WINDOW.w), WINDOW.w)
        offset = (row * stored(width, WINDOW.w) + column) * WINDOW.pitch
    else:
        # The window's term and the tap's term are apart, so each can leave the loop that it does not need.
        offset = ((first_row + h) * width + w) * WINDOW.pitch + (down * width + across) * WINDOW.pitch
    is_data = tl.full((1, 1), True, tl.int1)
    if WINDOW.h.padding_mode == "zeros":
        is_data &= in_range(h + down, height)
    if WINDOW.w.padding_mode == "zeros":
        is_data &= in_range(w + across, width)
    return offset, is_data


@triton.jit
def _outside(
    bits: tl.tensor, start: tl.tensor, size: tl.tensor, FIRST: tl.constexpr, AXIS: tl.constexpr
) -> tl.tensor:
    TAPS: tl.constexpr = AXIS.taps
    if AXIS.padding_mode == "zeros":
        for tap in tl.static_range(TAPS):
            bits |= tl.where(in_range(start + tap * AXIS.dilation, size), 0, 1) << (FIRST + tap)
    return bits


@triton.jit
def bits_outside(windows: Windows, WINDOW: tl.constexpr) -> tl.tensor:
    """Return, for each window, a bit for each tap of each axis that meets zero padding.

    A main loop then masks a row with one instruction. A depth loop skips such frames instead.
    """
    bits = tl.zeros((1, 1), tl.int32)
    if WINDOW.is_rigid:
        bits = _outside(bits, windows.w, windows.size.w, 0, WINDOW.w)
        bits = _outside(bits, windows.h, windows.size.h, WINDOW.w.taps, WINDOW.h)
        if WINDOW.accumulators == 1:
            bits = _outside(bits, windows.t, windows.size.t, WINDOW.w.taps + WINDOW.h.taps, WINDOW.t)
    return bits


@triton.jit
def _bit(place: tl.tensor) -> tl.tensor:
    # The ragged end of K counts past the last tap, and a shift must stay within the word.
    return tl.full((), 1, tl.int32) << (tl.cast(place, tl.int32) & 31)


@triton.jit
def bits_of(taps: Spatial, WINDOW: tl.constexpr) -> tl.tensor:
    """Return the bits of `bits_outside` that stand for these taps."""
    bits = _bit(taps.w) | _bit(taps.h + WINDOW.w.taps)
    if WINDOW.accumulators == 1:
        bits |= _bit(taps.t + WINDOW.w.taps + WINDOW.h.taps)
    return bits
