"""Which output blocks a program of the fprop kernels computes, and how it stores them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxkern.kernels.conv.fusion import Chain, apply_epilogues
from voxkern.kernels.conv.igemm.multi_tile import MultiTile
from voxkern.kernels.conv.statistics import Partials, store_welford, update_welford
from voxkern.kernels.conv.window import Source, Windows, bits_outside, locate_windows
from voxkern.kernels.indexing import Position, Rows, decode, encode, position_of, split_rows
from voxkern.kernels.strided import (
    Access,
    Strided,
    access_of,
    aligned,
    locate_tile,
    significant_strides,
    store_tile,
    strided,
)
from voxkern.kernels.tiling import program_number


class Output(NamedTuple):
    """The output, as a kernel takes it."""

    corners: Strided  # A view of the first frame and the first row of each block.
    size: tl.tuple  # The whole output's (t, h). They are encoded, as are their strides.
    strides: tl.tuple
    partials: Partials | None = None  # The partial moments.


class ProgramTile(NamedTuple):
    """M output blocks by N filters of one group."""

    row_tile: tl.tensor
    windows: Windows  # [M, 1]
    outside: tl.tensor  # The result of `bits_outside`.
    group: tl.tensor
    f: tl.tensor  # [N], within the group


class Corners(NamedTuple):
    """Where a tile's blocks start in the output. Their outputs along w are rows here, so stores are dense."""

    at: Position  # [rows, 1]. It counts blocks along t and h.
    channel: tl.tensor  # [1, N]
    offset: tl.tensor  # [rows, N]
    exists: tl.tensor
    is_row: tl.tensor


def output_of(y: torch.Tensor, partial_sums: torch.Tensor | None, groups: int, multi: MultiTile) -> Output:
    """Describe `y`, or with split-K the partial sums that the kernel writes in its place."""
    data, y = (y, y) if partial_sums is None else (partial_sums, partial_sums[0])
    access = access_of(y, groups)
    if not access.channels_inner and access.vector > 1 and max(multi.size[1:]) > 1:
        access = (
            Access(False, access.vector, by_row=True) if y.shape[4] % access.vector == 0 else Access(False, 1)
        )
    corners = strided(y[:, :, :: multi.size[0], :: multi.size[1]], access)._replace(data=data)
    return Output(corners, encode(y.shape[2:4]), encode(significant_strides(y)[2:4]))


@triton.jit
def open_tile(
    first_program: tl.tensor | None,
    x: Source,
    blocks: Rows,
    IS_DIVIDED: tl.constexpr,
    LAYOUT: tl.constexpr,
    WINDOW: tl.constexpr,
    MULTI: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Return this program's tile, and its split or its chunk of time. `blocks.w` counts outputs."""
    COLUMN_TILES: tl.constexpr = (LAYOUT.count - 1) // (MULTI.sub_tiles * BLOCK.n) + 1
    # Programs that read the same input are neighbours, so that it is still in L2.
    program = program_number(first_program, BLOCK.index)
    f = program % COLUMN_TILES * (MULTI.sub_tiles * BLOCK.n) + tl.arange(0, BLOCK.n)
    rest = program // COLUMN_TILES
    group, row_tile, part = rest % LAYOUT.groups, rest // LAYOUT.groups, 0
    if IS_DIVIDED:
        row_tiles = tl.cdiv(blocks.total, BLOCK.m)
        row_tile, part = row_tile % row_tiles, row_tile // row_tiles
    rows = Rows(blocks.total, blocks.t, blocks.h, tl.cdiv(blocks.w, MULTI.size[2]))
    windows = locate_windows(x, position_of(row_tile * BLOCK.m + tl.arange(0, BLOCK.m), rows), WINDOW)
    return ProgramTile(row_tile, windows, bits_outside(windows, WINDOW), group, f), part


@triton.jit
def locate_corners(
    y: Strided,
    tile: ProgramTile,
    blocks: Rows,
    LAYOUT: tl.constexpr,
    MULTI: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Corners:
    ALONG: tl.constexpr = MULTI.size[2]
    row = tile.row_tile * (BLOCK.m * ALONG) + tl.arange(0, BLOCK.m * ALONG)
    rows = Rows(blocks.total * ALONG, blocks.t, blocks.h, tl.cdiv(blocks.w, ALONG) * ALONG)
    at, channel = position_of(row, rows), tile.group * LAYOUT.count + tile.f
    offset, is_row = locate_tile(y, row, channel, rows)
    if y.access.by_row:  # These are not clamped, so the compiler sees that a vector's masks are alike.
        _sample, t, h, w = split_rows(row[:, None], rows.t, rows.h, aligned(rows.w, y.access))
        at = Position(at.sample, t, h, w)
    elif ALONG > 1:
        is_row &= at.w < blocks.w
        at = Position(at.sample, at.t, at.h, tl.minimum(at.w, blocks.w - 1))
    if LAYOUT.count % BLOCK.n != 0:
        channel = tl.minimum(channel, LAYOUT.groups * LAYOUT.count - 1)
    return Corners(at, channel[None, :], offset, is_row & (tile.f < LAYOUT.count)[None, :], is_row)


@triton.jit
def store_outputs(
    result: tl.tensor,
    epilogues: Chain,
    accs: tl.tuple,
    welford: tl.tuple,
    y: Output,
    corners: Corners,
    frame: tl.tensor | None,
    is_due: tl.tensor,
    MULTI: tl.constexpr,
) -> tl.tuple:
    """Store the leading `accs` after their epilogues, and update `welford`. `frame` is a depth loop's."""
    ACCESS: tl.constexpr = y.corners.access
    OUTPUTS: tl.constexpr = MULTI.outputs // MULTI.size[2]
    if frame is None:
        t, along = corners.at.t, 0
    else:
        t, along = frame, frame * aligned(decode(y.strides, corners.offset.dtype)[0], ACCESS)
    exists = corners.exists & is_due
    for i in tl.static_range(OUTPUTS):
        acc, shift, mask = _finish_output(
            epilogues, _interleave_w(accs, i, MULTI), y, corners, t, along, exists, i, MULTI
        )
        store_tile(result + shift, corners.offset, acc, mask, ACCESS)
        if y.partials is not None:
            is_row = _place_output(y, corners, t, along, corners.is_row & is_due, i, MULTI)[2]
            welford = update_welford(welford, acc.to(result.dtype.element_ty), is_row)
    return welford


@triton.jit
def store_moments(
    welford: tl.tuple, y: Output, tile: ProgramTile, corners: Corners, chunk: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    if y.partials is not None:
        place = corners.at.sample, corners.channel, (tile.f < LAYOUT.count)[None, :], tile.row_tile, chunk
        store_welford(y.partials, welford, *place, LAYOUT.groups * LAYOUT.count)


@triton.jit
def _finish_output(
    epilogues: Chain,
    acc: tl.tensor,
    y: Output,
    corners: Corners,
    frame: tl.tensor,
    shift: tl.tensor,
    exists: tl.tensor,
    OUTPUT: tl.constexpr,
    MULTI: tl.constexpr,
) -> tl.tuple:
    """Run the epilogues on one (N sub-tile, t, h) of the blocks. Return it, its shift and its mask.

    The blocks are at `frame`, which is `shift` further in the output than the corners are.
    """
    SHIFT: tl.constexpr = OUTPUT // (MULTI.size[0] * MULTI.size[1]) * acc.shape[1]
    ACCESS: tl.constexpr = y.corners.access
    if SHIFT > 0:
        channel_step = decode(y.corners.strides, corners.offset.dtype)[1]
        shift += (
            SHIFT if ACCESS.channels_inner and ACCESS.vector > 1 else SHIFT * aligned(channel_step, ACCESS)
        )
    at, shift, exists = _place_output(y, corners, frame, shift, exists, OUTPUT, MULTI)
    acc = apply_epilogues(epilogues, acc, at, corners.channel + SHIFT, exists, corners.offset + shift, ACCESS)
    return acc, shift, exists


@triton.jit
def _place_output(
    y: Output,
    corners: Corners,
    frame: tl.tensor,
    shift: tl.tensor,
    exists: tl.tensor,
    OUTPUT: tl.constexpr,
    MULTI: tl.constexpr,
) -> tl.tuple:
    ACCESS: tl.constexpr = y.corners.access
    size, strides = decode(y.size, corners.offset.dtype), decode(y.strides, corners.offset.dtype)
    t, exists, t_shift = _step(
        frame, exists, size[0], strides[0], OUTPUT // MULTI.size[1], MULTI.size[0], ACCESS
    )
    h, exists, h_shift = _step(corners.at.h, exists, size[1], strides[1], OUTPUT, MULTI.size[1], ACCESS)
    return Position(corners.at.sample, t, h, corners.at.w), shift + (t_shift + h_shift), exists


@triton.jit
def _step(
    block: tl.tensor,
    exists: tl.tensor,
    size: tl.tensor,
    stride: tl.tensor,
    OUTPUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACCESS: tl.constexpr,
) -> tl.tuple:
    """Step from a block to one of its outputs on an axis. Return its clamped index, mask and shift."""
    AT: tl.constexpr = OUTPUT % OUTPUTS
    index = block * OUTPUTS + AT
    if AT > 0:
        exists &= index < size
        index = tl.minimum(index, size - 1)
    return index, exists, AT * aligned(stride, ACCESS)


@triton.jit
def _interleave_w(accs: tl.tuple, OUTPUT: tl.constexpr, MULTI: tl.constexpr) -> tl.tensor:
    """Interleave the one or two accumulators of an output along w, as the rows of one tile."""
    acc = accs[OUTPUT * MULTI.size[2]]
    if MULTI.size[2] == 2:
        pairs = tl.permute(tl.join(acc, accs[2 * OUTPUT + 1]), (0, 2, 1))
        acc = tl.reshape(pairs, (2 * acc.shape[0], acc.shape[1]))
    return acc
