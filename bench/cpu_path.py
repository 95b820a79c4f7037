"""The CPU path beside torch: `python -m bench.cpu_path rows`, `slow-cases`, `scaling` or `sweep`."""

import argparse
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from random import Random
from statistics import median
from typing import Any

import torch

from bench import test_norm, test_pool
from bench.alternating import best_seconds
from bench.machine import Cpu
from bench.random_layers import Row, draw
from bench.test_conv import reduced
from voxkern.workloads import catalogue
from voxkern.workloads.catalogue import Workload
from voxkern.workloads.conv import LAYOUTS, ConvLayer, all_passes
from voxkern.workloads.interpolate import InterpolationLayer
from voxkern.workloads.norm import NormLayer
from voxkern.workloads.pool import PoolLayer
from voxkern.workloads.simnets import PatchLayer

_CUBE = (32, 32, 32)
_SLOW_CASES = [
    Workload("float32, one sample, 16 channels", "", ConvLayer((1, 16, *_CUBE), 16), torch.float32),
    Workload("bfloat16, 32 channels", "", ConvLayer((1, 32, *_CUBE), 32), torch.bfloat16),
    Workload("depthwise float64, 32 channels", "", ConvLayer((1, 32, *_CUBE), 32, groups=32), torch.float64),
]
_FEW_TO_MANY = Row(
    ConvLayer((1, 2, 33, 33, 33), 729, (2, 2, 2), padding=((0, 0),) * 3), torch.float32, False, (1, 2)
)
_FLOOR = 0.8  # of torch's speed
_FULL_SIZE = 0.02  # seconds of torch's, beside which the host's fixed cost is small


def _steps(workload: Workload[Any], layout: str) -> list[Callable[[], object]]:
    """torch's, then voxkern's."""
    layer = workload.layer
    if isinstance(layer, ConvLayer):
        operands = [one.normal_() for one in layer.new_operands(workload.dtype, LAYOUTS[layout], "cpu")]
    else:
        operands = layer.random_operands(workload.dtype, layout, torch.Generator().manual_seed(0))
    return [
        functools.partial(all_passes, op, operands)
        if workload.train
        else functools.partial(op, *operands[:-1])
        for op in (layer.in_torch, layer.in_voxkern)
    ]


def _compare(workload: Workload[Any], layout: str) -> None:
    steps = _steps(workload, layout)
    theirs, ours = best_seconds(*steps, rounds=10)
    if ours > 1.05 * theirs:  # a few rounds cannot tell a small loss from a busy spell
        theirs, ours = best_seconds(*steps, rounds=100)
    print(
        f"{workload.name}, {layout}: torch {1e3 * theirs:.1f} ms, ours {1e3 * ours:.1f}, {theirs / ours:.2f}x"
    )


def rows(*names: str) -> None:
    for workload in catalogue.select(catalogue.built_in(), names or ["all"]):
        if isinstance(workload.layer, ConvLayer):
            small: Any = reduced(workload)  # type: ignore[arg-type]
        elif isinstance(workload.layer, InterpolationLayer):
            small = test_pool.reduced(workload)  # type: ignore[arg-type]
        elif isinstance(workload.layer, NormLayer):  # these are quick enough at nearly their own size
            small = test_norm.reduced(workload, 2**25)  # type: ignore[arg-type]
        else:
            continue
        for layout in LAYOUTS:
            _compare(small, layout)


def slow_cases() -> None:
    for workload in _SLOW_CASES:
        for train in False, True:
            name = f"{workload.name}, {'forward and backward' if train else 'forward'}"
            _compare(dataclasses.replace(workload, name=name, train=train), "contiguous")


def scaling() -> None:
    """One row of each op, at a small size and with ten times the batch."""
    names = [
        "r3d-64",
        "nnunet-up",
        "x3d-54",
        "wan-96",
        "coord-32",
        "max-pool",
        "avg-pool",
        "mex-3x3",
        "similarity-l2",
    ]
    for workload in catalogue.select(catalogue.built_in(), names):
        layer: Any = workload.layer
        if isinstance(layer, PoolLayer):
            layer = dataclasses.replace(layer, input=(1, 32, 8, 32, 32))
        else:
            layer = layer.with_output(1, (16, 16) if isinstance(layer, PatchLayer) else (8, 16, 16))
        sized = (dataclasses.replace(layer, input=(batch, *layer.input[1:])) for batch in (4, 40))
        steps = [
            _steps(dataclasses.replace(workload, layer=one, dtype=torch.float32), "contiguous")[1]
            for one in sized
        ]
        seconds, peaks = best_seconds(*steps, rounds=3), [Cpu().peak_bytes(step) for step in steps]
        print(
            f"{workload.name}: {seconds[1] / seconds[0]:.1f}x the time, {peaks[1] / peaks[0]:.1f}x the memory"
        )


def _growing_times(row: Row) -> tuple[Row, list[list[float]]]:
    """The row at full size, and torch's and our seconds at each size up to that."""
    times = []
    while True:
        theirs, ours = best_seconds(*row.steps(), rounds=2)
        if theirs >= _FULL_SIZE and theirs < 0.9 * ours:  # with new operands, since addresses matter too
            theirs, ours = best_seconds(*row.steps(), rounds=15)
        times.append([theirs, ours])
        if theirs >= _FULL_SIZE:
            return row, times
        row = row.grown()


def sweep(count: int = 300) -> None:
    """Fails if a layer is below the floor at full size. Smaller sizes are only reported."""
    times, slow = [], 0
    for row in _FEW_TO_MANY, *(draw(Random(seed)) for seed in range(count - 1)):
        full, found = _growing_times(row)
        times += found
        theirs, ours = found[-1]
        slow += theirs < _FLOOR * ours
        if theirs < _FLOOR * ours or row is _FEW_TO_MANY:
            print(f"{theirs / ours:.2f}x of torch's {1e3 * theirs:.0f} ms: {full}", flush=True)
    print(f"| torch's time, ms | Timings | Median speed | Lowest | Below {_FLOOR}x | Median added time, ms |")
    for low, high in itertools.pairwise([0, 0.001, 0.005, _FULL_SIZE, math.inf]):
        if band := [(theirs / ours, ours - theirs) for theirs, ours in times if low <= theirs < high]:
            speeds, added = zip(*band, strict=True)
            below = sum(speed < _FLOOR for speed in speeds)
            span = f"{1e3 * low:g} " + ("or more" if high == math.inf else f"to {1e3 * high:g}")
            print(
                f"| {span} | {len(band)} | {median(speeds):.2f}x | {min(speeds):.2f}x | {below}"
                f" | {1e3 * median(added):.2f} |"
            )
    if slow:
        raise SystemExit(f"{slow} of {count} layers are below {_FLOOR}x at full size")


if __name__ == "__main__":
    parts: dict[str, Any] = {"rows": rows, "slow-cases": slow_cases, "scaling": scaling, "sweep": sweep}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=list(parts))
    parser.add_argument("names", nargs="*", help="for rows: workloads or groups")
    options = parser.parse_args()
    parts[options.part](*options.names if options.part == "rows" else ())
