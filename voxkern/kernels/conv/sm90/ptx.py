"""The Hopper instructions that Gluon cannot express, as inline PTX. No other module of this folder has any.

Gluon's own wgmma needs N to be a power of two, where a diagonal sum needs 96 or 144. Its views of shared
memory cannot start at an arbitrary row, where a tap is such a shift. So these kernels address shared memory
themselves, in bytes, and a value here is a tensor with one element for each thread: one register.

An accumulator is a tuple of N / 2 such registers. A warp holds 16 of its 64 rows, and in register i a lane
holds row `lane // 4 + 8 * (i // 2 % 2)` and column `8 * (i // 4) + 2 * (lane % 4) + i % 2`.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def thread_index() -> tl.tensor:
    return gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def warp_group() -> tl.tensor:
    """Return the thread's warp group, 0 or 1.

    The shuffle shows ptxas that a warp's lanes agree, so what depends on this can use uniform registers.
    """
    TEXT: tl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    return gl.inline_asm_elementwise(TEXT, "=r,r", [thread_index() // 128], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _execute(TEXT: tl.constexpr) -> None:
    # The result is unused, but Triton requires one.
    gl.inline_asm_elementwise(TEXT, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def opaque(value: tl.tensor) -> tl.tensor:
    """Return the same int32. LLVM cannot hoist what depends on it out of a loop, where it would spill."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, is_pure=False, pack=1)


@gluon.jit
def allocate_shared(BYTES: tl.constexpr) -> tl.tuple:
    """Return the kernel's only buffer in shared memory, and its address, which is a multiple of 1,024."""
    KILOBYTES: tl.constexpr = (BYTES + 1023) // 1024 + 1
    buffer = gl.allocate_shared_memory(gl.int32, [KILOBYTES, 256], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return buffer, gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, True, 1)


@gluon.jit
def keep_alive(buffer: gl.shared_memory_descriptor) -> None:
    """Call this last. Triton drops a buffer that only PTX uses, so this writes to its spare kilobyte."""
    buffer.index(buffer.shape[0] - 1).store(thread_index())


@gluon.jit
def barrier() -> None:
    _execute("bar.sync 0;")


@gluon.jit
def warp_group_barrier() -> None:
    gl.inline_asm_elementwise("bar.sync $1, 128;", "=r,r", [thread_index() // 128 + 1], gl.int32, False, 1)


@gluon.jit
def sleep(nanoseconds: tl.tensor) -> None:
    gl.inline_asm_elementwise(
        "nanosleep.u32 $1; bar.warp.sync -1;", "=r,r", [nanoseconds], gl.int32, False, 1
    )


@gluon.constexpr_function
def _copy_text(offset: int) -> str:
    return f"selp.b32 $0, 16, 0, $3; @$4 cp.async.cg.shared.global [$1+{offset}], [$2], 16, $0;"


@gluon.jit
def async_copy(
    target: tl.tensor, OFFSET: tl.constexpr, source: tl.tensor, is_data: tl.tensor, mask: tl.tensor
) -> None:
    """Where `mask` holds, start to copy 16 bytes to shared memory: those at `source`, or else zeros."""
    operands = target, source, is_data, mask
    gl.inline_asm_elementwise(_copy_text(OFFSET), "=&r,r,l,b,b", operands, gl.int32, False, 1)


@gluon.jit
def wait_for_copies() -> None:
    _execute("cp.async.commit_group; cp.async.wait_group 0;")


@gluon.jit
def fence_async_proxy() -> None:
    """Let wgmma see this thread's finished copies, after the next barrier. ldmatrix needs no such fence."""
    _execute("fence.proxy.async.shared::cta;")


@gluon.constexpr_function
def _ldmatrix_text(offset: int, transposed: bool) -> str:
    return f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0,$1,$2,$3}}, [$4+{offset}];"


@gluon.jit
def ldmatrix(address: tl.tensor, OFFSET: tl.constexpr, TRANSPOSED: tl.constexpr = False) -> tl.tuple:
    """Load a fragment: a warp's 16 x 16 share of wgmma's A. Each lane points at 16 bytes of it."""
    TEXT: tl.constexpr = _ldmatrix_text(OFFSET, TRANSPOSED)
    return gl.inline_asm_elementwise(TEXT, "=r,=r,=r,=r,r", [address], _repeat(gl.int32, 4), False, 1)


@gluon.jit
def descriptor(address: tl.tensor, SWIZZLE: tl.constexpr) -> tl.tensor:
    """Return the descriptor of a B operand whose rows are SWIZZLE bytes, 32 or 64, and follow each other.

    If B is transposed its rows are K, and each 16 of them are followed by those of the next columns.
    """
    MODE: tl.constexpr = 3 if SWIZZLE == 32 else 2
    LEADING_BYTES: tl.constexpr = 16 * SWIZZLE
    STRIDE_BYTES: tl.constexpr = 8 * SWIZZLE
    FIELDS: tl.constexpr = MODE << 62 | STRIDE_BYTES // 16 << 32 | LEADING_BYTES // 16 << 16
    return (address >> 4 & 0x3FFF).to(gl.uint64) + FIELDS


@gluon.constexpr_function
def _repeat(dtype: tl.dtype, count: int) -> tuple[tl.dtype, ...]:
    return (dtype,) * count


@gluon.constexpr_function
def _in_place(count: int, others: str = "") -> str:
    """Return the constraints of `count` floats that are both results and operands, and of other operands."""
    return ",".join(["=f"] * count + [str(i) for i in range(count)]) + others


@gluon.constexpr_function
def _wgmma_text(count: int, dtype: tl.dtype, transposed: bool) -> str:
    name = "bf16" if dtype == tl.bfloat16 else "f16"
    acc, a = (",".join(f"${i}" for i in span) for span in (range(count), range(2 * count, 2 * count + 4)))
    operands = f"{{{acc}}}, {{{a}}}, ${2 * count + 4}, 1, 1, 1, {transposed:d}"
    return f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{name}.{name} {operands};"


@gluon.jit
def wgmma(
    acc: tl.tuple,
    a: tl.tuple,
    b: tl.tensor,
    B_OFFSET: tl.constexpr,
    DTYPE: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tuple:
    """Start acc += a @ B, where B is B_OFFSET bytes past descriptor `b`. Only `drain` makes acc readable."""
    COUNT: tl.constexpr = len(acc)
    TEXT: tl.constexpr = _wgmma_text(COUNT, DTYPE, TRANSPOSED)
    CONSTRAINTS: tl.constexpr = _in_place(COUNT, ",r,r,r,r,l")
    operands = acc + a + (b + B_OFFSET // 16,)
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, operands, _repeat(gl.float32, COUNT), False, 1)


@gluon.jit
def wgmma_fence() -> None:
    _execute("wgmma.fence.sync.aligned;")


@gluon.jit
def wgmma_commit() -> None:
    _execute("wgmma.commit_group.sync.aligned;")


@gluon.jit
def wgmma_wait(PENDING: tl.constexpr) -> None:
    """Wait until at most PENDING committed batches, 0 or 1, are in flight."""
    _execute("wgmma.wait_group.sync.aligned 1;" if PENDING else "wgmma.wait_group.sync.aligned 0;")


@gluon.jit
def _pin(acc: tl.tuple) -> tl.tuple:
    return gl.inline_asm_elementwise("", _in_place(len(acc)), acc, _repeat(gl.float32, len(acc)), False, 1)


@gluon.jit
def pin(accs: tl.tuple) -> tl.tuple:
    """Emit nothing, but keep the compiler from moving arithmetic on the accumulators past this point."""
    return [_pin(acc) for acc in accs]


@gluon.jit
def zeros(COUNT: tl.constexpr) -> tl.tuple:
    return (gl.zeros_like(thread_index()).to(gl.float32),) * COUNT


@gluon.jit
def new_accumulators(COUNT: tl.constexpr, N: tl.constexpr) -> tl.tuple:
    return pin((zeros(N // 2),) * COUNT)


@gluon.jit
def drain(accs: tl.tuple) -> tl.tuple:
    wgmma_wait(0)
    return pin(accs)
