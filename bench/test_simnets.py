"""MEX and similarity beside their naive forms in torch, and beside a conv2d where one has the same shape."""

import dataclasses
import functools
import math
from collections.abc import Callable

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

from bench.machine import Cpu, this_machine
from bench.recording import STOPWATCH, record, running
from bench.suite_run import CONV2D
from voxkern.portable.formats import accumulator_dtype
from voxkern.runtime.settings import fastest_cudnn, matmul_uses_tf32, tf32_allowed
from voxkern.tuning.exactness import inexact_allowance, largest_error
from voxkern.workloads.catalogue import Workload
from voxkern.workloads.conv import all_passes
from voxkern.workloads.simnets import PatchLayer

LAYER_TYPE = PatchLayer

_MOST_CPU_TERMS = 160e6  # the naive form stores each of them several times


def yardsticks(layer: PatchLayer) -> list[str]:
    geometry = layer.geometry
    return (
        [CONV2D]
        if geometry.region_count == 1 and geometry.axes[0].taps == geometry.axes[0].padded_size
        else []
    )


@pytest.mark.benchmark(timer=STOPWATCH.read)
def test_simnets(
    benchmark: BenchmarkFixture, workload: Workload[PatchLayer], layout: str, variant: str
) -> None:
    machine = this_machine()
    if machine.kind == "cpu":
        workload = _reduced(workload)
    layer, (operands, expected) = workload.layer, _operands_and_answers(workload, layout, machine)
    flops = 2 * layer.terms * (3 if workload.train else 1)
    *leaves, output = (math.prod(shape) * workload.dtype.itemsize for shape in layer.shapes)
    bytes_moved = 3 * sum(leaves) + 2 * output if workload.train else sum(leaves) + output
    facts = {"layout": layout, "variant": variant, "input": layer.input, "agrees": True}

    if variant == CONV2D:
        _, _, stride, _, padding, _ = zip(*layer.geometry.axes[1:], strict=True)
        conv = functools.partial(torch.nn.functional.conv2d, stride=stride, padding=padding)
        weight = operands[1].reshape(layer.geometry.anchors_shape[1:])
        step = functools.partial(_run, workload, conv, [operands[0], weight, operands[-1]])
        with fastest_cudnn(), tf32_allowed(matmul_uses_tf32()):
            record(benchmark, machine, workload, step, flops, bytes_moved, facts)
        return

    allowed = [inexact_allowance(right, workload.dtype, matmul_uses_tf32()) for right in expected]
    with running(layer, variant) as op:
        step = functools.partial(_run, workload, op, operands)
        errors = [largest_error(*pair) for pair in zip(step(), expected, strict=True)]
        facts["agrees"] = all(error <= most for error, most in zip(errors, allowed, strict=True))
        record(benchmark, machine, workload, step, flops, bytes_moved, facts)
    assert facts["agrees"], f"the results are wrong by {errors}, where {allowed} are allowed"


def _run(workload: Workload[PatchLayer], op: Callable[..., Tensor], operands: list[Tensor]) -> list[Tensor]:
    return all_passes(op, operands) if workload.train else [op(*operands[:-1])]


@functools.lru_cache(maxsize=1)
def _operands_and_answers(
    workload: Workload[PatchLayer], layout: str, machine: Cpu
) -> tuple[list[Tensor], list[Tensor]]:
    generator = torch.Generator(machine.device).manual_seed(0)
    operands = workload.layer.random_operands(workload.dtype, layout, generator)
    wide = [operand.to(accumulator_dtype(workload.dtype)) for operand in operands]
    return operands, _run(workload, workload.layer.in_torch, wide)


def _reduced(workload: Workload[PatchLayer]) -> Workload[PatchLayer]:
    """In float32, with the batch halved until the naive form fits in memory."""
    layer = workload.layer
    while layer.terms > _MOST_CPU_TERMS and layer.input[0] > 1:
        layer = dataclasses.replace(layer, input=(layer.input[0] // 2, *layer.input[1:]))
    return dataclasses.replace(workload, layer=layer, dtype=torch.float32)
