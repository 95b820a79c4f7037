"""One step of the narrow and wide kernels: nine taps of a halo tile, with the next step's copies between."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from voxkern.kernels.conv.sm90 import ptx
from voxkern.kernels.conv.sm90.filters import copy_filters
from voxkern.kernels.conv.sm90.halo import Fetch, copy_halo, offset_in_row


@gluon.jit
def step(
    accs: tl.tuple,
    halo: tl.tensor,
    filters: tl.tensor,
    next_halo: Fetch,
    next_filters: tl.tuple | None,
    VOLUME: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Multiply a halo tile by a chunk of filters, both in shared memory. The last batch stays in flight.

    `next_filters` is the (target, source, mask) of a copy, or None if the filters are resident.
    """
    BATCHES: tl.constexpr = len(TILE.batches)
    PIECES: tl.constexpr = BATCHES // 2  # The copies follow the early batches, so that they land in time.
    # If LLVM hoisted the taps' descriptors out of the loop, each would hold two registers, and spill.
    b = ptx.descriptor(ptx.opaque(filters), 32)
    for i in gl.static_range(BATCHES):
        accs = _start_batch(accs, halo, b, next_halo.data.dtype.element_ty, TILE.batches[i], TILE)
        if i < PIECES:
            copy_halo(next_halo, VOLUME, TILE.halo, i, PIECES)
            if next_filters is not None:
                copy_filters(*next_filters, TILE.filter_bytes, i, PIECES)
        # This frees the fragments of the batch before, while the tensor cores run this one.
        ptx.wgmma_wait(1)
    return accs


@gluon.jit
def _start_batch(
    accs: tl.tuple,
    halo: tl.tensor,
    b: tl.tensor,
    DTYPE: tl.constexpr,
    BATCH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    HALO: tl.constexpr = TILE.halo
    warp, lane = ptx.thread_index() // 32 % 4, ptx.thread_index() % 32
    halo += warp * (TILE.rows * HALO.row_bytes)
    halo += offset_in_row(lane % 16 + BATCH.shift, lane // 16 + 2 * BATCH.k, HALO)
    fragments: tl.tuple = ()
    for i in gl.static_range(gl.constexpr(BATCH.rows)):
        fragments += (ptx.ldmatrix(halo, (BATCH.first_row + i) * HALO.row_bytes),)
    ptx.wgmma_fence()
    for i in gl.static_range(len(BATCH.products)):
        accs = _start_product(accs, fragments, b, DTYPE, BATCH.products[i])
    ptx.wgmma_commit()
    return accs


@gluon.jit
def _start_product(
    accs: tl.tuple, fragments: tl.tuple, b: tl.tensor, DTYPE: tl.constexpr, PRODUCT: tl.constexpr
) -> tl.tuple:
    acc = ptx.wgmma(accs[PRODUCT.acc], fragments[PRODUCT.fragment], b, PRODUCT.filter_offset, DTYPE)
    return accs[: PRODUCT.acc] + (acc,) + accs[PRODUCT.acc + 1 :]
