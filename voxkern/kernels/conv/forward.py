"""The forward pass, whose two kernels also compute the input gradient.

    y[n, f, o] = epilogues(sum over c and k of x[n, c, o * stride + k * dilation - before] * w[f, c, k])

    n  sample             f  filter, within its group      o  output position (t, h, w)
    c  input channel      k  tap (t, h, w)

A program computes a tile of BLOCK.m cells by BLOCK.n filters, and sums over K, BLOCK.k at a time. An input
that is the concatenation of several parts takes a main loop for each.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import Axis, ceil_div
from voxkern.kernels.conv import depthwise, forms, pointwise
from voxkern.kernels.conv.cells import Side, cell_of, lines_of
from voxkern.kernels.conv.config import ConvConfig, DepthwiseConfig
from voxkern.kernels.conv.finish import new_partial_outputs, sum_outputs
from voxkern.kernels.conv.fold import fold, new_lines
from voxkern.kernels.conv.fusion import (
    Chain,
    Epilogue,
    chain_of,
)
from voxkern.kernels.conv.loops import FilterLayout, Filters, Parts, matrix_loop
from voxkern.kernels.conv.operand import Operand
from voxkern.kernels.conv.statistics import Partials, fill_moments, new_partials, new_tally
from voxkern.kernels.conv.tiles import (
    Target,
    locate_corners,
    open_tile,
    store_moments,
    store_outputs,
    target_of,
)
from voxkern.kernels.conv.unfold import unfold
from voxkern.kernels.conv.window import (
    locate_frame,
    source_of,
    window_over,
)
from voxkern.kernels.indexing import Rows, Spatial, decode, encode, index_dtype
from voxkern.kernels.pack import Packed, pack
from voxkern.kernels.split_sum import splits_under_cap
from voxkern.kernels.strided import (
    significant_strides,
)
from voxkern.kernels.tiling import Blocks, count_tiles, new_accumulator
from voxkern.kernels.vectors import VECTOR_BYTES
from voxkern.runtime.plan import Plan, tensors_in

_MOST_MEASURED_FILTERS = 64  # wider tiles spill, and their output is soon read again


@triton.jit
def implicit_gemm_kernel(
    x: tl.tuple,
    filters: Filters,
    y: Target,
    epilogues: Chain,
    work: tl.tuple,
    steps: tl.tuple,
    SPLIT: tl.constexpr,
    PARTS: tl.constexpr,
    CELL: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """A matrix product whose left operand is gathered from the input as it is needed.

        M = (n, t, h, w)      N = f      K = (k, c)

    With SPLIT, `splits` programs share a tile's `steps` along K, and `y` holds their sums.
    """
    LAYOUT: tl.constexpr = filters.layout
    OUTPUTS: tl.constexpr = CELL.outputs
    batch, frames, height, width = decode(y.corners.size, BLOCK.index)
    rows, splits = decode(work, BLOCK.index)
    steps = decode(steps, BLOCK.index)
    cells = Rows(rows, frames, height, width)
    tile, split = open_tile(first_program, x[0], cells, SPLIT, LAYOUT, PARTS.windows[0], CELL, BLOCK)
    result = y.corners.data
    if SPLIT:
        frames, height = decode(y.size, BLOCK.index)
        result += split * (batch * frames * height * width) * (LAYOUT.groups * LAYOUT.count)
    totals = [new_accumulator(filters.data, BLOCK.m, BLOCK.n)] * OUTPUTS
    for part in tl.static_range(len(PARTS.windows)):
        first, end = 0, steps[part]
        if SPLIT:
            share, more = end // splits, end % splits
            first = split * share + tl.minimum(split, more)
            end = first + share + tl.where(split < more, 1, 0)
        if OUTPUTS > 1:
            tl.assume(first < end)  # a path around the loop makes ptxas serialise the wgmma (C7515)
        totals = matrix_loop(
            totals, x[part], filters, tile, tile.windows.t, first, end, PARTS, part, CELL, BLOCK
        )
    # Only now, to spare the loop's registers.
    corners = locate_corners(y.corners, tile, cells, LAYOUT, CELL, BLOCK)
    tally = new_tally(new_accumulator(filters.data, BLOCK.m, BLOCK.n))
    tally = store_outputs(result, epilogues, totals, tally, y, corners, None, True, CELL)
    store_moments(tally, y, tile, corners, 0, LAYOUT)


@triton.jit
def diagonal_kernel(
    x: tl.tuple,
    filters: Filters,
    y: Target,
    epilogues: Chain,
    work: tl.tuple,
    steps: tl.tuple,
    PARTS: tl.constexpr,
    CELL: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """A walk along time, with a 2D convolution's matrix product for each input frame and each time tap.

        M = (n, h, w)      N = f      K = (k along h and w, c)

    An input frame feeds one output frame through each time tap, so it is loaded once for all of them:

        the oldest totals     output frame `frame - LAG`, which this input frame finishes
        the newest totals     output frame `frame`, which it starts

    After each frame the oldest are stored and the others move up. A walk makes `share` output frames.
    """
    WINDOW: tl.constexpr = PARTS.windows[0]
    LAG: tl.constexpr = WINDOW.accumulators - 1
    OUTPUTS: tl.constexpr = CELL.outputs
    _batch, frames, height, width = decode(y.corners.size, BLOCK.index)
    rows, share = decode(work, BLOCK.index)
    steps = decode(steps, BLOCK.index)
    cells = Rows(rows, 1, height, width)
    tile, walk = open_tile(first_program, x[0], cells, True, filters.layout, WINDOW, CELL, BLOCK)
    corners = locate_corners(y.corners, tile, cells, filters.layout, CELL, BLOCK)
    before = Spatial(*decode(x[0].before, BLOCK.index))
    first_frame = walk * share

    zeros = new_accumulator(filters.data, BLOCK.m, BLOCK.n)
    totals = [zeros] * ((LAG + 1) * OUTPUTS)
    # Moving accumulators by plain assignment makes ptxas serialise the wgmma instructions (C7514).
    one = (steps[0] > 0).to(zeros.dtype)
    tally = new_tally(zeros)
    for walked in range(tl.minimum(share, frames - first_frame) + LAG):
        frame = first_frame + walked
        t = frame - before.t
        _offset, is_data = locate_frame(t, 0, tile.windows.size, WINDOW)  # zero padding adds nothing
        for part in tl.static_range(len(PARTS.windows)):
            end = tl.where(is_data, steps[part], 0)
            totals = matrix_loop(totals, x[part], filters, tile, t, 0, end, PARTS, part, CELL, BLOCK)

        # A mask, since a branch around the store crashes Triton 3.6's compiler for sm_100.
        is_due, done = walked >= LAG, tl.maximum(frame - LAG, 0)
        tally = store_outputs(y.corners.data, epilogues, totals, tally, y, corners, done, is_due, CELL)
        moved = [younger * one for younger in totals[OUTPUTS:]]
        totals = moved + [zeros] * OUTPUTS
    store_moments(tally, y, tile, corners, walk, filters.layout)


def forward(
    plan: Plan,
    x: Operand | Sequence[Operand],
    weight: torch.Tensor,
    y: torch.Tensor,
    geometry: ConvGeometry,
    config: ConvConfig | DepthwiseConfig,
    *,
    epilogues: Sequence[Epilogue] = (),
    moments: torch.Tensor | None = None,
) -> None:
    """Fill `y`, of any strides, and its `moments` [N, C, 2].

    `geometry` counts the frames of a history. Parts must be of one group.
    """
    parts = [x] if isinstance(x, Operand) else x
    x, groups, form = parts[0], geometry.groups, forms.forward_form(geometry, y.dtype)
    is_plain, tf32 = x.is_plain and len(parts) == 1, x.tf32
    if forms.folds_forward(geometry):
        line = geometry.axes[2]
        lines, by_tap = new_lines(plan, y, line.taps, line.size), weight.movedim(4, 0)
        plan.call(torch.flip, by_tap, [0], returns=(flipped := plan.empty(*by_tap.shape, dtype=weight.dtype)))
        forward(plan, parts, flipped.flatten(0, 1)[..., None], lines, forms.forward_layer(geometry), config)
        fold(plan, lines, y, 1, line.taps - 1 - line.before, epilogues)
        return fill_moments(plan, moments, y, None)
    if form == "pointwise" and is_plain and isinstance(config, ConvConfig):
        pointwise.scatter(
            plan, x, pack(plan, weight, 1, tf32).data.flatten(0, 4), y, geometry.axes, config, epilogues
        )
        return fill_moments(plan, moments, y, None)
    if form == "depthwise":
        filters, sources = (
            depthwise.pack_filters(plan, weight, groups),
            [x.packed(plan, groups, across_groups=True)],
        )
    elif form == "thin" and is_plain:
        line = geometry.axes[2]
        whole = Axis(line.taps, line.taps, line.taps, 1, 0, 0)  # a filter's line is one window
        filters = unfold(plan, weight, whole, "zeros", tf32).data.movedim(4, 0)
        sources = [x.packed_by(plan, lambda one: unfold(plan, one, line, geometry.padding_mode, tf32))]
        geometry = forms.unfolded(geometry)
    else:
        sources = [part.packed(plan, groups) for part in parts]
        filters = (
            pack(plan, _spaced(plan, weight, sources), 1, tf32).data.squeeze(4).unflatten(0, (groups, -1))
        )
    axes, modes = geometry.axes, geometry.padding_modes
    fill_moments(
        plan,
        moments,
        y,
        convolve(plan, sources, filters, y, axes, modes, config, epilogues, moments is not None),
    )


def _widths(parts: Sequence[Packed]) -> list[int]:
    """Of each part in the packed filters, where it starts a vector."""
    vector = VECTOR_BYTES // parts[0].data.element_size()
    return [ceil_div(part.channels, vector) * vector for part in parts]


def _spaced(plan: Plan, weight: torch.Tensor, parts: Sequence[Packed]) -> torch.Tensor:
    counts, widths = [part.unpadded for part in parts], _widths(parts)
    if len(parts) == 1 or counts == widths:
        return weight
    spaced = plan.empty(len(weight), sum(widths), *weight.shape[2:], dtype=weight.dtype)
    plan.call(torch.Tensor.zero_, spaced)
    for share, room in zip(weight.split(counts, 1), spaced.split(widths, 1), strict=True):
        plan.call(torch.Tensor.copy_, room[:, : share.shape[1]], share)
    return spaced


def convolve(
    plan: Plan,
    sources: Sequence[Packed],
    filters: torch.Tensor,
    y: torch.Tensor,
    axes: Sequence[Axis],
    padding_modes: Sequence[str],
    config: ConvConfig | DepthwiseConfig,
    epilogues: Sequence[Epilogue],
    measures: bool = False,
    *,
    phase: Sequence[slice] = (),
    sides: Sequence[Side | None] = (None,) * 3,
) -> Partials | None:
    """Launch one of the two kernels. `sources` are the parts of the input.

    `filters` is a (group, filter, t, h, w, channel) view of a packed weight, or in a depthwise layer
    (filter, channel, t, h, w, group). For an input gradient they are applied in reverse, and fill the slices
    `phase` of `y`. `sides` replace the axes that are spelt out. With `measures` it gives the partials
    of the moments of `y`, if its kernel can take them.
    """
    if isinstance(config, DepthwiseConfig):
        depthwise.convolve(plan, sources[0], filters, y, axes, padding_modes, config, epilogues, phase)
        return None
    x, y = sources[0], y[:, :, *phase]
    sides, along = list(sides), forms.axis_of_lines(axes)
    if config.lines > 1 and sides[along] is None:
        sides[along] = lines_of(axes[along], config.lines)
    axes = [side.axis if side else axis for side, axis in zip(sides, axes, strict=True)]
    diagonal = config.diagonal and sides[0] is None and sides[2] is None
    spelt_out = [side is not None for side in sides]
    windows = tuple(window_over(part, axes, padding_modes, diagonal, spelt_out) for part in sources)
    window = windows[0]
    batch, channels, frames, height, width = y.shape
    layout = _filter_layout(filters, channels // len(filters), reverse=bool(phase))
    slices = config.slices if layout.count % (config.slices * config.block_n) == 0 else 1
    tap_steps = layout.t_step, layout.h_step, layout.w_step
    cell = cell_of(sides, tap_steps, window.accumulators, slices, config.block_n * layout.filter_step)
    rows = batch * ceil_div(height, cell.size[1]) * ceil_div(width, cell.size[2])
    # Were `steps` a constant, LLVM would unroll the main loop and hoist its addresses until they spill.
    steps = [ceil_div(one.length, config.block_k) for one in windows]
    entries = batch * math.prod(axis.size for axis in axes) * max(part.pitch for part in sources)
    fused_tensors = tensors_in(([part.prologue for part in sources], epilogues))
    index = index_dtype(filters, y, *fused_tensors, counts=[entries, *(axis.padded_size for axis in axes)])
    block = Blocks(index, config.block_m, config.block_n, config.block_k, x.precision)

    result, partials, fused = y, None, epilogues
    own: dict[str, Any]
    if window.accumulators > 1:
        kernel, own = diagonal_kernel, {}
        turns = ceil_div(frames, config.frames)
        work = rows, ceil_div(frames, turns)
    else:
        turns = ceil_div(min(steps), ceil_div(min(steps), splits_under_cap(y, config.splits)))
        work = rows * ceil_div(frames, cell.size[0]), turns
        kernel, own = implicit_gemm_kernel, {"SPLIT": turns > 1}
        if turns > 1:
            partials = new_partial_outputs(plan, y, turns)
            result, fused = partials[0], ()
    output = target_of(result, layout.groups, cell)
    if partials is not None:
        output = output._replace(corners=output.corners._replace(data=partials))
    elif measures and slices == 1 and layout.count <= _MOST_MEASURED_FILTERS:
        output = output._replace(partials=new_partials(plan, y, work[0], block.m, turns))
    plan.launch(
        kernel,
        turns * layout.groups * count_tiles(work[0], layout.count // slices, block),
        tuple(source_of(part, axes, batch == 1 or work[0] // batch % block.m == 0) for part in sources),
        Filters(filters, tl.constexpr(layout)),
        output,
        chain_of(fused, phase),
        encode(work),
        encode(steps),
        **own,
        PARTS=Parts(windows, tuple(itertools.accumulate(_widths(sources), initial=0))),
        CELL=cell,
        BLOCK=block,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )
    if partials is not None:
        sum_outputs(plan, partials, y, chain_of(epilogues, phase))
    return output.partials


def _filter_layout(filters: torch.Tensor, count: int, reverse: bool) -> FilterLayout:
    group_step, filter_step, *tap_steps, _ = significant_strides(filters)
    first = 0
    if reverse:
        first = sum((taps - 1) * step for taps, step in zip(filters.shape[2:5], tap_steps, strict=True))
        tap_steps = [-step for step in tap_steps]
    return FilterLayout(len(filters), count, first, group_step, filter_step, *tap_steps)
