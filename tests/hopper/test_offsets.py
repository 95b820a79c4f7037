"""The Hopper kernels past 2^31 elements, in the emulator, where pages that nothing touches cost no memory."""

import pytest
import torch

from tests.compiled.harness import launched_kernels
from tests.compiled.test_full_size import corner_of, in_a_corner
from tests.conv.test_offsets import spread
from tests.harness import Case, assert_accurate, emulated, poisoned
from tests.hopper.harness import KERNELS, NARROW, PORTABLE_KERNELS, WGRAD, WIDE, preferring
from voxkern.workloads.conv import all_passes

pytestmark = pytest.mark.sweep
algorithms = pytest.mark.parametrize("algorithm", [NARROW, WIDE], ids=["narrow", "wide"])


@algorithms
def test_every_pass_reads_views_that_reach_that_far(algorithm):
    case = Case((2, 32, 2, 3, 5), 32)
    input, weight, bias, grad_output = operands = case.operands(torch.float16, torch.channels_last_3d)
    far_input, far_grad_output = (spread(one, 2**31 + 2**10, "positions") for one in (input, grad_output))
    with emulated(), poisoned(), preferring(algorithm, WGRAD), launched_kernels() as launched:
        results = all_passes(case.in_voxkern, [far_input, weight, bias, far_grad_output])
    assert {KERNELS[algorithm], KERNELS[WGRAD]} <= set(launched)
    assert not {"pack_kernel", *PORTABLE_KERNELS} & set(launched)
    assert_accurate(case, operands, results)


@algorithms
def test_a_volume_is_right_at_its_far_end(algorithm):
    """Each program has one work item, and only the last ones run."""
    small, shape = Case((1, 32, 3, 4, 16), 32), (1, 32, 3, 6144, 6144)
    input, weight, bias, grad_output = operands = small.operands(torch.float16, torch.channels_last_3d)
    volume = in_a_corner(input, shape, "channels_last").requires_grad_()
    assert corner_of(volume, input)[:, :, -1].storage_offset() > 2**31

    with (
        emulated(choose=lambda programs: programs[-9:]),
        preferring(algorithm, programs=2**21),
        launched_kernels() as launched,
    ):
        output = small.in_voxkern(volume, weight, bias)
        (grad_input,) = torch.autograd.grad(output, volume, in_a_corner(grad_output, shape, "channels_last"))
    assert launched.count(KERNELS[algorithm]) == 2
    results = [corner_of(output.detach(), grad_output), corner_of(grad_input, input), None, None]
    assert_accurate(small, operands, results)
