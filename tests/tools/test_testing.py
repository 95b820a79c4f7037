"""`interpret` and `compile_for` catch planted faults, and compute as a GPU does."""

import contextlib
import threading

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler import CompilationError, CompiledKernel
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from voxkern.testing import compile_for, interpret
from voxkern.testing._machine_code import main_loop, ptxas_report

pytestmark = pytest.mark.versions


@triton.jit
def copy(source, target, read_at, read_step, write_at, write_step):
    lane, program = tl.arange(0, 8), tl.program_id(0)
    tl.store(
        target + write_at + program * write_step + lane,
        tl.load(source + read_at + program * read_step + lane),
    )


@triton.jit
def apply(x, y, result, OPERATION: tl.constexpr):
    lane = tl.arange(0, 64)
    tl.store(result + lane, OPERATION(tl.load(x + lane), tl.load(y + lane)))


@triton.jit
def matmul(a, b, result, steps, N: tl.constexpr, PRECISION: tl.constexpr):
    tile = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    total = tl.zeros((N, N), tl.float32)
    for step in range(steps):
        offset = step * N * N + tile
        total = tl.dot(tl.load(a + offset), tl.load(b + offset), total, input_precision=PRECISION)
    tl.store(result + tile, total)


@triton.jit
def copy_element(source, target, offset):
    tl.store(target, tl.load(source + offset))


def test_a_sound_kernel_runs():
    source, target = torch.randn(16), torch.empty(16)
    with interpret():
        copy[(2,)](source, target, 0, 8, 0, 8)
    assert torch.equal(source, target)


@pytest.mark.parametrize(
    ("read_at", "write_at", "message"),
    [
        (1, 0, "load.*offset 16 of `source`"),
        (-1, 0, "load.*offset -1"),
        (0, 1, "store.*`target`"),
        (2**50, 0, "load"),
    ],
)
def test_out_of_bounds_access_is_caught(read_at, write_at, message):
    # The neighbours are in the same storage, and one of them is the other argument.
    _, source, target, after = torch.zeros(64).split(16)
    with interpret(), pytest.raises(IndexError, match=f"out-of-bounds {message}"):
        copy[(2,)](source, target, read_at, 8, write_at, 8)
    assert not after.any()


def test_the_gaps_of_a_strided_view_are_out_of_bounds():
    with interpret(), pytest.raises(IndexError, match="offset 6 of `source`"):
        copy[(1,)](torch.zeros(4, 8)[:, :6], torch.zeros(8), 0, 0, 0, 0)


@pytest.mark.parametrize("strides", [(3, 2, 0), (7, 5, 3), (5, 4, 4), (2, 3, 20), (1, 1, 1), (30, 8, 2)])
def test_exactly_a_views_elements_are_in_bounds_even_if_its_axes_interleave(strides):
    view = torch.arange(128.0).as_strided((3, 4, 3), strides)
    loaded, target = set(), torch.empty(1)
    for offset in range(-2, 100):
        with interpret(), contextlib.suppress(IndexError):
            copy_element[(1,)](view, target, offset)
            loaded.add(target.item())
    assert loaded == set(view.flatten().tolist())


@pytest.mark.parametrize(
    ("offsets", "message"),
    [((32, 8, 0, 7), "store.*store"), ((16, -16, 0, 8), "load.*store"), ((8, 16, 0, 8), "store.*load")],
)
def test_a_race_is_caught(offsets, message):
    data = torch.zeros(64)
    with interpret(), pytest.raises(RuntimeError, match=f"race in program .1, 0, 0. of copy: its {message}"):
        copy[(2,)](data, data, *offsets)


def test_shared_reads_updates_in_place_and_later_launches_are_no_race():
    data = torch.arange(32.0)
    with interpret():
        copy[(2,)](data, data, 0, 8, 0, 8)
        copy[(2,)](data, data, 0, 0, 16, 8)
    assert torch.equal(data[16:], data[:8].repeat(2))


@triton.jit
def count(total, READ: tl.constexpr):
    tl.atomic_add(total, 1)
    if READ:
        tl.load(total)


def test_atomics_race_only_with_plain_accesses():
    total = torch.zeros(1, dtype=torch.int32)
    with interpret():
        count[(5,)](total, False)
        assert total == 5
        with pytest.raises(RuntimeError, match="race"):
            count[(2,)](total, True)


@triton.jit
def masked_copy(source, target):
    lane = tl.arange(0, 8)
    tl.store(target + lane, tl.load(source + lane, lane < 5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int32])
def test_a_masked_load_without_other_is_poisoned(dtype):
    target = torch.zeros(8, dtype=dtype)
    with interpret():
        masked_copy[(1,)](torch.ones(5, dtype=dtype), target)
    poison = float("nan") if dtype.is_floating_point else 2**31 - 1
    torch.testing.assert_close(target, torch.tensor([1] * 5 + [poison] * 3, dtype=dtype), equal_nan=True)


@pytest.mark.parametrize(("precision", "expected"), [("tf32", 1 + 2**-10), ("ieee", 1 + 2**-10 + 3 * 2**-12)])
def test_a_tf32_dot_drops_the_low_bits(precision, expected):
    result = torch.empty(16, 16)
    with interpret():
        matmul[(1,)](torch.full((16, 16), 1 + 2**-10 + 3 * 2**-12), torch.eye(16), result, 1, 16, precision)
    assert (result == expected).all()


def test_a_bfloat16_dot():
    (a, b), result = torch.randn(2, 3, 16, 16).bfloat16(), torch.empty(16, 16)
    with interpret():
        matmul[(1,)](a, b, result, 3, 16, "ieee")
    torch.testing.assert_close(result, (a.float() @ b.float()).sum(0))


@triton.jit
def multiply_or_subtract(x, y):
    return tl.where(x < y, x * y, x - 1.5)


@triton.jit
def add_total(x, y):
    return x + y.sum(0)


@triton.jit
def exp2(x, y):
    return tl.exp2(x)


@triton.jit
def maximum(x, y):
    return tl.maximum(x, y)


def applied(operation, x, y, dtype=None):
    result = torch.empty(64, dtype=dtype or x.dtype)
    with interpret():
        apply[(1,)](x, y, result, operation)
    return result


def test_bfloat16_arithmetic_rounds_to_nearest_even():
    x, y = torch.randn(2, 64).bfloat16()
    assert torch.equal(applied(multiply_or_subtract, x, y), torch.where(x < y, x * y, x - 1.5))
    assert torch.equal(applied(add_total, x, torch.ones_like(y)), x + 64)
    ties = 1 + torch.arange(64) * 2.0**-8
    assert torch.equal(applied(maximum, ties, ties, torch.bfloat16), ties.bfloat16())


def test_exp2_flushes_denormals():
    x = torch.arange(-160.0, -96.0)
    assert torch.equal(applied(exp2, x, x), torch.where(x < -126, 0, x.exp2()))


def test_maximum_ignores_nan():
    assert (applied(maximum, torch.full((64,), float("nan")), torch.ones(64)) == 1).all()


@triton.jit
def store_scalars(result, flag, fraction, large):
    tl.store(result, flag.to(tl.float64))
    tl.store(result + 1, fraction.to(tl.float64))
    tl.store(result + 2, (large * 4).to(tl.float64))


def test_scalar_arguments_have_the_types_of_a_real_launch():
    result = torch.empty(3, dtype=torch.float64)
    with interpret():
        store_scalars[(1,)](result, True, 0.1, 2**31)
    assert result.tolist() == [1, torch.tensor(0.1).item(), 2**33]


def test_compile_for_lists_each_launch_and_runs_none():
    target = torch.zeros(8)
    with compile_for("sm_86") as kernels:
        for _ in range(2):
            copy[(1,)](torch.ones(8), target, 0, 0, 0, 0)
    assert [(type(kernel), kernel.name, kernel.metadata.target.arch) for kernel in kernels] == [
        (CompiledKernel, "copy", 86)
    ] * 2
    assert not target.any()


def test_compile_for_enforces_shared_memory():
    a = torch.empty(128, 128, dtype=torch.float16)
    with compile_for("sm_90") as kernels:
        matmul[(1,)](a, a, a, 5, 128, "ieee", num_stages=3, num_warps=8)
    assert kernels[0].metadata.shared > 99 * 1024
    with compile_for("sm_86"), pytest.raises(OutOfResources, match="shared memory"):
        matmul[(1,)](a, a, a, 5, 128, "ieee", num_stages=3, num_warps=8)


@pytest.mark.parametrize(("arch", "grid"), [("sm_90", (1, 65536)), ("sm_90", (2**31,)), ("gfx942", (2**24,))])
def test_compile_for_enforces_grid_limits(arch, grid):
    with compile_for(arch), pytest.raises(OutOfResources, match="grid axis"):
        copy[grid](torch.ones(8), torch.ones(8), 0, 0, 0, 0)


def test_compile_for_refuses_what_only_the_interpreter_accepts():
    a = torch.zeros(2, 2, dtype=torch.float16)
    with interpret():
        matmul[(1,)](a, a, torch.empty(2, 2), 1, 2, "tf32x3")
    with compile_for("gfx942"), pytest.raises(CompilationError):
        matmul[(1,)](a, a, torch.empty(2, 2), 1, 2, "tf32x3")


def test_machine_code_readings_see_spills_and_serialised_wgmma():
    a = torch.empty(64, 64, dtype=torch.float16)
    with compile_for("sm_90") as kernels:
        matmul[(1,)](a, a, a, 5, 64, "ieee")
        matmul[(1,)](a, a, a, 5, 128, "ieee", maxnreg=104)  # too few registers for its accumulator
        copy[(1,)](a, a, 0, 0, 0, 0)
    sound, starved = map(ptxas_report, kernels[:2])
    assert (sound.spilled_bytes, sound.serialises_wgmma) == (0, False)
    assert starved.spilled_bytes > 0
    assert starved.serialises_wgmma
    assert main_loop(kernels[0])
    assert not main_loop(kernels[2])


def test_triton_is_restored_after_an_error():
    before = JITFunction.run, JITFunction.__call__, tl.load
    with pytest.raises(IndexError), interpret():
        copy[(1,)](torch.ones(1), torch.ones(8), 0, 0, 0, 0)
    assert (JITFunction.run, JITFunction.__call__, tl.load) == before
    with compile_for("sm_80") as kernels:
        apply[(1,)](torch.ones(64), torch.ones(64), torch.ones(64), add_total)
    assert len(kernels) == 1


def test_each_thread_has_its_own_mode():
    target = torch.zeros(8)

    def interpret_copy():
        with interpret():
            copy[(1,)](torch.ones(8), target, 0, 0, 0, 0)

    with compile_for("sm_90") as kernels:
        thread = threading.Thread(target=interpret_copy)
        thread.start()
        thread.join()
        copy[(1,)](torch.zeros(8), target, 0, 0, 0, 0)
    assert len(kernels) == 1
    assert target.all()


@pytest.mark.parametrize("tool", [interpret, compile_for])
def test_an_unknown_architecture_is_refused(tool):
    with pytest.raises(ValueError, match=r"arch must be one of .*sm_90.*'h100'"), tool("h100"):
        pass
