"""The main loop of the fprop kernels, which adds a tile's products to its accumulators."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq, is_hip

from voxkern.kernels.constant import Constant
from voxkern.kernels.conv.igemm.tiles import ProgramTile
from voxkern.kernels.conv.window import (
    Source,
    Window,
    bits_of,
    frame_step_of,
    locate_frame,
    locate_in_frame,
    split_taps,
)
from voxkern.kernels.indexing import Spatial, decode
from voxkern.kernels.pack import round_to_tf32
from voxkern.kernels.tiling import wait_for_wgmma


class FilterLayout(Constant):
    """The packed filters' strides. The tap steps are negative where the filters are applied in reverse."""

    groups: int
    count: int  # The filters in a group.
    first: int  # The offset of the first tap.
    group_step: int
    filter_step: int
    t_step: int
    h_step: int
    w_step: int


class Parts(Constant):
    """The tensors that hold the input's channels. Their windows differ only in channels and pitch."""

    windows: tuple[Window, ...]
    firsts: tuple[int, ...]  # Where each part's channels start in the packed filters.


class Filters(NamedTuple):
    data: tl.tensor
    layout: tl.constexpr


@triton.jit
def _origins(x: Source, tile: ProgramTile, t: tl.tensor, WINDOW: tl.constexpr) -> tl.tuple:
    """Return pointers into the input and into its cache, to which `_load` adds a tap's offset.

    Where every tap is a fixed distance from its window's start, they point at that start.
    """
    size = tile.windows.size
    group = tile.group * WINDOW.channels
    if WINDOW.is_rigid:
        start = locate_frame(t, 0, size, WINDOW)[0] + locate_in_frame(tile.windows, 0, 0, WINDOW)[0]
    else:
        start = 0
    if x.cache is None:
        in_x = x.data + group + start
        in_cache = in_x
    else:
        # Offsets count the two tensors as one, so each loses the frames of the other that come before it.
        (cached,) = decode(x.cache_frames, size.t.dtype)
        sample, frame_step = tile.windows.sample, frame_step_of(size, WINDOW)
        in_x = x.data + group + (start - (sample + 1) * cached * frame_step)
        in_cache = x.cache + group + (start - sample * (size.t - cached) * frame_step)
    return in_x, in_cache


@triton.jit
def _load(
    x: Source,
    origins: tl.tuple,
    tile: ProgramTile,
    t: tl.tensor,
    taps: Spatial,
    column: tl.tensor,
    is_column: tl.tensor,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Load the input tile [rows, columns] under `taps`. A column is a packed channel."""
    size = tile.windows.size
    if WINDOW.is_rigid:
        row = taps.t * WINDOW.t.dilation * size.h + taps.h * WINDOW.h.dilation
        offset = (row * size.w + taps.w * WINDOW.w.dilation) * WINDOW.pitch
        is_inside = (tile.outside & bits_of(taps, WINDOW)) == 0
    else:
        frame_offset, is_data = locate_frame(t, taps.t, size, WINDOW)
        offset, is_inside = locate_in_frame(tile.windows, taps.h, taps.w, WINDOW)
        offset += frame_offset
        if WINDOW.accumulators == 1:
            is_inside &= is_data
    offset += column
    is_inside &= is_column
    in_x, in_cache = origins
    if x.cache is None:
        inputs = tl.load(in_x + offset, is_inside, 0.0)
    else:
        is_cached = t < decode(x.cache_frames, size.t.dtype)[0] - taps.t * WINDOW.t.dilation
        if is_hip():  # AMD's compiler crashes on a choice between two tensors' pointers.
            cached = tl.load(in_cache + offset, is_inside & is_cached, 0.0)
            inputs = tl.where(is_cached, cached, tl.load(in_x + offset, is_inside & ~is_cached, 0.0))
        else:
            # Triton 3.9 forgets the alignment of such a choice, unless it is between whole tiles.
            inputs = tl.load(tl.where(is_cached, in_cache + offset, in_x + offset), is_inside, 0.0)
    return apply_prologue(x, inputs, tile.windows.sample, tile.group, column, is_inside, WINDOW, BLOCK)


@triton.jit
def apply_prologue(
    x: Source,
    inputs: tl.tensor,
    sample: tl.tensor,
    group: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    if x.prologue.function is not None:
        if x.in_one_sample:
            sample = tl.min(sample)
        if WINDOW.unpadded != WINDOW.channels:
            mask &= column < WINDOW.unpadded
            column = tl.minimum(column, WINDOW.unpadded - 1)
        wide = inputs.to(tl.float64 if inputs.dtype == tl.float64 else tl.float32)
        wide = x.prologue.function(wide, sample, group * WINDOW.unpadded + column, *x.prologue.arguments)
        inputs = tl.where(
            mask, round_to_tf32(wide) if BLOCK.precision == "tf32" else wide.to(inputs.dtype), 0.0
        )
    return inputs


@triton.jit
def _tap_offset(taps: Spatial, LAYOUT: tl.constexpr) -> tl.tensor:
    return taps.t * LAYOUT.t_step + taps.h * LAYOUT.h_step + taps.w * LAYOUT.w_step


@triton.jit
def main_loop(
    accs: tl.tuple,
    x: Source,
    filters: Filters,
    tile: ProgramTile,
    t: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    PARTS: tl.constexpr,
    PART: tl.constexpr,
    MULTI: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Run the steps `first` to `end`, of BLOCK.k each, for the windows that start at frame `t`."""
    WINDOW: tl.constexpr = PARTS.windows[PART]
    LAYOUT: tl.constexpr = filters.layout
    # The end of a ragged tile repeats the last filter, so the loop needs no mask for it.
    own_filters = filters.data + (LAYOUT.first + PARTS.firsts[PART] + tile.group * LAYOUT.group_step)
    own_filters += tl.minimum(tile.f, LAYOUT.count - 1)[:, None] * LAYOUT.filter_step
    lane = tl.arange(0, BLOCK.k)[None, :]

    HOLDS_LEFT: tl.constexpr = MULTI.shares_inputs and BLOCK.n < 128
    origins = _origins(x, tile, t, WINDOW)
    for step in range(first, end):
        if HOLDS_LEFT or x.prologue.function is not None:
            wait_for_wgmma()
        block = tl.cast(step, BLOCK.index)
        if WINDOW.channels % BLOCK.k == 0:
            # The whole tile is under one tap, so the taps are scalars and the mask is per row.
            tap = block // (WINDOW.channels // BLOCK.k)
            channel = block % (WINDOW.channels // BLOCK.k) * BLOCK.k + lane
            is_tap = tl.full((1, 1), True, tl.int1)
        else:
            k = block * BLOCK.k + lane
            tap, channel, is_tap = k // WINDOW.channels, k % WINDOW.channels, k < WINDOW.length

        taps = split_taps(tap, WINDOW)
        patches: tl.tuple = []  # each [M, K]
        for i in tl.static_range(len(MULTI.inputs)):
            under = Spatial(
                taps.t + MULTI.inputs[i][0], taps.h + MULTI.inputs[i][1], taps.w + MULTI.inputs[i][2]
            )
            patch = _load(x, origins, tile, t, under, channel, is_tap, WINDOW, BLOCK)
            patches += [held_in_registers(patch) if HOLDS_LEFT else patch]

        under_tap = own_filters + (_tap_offset(taps, LAYOUT) + channel)
        for i in tl.static_range(len(MULTI.filters)):
            weights = tl.trans(tl.load(under_tap + MULTI.filters[i], is_tap, 0.0))  # [K, N]
            for j in tl.static_range(len(MULTI.products[i])):
                accs = add_product(
                    accs, MULTI.products[i][j][1], patches[MULTI.products[i][j][0]], weights, BLOCK
                )
    return accs


@triton.jit
def add_product(
    accs: tl.tuple, AT: tl.constexpr, left: tl.tensor, right: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    acc = tl.dot(left, right, accs[AT], input_precision=BLOCK.precision, out_dtype=accs[AT].dtype)
    return accs[:AT] + [acc] + accs[AT + 1 :]


@triton.jit
def held_in_registers(left: tl.tensor) -> tl.tensor:
    """Keep a left operand in registers. Hopper rereads it for each dot, unless it comes from arithmetic."""
    if cuda_capability_geq(9) and not cuda_capability_geq(10):
        left += 0.0
    return left
