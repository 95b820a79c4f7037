"""The time bound, on kernels whose costs can be worked out by hand."""

import pytest
import torch
import triton
import triton.language as tl

from voxkern.testing._bound import H100, estimate, estimate_pass
from voxkern.testing._executed import executed
from voxkern.testing._machine_code import Listing
from voxkern.testing._trace import Loop
from voxkern.tuning.interface import Work
from voxkern.workloads import catalogue
from voxkern.workloads.bounds import bound

SMS, CLOCKS, DRAM, L2 = 132, 1830, 3.35e6, 9.9e6  # the last three in a microsecond


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def only_launch(run):
    (launch,) = estimate(run, Work(1)).launches
    return launch


@triton.jit
def copy_kernel(x, y, step, BLOCK: tl.constexpr):
    at = (tl.program_id(0) + tl.program_id(1) * tl.num_programs(0)) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at * step))


@triton.jit
def matmul_kernel(a, b, c, K, N: tl.constexpr):
    """A 128x128 tile, with K contiguous in both operands."""
    rows = tl.program_id(0) // (N // 128) * 128 + tl.arange(0, 128)[:, None]
    columns = tl.program_id(0) % (N // 128) * 128 + tl.arange(0, 128)[None, :]
    total = tl.zeros((128, 128), tl.float32)
    for k in range(0, K, 64):
        left = tl.load(a + rows * K + k + tl.arange(0, 64)[None, :])
        total = tl.dot(left, tl.load(b + columns * K + k + tl.arange(0, 64)[:, None]), total)
    tl.store(c + rows * N + columns, total.to(tl.float16))


@triton.jit
def _squared(tiles):
    results = ()
    for index in tl.static_range(len(tiles)):
        tile = tiles[index]
        for _ in tl.static_range(32):
            tile = tl.fma(tile, tile, tile)
        results += (tile,)
    return results


@triton.jit
def fma_kernel(x, outer, inner, LOOP: tl.constexpr):
    """1,024 FMAs a thread in each inner trip: 4 tiles of 8 entries, 32 times."""
    at, tiles = x + tl.arange(0, 1024), ()
    for index in tl.static_range(4):
        tiles += (tl.load(at + index * 1024),)
    for _ in range(outer):
        if LOOP == "while":
            left = inner
            while left > 0:
                tiles = _squared(tiles)
                left -= 1
        else:
            for _ in tl.range(0, 2 * inner, step=2, num_stages=1):
                tiles = _squared(tiles)
    tl.store(at, tiles[0] + tiles[1] + tiles[2] + tiles[3])


@triton.jit
def exp_kernel(x, trips, TRIPS: tl.constexpr):
    at = x + tl.arange(0, 512)
    tile = tl.load(at)
    for _ in range(trips if TRIPS is None else TRIPS):
        tile = tl.exp2(tile)
    tl.store(at, tile)


@pytest.mark.versions
def test_a_copy_moves_each_byte_once():
    count = 2**26
    x, y, size = empty(count), empty(count), 2 * 2 * count
    found = estimate(lambda: copy_kernel[lambda _: (256, 128)](x, y, 1, BLOCK=2048), Work(size))
    assert (found.ideal_us, found.bound_us, found.cautious_us) == pytest.approx([size / DRAM] * 3)
    assert (found.binding, found.ratio) == ("DRAM", pytest.approx(1))
    assert found.launches[0].resource_us["L2"] == pytest.approx(size / L2)
    assert found.launches[0].resource_us["tensor"] == 0


@pytest.mark.parametrize(("step", "bytes_an_entry"), [(4, 8), (64, 32)])
def test_a_strided_load_pays_for_whole_sectors(step, bytes_an_entry):
    count = 2**24
    launch = only_launch(lambda: copy_kernel[(count // 2048,)](empty(count * step), empty(count), step, 2048))
    assert launch.resource_us["DRAM"] == pytest.approx(count * (bytes_an_entry + 2) / DRAM)


def test_small_tensors_stay_in_l2_and_launches_add_up():
    x, y = empty(2**22), empty(2**22)
    found = estimate(lambda: [copy_kernel[(size,)](x, y, 1, 2048) for size in (2048, 0, 1024)], Work(1))
    assert [launch.resource_us["DRAM"] for launch in found.launches] == [0, 0]
    assert found.bound_us == pytest.approx(1.5 * 2**24 / L2)
    assert found.cautious_us == pytest.approx(1.5 * 2**24 / 5.5e6)


@pytest.mark.versions
def test_a_matrix_product():
    """Two tiles for each SM, of 512 trips: so many that they are sampled."""
    m, n, k, trips = 128 * 33, 128 * 8, 32768, 512
    a, b, c, flops = empty(m, k), empty(n, k), empty(m, n), 2 * m * n * k
    found = estimate(lambda: matmul_kernel[(2 * SMS,)](a, b, c, k, n, num_warps=8), Work(0, flops, "half"))
    (launch,) = found.launches
    assert found.ideal_us == pytest.approx(flops / 989.4e6, rel=1e-3)
    assert launch.resource_us["tensor"] == pytest.approx(found.ideal_us)
    assert (launch.dot_flops, launch.executed_flops) == pytest.approx((flops, flops))
    tile = 128 * 64 * 2  # bytes
    assert launch.resource_us["L2"] == pytest.approx(2 * SMS * (trips * 2 * tile + 2 * tile) / L2)
    assert launch.resource_us["DRAM"] == pytest.approx((a.nbytes + b.nbytes) / DRAM)
    # A trip writes both tiles. Each of two warp groups reads its half of the left one, and all of the right.
    assert launch.resource_us["shared"] == pytest.approx(2 * trips * 5 * tile / 128 / CLOCKS, rel=0.01)
    assert (found.binding, launch.resident) == ("L2", 2)
    assert "MISCOUNTED" not in str(found)


@pytest.mark.versions
@pytest.mark.parametrize("loop", ["range", "while"])
def test_nested_loops_over_a_tuple_issue_an_instruction_for_each_fma(loop):
    """Each of four schedulers has one warp, and the busiest SM two programs."""
    x = empty(4096, dtype=torch.float32)
    launch = only_launch(lambda: fma_kernel[(SMS + 1,)](x, 3, 2, loop))
    assert launch.binding == "issue"
    assert launch.bound_us == pytest.approx(2 * 3 * 2 * 1024 / CLOCKS, rel=0.03)


@pytest.mark.parametrize("constant", [None, 4096])
def test_an_exponential_takes_eight_clocks_however_its_loop_is_unrolled(constant):
    launch = only_launch(lambda: exp_kernel[(1,)](empty(512, dtype=torch.float32), 4096, constant))
    assert launch.bound_us == pytest.approx(4096 * 4 * 8 / CLOCKS, rel=0.01)


def test_an_inner_loop_is_not_counted_again_in_the_outer_one():
    code = ["MOV R0, R1", *["LDS.128 R0, [R1]"] * 10, *["IADD3 R0, R1"] * 19, "BRA", "BRA", "EXIT", "BRA"]
    places = [("", 0)] * 30 + [("inner", 2), ("outer", 1), ("", 0), ("", 0)]
    found = executed(
        Listing(code, places, {30: 11, 31: 1, 33: 33}), {("outer", 1): Loop(5), ("inner", 2): Loop(35)}
    )
    assert found["instructions"] == 1 + 5 * 11 + 35 * 20
    assert found["issue"] == 35 * 19 * 2  # integers go at half the rate
    assert found["shared"] == 5 * 10 * 32 * 16


@pytest.mark.parametrize(
    ("move", "step", "loads", "unrolling"),
    [
        ("0x4", 1, 4, 4),
        ("0x100", 64, 4, 4),
        ("-0x3", 1, 3, 3),
        ("0x4", 4, 4, 1),
        ("0x4", 1, 2, 1),
        ("0x3", 1, 3, 1),
    ],
)
def test_a_counter_that_was_scaled_to_an_offset_is_not_taken_for_unrolling(move, step, loads, unrolling):
    code = [*["LDG.E R0, [R1]"] * loads, *["FADD R0, R1"] * 12, f"VIADD R2, R2, {move}", "BRA", "EXIT"]
    listing = Listing(code, [("", 0)] * len(code), {len(code) - 2: 0})
    assert executed(listing, {("", 0): Loop(24, step)})["instructions"] == 24 / unrolling * (loads + 14)


CONV = {"input": [2, 8, 4, 4, 4], "out_channels": 16, "kernel": 2, "stride": 2}


@pytest.mark.parametrize(
    ("row", "index", "work"),
    [
        (CONV, 2, Work(2 * (1024 + 256 + 1024), 2 * 256 * 64, "half")),
        (CONV, 3, Work(2 * 256)),
        (CONV | {"dtype": "float32"}, 0, Work(4 * (1024 + 256 + 1024), 2 * 256 * 64, "fma")),
        (CONV | {"groups": 8}, 0, Work(2 * (1024 + 256 + 128), 2 * 256 * 8, "fma")),
        (CONV | {"op": "conv_transpose3d"}, 0, Work(2 * (1024 + 16384 + 1024), 2 * 16384 * 8, "half")),
        ({"op": "avg_pool3d", "input": [2, 8, 4, 4, 4], "kernel": 2}, 1, Work(2 * (1024 + 128))),
    ],
)
def test_useful_work(row, index, work):
    assert catalogue.from_row(row).passes("contiguous", H100)[index].useful_work() == work


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name", ["nnunet-up", "wan-out", "coord-stem", "max-pool", "mex-1x1", "similarity-l2"]
)
def test_every_pass_of_every_family_has_a_bound(name):
    (workload,) = catalogue.select(catalogue.built_in(), [name])
    for one in workload.passes("contiguous", H100):
        found = estimate_pass(one)
        assert 0 < found.ideal_us / 2 < found.bound_us <= found.cautious_us, one.name


@pytest.mark.sweep
def test_a_config_and_a_repack_change_the_bound():
    default = bound("nnunet-128", "forward")
    assert bound("nnunet-128", "forward", block_m=64).bound_us > default.bound_us
    assert len(bound("nnunet-128", "forward", layout="contiguous").launches) > len(default.launches)
