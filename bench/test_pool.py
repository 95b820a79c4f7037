"""Pooling and interpolation beside torch's, in the same memory format."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

from bench.machine import this_machine
from bench.recording import STOPWATCH, record, running
from voxkern.tuning.exactness import fill_exact, inexact_allowance, largest_error
from voxkern.workloads.catalogue import Workload
from voxkern.workloads.conv import all_passes
from voxkern.workloads.interpolate import ArgmaxLayer, InterpolationLayer
from voxkern.workloads.pool import PoolLayer

LAYER_TYPE: TypeAlias = PoolLayer | InterpolationLayer

_MOST_CPU_ELEMENTS = 2**22


def yardsticks(layer: LAYER_TYPE) -> list[str]:
    return []


@pytest.mark.benchmark(timer=STOPWATCH.read)
def test_pool(benchmark: BenchmarkFixture, workload: Workload[LAYER_TYPE], layout: str, variant: str) -> None:
    machine = this_machine()
    if machine.kind == "cpu":
        workload = reduced(workload)
    layer, generator = workload.layer, torch.Generator(machine.device).manual_seed(0)
    operands = layer.random_operands(workload.dtype, layout, generator)
    fill_exact(operands[1:], generator)  # torch may add gradients in half precision

    def run(op: Callable[..., Tensor]) -> list[Tensor]:
        return all_passes(op, operands) if workload.train else [op(operands[0])]

    expected = run(layer.in_peer)
    allowed = [inexact_allowance(right, workload.dtype, tf32=False) for right in expected]
    if isinstance(layer, ArgmaxLayer) and variant == "torch-compiled":
        # Inductor compares the scores before it rounds them, so it breaks the ties that rounding makes.
        allowed[0] += 4 * torch.finfo(workload.dtype).eps
    directions = 2 if workload.train else 1
    flops = directions * math.prod(layer.geometry.output_shape) * layer.geometry.taps
    bytes_moved = directions * (operands[0].nbytes + expected[0].nbytes)
    with running(layer, variant) as op:
        errors = [largest_error(*pair) for pair in zip(run(op), expected, strict=True)]
        agrees = all(error <= most for error, most in zip(errors, allowed, strict=True))
        facts = {"layout": layout, "variant": variant, "input": layer.input, "agrees": agrees}
        record(benchmark, machine, workload, functools.partial(run, op), flops, bytes_moved, facts)
    assert agrees, f"the results are wrong by {errors}, where {allowed} are allowed"


def reduced(workload: Workload[LAYER_TYPE]) -> Workload[LAYER_TYPE]:
    """In float32, with the batch and then the longest axis halved until a run is short."""
    layer = workload.layer
    shape, least = list(layer.input), [1, layer.input[1], 2, 2, 2]
    if isinstance(layer, PoolLayer):
        least[2:] = (axis.span for axis in layer.geometry.axes)
    while max(map(math.prod, (layer.input, layer.geometry.output_shape))) > _MOST_CPU_ELEMENTS:
        dims = [dim for dim, size in enumerate(shape) if size // 2 >= least[dim]]
        if not dims:
            break
        shape[0 if 0 in dims else max(dims, key=shape.__getitem__)] //= 2
        layer = layer.resized(tuple(shape))
    return dataclasses.replace(workload, layer=layer, dtype=torch.float32)
