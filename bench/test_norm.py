"""Norms, with their residuals and activations, beside torch's calls in the same memory format."""

import dataclasses
import functools
import math
from collections.abc import Callable

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

from bench.machine import this_machine
from bench.recording import STOPWATCH, record, running
from voxkern.testing import _GPUS
from voxkern.tuning.exactness import fill_exact, inexact_allowance, largest_error
from voxkern.workloads.catalogue import Workload
from voxkern.workloads.conv import all_passes
from voxkern.workloads.norm import NormLayer

LAYER_TYPE = NormLayer


def yardsticks(layer: NormLayer) -> list[str]:
    return []


@pytest.mark.benchmark(timer=STOPWATCH.read)
def test_norm(benchmark: BenchmarkFixture, workload: Workload[NormLayer], layout: str, variant: str) -> None:
    machine = this_machine()
    if machine.kind == "cpu":
        workload = reduced(workload, 2**22)
    layer, generator = workload.layer, torch.Generator(machine.device).manual_seed(0)
    operands = layer.random_operands(workload.dtype, layout, generator)
    # These keep every sum away from a ReLU's kink, where torch's rounding could change a gradient's side.
    fill_exact([one for one in operands if one.dim() > 1], generator)
    operands[1].fill_(1)
    operands[2].fill_(0.5)

    def run(op: Callable[..., Tensor]) -> list[Tensor]:
        return all_passes(op, operands) if workload.train else [op(*operands[:-1])]

    expected = run(layer.in_peer)[:2]  # the volumes
    allowed = [inexact_allowance(right, workload.dtype, tf32=False) for right in expected]
    bytes_moved = sum(one.useful_work().bytes for one in workload.passes(layout, _GPUS["sm_90"]))
    with running(layer, variant) as op:
        errors = [largest_error(*pair) for pair in zip(run(op), expected, strict=False)]
        agrees = all(error <= most for error, most in zip(errors, allowed, strict=True))
        for operand in operands:
            operand.normal_(generator=generator)
        facts = {"layout": layout, "variant": variant, "input": layer.input, "agrees": agrees}
        record(benchmark, machine, workload, functools.partial(run, op), 0, bytes_moved, facts)
    assert agrees, f"the results are wrong by {errors}, where {allowed} are allowed"


def reduced(workload: Workload[NormLayer], most_elements: int) -> Workload[NormLayer]:
    """In float32, with the longest axis halved until a run is short."""
    shape = list(workload.layer.input)
    while math.prod(shape) > most_elements and max(shape[2:]) > 3:
        shape[max(range(2, 5), key=shape.__getitem__)] //= 2
    layer = dataclasses.replace(workload.layer, input=tuple(shape))
    return dataclasses.replace(workload, layer=layer, dtype=torch.float32)
