"""The two main loops of `walk.conv_kernel`. Each adds the windows that start at frame `t` to `totals`.

The oldest accumulator comes first, and takes the last time slice of the filter. `corner` is the window's
(sample, h, w), `outside` is from `bits_outside`, and `steps` the first step and the end.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from voxkern.kernels.conv.window import bits_of, locate_frame, locate_in_frame, split_taps


@triton.jit
def _origins(
    sources: tl.tuple, t: tl.tensor, corner: tl.tuple, size: tl.tuple, WINDOW: tl.constexpr
) -> tl.tuple:
    """`sources`, moved to each row's window where every tap is a fixed distance from that.

    They are (x,), or (x, history, frames of history): two tensors that `size` counts as one.
    """
    if WINDOW.is_rigid:
        fixed = locate_frame(t, 0, size, WINDOW)[0] + locate_in_frame(corner, 0, 0, size, WINDOW)[0]
    else:
        fixed = 0
    if len(sources) == 1:
        origins: tl.tuple = (sources[0] + fixed,)
    else:
        # Each less the frames of the other tensor that come before it.
        sample, earlier, frame_step = corner[0], sources[2], size[1] * size[2] * WINDOW.pitch
        in_x = sources[0] + (fixed - (sample + 1) * earlier * frame_step)
        origins = (in_x, sources[1] + (fixed - sample * (size[0] - earlier) * frame_step), earlier)
    return origins


@triton.jit
def _load(
    origins: tl.tuple,
    t: tl.tensor,
    corner: tl.tuple,
    outside: tl.tensor,
    taps: tl.tuple,
    column: tl.tensor,
    is_column: tl.tensor,
    size: tl.tuple,
    WINDOW: tl.constexpr,
) -> tl.tensor:
    """The entries [rows, columns] under `taps`."""
    t_tap, h_tap, w_tap = taps
    if WINDOW.is_rigid:
        line = t_tap * WINDOW.t.dilation * size[1] + h_tap * WINDOW.h.dilation
        offset = (line * size[2] + w_tap * WINDOW.w.dilation) * WINDOW.pitch
        is_inside = (outside & bits_of(taps, WINDOW)) == 0
    else:
        frame_offset, is_data = locate_frame(t, t_tap, size, WINDOW)
        offset, is_inside = locate_in_frame(corner, h_tap, w_tap, size, WINDOW)
        offset += frame_offset
        if WINDOW.accumulators == 1:
            is_inside &= is_data
    offset += column
    is_inside &= is_column
    if len(origins) == 1:
        tile = tl.load(origins[0] + offset, is_inside, 0.0)
    else:
        is_history = t < origins[2] - t_tap * WINDOW.t.dilation
        if is_hip():  # its compiler crashes on a choice between two tensors' pointers
            earlier = tl.load(origins[1] + offset, is_inside & is_history, 0.0)
            tile = tl.where(is_history, earlier, tl.load(origins[0] + offset, is_inside & ~is_history, 0.0))
        else:
            # Triton 3.9 forgets the alignment of such a choice, unless it is between whole tiles.
            tile = tl.load(tl.where(is_history, origins[1] + offset, origins[0] + offset), is_inside, 0.0)
    return tile


@triton.jit
def _tap_offset(taps: tl.tuple, FILTERS: tl.constexpr) -> tl.tensor:
    return taps[0] * FILTERS.t_step + taps[1] * FILTERS.h_step + taps[2] * FILTERS.w_step


@triton.jit
def matrix_loop(
    totals: tl.tuple,
    sources: tl.tuple,
    filters: tl.tensor,
    f: tl.tensor,
    t: tl.tensor,
    corner: tl.tuple,
    outside: tl.tensor,
    x_size: tl.tuple,
    steps: tl.tuple,
    WINDOW: tl.constexpr,
    FILTERS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """On tensor cores. A step takes BLOCK_K (tap, channel) pairs."""
    # The end of a ragged tile repeats the last filter, so the loop needs no mask for it.
    filters += tl.minimum(f, FILTERS.count - 1)[:, None] * FILTERS.filter_step
    lane = tl.arange(0, BLOCK_K)[None, :]

    origins = _origins(sources, t, corner, x_size, WINDOW)
    for step in range(steps[0], steps[1]):
        block = tl.cast(step, x_size[0].dtype)
        if WINDOW.channels % BLOCK_K == 0:
            # The whole tile is under one tap, so the taps are scalars and the mask is per row.
            tap = block // (WINDOW.channels // BLOCK_K)
            channel = block % (WINDOW.channels // BLOCK_K) * BLOCK_K + lane
            is_tap = tl.full((1, 1), True, tl.int1)
        else:
            k = block * BLOCK_K + lane
            tap, channel, is_tap = k // WINDOW.channels, k % WINDOW.channels, k < WINDOW.length

        taps = split_taps(tap, WINDOW)
        patches = _load(origins, t, corner, outside, taps, channel, is_tap, x_size, WINDOW)  # [M, K]

        tap_offset = _tap_offset(taps, FILTERS) + channel
        updated: tl.tuple = ()
        for age in tl.static_range(len(totals)):
            time_slice = filters + (WINDOW.accumulators - 1 - age) * FILTERS.t_step
            weights = tl.load(time_slice + tap_offset, is_tap, 0.0)  # [N, K]
            total = totals[age]
            total = tl.dot(
                patches, tl.trans(weights), total, input_precision=PRECISION, out_dtype=total.dtype
            )
            updated = updated + (total,)
        totals = updated
    return totals


@triton.jit
def depthwise_loop(
    totals: tl.tuple,
    sources: tl.tuple,
    filters: tl.tensor,
    f: tl.tensor,
    t: tl.tensor,
    corner: tl.tuple,
    outside: tl.tensor,
    x_size: tl.tuple,
    steps: tl.tuple,
    WINDOW: tl.constexpr,
    FILTERS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """Entry by entry, with a column for each group. A step takes one tap, or a line of BLOCK_K."""
    column = f[None, :]
    if WINDOW.channels % f.numel.value == 0:
        is_column = tl.full((1, 1), True, tl.int1)
    else:
        is_column = column < WINDOW.channels

    origins = _origins(sources, t, corner, x_size, WINDOW)
    for step in range(steps[0], steps[1]):
        tap, channel = tl.cast(step, x_size[0].dtype) * BLOCK_K, 0
        if WINDOW.groups > 1:
            tap, channel = tap % WINDOW.taps, tap // WINDOW.taps
        t_tap, h_tap, w_tap = split_taps(tap, WINDOW)
        for along in tl.static_range(BLOCK_K):
            taps = (t_tap, h_tap, w_tap if BLOCK_K == 1 else along)
            place = channel * WINDOW.channels + column
            entries = _load(origins, t, corner, outside, taps, place, is_column, x_size, WINDOW)
            entries = entries.to(totals[0].dtype)  # [M, N]

            under_tap = filters + (_tap_offset(taps, FILTERS) + channel * FILTERS.filter_step + column)
            updated: tl.tuple = ()
            for age in tl.static_range(len(totals)):
                weights = tl.load(
                    under_tap + (WINDOW.accumulators - 1 - age) * FILTERS.t_step, is_column, 0.0
                )
                updated = updated + (totals[age] + entries * weights.to(entries.dtype),)
            totals = updated
    return totals
