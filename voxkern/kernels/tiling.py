"""How a kernel's work is cut into tiles, and which tile a program takes."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from voxkern.geometry.window import ceil_div, next_power_of_two
from voxkern.kernels.constant import Constant


class Blocks(Constant):
    """Block sizes: an output tile is m by n, and each main-loop step covers k."""

    index: tl.dtype  # the dtype of offsets, from `index_dtype`
    m: int
    n: int
    k: int = 1
    precision: str = "ieee"  # the `input_precision` of tl.dot


def count_tiles(rows: int, columns: int, block: Blocks) -> int:
    return ceil_div(rows, block.m) * ceil_div(columns, block.n)


def blocks_for(index: tl.dtype, elements: int, columns: int, max_columns: int) -> Blocks:
    """Return a tile of `elements` elements, no wider than `max_columns` or than `columns` needs."""
    width = min(next_power_of_two(columns), max_columns)
    return Blocks(index, elements // width, width)


@triton.jit
def program_number(first_program: tl.tensor | None, INDEX: tl.constexpr) -> tl.tensor:
    """Return the global program id. A huge grid is launched in parts, each from its `first_program`."""
    program = tl.program_id(0).to(INDEX)
    if first_program is not None:
        program += first_program
    return program


@triton.jit
def take_block(program: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Take one axis off a 1D program id. Return its block of the `count` indices, and the remaining id."""
    blocks = (count + BLOCK - 1) // BLOCK
    return program % blocks * BLOCK + tl.arange(0, BLOCK), program // blocks


@triton.jit
def program_tile(first_program: tl.tensor | None, columns: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Return the row and column indices of this program's tile of a matrix."""
    column, row_tile = take_block(program_number(first_program, BLOCK.index), columns, BLOCK.n)
    return row_tile * BLOCK.m + tl.arange(0, BLOCK.m), column


@triton.jit
def new_accumulator(operand: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.zeros((ROWS, COLUMNS), tl.float64 if operand.dtype.element_ty == tl.float64 else tl.float32)


@triton.jit
def wait_for_wgmma() -> None:
    """Wait for outstanding wgmmas. Call this first in each step of a loop whose A operands are in registers.

    Triton leaves a step's last dots in flight, and lets the next step overwrite the registers that they read
    (triton-lang/triton#9433). Waiting here, and not after those dots, lets them overlap the step's copies.
    """
    if cuda_capability_geq(9) and not cuda_capability_geq(10):
        # The result is unused, but Triton requires one.
        tl.inline_asm_elementwise(
            "wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, is_pure=False, pack=1
        )
