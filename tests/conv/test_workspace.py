"""What the kernel path asks of torch: no convolution, no synchronisation, and little memory."""

import math
from dataclasses import replace

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests.harness import FORMATS, compile_passes, short_id, workloads
from voxkern.kernels.split_sum import MAX_PARTIAL_BYTES

LAYERS = workloads("narrow", "dense")


def torch_calls(case, dtype, memory_format):
    with (
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded,
    ):
        compile_passes(case, dtype, "sm_90", memory_format)
    return recorded.events()


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.parametrize("memory_format", FORMATS, ids=short_id)
def test_workspace_is_one_copy_of_each_operand_and_capped_partials(memory_format, mode):
    case, dtype = LAYERS["nnunet-32"]
    case = replace(case, padding_mode=mode)
    input, weight, bias, output = (math.prod(shape) * dtype.itemsize for shape in case.shapes)
    calls = torch_calls(case, dtype, memory_format)

    names = {call.name for call in calls if call.name.startswith("aten::")}
    assert not [
        name for name in names if any(word in name for word in ("conv", "col", "unfold", "pad", "mm"))
    ]
    assert not names & {"aten::item", "aten::_local_scalar_dense", "aten::nonzero"}

    # Every allocation of both directions, whether or not it was freed before the next.
    allocated = sum(max(call.self_cpu_memory_usage, 0) for call in calls)
    operands_and_results = 2 * (input + weight + bias + output)
    # The input is repacked again for the weight gradient, rather than kept; the output gradient once.
    repacked = 2 * weight + (2 * input + output if memory_format == torch.contiguous_format else 0)
    borders = 0 if mode == "zeros" else input // 4
    assert 0 < allocated - operands_and_results <= repacked + MAX_PARTIAL_BYTES + borders
