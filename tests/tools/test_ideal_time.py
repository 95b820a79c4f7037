"""The work that a pass must do, and the time that an H100's data sheet gives for it."""

import pytest

from voxkern.testing import _GPUS
from voxkern.testing._ideal_time import ideal_us
from voxkern.tuning.interface import Work
from voxkern.workloads import catalogue

H100 = _GPUS["sm_90"]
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


@pytest.mark.parametrize(
    ("work", "us"),
    [
        (Work(3_350_000), 1),
        (Work(3_350_000, 2 * 989_400_000, "half"), 2),
        (Work(3 * 3_350_000, 2 * 989_400_000, "half"), 3),
        (Work(0, 989_400_000, "tf32"), 2),
        (Work(0, 989_400_000, "tf32x3"), 6),
        (Work(0, 989_400_000, "fma"), 16),
    ],
)
def test_the_ideal_time_is_the_longer_of_the_flops_and_the_bytes(work, us):
    assert ideal_us(work) == pytest.approx(us, rel=1e-3)


def test_every_pass_of_every_workload_has_an_ideal_time():
    for workload in catalogue.built_in():
        for pass_ in workload.passes("contiguous", H100):
            assert ideal_us(pass_.useful_work()) > 0, (workload.name, pass_.name)
