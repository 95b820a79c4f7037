"""The gradients of the coordinate channels' weights and of the bias, from one reading of the output gradient.

In a zone each coordinate under a tap is constant + slope * o, so its weight's gradient there is

    constant * (sum of dy) + slope * (sum of dy * o)

Each zone's positions are split among the programs, and `split_sum` adds their partial sums.
"""

import torch
import triton
import triton.language as tl

from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.coords import Coords
from voxkern.geometry.window import ceil_div, next_power_of_two
from voxkern.kernels.conv.config import BiasGradientConfig
from voxkern.kernels.coords.radius import radius_gradient
from voxkern.kernels.coords.zones import (
    Extent,
    Zones,
    affine_coordinates,
    decode_layer,
    encode_layer,
    extent_of,
    from_centre,
    zone_box,
    zoning_of,
)
from voxkern.kernels.indexing import Spatial, decode, encode, index_dtype, split_rows
from voxkern.kernels.split_sum import new_partials, sum_partials
from voxkern.kernels.strided import Access, Strided, access_of, aligned, load_tile, strided
from voxkern.kernels.tiling import Blocks, new_accumulator, program_number, take_block
from voxkern.runtime.plan import Plan

_BLOCK_ROWS = 128
_BLOCK_FILTERS = 16
_MAX_BLOCK_TAPS = 128
_MIN_SPLIT_ROWS = 1024  # Each split ends in a reduction across the threads.


@triton.jit
def _moments(
    dy: Strided,
    sample: tl.tensor,
    f: tl.tensor,
    box: tl.tuple,
    span: tl.tuple,
    layer: Zones,
    ZONING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Return the sum of dy over a span of a zone's rows, and of dy times each position, as [filters, 1]."""
    RANK: tl.constexpr = ZONING.rank
    corner, size = box
    start, end = span
    sample_step, channel_step, t_step, h_step, w_step = decode(dy.strides, f.dtype)
    sample_dy = dy.data + sample * aligned(sample_step, dy.access)
    plain = new_accumulator(dy.data, BLOCK.k, f.shape[0])
    weighted = [plain] * RANK
    for first in range(start, end, BLOCK.k):
        row = (tl.cast(first, f.dtype) + tl.arange(0, BLOCK.k))[:, None]
        within = split_rows(row, *size)
        at = Spatial(corner.t + within.t, corner.h + within.h, corner.w + within.w)
        offset = (f if dy.access.vector > 1 else f * channel_step)[None, :] + at.t * aligned(
            t_step, dy.access
        )
        offset = offset + at.h * aligned(h_step, dy.access) + at.w * aligned(w_step, dy.access)
        mask = (row < end) & (f < ZONING.filters)[None, :]
        tile = load_tile(sample_dy, offset, mask, dy.access).to(plain.dtype)
        plain += tile
        distances = [from_centre(at[i], layer, i).to(tile.dtype) for i in tl.tuple(range(3 - RANK, 3))]
        weighted = [weighted[j] + tile * distances[j] for j in tl.tuple(range(RANK))]
    return tl.sum(plain, 0)[:, None], [tl.sum(acc, 0)[:, None] for acc in weighted]


@triton.jit
def coordinate_gradient_kernel(
    dy: Strided,
    extent: Extent,
    partials: tl.tensor,
    layer: Zones,
    work: tl.tuple,
    ZONING: tl.constexpr,
    MIN_SPLIT_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    first_program: tl.tensor | None,
) -> None:
    """Sum M filters by N taps over this program's split of each zone, K rows at a time."""
    RANK: tl.constexpr = ZONING.rank
    COLUMNS: tl.constexpr = RANK * ZONING.length + 1
    layer = decode_layer(layer, BLOCK.index)
    batch, teams, splits = decode(work, BLOCK.index)  # A team of `splits` programs takes a sample at a time.
    f, rest = take_block(program_number(first_program, BLOCK.index), ZONING.filters, BLOCK.m)
    tap, slot = take_block(rest, ZONING.length, BLOCK.n)
    tap = tap[None, :]

    d_bias = new_accumulator(dy.data, BLOCK.m, 1)
    d_weights = [new_accumulator(dy.data, BLOCK.m, BLOCK.n)] * RANK
    for index in range(layer.counts.t * layer.counts.h * layer.counts.w):
        zone = tl.cast(index, BLOCK.index)
        corner, size = zone_box(zone, layer, ZONING)
        rows = size.t * size.h * size.w
        length = tl.maximum(tl.cdiv(rows, splits * BLOCK.k) * BLOCK.k, MIN_SPLIT_ROWS)
        # Small zones have few splits, so each zone starts at another program.
        first = (slot + zone * (splits // 8 + 1)) % splits * length
        span = (first, tl.minimum(first + length, rows))
        for number in range(slot // splits, tl.where(first < rows, batch, 0), teams):
            sample = tl.cast(number, BLOCK.index)
            plain, weighted = _moments(dy, sample, f, (corner, size), span, layer, ZONING, BLOCK)
            constants, slopes = affine_coordinates(tap, corner, extent, sample, layer, ZONING, d_bias.dtype)
            d_bias += plain
            terms = [constants[i] * plain + slopes[i] * weighted[i] for i in tl.tuple(range(RANK))]
            d_weights = [d_weights[i] + terms[i] for i in tl.tuple(range(RANK))]

    partials += (slot * ZONING.filters + f[:, None]) * COLUMNS
    is_filter = (f < ZONING.filters)[:, None]
    for j in tl.static_range(RANK):
        tl.store(partials + (j * ZONING.length + tap), d_weights[j], is_filter & (tap < ZONING.length))
    tl.store(partials + (COLUMNS - 1), d_bias, is_filter & (rest % tl.cdiv(ZONING.length, BLOCK.n) == 0))


def coordinate_gradient(
    plan: Plan,
    dy: torch.Tensor,
    extent: torch.Tensor | None,
    result: torch.Tensor,
    geometry: ConvGeometry,
    coords: Coords,
    config: BiasGradientConfig,
) -> None:
    """Fill the contiguous `result`: for each filter, its coordinate channels' taps, then its bias."""
    filters, linear_taps = len(result), coords.rank * geometry.taps
    linear = plan.empty(filters, 1, linear_taps + 1, dtype=result.dtype) if coords.radius else result[:, None]
    block_taps = min(next_power_of_two(geometry.taps), _MAX_BLOCK_TAPS)
    tiles = ceil_div(filters, _BLOCK_FILTERS) * ceil_div(geometry.taps, block_taps)
    max_splits = ceil_div(dy[0, 0].numel(), _MIN_SPLIT_ROWS)
    partials = new_partials(plan, linear, min(ceil_div(config.programs, tiles), geometry.batch * max_splits))
    teams = min(geometry.batch, len(partials))
    splits = len(partials) // teams
    partials = partials[: teams * splits]
    access = access_of(dy)
    index = index_dtype(dy, partials, counts=[4 * axis.padded_size for axis in geometry.axes])
    plan.launch(
        coordinate_gradient_kernel,
        tiles * len(partials),
        strided(dy, access if access.channels_inner else Access(False, 1)),  # A zone's rows are unaligned.
        extent_of(extent),
        partials,
        encode_layer(geometry),
        encode((geometry.batch, teams, splits)),
        ZONING=zoning_of(geometry, coords),
        MIN_SPLIT_ROWS=_MIN_SPLIT_ROWS,
        BLOCK=Blocks(index, _BLOCK_FILTERS, block_taps, _BLOCK_ROWS),
    )
    sum_partials(plan, partials, linear)
    if coords.radius:
        d_radius = plan.copy(radius_gradient(plan, dy, extent, geometry, coords), result.dtype)
        plan.call(torch.cat, [linear[:, 0, :-1], d_radius, linear[:, 0, -1:]], 1, returns=result)
