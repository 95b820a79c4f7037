"""How the pooling kernels find, load and store their items.

A coordinate is [ITEMS, 1]. An entry is [ITEMS, LANES], and a line is a tuple of entries.
"""

import triton
import triton.language as tl

from voxkern.kernels.indexing import aligned, decode, in_range, split_rows


@triton.jit
def locate_items(
    grid: tl.tuple, GROUPS: tl.constexpr, ITEMS: tl.constexpr, ACCESS: tl.constexpr, INDEX: tl.constexpr
) -> tl.tuple:
    """Whether each item exists; its sample and group of channels; and its cell along D, H and W."""
    items, frames, height, width = decode(grid, INDEX)
    item = tl.program_id(0).to(INDEX) * ITEMS + tl.arange(0, ITEMS)[:, None]
    # Neighbouring threads are neighbours in memory.
    if ACCESS.channels_inner:
        group = item % GROUPS
        sample, d, h, w = split_rows(item // GROUPS, frames, height, width)
    else:
        volume, d, h, w = split_rows(item, frames, height, width)
        sample, group = volume // GROUPS, volume % GROUPS
    return item < items, sample, group, d, h, w


@triton.jit
def open_volume(
    base: tl.tensor,
    strides: tl.tuple,
    sample: tl.tensor,
    group: tl.tensor,
    LANES: tl.constexpr,
    ACCESS: tl.constexpr,
) -> tl.tuple:
    """A tensor's pointer, the offsets of each item's channels in it, and its strides along D, H and W."""
    sample_step, channel_step, d_step, h_step, w_step = decode(strides, sample.dtype)
    channel = group * LANES + tl.arange(0, LANES)[None, :]
    if not ACCESS.channels_inner or ACCESS.run == 1:
        channel = channel * aligned(channel_step, ACCESS)
    offset = sample * aligned(sample_step, ACCESS) + channel
    return base, offset, aligned(d_step, ACCESS), aligned(h_step, ACCESS), aligned(w_step, ACCESS)


@triton.jit
def _piece(
    volume: tl.tuple, d: tl.tensor, h: tl.tensor, w: tl.tensor, WIDTH: tl.constexpr, ACCESS: tl.constexpr
) -> tl.tensor:
    base, offset, d_step, h_step, w_step = volume
    if ACCESS.channels_inner or ACCESS.run == 1:
        along = w * w_step
    else:
        along = w + tl.arange(0, WIDTH)[None, :]
    return base + (offset + d * d_step + h * h_step + along)


@triton.jit
def _columns(piece: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """A thread holds its whole vector, so this moves no data."""
    parts: tl.tuple = (piece,)
    for level in tl.static_range(1, 4):
        if WIDTH >> level > 0:
            evens: tl.tuple = ()
            odds: tl.tuple = ()
            for i in tl.static_range(len(parts)):
                even, odd = tl.split(tl.reshape(parts[i], (piece.shape[0], WIDTH >> level, 2)))
                evens, odds = evens + (even,), odds + (odd,)
            parts = evens + odds
    return parts


@triton.jit
def _vector(line: tl.tuple, START: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The inverse of `_columns`, for WIDTH entries from START."""
    parts: tl.tuple = ()
    for i in tl.static_range(WIDTH):
        parts = parts + (line[START + i],)
    for level in tl.static_range(1, 4):
        if WIDTH >> level > 0:
            joined: tl.tuple = ()
            for i in tl.static_range(WIDTH >> level):
                pair = tl.join(parts[i], parts[i + (WIDTH >> level)])
                joined = joined + (tl.reshape(pair, (pair.shape[0], 1 << level)),)
            parts = joined
    return parts[0]


@triton.jit
def load_line(
    volume: tl.tuple,
    d: tl.tensor,
    h: tl.tensor,
    w: tl.tensor,
    width: tl.tensor,
    mask: tl.tensor,
    OTHER: tl.constexpr,
    LINE: tl.constexpr,
    ACCESS: tl.constexpr,
) -> tl.tuple:
    """The entries at `w + LINE.places`. A piece lies wholly inside the line or wholly outside it."""
    PIECES: tl.constexpr = len(LINE.starts)
    line: tl.tuple = ()
    for i in tl.static_range(PIECES):
        start = w + LINE.starts[i]
        pointers = _piece(volume, d, h, start, LINE.widths[i], ACCESS)
        line = line + _columns(tl.load(pointers, mask & in_range(start, width), OTHER), LINE.widths[i])
    return line


@triton.jit
def store_line(
    volume: tl.tuple,
    d: tl.tensor,
    h: tl.tensor,
    w: tl.tensor,
    width: tl.tensor,
    mask: tl.tensor,
    line: tl.tuple,
    ACCESS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = 1 if ACCESS.channels_inner else ACCESS.run
    for i in tl.static_range(len(line) // WIDTH):
        start = w + i * WIDTH
        pointers = _piece(volume, d, h, start, WIDTH, ACCESS)
        tl.store(
            pointers, _vector(line, i * WIDTH, WIDTH).to(pointers.dtype.element_ty), mask & (start < width)
        )


@triton.jit
def counted_taps(output: tl.tensor, size: tl.tensor, AXIS: tl.constexpr, FORMULA: tl.constexpr) -> tl.tensor:
    """One axis's factor of an average's divisor. It is 1 for windows that do not exist."""
    start = output * AXIS.stride - AXIS.before
    if FORMULA.count_include_pad:
        count = tl.minimum(size + AXIS.after - start, AXIS.taps)
    else:
        count = tl.minimum(start + AXIS.taps, size) - tl.maximum(start, 0)
    return tl.maximum(count, 1)


@triton.jit
def label(
    position: tl.tuple, tap: tl.tuple, size: tl.tuple, H: tl.constexpr, W: tl.constexpr, FORMULA: tl.constexpr
) -> tl.tensor:
    """What the winners hold if the input at `position` wins, through `tap`."""
    if FORMULA.indices:
        number = (position[0] * size[1] + position[1]) * size[2] + position[2]
    else:
        number = (tap[0] * H.taps + tap[1]) * W.taps + tap[2]
    return number
