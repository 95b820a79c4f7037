"""The convolutions beside torch: forward, and backward too where the workload trains."""

import dataclasses
import functools
import math
from collections.abc import Callable

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

from bench import diagonal_sum
from bench.machine import Cpu, this_machine
from bench.recording import STOPWATCH, record, running
from bench.suite_run import DIAGONAL_SUM
from voxkern.portable.formats import accumulator_dtype
from voxkern.runtime.settings import cudnn_search
from voxkern.tuning.exactness import (
    fill_exact,
    inexact_allowance,
    largest_error,
    rounding_allowance,
)
from voxkern.workloads.catalogue import Workload
from voxkern.workloads.conv import LAYOUTS, ConvLayer, all_passes

LAYER_TYPE = ConvLayer

_MOST_CPU_FLOPS = 2e9  # of a forward pass
_MOST_CPU_ELEMENTS = 2**22


def yardsticks(layer: ConvLayer) -> list[str]:
    return [DIAGONAL_SUM] if diagonal_sum.applies_to(layer) else []


@pytest.mark.benchmark(timer=STOPWATCH.read)
def test_conv3d(
    benchmark: BenchmarkFixture, workload: Workload[ConvLayer], layout: str, variant: str
) -> None:
    machine = this_machine()
    if machine.kind == "cpu":
        workload = reduced(workload)
    row = _row(workload, layout, machine)
    allowed = list(row.allowed)
    if variant == DIAGONAL_SUM:
        allowed[0] += diagonal_sum.output_allowance(workload.layer, row.expected[0], workload.dtype)
    with running(workload.layer, variant) as op:
        errors = [
            largest_error(*pair) for pair in zip(row.run(op, row.exact_operands), row.expected, strict=True)
        ]
        agrees = all(error <= most for error, most in zip(errors, allowed, strict=True))
        facts = {"layout": layout, "variant": variant, "input": workload.layer.input, "agrees": agrees}
        record(
            benchmark,
            machine,
            workload,
            lambda: row.run(op, row.operands),
            _flops(workload),
            _bytes(workload),
            facts,
        )
    assert agrees, f"the results are wrong by {errors}, where {allowed} are allowed"


class _Row:
    """Operands and right answers, which a row's variants share."""

    def __init__(self, workload: Workload[ConvLayer], layout: str, machine: Cpu) -> None:
        self._workload = workload
        layer, generator = workload.layer, torch.Generator(machine.device).manual_seed(0)
        new = functools.partial(layer.new_operands, workload.dtype, LAYOUTS[layout], machine.device)
        self.operands = [operand.normal_(generator=generator) for operand in new()]
        self.exact_operands = new()
        fill_exact(self.exact_operands, generator)
        wide = [operand.to(accumulator_dtype(workload.dtype)) for operand in self.exact_operands]
        with cudnn_search(workload.dtype.itemsize >= 4):  # the problem that is timed, unless it was widened
            self.expected = self.run(layer.in_torch, wide)
        allowance = rounding_allowance
        if layer.is_exact_on_integers:
            self.expected = [result.round() for result in self.expected]
        else:
            allowance = functools.partial(
                inexact_allowance, tf32=torch.backends.cudnn.allow_tf32 and machine.kind == "gpu"
            )
        with running(workload.layer, "torch") as op:
            self.allowed = [
                2 * largest_error(peer, expected) + allowance(expected, workload.dtype)
                for peer, expected in zip(self.run(op, self.exact_operands), self.expected, strict=True)
            ]

    def run(self, op: Callable[..., Tensor], operands: list[Tensor]) -> list[Tensor]:
        input, weight, bias, grad_output = operands
        leaves = [input, weight, bias] if self._workload.bias else [input, weight]
        return all_passes(op, [*leaves, grad_output]) if self._workload.train else [op(*leaves)]


_row = functools.lru_cache(maxsize=1)(_Row)


def _flops(workload: Workload[ConvLayer]) -> int:
    geometry = workload.layer.geometry
    windows = geometry.input_shape if geometry.transposed else geometry.output_shape
    forward = 2 * math.prod(windows) * geometry.in_channels * geometry.taps
    return 3 * forward if workload.train else forward


def _bytes(workload: Workload[ConvLayer]) -> int:
    """The fewest that must move: each direction reads its operands once and writes its results once."""
    input, weight, _, output = (math.prod(shape) * workload.dtype.itemsize for shape in workload.layer.shapes)
    return 3 * (input + weight) + 2 * output if workload.train else input + weight + output


def reduced(workload: Workload[ConvLayer]) -> Workload[ConvLayer]:
    """In float32, as CPUs are used, with the longest axis halved until a run is short."""
    workload = dataclasses.replace(workload, dtype=torch.float32)
    while True:
        layer = workload.layer
        elements = max(math.prod(layer.input), math.prod(layer.geometry.output_shape))
        if (
            _flops(dataclasses.replace(workload, train=False)) <= _MOST_CPU_FLOPS
            and elements <= _MOST_CPU_ELEMENTS
        ):
            return workload
        batch, _, *size = layer.geometry.output_shape
        sizes = [*size, batch]
        if max(sizes) == 1:
            return workload
        sizes[sizes.index(max(sizes))] //= 2
        workload = dataclasses.replace(workload, layer=layer.with_output(sizes[3], tuple(sizes[:3])))
